"""Which of a loaded kernel's environment variables follow today's server: those that it did not set itself.

A snapshot records only the names of the kernel's own. All the others had the values that its supervisor had.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping

from ...engine.linux import environments
from ...store.draft import Draft
from ...store.reader import Reader
from ..process import KernelProcess

_FILE = "environment"
# These never change: they belong to the software that is in the kernel's memory, or it has acted on them for good.
_FIXED = re.compile(
    r"(|C|MAN|INFO|CLASS|MODULE|\w*LIBRARY_|\w*INCLUDE_|PKG_CONFIG_|CMAKE_PREFIX_)PATH|LD_\w+|PYTHON\w+"
    r"|_?CONDA_\w+|_CE_\w+|MAMBA_\w+|PIXI_\w+|PYENV_\w+|VIRTUAL_ENV\w*"
    r"|LOADEDMODULES|_LMFILES_|_*LMOD_\w+|_ModuleTable\w+|__MODULES_\w+|EB(ROOT|VERSION|DEVEL)\w+"
    r"|PYTORCH_\w*ALLOC_CONF|LANG|LANGUAGE|LC_\w+|TZ"
    r"|_|PWD|OLDPWD|SHLVL|PS1|TERM|CLICOLOR\w*|FORCE_COLOR|(GIT_)?PAGER|MPLBACKEND|JPY_(PARENT_PID|SESSION_NAME)"
)
# These describe a job or a login, so they go when it has ended, whoever passed them on.
_OF_A_JOB = re.compile(
    r"(SLURMD?|SRUN|SBATCH|SALLOC|PMIX?|PBS|LSB|SGE|SSH)_\w+|CUDA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
_LISTED_ONE_BY_ONE = 3
# Now, while the server lives. A load into a kernel of another kernelspec must not take these away.
_FROM_KERNELSPEC = sorted(os.environ.keys() - environments.at_start(os.getppid()).keys())


def record(process: KernelProcess, draft: Draft) -> None:
    """Of a kernel that stands still."""
    own = _differing(environments.current(process.host_pid() or 0), os.environ) | process.own_variables
    draft.add_bytes(_FILE, json.dumps({"own": sorted(own), "kernelspec": _FROM_KERNELSPEC}).encode())


def refresh(reader: Reader, process: KernelProcess, settled: Collection[str], warnings: list[str]) -> None:
    """Of one that has been restored, and has yet to run. The handover passes the changes to its agent."""
    pid, today = process.host_pid() or 0, os.environ
    now = environments.current(pid)
    if _FILE in reader.files:
        recorded = json.loads(b"".join(bytes(reader.read(extent)) for extent in reader.files[_FILE]))
        own, unsure = set(recorded["own"]), set(recorded["kernelspec"])
    else:  # of 0.1.0. What it started with may be from a wrapper such as `conda run`, and not from its server.
        own, unsure = _differing(now, environments.at_start(pid)), set(now)
    process.own_variables = frozenset(own)

    elsewhere = _software_roots(now) ^ _software_roots(today)
    names = [
        name
        for name in sorted(_differing(now, today) - own - set(settled))
        if not _FIXED.fullmatch(name)
        and (name in today or name not in unsure or _OF_A_JOB.fullmatch(name))
        and not any(f"{root}/" in f"{each.get(name)}/" for root in elsewhere for each in (now, today))
    ]
    process.renewed_variables |= {name: today.get(name) for name in names}
    changes = {
        "changed": [name for name in names if name in now and name in today],
        "added": [name for name in names if name not in now],
        "removed": [name for name in names if name not in today],
    }
    if names:
        told = "; ".join(f"{verb} {_listed(some)}" for verb, some in changes.items() if some)
        warnings.append(
            f"os.environ now follows this server: {told}. Objects and child processes that had read them keep the old."
        )


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {name for name in {*one, *other} if name and one.get(name) != other.get(name)}


def _software_roots(variables: Mapping[str, str]) -> set[str]:
    """An environment or a module also sets variables of any name to paths inside itself: CUDA_HOME, GDAL_DATA."""
    roots = {path.removesuffix("/bin") for path in variables.get("PATH", "").split(":") if path.endswith("/bin")}
    home = variables.get("HOME")
    return roots - {"", "/usr", "/usr/local", home, f"{home}/.local"}


def _listed(names: Iterable[str]) -> str:
    """Slurm alone has dozens."""
    families = (list(family) for _, family in itertools.groupby(names, lambda name: name.partition("_")[0]))
    return ", ".join(
        f"{len(family)} of {family[0].partition('_')[0]}_*"
        if len(family) > _LISTED_ONE_BY_ONE and _OF_A_JOB.fullmatch(family[0])
        else ", ".join(family)
        for family in families
    )
