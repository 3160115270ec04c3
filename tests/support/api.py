"""Short ways to ask a server about a notebook's kernel."""

# For a test that relies on a kernel's `random`: IPython draws a tip from it whenever a server asks for kernel_info.
NO_TIPS = "get_ipython().enable_tip = False\n"


def route(notebook, verb=""):
    return f"api/gpusnap/kernels/{notebook.kernel_id}/{verb}".rstrip("/")


def state(notebook):
    return notebook.server.call("GET", route(notebook))


def post(notebook, verb, **body):
    return notebook.server.call("POST", route(notebook, verb), body)


def interrupt(notebook):
    notebook.server.call("POST", f"api/kernels/{notebook.kernel_id}/interrupt", {})


def failure(notebook, code):
    """The text of the error that a cell must end in."""
    result = notebook.wait(notebook.submit(code))
    assert result.status == "error", result.text
    assert result.replies[0]["ename"] == "GpuSnapError", result.replies
    return result.error


def remember(notebook):
    """Gives the kernel a secret. Returns a check that it is still that kernel, and still works."""
    secret = notebook.run("import os; secret = os.urandom(8).hex(); print(secret)")

    def check(notebook=notebook):
        assert notebook.run("print(secret)", timeout=60).splitlines()[-1] == secret

    return check


def run_all(notebook, *codes):
    """The results of cells that were all queued before the first began, however quickly that one ends."""
    asked = len(notebook.prompts)
    gate, *cells = (notebook.submit(code) for code in ("input();", *codes))
    notebook.read_until(lambda: len(notebook.prompts) > asked)
    notebook.send("input_reply", {"value": ""}, "stdin")
    notebook.wait(gate)
    return [notebook.wait(cell) for cell in cells]


def start_cell(notebook, code):
    """Returns its id once it has printed something."""
    cell = notebook.submit(code)
    notebook.read_until(lambda: notebook.results[cell].text)
    return cell
