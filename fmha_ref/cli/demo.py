"""`fmha-ref demo`."""

from dataclasses import replace

import typer


def demo() -> None:
    """Verify a recording from an H100, then flip one bit of it."""
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.files.load import load_case
    from fmha_ref.verify.steps import verify_case
    from fmha_ref.workflows.goldens.search import CASES

    case = load_case(CASES / "h100_flash_attn_2.safetensors")
    dk = case.tensors["dk"].copy()
    dk.view("u2")[217, 0, 3] ^= 1
    with compile_notice():
        print("== FlashAttention-2, forward and backward, recorded on an NVIDIA H100 (fp16, causal, 300 x 32)")
        recorded = verify_case(case)
        print(f"{recorded}\n\n== The same, with the last bit of one element of dk flipped")
        flipped = verify_case(replace(case, tensors=case.tensors | {"dk": dk}))
    print(f"{flipped}\n\nNext: fmha-ref verify YOUR_DUMP --kernel ck_tile:gfx942")
    raise typer.Exit(0 if recorded.passed and not flipped.passed else 1)
