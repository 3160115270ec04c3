"""The Kernel menu's verbs, and what is shown when they fail."""

import os
import re
import shlex
import socket
import sys

from playwright.sync_api import expect

from support.ports import quiet_port

SECRET = "import os\nsecret = os.urandom(8).hex()\nprint(secret)"
# Beside JupyterLab's own "Idle" or "Busy", it names no second state.
AWAKE = re.compile(r"^(No GPU|GPU [\d.]+ \w+)$")
SLOW_SESSIONS = """() => {
    const {sessions} = jupyterapp.serviceManager, ask = sessions.requestRunning.bind(sessions);
    sessions.requestRunning = () => new Promise(later => setTimeout(later, 1500)).then(ask);
}"""
# As JupyterLab does by itself, at a random time, once it has reached a server that does not know the kernel.
TAKE_FOR_DEAD = "jupyterapp.shell.currentWidget.sessionContext.session?.kernel._updateStatus('dead')"


def test_run_all_passes_through_load(lab):
    lab.open("work.ipynb", "secret = 'lost'", "%gpusnap load kept\n6 * 7", "print(secret)", "print('the end')")
    other = lab.server.open("other.ipynb")
    secret = other.run(SECRET)
    for code in ("pass", "pass", "%gpusnap save kept"):
        other.run(code)
    other.close()

    lab.menu("Run", "Run All Cells")

    expect(lab.output(3)).to_have_text("the end")
    assert "kept" in lab.text(1)
    assert lab.text(2) == secret
    expect(lab.cells.locator(".jp-InputPrompt")).to_have_text(["[1]:", "[5]:", "[6]:", "[7]:"])
    expect(lab.output(1).locator(".jp-OutputPrompt").last).to_have_text("[5]:")


def test_hibernation_outlasts_the_page_and_the_server_and_ends_with_the_next_cell(lab):
    lab.open("work.ipynb", SECRET, "print(secret)")
    secret = lab.run(0)
    expect(lab.status).to_have_text(AWAKE)
    lab.menu("Kernel", "Hibernate Kernel (Free All Memory)")
    expect(lab.status).to_have_text("Hibernated")

    lab.restart_server()
    lab.reload()
    expect(lab.status).to_have_text("Hibernated")
    expect(lab.banner).to_contain_text("The kernel is hibernated")
    lab.menu("Kernel", "Show Kernel Memory and State")
    expect(lab.dialog).to_contain_text(re.compile("StateHibernated.*Host memory0 B"))
    lab.press("Close")
    assert lab.kernel_status()["state"] == "hibernated"

    assert lab.run(1) == secret
    expect(lab.prompt(1)).to_have_text("[2]:")
    expect(lab.status).to_have_text(AWAKE)
    expect(lab.banner).to_have_count(0)

    lab.menu("Kernel", "Hibernate Kernel (Free All Memory)")
    lab.banner.get_by_role("button", name="Wake Now").click()
    lab.wait_for_toast("is awake")
    assert lab.kernel_status()["state"] == "running"

    # This time the page stays open. Until it has let go of the old session, a cell would go to the dead kernel.
    lab.page.evaluate(SLOW_SESSIONS)
    lab.menu("Kernel", "Hibernate Kernel (Free All Memory)")
    expect(lab.status).to_have_text("Hibernated")
    lab.restart_server()
    lab.page.evaluate(TAKE_FOR_DEAD)
    expect(lab.banner).to_contain_text("Carry on from the snapshot")
    assert lab.run(1) == secret


