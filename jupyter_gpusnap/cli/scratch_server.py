"""A real Jupyter server on loopback, and a client that talks to it as a page does.

The demo drives it, and so do the tests and benchmarks.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import websocket

from ..errors import GpuSnapError

_START_SECONDS = 90


class Server:
    """Serves `home/root`, and keeps its runtime files and log in `home`."""

    def __init__(
        self, home: Path, args: Sequence[str] = (), env: Mapping[str, str] | None = None, **popen: Any
    ) -> None:
        self.root, self.log_path, self.token = home / "root", home / "server.log", uuid.uuid4().hex
        self.root.mkdir(parents=True, exist_ok=True)
        runtime = home / "runtime"
        env = {
            **(os.environ if env is None else env),
            "JUPYTER_PORT": "0",
            "JUPYTER_TOKEN": self.token,
            "JUPYTER_RUNTIME_DIR": str(runtime),
            "IPYTHONDIR": str(home / "ipython"),
        }
        argv = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1"]
        argv.append("--ServerApp.websocket_ping_interval=0")  # a Notebook answers pings only while it reads
        if not any("remote_url" in arg for arg in args):
            argv.append("--GpuSnapApp.remote_url=")  # scratch snapshots must not replace the user's there
        self.process = self._start([*argv, f"--ServerApp.root_dir={self.root}", *args], env, home, **popen)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.url: str = json.loads((runtime / f"jpserver-{self.process.pid}.json").read_text())["url"]
                self.request("GET", "api/status")
                return
            except (OSError, ValueError):
                time.sleep(0.05)
        self.stop(signal.SIGKILL)
        tail = "\n".join(self.log_path.read_text().splitlines()[-10:])
        raise GpuSnapError("host_cannot", f"The Jupyter server did not start:\n{tail}", "Check `jupyter server`.")

    def _start(self, argv: list[str], env: Mapping[str, str], home: Path, **popen: Any) -> subprocess.Popen[bytes]:
        with open(self.log_path, "ab") as log:
            return subprocess.Popen(argv, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen)

    def request(self, method: str, path: str, body: Any = None, token: bool = True) -> tuple[int, Any]:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"token {self.token}"} if token else {}
        try:
            response = self._opener.open(urllib.request.Request(self.url + path, data, headers, method=method))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.loads(response.read() or "null")

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """Like `request`, but a failure is raised."""
        status, answer = self.request(method, path, body)
        if status >= 400:
            raise GpuSnapError(answer.get("code", "internal"), answer["message"], answer.get("hint", ""))
        return answer

    def open(self, path: str, kernel: str = "python3") -> Notebook:
        session = {"path": path, "name": os.path.basename(path), "type": "notebook", "kernel": {"name": kernel}}
        return Notebook(self, self.call("POST", "api/sessions", session))

    def stop(self, number: int = signal.SIGTERM) -> None:
        self.process.send_signal(number)
        self.process.wait()


@dataclass
class Result:
    """Everything that came back for one request."""

    replies: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)  # whole iopub messages

    @property
    def done(self) -> bool:
        return bool(self.replies) and any(m["content"].get("execution_state") == "idle" for m in self.outputs)

    @property
    def status(self) -> str:
        return str(self.replies[0]["status"])

    @property
    def text(self) -> str:
        """Streams, results and displays, without progress bars."""
        shown = (message["content"] for message in self.outputs if not message["content"].get("transient"))
        return "".join(content.get("text") or content.get("data", {}).get("text/plain", "") for content in shown)

    @property
    def error(self) -> str:
        return str(self.replies[0].get("evalue", ""))


class Notebook:
    def __init__(self, server: Server, session: dict[str, Any]) -> None:
        self.server, self.session_id, self.kernel_id = server, session["id"], session["kernel"]["id"]
        self.results: dict[str, Result] = defaultdict(Result)
        self.prompts: list[dict[str, Any]] = []
        self.connect()

    def connect(self) -> None:
        self._client = uuid.uuid4().hex
        url = f"ws{self.server.url[4:]}api/kernels/{self.kernel_id}/channels?session_id={self._client}"
        headers = {"Authorization": f"token {self.server.token}"}
        self.socket = websocket.create_connection(url, header=headers, http_no_proxy=["*"], skip_utf8_validation=True)

    def send(self, kind: str, content: dict[str, Any], channel: str = "shell", **header: Any) -> str:
        header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": self._client, "version": "5.3", **header}
        metadata = {"cellId": f"cell-{header['msg_id']}"}
        message = {"header": header, "parent_header": {}, "metadata": metadata, "content": content}
        self.socket.send(json.dumps({**message, "channel": channel}))
        return str(header["msg_id"])

    def submit(self, code: str, **header: Any) -> str:
        return self.send("execute_request", {"code": code, "silent": False, "allow_stdin": True}, **header)

    def read_until(self, condition: Callable[[], object], timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            self.socket.settimeout(max(0.001, deadline - time.monotonic()))
            data = self.socket.recv()
            if isinstance(data, bytes):  # with buffers: a count, their offsets, then the message
                start, end = (int.from_bytes(data[at : at + 4], "big") for at in (4, 8))
                data = data[start:end]
            message = json.loads(data)
            result = self.results[message["parent_header"].get("msg_id", "")]
            if message["channel"] == "iopub":
                result.outputs.append(message)
            elif message["channel"] == "stdin":
                self.prompts.append(message["content"])
            else:
                result.replies.append(message["content"])

    def wait(self, request: str, timeout: float = 600) -> Result:
        self.read_until(lambda: self.results[request].done, timeout)
        return self.results[request]

    def run(self, code: str, timeout: float = 600) -> str:
        """The cell's output. A cell error is raised."""
        result = self.wait(self.submit(code), timeout)
        if result.status != "ok":
            name = result.replies[0].get("ename", result.status)
            message, _, hint = (result.error if name == "GpuSnapError" else f"{name}: {result.error}").partition("\n")
            raise GpuSnapError("internal", message, hint)
        return result.text.strip()

    def ask(self, verb: str, **body: Any) -> Any:
        return self.server.call("POST", f"api/gpusnap/kernels/{self.kernel_id}/{verb}", body)

    def look(self, what: str = "") -> Any:
        return self.server.call("GET", f"api/gpusnap/kernels/{self.kernel_id}/{what}".rstrip("/"))

    def wait_for_checkpoint(self, timeout: float = 600) -> None:
        """Until the kernel's present state is in one that is durable."""
        deadline = time.monotonic() + timeout
        while not any(each["current"] for each in self.look("history")):
            if time.monotonic() > deadline:
                raise TimeoutError(self.look()["checkpoints"]["why"])
            time.sleep(0.05)

    def close(self) -> None:
        self.socket.close()
        self.server.request("DELETE", f"api/sessions/{self.session_id}")
