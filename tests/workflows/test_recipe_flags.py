"""The flags that `flags_of` prints give the same recipe when the command line reads them."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer

from fmha_ref.cli.flags import RunFlags, grouped
from fmha_ref.cli.inputs import read_input
from fmha_ref.cli.working import sources_of
from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import dense_places, make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.workflows.recipe import POISON, Recipe
from fmha_ref.workflows.recipe_flags import flags_of, flags_of_sources


@pytest.fixture(scope="module")
def parse():
    app = typer.Typer()

    @app.command()
    @grouped
    def command(flags: RunFlags) -> None:
        parsed.append(flags)

    def read(words):
        runnable.main(words, standalone_mode=False)
        return parsed.pop()

    parsed = []
    runnable = typer.main.get_command(app)
    return read


def random_problem(rng):
    batch = rng.choice([1, 3])
    shape = {"batch": batch, "heads": rng.choice([1, 4]), "kv_heads": rng.choice([None, 1])}
    shape |= {"hdim": rng.choice([64, 72]), "hdim_v": rng.choice([None, 32]), "dtype": rng.choice(["bf16", "fp8"])}
    shape |= {"seqlen_q": rng.choice([1, 128, 200]), "seqlen_k": rng.choice([None, 0, 128])}
    choices = [{"deterministic": True}, {"sink_logits": True}, {"sink_tokens": 4}, {"dropout_p": rng.random() / 2}]
    choices += [{"softmax_scale": rng.choice([0.0, rng.gauss()])}, {"dropout_seed": 2**63, "dropout_offset": 5}]
    choices.append(rng.choice([{"bias": True}, {"alibi": True}, {"softcap": 30.0}]))
    if rng.random() < 0.5:
        for side in "qk":
            lengths = shape[f"seqlen_{side}"] = [rng.choice([1, 100, 128]) for _ in range(batch)]
            choices.append({f"starts_{side}": tuple(itertools.accumulate((n + 3 for n in lengths), initial=2))})
        choices += [{"min_seqlen_q": 1}, {"launch_seqlen_q": 300}, {"launch_seqlen_k": 400}]
    if rng.random() < 0.7:
        shape |= {"mask": rng.choice(["top_left", "bottom_right"]), "window": rng.choice([None, (-1, 7), (-1, -1)])}
    for options in rng.sample(choices, 3):
        shape |= options
    return make_problem(**shape)


def random_recipe(rng):
    problem = random_problem(rng)
    strided = dense_places(problem, dict.fromkeys(["q", "dk"], "bhsd"))
    places = rng.choice([{}, strided, {"dq_acc": Place(size=4096), "k": Place(after="q")}])
    return Recipe(
        problem,
        rng.choice(["forward", "backward", "both"]),
        rng.choice([None, "ck_tile:gfx942,version=2025"]),
        rng.choice([0, 7]),
        rng.choice(["normal", "peaked"]),
        Placement(places, rng.choice([0, 1, POISON]), rng.random() < 0.5),
        rng.choice([Selection(), Selection(batches=(0,), heads=(0,), rows=(0,))]),
    )


def test_the_flags_make_the_same_recipe(parse):
    for seed in range(300):
        recipe = random_recipe(random.Random(seed))
        assert read_input(parse(flags_of(recipe))) == recipe, flags_of(recipe)


@pytest.mark.parametrize("seqlen_q", [1, [2, 1]])
@pytest.mark.parametrize("seqlen_k", [32, [20, 0]])
@pytest.mark.parametrize(
    "paging",
    [
        {},
        {"pages": 4},
        {"pages": 2**30, "launch_seqlen_k": 64},
        {"block_table": [[5, 9, 1], [5, -1, 0]], "pages": 3},
        {"v_in_k": True},
        {"v_in_k": True, "hdim": 576, "hdim_v": 512, "kv_heads": 1},
    ],
)
def test_the_flags_make_the_same_paged_recipe(parse, seqlen_q, seqlen_k, paging):
    recipe = Recipe(make_problem(2, 2, seqlen_q=seqlen_q, seqlen_k=seqlen_k, page_size=16, **paging), "forward")
    assert read_input(parse(flags_of(recipe))) == recipe, flags_of(recipe)
    assert ("--block-table" in flags_of(recipe)) == ("block_table" in paging)


def test_poison_fills_the_unused_slots_of_a_seeded_pool(parse):
    for dtype in ("bf16", "fp8"):
        flags = f"--kernel generic:gfx942 --dtype {dtype} --seqlen-q 1 --seqlen-k 6,1 --page-size 4 --poison"
        case = read_input(parse([*flags.split(), "--block-table", "[[3,1],[2]]"])).case()
        assert not case.problem.varlen
        for name in "kv":
            assert np.isnan(case.tensors[name]).all(axis=(2, 3)).sum(axis=1).tolist() == [4, 2, 3, 0]


def test_defaults_are_left_out():
    assert flags_of(Recipe(make_problem(), "both")) == []
    recipe = Recipe(make_problem(seqlen_q=[5], dropout_p=0.1, causal=True), "forward")
    assert " ".join(flags_of(recipe)) == "--pass forward --seqlen-q 5, --mask bottom_right --dropout-p 0.1"


def test_what_no_flag_gives_is_refused():
    with pytest.raises(BadInput, match="broadcast"):
        flags_of(Recipe(make_problem(heads=2, bias=(1, 1)), "both"))
    with pytest.raises(BadInput, match="command line"):
        flags_of(replace(Recipe(make_problem(), "both"), call={"num_splits": 2}))


def test_the_flags_name_the_same_sources(parse):
    sources = Sources(Path("my aiter"), Path("ck"), ("forward=a.co", "b.co"))
    assert sources_of(parse(flags_of_sources(sources))) == sources
    assert flags_of_sources(Sources(Path("old")), "against-") == ["--against-aiter-root", "old"]
