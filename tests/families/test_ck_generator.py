"""The dispatchers against CK's own generator, with each receipt.

The amd-aiter wheel has that of 2025. FMHA_REF_CK_ROOT can name the tree of July 2025 or of January 2026.
"""

import functools
import itertools
import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from fmha_ref.families.ck.backward_dispatch import _candidates, choose_backward, missing_from_backward
from fmha_ref.families.ck.conditions import facts_of, first_failure
from fmha_ref.families.ck.forward_dispatch import _ForwardCall, choose_forward
from fmha_ref.families.ck.receipts import RECEIPTS
from fmha_ref.families.ck.releases import (
    EVERYTHING,
    EXAMPLE_BACKWARD_FLAGS,
    EXAMPLE_FORWARD_FLAGS,
    FLASH_ATTN_FLAGS,
    GeneratorFlags,
    release_of,
)
from fmha_ref.families.ck.targets import table_of
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows
from fmha_ref.families.plans.wheel import CK_IN_WHEEL, wheel_aiter
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import Unavailable
from tests.families.problems import ck, problem
from tests.recordings.trees import JANUARY_2026, JULY_2025, given_tree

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
    fp8 = p.dtype == "fp8"
    forward = {"logits": p.softcap, "lse": lse, "dropout": p.dropout_p, "squant": fp8}
    forward |= {"skip": p.min_seqlen_q, "sink": p.sink_tokens}
    backward = {"dbias": p.bias, "deterministic": p.deterministic}
    forward, backward = ({name: "ft"[bool(on)] for name, on in flags.items()} for flags in (forward, backward))
    total = sum if p.varlen else max
    return {
        "dtype": p.dtype.replace("fp8", "fp8bf16"),
        "shape": {"seqlen_q": total(p.seqlens_q), "seqlen_k": total(p.seqlens_k)}
        | {"hdim_q": p.hdim_q, "hdim_v": p.hdim_v},
        "forward": shared | forward | {"vlayout": "row", "pagedkv": "f", "qscale": "pertensor" if fp8 else "no"},
        "backward": shared | backward | {"dropout": "dropout_wg16" if p.dropout_p else "no"},
    }


CALLS = list(random_calls(600))


class Generated(NamedTuple):
    spec: Spec
    upstream: dict


TREES = {"2026.01": JANUARY_2026, "flash-attn-2.8.3": JULY_2025}


def tree_of(version):
    if version in TREES:
        return given_tree(TREES[version]).sources.ck_root
    try:
        return wheel_aiter() / CK_IN_WHEEL
    except Unavailable as error:
        pytest.skip(str(error))


