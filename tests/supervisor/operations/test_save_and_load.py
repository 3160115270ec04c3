import json
import re
import stat
from pathlib import Path

import pytest

from support import users
from support.api import failure, interrupt, post, remember, start_cell, state
from support.host import alive, fingerprint, private_folders, processes_of, supervisor_of, wait_for

COUNT = """
import os, time
number = 0
while not os.path.exists({stop!r}):
    number += 1
    print(number, flush=True)
    time.sleep(0.002)
"""


def numbers(text):
    return [int(number) for number in re.findall(r"^\d+$", text, re.M)]


def test_load_goes_back_in_time_any_number_of_times(notebook, shared_site):
    unchanged = remember(notebook)
    notebook.run("%gpusnap save back")
    stored = fingerprint(shared_site.store.root / "snapshots")
    for _ in range(3):
        notebook.run("secret = 'spoilt'")
        assert "Loaded 'back'" in notebook.run("%gpusnap load")
        unchanged()
    assert notebook.wait(notebook.submit("1")).replies[0]["execution_count"] == 4
    assert fingerprint(shared_site.store.root / "snapshots") == stored
    assert stat.S_IMODE(shared_site.store.root.stat().st_mode) == 0o700


def test_two_copies_are_independent(notebook, server):
    same = remember(notebook)
    notebook.run("%gpusnap save copies")
    other = server.open("copy.ipynb")
    other.run("%gpusnap load copies")
    same(other)
    other.run("secret = 'mine'")
    same(notebook)
    cell = other.submit(
        "import multiprocessing as m; m.get_context('fork').Process(target=print, args=[secret]).start()"
    )
    other.read_until(lambda: "mine" in other.results[cell].text, 30)
    other.close()


def test_a_forked_worker_does_not_bring_the_history_database_along(notebook):
    notebook.run("import multiprocessing; pool = multiprocessing.get_context('fork').Pool(1)\n%gpusnap save forked")
    assert "history" not in notebook.run("%gpusnap load forked")
    assert notebook.run("print(pool.apply(abs, [-3]))") == "3"


def test_run_all_through_save_and_load_runs_every_cell_once(notebook, shared_site):
    def mark(name):
        return f"open('marks', 'a').write('{name} '); seen.append('{name}')"

    codes = ["seen = []", mark("a"), f"%gpusnap save all\n{mark('b')}", mark("c"), "%gpusnap load all", mark("d")]
    results = [notebook.wait(cell) for cell in [notebook.submit(code) for code in (*codes, "print(seen)")]]
    assert results[-1].text.strip() == "['a', 'd']"
    assert (shared_site.root / "marks").read_text() == "a b c d "
    for result in results:
        states = [m["content"]["execution_state"] for m in result.outputs if m["header"]["msg_type"] == "status"]
        assert ([reply["status"] for reply in result.replies], states) == (["ok"], ["busy", "idle"])


def test_code_after_a_load_line_runs_in_the_loaded_kernel(notebook):
    notebook.run("x = 'old'\n%gpusnap save rest")
    assert notebook.run("x = 'new'\n%gpusnap load rest\nprint(x)").endswith("\nold")
    assert "rest of this cell did not run" in notebook.run("if True:\n    %gpusnap load rest\n    print(x)")


def test_continue_carries_on_under_the_load_cell(notebook):
    loop = "for i in range(4):\n    if i == 2:\n        %gpusnap save loop --continue\n    print(i)\n'end'"
    assert numbers(notebook.run(loop)) == [0, 1, 2, 3]
    loaded = notebook.run("%gpusnap load loop")
    assert numbers(loaded) == [2, 3] and loaded.endswith("'end'")


def test_a_busy_kernel_is_saved_without_losing_a_line_and_carries_on(notebook, server, shared_site):
    cell = start_cell(notebook, COUNT.format(stop="stop-busy"))
    queued = notebook.submit("open('queued', 'a').write('x')")
    saved = [post(notebook, "snapshot", name="busy") for _ in range(2)][-1]
    assert saved["running_cell"]["msg_id"] == cell and saved["running_cell"]["cell_id"] == f"cell-{cell}"
    (shared_site.root / "stop-busy").touch()
    seen = numbers(notebook.wait(cell).text)
    assert seen == list(range(1, len(seen) + 1)) and notebook.wait(queued).status == "ok"
    (shared_site.root / "stop-busy").unlink()

    # By the magic, the output goes under the load cell.
    load = notebook.submit("%gpusnap load busy")
    notebook.read_until(lambda: len(numbers(notebook.results[load].text)) > 20)
    interrupt(notebook)
    assert notebook.wait(load).replies[0]["ename"] == "KeyboardInterrupt"
    again = numbers(notebook.results[load].text)
    assert again[0] > 1 and again == list(range(again[0], again[0] + len(again)))

    # From outside, it goes to the cell that it came from, which has had its one reply.
    other = server.open("busy-copy.ipynb")
    post(other, "restore", name="busy")
    other.read_until(lambda: len(numbers(other.results[cell].text)) > 20)
    assert numbers(other.results[cell].text)[0] == again[0]
    assert server.call("GET", f"api/kernels/{other.kernel_id}")["execution_state"] == "busy"
    interrupt(other)
    other.read_until(lambda: other.results[cell].outputs[-1]["content"].get("execution_state") == "idle")
    other.wait(other.send("kernel_info_request", {}))  # a cell sent at once would count as queued behind the error
    assert other.run("print(number > 20)") == "True" and other.results[cell].replies == []
    assert (shared_site.root / "queued").read_text() == "x"
    other.close()


