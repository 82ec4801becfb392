import collections
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from fmha_ref.files.any_file import read_entries
from fmha_ref.files.load import load_case
from fmha_ref.problem.errors import BadInput
from tests.files.samples import assert_same_case, parsed_hints, sample, view_opcodes, write_case_as_pt, write_pt
from tests.support import ROOT, external


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def as_torch(torch, x):
    return torch.from_numpy(x.view(np.uint8).copy()).view(getattr(torch, x.dtype.name))


def test_a_language_models_dump():
    case = load_case(external("real/smollm2_layer11_h100.pt"))
    problem = case.problem
    assert (problem.heads, problem.kv_heads, problem.seqlens_q, problem.hdim_q) == (9, 3, (333,), 64)
    assert (problem.mask, problem.causal, problem.softmax_scale, case.pass_) == ("bottom_right", True, 0.125, "both")
    assert case.placement["q"].strides == (191808, 64, 21312, 1)
    assert set(case.outputs) == {"o", "lse", "dq", "dk", "dv"}


def test_reading_imports_neither_torch_nor_numba(tmp_path):
    path = write_case_as_pt(tmp_path / "a.pt", sample())
    code = f"from fmha_ref.files.load import load_case; load_case({str(path)!r}); import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numba"} & set(modules.split())


@pytest.mark.parametrize("protocol", [2, 4])
def test_whatever_torch_saves_beside_tensors(torch, tmp_path, protocol):
    case = sample(mask="bottom_right", window=(5, 0), softmax_scale=0.25, dropout_p=0.5, dropout_seed=2**64 - 2)
    t = {name: as_torch(torch, x) for name, x in case.tensors.items()}
    k, v = torch.stack([t["k"], t["v"]], 2).unbind(2)
    t["do"].label = "a tensor with an attribute"
    dump = {
        "inputs": collections.OrderedDict(Query=torch.nn.Parameter(t["q"]), Key=k, Value=v),
        "out": (t["o"], t["lse"], None),
        "grad_output": t["do"],
        "grads": {"q": t["dq"], "k": t["dk"], "v": t["dv"]},
        "kwargs": {"is_causal": True, "window_size": tuple(torch.tensor([5, 3])), "softmax_scale": 1 / np.sqrt(16)},
        "dropout_p": torch.tensor(0.5),
        "rng_state": torch.tensor([-2, 0]),
        "block_table": None,
        "about": [t["q"].shape, torch.bfloat16, torch.device("cpu"), torch.__version__, np.arange(3), b"x"],
    }
    torch.save(dump, tmp_path / "a.pt", pickle_protocol=protocol)
    got = load_case(tmp_path / "a.pt")
    assert_same_case(got, case)
    assert got.placement["v"].strides == v.stride()
    assert np.may_share_memory(got.tensors["k"], got.tensors["v"])
    assert [(each.name, each.kind) for each in got.unused] == [(f"about.{n}", "extra") for n in range(6)]


def test_8_bit_and_4_bit_tensors(torch, tmp_path):
    for dtype in ("fp8", "mxfp8", "mxfp4"):
        case = sample("forward", dtype=dtype, hdim=64)
        dump = {}
        for name, x in case.tensors.items():
            if x.dtype.name == "float4_e2m1fn":
                codes = x.view(np.uint8)
                dump[name] = torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4).view(torch.float4_e2m1fn_x2)
            else:
                dump[name] = as_torch(torch, x)
        torch.save(dump, tmp_path / "a.pt")
        assert_same_case(load_case(tmp_path / "a.pt"), case)


def test_a_tuple_needs_names_and_a_lone_tensor_takes_its_files(torch, tmp_path):
    case = sample("forward")
    torch.save(tuple(as_torch(torch, case.tensors[name]) for name in "qkvo"), tmp_path / "call.pt")
    torch.save(as_torch(torch, case.tensors["lse"]), tmp_path / "LSE.pt")
    with pytest.raises(BadInput, match=r"call\.0 \(bfloat16 \[2, 11, 4, 8\]\).*--map q=NAME"):
        load_case(tmp_path)
    assert_same_case(load_case(tmp_path, parsed_hints(names=["q=0,k=1", "v=call.2", "out=3"])), case)


def test_the_gradient_of_a_sum_is_a_view_of_one_element(tmp_path):
    case = sample()
    path = write_case_as_pt(tmp_path / "a.pt", case, do=view_opcodes("do", (2, 11, 4, 8), (0, 0, 0, 0), offset=5))
    assert (load_case(path).tensors["do"] == case.tensors["do"].flat[5]).all()


def test_a_foreign_global_is_named_and_not_run(tmp_path):
    call = b"cos\nmkdir\nV" + str(tmp_path / "ran").encode() + b"\n\x85R"
    with pytest.raises(BadInput, match=r"no q, k, v. It has q \(an object of 'os\.mkdir'\)"):
        load_case(write_pt(tmp_path / "a.pt", {"q": call}, {}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (view_opcodes("0", (2**20, 2**20, 8), (0, 0, 1)), "claims 17592186044416 bytes"),
        (view_opcodes("0", (4, 4), (4, 1), offset=1), "needs 34 bytes of a storage that has 32"),
        (view_opcodes("0", (4, 4), (-4, 1), offset=12), "no tensor's shape or strides"),
        (view_opcodes("1", (4,), (1,)), "member 'dump/data/1' is missing"),
        (b"]q\x70h\x70a", "nested over"),
        (b")" + b"\x85" * 100_000, "nested over"),
        (b"]" + (b"q\x70\x85(" + b"h\x70" * 200 + b"t\x86") * 4, "over 10000 entries"),
        (b"\x8e" + (2**40).to_bytes(8, "little"), "truncated or damaged"),
        (b"c_codecs\nencode\nq\x70V" + b"a" * 2**20 + b"\nN\x86q\x71" + b"h\x70h\x71R" * 9999, "builds over"),
        (b"N" * 2**22, "the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_file_gets_one_message(tmp_path, opcodes, message):
    with pytest.raises(BadInput, match=message):
        read_entries(write_pt(tmp_path / "a.pt", {"q": opcodes}, {"0": bytes(32)}))


def test_a_zip_bomb_is_refused_by_its_claim(tmp_path):
    path = write_pt(tmp_path / "a.pt", {"q": view_opcodes("0", (4,), (1,))}, {"0": bytes(4096)}, zipfile.ZIP_DEFLATED)
    data = bytearray(path.read_bytes())
    size_field = data.rindex(b"PK\1\2") + 24
    data[size_field : size_field + 4] = (2**32 - 2).to_bytes(4, "little")
    path.write_bytes(data)
    with pytest.raises(BadInput, match="claim to unpack to"):
        load_case(path)


def test_a_truncated_file_is_named(tmp_path):
    path = write_case_as_pt(tmp_path / "a.pt", sample())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadInput, match=r"a\.pt: it is truncated"):
        load_case(path)
