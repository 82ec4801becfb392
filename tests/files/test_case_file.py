import json
import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors

from fmha_ref.files.atomic_write import atomic_write, write_text
from fmha_ref.files.case_file import case_metadata, read_case, write_case
from fmha_ref.files.load import load_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.files.safetensors_file import write_safetensors
from fmha_ref.problem.case import Digits
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.selection import Selection
from tests.files.samples import assert_same_case, parsed_hints, sample
from tests.support import EXTERNAL, GOLDEN, assert_same_bits

CASES = {
    "plain": {},
    "window": {"mask": "top_left", "window": (5, 2), "sink_tokens": 3, "softcap": 5.0, "softmax_scale": 0.1},
    "open_window": {"mask": "bottom_right", "window": (-1, -1)},
    "dropout": {"dropout_p": 0.17, "dropout_seed": 2**64 - 1, "dropout_offset": 8, "deterministic": True},
    "bias": {"bias": (1, 4), "dtype": "fp16", "sink_logits": True},
    "gaps": {"seqlen_q": [3, 0], "seqlen_k": [5, 2], "starts_q": (0, 4, 8), "min_seqlen_q": 1, "alibi": True},
    **{dtype: {"pass_": "forward", "dtype": dtype, "hdim": 64} for dtype in ("fp8", "mxfp8", "mxfp4")},
}


def rich(options):
    case = sample(**options)
    return replace(
        case,
        tensors=case.tensors | {"my_counter": np.arange(3)},
        kernel="ck_tile:gfx942,version=2025",
        placement=Placement({"k": Place(after="q"), "q": Place(base=4096)}, fill=255),
        selection=Selection(heads=(0, 1)),
        evidence="model",
        provenance={"notes": 'two\nlines, "quoted"  é'},
        digits={"lse": Digits(7, 6)},
    )


def with_metadata(path, case, **changes):
    with path.open("wb") as stream:
        write_safetensors(stream, case.tensors, case_metadata(case) | changes)
    return path


@pytest.mark.parametrize("write", [write_case, export_raw])
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_case_comes_back_whole(tmp_path, options, write):
    case = rich(options)
    write(tmp_path / "case", case)
    back = load_case(tmp_path / "case")
    assert_same_case(back, case)
    assert replace(back, tensors=case.tensors) == case


def test_recorded_cases_come_back_whole(tmp_path):
    paths = [*GOLDEN.glob("*/*.safetensors"), *EXTERNAL.glob("*/*.safetensors")]
    if not paths:
        pytest.skip("no recorded cases")
    for path in paths:
        case = read_case(path)
        write_case(tmp_path / "copy", case)
        before, after = (dict(safetensors.deserialize(p.read_bytes())) for p in (path, tmp_path / "copy"))
        assert before == after, path
        assert replace(read_case(tmp_path / "copy"), tensors=case.tensors) == case


def test_bytes_do_not_depend_on_order_or_strides(tmp_path):
    case = rich({})
    other = replace(
        case,
        tensors={name: np.asfortranarray(x) for name, x in reversed(case.tensors.items())},
        placement=replace(case.placement, tensors=dict(reversed(case.placement.tensors.items()))),
    )
    write_case(tmp_path / "a", case)
    write_case(tmp_path / "b", other)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_the_first_4_bit_element_is_the_low_half(tmp_path):
    case = sample(**CASES["mxfp4"])
    write_case(tmp_path / "a", case)
    stored = dict(safetensors.deserialize((tmp_path / "a").read_bytes()))["q"]
    first, second = case.tensors["q"].view(np.uint8).ravel()[:2]
    assert first != second
    assert (stored["dtype"], stored["shape"], stored["data"][0]) == ("F4", [2, 11, 4, 64], first | second << 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "fmha-ref-case/2"}, "upgrade fmha-ref"),
        ({"softmax_scale": "big"}, "softmax_scale is 'big'"),
        ({"window": "3"}, "left, right"),
        ({"deterministic": "maybe"}, "true or false"),
        ({"pass": "sideways"}, "pass is"),
        ({"memory": "[1]"}, "not a placement"),
    ],
)
def test_bad_metadata_is_named(tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        load_case(with_metadata(tmp_path / "a.safetensors", sample(), **changes))


def test_a_header_that_claims_terabytes(tmp_path):
    header = json.dumps({"q": {"dtype": "BF16", "shape": [2**41], "data_offsets": [0, 2**42]}}).encode()
    for length in (len(header), 2**42):
        (tmp_path / "a.safetensors").write_bytes(length.to_bytes(8, "little") + header)
        with pytest.raises(BadInput, match="truncated, damaged"):
            load_case(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({}, {"mask": "top_left"}, ("top_left", (-1, 0))),
        ({}, {"window": "4,2"}, ("bottom_right", (4, 2))),
        (CASES["window"], {"mask": "bottom_right"}, ("bottom_right", (5, 2))),
        (CASES["window"], {"mask": "none"}, ("none", (-1, -1))),
        (CASES["window"], {"window": "1,0", "mask": None}, ("top_left", (1, 0))),
    ],
)
def test_hints_override_the_mask(tmp_path, stored, given, expected):
    write_case(tmp_path / "a", sample(**stored))
    problem = load_case(tmp_path / "a", parsed_hints(**given)).problem
    assert (problem.mask, problem.window) == expected


def test_outputs_from_other_files_replace_a_case_files_own(tmp_path):
    case = rich({})
    write_case(tmp_path / "case.safetensors", case)
    mine = -case.tensors["o"]
    mine.tofile(tmp_path / "out.bin")
    got = load_case(tmp_path)
    assert (list(got.outputs), got.evidence, got.kernel) == (["o"], None, case.kernel)
    assert_same_bits(got.tensors["o"], mine)


def test_a_harness_may_overwrite_exported_outputs(tmp_path):
    case = rich({})
    export_raw(tmp_path, case)
    assert (tmp_path / "q.bin").read_bytes() == case.tensors["q"].tobytes()
    (-case.tensors["o"]).tofile(tmp_path / "o.bin")
    (tmp_path / "dq.bin").unlink()
    got = load_case(tmp_path)
    assert (got.evidence, got.notes) == (None, ("since the export, o.bin has changed",))
    assert "lists dq.bin, which is missing" in got.unused[0].cause
    assert_same_bits(got.tensors["o"], -case.tensors["o"])
    with pytest.raises(BadInput, match="exists already"):
        export_raw(tmp_path, case)


def test_an_exported_name_stays_inside_the_folder(tmp_path):
    case = sample()
    with pytest.raises(BadInput, match="no plain file name"):
        export_raw(tmp_path / "raw", replace(case, tensors=case.tensors | {"../x": np.arange(2)}))
    assert not list(tmp_path.iterdir())


def test_an_interrupted_write_leaves_the_old_file_whole(tmp_path):
    write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    with pytest.raises(BadInput, match="exists already"):
        write_case(tmp_path / "a", sample(), overwrite=False)
    with pytest.raises(BadInput, match="cannot write"):
        write_text(tmp_path / "a" / "b", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_link_is_written_through_and_a_pipe_is_not_read(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(BadInput, match="not a file"):
        load_case(tmp_path / "pipe.pt")
