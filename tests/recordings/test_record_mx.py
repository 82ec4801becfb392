"""CK's MX forwards on the emulator against their models, in bits and in stray accesses. The runs write digests.

No package has a tree with these kernels. The digests are from January 2026 with upstream's later changes applied.
"""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.mx import REPROS
from tests.recordings.awkward import FILL, Outcome, on_the_model
from tests.recordings.trees import PATCHED, given_tree

pytestmark = [pytest.mark.wide, pytest.mark.kernels]

CK = "ck_tile:gfx950,version=2026"
QR = f"{CK},pipeline=qr"
QR_ASYNC = f"{CK},pipeline=qr_async"
WINDOW = {"mask": "top_left", "window": (100, 5), "seqlen_q": 300, "seqlen_k": 290}
GROUPS = {"seqlen_q": [40, 0, 130, 1], "seqlen_k": [70, 10, 162, 0]}
WHOLE_TILES = {"mask": "none", "seqlen_q": 128, "seqlen_k": 384}


def recipe(kernel, values="normal", **options):
    """By default a causal problem with grouped heads, whose last tile is short on both sides."""
    usual = {"dtype": "mxfp8", "heads": 2, "kv_heads": 1, "hdim": 128, "seqlen_q": 70, "seqlen_k": 300}
    return Recipe(make_problem(**usual | {"mask": "bottom_right"} | options), "forward", kernel, 0, values)


RECIPES = {
    **{
        f"{name} {label}": recipe(kernel, values, **options)
        for name, kernel in (("qr", QR), ("qr_async", QR_ASYNC))
        for label, values, options in (
            ("d128", "normal", {}),
            ("d128 extreme", "extreme", {"batch": 2}),
            ("d80", "peaked", {"hdim": 80, "kv_heads": 2, "seqlen_q": 171, "seqlen_k": 261}),
            ("d64 one key", "normal", {"hdim": 64, "kv_heads": 2, "seqlen_k": 1}),
            ("d72", "normal", {"hdim": 72, "heads": 1}),
            ("d96 to d128 window", "peaked", {"hdim": 96, "hdim_v": 128, **WINDOW}),
        )
    },
    "qr_async d128 unpadded": recipe(QR_ASYNC, **WHOLE_TILES),
    "qr_async d128 group": recipe(QR_ASYNC, **GROUPS),
    "qr_async d96 group window": recipe(QR_ASYNC, "peaked", hdim=96, kv_heads=2, window=(30, 2), **GROUPS),
    "qr_async d128 padded group": recipe(
        QR_ASYNC, seqlen_q=[40, 130], seqlen_k=[70, 33], starts_q=(0, 50, 200), starts_k=(0, 100, 170)
    ),
    "qr_async d256": recipe(QR_ASYNC, hdim=256),
    "qr_async d160 window": recipe(QR_ASYNC, "extreme", hdim=160, kv_heads=2, **WINDOW),
    "qr d256 unpadded": recipe(QR, hdim=256, **WHOLE_TILES),
    "qr sink logits": recipe(QR, sink_logits=True),
    # The tree has January's mask.
    "qr sink tokens": recipe(f"{QR},sink_lookahead=true", window=(40, 0), sink_tokens=130, seqlen_k=700),
    "mxfp4 d128": recipe(CK, dtype="mxfp4"),
    "mxfp4 d96 window": recipe(CK, "peaked", dtype="mxfp4", hdim=96, **WINDOW),
    "mxfp4 odd rows": recipe(CK, "extreme", dtype="mxfp4", hdim=81, batch=2, seqlen_k=129),
    "mxfp4 d256 group": recipe(CK, dtype="mxfp4", hdim=256, **GROUPS),
}


def differences(case, emulated):
    return on_the_model(case).differences(Outcome.of(case, emulated.outputs, emulated.memory))


@pytest.mark.parametrize("name", RECIPES)
def test_the_model_has_the_bits_and_the_strays_of_the_machine_code(name):
    assert differences(RECIPES[name].case(), given_tree(PATCHED).record(RECIPES[name])) == []


@pytest.mark.parametrize("kernel", [QR, QR_ASYNC])
@pytest.mark.parametrize(
    "strides",
    [{"row": 160}, {"batch": 0}, {"head": 0}, {"batch": 2**31 - 2**20}, {"head": 2**31 - 2**20}],
    ids=str,
)
def test_strides_of_the_inputs_and_of_their_scales(kernel, strides):
    """`row` is the stride from one row in memory to the next, which in V and in its scales is that of a column."""
    places = {}
    for name in ("q", "k", "v", "q_scale", "k_scale", "v_scale"):
        batch, head, row = ({"batch": 2**15, "head": 2**17, "row": 96} | strides).values()
        places[name] = Place((batch, 1, head, row) if name[0] == "v" else (batch, row, head, 1))
    dense = recipe(kernel, batch=3, heads=3, kv_heads=3, hdim=80, seqlen_q=9, seqlen_k=70)
    case = replace(dense, placement=Placement(places, FILL)).case()
    assert differences(case, given_tree(PATCHED).run(case)) == []


@pytest.mark.parametrize("name", ["mx-nan-window", "mx-stray-loads", "async-partial-vector", "mx-odd-keys"])
def test_the_machine_code_shows_the_bugs_of_the_gallery(name):
    """Each case gets a mask that hides nothing more, so that it runs on an instance that is already built."""
    tree = given_tree(PATCHED)
    (repro,) = (each for each in REPROS if each.name == name)
    outputs = []
    for case in repro.cases():
        if case.problem.mask == "none":
            case = replace(case, problem=replace(case.problem, mask="bottom_right", window=(-1, 64)))
        case = replace(case, kernel=f"{case.kernel},version=2026")
        outputs.append(tree.run(case).outputs["o"])
        np.testing.assert_array_equal(outputs[-1], run(case).outputs["o"])
    assert not np.array_equal(*outputs, equal_nan=True)
