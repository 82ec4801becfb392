"""`fmha-ref demo`."""

import typer


def demo() -> None:
    """Verify a recording from an H100, then flip one bit of it."""
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.workflows import demo

    as_expected = True
    with compile_notice():
        for title, verification, should_pass in demo.demo():
            print(f"== {title}\n{verification}\n")
            as_expected &= verification.passed == should_pass
    print("Next: fmha-ref verify YOUR_DUMP --kernel ck_tile:gfx942")
    raise typer.Exit(0 if as_expected else 1)
