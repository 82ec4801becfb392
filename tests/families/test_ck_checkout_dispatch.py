"""A checkout of CK decides by its own generator what is dispatched, and is rebuilt only where it has changed."""

import itertools

import pytest

from fmha_ref.families.ck.generated import cpp
from fmha_ref.families.ck.plans.stages import checkout_at
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.generate import make_problem
from tests.families import ck_edits
from tests.families.aiter_edits import edit

pytestmark = pytest.mark.kernels
SPEC = "ck_tile:gfx942,version=2025"


@pytest.fixture
def root(tmp_path):
    return ck_edits.copy_of_ck(tmp_path / "ck")


@pytest.mark.parametrize("options", ["", ",filtered=true", ",pipeline=qr"])
def test_the_unedited_generator_picks_what_the_tables_do(root, options):
    features = [{}, {"mask": "top_left"}, {"bias": True}, {"dropout_p": 0.1}, {"deterministic": True}, {"softcap": 3.0}]
    lengths = [(384, 384), (20, 64), (100, 256), (128, 0), ([10, 20], [30, 40])]
    for hdim, feature, length in itertools.product((64, 70, 72, 128, 160, 256, 264), features, lengths):
        problem = make_problem(None, 1, 1, *length, hdim, **feature)
        own = dispatch(SPEC + options, problem, "both", sources=Sources(ck_root=root))
        for direction, usual in dispatch(SPEC + options, problem, "both").items():
            instance = own[direction].instance
            assert instance == usual.instance
            assert instance is None or instance.launched.is_usual


def test_a_new_tile_is_dispatched_and_has_no_model(root):
    edit(
        root / ck_edits.FORWARD_GENERATOR, "FmhaFwdTileSize(128,  64,  32,  64,", "FmhaFwdTileSize(128, 128,  32,  64,"
    )
    kernel = resolve(SPEC, make_problem(), "forward", sources=Sources(ck_root=root))
    assert ("_b128x128x32x64x" in kernel.instances["forward"], bool(kernel.unmodelled)) == (True, True)


@pytest.mark.wide
def test_a_new_tile_runs_against_float64(fmha, root):
    edit(
        root / ck_edits.FORWARD_GENERATOR, "FmhaFwdTileSize(128,  64,  32,  64,", "FmhaFwdTileSize(128, 128,  32,  64,"
    )
    done = fmha("diff --kernel ck_tile:gfx942 --pass forward --seqlen-q 200 --backend emulator --json --ck-root", root)
    assert (done.status, done.json["verdict"]) == (0, "close")


def test_a_header_is_in_the_key_only_of_the_kernels_that_use_it(root):
    sources = {
        "forward": '#include "fmha_fwd.hpp"\nusing P = ck_tile::BlockFmhaPipelineQRKSVSAsync<X>;',
        "qr": '#include "fmha_fwd.hpp"\nusing P = ck_tile::BlockFmhaPipelineQRKSVS<X>;',
        "backward": '#include "fmha_bwd.hpp"\nusing P = ck_tile::BlockFmhaBwdDQDKDVPipeline<X>;',
    }

    def rebuilt_after(change):
        before = {name: checkout_at(root).build_key(source) for name, source in sources.items()}
        change(root)
        return {name for name, source in sources.items() if checkout_at(root).build_key(source) != before[name]}

    assert rebuilt_after(ck_edits.add_comments) == set()
    assert rebuilt_after(ck_edits.weaken_the_rescale) == {"forward"}
    assert rebuilt_after(lambda root: edit(root / ck_edits.BACKWARD_IGLP, "kM0", "kM1")) == {"backward"}
    assert rebuilt_after(ck_edits.turn_buffer_atomics_off) == set(sources)
    enum = (root / ck_edits.QR_ASYNC).with_name("block_fmha_pipeline_enum.hpp")
    sources["enum"] = '#include "fmha_fwd.hpp"\nauto kind = ck_tile::BlockFmhaPipelineEnum::QRKSVS;'
    assert "enum" in rebuilt_after(lambda root: edit(enum, "QRKSVS_ASYNC,", "QRKSVS_LATER,"))
    macro = "#pragma once\n#define NEW 1"
    assert rebuilt_after(lambda root: edit(root / ck_edits.BACKWARD_IGLP, "#pragma once", macro)) == set(sources)


