"""Checkpoints: undo, redo, the history, and the way back from a crash or a restart."""

import re

from playwright.sync_api import expect

from support.host import wait_for

CELLS = [
    "import os\nstate = os.urandom(8).hex()\nprint(state)",
    "state = '<b id=injected>wrecked'",
    "print(state)",
    "open('log.txt', 'w').write('text')",
    "import ctypes; ctypes.string_at(0)",
]
_RECORD_STATUS = """() => {
    window.statuses = new Set();
    const item = document.querySelector('.jp-gpusnap-status');
    new MutationObserver(() => statuses.add(item.textContent))
        .observe(item, {childList: true, characterData: true, subtree: true});
}"""


def test_undo_redo_history_and_crash(lab):
    def entry(text):
        return lab.panel.get_by_role("listitem", name=text).first

    def run_and_checkpoint(index):
        output = lab.run(index)
        wait_for(lambda: lab.kernel_status()["checkpoints"]["cells_since"] == 0)
        return output

    lab.start("--GpuSnapApp.checkpoints=every-cell")
    lab.open("work.ipynb", *CELLS)
    expect(lab.status).to_be_visible()
    lab.page.evaluate(_RECORD_STATUS)
    lab.menu("Kernel", "Show Kernel History")
    expect(lab.panel).to_contain_text("No checkpoints yet")
    state = run_and_checkpoint(0)
    run_and_checkpoint(1)
    expect(entry("[2] state =")).to_contain_text(re.compile("<b id=injected>.*changed state.*current"))
    assert lab.page.evaluate("[...toasts, ...statuses].filter(text => !/^(No )?GPU/.test(text))") == []

    # In a cell's editor, the keys are text.
    lab.cells.nth(2).locator(".cm-content").click()
    lab.type("u", "u", "Backspace", "Backspace", "Escape")
    expect(lab.cells.nth(2)).to_be_focused()
    lab.type("u", "u")
    lab.wait_for_toast("Undid “[2] state = ")
    lab.expect_undone(1)
    expect(lab.prompt(1)).to_have_css("text-decoration-line", "line-through")
    expect(entry("[2] state =")).to_contain_text("not in effect")
    expect(entry("[1] import os")).to_contain_text("current")
    lab.expect_legible_in_both_themes("current", "not in effect", '"undone"')
    lab.save_file()
    assert "undone" not in (lab.site.root / "work.ipynb").read_text().lower()

    lab.type("Shift+U", "Shift+U")
    lab.wait_for_toast("Redid “[2] state = ")
    lab.expect_undone()

    # The present state is in a checkpoint, so there is nothing to ask.
    lab.until_loaded(lambda: entry("[1] import os").get_by_role("button", name="Load").press("Enter"), "Loaded the")
    lab.expect_undone(1)
    assert run_and_checkpoint(2) == state
    lab.command("notebook:move-cell-up")
    lab.expect_undone(2)
    lab.command("notebook:move-cell-down")

    run_and_checkpoint(3)
    lab.toolbar_menu("Undo Last Cell")
    lab.wait_for_toast("1 changed file stays")
    lab.expect_undone(1, 3)
    run_and_checkpoint(3)
    lab.expect_undone(1)

    lab.panel.get_by_label("Search the history").fill("not effect STATE")
    expect(lab.panel.get_by_role("heading", level=4)).to_have_text([f"[2] {CELLS[1]}"])
    lab.panel.get_by_role("combobox", name="Checkpoints").press("ArrowDown")
    wait_for(lambda: lab.kernel_status()["checkpoints"]["mode"] == "off")
    lab.run(1)

    lab.submit(4)
    expect(lab.banner).to_contain_text(re.compile("segmentation fault.*running “.*import ctypes.*lacks 2 cells"))
    expect(lab.dialog).to_have_count(0)
    lab.expect_legible_in_both_themes("Recover")
    lab.until_loaded(lab.banner.get_by_role("button", name="Recover").click, "Recovered the kernel")
    expect(lab.banner).to_have_count(0)
    lab.expect_undone(1, 4)
    assert lab.run(2) == state

    lab.restart_server()
    expect(lab.banner).to_contain_text("Carry on from the checkpoint")
    lab.until_loaded(lab.banner.get_by_role("button", name="Load Checkpoint").click, "Loaded the checkpoint")
    assert lab.run(2) == state
    expect(lab.page.locator("#injected")).to_have_count(0)
