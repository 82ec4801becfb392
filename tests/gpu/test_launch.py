"""`fmha_ref.launch`: its arguments, its findings on arrays, its refusals, and the same call on a GPU."""

import numpy as np
import pytest

import fmha_ref
from fmha_ref import BadInput, NotModelled, Out
from fmha_ref.gpu.compiler import compile_users_source
from fmha_ref.gpu.emulator.errors import KernelFault
from tests.gpu.emulator_support import assemble, needs_decoder
from tests.gpu.fake_runtime.library import use_fake_gpu

pytestmark = pytest.mark.kernels
SOURCE = """#include <hip/hip_runtime.h>
__global__ void scale(const float* x, float* out, int n, float factor) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] * factor;
}
namespace ops {
template <class T> __global__ void accumulate(T* total, const T* x) { atomicAdd(total + threadIdx.x, x[threadIdx.x]); }
template __global__ void accumulate(float*, const float*);
}
struct Params { char tag; float* out; short count; double value; };
extern "C" __global__ void fill(Params p) { if (threadIdx.x < p.count) p.out[threadIdx.x] = p.value + p.tag; }
__global__ void reverse(float* x) {
    extern __shared__ float held[];
    held[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = held[blockDim.x - 1 - threadIdx.x];
}
__global__ void gather(float** rows, float* out) { out[threadIdx.x] = rows[threadIdx.x][3]; }
__global__ void checked(const float* x) { assert(x[0] > 0); }
"""


@pytest.fixture(autouse=True)
def _extra():
    needs_decoder("gfx942")


@pytest.fixture(params=["emulator", "hip"])
def backend(request, monkeypatch):
    if request.param == "hip":
        use_fake_gpu(monkeypatch, "gfx942")
    return request.param


def launch(symbol, *args, grid=1, block=64, **options):
    return fmha_ref.launch(SOURCE, arch="gfx942", symbol=symbol, grid=grid, block=block, args=list(args), **options)


def summary(run):
    return [(fault.kind, fault.tensor, fault.element) for fault in run.memory.faults]


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 1


def test_arrays_change_in_place(backend):
    x, out = floats(100), np.zeros(100, np.float32)
    run = launch("scale", x, Out(out), 100, 3, grid=2, backend=backend)
    assert (summary(run), out.tolist(), run.backend) == ([], (3 * x).tolist(), backend)
    assert "scale on gfx942" in str(run)


def test_torch_tensors_and_a_dict():
    torch = pytest.importorskip("torch")
    x, out = torch.arange(64.0), torch.zeros(64)
    args = {"factor": np.float32(2), "n": np.int32(64), "out": Out(out), "x": x}
    assert not fmha_ref.launch(SOURCE, arch="gfx950", symbol="scale", grid=1, block=64, args=args).memory.faults
    assert torch.equal(out, 2 * x)


def test_a_store_past_a_view_is_found_though_its_storage_goes_on(backend):
    storage = np.zeros(200, np.float32)
    run = launch("scale", floats(64), storage[:50], 64, 1.0, backend=backend)
    assert summary(run) == [("out_of_bounds_write", "out", "out[50], where the shape is [50]")]
    if backend == "emulator":
        (fault,) = run.memory.faults
        assert (fault.count, fault.source, storage[63]) == (14, "source.hip:4", 64)
        assert "global_store_dword" in fault.instruction


def test_a_stray_from_one_argument_into_its_neighbour():
    storage = floats(100)
    run = launch("scale", storage[:50], storage[50:], 50, 2.0)
    assert (summary(run), storage[50:].tolist()) == ([], (2 * storage[:50]).tolist())
    assert summary(launch("scale", storage[:40], storage[40:], 50, 2.0))[0][:2] == ("out_of_bounds_read", "x")


def test_a_store_between_the_rows_of_a_view(backend):
    run = launch("scale", floats(64), np.zeros((4, 20), np.float32)[:, :16], 64, 1.0, backend=backend)
    assert summary(run) == [("gap_write", "out", "out[0, 16], where the shape is [4, 16]")]


