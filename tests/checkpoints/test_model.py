"""Random cells, undos, redos, loads, crashes and restarts, against a model of the state."""

import os
import random

import pytest

from support.api import NO_TIPS, failure, post
from support.checkpoints import QUICK_RESTARTS, crash, settled

# More of both: GPUSNAP_MODEL="20 200".
SEEDS, MOVES = map(int, os.environ.get("GPUSNAP_MODEL", "1 20").split())
START = NO_TIPS + "import os, random; random.seed(0); state = []"


class Model:
    """A state is the list of the numbers that cells have added. `trail` has the state after each step."""

    def __init__(self):
        self.trail, self.left, self.saved = [[]], [], None
        self.is_cut = False  # the kernel's trail goes back further, with gaps
        self.steps = [object()]

    def step(self, state):
        self.trail, self.steps = [*self.trail, state], [*self.steps, object()]

    def undo(self, count):
        before = self.trail, self.steps
        self.trail, self.steps = self.trail[:-count], self.steps[:-count]
        self.left.append((*before, self.steps[-1]))

    def redo(self):
        trail, steps, arrived = self.left.pop()
        if arrived is self.steps[-1]:
            self.trail, self.steps = trail, steps
        else:
            self.step(trail[-1])


def actual(notebook):
    """Asked as a page would, so that it is no step. The generator has been drawn from once for each number."""
    expressions = {"state": "state", "random": "hash(random.getstate()[1])"}
    reply = notebook.wait(
        notebook.send("execute_request", {"code": "", "silent": True, "user_expressions": expressions})
    )
    return [eval(value["data"]["text/plain"]) for value in reply.replies[0]["user_expressions"].values()]


def expected(state):
    generator = random.Random(0)
    for _ in state:
        generator.random()
    return [state, hash(generator.getstate()[1])]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_kernel_always_matches_the_model(site, seed):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell", *QUICK_RESTARTS).open("a.ipynb")
    notebook.run(START)
    model, choose = Model(), random.Random(seed)
    rare = ["redo", "redo", "save", "load", "crash", "restart"]
    moves = ["cell", "save", *choose.sample((["cell"] * 9 + ["undo"] * 5 + rare) * (MOVES // 20), MOVES // 20 * 20)]
    for number, move in enumerate(moves):
        print(move, model.trail)
        state = model.trail[-1]
        if move == "cell":
            notebook.wait(notebook.submit(f"state.append({number}); random.random(); assert {number} % 3"))
            model.step([*state, number])
        elif move == "undo" and (count := choose.choice((1, 1, 2))) < len(model.trail):
            notebook.run(f"%gpusnap undo {count}")
            model.undo(count)
        elif move == "undo":
            assert model.is_cut or "no checkpoint" in failure(notebook, f"%gpusnap undo {count}")
        elif move == "redo" and model.left:
            post(notebook, "redo")
            model.redo()
        elif move == "redo":
            assert "nothing to redo" in failure(notebook, "%gpusnap redo")
        elif move == "save":
            notebook.run(f"%gpusnap save s{number}")
            model.saved = f"s{number}", state
        elif move == "load":
            notebook.run(f"%gpusnap load {model.saved[0]}")
            model.step(model.saved[1])
        else:
            # So that the way back is known: each kernel that is loaded has the trail of its own snapshot.
            notebook.run("pass")
            model.step(state)
            if move == "crash":
                crash(notebook, "state.clear(); os.abort()")
                notebook.run("%gpusnap load")
                model.left = []
            else:
                settled(notebook)
                notebook.server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
                notebook.run("%gpusnap load")
                # A shutdown keeps only the last checkpoint, but a snapshot may still serve.
                model.trail, model.steps, model.left = model.trail[-1:], model.steps[-1:], []
                model.is_cut = True
        assert actual(notebook) == expected(model.trail[-1])
