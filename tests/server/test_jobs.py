"""A job that was started with nohup or setsid outlives its kernel, as in plain Jupyter, and takes no step twice."""

import contextlib
import signal

import psutil
import pytest

from jupyter_gpusnap.engine.isolation import privilege

from support import users
from support.api import failure, state
from support.faults import FakeGpu
from support.host import alive, command_of, private_folders, processes_of, send, supervisor_of, wait_for
from support.ports import quiet_port

# It holds what a second copy could not have, and starts programs, which need the libraries in its LD_PRELOAD.
JOB = """
import fcntl, os, socket, sys, tempfile, time
name, step = sys.argv[1], 0
held = [tempfile.TemporaryFile(), socket.create_server(("127.0.0.1", int(open(f"{name}.port").read())))]
held += [socket.create_server(f"{name}.sock", family=socket.AF_UNIX), log := open(f"{name}.log", "w", 1)]
fcntl.flock(log, fcntl.LOCK_EX)
open(f"{name}.ready", "w").close()
while os.path.exists("job.py"):
    print(step, file=log); step += 1
    if name.startswith(("crash", "shutdown")): print(name, flush=True)
    os.system("exec sleep 0.1 2>>errors")
"""
START = """
import os, socket, subprocess, sys, threading, time
name = {!r}
os.system(f"nohup {{sys.executable}} job.py {{name}}-nohup >/dev/null 2>&1 &")
output = sys.stdout._original_stdstream_copy  # the server's
job = subprocess.Popen([sys.executable, "job.py", f"{{name}}-setsid"], stdout=output, start_new_session=True)
child = subprocess.Popen(["sleep", "998"])
threading.Thread(target=child.wait, daemon=True).start()  # at a shutdown, ipykernel waits for zombies too
# As wandb's service: in a session of its own, and it ends with the kernel.
helper = subprocess.Popen(f"cat; echo ended >{{name}}.helper", shell=True, stdin=-1, stdout=-1, start_new_session=True)
def echo(): helper.stdin.write(b"echo\\n"); helper.stdin.flush(); return helper.stdout.readline()
while not all(os.path.exists(f"{{name}}-{{how}}.ready") for how in ("nohup", "setsid")): time.sleep(0.05)
"""


def running_in(site):
    found = (each for each in psutil.process_iter(["cmdline", "cwd"]) if each.info["cwd"] == str(site.root))
    return [each for each in found if each.info["cmdline"]]


class Jobs:
    def __init__(self, site, notebook, name):
        (site.root / "job.py").write_text(JOB)
        for how in ("nohup", "setsid"):
            (site.root / f"{name}-{how}.port").write_text(str(quiet_port()))
        self.site, self.name = site, name
        notebook.run(START.format(name))

    def steps(self, how):
        steps = (self.site.root / f"{self.name}-{how}.log").read_text().split()
        assert steps == list(map(str, range(len(steps))))
        return len(steps)

    def processes(self):
        named = [each for each in running_in(self.site) if each.info["cmdline"][-1].startswith(f"{self.name}-")]
        with contextlib.suppress(psutil.Error):
            return [each for each in named if each.parent() not in named]  # not a fork on its way to `sleep`
        return self.processes()

    def go_on(self, hows=("nohup", "setsid")):
        before = {how: self.steps(how) for how in hows}
        wait_for(lambda: all(self.steps(how) > before[how] + 1 for how in hows))
        assert len(self.processes()) == len(hows)


def finish(site):
    """Once the jobs have ended, nothing of ours is left."""
    (site.root / "job.py").unlink()
    wait_for(lambda: private_folders(site.temp) == [] and not list(site.store.root.glob("work/*")))
    wait_for(lambda: not any(str(site.home) in " ".join(p.info["cmdline"] or ()) for p in supervisors()))
    assert (site.root / "errors").read_text() == "" and not list(site.root.glob("*.loaded-*"))


def supervisors():
    return [p for p in psutil.process_iter(["cmdline"]) if "jupyter_gpusnap.launcher" in (p.info["cmdline"] or ())]