def test_views_that_share_elements_alias():
    x = floats(65)
    run = launch("scale", x[1:], Out(x[:-1]), 64, 2.0)
    assert (summary(run), x.tolist()) == ([], [*range(4, 132, 2), 65])


def test_an_unwritten_output_keeps_its_values(backend):
    out = np.full((8, 8), 7, np.float32)
    run = launch("scale", floats(64), Out(out), 60, 1.0, backend=backend)
    assert (summary(run), run.memory.faults[0].count) == ([("unwritten", "out", "out[7, 4]")], 4)
    assert out[7].tolist() == [57, 58, 59, 60, 7, 7, 7, 7]
    assert not launch("scale", floats(64), out, 60, 1.0, backend=backend).memory.faults


def test_a_read_of_an_output_and_an_atomic_on_it():
    assert summary(launch("accumulate", Out(floats(64)), floats(64))) == [("unwritten_read", "total", "total[0]")]
    assert summary(launch("reverse", Out(floats(64)), lds=256)) == [("unwritten_read", "x", "x[0]")]


def test_a_struct_is_laid_out_as_in_c():
    members = np.int8(2), Out(out := np.zeros(5, np.float32)), np.int16(5), np.float64(0.5)
    for args in ([members], members):
        out[:] = 0
        assert (summary(launch("fill", *args)), out.tolist()) == ([], [2.5] * 5)


def test_dynamic_lds(backend):
    x = floats(128)
    assert not launch("reverse", x, block=128, lds=512, backend=backend).memory.faults
    assert x.tolist() == floats(128)[::-1].tolist()


def test_too_little_dynamic_lds():
    kinds = [(kind, element) for kind, _, element in summary(launch("reverse", floats(128), block=128, lds=400))]
    assert kinds == [("out_of_bounds_read", "LDS byte 508"), ("out_of_bounds_write", "LDS byte 400")]


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("s[t] = t; __syncthreads(); x[t] = s[t - 1]", [("out_of_bounds_read", "LDS")]),
        ("if (t < 32) s[t] = x[t]; __syncthreads(); x[t] = s[63 - t]", [("unwritten_read", "LDS")]),
        ("atomicAdd(s + x[t], 1)", [("unwritten_read", "LDS")]),
        ("s[t] = 0; __syncthreads(); atomicAdd(s + x[t], 1); __syncthreads(); x[t] = s[t]", []),
        ("table[t] = 1", [("out_of_bounds_write", "variables")]),
        ("if (t < 16) table[t] = 1", []),
    ],
)
def test_the_memory_that_a_kernel_declares(body, found):
    source = "__device__ int table[16]; __global__ void k(int* x) { __shared__ int s[64]; int t = threadIdx.x; %s; }"
    run = fmha_ref.launch(source % body, arch="gfx942", grid=1, block=64, args=[np.zeros(64, np.int32)])
    assert [(fault.kind, fault.tensor) for fault in run.memory.faults] == found


def test_addresses_stored_in_an_array():
    torch = pytest.importorskip("torch")
    rows = [torch.arange(4.0), torch.arange(10.0, 13.0)]
    out = np.zeros(2, np.float32)
    run = launch("gather", np.array([row.data_ptr() for row in rows]), out, block=2)
    assert (out[0], summary(run)) == (3, [("out_of_bounds_read", "*rows[1]", "*rows[1][3], where the shape is [3]")])


def test_a_null_pointer_and_an_empty_array():
    for x in (None, np.zeros(0, np.float32)):
        assert [kind for kind, *_ in summary(launch("scale", x, floats(64), 64, 1.0))] == ["out_of_bounds_read"]
    assert not launch("scale", None, None, 0, 1.0).memory.faults


def test_a_read_only_array_is_read_and_never_changed():
    frozen = np.frombuffer(floats(64).tobytes(), np.float32)
    assert not launch("scale", frozen, floats(64), 64, 2.0).memory.faults
    with pytest.raises(BadInput, match="writes to out, which is read-only"):
        launch("scale", floats(64), frozen, 64, 2.0)
    assert frozen.tolist() == floats(64).tolist()


def test_a_failed_assertion_names_its_line():
    launch("checked", floats(1))
    with pytest.raises(KernelFault, match=r"source\.hip:19\).*failed assertion"):
        launch("checked", -floats(1))