@functools.cache
def generate(version, arch, flags):
    folder = tree_of(version) / "example/ck_tile/01_fmha"
    spec = ck(f"{arch},version={version}").with_options(
        receipt=flags.receipt, optdim="+".join(map(str, flags.optdim)) or "all"
    )
    if table_of(arch, release_of(spec)) is None:
        pytest.skip(f"{version} has no {arch}")
    calls = [in_the_generators_words(*call) for call in calls_of(spec)]
    asked = json.dumps({"target": arch, "calls": calls, **flags._asdict()})
    command = [sys.executable, "-B", str(Path(__file__).with_name("ck_generator.py"))]
    done = subprocess.run(command, cwd=folder, input=asked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Generated(spec, json.loads(done.stdout))


def calls_of(spec):
    """Where the release has sinks, every fourth call with a mask has sink tokens."""
    if not release_of(spec).has_sinks:
        return CALLS
    return [
        (replace(p, sink_tokens=4 * (p.mask != "none" and index % 4 == 0)), lse) for index, (p, lse) in enumerate(CALLS)
    ]


ARCHS = ("gfx942", "gfx950", "gfx1201")
ALL_INSTANCES = GeneratorFlags(1)
FLAGS = (
    ALL_INSTANCES,
    EVERYTHING,
    FLASH_ATTN_FLAGS,
    EXAMPLE_FORWARD_FLAGS,
    EXAMPLE_BACKWARD_FLAGS,
    GeneratorFlags(0, (32, 96, 192, 256)),
    *(GeneratorFlags(int(receipt), (64, 128, 192, 256)) for receipt in RECEIPTS[4:]),
)


def builds(all_flags):
    """gfx950 has the most tiles, so it takes every flag. The default run has two builds of the wheel."""
    for version, arch, flags in itertools.product(("2025", *TREES), ARCHS, all_flags):
        quick = flags == ALL_INSTANCES or (arch, flags) == ("gfx950", FLASH_ATTN_FLAGS)
        if arch == "gfx950" or flags in (ALL_INSTANCES, FLASH_ATTN_FLAGS):
            marks = () if quick and version not in TREES else pytest.mark.wide
            yield pytest.param((version, arch, flags), marks=marks, id=f"{version} {arch} {flags}")


@pytest.fixture(params=builds([ALL_INSTANCES]))
def whole(request):
    return generate(*request.param)


@pytest.fixture(params=builds(FLAGS))
def generated(request):
    return generate(*request.param)


def forward_instances(release, table, p, lse):
    """Every instance in our tables with the problem's type and features, whatever its shape; receipt 1's too."""
    call = _ForwardCall(p, facts_of(p, compute_units=1) | {"lse": lse, "asked": True}, None, paged="")
    built = call.generated(forward_rows(release, table, p.dtype))
    return [call.instance(row, pad) for row in built for pad in row.pads if pad.startswith("tt") or not p.varlen]


def backward_instances(release, table, p):
    if missing_from_backward(p, release):
        return []
    facts = facts_of(p, compute_units=1)
    built = [row for row in backward_rows(release, table) if not first_failure(row.needs, facts)]
    return [instance for instance, _ in _candidates(built, p, facts, equal_pads=False)]


def test_the_same_forward_instances_exist(whole):
    spec, upstream = whole
    release = release_of(spec)
    # A problem here has descales and a bf16 output with fp8, has V in rows, skips sequences only in group mode, and
    # has sink tokens only under a mask.
    left_out = ("_fp8_", "_bf8_", "_fp8fp32_", ("_fp8bf16_", "_nsquant"), ("_fp8bf16_", "_nqscale"), "_vc_")
    left_out += (("_batch_", "_skip"), ("_nmask", "_sink"))
    expected = {name for name in upstream["forward"]["names"] if not mentions(name, left_out)}
    problems = [
        problem(**features, min_seqlen_q=skip, sink_tokens=sink)
        for features in feature_sets(("fp16", "bf16", "fp8"))
        for skip in range(1 + features["group"])
        for sink in range(1 + (release.has_sinks and features["mask"] != "none"))
        if not features["deterministic"]
    ]
    table = table_of(spec.arch, release)
    ours = {i.name for p in problems for lse in (False, True) for i in forward_instances(release, table, p, lse)}
    assert ours == expected
    assert len(ours) > 1000


def test_the_same_backward_instances_exist(whole):
    spec, upstream = whole
    release = release_of(spec)
    # A backward here never stores its random values, and with a bias it always gives dbias.
    expected = {name for name in upstream["backward"]["names"] if not mentions(name, ("randval", "_bias_ndbias"))}
    lengths = itertools.product((1, 256), repeat=2) if release.backward_pads_lengths else [(1, 1)]
    problems = [problem(64, *each, **features) for each in lengths for features in feature_sets(("fp16", "bf16"))]
    ours = {i.name for p in problems for i in backward_instances(release, table_of(spec.arch, release, "backward"), p)}
    assert ours == expected
    assert len(ours) > 1000


def mentions(name, patterns):
    return any(all(word in name for word in ([words] if isinstance(words, str) else words)) for words in patterns)


def test_the_same_forward_is_picked(generated):
    spec, upstream = generated
    ours = [choose_forward(spec, p, lse=lse).instance for p, lse in calls_of(spec)]
    assert [instance and instance.name for instance in ours] == upstream["forward"]["picks"]
    assert 40 < sum(instance is not None for instance in ours) < len(CALLS)


def test_the_same_backward_is_picked(generated):
    spec, upstream = generated
    compared = 0
    for (p, _), expected in zip(calls_of(spec), upstream["backward"]["picks"], strict=True):
        if not (p.softcap or p.min_seqlen_q or p.sink_tokens):  # the backward's traits cannot express these
            i = choose_backward(spec, p).instance
            assert (i and [i.dot_do_o_name, i.name, i.convert_dq_name or ""]) == expected, p
            compared += i is not None
    assert compared > 20


def test_the_same_split_kv_forward_is_picked(generated):
    spec, upstream = generated
    for (p, lse), expected in zip(calls_of(spec), upstream["split"]["picks"], strict=True):
        if not (p.dropout_p or p.min_seqlen_q or p.dtype == "fp8"):  # its traits cannot express these
            i = choose_forward(spec.with_options(splits=3), p, lse=lse).instance
            assert (i and i.name) == expected, p
            assert i is None or i.combine_name in upstream["split"]["combine"]
    assert any(upstream["split"]["picks"]) or spec.options["receipt"] == "4"  # A slip leaves receipt 4 without any.
