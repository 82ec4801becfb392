"""`emulate`: its findings, its stand-in for torch's GPU, autotuning, and what it leaves behind."""

import inspect
import math

import pytest

import fmha_ref
from fmha_ref.gpu.emulator.errors import KernelFault

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="needs the triton extra")
import triton.language as tl  # noqa: E402

from tests.emulation import attention  # noqa: E402

pytestmark = pytest.mark.kernels


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(out + at, values, at < n if MASKED else None)


def line_of(kernel, words):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"{inspect.getsourcefile(kernel.fn)}:{first + next(n for n, line in enumerate(lines) if words in line)}"


def summary(run):
    return [(fault.kind, fault.tensor) for fault in run.memory.faults]


def test_an_unmasked_tail_store():
    with fmha_ref.emulate() as run:
        storage = torch.zeros(1000, device="cuda")
        copy[(2,)](torch.ones(100, device="cuda"), storage[:100], 100, 64, False)
    (fault,) = run.memory.faults
    assert (fault.kind, fault.count, fault.stage) == ("out_of_bounds_write", 28, "copy")
    assert (fault.element, fault.source) == ("out[100], where the shape is [100]", line_of(copy, "tl.store"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int64"])
def test_empty_is_unwritten_until_torch_or_a_kernel_writes_it(dtype):
    with fmha_ref.emulate() as run:
        x = torch.empty(128, device="cuda", dtype=getattr(torch, dtype))
        x[:32] = 1
        copy[(1,)](torch.ones_like(x), x[32:], 32, 64)
        copy[(1,)](x, torch.empty_like(x), 64, 64)
        assert not run.memory.faults
        copy[(2,)](x, x.new_empty(128), 100, 64, num_warps=1)
    (fault,) = run.memory.faults
    assert (fault.kind, fault.count, fault.element) == ("unwritten_read", 36, "x[64]")


def test_atomics_on_an_uncleared_gradient():
    with fmha_ref.emulate() as run:
        q, k, v, do = attention.inputs(1, 40, 32)
        attention.Attention.apply(q, k, v, 32, torch.empty).backward(do)
    assert summary(run) == [("unwritten_read", "dq")]
    assert run.memory.faults[0].source == line_of(attention.backward, "atomic_add")


@pytest.mark.parametrize(
    "use",
    [
        lambda out: torch.allclose(out, out),
        lambda out: (out.half().cpu() * 2).abs().max(),
        lambda out: torch.cat([out, out]) == 1,
        lambda out: (out.sum(), out.cpu().numpy()),
    ],
)
def test_what_a_kernel_leaves_unwritten_is_a_fault_once_torch_uses_it(use):
    with fmha_ref.emulate() as run:
        x = torch.ones(100, device="cuda")
        out = torch.empty_like(x)
        copy[(1,)](x, out, 100, 64)
        assert out.cpu()[:64].sum() == out[:64].sum() == 64
        assert not run.memory.faults
        use(out)
    (fault,) = run.memory.faults
    assert (fault.kind, fault.count, fault.element, fault.stage) == ("unwritten", 36, "out[64]", "copy")


def test_a_cast_of_empty_is_unwritten():
    with fmha_ref.emulate() as run:
        x = torch.empty(64).cuda().half()
        copy[(1,)](x, torch.zeros_like(x), 64, 64)
    assert summary(run) == [("unwritten_read", "x")]


@triton.jit
def in_place(x, N: tl.constexpr, REVERSED: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(x + at, tl.load(x + (N - 1 - at if REVERSED else at)) + 1)


@pytest.mark.parametrize("waves", ["lockstep", "to_barrier"])
@pytest.mark.parametrize(("n", "races"), [(16, False), (128, False), (1024, False), (1024, True)])
def test_a_program_that_works_in_place(waves, n, races):
    with fmha_ref.emulate(waves=waves) as run:
        in_place[(1,)](torch.randn(n, device="cuda"), n, races)
    assert summary(run) == [("global_race", "x")] * races


@pytest.mark.parametrize("device_types", [None, "cuda"])
def test_a_custom_op(device_types):
    @torch.library.custom_op(f"fmha_test::copy_{device_types}", mutates_args=(), device_types=device_types)
    def copied(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(x.shape, device=x.device)
        copy[(1,)](x, out, 64, 64)
        return out

    with fmha_ref.emulate() as run:
        assert copied(torch.ones(64, device="cuda")).sum() == 64
    assert len(run.launches) == 1


def test_autocast_is_that_of_the_gpu():
    class Widened(torch.autograd.Function):
        forward = staticmethod(torch.amp.custom_fwd(lambda _, x: x + 1, device_type="cuda", cast_inputs=torch.float32))

    with fmha_ref.emulate(), torch.autocast("cuda"):
        assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")) == (True, torch.half)
        assert Widened.apply(torch.ones(1, device="cuda").half()).dtype == torch.float32


@triton.jit
def counted(total):
    tl.store(total, tl.load(total) + 1)


def test_programs_that_update_one_element():
    with fmha_ref.emulate() as run:
        counted[(3,)](torch.zeros(1, device="cuda"))
    assert summary(run) == [("global_race", "total")]


@triton.jit(debug=True)
def asserting(x):
    tl.device_assert(tl.load(x) > 0, "x must be positive")


def test_a_failed_device_assert(capsys):
    with fmha_ref.emulate() as run, pytest.raises(KernelFault, match="failed assertion"):
        asserting[(1,)](torch.zeros(1, device="cuda"))
    assert summary(run) == [("gpu_fault", "memory")]
    assert "x must be positive" in capsys.readouterr().out


def test_each_architecture_gets_its_own_binary():
    archs = []
    for arch in ("gfx942", "gfx1201", "gfx942"):
        with fmha_ref.emulate(arch) as run:
            compiled = counted[(1,)](torch.zeros(1, device="cuda"))
        archs += [compiled.metadata.target.arch, run.launches[0].arch]
    assert archs == ["gfx942", "gfx942", "gfx1201", "gfx1201", "gfx942", "gfx942"]
    with pytest.raises(RuntimeError, match="active drivers"):
        compiled[(1, 1, 1)](torch.zeros(1))


def test_the_stand_in_for_the_gpu(tmp_path):
    with fmha_ref.emulate("gfx950"):
        host = torch.ones(3)
        x = host.cuda()
        x += 1
        assert (host.tolist(), x.to("cuda") is x, x.to(x.device, torch.half).dtype) == ([1, 1, 1], True, torch.half)
        x.cpu().zero_()
        assert (x.tolist(), x.device, x.get_device()) == ([2, 2, 2], torch.device("cuda:0"), 0)
        assert torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName == "gfx950"
        assert torch.cuda.is_available() and torch.version.hip
        layer = torch.nn.Linear(3, 2).to("cuda")
        with torch.autocast("cuda", torch.bfloat16), torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            assert layer(torch.ones(3)).dtype == torch.bfloat16
        layer.cuda()(x).sum().backward()
        assert all(each.cuda() is each for each in (torch.cat([x, x]), x.max(0).values, layer.weight.grad))
        torch.save(x, tmp_path / "x.pt")
        assert torch.load(tmp_path / "x.pt", map_location="cuda").tolist() == [2, 2, 2]
        torch.optim.Adam(layer.parameters()).step()
        assert math.isnan(triton.testing.do_bench(lambda: None))


def test_leaving_restores_torch_and_triton():
    owners = torch, torch.cuda, torch.version, torch.Tensor, torch.autograd, torch.autocast
    owners += triton.runtime.driver, triton.runtime.Autotuner, triton.testing
    with fmha_ref.emulate():  # Some modules are imported on first use.
        counted[(1,)](torch.zeros(1, device="cuda"))
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError), fmha_ref.emulate():
        raise ZeroDivisionError
    assert [dict(vars(owner)) for owner in owners] == before
    assert not torch.ones(1).is_cuda
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def tuned(**options):
    """Its first configuration does not compile, and its last has no mask."""
    configs = [
        triton.Config({"SIDE": 256, "MASKED": True}, num_warps=16),
        triton.Config({"SIDE": 16, "MASKED": True}),
        triton.Config({"SIDE": 32, "MASKED": False}),
    ]
    return triton.autotune(configs, key=["n"], **options)(add_twice)


@triton.jit
def add_twice(x, out, n, SIDE: tl.constexpr, MASKED: tl.constexpr):
    tl.static_assert(SIDE < 256)
    at = tl.arange(0, SIDE)
    tl.atomic_add(out + at, tl.load(x + at, at < n, 0.0) * 2, at < n if MASKED else None)


@pytest.mark.parametrize(("configs", "ran", "faults"), [("first", [16], 0), (2, [32], 1), ("all", [32, 16], 1)])
def test_autotuning_says_what_ran(configs, ran, faults):
    kernel = tuned()
    with fmha_ref.emulate(configs=configs) as run:
        out = torch.zeros(10, device="cuda")
        kernel[(1,)](torch.ones(10, device="cuda"), out, 10)
    assert out.tolist() == [2] * 10  # No trial has added to it.
    assert [each.config.split(",")[0] for each in run.launches] == [f"SIDE={side}" for side in ran]
    assert len({fault.stage for fault in run.memory.faults}) == faults
    assert ("2 more configurations" in str(run)) == (configs != "all")
    assert kernel.best_config.kwargs["SIDE"] == ran[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{"cache_results": True}, {"use_cuda_graph": True}])
def test_no_invented_timing_is_kept(options, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = tuned(**options)
    with fmha_ref.emulate():
        kernel[(1,)](torch.ones(10, device="cuda"), torch.zeros(10, device="cuda"), 10)
    assert (kernel.cache, list(tmp_path.rglob("*autotune*"))) == ({}, [])
    assert not {"configs_timings", "do_bench"} & vars(kernel).keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"arch": "sm90"}, "not for sm90"), ({"configs": "best"}, "first, all"), ({"waves": ""}, "waves")],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(fmha_ref.FmhaError, match=words), fmha_ref.emulate(**options):
        pass
