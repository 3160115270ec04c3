"""GPU state that comes back exactly. docs/what-survives.md lists these."""

import subprocess
import textwrap

import pytest

from support.host import alive, processes_of, wait_for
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
    "cupy-texture": Case(
        """
        import cupy as cp
        from cupy.cuda import runtime, texture
        channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
        array = texture.CUDAarray(channel, 2048, 2048)
        array.copy_from(cp.random.rand(2048, 2048, dtype="f4"))
        sampler = texture.TextureObject(
            texture.ResourceDescriptor(runtime.cudaResourceTypeArray, cuArr=array),
            texture.TextureDescriptor((runtime.cudaAddressModeClamp,) * 2),
        )
        source = "(float* out, cudaTextureObject_t t) { int n = threadIdx.x; out[n] = tex2D<float>(t, 99 * n, n); }"
        sample, out = cp.RawKernel('extern "C" __global__ void sample' + source, "sample"), cp.zeros(20, "f4")
        """,
        "sample((1,), (20,), (out, sampler)); assert out.all(); print(out.tolist())",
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


DISTRIBUTED = """
    import torch, torch.distributed as dist
    dist.init_process_group("{backend}", store=dist.TCPStore("127.0.0.1", 0, 1, True), rank=0, world_size=1)
    data = torch.rand(99, device="cuda")
    dist.all_reduce(data)
"""
COLLECTIVES = "dist.all_reduce(data); dist.all_reduce(data, group=dist.new_group([0])); print(data.sum().item())"

# These listen on ports, so only one kernel can have them. fast_memory makes no difference to them.
ALONE = {
    "lightning-with-mpi": Case(
        """
        import lightning, sys, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 1)
            def training_step(self, batch, _):
                return self.layer(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        def fit():
            off = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
            lightning.Trainer(accelerator="gpu", max_epochs=1, **off).fit(model, batches)
        model, batches = Model(), torch.utils.data.DataLoader(torch.rand(36, 8), 4)
        fit()
        assert "mpi4py.MPI" in sys.modules
        """,
        "fit(); print(model.layer.weight.tolist())",
    ),
    "nccl": Case(DISTRIBUTED.format(backend="nccl"), COLLECTIVES),
    "gloo": Case(DISTRIBUTED.format(backend="gloo"), COLLECTIVES),
}


@pytest.mark.parametrize("fast_memory", ["fast_on"], indirect=True)
@pytest.mark.parametrize("name", ALONE)
def test_comes_back_in_one_kernel(site, name):
    server, case = site.start(), ALONE[name]
    notebook = server.open("a.ipynb")
    notebook.run(textwrap.dedent(case.set_up))
    notebook.run("%gpusnap save one")
    expected = notebook.run(case.go_on, timeout=120).splitlines()[-1]
    old, notebook = processes_of(server), site.reboot(server).open("a.ipynb")
    wait_for(lambda: not any(map(alive, old)))  # until then, they have the ports
    print(notebook.run("%gpusnap load one"))
    notebook.run("%gpusnap save two")
    assert notebook.run(case.go_on, timeout=120).splitlines()[-1] == expected


def test_as_any_user(any_site):
    """With a library that has been deleted since it was loaded."""
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", any_site.root / "old.so"], check=True)
    case = CASES["torch-dataloader"]
    load = "    import ctypes; ctypes.CDLL(os.path.abspath('old.so')); os.unlink('old.so')"
    round_trip(any_site, Case(f"\n{load}{case.set_up}", case.go_on))
