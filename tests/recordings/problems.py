"""The seeded problems on which real kernels are recorded: one for each instance and set of features."""

from itertools import product

from fmha_ref.families.evidence import features_in_use
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from tests.families import aiter_objects
from tests.gpu.emulator_matrix import MASK, TAILS, VARIANTS, Variant

D128 = {"hdim": 128}
CK_VARIANTS = [
    Variant("plain", "gfx942", "both", {}),
    Variant("masks", "gfx942", "both", MASK),
    Variant("d96", "gfx942", "forward", {"hdim": 96}),
    Variant("d128", "gfx942", "both", D128),
    Variant("d128, masks", "gfx942", "both", D128 | MASK),
    Variant("d128", "gfx950", "both", D128 | {"seqlen_k": 300}),
    Variant("d128, masks", "gfx950", "both", D128 | MASK | {"seqlen_k": 300}),
    *VARIANTS,
]


def _size(problem):
    lengths = zip(problem.seqlens_q, problem.seqlens_k, strict=True)
    return problem.heads * sum(rows * keys + 4000 for rows, keys in lengths)


def _first_for_each_feature_set(recipes, known=()):
    seen = [features_in_use(problem, backward=True) for problem in known]
    for recipe in recipes:
        features = features_in_use(recipe.problem, backward=True)
        if features not in seen:
            seen.append(features)
            yield recipe


def ck_recipes(variant):
    """The variant's own example, and the smallest problems that have several tiles on both axes."""

    def preference(recipe):
        problem = recipe.problem
        return problem.max_seqlen_k <= 128, problem.max_seqlen_q <= 32, _size(problem)

    return [variant.recipe(), *_first_for_each_feature_set(sorted(variant.recipes(30), key=preference))]


def rare_ck_recipes():
    """fp8, split-KV, min_seqlen_q and odd head dims, which have a forward only."""

    def recipe(spec, **options):
        return Recipe(make_problem(**TAILS | options), "forward", f"ck_tile:{spec},version=2025")

    window = {"mask": "bottom_right", "window": (200, 3), "seqlen_k": 500}
    for arch in ("gfx90a", "gfx942", "gfx950", "gfx1201"):
        yield recipe(arch, dtype="fp8", hdim=128, seqlen_q=200, seqlen_k=300, mask="top_left")
    for splits in (1, 2, 3, 4, 7, 8):
        yield recipe(f"gfx942,splits={splits}", mask="top_left", seqlen_q=150, seqlen_k=300)
        yield recipe(f"gfx942,splits={splits}", **window)
    yield recipe("gfx950,splits=3", **window)
    yield recipe("gfx1201,splits=3", **window)
    yield recipe("gfx942", seqlen_q=[8, 70, 9], seqlen_k=[50, 50, 50], min_seqlen_q=8)
    for hdim in (60, 59):  # The async pipelines overrun these rows.
        yield recipe("gfx950", hdim=hdim, hdim_v=60, seqlen_q=128, seqlen_k=128)
        yield recipe("gfx942,pad=tttt", hdim=hdim, hdim_v=60, mask="top_left")


def aiter_recipes(code_object):
    """Problems of one head with long sequences. Those of 2026 add to what aiter-2026-digests.json holds."""
    one_head = {"heads": 1, "kv_heads": 1} | ({} if code_object.group else {"batch": 1})
    pass_, spec = aiter_objects.pass_of(code_object), aiter_objects.spec_of(code_object)
    seeds = range(1, 24, 2)
    recipes = [Recipe(aiter_objects.problem_for(code_object, seed, **one_head), pass_, spec, seed) for seed in seeds]
    recipes.sort(key=lambda recipe: _size(recipe.problem))
    in_the_other_file = aiter_objects.SEEDS if aiter_objects.label(code_object).startswith("2026") else ()
    known = [aiter_objects.problem_for(code_object, seed) for seed in in_the_other_file]
    return list(_first_for_each_feature_set(recipes, known))


def flash_attn_2_recipes():
    """Each head dim, type, mask and mode, in both directions, and split-KV forwards with up to eight splits."""
    hdims = (32, 64, 96, 128, 192, 256)
    for seed, (hdim, dtype, mask) in enumerate(product(hdims, ("bf16", "fp16"), ("none", "bottom_right"))):
        # With at most two key tiles, the order of the atomic adds to dQ changes no bit.
        two_tiles = 250 if hdim <= 128 else 120
        split_tile = 256 if hdim <= 64 else 128 if hdim <= 128 else 64
        group = {"seqlen_q": [100, 33], "seqlen_k": [300, 70]}
        shapes = [
            ("forward", {"heads": 212, "seqlen_q": 9, "seqlen_k": 140}),  # a full GPU does not split the keys
            ("forward", group),
            ("backward", {"seqlen_q": 140, "seqlen_k": two_tiles}),
            ("backward", group | {"seqlen_k": [two_tiles, 70]}),
            ("backward", {"seqlen_q": 140, "seqlen_k": 300, "deterministic": True}),
            ("backward", group | {"deterministic": True}),
        ]
        for splits in range(2, 9) if hdim in (64, 128) else (2,):
            shapes.append(("forward", {"seqlen_q": 33, "seqlen_k": splits * split_tile - 7}))
        for pass_, shape in shapes:
            problem = make_problem(**{"heads": 1, "kv_heads": 1, "hdim": hdim, "dtype": dtype, "mask": mask} | shape)
            yield Recipe(problem, pass_, "flash_attn_2:sm90", seed)
