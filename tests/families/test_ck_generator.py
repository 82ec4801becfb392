"""The 2025 dispatchers against CK's own generator, from the amd-aiter wheel."""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from fmha_ref.families.ck.backward_dispatch import _candidates, choose_backward, missing_from_backward
from fmha_ref.families.ck.conditions import facts_of, first_failure
from fmha_ref.families.ck.forward_dispatch import _ForwardCall, choose_forward
from fmha_ref.families.ck.releases import CK_2025
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows
from fmha_ref.families.plans.wheel import CK_IN_WHEEL, wheel_aiter
from fmha_ref.problem.errors import Unavailable
from tests.families.problems import ck, problem

pytestmark = pytest.mark.kernels

TRANSFORMS = ({}, {"bias": (1, 1)}, {"alibi": (1,)}, {"softcap": 30})


def feature_sets(dtypes):
    flags = itertools.product(dtypes, TRANSFORMS, *[(False, True)] * 4)
    for dtype, transform, group, mask, dropout, deterministic in flags:
        yield {
            "dtype": dtype,
            "group": group,
            "mask": "top_left" if mask else "none",
            "dropout_p": 0.5 * dropout,
            "deterministic": deterministic,
            **transform,
        }


def random_calls(count):
    rng = random.Random(4)
    features = list(feature_sets(("fp16", "bf16", "fp8")))
    hdims, lengths = (8, 32, 36, 59, 64, 72, 96, 128, 128, 160, 192, 256, 264), (0, 1, 16, 32, 33, 64, 128, 256, 257)
    for _ in range(count):
        hdim = rng.choice(hdims)
        options = rng.choice(rng.choice((features, features[:2], features[64:66])))
        skip = {"min_seqlen_q": 1} if options["group"] and rng.random() < 0.2 else {}
        shape = hdim, rng.choice(lengths), rng.choice(lengths)
        p = problem(*shape, hdim_v=rng.choice((hdim, hdim, rng.choice(hdims))), batch=2, **options, **skip)
        yield p, p.dtype != "fp8" and rng.random() < 0.5


def in_the_generators_words(p, lse):
    shared = {
        "mode": "group" if p.varlen else "batch",
        "mask": "s_no" if p.mask == "none" else "s_mask",
        "bias": "bias" if p.bias else "alibi" if p.alibi else "no",
    }
    forward = {"logits": p.softcap, "lse": lse, "dropout": p.dropout_p, "squant": p.dtype == "fp8"}
    forward["skip"] = p.min_seqlen_q
    backward = {"dbias": p.bias, "deterministic": p.deterministic}
    forward, backward = ({name: "ft"[bool(on)] for name, on in flags.items()} for flags in (forward, backward))
    total = sum if p.varlen else max
    return {
        "dtype": p.dtype.replace("fp8", "fp8bf16"),
        "shape": {"seqlen_q": total(p.seqlens_q), "seqlen_k": total(p.seqlens_k)}
        | {"hdim_q": p.hdim_q, "hdim_v": p.hdim_v},
        "forward": shared | forward,
        "backward": shared | backward | {"dropout": "dropout_wg16" if p.dropout_p else "no"},
    }


CALLS = list(random_calls(600))


@pytest.fixture(scope="module", params=[("gfx942", "gfx9"), ("gfx950", "gfx950"), ("gfx1201", "gfx12")], ids=str)
def generated(request):
    try:
        folder = wheel_aiter() / CK_IN_WHEEL / "example/ck_tile/01_fmha"
    except Unavailable as error:
        pytest.skip(str(error))
    arch, table = request.param
    asked = json.dumps({"target": arch, "calls": [in_the_generators_words(*call) for call in CALLS]})
    command = [sys.executable, "-B", str(Path(__file__).with_name("ck_generator.py"))]
    done = subprocess.run(command, cwd=folder, input=asked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return ck(f"{arch},version=2025"), table, json.loads(done.stdout)


def forward_instances(release, table, p, lse):
    """Every instance in our tables with the problem's type and features, whatever its shape; receipt 1's too."""
    call = _ForwardCall(p, facts_of(p, compute_units=1) | {"lse": lse, "asked": True}, None)
    built = call.generated(forward_rows(release, table, p.dtype))
    return [call.instance(row, pad) for row in built for pad in row.pads if pad.startswith("tt") or not p.varlen]


def backward_instances(release, table, p):
    if missing_from_backward(p, release):
        return []
    facts = facts_of(p, compute_units=1)
    built = [row for row in backward_rows(release, table) if not first_failure(row.needs, facts)]
    return [instance for instance, _ in _candidates(built, p, facts)]


def test_the_same_forward_instances_exist(generated):
    _, table, upstream = generated
    # A problem here has descales and a bf16 output with fp8, and skips sequences only in group mode.
    left_out = ("_fp8_", "_fp8fp32_", ("_fp8bf16_", "_nsquant"), ("_batch_", "_skip"))
    expected = {name for name in upstream["forward"]["names"] if not mentions(name, left_out)}
    problems = [
        problem(**features, min_seqlen_q=skip)
        for features in feature_sets(("fp16", "bf16", "fp8"))
        for skip in range(1 + features["group"])
        if not features["deterministic"]
    ]
    ours = {i.name for p in problems for lse in (False, True) for i in forward_instances(CK_2025, table, p, lse)}
    assert ours == expected
    assert len(ours) > 1000


def test_the_same_backward_instances_exist(generated):
    _, table, upstream = generated
    # A backward here never stores its random values, and with a bias it always gives dbias.
    expected = {name for name in upstream["backward"]["names"] if not mentions(name, ("randval", "_bias_ndbias"))}
    problems = [problem(**features) for features in feature_sets(("fp16", "bf16"))]
    ours = {instance.name for p in problems for instance in backward_instances(CK_2025, table, p)}
    assert ours == expected
    assert len(ours) > 1000


def mentions(name, patterns):
    return any(all(word in name for word in ([words] if isinstance(words, str) else words)) for words in patterns)


def test_the_same_forward_is_picked(generated):
    spec, _, upstream = generated
    ours = [choose_forward(spec, p, lse=lse).instance for p, lse in CALLS]
    assert [instance and instance.name for instance in ours] == upstream["forward"]["picks"]
    assert 200 < sum(instance is not None for instance in ours) < len(CALLS)


def test_the_same_backward_is_picked(generated):
    spec, _, upstream = generated
    compared = 0
    for (p, _), expected in zip(CALLS, upstream["backward"]["picks"], strict=True):
        if not p.softcap and not p.min_seqlen_q:  # the backward's traits cannot express these
            i = choose_backward(spec, p).instance
            assert (i and [i.dot_do_o_name, i.name, i.convert_dq_name or ""]) == expected, p
            compared += i is not None
    assert compared > 200


def test_every_split_kv_choice_exists(generated):
    spec, _, upstream = generated
    calls = [(p, lse) for p, lse in CALLS if p.dtype != "fp8"]
    chosen = [choose_forward(spec.with_options(splits=3), p, lse=lse).instance for p, lse in calls]
    names = {name for i in chosen if i for name in (i.name, i.combine_name)}
    assert len(names) > 100
    assert names <= set(upstream["split"])
