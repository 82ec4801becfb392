"""An option is declared once, as a field of Problem. Every way in and out must follow from that."""

import contextlib
import inspect
import itertools
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.api.keywords import make_case
from fmha_ref.backends.float64 import attention
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import PlanRequest
from fmha_ref.families.registry import FAMILIES, family_named, resolve
from fmha_ref.files.case_file import case_metadata, read_case, write_case
from fmha_ref.files.load import load_case
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.masks import Masking, resolve_mask
from fmha_ref.problem.problem import OPTIONS, Problem
from fmha_ref.workflows.grids.point import DEFAULTS, read_value, recipe_of
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.entry import seeded

SHAPE = {"seqlen_q": [3, 5], "hdim": 8, "dtype": "fp16"}  # some options need group mode
PLAIN = make_problem(**SHAPE)
ARCHS = ("gfx942", "gfx950", "gfx1250", "sm90")
SAMPLES = {bool: True, int: 7, float: 0.25}
each_option = pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)


def sample(option):
    """A value that is not the default, and the problem that has it."""
    value = SAMPLES[option.limits.type]
    problem = replace(PLAIN, **{option.field: value})
    assert problem != PLAIN
    return value, problem


@each_option
def test_an_option_is_a_flag_with_its_help(option, fmha, tmp_path, monkeypatch):
    value, problem = sample(option)
    flag = "--" + option.short_name.replace("_", "-")
    words = [flag] if value is True else [flag, value]
    line = "run --backend float64 --pass forward --seqlen-q 3,5 --hdim 8 --dtype fp16 -o"
    assert fmha(line, tmp_path / "a", *words).status == 0
    assert read_case(tmp_path / "a").problem == problem
    monkeypatch.setenv("COLUMNS", "200")
    assert [line for line in fmha("run --help").out.splitlines() if f" {flag} " in line and option.help in line]


@each_option
def test_an_option_is_a_keyword_with_its_help(option):
    value, problem = sample(option)
    tensors = generate(PLAIN, "forward", 0)
    arrays = {name: tensors.pop(name) for name in "qkv"}
    assert make_case("forward", arrays, None, tensors | {option.name: value}).problem == problem
    for function in (fmha_ref.forward, fmha_ref.backward, fmha_ref.sanitize):
        assert option.name in inspect.signature(function).parameters
        assert option.help in function.__doc__


@each_option
def test_an_option_is_a_key_of_a_grid(option):
    value, problem = sample(option)
    point = DEFAULTS | SHAPE | {option.short_name: read_value(option.short_name, value)}
    assert recipe_of(point).problem == problem


@each_option
def test_an_option_is_read_from_a_dump_under_each_of_its_names(option, tmp_path):
    value, problem = sample(option)
    for name in (option.name, *option.aliases):
        entries = generate(PLAIN, "forward", 0) | {name: value}
        if option.name == "dropout_p":
            entries["dropout_seed"] = 0
        np.savez(tmp_path / "dump.npz", **entries)
        assert load_case(tmp_path / "dump.npz").problem == problem


@each_option
def test_an_option_survives_a_case_file_which_leaves_out_its_default(option, tmp_path):
    _, problem = sample(option)
    write_case(tmp_path / "a", Recipe(problem, "forward").case())
    assert read_case(tmp_path / "a").problem == problem
    assert option.default is None or option.name not in case_metadata(Recipe(PLAIN, "forward").case())


@each_option
def test_an_option_is_a_feature_unless_every_kernel_has_it(option):
    _, problem = sample(option)
    assert problem.features - PLAIN.features == (set() if option.in_every_kernel else {option.feature})


@pytest.mark.parametrize("option", [each for each in OPTIONS if each.limits.type is not bool], ids=lambda o: o.name)
def test_an_option_is_refused_outside_its_limits(option):
    for value in (option.limits.below, 2 * option.limits.least - 1, "much"):
        with pytest.raises(BadInput, match=f"^{option.name} is"):
            fmha_ref.sanitize("ck_tile:gfx942", **SHAPE, **{option.name: value})
        with pytest.raises(BadInput, match="is not"):
            read_value(option.short_name, value)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("none", (-1, -1))),
        ({"causal": True}, ("bottom_right", (-1, 0))),
        ({"mask": "top_left"}, ("top_left", (-1, 0))),
        ({"window": (4, 2)}, ("bottom_right", (4, 2))),
        ({"window": (-1, -7)}, ("none", (-1, -1))),
        ({"window": (4, 2), "causal": True}, ("bottom_right", (4, 0))),
        ({"window": (-1, -1), "mask": "top_left"}, ("top_left", (-1, -1))),
        ({"causal": True, "over": Masking("top_left", (5, 2))}, ("bottom_right", (5, 0))),
    ],
)
def test_masks(given, expected):
    assert resolve_mask(**given) == expected


def test_a_resolved_mask_resolves_to_itself():
    for mask, window in itertools.product((None, "top_left", "bottom_right"), (None, (-1, -1), (-1, 0), (3, 2))):
        masking = resolve_mask(mask, window)
        assert resolve_mask(*masking) == resolve_mask(over=masking) == masking


@pytest.fixture
def new_option(monkeypatch):
    """Every problem gains a feature that nothing lists, as it does when an option is declared and used."""
    features = Problem.features.fget
    return lambda: monkeypatch.setattr(Problem, "features", property(lambda self: features(self) | {"new_option"}))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_refuses_a_new_option_by_name(family, new_option):
    modelled = []
    for arch, pass_, hdim in itertools.product(ARCHS, ("forward", "backward"), (64, 128)):
        with contextlib.suppress(BadInput, NoKernel, NotModelled):
            call = (f"{family}:{arch}", make_problem(seqlen_q=256, hdim=hdim), pass_)
            resolve(*call)
            modelled.append(call)
    assert modelled
    new_option()
    for call in modelled:
        with pytest.raises(NotModelled, match=f"^{call[0]} is not modelled with new_option"):
            resolve(*call)


@pytest.mark.parametrize("family", [name for name in FAMILIES if family_named(name).plans])
def test_real_kernels_are_not_launched_without_a_new_option(family, new_option):
    new_option()
    request = PlanRequest("gfx942", "forward", PLAIN, {}, Sources())
    with pytest.raises(NotModelled, match="new_option"):
        family_named(family).plans.find(request, None)


def test_float64_refuses_a_new_option_by_name(new_option):
    case = seeded("ck_tile:gfx942", "forward")
    new_option()
    with pytest.raises(NotModelled, match="new_option"):
        attention(case)
