"""Finding the build that made a dump.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.identification import random_dump
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.elementwise import LOG2E
from fmha_ref.verify.compare import compare
from tests.faults.injection import Rig
from tests.verify.dumps import CK, changed, dump_of, examined, posed


def identified(dump):
    """The options of the spec that was found, once it is shown to give the dump."""
    found = examined(dump, identify=True)
    assert found.passed, str(found)
    assert compare(replace(dump, kernel=found.kernel)).matches
    return Spec.parse(found.kernel)


@pytest.mark.parametrize(
    ("given", "options", "problem"),
    [
        (CK, "tile=128x32", {"pass_": "forward"}),
        (CK, "splits=4", {"pass_": "forward"}),
        (CK, "tile_backward=16x64", {"pass_": "backward"}),
        (
            "ck_tile:gfx942",
            "compute_units=48",
            {"pass_": "backward", "deterministic": True, "heads": 12, "seqlen_q": 32, "seqlen_k": 640},
        ),
        ("aiter_v3:gfx942", "atomic_bits=16", {"pass_": "backward", "seqlen_q": 256, "seqlen_k": 256}),
        ("aiter:gfx942", "v3_bf16_cast=truncate", {"pass_": "backward", "hdim": 111}),
    ],
)
def test_another_build(given, options, problem):
    name, _, value = options.partition("=")
    dump = dump_of(posed(given, **problem), f"{given},{options}")
    assert not compare(dump).matches
    assert identified(dump).options[name] == value


@pytest.mark.parametrize(
    ("option", "positions", "pass_"),
    [
        ("unfused_keys", "2+10", "forward"),
        ("unfused_keys", "3-5+17+40-44", "forward"),
        ("unfused_keys_backward", "0-47", "backward"),
    ],
)
def test_an_unknown_fusing_pattern_is_solved_for(option, positions, pass_):
    dump = dump_of(posed(CK, pass_, heads=3, seqlen_q=256, seqlen_k=384), f"{CK},{option}={positions},atomic_order=3")
    assert not compare(dump).matches
    assert set(identified(dump).positions(option)) & set(Spec("", "", {option: positions}).positions(option))


@pytest.mark.parametrize("without", [("lse", "d", "dq_acc"), ("o", "lse", "d", "dq_acc")])
def test_a_dump_with_few_outputs(without):
    assert identified(dump_of(posed("gfx942"), CK, without)).options["bf16_cast"] == "nearest_even"


@pytest.mark.parametrize("seed", [31, 96])
def test_a_forwards_fusing_that_shows_only_in_the_gradients(seed):
    dump = random_dump(seed)
    assert "lse" not in dump.tensors
    identified(replace(dump, kernel="gfx942"))


def test_a_build_whose_forward_misses_one_element_is_not_given_up_for_a_worse_one():
    assert "splits" not in identified(replace(random_dump(1007), kernel="gfx942")).options


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(1000, 1100))
def test_a_random_build_from_its_architecture_alone(seed):
    dump = random_dump(seed)
    identified(replace(dump, kernel=Spec.parse(dump.kernel).arch))


def test_a_default_build_that_fits_is_identified_too():
    dump = dump_of(posed("ck_tile:gfx942", "forward"))
    found = [examined(dump), examined(dump, identify=True), examined(replace(dump, kernel="gfx942"))]
    assert [each.identified for each in found] == [None, found[0].kernel, found[0].kernel]


def test_a_selection_is_identified_from_its_own_rows():
    case = replace(posed("ck_tile:gfx942", heads=2), selection=Selection(heads=(1,), rows=(130, 131, 140)))
    assert identified(dump_of(case, CK)).options["bf16_cast"] == "nearest_even"


def test_another_build_is_explained_and_not_excused():
    found = examined(dump_of(posed(f"{CK},bf16_cast=nearest_even", "forward"), f"{CK},bf16_cast=truncate"))
    assert (found.verdict, found.passed) == ("different", False)
    assert "bf16_cast=truncate" in found.identified
    assert "bf16_cast=truncate" not in found.kernel


def test_a_spec_that_fits_the_sample_alone_is_not_identified():
    dump = dump_of(posed(pass_="forward", heads=8), f"{CK},bf16_cast=truncate")
    found = examined(changed(dump, "lse", (0, 5, 77), 9.0), identify=True)
    assert (found.passed, found.identified, found.diagnosis.location.stage) == (False, None, "lse")
    assert "bf16_cast=truncate" in found.kernel


def test_it_says_when_several_builds_fit():
    found = examined(dump_of(posed("ck_tile:gfx942", "backward"), CK), strict=True)
    assert any("version=2025" in spec for spec in found.diagnosis.identification.rivals)
    assert "several builds fit" in str(found)


def test_an_architecture_passes_with_any_familys_builds_and_strictly_with_its_default():
    case = posed("gfx942", "forward", hdim=128)
    found = examined(dump_of(case, "aiter_v3:gfx942"))
    assert (found.verdict, Spec.parse(found.kernel).family) == ("identical", "aiter_v3")
    truncating = dump_of(case, "aiter_v3:gfx942,bf16_cast=truncate")
    assert (examined(truncating).passed, examined(truncating, strict=True).passed) == (True, False)
    with pytest.raises(NoKernel, match=r"(?s)ck_tile: .*flash_attn_2: "):
        examined(replace(truncating, kernel="gfx803"))


@pytest.mark.parametrize(
    ("asked", "computed", "says"),
    [
        ({"mask": "bottom_right"}, {"mask": "top_left"}, "aligned top-left (--mask top_left)"),
        ({}, {"mask": "bottom_right", "window": (-1, 0)}, "the mask is causal (--mask bottom_right)"),
        ({"mask": "top_left", "window": (40, 0)}, {"window": (39, 0)}, "off by one"),
        ({"hdim": 96}, {"softmax_scale": 128**-0.5}, "for the padded head dim"),
        ({}, {"softmax_scale": 0.3}, "(--scale 0.3)"),
    ],
)
@pytest.mark.parametrize("identify", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_another_problem_never_passes_even_from_another_build(asked, computed, says, identify):
    found = examined(dump_of(posed(**asked), f"{CK},bf16_cast=truncate", **computed), identify=identify)
    cause = found.diagnosis.identification
    assert (found.verdict, found.identified, cause.explains) == ("different", None, True)
    assert says in cause.mistakes[0]
    assert "bf16_cast=truncate" in cause.closest.kernel


def test_lse_in_base_2():
    case = posed(pass_="forward")
    rig = Rig(kernel_of(case), case)
    dump = rig.with_part(
        "forward", "epilogue", lse=lambda *state: rig.kernel.forward.epilogue.lse(*state) * LOG2E
    ).dump()
    cause = examined(dump).diagnosis.identification
    assert (cause.explains, cause.mistakes) == (True, ("LSE is in base 2",))


def test_another_heads_scales():
    case = posed("ck_tile:gfx950", "forward", dtype="mxfp8", heads=3, hdim=128, seqlen_q=40)
    rig = Rig(kernel_of(case), case, seen={"v_scale": np.roll(case.tensors["v_scale"], -1, axis=2)})
    cause = examined(rig.dump()).diagnosis.identification
    assert (cause.explains, cause.mistakes) == (True, ("v_scale is that of the next head",))
