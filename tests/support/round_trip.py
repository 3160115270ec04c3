"""The test that every kind of state gets."""

import textwrap
from dataclasses import dataclass

from support.api import NO_TIPS


@dataclass(frozen=True)
class Case:
    set_up: str
    # Prints what the state goes on to do. With unseeded data, so that running the cells again cannot pass.
    go_on: str


def round_trip(site, case):
    """Save, reboot, load in two notebooks at once, and again from a save of a loaded kernel."""
    go_on = textwrap.dedent(case.go_on)
    server = site.start()
    original = server.open("original.ipynb")
    original.run(NO_TIPS + "import os\n" + textwrap.dedent(case.set_up))
    original.run("%gpusnap save case")
    expected = original.run(go_on, timeout=120)
    assert len(expected) >= 8

    server = site.reboot(server)
    first, second = server.open("first.ipynb"), server.open("second.ipynb")
    first.run("%gpusnap load case")
    second.run("%gpusnap load case")
    first.run("%gpusnap save again")
    assert first.run(go_on, timeout=120) == expected
    assert second.run(go_on, timeout=120) == expected
    second.run("%gpusnap load again")
    assert second.run(go_on, timeout=120) == expected
