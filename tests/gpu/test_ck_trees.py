"""What `--ck-root` reads from a tree. The trees are made up, of a few words each, and nothing is compiled."""

import re

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.ck.plans import marks
from fmha_ref.families.ck.plans.stages import checkout_at
from fmha_ref.families.ck.plans.tree import CK_EXAMPLE, Wanted
from fmha_ref.families.ck.releases import RELEASES
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows, table_names
from fmha_ref.families.plans.planner import find_stages
from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe

# It has the instances in NAMES, and no --targets. It writes no dispatcher, so the release's tables decide.
GENERATOR = """import argparse, fnmatch, pathlib
parser = argparse.ArgumentParser()
for option in ("--api", "--receipt", "--optdim", "--filter", "--output_dir", "--list_blobs"):
    parser.add_argument(option)
given = parser.parse_args()
pattern = next((part for part in (given.filter or "*").split("@") if part != "*"), "*")
files = [name + "_gfx9.cpp" for name in NAMES if fnmatch.fnmatch(name, pattern)]
if given.list_blobs:
    pathlib.Path(given.list_blobs).write_text("\\n".join(files))
else:
    for file in files:
        pathlib.Path(given.output_dir, file).write_text("// " + file)
"""
JULY = {
    marks.FORWARD_HOST: "struct fmha_fwd_args { float scale_p;\n};",
    marks.BACKWARD_HOST: "struct fmha_bwd_args { index_t batch_stride_dq_acc;\n};",
    marks.BACKWARD_GENERATOR: "skpad = True",
    marks.BACKWARD_KERNEL: "void run();",
    marks.QR_ASYNC: "void run();",
}
JANUARY = JULY | {
    marks.FORWARD_HOST: "struct fmha_fwd_args { void* q_descale_ptr; int sink_size;\n};",
    marks.BACKWARD_GENERATOR: "",
    marks.BACKWARD_KERNEL: "if(seqlen_q == 0\n    || nothing) return;",
}
CONDITIONAL = {marks.QR_ASYNC: "constexpr float kRescaleThreshold = 8;"}
PERSISTENT = {marks.BACKWARD_KERNEL: JANUARY[marks.BACKWARD_KERNEL] + " bool kUsePersistent = a && !kIsGroupMode;"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("fmha_ref.gpu.store.cache_root", lambda: tmp_path / "cache")


def write_tree(root, version, files, names=()):
    """A tree whose generator lists the tiles of a release."""
    release = RELEASES[version]
    texts = {marks.FORWARD_GENERATOR: "", f"{CK_EXAMPLE}/generate.py": f"NAMES = {names!r}\n{GENERATOR}", **files}
    for table in table_names(release, "forward"):
        for dtype in ("bf16", "fp8", "mxfp8"):
            for tile in (row.tile for row in forward_rows(release, table, dtype)):
                sizes = tile.bm0, tile.bn0, tile.bk0, tile.bn1, tile.bk1, tile.bk0max, tile.warps
                texts[marks.FORWARD_GENERATOR] += f'\n"{table}", "{dtype}", FmhaFwdTileSize{sizes}'
        for tile in (row.tile for row in backward_rows(release, table)):
            texts[marks.BACKWARD_GENERATOR] += f"\nFmhaBwdDQDKDVTileSize{tile.bm0, tile.bn0, tile.hdim, tile.bk4}"
    for file, text in texts.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text)
    return root


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def kernel_for(root, spec="ck_tile:gfx942", pass_="both", **options):
    return kernel_of(Recipe(make_problem(**options), pass_, spec), Sources(ck_root=root))


def release_options(kernel):
    options = kernel.spec.options
    named = ("version", "rescale", "persistent", "persistent_group")
    return ",".join(f"{name}={options[name]}" for name in named if name in options)


