"""Faults shown by the wheel's own machine code, on the emulator. No model takes part."""

from fmha_ref.problem.case import Case
from fmha_ref.workflows.repro.entry import Repro, and_contiguous, seeded, under

_CK = "ck_tile:gfx942,version=2025"


def _tail_atomics() -> tuple[Case, Case]:
    case = seeded(f"{_CK},atomics=raw", "backward", heads=2, seqlen_q=40, seqlen_k=150, hdim=64)
    return under(case, f"{_CK},atomics=buffer")


def _missing_barrier() -> tuple[Case, Case]:
    case = seeded(f"{_CK},pipeline=qr_async", "forward", seqlen_q=100, seqlen_k=150, hdim=96)
    return under(case, f"{_CK},pipeline=qr")


def _batch_wrap() -> tuple[Case, Case]:
    memory = {"o": {"strides": [2**30, 128, 128, 1]}}  # batch 2 starts at 4 GiB
    case = seeded("aiter_v3:gfx942,version=2025", "forward", memory, batch=3, seqlen_q=40, seqlen_k=100, hdim=128)
    return and_contiguous(case)


REPROS = (
    Repro(
        "emulated-tail-atomics",
        "CK's machine code with raw-pointer atomics, beside its buffer build",
        "https://github.com/ROCm/rocm-libraries/pull/7586",
        "gfx11's fault, built for gfx942: the kernel adds whole query tiles, and only a buffer has a bound.",
        _tail_atomics,
        backend="emulator",
    ),
    Repro(
        "emulated-missing-barrier",
        "CK's qr_async machine code at head dim 96 stores V over K",
        "https://github.com/ROCm/rocm-libraries/pull/4742",
        "K's last slice and V's first share an LDS buffer, with no barrier between. A wave that runs ahead spoils the "
        "others' scores. The qr pipeline has its barriers.",
        _missing_barrier,
        backend="emulator",
        waves="to_barrier",
    ),
    Repro(
        "emulated-batch-wrap",
        "AITER's shipped forward stores batch 2 over batch 0",
        "https://github.com/ROCm/aiter/pull/2189",
        "Batch and head offsets are summed in one 32-bit register. O's batch stride is 2 GiB; the fixed case has a "
        "contiguous O.",
        _batch_wrap,
        backend="emulator",
    ),
)
