"""The demo: verify a small recorded case, with and without a planted fault."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fmha_ref.files.load import load_case
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.steps import verify_case

CASES = Path(__file__).parent / "cases"  # recorded cases that ship inside the package


def demo() -> Iterator[tuple[str, Verification, bool]]:
    """Each step's title, its verification, and whether that should pass."""
    case = load_case(CASES / "h100_flash_attn_2.safetensors")
    title = "FlashAttention-2, forward and backward, recorded on an NVIDIA H100 (fp16, causal, 300 x 32)"
    yield title, verify_case(case), True
    dk = case.tensors["dk"].copy()
    dk.view("u2")[217, 0, 3] ^= 1
    flipped = replace(case, tensors=case.tensors | {"dk": dk})
    yield "The same, with the last bit of one element of dk flipped", verify_case(flipped), False