@pytest.mark.parametrize(
    ("tiles", "files", "expected"),
    [
        ("flash-attn-2.8.3", JULY, "version=flash-attn-2.8.3"),
        ("2026.01", JANUARY, "version=2026.01"),
        ("2026.01", JANUARY | CONDITIONAL, "version=2026.01,rescale=conditional"),
        ("2026.01", JANUARY | PERSISTENT, "version=2026.01,persistent=true,persistent_group=false"),
        ("2026.01", JANUARY | {marks.QR: "// kRescaleThreshold\n/* needs_rescale\n */ int x;"}, "version=2026.01"),
    ],
    ids=["July", "January", "a later forward", "a later backward", "comments"],
)
def test_a_tree_says_which_release_it_is(tmp_path, tiles, files, expected):
    kernel = kernel_for(write_tree(tmp_path, tiles, files))
    assert release_options(kernel) == expected
    assert [note for note in kernel.notes if "CK in" in note] == [f"The CK in {tmp_path} reads as {expected}."]


def test_neither_the_path_nor_an_edited_tile_changes_the_release(tmp_path):
    checkout = tmp_path / "flash-attn-2.8.3"
    tree = write_tree(checkout / "csrc/composable_kernel", "2026.01", JANUARY)
    edit(tree / marks.FORWARD_GENERATOR, "(128, 64, 32, 64,", "(128, 32, 32, 64,")
    assert release_options(kernel_for(checkout)) == "version=2026.01"


def test_a_later_tree_is_told_by_its_tiles_and_its_workspace(tmp_path):
    later = {
        marks.FORWARD_HOST: "q_descale_ptr, sink_size, sink_ptr",
        marks.BACKWARD_HOST: "workspace_ptr, d_sink_ptr",
        marks.BACKWARD_KERNEL: "bool kUsePersistent = a;",
    }
    kernel = kernel_for(write_tree(tmp_path, "aiter-0.1.15", JANUARY | later))
    assert (release_options(kernel), kernel.spec.options["dq_acc_layout"]) == ("version=aiter-0.1.15", "C")
    write_tree(tmp_path, "aiter-0.1.15", JANUARY | later | CONDITIONAL)
    assert release_options(kernel_for(tmp_path)) == "version=aiter-0.1.19"


def test_a_gpu_exists_if_the_generator_has_it(tmp_path):
    write_tree(tmp_path, "2026.01", JANUARY)
    with pytest.raises(NoKernel, match=r"(?s)no tiles for gfx1100.*reads as version=2026\.01"):
        kernel_for(tmp_path, "ck_tile:gfx1100")
    edit(tmp_path / marks.FORWARD_GENERATOR, '"gfx12"', '"gfx12", "gfx11"')
    assert release_options(kernel_for(tmp_path)) == "version=2026.01"
    kernel = kernel_for(tmp_path, "ck_tile:gfx1100")
    assert not kernel.passes["forward"].instance.release.conditional_rescale
    assert kernel.spec.options["dq_acc_offsets"] == "int32"
    assert any("lacks sink logits" in note for note in kernel.notes)


def test_a_tree_has_the_instances_that_its_release_s_receipt_leaves_out(tmp_path):
    write_tree(tmp_path, "2026.01", JANUARY)
    assert "receipt_backward" not in kernel_for(tmp_path).spec.options
    assert kernel_for(tmp_path, deterministic=True).spec.options["receipt_backward"] == "0"
    with pytest.raises(NoKernel, match="--receipt 3"):
        kernel_for(tmp_path, "ck_tile:gfx942,receipt=3", deterministic=True)


@pytest.mark.parametrize("stated", ["version=2026.01", "rescale=always"])
def test_what_the_spec_states_binds_and_the_contradiction_is_named(tmp_path, stated):
    kernel = kernel_for(write_tree(tmp_path, "2026.01", JANUARY | CONDITIONAL), f"ck_tile:gfx942,{stated}")
    assert not kernel.passes["forward"].instance.release.conditional_rescale
    assert any("has rescale=conditional, unlike the spec" in note for note in kernel.notes)