def test_a_dispatcher_with_unknown_code_is_said_to_be_so(fmha, root):
    edit(root / ck_edits.FORWARD_GENERATOR, "(t.has_lse == {F_lse})", "(t.has_lse == {F_lse}) && (a.new_field > 0)")
    done = fmha("dispatch --kernel ck_tile:gfx942 --pass forward --ck-root", root)
    assert (done.status, "could not be followed, since it tests new_field" in done.out) == (0, True)


@pytest.mark.parametrize(
    ("hdim", "rows", "leaf"), [(64, 8, "short"), (64, 64, "even"), (64, 65, None), (128, 65, "wide"), (256, 1, None)]
)
def test_a_chain_of_tests_never_goes_back(hdim, rows, leaf):
    dispatcher = cpp.parse("""float fmha_fwd(fmha_fwd_traits t, fmha_fwd_args a) { const int few = 2 * 8;
        if(!get_num_cus(n)) { return -1; }
        if(t.hdim <= 64) { if(a.rows < few || false && true) { using t = fmha_x_traits_<short>; }
                           else if((a.rows % 64 == 0) && !(a.k_ptr != nullptr)) { using t = fmha_x_traits_<even>; } }
        else if(t.hdim <= 128) { using t = fmha_x_traits_<wide>; } }""")
    given = cpp.Arguments(hdim=hdim, rows=rows)
    found = cpp.Call(dispatcher, {"t": given, "a": given}).follow(dispatcher.functions["fmha_fwd"], bool, [])
    assert (found and found.traits) == (leaf and [f"fmha_x_traits_<{leaf}>"])


def add_rocm_ck(root, hdims, block_n0):
    folder = root / "experimental/rocm_ck/fmha_bwd"
    folder.mkdir(parents=True)
    entry = '{{"fmha_bwd_dqdkdv_bf16_d{0}_group", makeSpec(Config{{{1}}})}},\n'
    fields = ".signature = {{.dtype = DataType::BF16, .hdim_q = {0}, .hdim_v = {0}, .mode = FmhaMode::GROUP}}"
    (folder / "rocm_fmha_bwd_registry.hpp").write_text("".join(entry.format(n, fields.format(n)) for n in hdims))
    (folder / "dqdkdv_spec.hpp").write_text(
        "GFX9_FP16_DQDKDV_BASE_TILES[] = {{128, {16, 128, 32}}, {256, {16, 64, 32}}};\n"
        f"constexpr int fixed = 128; Spec k{{.block_n0 = {block_n0}}};"
    )
    return root


@pytest.mark.parametrize(("block_n0", "grid"), [("tile.bn0", "(4, 1, 1)"), ("fixed", "(2, 1, 1)")])
def test_rocm_ck_s_new_variant_has_the_checkout_s_grid(fmha, root, block_n0, grid):
    call = "dispatch --kernel rocm_ck:gfx942 --pass backward --hdim 256 --seqlen-q 200,"
    assert fmha(call).status == 2
    done = fmha(f"{call} --ck-root", add_rocm_ck(root, [256], block_n0))
    assert (done.status, f"grid {grid} for tiles of 64 keys" in done.out) == (0, True)


@pytest.mark.wide
@pytest.mark.parametrize(("block_n0", "status"), [("tile.bn0", 0), ("fixed", 1)])
def test_review_holds_rocm_ck_s_new_variant_to_its_grid(fmha, root, tmp_path, block_n0, status):
    base = add_rocm_ck(ck_edits.copy_of_ck(tmp_path / "base"), [128], block_n0)
    assert fmha("review", base, add_rocm_ck(root, [128, 256], block_n0)).status == status
