"""The size of a batch changes no bit. This compares the model with itself."""

from functools import partial

import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.tiles import backward, forward, host
from fmha_ref.tiles.access import HeadViews, Tiles
from fmha_ref.tiles.launches import main_launch
from fmha_ref.workflows.repro.entry import seeded
from tests.support import assert_same_bits

SHAPE = {"batch": 2, "heads": 2, "seqlen_q": 96, "seqlen_k": 300, "hdim": 128}


def writes_of(case, direction, batches):
    """What the first workgroup of every head writes, if the heads go through the steps in these batches."""
    kernel = kernel_of(case).passes[direction].pipeline
    memory = host.lay_out(kernel, case.problem, case.placement, case.tensors)
    outputs = run(case).outputs
    host.upload(memory, case.tensors | outputs)
    if direction == "backward":
        memory["d"].array[...] = outputs["d"]
    launch = main_launch(kernel)
    writes = {}
    for heads in batches(case.selection.slices(case.problem)):
        tiles = Tiles([HeadViews(launch.name, launch.operands, memory, head, {}) for head in heads], kernel.ops)
        work = tuple(kernel.schedule(*head).rows()[0].rect for head in heads)
        if direction == "forward":
            forward.attend(kernel, work, tiles)
        else:
            backward.dq_dk_dv(kernel, work, [work], tiles, wants_dkv=True)
        writes |= {(each.name, each.work, each.box): each.values for each in tiles.writes}
    return writes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kernel", "pass_", "options"),
    [
        ("ck_tile:gfx942", "both", {"bias": True, "dropout_p": 0.2}),
        ("ck_tile:gfx942", "both", {"alibi": True, "mask": "bottom_right", "sink_logits": True}),
        ("ck_tile:gfx942,splits=2", "forward", {"softcap": 5}),
        ("ck_tile:gfx950", "forward", {"dtype": "mxfp8"}),
        ("aiter_v3:gfx942", "forward", {"dtype": "fp8"}),
        ("aiter_v3:gfx1250,dispatch=forced", "both", {}),  # three query tiles, so the last is stale
        ("flash_attn_2:sm90", "both", {"mask": "bottom_right"}),
    ],
)
def test_heads_in_one_batch_give_the_bits_of_each_alone(kernel, pass_, options):
    case = seeded(kernel, pass_, **SHAPE, **options)
    for direction in kernel_of(case).passes:
        writes = partial(writes_of, case, direction)
        alone = writes(lambda heads: [[head] for head in heads])
        together = writes(lambda heads: [heads])
        assert len(alone) >= 8 and together.keys() == alone.keys()
        for key, values in alone.items():
            assert_same_bits(together[key], values, key[0])
