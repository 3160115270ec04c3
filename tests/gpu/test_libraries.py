"""GPU state that comes back exactly. docs/what-survives.md lists these."""

import subprocess

import pytest

from support.round_trip import Case, round_trip

pytestmark = pytest.mark.gpu

TRAINING = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    def step(batch):
        loss = model(batch.cuda(non_blocking=True)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        return loss.item()
"""

CASES = {
    "cupy": Case(
        """
        import cupy as cp
        rng = cp.random.default_rng()
        data = rng.random((512, 512), dtype=cp.float32)
        twice = cp.RawKernel('extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }', "twice")
        stream, calls = cp.cuda.Stream(), []
        plan = cp.cuda.cufft.Plan1d(512, cp.cuda.cufft.CUFFT_C2C, 512)
        def work():
            with stream:
                twice((1,), (512,), (data,))
                stream.launch_host_func(calls.append, len(calls))
                with plan:
                    spectrum = cp.fft.fft((data @ data).astype(cp.complex64))
                stream.synchronize()
            return complex(spectrum.sum()), float(rng.random()), float(cp.random.rand()), calls
        cp.cuda.runtime.deviceSynchronize()
        work()
        """,
        "print(work())",
    ),
    "torch-training-pinned-graph": Case(
        TRAINING
        + """
    pinned = torch.rand(32, 64).pin_memory()
    step(pinned)
    value, graph = torch.rand(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value.mul_(1.01).sin_()
        """,
        "graph.replay(); print([step(pinned) for _ in range(20)], value.sum().item(), pinned.is_pinned())",
    ),
    "torch-dataloader": Case(
        TRAINING
        + """
    step(torch.rand(4, 64))
    loader = torch.utils.data.DataLoader(torch.rand(4096, 64), 32, shuffle=True, num_workers=2, pin_memory=True)
    batches = iter(loader)
    step(next(batches))
        """,
        "print([step(next(batches)) for _ in range(20)])",
    ),
    "torch-compile": Case(
        """
        import torch
        from torch._dynamo.utils import counters
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda()
        compiled, batch = torch.compile(model, mode="reduce-overhead"), torch.rand(8, 64, device="cuda")
        with torch.no_grad():
            for _ in range(3):
                compiled(batch)
        graphs = counters["stats"]["unique_graphs"]
        """,
        """
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
            print(compiled(batch).square().sum().item(), compiled(batch)[0, :4].tolist())
        assert counters["stats"]["unique_graphs"] == graphs
        """,
    ),
    "transformers": Case(
        """
        import torch, transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4)).cuda().eval()
        prompt = torch.randint(50000, (1, 8), device="cuda")
        generate = lambda: model.generate(prompt, max_new_tokens=12, do_sample=True, pad_token_id=0).tolist()
        generate()
        """,
        "print(generate())",
    ),
    "jax": Case(
        """
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import hashlib, jax, numpy
        data = jax.random.normal(jax.random.key(int.from_bytes(os.urandom(4), "big")), (512, 512))
        step = jax.jit(lambda x: jax.numpy.tanh(x @ x))
        assert step(data).device.platform == "gpu"
        """,
        # Only what is compiled already: XLA picks algorithms by timing them, and they round differently.
        "print(hashlib.sha256(numpy.asarray(step(step(data)))).hexdigest())",
    ),
    "numba": Case(
        """
        import numpy
        numpy.row_stack = numpy.vstack  # numba-cuda may still look for it, and NumPy 2.5 has dropped it
        from numba import cuda
        @cuda.jit
        def grow(x):
            x[cuda.threadIdx.x] *= 1.5
        data = cuda.to_device(numpy.random.rand(64))
        grow[1, 64](data)
        """,
        "grow[1, 64](data); print(data.copy_to_host().sum())",
    ),
    "triton": Case(
        """
        import torch, triton, triton.language as tl
        @triton.jit
        def grow(x, N: tl.constexpr):
            places = x + tl.arange(0, N)
            tl.store(places, tl.load(places) * 1.5)
        data = torch.rand(64, device="cuda")
        grow[(1,)](data, 64)
        """,
        "grow[(1,)](data, 64); print(data.sum().item())",
    ),
    "nvml-with-cuda": Case(
        """
        import cupy, pynvml
        pynvml.nvmlInit()
        device, data = pynvml.nvmlDeviceGetHandleByIndex(0), cupy.random.rand(100)
        pynvml.nvmlDeviceGetMemoryInfo(device)
        """,
        "print(float(data.sum()), pynvml.nvmlDeviceGetMemoryInfo(device).total)",
    ),
    "nvml-alone": Case(
        """
        import pynvml
        pynvml.nvmlInit()
        device, secret = pynvml.nvmlDeviceGetHandleByIndex(0), os.urandom(8)
        pynvml.nvmlDeviceGetMemoryInfo(device)
        """,
        "print(secret, pynvml.nvmlDeviceGetMemoryInfo(device).total)",
    ),
    "cuda-in-a-child": Case(
        """
        import subprocess, sys
        code = "import cupy; x = cupy.random.rand(9)\\nwhile input(): x *= 2; print(float(x.sum()), flush=True)"
        child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True)
        def ask():
            print("more", file=child.stdin, flush=True)
            return child.stdout.readline()
        ask()
        """,
        "print(ask())",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_comes_back_exactly(site, name):
    round_trip(site, CASES[name])


def test_as_any_user(any_site):
    """With a library that has been deleted since it was loaded."""
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", any_site.root / "old.so"], check=True)
    case = CASES["torch-dataloader"]
    load = "    import ctypes; ctypes.CDLL(os.path.abspath('old.so')); os.unlink('old.so')"
    round_trip(any_site, Case(f"\n{load}{case.set_up}", case.go_on))