def test_aiter_s_calls_of_ck_follow_the_tree(tmp_path):
    write_tree(tmp_path, "2026.01", JANUARY)
    kernel = kernel_for(tmp_path, "aiter:gfx942")
    assert release_options(kernel) == "version=2026,rescale=always,persistent=false"
    assert not any("is not an option" in note for note in kernel.notes)


@pytest.mark.kernels
def test_a_spec_that_would_size_dq_acc_wrongly_is_refused(tmp_path):
    write_tree(tmp_path, "2026.01", JANUARY)
    kernel = kernel_for(tmp_path, "ck_tile:gfx942,version=2026", deterministic=True)
    with pytest.raises(BadInput, match=r"is not persistent.*Give persistent=false"):
        find_stages(kernel, "backward", make_problem(deterministic=True), Sources(ck_root=tmp_path))


def test_an_instance_is_found_however_the_tree_spells_it(tmp_path):
    problem = make_problem(seqlen_q=512, hdim=128, dropout_p=0.1, deterministic=True)

    def instance(version, arch="gfx950"):
        recipe = Recipe(problem, "backward", f"ck_tile:{arch},version={version},receipt=0")
        return kernel_of(recipe).passes["backward"].instance

    own, asked = instance("2026.01"), instance("2026")
    decoys = own.name.replace("_nmask", "_mask"), instance("2026.01", "gfx942").convert_dq_name
    tree = checkout_at(write_tree(tmp_path, "2026.01", JANUARY, (*decoys, own.name, own.convert_dq_name)))
    for stage, name in (("dq_dk_dv", "name"), ("convert_dq", "convert_dq_name")):
        assert getattr(asked, name) != getattr(own, name)
        wanted = Wanted(getattr(asked, name), "bwd", stage, "gfx950", asked.bn0)
        assert tree.instance_source(wanted).stem == getattr(own, name)


def test_a_missing_instance_is_answered_with_those_that_exist(tmp_path):
    name = kernel_for(write_tree(tmp_path, "2026.01", JANUARY)).instances["forward"]
    edited = name.replace("b128x64x", "b128x32x")
    tree = checkout_at(write_tree(tmp_path, "2026.01", JANUARY, (name.replace("_nmask", "_mask"), edited)))
    nearest = f"Its nearest are:\n  {edited}\n    has b128x32x32x64x32x64 for b128x64x32x64x32x64\n"
    with pytest.raises(NoKernel, match=re.escape(nearest)):
        tree.instance_source(Wanted(name, "fwd", "forward", "gfx942", 0))
    assert kernel_for(tmp_path, "ck_tile:gfx942,tile=128x32").instances["forward"] == edited


@pytest.mark.kernels
def test_every_interface_asks_the_tree_for_its_own_release_s_instance(fmha, tmp_path):
    """Only July's name ends in `nsquant`. This generator has no instance, so the name shows in the error."""
    tree = write_tree(tmp_path / "ck", "flash-attn-2.8.3", JULY)
    asked = "_nskip_nsquant for gfx942"
    for command in ("diff", "sanitize", f"run -o {tmp_path / 'out.safetensors'}"):
        assert asked in fmha(f"{command} --backend emulator --kernel ck_tile:gfx942 --ck-root", tree).err
    assert asked in fmha("kernels --kernel ck_tile:gfx942 --ck-root", tree).err
    (grid := tmp_path / "grid.toml").write_text('kernel = "ck_tile:gfx942"\nseqlen_q = 8')
    fmha("sweep --backend emulator --ck-root", tree, grid, "--output", tmp_path / "results.jsonl")
    assert asked in (tmp_path / "results.jsonl").read_text()
    x = np.zeros((1, 8, 1, 64), np.float16)
    with pytest.raises(NoKernel, match=asked):
        fmha_ref.forward(x, x, x, kernel="ck_tile:gfx942", backend="emulator", ck_root=tree)
    with pytest.raises(BadInput, match="ck_root is for the emulator and hip backends"):
        fmha_ref.forward(x, x, x, kernel="ck_tile:gfx942", ck_root=tree)