def test_a_file_its_includes_and_its_object(tmp_path):
    source, header = tmp_path / "my kernel.hip", tmp_path / "value.h"
    source.write_text('#include "value.h"\n__global__ void put(int* out) {\n  out[1] = VALUE + MORE;\n}\n')
    out = np.zeros(2, np.int32)
    for value in (3, 4):
        header.write_text(f"#define VALUE {value}\n")
        fmha_ref.launch(source, arch="gfx1201", flags=["-DMORE=10"], grid=1, block=1, args=[out])
        assert out[1] == value + 10
    (tmp_path / "put.hsaco").write_bytes(compile_users_source(source, "gfx1201", ["-DMORE=0"]))
    (fault,) = fmha_ref.launch(str(tmp_path / "put.hsaco"), grid=1, block=1, args=[out[:1]]).memory.faults
    assert fault.source == f"{source}:3"
    with pytest.raises(BadInput, match="already built for gfx1201, not for gfx942"):
        fmha_ref.launch(tmp_path / "put.hsaco", arch="gfx942", grid=1, block=1, args=[out])


X = floats(64)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"args": [X, X, 1]}, "takes 4 arguments, but 3 are given. x, out, n, factor"),
        ({"args": [X, X, 1.5, 1.0]}, "n is an integer"),
        ({"args": [X, X, 1, np.int32(1)]}, "factor is a float"),
        ({"args": [X, X, np.int64(1), 1.0]}, "n has 4 bytes, but int64 has 8"),
        ({"args": [X, X, 2**40, 1.0]}, "does not fit"),
        ({"args": [X, X, X, 1.0]}, "n is a number"),
        ({"args": [X, 1.0, 1, 1.0]}, "out is a pointer"),
        ({"args": [X, "text", 1, 1.0]}, "out must be an array"),
        ({"args": [X[::-1], X, 1, 1.0]}, "negative stride"),
        ({"args": {"x": X, "out": X, "n": 1}}, "args lacks factor"),
        ({"args": {"x": X, "out": X, "n": 1, "factor": 1, "m": 1}}, "no argument m"),
        ({"args": X}, "args is a list or a dict"),
        ({"symbol": None}, "no single kernel"),
        ({"symbol": "other"}, "no kernel other"),
        ({"grid": (1, 2, 3, 4)}, "grid takes whole numbers"),
        ({"block": 1.5}, "block takes whole numbers"),
        ({"block": 2048}, "takes 1 to 1024 threads"),
        ({"lds": 65537}, "asks for 65537 bytes of LDS; gfx942 has 65536"),
        ({"lds": (1, 2)}, "lds takes whole numbers"),
        ({"args": [np.zeros(64), X, 1, 1.0]}, "points to 32-bit numbers"),
        ({"code": "// __global__ void k() {}"}, "holds no kernel"),
        ({"arch": None}, "needs the GPU"),
        ({"backend": "model"}, "emulator or hip"),
        ({"code": "absent.hip"}, "no file absent.hip"),
    ],
)
def test_bad_input_is_named(changes, words):
    call = {"code": SOURCE, "arch": "gfx942", "symbol": "scale", "grid": 1, "block": 64, "args": [X, X, 1, 1.0]}
    with pytest.raises(BadInput, match=words):
        fmha_ref.launch(**call | changes)


def test_more_registers_than_the_simds_have():
    code = assemble("gfx942", "s_nop 0").image  # 256 for each wave
    fmha_ref.launch(code, grid=1, block=512, args=[X, X])
    with pytest.raises(BadInput, match="256 vector registers in each of 9 waves"):
        fmha_ref.launch(code, grid=1, block=513, args=[X, X])


def test_what_a_gpu_cannot_check_is_refused(monkeypatch):
    use_fake_gpu(monkeypatch, "gfx942")
    x = floats(64)
    with pytest.raises(NotModelled, match="share elements"):
        launch("scale", x, Out(x), 64, 1.0, backend="hip")
    with pytest.raises(NotModelled, match="stored in memory"):
        launch("gather", np.array([x.ctypes.data]), x, block=1, backend="hip")
