"""JupyterLab or Notebook in one page, and the server behind it, driven as a person would."""

import json
import signal
import uuid
from pathlib import Path

from playwright.sync_api import expect

from support.host import wait_for
from support.ports import quiet_port

PATIENCE_MS = 90_000

_LEAST_CONTRAST = 4.5  # WCAG's level AA
_PANEL = "window.jupyterapp?.shell.currentWidget"
_RUN_CELL = """async index => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = index;
    await jupyterapp.commands.execute('notebook:run-cell');
}"""
_UNDONE = """[...document.querySelectorAll('.jp-CodeCell .jp-Cell-inputWrapper')]
    .flatMap((input, index) => getComputedStyle(input, '::before').content === '"undone"' ? [index] : [])"""
# Notifications close by themselves, and a test on a busy machine could look too late.
_RECORD_TOASTS = """
window.toasts = new Set();
new MutationObserver(() => {
    document.querySelectorAll('.Toastify__toast').forEach(toast => toasts.add(toast.textContent));
}).observe(document, {childList: true, characterData: true, subtree: true});
"""
_QUIET_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    # Or cells that are out of view are not in the document.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class FrontEnd:
    def __init__(self, site, page):
        self.site, self.page, self.server = site, page, None
        self.banner = page.locator(".jp-gpusnap-banner:visible")
        self.dialog = page.locator(".jp-Dialog-content")
        self.panel = page.get_by_role("region", name="Kernel Snapshots")
        self.status = page.locator(".jp-gpusnap-status")
        notebook = page.locator(".jp-NotebookPanel").last
        self.save_button = notebook.locator("[data-command='gpusnap:save']")
        self.interrupt_button = notebook.locator("[data-command='notebook:interrupt-kernel']")
        self.cells = notebook.locator(".jp-CodeCell")
        page.add_init_script(_RECORD_TOASTS)
        page.on("pageerror", lambda error: print("page error:", error))
        page.on("dialog", lambda dialog: dialog.accept())  # "Leave site?"

    # The server

    def start(self, *args, **options):
        for plugin, values in _QUIET_SETTINGS.items():
            self.configure(plugin, values)
        self._token, self._options = uuid.uuid4().hex, options
        self._args = [
            f"--port={quiet_port()}",
            "--ServerApp.port_retries=0",
            f"--IdentityProvider.token={self._token}",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            *args,
        ]
        self._launch()

    def configure(self, plugin, values):
        path = self.site.home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    def _launch(self):
        self.server = self.site.start(*self._args, **self._options)
        self.server.token = self._token

    def restart_server(self, how=signal.SIGTERM):
        self.server.stop(how)
        self._launch()

    def shut_down_from_the_menu(self):
        self.page.evaluate("window.close = () => {}")
        self.menu("File", "Shut Down")
        self.press("Shut Down")
        self.server.process.wait(PATIENCE_MS / 1000)

    def restart_kernel(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")

    def kernel_status(self):
        kernel = self.page.evaluate(f"{_PANEL}.sessionContext.session.kernel.id")
        return self.server.call("GET", f"api/gpusnap/kernels/{kernel}")

    # The notebook

    def open(self, path, *sources, app="lab/tree", kernel="python3"):
        if self.server is None:
            self.start()
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        notebook = {
            "cells": [{**blank, "id": f"cell-{index}", "source": source} for index, source in enumerate(sources)],
            "metadata": {"kernelspec": {"name": kernel, "display_name": kernel}},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        (self.site.root / path).write_text(json.dumps(notebook))
        self.page.goto(f"{self.server.url}{app}/{path}?token={self._token}")
        self.wait_until_connected()

    def reload(self, idle=True):
        self.page.reload()
        self.wait_until_connected(idle)

    def second_tab(self, path):
        """In a workspace of its own, as JupyterLab would arrange."""
        tab = FrontEnd(self.site, self.page.context.new_page())
        tab.server = self.server
        tab.page.goto(f"{self.server.url}lab/workspaces/second/tree/{path}?token={self._token}")
        tab.wait_until_connected(idle=False)
        return tab

    def wait_until_connected(self, idle=True):
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel?.connectionStatus === 'connected'")
        if idle:
            self.page.evaluate(f"async () => void await {_PANEL}.sessionContext.session.kernel.info")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
        expect(self.save_button).to_be_visible()

    def save_file(self):
        self.page.evaluate(f"{_PANEL}.context.save()")

    def submit(self, index):
        self.page.evaluate(f"void ({_RUN_CELL})({index})")

    def run(self, index):
        """The cell's output, once it has ended."""
        self.page.evaluate(_RUN_CELL, index)
        return self.text(index)

    def text(self, index):
        """Streams and results, from the notebook's model: the page draws them a moment later."""
        outputs = self.page.evaluate(f"index => {_PANEL}.model.cells.get(index).outputs.toJSON()", index)
        parts = (each.get("text") or each.get("data", {}).get("text/plain") or each.get("evalue") for each in outputs)
        return "".join("".join(part or "") for part in parts).strip()

    def output(self, index):
        return self.cells.nth(index).locator(".jp-Cell-outputArea")

    def prompt(self, index):
        return self.cells.nth(index).locator(".jp-InputPrompt")

    # The extension

    def menu(self, menu, *items):
        self._wait_until_enabled(items[-1])
        self.page.get_by_role("menubar").get_by_text(menu, exact=True).click()
        for item in items:
            self.page.locator(".lm-Menu-item:not(.lm-mod-disabled)").get_by_text(item, exact=True).click()

    def toolbar_menu(self, item):
        """By keyboard."""
        self._wait_until_enabled(item)
        self.page.locator(".jp-gpusnap-menuButton .jp-ToolbarButtonComponent").press("Enter")
        expect(self.page.locator(".lm-Menu")).to_be_focused()
        enabled = self.page.locator(".lm-Menu-item[data-type=command]:not(.lm-mod-disabled) .lm-Menu-itemLabel")
        self.type(*["ArrowDown"] * (enabled.all_inner_texts().index(item) + 1), "Enter")

    def _wait_until_enabled(self, item):
        # An open menu does not notice that one of its commands has become available.
        self.page.wait_for_function(
            """item => {
                const {commands} = jupyterapp;
                const ours = commands.listCommands().filter(id => id.startsWith('gpusnap:'));
                return ours.every(id => commands.label(id) !== item || commands.isEnabled(id));
            }""",
            arg=item,
        )

    def press(self, label):
        self.dialog.get_by_role("button", name=label, exact=True).click()

    def type(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def command(self, id):
        self.page.evaluate("id => void jupyterapp.commands.execute(id)", id)

    def wait_for_toast(self, text):
        self.page.wait_for_function("text => [...toasts].some(toast => toast.includes(text))", arg=text)

    def expect_undone(self, *indices):
        self.page.wait_for_function(f"indices => String({_UNDONE}) === String(indices)", arg=list(indices))

    def expect_legible_in_both_themes(self, *texts):
        """All of the extension that is in view, which must include these `texts`. It ends in the light theme."""

        def faults():
            found = self.page.evaluate(Path(__file__).with_name("contrast.js").read_text())
            return set(texts) - {text for text, _ in found}, [each for each in found if each[1] < _LEAST_CONTRAST]

        for theme in ("JupyterLab Dark", "JupyterLab Light"):
            self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
            expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
            try:
                wait_for(lambda: not any(faults()))
            except AssertionError:
                raise AssertionError(f"missing and faint in {theme}: {faults()}") from None

    def card(self, name):
        return self.panel.get_by_role("listitem", name=name, exact=True)

    def save(self):
        """With the toolbar button. Returns the snapshot's name."""
        before = set(self.site.names())
        response = self._until_answered("/snapshot", self.save_button.click)
        assert response.ok, response.text()
        (name,) = set(self.site.names()) - before
        self.wait_for_toast(f"Saved “{name}”")
        return name

    def save_as(self, name, note=""):
        self.menu("Kernel", "Save Kernel Snapshot As…")
        self.dialog.get_by_label("Name").fill(name)
        self.dialog.get_by_label("Note").fill(note)
        self._until_answered("/snapshot", lambda: self.press("Save"))

    def accept_offer(self):
        self.until_loaded(self.banner.get_by_role("button", name="Load Snapshot").click)

    def load_over_live_state(self, name, button="Load"):
        self.menu("Kernel", "Load Kernel Snapshot…")
        self.dialog.get_by_role("combobox").select_option(name)
        self.press("Load")
        expect(self.dialog).to_contain_text("Replace the kernel?")
        self.until_loaded(lambda: self.press(button))

    def until_loaded(self, action, toast="Loaded “"):
        response = self._until_answered("/restore", action)
        assert response.ok, response.text()
        self.wait_for_toast(toast)

    def _until_answered(self, route, action):
        with self.page.expect_response(lambda r: r.request.method == "POST" and route in r.url) as answered:
            action()
        return answered.value