def test_loading_over_a_busy_kernel_answers_its_cells(notebook):
    unchanged = remember(notebook)
    notebook.run("%gpusnap save idle")
    running, queued = start_cell(notebook, COUNT.format(stop="never")), notebook.submit("secret = 1")
    post(notebook, "restore", name="idle")
    assert "replaced by a snapshot" in notebook.wait(running).error
    assert notebook.wait(queued).status == "aborted"
    unchanged()


def test_going_back_within_a_running_cell_still_gives_it_one_reply(notebook, shared_site):
    cell = start_cell(notebook, COUNT.format(stop="stop-within"))
    post(notebook, "snapshot", name="within")
    post(notebook, "restore", name="within")
    (shared_site.root / "stop-within").touch()
    notebook.wait(cell)
    notebook.run("1")
    assert [reply["status"] for reply in notebook.results[cell].replies] == ["ok"]


def test_a_cell_waiting_in_input_asks_again_after_a_load(notebook):
    cell = notebook.submit("print(input('name?') * 2)")
    notebook.read_until(lambda: notebook.prompts)
    post(notebook, "snapshot", name="asking")
    notebook.send("input_reply", {"value": "a"}, "stdin")
    assert notebook.wait(cell).text == "aa\n"
    load = notebook.submit("%gpusnap load asking")
    notebook.read_until(lambda: len(notebook.prompts) == 2)
    notebook.send("input_reply", {"value": "b"}, "stdin")
    assert notebook.wait(load).text.endswith("bb\n")


def test_subshells_and_widgets_agree_with_the_page_after_a_load(notebook):
    slider = notebook.run("import ipywidgets; slider = ipywidgets.IntSlider(7); print(slider.model_id)")
    notebook.run("%gpusnap save page")
    later = notebook.run("slider.value = 9; print(ipywidgets.Button().model_id)")
    subshell = notebook.wait(notebook.send("create_subshell_request", {}, "control")).replies[0]["subshell_id"]
    for result in notebook.results.values():
        result.outputs.clear()
    notebook.run("%gpusnap load page")

    def told(kind, comm):
        messages = (m for result in notebook.results.values() for m in result.outputs)
        return [m["content"] for m in messages if m["header"]["msg_type"] == kind and m["content"]["comm_id"] == comm]

    notebook.read_until(lambda: told("comm_msg", slider) and told("comm_close", later), 30)
    assert told("comm_msg", slider)[-1]["data"]["state"]["value"] == 7
    update = {"comm_id": slider, "data": {"method": "update", "state": {"value": 3}, "buffer_paths": []}}
    notebook.send("comm_msg", update, subshell_id=subshell)
    wait_for(lambda: notebook.wait(notebook.submit("print(slider.value)", subshell_id=subshell)).text == "3\n")


def test_history_is_kept_around_a_save_and_after_a_load(notebook):
    notebook.run("before_the_save = 1\n%gpusnap save history")
    notebook.run("%gpusnap load history")
    notebook.run("after_the_load = 1")
    found = notebook.run("get_ipython().history_manager.writeout_cache()\n%history -g _the_")
    assert "before_the_save" in found and "after_the_load" in found


def mounts_of(site, server):
    """Those that a load could make. Other tests' mounts come and go meanwhile."""
    lines = Path(f"/proc/{server.process.pid}/mountinfo").read_text().splitlines()
    return [line for line in lines if site.home.name in line or line.split()[4] in ("/proc", "/dev/shm")]


@pytest.mark.parametrize("any_site", users.KINDS, indirect=True)
def test_a_loaded_kernel_restarts_and_shuts_down_and_leaves_nothing(any_site):
    site = any_site
    server = site.start()
    notebook = server.open("a.ipynb")
    mounts_before = mounts_of(site, server)
    notebook.run("import subprocess; child = subprocess.Popen(['sleep', '300'])\n%gpusnap save one")
    notebook.run("%gpusnap load one")
    loaded = processes_of(server)
    server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
    notebook.connect()
    assert notebook.run("print('child' in dir())") == "False"
    assert not any(map(alive, loaded))

    notebook.run("%gpusnap load")
    loaded = processes_of(server)
    notebook.close()
    wait_for(lambda: not any(map(alive, loaded)))
    assert private_folders(site.temp) == list((site.store.root / "work").iterdir()) == []
    assert mounts_of(site, server) == mounts_before != []


def test_the_servers_token_reaches_neither_kernel_nor_snapshot(site):
    server = site.start()
    notebook = server.open("a.ipynb")
    assert server.token not in notebook.run("import os; print(os.environ, open('/proc/self/environ').read())")
    notebook.run("%gpusnap save one")
    assert not any(server.token.encode() in data for data in fingerprint(site.store.root).values())


def test_two_servers_share_a_store(site):
    first, second = site.start().open("a.ipynb"), site.start().open("b.ipynb")
    checks = remember(first), remember(second)
    cells = first.submit("%gpusnap save a"), second.submit("%gpusnap save b")
    assert first.wait(cells[0]).status == second.wait(cells[1]).status == "ok"
    assert "taken by" in failure(second, "%gpusnap save a")
    first.run("%gpusnap load b")
    second.run("%gpusnap load a\n%gpusnap rm a")
    checks[1](first)
    checks[0](second)
    assert [entry["name"] for entry in json.loads(site.cli("verify", "--json").stdout) if entry["ok"]] == ["b"]
    assert state(first)["fresh"] is False


def test_the_threads_of_a_save_leave_the_supervisor_no_heaps_that_it_cannot_give_back(notebook):
    notebook.run("import os; data = os.urandom(2**25)\n%gpusnap save")
    # glibc reserves 64 MiB of addresses for each.
    areas = supervisor_of(notebook).memory_maps(grouped=False)
    assert [each.addr for each in areas if each.perms == "---p" and each.size > 2**24] == []
