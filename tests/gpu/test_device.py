"""Guards, poison and isolation: on the stand-in runtime, and on a real GPU if there is one."""

import numpy as np
import pytest

from fmha_ref.atomics.owners import Owners
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.device.guarded import GuardedRun
from fmha_ref.gpu.plan import Plan
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.placement import Place, Placement
from tests.gpu.fake_runtime.library import use_fake_gpu
from tests.gpu.real import real_device
from tests.gpu.small_kernels import COLUMNS, Accumulate, image_for, memory_for
from tests.support import assert_same_bits

ROWS, PADDED, ROW_BYTES = 40, 64, 4 * COLUMNS


@pytest.fixture(
    scope="module",
    params=[pytest.param("fake", marks=pytest.mark.kernels), pytest.param("real", marks=pytest.mark.gpu)],
)
def device(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "fake":
            use_fake_gpu(monkeypatch, "gfx942")
        opened = Device("hip") if request.param == "fake" else real_device()
    with opened:
        yield opened


def run(device, memory=None, arch=None, **bounds):
    memory = memory or memory_for(ROWS)
    launch = Accumulate(image_for(arch or device.arch), ROWS, **{"added": ROWS, "stored": ROWS, **bounds})
    return memory, GuardedRun(device, Plan(memory, (launch,), Owners())).run()


def summary(report):
    return [(fault.kind, fault.tensor, fault.count, fault.ranges) for fault in report.faults]


def test_a_correct_kernel_gives_its_results_and_no_fault(device):
    memory, report = run(device)
    assert not report.faults
    assert_same_bits(memory["dq"].array, memory["q"].array)
    assert_same_bits(memory["dq_acc"].array, memory["q"].array)


def test_tail_atomics_that_add_zero_disturb_the_guard(device):
    memory, report = run(device, added=PADDED)
    (fault,) = report.faults
    assert (fault.kind, fault.tensor, fault.stage) == ("out_of_bounds_write", "dq_acc", "dq_dk_dv")
    assert fault.ranges == ((ROWS * ROW_BYTES, PADDED * ROW_BYTES),)
    assert fault.count >= (PADDED - ROWS) * COLUMNS * 3 // 4  # an adder that keeps subnormals spares a word in four
    assert_same_bits(memory["dq_acc"].array, memory["q"].array)


def test_a_store_before_an_output_and_the_row_that_it_leaves_unwritten(device):
    memory, report = run(device, dq_offset=-ROW_BYTES)
    assert summary(report) == [
        ("out_of_bounds_write", "dq", COLUMNS, ((-ROW_BYTES, 0),)),
        ("unwritten", "dq", COLUMNS, (((ROWS - 1) * ROW_BYTES, ROWS * ROW_BYTES),)),
    ]
    assert not memory["dq"].array[-1].any()


def test_a_computed_nan_with_the_bits_of_the_poison_counts_as_written(device):
    memory = memory_for(ROWS)
    memory["q"].array.view(np.uint32)[3] = 0xFFFFFFFF
    assert not run(device, memory)[1].faults
    assert_same_bits(memory["dq"].array, memory["q"].array)


def test_neighbours_stay_adjacent_and_a_changed_input_is_reported(device):
    memory = memory_for(ROWS, Placement({"q": Place(after="dq")}))
    launch = Accumulate(image_for(device.arch), ROWS, added=ROWS, stored=ROWS + 1)
    guarded = GuardedRun(device, Plan(memory, (launch,), Owners()))
    for _ in range(2):  # the second run starts from the input as it was
        assert summary(guarded.run()) == [("out_of_bounds_write", "q", COLUMNS, ((0, ROW_BYTES),))]
        assert not memory["q"].array[0].any()


def test_a_store_into_the_slack_of_an_allocation(device):
    _, report = run(device, memory_for(ROWS, Placement({"dq": Place(size=PADDED * ROW_BYTES)})), stored=ROWS + 2)
    assert summary(report) == [("gap_write", "dq", 2 * COLUMNS, ((ROWS * ROW_BYTES, (ROWS + 2) * ROW_BYTES),))]


# What follows never runs on a real GPU.


@pytest.mark.kernels
@pytest.mark.parametrize("api", ["hip", "cuda"])
def test_a_memory_fault_becomes_a_report(monkeypatch, api):
    use_fake_gpu(monkeypatch, "gfx942", compute_units=80)
    with Device(api) as device:
        assert (device.arch, device.compute_units) == ({"hip": "gfx942", "cuda": "sm90"}[api], 80)
        (fault,) = run(device, arch="gfx942", dq_offset=2**33)[1].faults
    assert (fault.kind, fault.stage) == ("gpu_fault", "dq_dk_dv")
    if api == "hip":
        assert (fault.tensor, fault.bytes[0]) == ("dq", 2**33)
        assert "Memory access fault by GPU node-1" in fault.fix
    else:
        assert "cuCtxSynchronize returned IllegalAddress" in fault.fix


@pytest.mark.kernels
def test_a_runtime_that_returns_the_fault_still_gives_its_address(monkeypatch):
    use_fake_gpu(monkeypatch, "gfx942", aborts=False)
    with Device("hip") as device:
        with pytest.raises(BadInput, match=r"LaunchFailure \(719\).*launch bounds, so it did not run"):
            device.launch(image_for("gfx942"), "accumulate", (1, 1, 1), (2048, 1, 1), bytes(40))
        (fault,) = run(device, dq_offset=2**33)[1].faults  # the refused launch has left the device open
    assert (fault.kind, fault.tensor, fault.bytes[0]) == ("gpu_fault", "dq", 2**33)
    assert "faulting addr" in fault.fix


@pytest.mark.kernels
def test_a_hang_becomes_a_report(monkeypatch):
    use_fake_gpu(monkeypatch, "gfx942", settings={"max_instructions": 100_000})
    with Device("hip", timeout=1.5) as device:
        (fault,) = run(device, spin=True)[1].faults
    assert (fault.kind, fault.stage) == ("gpu_hang", "dq_dk_dv")
    assert "1.5 s" in fault.fix


@pytest.mark.kernels
def test_the_runtimes_refusals_name_the_call(monkeypatch):
    use_fake_gpu(monkeypatch, "gfx950")
    with Device("hip") as device:
        with pytest.raises(Unavailable, match="hipMalloc returned OutOfMemory"):
            device.allocate(2**40)
        with pytest.raises(Unavailable, match=r"hipModuleLoadData returned NoBinaryForGpu.*version 6.*ROCm 6\.3"):
            run(device, arch="gfx942")


@pytest.mark.kernels
def test_a_worker_that_has_died_is_an_error_and_no_hang(monkeypatch):
    use_fake_gpu(monkeypatch, "gfx942")
    with Device("hip") as device:
        device._worker.kill()
        with pytest.raises(Unavailable, match=r"ended during `write`.*Killed"):
            device.write(0, np.zeros(2**24, np.uint8))  # more than the pipe holds


@pytest.mark.kernels
def test_no_device(monkeypatch):
    use_fake_gpu(monkeypatch, None)
    with pytest.raises(Unavailable, match="finds no usable GPU: hipInit returned NoDevice"):
        Device("hip")


def test_no_runtime(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHA_REF_HIP_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(Unavailable, match=r"no HIP runtime was found.*absent\.so"):
        Device("hip")


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_timeout(monkeypatch, text):
    monkeypatch.setenv("FMHA_REF_GPU_TIMEOUT", text)
    with pytest.raises(BadInput, match="FMHA_REF_GPU_TIMEOUT"):
        Device("hip")
