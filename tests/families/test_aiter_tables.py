"""A checkout's tables decide what AITER launches. What they launch runs, with a model or without."""

import itertools
import re

import pytest

from fmha_ref.families.aiter.releases import ROWS
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.wheel import wheel_aiter
from fmha_ref.families.registry import dispatch
from fmha_ref.problem.generate import make_problem
from tests.families.aiter_edits import FORWARD_TABLE, edit, edit_row, point_row_at, with_csv
from tests.families.aiter_tags import checkout_of
from tests.gpu.emulator_support import needs_decoder

pytestmark = pytest.mark.kernels
PLAIN_ROW = "bf16,128,128,0,0,1,"
CALL = "--kernel aiter_v3:gfx942 --pass forward --hdim 128 --seqlen-q 300 --seqlen-k 40"


@pytest.fixture
def root(tmp_path):
    needs_decoder("gfx942")
    return with_csv(tmp_path)


def launched(spec, problem, direction, sources):
    kernel = dispatch(spec, problem, direction, sources=sources)[direction].instance
    if kernel is None or getattr(kernel, "lacks_a_row", False):
        return None
    return {stage: (file, kernel.tile_of(stage)) for stage, file in kernel.files.items()}


@pytest.mark.parametrize("release", ROWS, ids=str)
def test_a_release_s_own_tables_give_its_built_in_dispatch(release):
    sources = Sources(wheel_aiter() if release.name == "2025" else checkout_of(release.name))
    archs = ["gfx942", "gfx950", "gfx942,atomic_bits=16", "gfx950,atomic_bits=16"] + ["gfx1250"] * release.gfx1250
    masks = [{}, {"mask": "top_left"}, {"mask": "bottom_right"}, {"mask": "bottom_right", "window": (30, 5)}]
    hdims = [(64, 64), (96, 96), (128, 128), (192, 192), (192, 128)]
    lengths = [(384, 384), (100, 256), ([10, 20], [30, 40])]
    for arch, dtype, mask, hdim, length in itertools.product(archs, ["bf16", "fp16"], masks, hdims, lengths):
        problem = make_problem(None, 1, 1, *length, *hdim, dtype, **mask)
        for direction in ("forward", "backward"):
            call = f"aiter_v3:{arch},version={release.name}", problem, direction
            assert launched(*call, sources) == launched(*call, None), call


def test_a_row_decides_the_object_and_the_model_stays(fmha, root):
    point_row_at(root, PLAIN_ROW, "fwd_hd128_bf16_rtz")
    assert (
        "fmha_fwd.csv:3 gives fmha_v3_fwd/MI300/fwd_hd128_bf16_rtz.co"
        in fmha(f"dispatch {CALL} --aiter-root", root).out
    )
    done = fmha(f"diff {CALL} --backend emulator --json --aiter-root", root)
    assert (done.status, done.json["tensors"]["o"]["differing"] > 0) == (1, True)


def test_a_row_decides_the_grid(fmha, root):
    edit_row(root, PLAIN_ROW, ",256,", ",512,")
    done = fmha(f"diff {CALL} --backend emulator --json --aiter-root", root)
    assert (done.status, done.json["verdict"]) == (1, "different")
    assert "unwritten" in [fault["kind"] for fault in done.json["observed_faults"]]


@pytest.mark.parametrize(("dtype", "status", "verdict"), [("bf16", 0, "close"), ("fp16", 1, "different")])
def test_a_new_row_runs_against_float64(fmha, root, tmp_path, dtype, status, verdict):
    """The causal object, for a mask that the release declines. It is right while the window holds all earlier keys."""
    edit_row(root, "bf16,128,128,2,0,1,", "bf16,128,128,2", f"{dtype},128,128,3")
    call = f"{CALL} --seqlen-q 40 --dtype {dtype} --mask bottom_right --window 100,0 --backend emulator"
    done = fmha(f"diff {call} --aiter-root", root, "--report", tmp_path / "page.html")
    assert (done.status, f"verdict: {verdict}; without a model" in done.out) == (status, True), done
    assert "evidence  no model" in fmha(f"sanitize {call} --aiter-root", root).out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (",256,32,", ",256,", r"fmha_fwd.csv: line 2 has 9 cells"),
        (",256,", ",big,", r"fmha_fwd.csv: in line 2, ts_qo is 'big'"),
        (",", ";", "fmha_fwd.csv: its first line must name the columns"),
        ("_rtna.co", "_new.co", r"fmha_fwd.csv:3 names .*_new.co, which is not there"),
        ("_rtnaE", "_typoE", "_typoE"),
    ],
)
def test_a_broken_table_is_named(fmha, root, old, new, words):
    edit(root / FORWARD_TABLE, old, new)
    done = fmha(f"diff {CALL} --backend emulator --aiter-root", root)
    assert (done.status, bool(re.search(words, done.err))) == (2, True), done.err


def test_a_table_as_a_spreadsheet_saves_it(fmha, root):
    before = fmha(f"dispatch {CALL} --aiter-root", root).out
    path = root / FORWARD_TABLE
    path.write_text(path.read_text().replace(",", ", ") + ",,,\n# a comment\n", "utf-8-sig", newline="\r\n")
    assert fmha(f"dispatch {CALL} --aiter-root", root).out == before
