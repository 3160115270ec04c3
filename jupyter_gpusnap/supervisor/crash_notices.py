"""What a cell is told of a crash, and of an error that the GPU does not get over."""

from __future__ import annotations

import re
import time

from ..engine.cuda import fatal_errors
from ..store.endings import Crash
from . import crashes
from .kernel import Kernel
from .relay.ledger import Request
from .relay.loop import Loop
from .relay.messages import Message

# The GPU runs behind the program, so one of NVIDIA's libraries may be the first to notice. These have other causes too.
_MAYBE_FATAL = re.compile(
    "CU(BLAS|DNN|RAND|SOLVER|SPARSE)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|LAUNCH_FAILURE|MAPPING_ERROR|NOT_INIT)"
    "|CUFFT_(EXEC_FAILED|INTERNAL_ERROR)"
)
_WAY_BACK = "`%gpusnap undo` gives a working GPU back."
_ASSERT_IN_DISGUISE = "After a save or a checkpoint, the driver also reports a device-side assert in these words. "


def at_exit(kernel: Kernel, loop: Loop, code: int) -> None:
    """The kernel has ended unasked. `exit()` in a cell is no crash."""
    time.sleep(0.05)  # for its last words
    cells = loop.call(kernel.router.cells_at_death)
    if kernel.router.ran_code and (code or cells):
        cause = kernel.crashes.cause(code)
        kernel.checkpoints.settle(kernel.settings.exit_deadline)
        text = _with_remedy(kernel.crashes.record(cause, code, cells, kernel.notebook))

        def tell() -> None:
            for cell in cells:
                kernel.router.replies.tell(cell, text)

        loop.call(tell)


def at_first_cell(kernel: Kernel, cell: Request) -> None:
    """On the loop. Of a crash that no cell has shown."""
    crash = kernel.crashes.notice(kernel.notebook)
    if crash and crash.cell is None and "%gpusnap load" not in cell.code:
        kernel.router.replies.tell(cell, _with_remedy(crash))


def advice_on(kernel: Kernel, error: Message) -> str | None:
    """On the loop."""
    if not kernel.history.captured:  # an undo waits for one that is on its way to the disk
        return None
    said = str(error.content.get("evalue"))[:10_000]
    if "cuda" in said.lower() and fatal_errors.named_in(said):
        aside = _ASSERT_IN_DISGUISE if re.search("illegal.instruction", said, re.IGNORECASE) else ""
        return f"{aside}After this error the kernel cannot use the GPU again. {_WAY_BACK}"
    if _MAYBE_FATAL.search(said):
        return f"This error often hides a device-side assert, which ends all use of the GPU. If so, {_WAY_BACK}"
    return None


def _with_remedy(crash: Crash) -> str:
    return crashes.describe(crash) + " `%gpusnap load` goes back to it." * (crash.snapshot is not None)