def test_progress_check_suspend_and_timer(lab, criu):
    # CRIU waits for a file before each dump, so that the save stands in one phase for as long as it takes to look.
    gate, slow_criu = lab.site.home / "gate", lab.site.home / "slow-criu"
    wait = f'case " $* " in *" dump "*) until [ -e {gate} ]; do sleep 0.05; done;; esac'
    slow_criu.write_text(f'#!/bin/sh\n{wait}\nexec {shlex.quote(criu)} "$@"\n')
    slow_criu.chmod(0o755)
    lab.start(env={"JUPYTER_GPUSNAP_CRIU": str(slow_criu)})
    lab.open("work.ipynb", SECRET)

    # JupyterLab fetches the code for notifications when the first is due. Here it comes late, as on a slow link.
    lab.page.route("**/static/lab/*.js*", lambda route: None)
    lab.save_button.click()
    expect(lab.status).to_have_text(re.compile(r"Saving: writing memory, \d.* of [\d.]+ MiB"))
    lab.page.unroute("**/static/lab/*.js*")
    lab.wait_for_toast("Saving the kernel of work.ipynb")
    lab.wait_for_toast("writing memory, ")
    gate.touch()
    lab.wait_for_toast("Saved “work-")

    lab.menu("Kernel", "Check Whether Kernel Can Be Saved")
    expect(lab.dialog).to_contain_text("A save would work")
    lab.press("Close")

    lab.menu("Kernel", "Suspend Kernel (Free GPU)")
    lab.wait_for_toast("nothing to free")

    lab.menu("Kernel", "Save Snapshots Periodically")
    lab.dialog.get_by_label("Every").fill("soon")
    lab.press("Turn On")
    expect(lab.dialog).to_contain_text("not a duration")
    lab.press("Close")
    expect(lab.dialog.get_by_label("Every")).to_have_value("soon")
    lab.dialog.get_by_label("Every").fill("2h")
    lab.press("Turn On")
    lab.wait_for_toast("Saving every 2 h")
    expect(lab.status).to_contain_text("| Saves every 2 h")
    lab.run(0)
    lab.restart_kernel()
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus === 'idle'")
    status = lab.kernel_status()
    assert (status["fresh"], status["auto"]) == (True, {"seconds": 7200, "keep": 3})
    expect(lab.status).to_contain_text("| Saves every 2 h")

    lab.page.keyboard.press("Control+Shift+C")
    lab.page.locator(".lm-CommandPalette-input").fill("Save Snapshots Periodically")
    lab.page.locator(".lm-CommandPalette-item[data-command='gpusnap:auto']").click()
    lab.wait_for_toast("Periodic snapshots are off")
    assert lab.kernel_status()["auto"] is None
    expect(lab.status).to_have_text(AWAKE)


def test_refusals_show_their_remedy_and_can_be_overridden(lab):
    hold = f"""
import socket, sqlite3
listener = socket.create_server(("127.0.0.1", {quiet_port()}))
db = sqlite3.connect("runs.db")
db.execute("create table runs (name)")
db.execute("insert into runs values ('saved')")
print(listener.getsockname()[1])
"""
    let_go = "listener.close()\ndb.execute(\"insert into runs values ('later')\")\ndb.commit()"
    lab.open(
        "work.ipynb", hold, let_go, "print(listener.getsockname()[1])", "db.execute('select * from runs').fetchall()"
    )
    other = lab.server.open("other.ipynb")
    other.run("%gpusnap save best")
    other.close()
    port = int(lab.run(0))

    lab.save_as("best")
    expect(lab.dialog).to_contain_text("Choose another name, or replace that snapshot.")
    lab.press("Replace It")
    lab.wait_for_toast("Saved “best”")
    assert os.path.basename(lab.site.store.get("best").notebook) == "work.ipynb"

    lab.run(1)
    with socket.create_server(("127.0.0.1", port)):
        lab.menu("Kernel", "Load Kernel Snapshot…")
        lab.press("Load")
        expect(lab.dialog).to_contain_text("Replace the kernel?")
        lab.press("Load")
        expect(lab.dialog).to_contain_text(re.compile(f"was not loaded.*port {port}.*End that program, or load anyway"))
        lab.press("Load Anyway")
        expect(lab.dialog).to_contain_text(re.compile(f"Loaded with warnings.*{port}"))
        lab.press("Close")
    assert int(lab.run(2)) != port

    lab.menu("Kernel", "Load Kernel Snapshot…")
    lab.press("Load")
    expect(lab.dialog).to_contain_text("Replace the kernel?")
    lab.press("Load")
    expect(lab.dialog).to_contain_text(re.compile("was not loaded.*runs.db.*“Use a Copy”"))
    expect(lab.dialog.get_by_role("button")).to_have_text(["Cancel", "Use a Copy", "Roll File Back"])
    lab.press("Roll File Back")
    expect(lab.dialog).to_contain_text(re.compile("Loaded with warnings.*runs.replaced-1.db"))
    lab.press("Close")
    assert lab.run(3) == "[('saved',)]"


