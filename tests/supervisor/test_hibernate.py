"""Hibernation, and what the supervisor does unasked."""

import contextlib
import socket

from jupyter_gpusnap.engine.linux import ports

from support.api import failure, interrupt, post, remember, route, start_cell, state
from support.host import supervisor_of, wait_for
from support.ports import quiet_port


def test_hibernate_ends_the_process_and_only_real_work_wakes_it(notebook, server):
    unchanged = remember(notebook)
    assert "Hibernated" in notebook.run("%gpusnap hibernate")
    assert supervisor_of(notebook).children() == []

    notebook.connect()  # what a page does as it reloads
    for kind, content, channel in (
        ("kernel_info_request", {}, "shell"),
        ("comm_info_request", {}, "shell"),
        ("complete_request", {"code": "se", "cursor_pos": 2}, "shell"),
        ("history_request", {"hist_access_type": "tail", "n": 1, "output": False, "raw": True}, "shell"),
        ("debug_request", {"type": "request", "command": "debugInfo", "seq": 1}, "control"),
        ("create_subshell_request", {}, "control"),
    ):
        reply = notebook.wait(notebook.send(kind, content, channel), 30)
        assert reply.status == "ok"
        assert kind != "debug_request" or reply.replies[0]["body"]["hashMethod"]  # JupyterLab fails without
    notebook.send("comm_open", {"comm_id": "c", "target_name": "jupyter.widget.control", "data": {}})
    notebook.send("comm_msg", {"comm_id": "c", "data": {"method": "request_states"}})
    interrupt(notebook)
    assert "hibernated" in notebook.run("%gpusnap status")
    name = state(notebook)["hibernated_as"]
    assert "secret (str" in notebook.run(f"%gpusnap show {name}")
    refusal = failure(notebook, f"%gpusnap rm {name}")
    assert "in use" in refusal and f"/{state(notebook)['notebook']}." in refusal
    assert (state(notebook)["state"], state(notebook)["host_bytes"]) == ("hibernated", 0)

    unchanged()
    assert state(notebook)["state"] == "running"
    assert notebook.wait(notebook.submit("1", subshell_id=reply.replies[0]["subshell_id"]), 30).status == "ok"


def can_be_given_away(port):
    """When any port will do, Linux passes over those to which a plain socket cannot be bound."""
    with socket.socket() as other, contextlib.suppress(OSError):
        other.bind(("127.0.0.1", port))
        return True
    return False


def test_a_hibernated_kernel_keeps_the_ports_that_linux_chose_for_it(site):
    notebook, fixed = site.start().open("a.ipynb"), quiet_port()
    notebook.run("import socket; listeners = [socket.socket() for _ in range(2)]")
    notebook.run(f"for each, port in zip(listeners, (0, {fixed})): each.bind(('127.0.0.1', port)); each.listen()")
    chosen = int(notebook.run("print(listeners[0].getsockname()[1])"))
    notebook.run("%gpusnap hibernate")
    assert (can_be_given_away(chosen), can_be_given_away(fixed)) == (False, True)

    with contextlib.ExitStack() as while_no_server_runs:
        ports.take(while_no_server_runs, "127.0.0.1", chosen)
        notebook.server.stop()
        notebook = site.start().open("a.ipynb")
        assert state(notebook)["state"] == "hibernated"
    assert not can_be_given_away(chosen)

    notebook.run(f"socket.create_connection(('127.0.0.1', {chosen})).close(); listeners[0].accept()[0].close()")
    notebook.run(f"listeners[0].close(); socket.socket().bind(('127.0.0.1', {chosen}))")


def test_run_all_through_hibernate(notebook):
    codes = ("seen = [1]", "%gpusnap hibernate", "seen += [2]", "%gpusnap hibernate\nseen += [3]", "print(seen)")
    results = [notebook.wait(cell) for cell in [notebook.submit(code) for code in codes]]
    assert [len(result.replies) for result in results] == [1] * 5 and results[-1].text == "[1, 2, 3]\n"


