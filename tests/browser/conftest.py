import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from browser.front_end import PATIENCE_MS, FrontEnd

from support.site import FRONT_END

# The first takes a quarter less CPU time, as it has no window of its own to draw.
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the whole session: while Playwright runs, no other test in this process can start an event loop.
@pytest.fixture(scope="module")
def chromium():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "These tests need Chromium on PATH."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=LOOPBACK_ONLY)
        yield chromium
        chromium.close()


@pytest.fixture
def lab(chromium, site):
    site.env["JUPYTER_CONFIG_PATH"] = str(FRONT_END)
    context = chromium.new_context(viewport={"width": 1280, "height": 900})
    context.set_default_timeout(PATIENCE_MS)
    yield FrontEnd(site, context.new_page())
    context.close()