@pytest.mark.parametrize(
    ("any_site", "endings"),
    [
        ("confined", ["crash", "kill"]),
        ("namespaced", ["kill"]),
        *[("root", []), ("ordinary", ["crash"])] * users.AM_ROOT,
    ],
    indirect=["any_site"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_jobs_outlive_a_load_and_however_a_loaded_kernel_ends(any_site, endings, request):
    site, capable = any_site, request.node.callspec.params["any_site"] == "ordinary"
    if capable:
        users.set_capability(privilege.capability_holder(site.env["JUPYTER_GPUSNAP_CRIU"]))
    notebook = site.start(*["--GpuSnapApp.isolation=capability"] * capable).open("a.ipynb")
    jobs = Jobs(site, notebook, "load")
    notebook.run("%gpusnap save jobs")
    said = notebook.run("%gpusnap load jobs")
    assert said.count("Note") == 2 and all(f"still runs, as process {p.pid}." in said for p in jobs.processes())
    assert notebook.run("print(echo(), os.kill(child.pid, 0), job.poll() is None)") == "b'echo\\n' None False"
    jobs.go_on()
    assert not (site.root / "load.helper").exists()

    # A port makes the load set this kernel aside first.
    notebook.run(f"server = socket.create_server(('127.0.0.1', {quiet_port()}))\n%gpusnap save port")
    jobs = Jobs(site, notebook, "aside")
    assert notebook.run("%gpusnap load port").count("The old kernel's job") == 2
    jobs.go_on()

    for ending in (*endings, "shutdown"):
        jobs, supervisor = Jobs(site, notebook, ending), supervisor_of(notebook)
        children = [each for each in running_in(site) if each.info["cmdline"] == ["sleep", "998"]]
        if ending == "crash":
            notebook.submit("os.kill(os.getpid(), 9)")
        elif ending == "kill":
            supervisor.kill()
        else:
            notebook.close()
        wait_for(lambda: not any(map(alive, [supervisor, *children])))  # noqa: B023
        # Where Jupyter kills the kernel, it kills its process group.
        jobs.go_on(["setsid"] if ending == "kill" else ["nohup", "setsid"])
        if ending != "kill":
            printed = site.log().count(f"{ending}-setsid")
            wait_for(lambda: site.log().count(f"{ending}-setsid") > printed)  # noqa: B023
        if ending != "shutdown":
            notebook.close()
            notebook = notebook.server.open("a.ipynb")
            notebook.run("%gpusnap load port")
    finish(site)


@pytest.mark.parametrize("any_site", ["confined"], indirect=True)
def test_jobs_run_on_after_a_save_on_exit_unless_they_die_with_their_host(any_site):
    site = any_site
    notebook = site.start(save_on_exit=True).open("a.ipynb")
    jobs = Jobs(site, notebook, "job")

    # As in a container, nothing outlives the server.
    notebook.server.process.terminate()
    wait_for(lambda: "Saving" in site.log())
    notebook.server.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: "Saved" in site.log())
    send(reversed(processes_of(notebook.server)))
    notebook.server.stop(signal.SIGKILL)
    wait_for(lambda: not jobs.processes())
    notebook = site.start(save_on_exit=True).open("a.ipynb")
    said = notebook.run("%gpusnap load")
    assert said.count("Note: The job") == said.count("continues from the save.") == 2 and "again" not in said
    jobs.go_on()
    assert notebook.run("print(echo(), job.poll())") == "b'echo\\n' None"

    notebook.run("port = int(open('job-setsid.port').read()); talk = socket.create_connection(('127.0.0.1', port))")
    supervisor = supervisor_of(notebook)
    notebook.server.stop(signal.SIGKILL)
    wait_for(lambda: not alive(supervisor))
    jobs.go_on()
    notebook = site.start().open("a.ipynb")
    assert notebook.run("%gpusnap load").count("still runs") == 2 and not (site.root / "job.helper").exists()
    assert notebook.run("print(echo(), os.kill(child.pid, 0), talk.recv(1))") == "b'echo\\n' None b''"
    jobs.go_on()

    originals, script = jobs.processes(), site.root / "job.py"
    script.rename(site.root / "away")
    wait_for(lambda: not any(map(alive, originals)))
    (site.root / "away").rename(script)
    steps = jobs.steps("nohup")
    assert notebook.run("%gpusnap load").count("is not run a second time") == 2
    assert jobs.processes() == [] and jobs.steps("nohup") == steps
    assert notebook.run("%gpusnap load --jobs").count("it does again") == len(jobs.processes()) == 2
    for copy in site.root.glob("job-*.loaded-1.log"):
        copy.unlink()
    notebook.close()
    finish(site)


def test_a_kernel_with_a_job_hibernates_only_when_asked(site):
    server = site.start("--GpuSnapApp.hibernate_after=0.5")
    notebook, other = server.open("a.ipynb"), server.open("b.ipynb")
    start = "import subprocess; job = subprocess.Popen({}, start_new_session=True)"
    notebook.run(start.format("['sh', '-c', 'exec sleep 60']"))
    other.run(start.format("['cat'], stdin=-1"))
    wait_for(lambda: state(other)["state"] == "hibernated")
    assert state(notebook)["state"] == "running"
    assert "The job `sleep 60` sleeps with the kernel" in notebook.run("%gpusnap hibernate")
    assert notebook.run("print(job.poll()); job.kill(); job.wait();") == "None"
    wait_for(lambda: state(notebook)["state"] == "hibernated")


def test_a_job_gets_the_gpu_back_when_its_kernel_is_saved_on_exit(site):
    gpu = FakeGpu(site)
    notebook = site.start(save_on_exit=True).open("a.ipynb")
    notebook.run(f"{FakeGpu.USE}; import subprocess, sys")
    script = f"{FakeGpu.USE}; print(os.getpid(), file=open('pid', 'w'), flush=True); import time; time.sleep(99)"
    notebook.run(f"subprocess.Popen([sys.executable, '-c', {script!r}], start_new_session=True);")
    wait_for(lambda: (site.root / "pid").exists())
    (job,) = (each for each in processes_of(notebook.server) if script in command_of(each))
    notebook.run("%gpusnap save gpu\n%gpusnap suspend")
    assert "uses the GPU" in failure(notebook, "%gpusnap load gpu")

    supervisor = supervisor_of(notebook)
    notebook.server.stop(signal.SIGKILL)
    wait_for(lambda: not alive(supervisor) and job.status() == psutil.STATUS_SLEEPING)
    assert set(gpu.states()) == {"running"}
    notebook = site.start().open("a.ipynb")
    assert f"still runs, as process {job.pid}" in notebook.run("%gpusnap load")
    assert not [each for each in processes_of(notebook.server) if script in command_of(each)]
    job.kill()
