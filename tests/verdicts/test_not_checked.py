"""Everything that the user gave is checked, or is named as not checked."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends.interface import run
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.problem.selection import Selection
from fmha_ref.testing.oracle import Oracle
from tests.support import assert_same_bits
from tests.verify.dumps import CK, changed, dump_of, examined, posed

RAW = "ck_tile:gfx1100,atomics=raw"
GAPS = "--seqlen-q 33,20 --starts-q 0,50,80"


def test_a_failed_verification_is_false():
    out = fmha_ref.forward(*posed(pass_="forward").inputs.values(), kernel=CK)
    assert fmha_ref.check(out, o=out.o)
    assert not fmha_ref.check(out, o=np.zeros_like(out.o))


def test_a_gradient_that_is_missing_is_refused(tmp_path):
    dump = dump_of(posed()).tensors
    oracle = Oracle(CK, tmp_path / "golden", tmp_path / "failure")
    given = {name: dump[name] for name in ("q", "k", "v", "o", "do")}
    with pytest.raises(fmha_ref.BadInput, match="no gradient"):
        oracle.assert_matches(**given)
    with pytest.raises(fmha_ref.BadInput, match="dq is None"):
        oracle.assert_matches(**given, dq=None, dk=dump["dk"])


@pytest.mark.parametrize(
    ("selection", "inside", "outside"),
    [
        (Selection(batches=(0,)), (0, 1, 3, 3), (1, 1, 3, 3)),
        (Selection(heads=(1,)), (1, 1, 3, 3), (1, 0, 3, 3)),
        (Selection(rows=(3, 4)), (1, 1, 3, 30), (1, 1, 50, 3)),
    ],
)
def test_the_chosen_part_of_dbias_is_checked(selection, inside, outside):
    dump = replace(dump_of(posed(batch=2, heads=2, seqlen_q=60, seqlen_k=70, bias=(2, 2))), selection=selection)
    assert examined(changed(dump, "dbias", outside, np.nan)).passed
    assert examined(changed(dump, "dbias", inside, np.nan)).verdict == "different"


def test_a_tensor_with_no_chosen_element_is_named_on_the_verdicts_line(fmha, tmp_path):
    write_case(path := tmp_path / "dump.safetensors", changed(dump_of(posed(heads=2, kv_heads=1)), "dk", ..., np.nan))
    done = fmha("verify", path, "--only-heads", "0")
    assert (done.status, done.out.splitlines()[-1]) == (0, "verdict: identical; not checked: dv, dk")
    assert fmha("verify", path, "--only-heads", "0", "--json").json["tensors"]["dk"]["verdict"] == "not checked"
    assert fmha("verify", path).status == 1


def test_gaps_are_compared_with_a_stated_fill_or_are_named(fmha, tmp_path):
    for name, flags in (("plain", ""), ("poisoned", "--poison")):
        path = tmp_path / f"{name}.safetensors"
        assert fmha(f"run --kernel {CK} {GAPS} {flags} -o", path).status == 0
        assert fmha("verify", path).status == 0
        write_case(path, changed(read_case(path), "o", slice(33, 50), 7.0))
    done = fmha("verify", tmp_path / "plain.safetensors")
    assert (done.status, done.out.splitlines()[-1]) == (2, "verdict: identical; not checked: the gaps of o")
    assert "--ignore gaps" in done.err
    assert not fmha_ref.check(tmp_path / "plain.safetensors")
    assert fmha("verify", tmp_path / "plain.safetensors", "--ignore", "gaps").status == 0
    assert fmha("verify", tmp_path / "plain.safetensors", "--memory", '{"fill": 0}').status == 1
    assert fmha("verify", tmp_path / "poisoned.safetensors").status == 1


@pytest.mark.parametrize("how", ["", "--addresses-only"])
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (GAPS, "27 query rows lie in gaps"),
        ("--pass forward --seqlen-q 100,130 --min-seqlen-q 100", "100 rows of o and lse are not written"),
    ],
)
def test_sanitize_names_the_rows_that_nothing_writes(fmha, flags, says, how):
    done = fmha(f"sanitize --kernel ck_tile:gfx942 {flags} {how}")
    assert (done.status, says in done.out, "every output is written" in done.out) == (0, True, False)


def test_a_results_notes_name_skipped_rows():
    q, k, v = posed(pass_="forward", seqlen_q=[100, 130], seqlen_k=[100, 130]).inputs.values()
    starts = {"cu_seqlens_q": np.array([0, 100, 230]), "cu_seqlens_k": np.array([0, 100, 230])}
    out = fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942", min_seqlen_q=100, **starts)
    assert any("100 rows of o and lse are not written" in note for note in out.notes)


def test_sanitize_walks_the_whole_problem_unless_the_command_line_selects(fmha, tmp_path):
    part = tmp_path / "part.safetensors"
    fmha(f"run --kernel {RAW} --seqlen-q 64,40 --seqlen-k 64,64 --only-batches 0 -o", part)
    done = fmha("sanitize", part, "--json")
    assert (done.status, sum(fault["count"] for fault in done.json["faults"])) == (1, 1536)
    assert fmha("sanitize", part, "--only-batches", "0").status == 0
    assert fmha("sanitize", part, "--only-batches", "1").status == 1


def test_sanitize_needs_no_do_and_says_which_passes_it_covers(fmha, tmp_path):
    np.savez(dump := tmp_path / "inputs.npz", **posed(RAW, "forward", seqlen_q=40, seqlen_k=64).inputs)
    for flags, status, passes in (([], 1, 2), (["--pass", "both"], 1, 2), (["--pass", "backward"], 1, 1)):
        done = fmha("sanitize", dump, "--kernel", RAW, "--json", *flags)
        assert (done.status, len(done.json["passes"])) == (status, passes)
    done = fmha("sanitize", dump, "--kernel", RAW, "--pass", "forward")
    assert (done.status, "passes    forward only" in done.out) == (0, True)


def test_an_empty_problem_matches():
    assert examined(dump_of(posed(pass_="forward", seqlen_q=0))).verdict == "identical"


def test_a_result_owns_its_arrays_and_can_be_pickled(tmp_path):
    case = posed(pass_="forward")
    q, k, v = (x.copy() for x in case.inputs.values())
    out = fmha_ref.forward(q, k, v, kernel=CK)
    right = out.o.copy()
    q[...] = 0
    out.o[...] = 0
    for number, result in enumerate((out, pickle.loads(pickle.dumps(out)))):
        assert fmha_ref.check(result, o=right)
        assert result.memory == run(case).memory
        result.save(path := tmp_path / f"{number}.safetensors")
        assert_same_bits(read_case(path).tensors["q"], case.tensors["q"])
        assert fmha_ref.check(path)


def test_a_report_replaces_nothing_unasked(fmha, tmp_path):
    write_case(dump := tmp_path / "dump.safetensors", dump_of(posed(pass_="forward")))
    (notes := tmp_path / "notes.html").write_text("mine")
    before = dump.read_bytes()
    with pytest.raises(fmha_ref.BadInput, match="also an input"):
        fmha_ref.check(dump, report=dump, overwrite=True)
    with pytest.raises(fmha_ref.BadInput, match="overwrite"):
        fmha_ref.check(dump, report=notes)
    assert fmha("verify", dump, "--report", notes).status == 2
    assert (dump.read_bytes(), notes.read_text()) == (before, "mine")
    assert fmha("verify", dump, "--report", notes, "--overwrite").status == 0


@pytest.mark.parametrize(("name", "status"), [("dv", 2), ("o", 2), ("lse", 0)])
def test_an_output_that_is_none(fmha, tmp_path, name, status):
    np.savez(path := tmp_path / "dump.npz", **dump_of(posed()).tensors | {name: None})
    assert fmha("verify", path, "--kernel", CK).status == status
    assert fmha("verify", path, "--kernel", CK, "--ignore", name).status == 0
