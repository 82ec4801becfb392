import pytest

from fmha_ref.families.registry import resolve
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem


@pytest.mark.parametrize(
    ("kernel", "pass_", "option", "valid"),
    [
        ("ck_tile:gfx942", "backward", "pipeline", "qr"),
        ("ck_tile:gfx942", "backward", "splits", "2"),
        ("ck_tile:gfx942", "backward", "instances", "pr6526"),
        ("ck_tile:gfx942,tile_backward=16x64", "backward", "tile", "128x64"),
        ("ck_tile:gfx942", "forward", "tile_backward", "16x64"),
        ("ck_tile:gfx942", "forward", "pad_backward", "88"),
        ("rocm_ck:gfx942", "forward", "variant", "bf16_d128_batch"),
        ("rocm_ck:gfx942", "forward", "host_block_n0", "64"),
        ("aiter_v3:gfx1250", "both", "compute_units", "8"),
    ],
)
def test_an_option_without_effect_is_still_checked(kernel, pass_, option, valid):
    problem = make_problem(hdim=128)
    assert resolve(f"{kernel},{option}={valid}", problem, pass_).instances == resolve(kernel, problem, pass_).instances
    with pytest.raises(BadInput, match=option):
        resolve(f"{kernel},{option}=typo", problem, pass_)
