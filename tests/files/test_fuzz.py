"""Damaged files and commands end in a case or in an error meant for the user: never in a crash."""

import contextlib
import io
import os
import random
import zipfile

import numpy as np
import pytest

from fmha_ref.families.pasted.reader import parse_command
from fmha_ref.files.case_file import write_case
from fmha_ref.files.load import Hints, load_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.problem.errors import FmhaError
from tests.files.samples import sample, savetxt, write_case_as_pt

ROUNDS = int(os.environ.get("FMHA_REF_FUZZ_ROUNDS", "150"))
TINY = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 3, "seqlen_k": 4, "hdim": 2}


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        insert = rng.choice([b"", rng.randbytes(1), data[other : other + rng.randrange(1, 20)], b"9" * 12, b"-1", b"0"])
        data[at : at + rng.choice([0, 1, 1, len(insert), 9999 * (rng.random() < 0.2)])] = insert
    return bytes(data)


def mutated_member(rng, data):
    """Damage that the archive's checksums do not give away."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(out, "w") as target:
        victim = rng.choice([source.namelist()[0], rng.choice(source.namelist())])
        for name in source.namelist():
            target.writestr(name, mutated(rng, source.read(name)) if name == victim else source.read(name))
    return out.getvalue()


def write_sample(folder, kind):
    """Returns the file to damage."""
    case = sample(**TINY, mask="top_left", window=(2, 1))
    rest = {name: x for name, x in case.tensors.items() if name != "q"}
    path = folder / f"q.{kind}"
    if kind == "safetensors":
        write_case(path, case)
    elif kind == "manifest":
        export_raw(folder, case)
        path = folder / "manifest.txt"
    elif kind == "pt":
        write_case_as_pt(path, case, causal=True, window_size=(2, 1), scale=np.float32(2), slopes=np.arange(2.0))
    elif kind == "npz":
        np.savez(path, scale=None, **case.tensors, layout="bshd")
    else:
        np.savez(folder / "rest.npz", **(case.tensors if kind == "json" else rest))
        if kind == "npy":
            np.save(path, case.tensors["q"])
        elif kind == "txt":
            savetxt(path, case.tensors["q"])
        elif kind == "json":
            path.write_text('{"causal": true, "window_size": [2, 1], "scale": 0.5, "alibi_slopes": [1.5, 2]}')
        else:
            case.tensors["q"].tofile(folder / "q.bin")
            path.write_text("torch.Size([1, 3, 2, 2])\ntorch.bfloat16\n")
    return path


@pytest.mark.parametrize("kind", ["safetensors", "manifest", "pt", "npz", "npy", "txt", "json", "meta"])
def test_damaged_files(tmp_path, kind):
    rng, path = random.Random(kind), write_sample(tmp_path, kind)
    hints = Hints(shapes={"q": (1, 3, 2, 2)} if kind == "txt" else {})
    assert load_case(tmp_path, hints).problem.heads == 2
    clean = path.read_bytes()
    for _ in range(ROUNDS):
        inside = kind in ("pt", "npz") and rng.random() < 0.7
        path.write_bytes((mutated_member if inside else mutated)(rng, clean))
        with contextlib.suppress(FmhaError):
            load_case(tmp_path, hints)


def test_entries_of_any_shape_and_type(tmp_path):
    rng, case = random.Random(0), sample(**TINY)
    names = [*case.tensors, "d", "dq_acc", "qkv", "kv", "dkv", "bias", "dbias", "alibi_slopes", "sink", "q_scale"]
    names += ["cu_seqlens", "cu_seqlens_q", "cu_seqlens_k_padded", "seqlens_k", "q_descale", "causal", "mask", "scale"]
    names += ["window_size", "rng_state", "dropout_p", "max_seqlen_q", "layout", "dtype", "kernel", "block_table"]
    names += [
        "sliding_window",
        "how_v3_bf16_cvt",
        "is_causal",
        "alibi",
        "pass",
        "x",
        "o_ck",
        "kv_len",
        "my_mask",
        "out",
    ]
    plain = [None, True, -1, 0, 2**70, 1e300, float("nan"), "x", "", [0, 3], [0, 1, 3], {"a": 1}]
    for _ in range(ROUNDS * 2):
        dump = {name: x[0] for name, x in case.tensors.items()} if rng.random() < 0.3 else dict(case.tensors)
        for name in rng.sample(names, rng.randint(1, 3)):
            shape = [rng.choice([0, 1, 1, 2, 2, 3, 4]) for _ in range(rng.randrange(6))]
            dtype = rng.choice([case.tensors["q"].dtype, "f4", "f2", "i4", "u1", "?", "U2"])
            dump[name] = rng.choice(plain) if rng.random() < 0.3 else np.ones(shape, dtype)
        np.savez(tmp_path / "a.npz", **dump)
        with contextlib.suppress(FmhaError):
            got = load_case(tmp_path / "a.npz")
            assert got.tensors["q"].ndim == 4 - got.problem.varlen


@pytest.mark.parametrize(
    "line",
    [
        "tile_example_fmha_fwd -mode=1 -b=3 -h=2 -s=9,8 -s_k=7 -s_kpad=12 -d=64 -mask=b:4,3,1 -bias=a:1 -p_drop=0.1",
        "bwd.exe -prec=bf16 -mode=1 -b=2 -s=20 -bwd_v3=1 -v3_bf16_cvt=2 -mask=xt:5 -seed=3 -scale=0.5",
        "python op_tests/test_mha.py -b 1 -n 8 -q 5 -k 7 -d_qk_v 64,64 -l true -gr 8 -i KVPACKED -p 0.1",
    ],
)
def test_damaged_commands(line):
    rng = random.Random(line)
    assert parse_command(line).kernel()
    for _ in range(ROUNDS * 2):
        with contextlib.suppress(FmhaError):
            parse_command(mutated(rng, line.encode()).decode("latin1"))
