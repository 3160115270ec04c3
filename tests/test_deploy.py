"""The batch script in etc/deploy, run by bash and signalled as Slurm signals it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from support.api import remember
from support.faults import Faults
from support.host import wait_for

SCRIPT = Path(__file__).parents[1] / "etc" / "deploy" / "jupyter.sbatch"


def test_the_batch_script_saves_once_however_often_it_is_told_to_end(site, monkeypatch):
    faults, popen = Faults(site), subprocess.Popen
    site.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), site.env["PATH"]])
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", lambda argv, **options: popen(["bash", SCRIPT, *argv[3:]], **options))
        server = site.start("--LabApp.extension_manager=readonly", save_on_exit=True)
    remember(server.open("a.ipynb"))
    with faults.stopped_at("storing", server.process.terminate):
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: site.log().count("received signal 15") == 2)
    assert server.process.wait() == 0
    assert site.log().count("gpusnap] Saving") == len(site.names()) == 1
