"""The side panel."""

import re

from playwright.sync_api import expect

from support.host import wait_for
from support.stored import put

NAME, NOTE = "<img src=x id=injected> 50%? #é", "<b id=injected>bold<b>"
BUSY = """
import os, time
weights = bytearray(os.urandom(3 << 20))
print(weights[:8].hex())
while not os.path.exists("go"):
    time.sleep(0.02)
weights[:8].hex()
"""


def test_save_load_open_and_delete(lab):
    lab.open("work.ipynb", BUSY.strip())
    lab.menu("Kernel", "Show Kernel Snapshots")
    expect(lab.panel).to_contain_text("No snapshots yet")

    lab.submit(0)
    expect(lab.output(0)).to_have_text(re.compile("[0-9a-f]{16}"))
    secret = lab.text(0)
    lab.save_as(NAME, NOTE)
    card = lab.card(NAME)
    for shown in (NAME, NOTE, "cell running", "GPU 0 B", "Host", "weights bytearray", "3.0 MiB", "import os, time"):
        expect(card).to_contain_text(shown)

    card.get_by_role("button", name="Load", exact=True).click()
    expect(lab.dialog).to_contain_text(re.compile(f"Replace the kernel.*{re.escape(NAME)}"))
    expect(lab.page.locator("#injected")).to_have_count(0)
    lab.press("Cancel")

    # The running cell is not in the new notebook, so one is made for its output.
    card.get_by_role("button", name="New Notebook").dblclick()
    expect(lab.cells.first).to_contain_text("# The cell that was running")
    expect(lab.prompt(0)).to_contain_text("*")
    (lab.site.root / "go").touch()
    expect(lab.output(0)).to_contain_text(f"'{secret}'")
    assert sorted(path.name for path in lab.site.root.glob("*.ipynb")) == ["Untitled.ipynb", "work.ipynb"]
    assert sorted(each["path"] for each in lab.server.call("GET", "api/sessions")) == ["Untitled.ipynb", "work.ipynb"]

    card.get_by_role("button", name="Delete").press("Enter")
    expect(lab.dialog).to_contain_text("Delete the snapshot?")
    lab.press("Cancel")
    expect(lab.dialog).to_have_count(0)
    assert lab.site.names() == [NAME]
    card.get_by_role("button", name="Delete").click()
    lab.press("Delete")
    expect(lab.panel).to_contain_text("No snapshots yet")
    expect(lab.panel).to_be_focused()
    assert lab.site.names() == []


def test_finding_the_right_snapshot(lab):
    def search(text):
        lab.panel.get_by_label("Search snapshots").fill(text)

    def row(name):
        return lab.dialog.get_by_role("row").filter(has=lab.page.get_by_role("rowheader", name=name, exact=True))

    lab.start(f"--GpuSnapApp.remote_url={lab.site.home / 'remote'}")
    lab.open("work.ipynb", "a = b = c = d = 0; lr = 0.5; rows = [0] * 999", "lr = 0.25; del rows", "len(old)")
    lab.run(0)
    lab.save_as("fast", "Café")
    lab.run(1)
    lab.save_as("slow")
    wait_for(lambda: lab.server.call("GET", "api/gpusnap/snapshots/slow")["location"] == "both")
    put(lab.site.store, "theirs", notebook=str(lab.site.root / "other.ipynb"))

    lab.menu("Kernel", "Show Kernel Snapshots")
    names = lab.panel.get_by_role("heading", level=4)
    expect(lab.card("slow")).to_contain_text(re.compile("iB its own.*local and remote"))
    expect(lab.card("slow").get_by_role("list", name="Values")).to_have_text("lr=0.25")
    expect(lab.panel).to_contain_text("MiB on disk")
    lab.expect_legible_in_both_themes("slow", "local and remote")
    for text, found in (("lr = 0.25", ["slow"]), (" CAFE\u0301  list", ["fast"]), ("th*s", ["theirs"]), ("(", [])):
        search(text)
        expect(names).to_have_text(found)
    search("")

    lab.card("fast").get_by_role("button", name="Details").press("Enter")
    expect(row("rows")).to_contain_text(re.compile("list.*999"))
    expect(row("ipykernel")).to_be_attached()
    lab.press("Compare…")
    expect(lab.dialog.get_by_role("combobox")).to_be_focused()
    lab.type("Enter")
    expect(row("lr").get_by_role("cell")).to_have_text(["changed", "0.5", "0.25"])
    expect(row("rows")).to_contain_text("removed")
    lab.type("Escape")
    expect(lab.card("fast").get_by_role("button", name="Details")).to_be_focused()

    lab.menu("Kernel", "Manage Snapshots", "Delete Kernel Snapshot…")
    choice = lab.dialog.get_by_role("combobox")
    expect(choice).to_have_css("appearance", "auto")
    expect(choice.locator("option")).to_contain_text(["slow (", "fast (", "theirs (other.ipynb, "])
    choice.select_option("theirs")
    lab.press("Continue")
    lab.press("Delete")
    lab.wait_for_toast("Deleted “theirs”")
    assert sorted(lab.site.names()) == ["fast", "slow"]

    # The panel is under test, not the store, so these 999 exist only in the answer.
    listed = lab.server.call("GET", "api/gpusnap/snapshots")
    other = {**listed[0], "notebook": "other.ipynb", "location": "remote"}
    others = [{**other, "id": str(n), "name": f"run-{n}"} for n in range(999)]
    lab.page.route(re.compile(r"/api/gpusnap/snapshots\?\d+$"), lambda route: route.fulfill(json=others + listed))
    lab.panel.get_by_role("button", name="Refresh").click()
    expect(names).to_have_text(["slow", "fast", *(f"run-{n}" for n in range(20))])
    lab.panel.get_by_role("button", name="Show More (979 left)").click()
    expect(names).to_have_count(42)
    search("RUN-998")
    expect(names).to_have_text(["run-998"])
    expect(lab.card("run-998").get_by_text("remote", exact=True)).to_be_visible()
