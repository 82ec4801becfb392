"""Races in global memory, and workgroups that wait for each other."""

import numpy as np
import pytest

import fmha_ref
from fmha_ref.gpu.emulator.errors import EndlessLoop
from tests.gpu.emulator_support import ARCHS, needs_decoder

pytestmark = pytest.mark.kernels
BODIES = {  # whether it races, with 3 workgroups of 128 threads
    "x[t] = b": True,
    "x[t] = t": False,  # All store the same value.
    "x[i] += 1": False,
    "if (t == 0) x[0] += 1": True,
    "x[i] = x[i ^ 128 ^ (b == 2) * 128] + 1": True,
    "atomicAdd(x, 1)": False,
    "atomicAdd((float*)x, 1.0f)": False,
    "if (i == 0) x[0] = 7; __syncthreads(); atomicAdd(x, 1)": True,
    "atomicAdd(x, 1); y[i] = x[0]": True,
    "x[i] = i + 1; y[i] = x[i ^ 64]": True,
    "x[i] = i + 1; __syncthreads(); y[i] = x[i ^ 64]": False,
    "x[b] += 1": True,
    "if (t < 64) x[b] += t": True,  # lanes of one wave
    "if (t < 64) x[b * 64 + t / 2] = t / 2": False,
    "((volatile int*)x)[t] += 1": True,  # Bypassing the caches makes nothing atomic.
    "static __device__ int table[128]; table[t] += 1": True,
    "static __device__ int table[384]; table[i] += 1": False,
    "((short*)x)[b] = b + 1": False,
    # A lock, the last workgroup's sum, and a chain in which each waits for the next.
    "if (t == 0) { while (atomicCAS(y, 0, 1)); __threadfence(); x[0] += 1; __threadfence(); atomicExch(y, 0); }": False,
    "if (t == 0) { x[b] = b + 1; __threadfence(); if (atomicAdd(y, 1) == 2) y[1] = x[0] + x[1] + x[2]; }": False,
    "if (t == 0) { bool last = atomicAdd(y, 1) == 2; x[b] = b + 1; if (last) y[1] = x[0] + x[1]; }": True,
    "if (t == 0) { if (b < 2) while (!((volatile int*)y)[b + 1]); x[b] = x[b + 1] + 1; __threadfence(); "
    "((volatile int*)y)[b] = 1; }": False,
}
KERNEL = """__global__ void k{}(int* x, int* y) {{
    const int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;
    {};
}}
"""
SOURCE = "".join(KERNEL.format(n, body) for n, body in enumerate(BODIES))


def launch(arch, source, symbol=None, grid=3, block=128, **options):
    needs_decoder(arch)
    x, y = np.zeros((2, 4096), np.int32)
    run = fmha_ref.launch(source, arch=arch, symbol=symbol, grid=grid, block=block, args=[x, y], **options)
    return run.memory.faults, x, y


@pytest.mark.parametrize("arch", ARCHS)
def test_what_races(arch):
    found = {body: launch(arch, SOURCE, f"k{n}")[0] for n, body in enumerate(BODIES)}
    assert {body: [fault.kind for fault in faults] for body, faults in found.items()} == {
        body: ["global_race"] * races for body, races in BODIES.items()
    }


def test_the_finding_names_both_workgroups_and_lines():
    source = (
        "__global__ void k(int* x, int* y) {\n if (blockIdx.x == 0) x[9] = 1;\n if (blockIdx.x == 2) y[0] = x[9];\n}"
    )
    (fault,), _, _ = launch("gfx942", source, block=1)
    assert (fault.tensor, fault.element, fault.workgroup) == ("x", "x[9]", (2, 0, 0))
    assert "of workgroup (0, 0, 0)" in fault.instruction
    assert fault.source == "source.hip:3, after source.hip:2"


@pytest.mark.parametrize("threads", [1, 2])
def test_an_address_that_is_stale_ahead_of_its_turn_leaves_no_trace(threads):
    body = "if (b == 0) for (int n = 0; n < 4000; n++) ((volatile int*)x)[0] = 1; "
    body += "else if (!x[0]) for (long n = 1; n < 5000; n++) y[n << 24] = 1; else y[4096] = 1"
    faults, _, _ = launch("gfx942", KERNEL.format(0, body), grid=2, block=1, threads=threads)
    assert [(fault.kind, fault.count) for fault in faults] == [("global_race", 1), ("out_of_bounds_write", 1)]


WAITS = {
    "volatile": "while (!((volatile int*)y)[b + 1]);",
    "atomic add": "while (!atomicAdd(y + b + 1, 0));",
    "compare and swap": "while (atomicCAS(y + b + 1, 1, 1) != 1) __builtin_amdgcn_s_sleep(1);",
    "two flags": "while (!(((volatile int*)y)[b + 1] | ((volatile int*)y)[4000]));",
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("wait", WAITS)
def test_a_workgroup_may_wait_for_a_later_one(wait, threads):
    body = f"if (t == 0 && b < 39) {WAITS[wait]} __syncthreads(); if (t == 64) x[b] = x[b + 1] + 1; "
    body += "__threadfence(); __syncthreads(); if (t == 0) atomicExch(y + b, 1)"
    faults, x, _ = launch("gfx942", KERNEL.format(0, body), grid=40, threads=threads)
    assert (faults, x[:40].tolist()) == ((), list(range(40, 0, -1)))


def test_a_barrier_of_the_whole_grid():
    body = "x[i] = i; __threadfence(); __syncthreads(); if (t == 0) { atomicAdd(y, 1); while (atomicAdd(y, 0) < 20); } "
    body += "__syncthreads(); y[i + 1] = x[(i + 128) % 2560]"
    faults, _, y = launch("gfx1201", KERNEL.format(0, body), grid=20)
    assert (faults, y[1:2561].tolist()) == ((), np.roll(np.arange(2560), -128).tolist())


def test_a_flag_that_nobody_sets_ends_with_a_message():
    with pytest.raises(EndlessLoop, match=r"polls memory that no running workgroup changes.*source\.hip:3"):
        launch("gfx942", KERNEL.format(0, "while (!*(volatile int*)y)"), max_instructions=1_000_000)


def test_a_grid_barrier_needs_room_for_all_workgroups():
    body = "if (t == 0) { atomicAdd(y, 1); while (atomicAdd(y, 0) < 100); } __syncthreads()"
    with pytest.raises(EndlessLoop, match="room for only 12 at once"):
        launch("gfx1103", KERNEL.format(0, body), grid=100, lds=65536, max_instructions=1_000_000)