def test_from_outside_a_busy_kernel_is_not_hibernated(notebook, server):
    unchanged = remember(notebook)
    cell = start_cell(notebook, "import time; print(1, flush=True); time.sleep(300)")
    assert server.request("POST", route(notebook, "hibernate"))[1]["code"] == "busy"
    interrupt(notebook)
    notebook.wait(cell)
    assert post(notebook, "hibernate")["state"] == "hibernated"
    assert post(notebook, "resume")["state"] == "running"
    unchanged()


def test_a_hibernated_kernel_can_load_another_snapshot_and_survives_a_restart(site):
    server = site.start()
    notebook = server.open("a.ipynb")
    first = remember(notebook)
    notebook.run("%gpusnap save first")
    second = remember(notebook)
    post(notebook, "hibernate")
    notebook.run("%gpusnap load first")
    first()
    second = remember(notebook)
    notebook.run("%gpusnap hibernate")
    notebook = site.reboot(server).open("a.ipynb")
    notebook.run("%gpusnap load")
    second(notebook)


def test_looking_at_an_older_snapshot_does_not_cost_the_newer_one(notebook):
    notebook.run("%gpusnap save early")
    later = remember(notebook)
    name = post(notebook, "hibernate")["hibernated_as"]
    notebook.run("%gpusnap load early")
    post(notebook, "hibernate")
    notebook.run(f"%gpusnap load {name}")
    later()


def test_no_code_is_dropped_or_repeated_around_the_magic(notebook):
    for code in (
        "for i in range(2):\n    %gpusnap hibernate",
        "get_ipython().run_line_magic('gpusnap', 'hibernate'); print(1)",
        "%gpusnap hibernate\nprint(1)\n%gpusnap hibernate",
    ):
        assert "cell of its own" in failure(notebook, code)
    notebook.run("%gpusnap save carried --continue\n%gpusnap hibernate\nprint('after')")
    assert notebook.run("%gpusnap load carried").endswith("after")


def test_only_a_kernel_that_is_really_idle_is_hibernated(site):
    server = site.start("--GpuSnapApp.hibernate_after=3")
    spin = "import time\nwhile True: sum(range(10**6)); time.sleep(0.02)"
    working = []
    for name, code in (
        ("thread", f"import threading; threading.Thread(target=exec, args=[{spin!r}, {{}}], daemon=True).start()"),
        ("child", f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {spin!r}])"),
        ("cell", "import time; print(1, flush=True); time.sleep(300)"),
    ):
        working.append(server.open(f"{name}.ipynb"))
        start_cell(working[-1], f"{code}\nprint(1)")
    idle = server.open("idle.ipynb")
    unchanged = remember(idle)
    wait_for(lambda: state(idle)["state"] == "hibernated")
    assert [state(notebook)["state"] for notebook in working] == ["running"] * 3
    unchanged()


def test_the_timer_keeps_the_last_few_and_the_limit_spares_named_ones(site):
    notebook = site.start().open("a.ipynb")
    unchanged = remember(notebook)
    notebook.run("%gpusnap save named")
    notebook.run("import threading; threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()")
    assert "every 0.5 s, keeping the last 2" in notebook.run("%gpusnap auto 0.5 s --keep 2")
    seen = set()
    wait_for(lambda: seen.update(site.names()) or len(seen) >= 5)
    assert "off" in notebook.run("%gpusnap auto off")
    notebook.run("%gpusnap check")  # waits for one that is under way
    assert [snapshot.reason for snapshot in site.store.snapshots()] == ["timer", "timer", "user"]
    unchanged()

    other = site.start("--GpuSnapApp.store_limit=1MB").open("b.ipynb")
    other.run("%gpusnap hibernate")
    assert [snapshot.reason for snapshot in site.store.snapshots()] == ["hibernate", "timer", "user"]
