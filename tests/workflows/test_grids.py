import codecs

import pytest

from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.grids.grid import Grid, load_grid
from fmha_ref.workflows.grids.point import name_of, recipe_of

KERNEL = 'kernel = "ck_tile:gfx942"\n'


def column(grid, *keys):
    return [tuple(point.get(key) for key in keys) for point in grid]


def test_lists_multiply_and_tables_follow_each_other():
    grid = Grid(KERNEL + "hdim = [32, 64]\nheads = 4\n[[cases]]\nseqlen_q = 5\n[[cases]]\nseqlen_q = [6, 7]\nheads = 2")
    expected = [(d, s, h) for d in (32, 64) for s, h in ((5, 4), (6, 2), (7, 2))]
    assert column(grid, "hdim", "seqlen_q", "heads") == expected


def test_tables_of_different_names_multiply():
    grid = Grid(KERNEL + "shapes = [{seqlen_q = 1, seqlen_k = 2}, {seqlen_q = 3}]\nextras = [{}, {alibi = true}]")
    expected = [(1, 2, None), (1, 2, True), (3, None, None), (3, None, True)]
    assert column(grid, "seqlen_q", "seqlen_k", "alibi") == expected


def test_ranges_windows_and_group_mode():
    assert column(Grid(KERNEL + "seqlen_q = {from = 1, to = 9, step = 4}"), "seqlen_q") == [(1,), (5,), (9,)]
    masked = KERNEL + 'mask = "top_left"\n'
    assert column(Grid(masked + "window = [64, 0]"), "window") == [([64, 0],)]
    assert column(Grid(masked + "window = [[64, 0], [-1, 3]]"), "window") == [([64, 0],), ([-1, 3],)]
    batch, group = (recipe_of(point).problem for point in Grid(KERNEL + "seqlen_q = [7, [7, 0, 3]]"))
    assert (batch.varlen, group.starts_q) == (False, (0, 7, 7, 10))


def test_a_point_becomes_its_recipe():
    (point,) = Grid(KERNEL + 'heads = 2\nseqlen_q = 3\nlayout = "bhsd"\nscale = 0.5\npoison = true\nseed = 9')
    recipe = recipe_of(point)
    assert (recipe.pass_, recipe.seed, recipe.problem.softmax_scale, recipe.placement.fill) == ("both", 9, 0.5, 255)
    assert recipe.placement["dq"].strides == (384, 64, 192, 1)


def test_a_name_depends_on_its_point_alone():
    small, large = Grid(KERNEL + "seed = 1"), Grid("seed = [0, 1]\nhdim = 64\n" + KERNEL)
    assert name_of(small[0]) == name_of(large[1]) != name_of(large[0])


def test_the_digest_is_the_one_in_stored_sweep_results():
    grid = Grid(KERNEL + "seed = {from = 1, to = 3}\n[[cases]]\nscale = [1, 0.5]\n[[cases]]\nhdim = 32")
    assert grid.digest == "d1e8f31e894edb133488002fe4bf1a39ee1f66d934765e9a363a3dab609011c3"


def test_the_kernel_flag_replaces_the_whole_axis():
    grid = Grid('kernel = ["ck_tile:gfx942", "ck_tile:gfx950"]\nseed = [1, 2]', "flash_attn_2:sm90")
    assert column(grid, "kernel", "seed") == [("flash_attn_2:sm90", 1), ("flash_attn_2:sm90", 2)]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b'kernel = "ck_tile:gfx942"\r\nseqlen_q = [1, 2]\r\nmask = "top_left"',
        (KERNEL + 'seqlen_q =\xa0[1, 2]\nmask = "top_left"').encode(),
        b"# hdim = 32\n'kernel'='CK_TILE:gfx942'\n\"Seqlen-Q\"\t= [\n1, # it's = 3\n2,\n]\nmask = \"Top-Left\"\n\n",
    ],
)
def test_ordinary_variants_give_the_same_grid(tmp_path, data):
    (path := tmp_path / "grid.toml").write_bytes(data)
    clean, grid = Grid(KERNEL + 'seqlen_q = [1, 2]\nmask = "top_left"'), load_grid(path)
    assert (list(grid), grid.digest) == (list(clean), clean.digest)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# x = 1\n\nseqlenq = 3", "^seqlenq: there is no such key. Did you mean seqlen_q"),
        ("causal = true", "^causal: .*Did you mean mask"),
        ("[[cases]]\nhdim = 64\n[[cases]]\nhdim = [64, 600]", r"^cases\[1\].hdim: 600 is not .* from 1 to 576"),
        ("shapes = [\n{heads = 1},\n{heads = true},\n]", r"^shapes\[1\].heads: true is not a whole number"),
        ('seqlen_q = "100,33"', "^seqlen_q: .* is not a length.*without quotes"),
        ("hdim = 64.0", "^hdim"),
        ("scale = nan", "^scale"),
        ("seed = []", "^seed: the list is empty"),
        ("seed = {from = 5, to = 1}", "^seed: a range runs upwards"),
        ("seed = {start = 5}", "^seed: a range is written"),
        ("dtype = bf16", "not TOML.*line 2,.*quotes"),
        ("seed = 1\nseed = 2", "not TOML.*line 3,.*only once"),
        ("kv-heads = 1\nkv_heads = 1", "^kv-heads and kv_heads both set kv_heads"),
        ("[a]\nseed = 1\n[b]\nseed = 2", "^a.seed and b.seed both set seed"),
        ("seed = [1, 2]\n[[cases]]\nseed = 3", r"^cases\[0\].seed would repeat its cases"),
        ("seed = 1\nheads = [2, 3]\nkv_heads = 2", "^heads, kv_heads: 3 query heads are not a multiple"),
        ("window = [3, 4]", "^window: .*needs a mask"),
        ("\n[[seed]]\nheads = 1", "^seed: "),
        ('[[cases]]\nkernel = "ck_tile:gfx942,verison=2025"', r"^cases\[0\].kernel: .*Did you mean version"),
        ('[[cases]]\nkernel = "ck_tile:gfx942,version=2027"', r"^cases\[0\].kernel: version=2027"),
        ('format = "fmha-ref-grid/2"', "its format is 'fmha-ref-grid/2'"),
        ("seed = {from = 0, to = 9999}\nseqlen_q = {from = 1, to = 9999}", "99,990,000 cases"),
        ("x = " + "[" * 5000 + "]" * 5000, "nests too deeply"),
        ("[[seed]]\n[seed" + ".x" * 2000 + "]", "nests too deeply|^seed: "),
        ("seed = " + "9" * 5000, "not TOML.*digits"),
    ],
    ids=range(25),
)
def test_a_mistake_names_the_path_of_its_key(text, message):
    with pytest.raises(BadInput, match=message):
        Grid(KERNEL + text)


@pytest.mark.parametrize(("text", "message"), [("# nothing", "has no keys"), ("seed = 1", "has no kernel")])
def test_a_grid_needs_a_kernel(text, message):
    with pytest.raises(BadInput, match=message):
        Grid(text)


def test_millions_of_points_are_costed_from_a_sample():
    grid = Grid(KERNEL + "seed = {from = 1, to = 3000}\nseqlen_q = {from = 1, to = 3000}")
    assert grid.core_seconds(range(len(grid))) > 86400
    assert (grid[-1]["seed"], len(grid)) == (3000, 9_000_000)