def test_a_host_or_kernel_that_cannot_save_says_why_and_a_load_still_asks_after_a_repair(lab, criu):
    link = lab.site.home / "criu"
    link.symlink_to(criu)
    lab.start(env={"JUPYTER_GPUSNAP_CRIU": str(link)})
    script = lab.site.home / "foreign.py"
    script.write_text("from ipykernel.kernelapp import launch_new_instance\nlaunch_new_instance()")
    lab.site.add_kernel("foreign", [sys.executable, str(script), "-f", "{connection_file}"])
    lab.open("work.ipynb", SECRET, "print(secret)")
    name = lab.save()
    secret = lab.run(0)
    link.unlink()
    lab.reload()
    expect(lab.save_button).to_have_attribute("title", re.compile("Cannot save.*not a program.*gpusnap setup"))

    lab.save_as("wanted", "with a note")
    expect(lab.dialog).to_contain_text(re.compile("was not saved.*not a program.*jupyter gpusnap setup"))
    lab.press("Close")
    expect(lab.dialog.get_by_label("Name")).to_have_value("wanted")
    lab.press("Cancel")
    lab.menu("Kernel", "Load Kernel Snapshot…")
    lab.press("Load")
    expect(lab.dialog).to_contain_text(re.compile("was not loaded.*not a program"))
    lab.press("Close")
    assert lab.site.names() == [name]

    link.symlink_to(criu)
    lab.menu("Kernel", "Load Kernel Snapshot…")
    lab.press("Load")
    expect(lab.dialog).to_contain_text("Replace the kernel?")
    lab.press("Cancel")
    assert lab.run(1) == secret
    lab.menu("Kernel", "Save Kernel Snapshot As…")
    expect(lab.dialog.get_by_label("Note")).to_have_value("with a note")
    lab.press("Save")
    lab.wait_for_toast("Saved “wanted”")

    lab.page.evaluate("void jupyterapp.shell.currentWidget.sessionContext.changeKernel({name: 'foreign'})")
    expect(lab.save_button).to_have_attribute("title", re.compile("Cannot save.*Only IPython kernels"))


def test_the_debugger_is_in_the_way_only_while_it_is_on(lab):
    def switch(label):
        lab.page.get_by_role("button", name=f"{label} Debugger").click()
        expect(lab.page.locator(".jp-NotebookPanel[data-jp-debugger]")).to_have_count(int(label == "Enable"))

    lab.open("work.ipynb", SECRET, "print(secret)")
    secret = lab.run(0)
    switch("Enable")
    lab.save_button.click()
    expect(lab.dialog).to_contain_text(re.compile("was not saved.*debugger"))
    lab.press("Close")

    switch("Disable")
    lab.load_over_live_state(lab.save())

    switch("Enable")
    lab.cells.nth(1).locator(".cm-breakpoint-gutter .cm-gutterElement").last.click()
    expect(lab.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    lab.submit(1)
    expect(lab.page.locator(".jp-DebuggerEditor-highlight").first).to_be_attached()
    assert lab.text(1) == ""
    lab.command("debugger:continue")
    expect(lab.output(1)).to_have_text(secret)
