"""What the kernels hold. The data is unseeded, so only a true restore gives the same digest."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    warm: str  # `size` is set to the bytes wanted
    digest: str  # prints a digest of the state, and leaves it as it is
    change: str = ""  # changes 1% of the data
    tensors: str = ""  # what torch.save would be given
    step: str = ""  # one step of training; with it, nothing else is timed
    gpu: bool = True
    by_hand: bool = True  # not where that would write most of an empty GPU to the disk
    saves: bool = True  # or it is only suspended and resumed


# Sums of the bits as integers, by rows: they are exact, quick, and notice a row in the wrong place.
_SUMS = "import hashlib; print(hashlib.sha256(repr([{}.tolist() for part in data]).encode()).hexdigest())"
_PARTS = "range(max(1, size // 2**28))"
_CHANGE = "for part in data: part[: len(part) // 100] += 1"

_TRANSFORMER = """
import torch
layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0.0, batch_first=True, device="cuda")
model = torch.nn.TransformerEncoder(layer, {layers})
batch = torch.randn(4, 256, 1024, device="cuda")
"""
_TRAINING = """
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
def step():
    (model(batch) - batch.sin()).square().mean().backward()
    optimizer.step(); optimizer.zero_grad(); torch.cuda.synchronize()
for _ in range(20): step()
data = [*model.parameters(), *(t for state in optimizer.state.values() for t in state.values())]
"""
_COMPILED = """
compiled = torch.compile(model.requires_grad_(False), mode="reduce-overhead")
for _ in range(3): compiled(batch)
torch.cuda.synchronize()
"""
_TORCH_SUMS = _SUMS.format("part.detach().view(torch.int32).sum()")

_TORCH = Workload(
    f"import torch\ndata = [torch.rand(2**26, device='cuda') for _ in {_PARTS}]\nfloat(data[-1][0])",
    _SUMS.format("part.view(torch.int32).reshape(256, -1).sum(1)"),
    _CHANGE,
    tensors="data",
)
_EXPANDABLE = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'\n"
_JAX = """
import jax, numpy, os
data = [jax.random.bits(jax.random.key(int.from_bytes(os.urandom(4), "big")), (size // 4,)).block_until_ready()]
"""

WORKLOADS = {
    "cupy": Workload(
        f"import cupy\ndata = [cupy.random.random(2**26, dtype='f4') for _ in {_PARTS}]\nfloat(data[-1][0])",
        _SUMS.format("part.view('i4').reshape(256, -1).sum(1)"),
        _CHANGE,
    ),
    "torch": _TORCH,
    "expandable": replace(_TORCH, warm=_EXPANDABLE + _TORCH.warm),
    "jax": Workload(_JAX, _SUMS.format("numpy.asarray(part + 0).sum()"), by_hand=False),
    "transformer": Workload(
        _TRANSFORMER.format(layers=24) + _TRAINING,
        _TORCH_SUMS,
        tensors="(model.state_dict(), optimizer.state_dict())",
    ),
    "step": Workload(_TRANSFORMER.format(layers=24) + _TRAINING, _TORCH_SUMS, step="step()"),
    "compiled": Workload(
        _TRANSFORMER.format(layers=8) + _COMPILED,
        f"with torch.compiler.set_stance('fail_on_recompile'): data = [compiled(batch).clone()]\n{_TORCH_SUMS}",
        tensors="model.state_dict()",
    ),
    "numpy": Workload(
        f"import numpy\ndata = [numpy.random.default_rng().random(2**26, 'f4') for _ in {_PARTS}]",
        _SUMS.format("part.view('i4').reshape(256, -1).sum(1)"),
        _CHANGE,
        gpu=False,
    ),
}
