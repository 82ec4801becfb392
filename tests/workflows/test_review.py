"""`review` finds each of upstream's five bugs in an edit of the wheel's trees, with no shape and no hint."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from elftools.elf.elffile import ELFFile

from fmha_ref.workflows.review import edges
from tests.families import ck_edits
from tests.families.aiter_edits import FORWARD_TABLE, copy_of_wheel, edit, edit_row, point_row_at, with_csv
from tests.gpu.emulator_support import needs_decoder

pytestmark = pytest.mark.kernels
PLAIN_ROW = "bf16,128,128,0,0,1,"
OBJECT = "hsa/gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_rtna.co"
QUICK = "--jobs 1 --arch gfx942"


@pytest.fixture
def aiter(tmp_path):
    needs_decoder("gfx942")
    return with_csv(tmp_path / "base"), with_csv(tmp_path / "head")


@pytest.fixture
def ck(tmp_path):
    return ck_edits.copy_of_ck(tmp_path / "base"), ck_edits.copy_of_ck(tmp_path / "head")


@pytest.fixture
def few_edges(monkeypatch):
    """For a review that runs in this process."""
    monkeypatch.setattr(edges, "EDGES", edges.EDGES[:2])


def files_of(*roots):
    return {path: path.stat().st_mtime_ns for root in roots for path in root.rglob("*")}


def kinds(done):
    return {each["kind"] for each in done.json["regressions"]}


def again(fmha, done):
    return fmha("", *shlex.split(done.json["regressions"][0]["command"])[1:])


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda head: point_row_at(head, PLAIN_ROW, "fwd_hd128_bf16_causal_rtna"), "wrong output"),
        (lambda head: point_row_at(head, PLAIN_ROW, "fwd_hd128_bf16_rtz"), "other bits"),
        (lambda head: edit_row(head, PLAIN_ROW, ",256,", ",512,"), "new finding"),
    ],
    ids=["a row for the causal object", "a row for another rounding", "a wrong tile"],
)
def test_a_wrong_row_fails_and_its_reverse_passes(fmha, aiter, few_edges, change, kind):
    base, head = aiter
    change(head)
    before = files_of(base, head)
    done = fmha(f"review {QUICK} --json", base, head)
    assert (done.status, kind in kinds(done)) == (1, True)
    assert again(fmha, done).status == 1
    assert fmha(f"review {QUICK}", head, base).status == 0
    assert files_of(base, head) == before


def test_the_smallest_problem_and_every_report(fmha, aiter, tmp_path):
    base, head = aiter
    edit_row(head, PLAIN_ROW, ",256,", ",512,")
    done = fmha("review --jobs 2 --json", base, head, "--junit", tmp_path / "r.xml", "--markdown", tmp_path / "r.md")
    regression = done.json["regressions"][0]
    assert "--seqlen-q 257 --seqlen-k 1" in regression["problem"]
    assert regression["command"] in ElementTree.parse(tmp_path / "r.xml").find(".//failure").text
    assert regression["command"] in (tmp_path / "r.md").read_text()


def test_a_removed_wait_changes_no_bit_and_is_found(fmha, aiter, few_edges, tmp_path):
    base, head = aiter
    scalar_wait, nop = bytes.fromhex("7fc08cbf"), bytes.fromhex("000080bf")
    (head / OBJECT).write_bytes((base / OBJECT).read_bytes().replace(scalar_wait, nop, 1))
    done = fmha(f"review {QUICK} --json", base, head)
    assert (done.status, kinds(done), "missing_wait" in done.out) == (1, {"new finding"}, True)
    assert again(fmha, done).status == 1
    assert fmha(f"review {QUICK}", head, base).status == 0

    known = tmp_path / "known.json"
    sanitize = "sanitize --kernel aiter_v3:gfx942,version=2025 --backend emulator --pass forward --hdim 128 --heads 1"
    sanitize += " --seqlen-q 200 --seqlen-k 64 --aiter-root"
    fmha(sanitize, head, "--write-known", known)
    assert fmha(sanitize, head, "--known", known).status == 0
    (head / OBJECT).write_bytes((base / OBJECT).read_bytes().replace(scalar_wait, nop))
    assert fmha(sanitize, head, "--known", known).status == 1


def test_other_last_bits_can_be_accepted(fmha, aiter, few_edges):
    point_row_at(aiter[1], PLAIN_ROW, "fwd_hd128_bf16_rtz")
    done = fmha(f"review {QUICK} --accept near", *aiter)
    assert (done.status, "has other last bits" in done.out) == (0, True)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda head: (head / OBJECT).unlink(), "does not build"),
        (lambda head: (head / OBJECT).write_bytes(b"version https://git-lfs"), "does not run"),
        (lambda head: edit_row(head, PLAIN_ROW, "_rtnaE", "_typoE"), "does not run"),
        (lambda head: edit_row(head, PLAIN_ROW, "bf16,128", "# bf16,128"), "lost kernel"),
        (lambda head: (head / "hsa/gfx942/fmha_v3_bwd/codegen.py").unlink(), "lost kernel"),
    ],
    ids=["no object", "no ELF file", "no symbol", "no row", "no table"],
)
def test_a_head_that_lacks_something_fails_and_is_mended_by_its_reverse(fmha, aiter, few_edges, change, kind):
    base, head = aiter
    change(head)
    done = fmha(f"review {QUICK} --json", base, head)
    assert (done.status, kinds(done)) == (1, {kind})
    if not (head / "hsa/gfx942/fmha_v3_bwd/codegen.py").exists():
        return  # Its reverse touches every backward.
    assert fmha(f"review {QUICK}", head, base).status == 0


def test_a_row_without_lse_in_the_wheel_s_own_table(fmha, tmp_path):
    base, head = copy_of_wheel(tmp_path / "base"), copy_of_wheel(tmp_path / "head")
    table = head / "hsa/gfx942/fmha_v3_fwd/codegen.py"
    table.write_text(table.read_text().replace("fwd_hd128_bf16_rtna.co", "fwd_hd128_bf16_rtz.co", 1))
    assert fmha(f"review {QUICK}", base, head).status == 1
    assert fmha(f"review {QUICK}", head, base).status == 0


def test_what_is_not_run_is_named(fmha, aiter):
    base, head = aiter
    for root, code in ((base, "int grid = 1;"), (head, "int grid = 2;")):
        (root / "csrc/cpp_itfs").mkdir(parents=True)
        (root / "csrc/cpp_itfs/mha_fwd.cu").write_text(code)
        (root / "csrc/cpp_itfs/mha_bwd.cu").write_text(f"int x; // {code}")
    edit(head / FORWARD_TABLE, "\n", "  # a remark\n")
    done = fmha("review --json", base, head)
    assert (done.status, done.json["files"], done.json["not_run"]) == (0, [], ["csrc/cpp_itfs/mha_fwd.cu"])


def test_kernels_that_could_not_run_are_no_pass(fmha, aiter, monkeypatch):
    monkeypatch.setenv("FMHA_REF_HIP_LIBRARY", str(aiter[0] / "absent.so"))
    edit_row(aiter[1], PLAIN_ROW, ",256,", ",512,")
    done = fmha(f"review {QUICK} --backend hip", *aiter)
    assert (done.status, "verdict: not checked" in done.out, "left out:" in done.out) == (2, True, True)


def test_a_wrecked_object_is_no_pass_beside_one_that_runs(fmha, aiter, few_edges):
    head = aiter[1]
    with (head / OBJECT.replace("rtna", "rtz")).open("ab") as stream:
        stream.write(b"rebuilt")
    with (head / OBJECT).open("r+b") as stream:
        stream.seek(ELFFile(stream).get_section_by_name(".text")["sh_offset"])
        stream.write(b"\xff" * 8)
    done = fmha(f"review {QUICK} --json", *aiter)
    assert (done.status, done.json["verdict"], any(each["ran"] for each in done.json["kernels"])) == (
        2,
        "not checked",
        True,
    )


@pytest.mark.parametrize(("file", "kind"), [("absent.co", "does not build"), ("fwd_hd128_bf16_rtna.co", "new finding")])
def test_a_row_for_a_head_dim_that_no_release_has(fmha, aiter, few_edges, file, kind):
    with (aiter[1] / FORWARD_TABLE).open("a") as table:
        table.write(f"bf16,48,48,0,0,1,256,32,_ZN5aiter24fmha_fwd_hd128_bf16_rtnaE,{file}\n")
    done = fmha(f"review {QUICK} --json", *aiter)
    assert (done.status, kinds(done)) == (1, {kind})


def test_a_new_fault_counts_where_base_is_wrong_too(fmha, aiter, few_edges):
    point_row_at(aiter[0], PLAIN_ROW, "fwd_hd128_bf16_causal_rtna")
    edit_row(aiter[1], PLAIN_ROW, ",256,", ",512,")
    assert fmha(f"review {QUICK}", *aiter).status == 1


def test_a_build_of_aiter_that_loses_its_targets(fmha, aiter):
    command = 'cmd = [f"{CK_DIR}/example/ck_tile/01_fmha/generate.py -d bwd " "--receipt 300%s"]'
    for root, flag in zip(aiter, (" --targets {get_gfx()}", ""), strict=True):
        (root / "aiter/ops").mkdir(parents=True)
        (root / "aiter/ops/mha.py").write_text(command % flag)
    done = fmha("review --json", *aiter)
    assert (done.status, "gfx1250" in done.json["regressions"][0]["reasons"][0]) == (1, True)
    assert "has no branch for gfx1201" in again(fmha, done).err
    assert fmha("review", *reversed(aiter)).status == 0


@pytest.mark.parametrize(
    ("head", "words"),
    [("absent", "is not a folder"), ("empty", "is no checkout of AITER or CK"), ("ck", "different libraries")],
)
def test_a_folder_that_is_no_checkout_gets_one_message(fmha, aiter, tmp_path, head, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "ck" / ck_edits.EXAMPLE).mkdir(parents=True)
    (tmp_path / "ck" / ck_edits.EXAMPLE / "generate.py").touch()
    done = fmha("review", aiter[0], tmp_path / head)
    assert (done.status, words in done.err, head in done.err, done.err.count("\n")) == (2, True, True, 1)


def test_a_table_that_cannot_be_read_gets_one_message_and_its_repair_passes(fmha, aiter, few_edges):
    edit_row(aiter[1], PLAIN_ROW, ",256,", ",")
    done = fmha("review", *aiter)
    assert (done.status, "head/hsa/gfx942/fmha_v3_fwd/fmha_fwd.csv: line 3" in done.err) == (2, True)
    assert fmha(f"review {QUICK} --budget 1", *reversed(aiter)).status == 0


def test_comments_in_ck_change_nothing(fmha, ck):
    ck_edits.add_comments(ck[1])
    done = fmha("review --json", *ck)
    assert (done.status, done.json["files"]) == (0, [])


def test_a_pad_variant_that_is_dropped(fmha, ck):
    ck_edits.drop_a_pad_variant(ck[1])
    before = files_of(*ck)
    done = fmha("review --arch gfx942 --json", *ck)
    assert (done.status, kinds(done)) == (1, {"lost kernel"})
    assert "returns -1" in again(fmha, done).err
    assert files_of(*ck) == before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        pytest.param("generate.py", '"gfx9,gfx950"', '"gfx9"', marks=pytest.mark.wide),
        ("CMakeLists.txt", '"gfx9|gfx12"', '"gfx94|gfx12"'),
    ],
)
def test_a_build_of_ck_that_loses_an_architecture(fmha, ck, file, old, new):
    edit(ck[1] / ck_edits.EXAMPLE / file, old, new)
    done = fmha("review --arch gfx950 --json", *ck)
    assert (done.status, kinds(done)) == (1, {"lost kernel"})
    assert fmha("review --arch gfx950", *reversed(ck)).status == 0


def test_a_generator_that_fails(fmha, ck):
    edit(ck[1] / ck_edits.FORWARD_GENERATOR, "def get_fwd_blobs(", "def get_fwd_blobs((")
    done = fmha(f"review {QUICK} --json", *ck)
    assert (done.status, kinds(done)) == (1, {"does not build"})
    assert "fmha_fwd.py" in json.dumps(done.json["regressions"])


def test_a_header_that_does_not_compile_though_no_kernel_uses_it(fmha, ck):
    with (ck[1] / ck_edits.QR_ASYNC).with_name("block_fmha_fwd_appendkv_pipeline.hpp").open("a") as header:
        header.write("this is not C++")
    done = fmha(f"review {QUICK} --json", *ck)
    assert (done.status, kinds(done)) == (1, {"does not build"})
    assert "appendkv_pipeline.hpp" in done.json["regressions"][0]["reasons"][0]


def test_a_dispatcher_that_cannot_be_followed_is_no_pass(fmha, ck):
    edit(ck[1] / ck_edits.FORWARD_GENERATOR, "(t.has_lse == {F_lse})", "(t.has_lse == {F_lse}) && (a.new_field > 0)")
    done = fmha("review --arch gfx1201", *ck)
    assert (done.status, "not checked: the checkout's dispatcher" in done.out) == (2, True)


@pytest.mark.wide
@pytest.mark.parametrize(
    "change",
    [
        ck_edits.lose_an_architecture,
        ck_edits.shorten_the_grid,
        ck_edits.turn_buffer_atomics_off,
        ck_edits.drop_a_pad_variant,
        ck_edits.weaken_the_rescale,
    ],
)
def test_a_bug_in_ck_fails_and_its_reverse_passes(fmha, ck, change):
    change(ck[1])
    assert fmha("review", *ck).status == 1
    assert fmha("review", *reversed(ck)).status == 0
