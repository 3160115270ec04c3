"""The configuration of the tests' JupyterHub. Its spawner is the hub's own; each user's server runs as that user."""

import json
import os
import sys
from pathlib import Path

from jupyterhub.spawner import SimpleLocalProcessSpawner

plan = json.loads(Path("plan.json").read_text())
sys.path.append(str(Path(__file__).parents[1]))

from support import users  # noqa: E402


class SiteSpawner(SimpleLocalProcessSpawner):
    """LocalProcessSpawner would need accounts on this machine."""

    def make_preexec_fn(self, name):
        site = plan["sites"][name]

        def before_exec():
            os.chdir(Path(site["home"], "root"))
            if users.AM_ROOT:
                users.enter("ordinary", Path(site["home"]), site["uid"])

        return before_exec

    def user_env(self, env):
        # Read at each start, so that a test can change what the next server is told.
        return json.loads(Path("plan.json").read_text())["sites"][self.user.name]["env"] | env


c = get_config()  # noqa: F821
c.JupyterHub.bind_url = f"http://127.0.0.1:{plan['ports'][0]}/base/"
c.JupyterHub.hub_bind_url = f"http://127.0.0.1:{plan['ports'][1]}"
c.ConfigurableHTTPProxy.api_url = f"http://127.0.0.1:{plan['ports'][2]}"
c.JupyterHub.authenticator_class = "dummy"
c.Authenticator.allowed_users = set(plan["sites"])
c.JupyterHub.spawner_class = SiteSpawner
c.Spawner.cmd = [sys.executable, "-m", "jupyterhub.singleuser"]
c.Spawner.args = ["--ServerApp.jpserver_extensions=jupyterlab=True", "--LabApp.extension_manager=readonly"]
c.Spawner.ip = "127.0.0.1"
c.Spawner.env_keep = []
c.Spawner.http_timeout = c.Spawner.start_timeout = 120
c.JupyterHub.services = [{"name": "tests", "api_token": plan["token"]}]
c.JupyterHub.load_roles = [{"name": "tests", "services": ["tests"], "scopes": ["admin:users", "admin:servers"]}]
# Far too short for a save, as the hub's own are for a large kernel.
c.LocalProcessSpawner.interrupt_timeout = c.LocalProcessSpawner.term_timeout = 1
