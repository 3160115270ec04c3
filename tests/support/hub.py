"""A real JupyterHub with its proxy on loopback, and a user's browser as far as cookies go."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import requests
import websocket

from jupyter_gpusnap.cli.scratch_server import Notebook, Server

from support.host import alive, send, wait_for
from support.ports import quiet_port


def _session():
    session = requests.Session()
    session.trust_env = False
    return session


class Hub:
    def __init__(self, folder, sites):
        self._folder, self.sites, self._token = folder, sites, uuid.uuid4().hex
        self._ports = [quiet_port() for _ in range(3)]
        self.url = f"http://127.0.0.1:{self._ports[0]}/base/"
        self.write_plan()
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        with open(folder / "hub.log", "wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "jupyterhub", "-f", Path(__file__).with_name("hub_config.py")],
                cwd=folder,
                env=os.environ | {"PATH": path, "NO_PROXY": "*", "no_proxy": "*"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def write_plan(self):
        sites = {name: {"home": str(s.home), "env": s.env, "uid": s.uid} for name, s in self.sites.items()}
        (self._folder / "plan.json").write_text(
            json.dumps({"ports": self._ports, "token": self._token, "sites": sites})
        )

    def wait_until_up(self):
        wait_for(lambda: "JupyterHub is now running" in self.log() or self.process.poll() is not None, 120)
        assert self.process.poll() is None

    def api(self, method, path, token=None):
        with _session() as session:
            headers = {"Authorization": f"token {token or self._token}"}
            return session.request(method, f"{self.url}hub/api/{path}", headers=headers)

    def server_of(self, user):
        return self.api("GET", f"users/{user}").json()["servers"].get("")

    def start(self, user):
        self.api("POST", f"users/{user}/server").raise_for_status()
        wait_for(lambda: self.server_of(user)["ready"], 120)
        return Browser(self, user)

    def stop(self, user):
        self.api("DELETE", f"users/{user}/server").raise_for_status()
        wait_for(lambda: self.server_of(user) is None)

    def log(self):
        return (self._folder / "hub.log").read_text(errors="replace")

    def close(self):
        below = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        send(below)
        wait_for(lambda: not any(map(alive, below)))
        print(self.log()[-12000:])


class Browser(Server):
    """Logs in to the hub, goes through OAuth to its server, and then sends cookies and XSRF tokens, as a page does."""

    def __init__(self, hub, user):
        self.url, self._prefix, self.session = f"{hub.url}user/{user}/", f"/base/user/{user}/", _session()
        self.session.get(f"{hub.url}hub/login")
        form = {"username": user, "password": "any", "_xsrf": self.session.cookies.get("_xsrf", path="/base/hub/")}
        self.session.post(f"{hub.url}hub/login", form, allow_redirects=False).raise_for_status()
        self.visit = self.session.get(f"{self.url}lab", headers={"Sec-Fetch-Mode": "navigate"})

    def request(self, method, path, body=None, xsrf=True):
        headers = {"X-XSRFToken": self.session.cookies.get("_xsrf", path=self._prefix)} if xsrf else {}
        response = self.session.request(method, self.url + path, json=body, headers=headers, allow_redirects=False)
        return response.status_code, response.json() if "json" in response.headers.get("Content-Type", "") else None

    def open(self, path):
        session = {"path": path, "name": path, "type": "notebook", "kernel": {"name": "python3"}}
        return _Page(self, self.call("POST", "api/sessions", session))


class _Page(Notebook):
    def connect(self):
        self._client = uuid.uuid4().hex
        url = f"{self.server.url}api/kernels/{self.kernel_id}/channels?session_id={self._client}"
        cookie = self.server.session.prepare_request(requests.Request("GET", url)).headers["Cookie"]
        self.socket = websocket.create_connection(f"ws{url[4:]}", cookie=cookie, http_no_proxy=["*"])
