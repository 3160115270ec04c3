"""The figures as a table and as a chart."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from common import Figures

from jupyter_gpusnap.units import format_size

Results = dict[str, tuple[Figures, ...]]  # ours, stock and the limits, for each workload

_TIMES = {
    "suspend": "Suspend",
    "resume": "Resume",
    "standstill": "Standstill in a save",
    "save": "Durable save",
    "load": "Load, cached",
    "cold load": "Load, cold",
}


def _rows(ours: Figures, stock: Figures, limits: Figures) -> Iterator[tuple[str, str, str, str]]:
    for key, label in _TIMES.items():
        if key in ours:
            versus = (
                (f"{stock[key]:.3g} s", f"{stock[key] / ours[key]:.3g}x")
                if key in stock
                else ("failed" * bool(stock), "")
            )
            yield label, f"{ours[key]:.3g} s", *versus
    if "bytes" not in ours:
        return
    yield "Size", format_size(ours["bytes"]), format_size(stock["bytes"]) if "bytes" in stock else "", ""
    if ours["block bytes"]:
        yield "Of that, GPU memory by the fast path", format_size(ours["block bytes"]), "", ""
    for key in ("write", "read"):
        yield f"The disk's own {key} of that size", f"{ours['bytes'] / limits[f'disk {key}']:.3g} s", "", ""
    if "second bytes" in ours:
        share = ours["second bytes"] / ours["bytes"]
        yield "Second save, 1% changed", f"{ours['second save']:.3g} s, adds {share:.1%}", "", ""
        yield "Its standstill", f"{ours['second standstill']:.3g} s", "", ""
        yield "Load of the first over the live kernel", f"{ours['live load']:.3g} s", "", ""
    if "save after rest" in ours and "save" in stock:
        seconds, by_hand = ours["save after rest"], stock.get("save after rest", stock["save"])
        yield "First save after an idle minute", f"{seconds:.3g} s", f"{by_hand:.3g} s", f"{by_hand / seconds:.3g}x"
    if "undo" in ours:
        yield (
            "1% changed: a cell's wait for a checkpoint, undo",
            f"{ours['checkpoint']:.3g} s, {ours['undo']:.3g} s",
            "",
            "",
        )
    if "load, little memory" in ours:
        times = (f"{ours[f'{verb}, little memory']:.3g} s" for verb in ("save", "load"))
        yield "Save and load within 8 GiB", ", ".join(times), "", ""
    yield "Rebuild, against a cached load", f"{ours['rebuild']:.3g} s", "", f"{ours['rebuild'] / ours['load']:.3g}x"
    for tool in ("torch.save", "dill"):
        if f"{tool} load" in stock:
            yield f"`{tool}`: save, load", "", f"{stock[f'{tool} save']:.3g} s, {stock[f'{tool} load']:.3g} s", ""


def table(name: str, ours: Figures, stock: Figures, limits: Figures) -> str:
    rows = [(name, "gpusnap", "Stock", "Faster by"), ("---",) * 4, *_rows(ours, stock, limits)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = -(-len(results) // 2)
    figure = Figure((10, 2.3 * rows + 0.3), layout="constrained")
    for number, (name, (*pair, _)) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(rows, 2, number)
        keys = [key for key in _TIMES if all(key in figures for figures in pair)]
        for figures, label, shift, colour in zip(pair, ("gpusnap", "stock"), (-0.2, 0.2), ("C0", "0.7"), strict=True):
            places = [place + shift for place in range(len(keys))]
            bars = axes.barh(places, [figures[key] for key in keys], 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(range(len(keys)), [_TIMES[key] for key in keys])
        axes.invert_yaxis()
        axes.set(title=name, xlabel="seconds")
        axes.margins(x=0.1)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path)
