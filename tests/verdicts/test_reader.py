"""All that a dump holds is checked or named, whatever its container, and a right dump is read rightly."""

import argparse
import collections
import dataclasses
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref import mx
from fmha_ref.files.case_file import case_tensors, read_case, write_case
from fmha_ref.files.load import Hints, load_case
from tests.files.samples import parsed_hints, savetxt, stored_as
from tests.support import assert_same_bits
from tests.verdicts.dumps import (
    CK,
    DUMP_SAVERS,
    nans,
    right_case,
    right_dump,
    save_case,
    save_folder,
    save_npz,
    save_pt,
    save_raw,
)

pytestmark = pytest.mark.usefixtures("no_diagnosis")

MX = "ck_tile:gfx950"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dump"


@pytest.fixture
def verify(fmha):
    """`verify(2, dump, "--causal", says="--map")` asserts the exit status, and words of the output.

    These dumps are of default builds, so `--strict` spares the failing ones a search through the others.
    """

    def check(status, *words, says=(), kernel=CK, strict=True):
        done = fmha("verify", *words, "--kernel", kernel, *["--strict"] * (strict and status != 0))
        assert done.status == status, done.out + done.err
        for text in [says] if isinstance(says, str) else says:
            assert text in done.out + done.err

    return check


# Outputs that are given and not checked


@pytest.mark.parametrize("name", ["my_o", "o_hip", "result", "x"])
def test_a_file_beside_a_case_must_give_something(verify, path, name):
    case = right_case()
    write_case(path, case)
    mine = path.with_name(f"{name}.bin")
    nans(case.tensors["o"]).tofile(mine)
    verify(2, path, mine, says=f"--map o={name}")
    verify(1, path, mine, "--map", f"o={name}")
    case.tensors["o"].tofile(mine)
    verify(2, path, mine, says=f"--map o={name}")
    verify(0, path, mine, "--map", f"o={mine.name}")


@pytest.mark.parametrize("save", DUMP_SAVERS)
def test_gradients_under_other_names(verify, path, save):
    dump = right_dump()
    for name in ("dq", "dk", "dv"):
        dump[f"{name}_ck"] = nans(dump.pop(name))
    saved = save(path, dump)
    verify(2, saved, says=["_ck", "--map d", "--ignore"])
    verify(2, saved, "--ignore", "dq_ck,dk_ck", says="dv_ck")
    verify(1, saved, "--map", "dq=dq_ck,dk=dk_ck,dv=dv_ck")
    verify(0, saved, "--ignore", "*_ck", says="dk_ck")
    verify(0, saved, "--pass", "forward", says="dk_ck")


def test_a_reference_beside_the_kernels_output(verify, fmha, path):
    dump = right_dump(pass_="forward")
    dump["out"] = dump.pop("o")
    saved = save_pt(path, dump | {"gpu": {"out": nans(dump["out"])}})
    verify(2, saved, says="--map o=gpu.out")
    verify(1, saved, "--map", "o=gpu.out")
    verify(1, saved, "--ignore", "out")
    verify(0, saved, "--ignore", "gpu")
    verify(2, saved, "--ignore", "gpu,cpu", says="--ignore cpu names nothing")
    done = fmha("run", saved, "--kernel", CK, "-o", path.with_name("ran"))
    assert (done.status, "not used: gpu.out" in done.out) == (0, True)


@pytest.mark.parametrize(
    "disguise", [lambda x: x.astype(np.float32).ravel(), lambda x: stored_as("bhsd", x), lambda x: x.view(np.int16)]
)
def test_an_unnamed_tensor_as_large_as_an_output(verify, path, disguise):
    dump = right_dump(pass_="forward")
    verify(2, save_npz(path, dump | {"y": disguise(-dump["o"])}), says="--map o=y")


def test_a_copy_is_harmless_only_if_it_is_of_what_its_name_says(verify, path):
    dump = right_dump(pass_="forward")
    verify(0, save_npz(path, dump | {"o_ref": dump["o"], "saved": dump["v"]}), says="o_ref")
    verify(2, save_npz(path, dump | {"o_gpu": dump["v"]}), says="o_gpu")


@pytest.mark.parametrize("save", DUMP_SAVERS)
def test_do_without_a_gradient(verify, path, save):
    saved = save(path, right_dump() | dict.fromkeys(("dq", "dk", "dv")))
    verify(2, saved, says="--pass forward")
    verify(0, saved, "--pass", "forward")


@pytest.mark.parametrize("flaw", [{"do": None}, {"v": None}, {"dropout_p": 0.1}, {"causal": "perhaps"}])
def test_two_dumps_are_never_merged(verify, path, flaw):
    good = save_pt(path.with_name("good"), right_dump())
    bad = save_pt(path.with_name("bad"), right_dump() | flaw)
    verify(2, good, bad, says="bad.pt")
    verify(2, bad, good, says="bad.pt")
    with pytest.raises(fmha_ref.BadInput, match="one at a time"):
        fmha_ref.check([good, bad], kernel=CK)


def test_the_parts_of_one_dump_are_merged(verify, path):
    dump = right_dump()
    inputs = save_pt(path.with_name("inputs"), {name: dump.pop(name) for name in ("q", "k", "v", "do")})
    verify(0, inputs, save_npz(path, dump))


@pytest.mark.parametrize("save", [save_case, save_raw])
@pytest.mark.parametrize(("ours", "theirs"), [("o", "out"), ("dq", "grad_q"), ("lse", "softmax_lse")])
def test_case_files_and_raw_folders_know_the_same_names(verify, path, save, ours, theirs):
    case = right_case()
    tensors = case_tensors(case)
    both = save(path, case, tensors | {theirs: nans(tensors[ours])})
    verify(2, both, says=f"--map {ours}={theirs}")
    verify(1, both, "--map", f"{theirs}={theirs}")
    verify(0, both, "--ignore", theirs)
    tensors[theirs] = nans(tensors.pop(ours))
    verify(1, save(path.with_name("renamed"), case, tensors))


def test_a_file_that_the_manifest_lists_is_missed(verify, path):
    case = right_case(bias=True)
    folder = save_raw(path, case, case_tensors(case))
    (folder / "o.bin").unlink()
    verify(2, folder, says=["o.bin", "--ignore o"])
    verify(0, folder, "--ignore", "o")
    (folder / "bias.bin").unlink()
    verify(2, folder, "--ignore", "o", says="bias.bin, which is missing")
    (folder / "manifest.txt").write_text("")
    verify(2, folder, says="manifest.txt: the file is empty")


@pytest.mark.parametrize("name", ["o_gpu.dump", "gpu/out.npy", "dq_hip.txt", "blob"])
def test_an_output_in_a_file_that_is_not_read(verify, path, name):
    dump = right_dump()
    folder = save_folder(path, dump)
    (folder / "output.log").write_text("causal run, passed")
    (folder / "slurm-7.out").write_text("done")
    verify(0, folder, says="output.log")
    (folder / name).parent.mkdir(exist_ok=True)
    nans(dump["o"]).tofile(folder / name)
    verify(2, folder, says=name)
    verify(0, folder, "--ignore", name)


def test_outputs_that_the_pass_does_not_have(verify, path):
    case = right_case()
    tensors = case_tensors(case)
    verify(2, save_case(path, case, tensors | {"pass": "forward"}), says="--pass both")
    verify(2, save_case(path, case, tensors | {"dsink": np.ones(2, np.float32)}), says="--ignore dsink")
    padded = save_npz(path, tensors | {"dq_acc": np.zeros((1, 2, 48, 64), np.float32)})
    verify(2, padded, says="--ignore dq_acc")
    verify(0, padded, "--ignore", "dq_acc")


def test_a_harness_case_keeps_the_outputs_that_no_other_file_replaces(verify, path):
    case = dataclasses.replace(right_case(), evidence=None)
    saved = save_case(path, case, case_tensors(case) | {"dv": nans(case.tensors["dv"])})
    case.tensors["o"].tofile(path.with_name("o.bin"))
    verify(1, saved, path.with_name("o.bin"))


# Options


@pytest.mark.parametrize("save", DUMP_SAVERS)
@pytest.mark.parametrize(
    ("shape", "stored"),
    [
        ({"mask": "bottom_right", "window": (7, 0)}, {"causal": True, "sliding_window": 8}),
        ({"mask": "bottom_right", "window": (7, 2)}, {"sliding_window": (7, 2)}),
        ({"softcap": 2.0}, {"attn_logit_softcapping": 2.0}),
        ({"alibi": True}, {"alibi": "alibi_slopes"}),
        ({"sink_logits": True, "hdim": 128}, {"sink_logits": "sink"}),
    ],
)
def test_options_under_a_models_names_are_honoured(verify, path, save, shape, stored):
    honoured = right_dump(pass_="forward", **shape)
    for name, value in stored.items():
        honoured[name] = honoured.pop(value) if isinstance(value, str) else value
    verify(0, save(path, honoured))
    plain = right_dump(pass_="forward", hdim=shape.get("hdim", 64))
    verify(1, save(path.with_name("ignored"), honoured | plain))


def test_a_sliding_window_that_does_not_count_its_own_key(verify, path):
    dump = right_dump(pass_="forward", mask="bottom_right", window=(8, 0))
    saved = save_npz(path, dump | {"causal": True, "sliding_window": 8})
    verify(2, saved, says="--window 8,0")
    verify(0, saved, "--window", "8,0")


@pytest.mark.parametrize(
    "stored",
    [
        {"attention_chunk_size": 16},
        {"qk_scale": 1.0},
        {"tanhCap": 30},
        {"alibi": True},
        {"kv_len": 17},
        {"table": np.ones((40, 40), np.float32)},
        {"m": np.array([0.5, 0.25], np.float32)},
        {"splits": np.array([0, 10, 40])},
    ],
    ids=lambda stored: min(stored),
)
def test_what_may_be_an_option_is_named(verify, path, stored):
    case = right_case(pass_="forward")
    (name,) = stored
    for saved in (save_npz(path, case.tensors | stored), save_case(path, case, case.tensors | stored)):
        verify(2, saved, says=f"--ignore {name}")
        verify(0, saved, "--ignore", name)


@pytest.mark.parametrize("save", DUMP_SAVERS)
def test_harmless_extras_pass(verify, path, save):
    extras = {"step": 7, "loss": np.ones(1, np.float32), "lr": 3e-4, "name": "causal", "seed": 1, "num_heads": 2}
    extras |= {"loss_scale": 1024.0, "grad_scale": 2.0, "timings_ms": np.ones(2, np.float32), "seq_len": 40}
    extras |= {"input_ids": np.arange(80).reshape(2, 40), "attn_dropout": 0.0, "use_alibi": False, "chunk": None}
    extras |= {"out_shape": [1, 40, 2, 64], "temperature": 1.0, "return_softmax_lse": True, "grad_norm": 0.3}
    verify(0, save(path, right_dump() | extras), says="not used: ")


def test_options_that_disagree(verify, path):
    dump = right_dump(pass_="forward")
    verify(2, save_pt(path, dump | {"causal": False, "config": {"causal": True}}), says="config.causal")
    verify(2, save_pt(path, dump | {"window_size": (-1, -1), "window_size_left": 4}), says="disagree")
    verify(0, save_pt(path, dump | {"scaler": {"scale": 65536.0}}), says="scaler.scale")
    verify(0, save_pt(path, dump | {"causal": True}), "--ignore", "causal")


@pytest.mark.parametrize(
    ("stored", "flags"),
    [
        ({"window_size": (8, 8)}, ["--causal"]),
        ({"causal": True}, ["--window", "8,8"]),
        ({}, ["--causal", "--window", "8,8"]),
    ],
)
def test_causal_cuts_a_window(verify, path, stored, flags):
    for right_side, status in ((0, 0), (8, 1)):
        dump = right_dump(pass_="forward", mask="bottom_right", window=(8, right_side))
        verify(status, save_npz(path, dump | stored), *flags)


def test_a_hosts_arguments_are_kept(path):
    dump = right_dump(seqlen_q=(33, 20))
    case = load_case(save_npz(path, dump | {"how_v3_bf16_cvt": 2, "is_v3_atomic_fp32": False, "max_seqlen_q": 512}))
    assert case.call == {"how_v3_bf16_cvt": 2, "is_v3_atomic_fp32": 0}
    assert "deterministic" in case.unstated
    assert (case.problem.host_seqlen_q, case.problem.host_seqlen_k) == (512, 33)
    write_case(path, case)
    assert (read_case(path).problem, read_case(path).unstated) == (case.problem, set())
    assert "deterministic" not in load_case(path.with_suffix(".npz"), parsed_hints(deterministic=False)).unstated


def test_max_seqlen_as_a_flag(fmha, path):
    assert fmha(f"run --kernel {CK} --seqlen-q 33,20 --max-seqlen-q 256 -o", path).status == 0
    assert read_case(path).problem.host_seqlen_q == 256
    assert "the longest sequence has 33 rows" in fmha("verify --max-seqlen-k 32", path).err


def test_a_stored_cast_binds(verify, path):
    kernel = "aiter_v3:gfx942"
    truncated = right_dump(f"{kernel},bf16_cast=truncate", "forward", hdim=128, seqlen_q=130)
    verify(0, save_npz(path, truncated | {"how_v3_bf16_cvt": 2}), kernel=kernel)
    verify(1, save_npz(path, truncated | {"how_v3_bf16_cvt": 1}), kernel=kernel, strict=False)
    verify(2, save_npz(path, truncated | {"how_v3_bf16_cvt": 3}), kernel=kernel, says="0, 1 or 2")


def test_a_window_wider_than_the_keys_is_kept(verify, path):
    dump = right_dump(pass_="forward", seqlen_q=100, seqlen_k=32, mask="top_left", window=(50, 0))
    verify(0, save_npz(path, dump | {"mask": "top_left", "window": (50, 0)}))


def test_is_causal_with_unequal_lengths(verify, path):
    top_left = right_dump(pass_="forward", seqlen_k=56, mask="top_left") | {"is_causal": True}
    verify(2, save_npz(path, top_left), says="--mask top_left")
    verify(0, save_npz(path, top_left), "--mask", "top_left")
    pytorchs = {"q": "query", "k": "key", "v": "value"}
    verify(0, save_npz(path, {pytorchs.get(name, name): x for name, x in top_left.items()}))
    aiters = {"is_causal": True, "window_size_left": -1, "window_size_right": -1}
    verify(0, save_npz(path, right_dump(pass_="forward", seqlen_k=56, mask="bottom_right") | aiters))


# Selections


def test_selections_intersect(fmha, tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    assert fmha(f"run --kernel {CK} --heads 2 --seqlen-q 40 --only-heads 0 -o", first).status == 0
    assert fmha("run --pass backward --only-rows 0-15", first, "-o", second).status == 0
    got = read_case(second)
    assert (got.selection.heads, got.selection.rows) == ((0,), tuple(range(16)))
    assert_same_bits(got.tensors["dv"][:, :16, 0], right_case().tensors["dv"][:, :16, 0])
    refused = fmha("verify --only-heads 1", first)
    assert (refused.status, "holds only heads 0" in refused.err) == (2, True)


def test_a_backward_takes_no_rows_that_were_never_computed(fmha, path):
    case = right_case()
    rows = {"pass": "forward", "selection": '{"rows": "0-15"}'}
    done = fmha("run --pass backward", save_case(path, case, case_tensors(case) | rows), "-o", path)
    assert (done.status, "--pass both" in done.err) == (2, True)


@pytest.mark.parametrize(
    "starts", ["--starts-k 5,50,80", "--starts-q 3,36,56", "--starts-q 4,40,64 --starts-k 1,34,54"]
)
def test_what_run_writes_is_read(fmha, verify, path, starts):
    assert fmha(f"run --kernel {CK} --seqlen-q 33,20 {starts} -o", path).status == 0
    verify(0, path)


def test_rows_before_the_first_sequence_are_a_gap(verify, path):
    dump = right_dump(pass_="forward", seqlen_q=(33, 20), starts_q=(3, 36, 56))
    dump["o"] = np.concatenate([nans(dump["o"][:3]), dump["o"][3:]])
    verify(2, save_npz(path, dump), says="--ignore gaps")
    verify(0, save_npz(path, dump), "--ignore", "gaps")


# Layouts


@pytest.mark.parametrize(("layout", "heads", "rows"), [("bhsd", 40, 8), ("bshd", 32, 8)])
def test_outputs_never_choose_the_layout(verify, path, layout, heads, rows):
    dump = right_dump(pass_="forward", heads=heads, seqlen_q=rows, mask="bottom_right")
    saved = save_npz(path, {name: stored_as(layout, dump[name]) for name in "qkvo"} | {"causal": True})
    verify(2, saved, says=[f"--layout {layout}", "transpose"])
    verify(0, saved, "--layout", layout)


def test_an_lse_does_not_vouch_for_hundreds_of_heads(verify, path):
    dump = right_dump(pass_="forward", heads=200, seqlen_q=8)
    verify(2, save_npz(path, {name: stored_as("bhsd", x) for name, x in dump.items()}), says="--layout bhsd")


@pytest.mark.parametrize(("name", "order"), [("dq_acc", "bhsd"), ("o", "bhsd"), ("lse", "bsh")])
def test_a_flat_tensor_in_another_order(verify, path, name, order):
    case = right_case()
    write_case(path, case)
    flat = path.with_name(f"{name}.bin")
    case.tensors[name].swapaxes(1, 2).tofile(flat)
    verify(2, path, flat, says=f"--layout {name}={order}")
    verify(0, path, flat, "--layout", f"{name}={order}")
    assert fmha_ref.check([path, flat], layout=f"{name}={order}")


@pytest.mark.parametrize("parts", ["qkv", "kv"])
def test_a_packed_axis_as_long_as_the_heads(verify, path, parts):
    dump = right_dump(heads=len(parts))
    for prefix in ("", "d"):
        dump[prefix + parts] = np.stack([dump.pop(prefix + name) for name in parts], axis=3)
    flag = f"{parts}=bsh{len(parts)}d"
    verify(2, save_npz(path, dump), says=f"--layout {flag}")
    verify(0, save_npz(path, dump), "--layout", flag)


def test_a_part_of_a_packed_gradient_can_be_ignored(verify, path):
    dump = right_dump(heads=4)
    dump["dqkv"] = np.stack([nans(dump.pop("dq")), dump.pop("dk"), dump.pop("dv")], axis=2)
    verify(1, save_npz(path, dump))
    verify(0, save_npz(path, dump), "--ignore", "dq")


def test_gradients_for_each_query_head_are_kept(path):
    dump = right_dump(heads=4, kv_heads=2)
    heads = np.random.default_rng(0).standard_normal((1, 40, 4, 64)).astype(dump["dk"].dtype)
    case = load_case(save_npz(path, {name: stored_as("bhsd", x) for name, x in (dump | {"dk": heads}).items()}))
    assert_same_bits(case.per_head["dk"], heads)
    wide = heads.astype(np.float32)
    assert_same_bits(case.tensors["dk"], (wide[:, :, ::2] + wide[:, :, 1::2]).astype(heads.dtype))


# Text


@pytest.mark.parametrize("form", ["%f", "%g", "%.4f", "%e"])
def test_each_value_has_its_own_precision(verify, path, form):
    dump = right_dump(pass_="forward", mask="bottom_right")
    lse = dump.pop("lse")
    assert np.abs(lse).min() < 0.5 < 3 < lse.max()
    folder = save_folder(path, dump | {"causal": True})
    savetxt(folder / "lse.txt", lse, form)
    verify(0, folder)
    savetxt(folder / "lse.txt", np.where(lse > 3, lse + np.float32(3e-4), lse), form)
    verify(1, folder)


def test_one_tiny_value_costs_the_others_no_digit(path):
    dump = right_dump(pass_="forward")
    lse = dump.pop("lse").copy()
    lse[0, 0, 0] = 2e-6
    savetxt(save_folder(path, dump) / "lse.txt", lse, "%f")
    assert load_case(path).digits["lse"] == (7, 6)


@pytest.mark.parametrize("name", ["o.txt", "options.json", "manifest.txt"])
def test_text_is_utf_8(verify, path, name):
    (save_folder(path, right_dump()) / name).write_bytes("1\n".encode("utf-16"))
    verify(2, path, says=f"{name} is not UTF-8")


# Block scaling


def mx_dump(dtype, keys=96):
    return right_dump(MX, "forward", dtype=dtype, hdim=128, seqlen_k=keys)


def packed(dump, **others):
    return dump | {name: mx.pack_e2m1(dump[name]) for name in "qkv"} | others


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
def test_untyped_bytes_need_a_type(verify, path, dtype):
    saved = save_npz(path, mx_dump(dtype))
    verify(2, saved, kernel=MX, says="--dtype mxfp8 or --dtype mxfp4")
    verify(0, saved, "--dtype", dtype, kernel=MX)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("keys", [96, 128, 75])
@pytest.mark.parametrize("keys_last", [False, True])
def test_a_4_bit_v_packed_along_its_keys(path, layout, keys, keys_last):
    dump = mx_dump("mxfp4", keys)
    stored = {name: stored_as(layout, x) for name, x in packed(dump, v=mx.pack_e2m1(dump["v"], axis=1)).items()}
    if keys_last:
        stored["v"] = mx.pack_e2m1(dump["v"].transpose(0, 2, 3, 1))
        stored["v_scale"] = dump["v_scale"].transpose(0, 2, 3, 1)
    case = load_case(save_npz(path, stored), Hints(dtype="mxfp4"))
    for name, x in dump.items():
        assert_same_bits(case.tensors[name], x, name)


@pytest.mark.parametrize("view", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_block_scales_named_descale(verify, path, view):
    dump = mx_dump("mxfp8")
    dump["v_scale"] = dump["v_scale"].transpose(0, 2, 3, 1)
    for name in "qkv":
        dump[f"{name}_descale"] = dump.pop(f"{name}_scale").view(view)
    verify(0, save_pt(path, dump), kernel=MX)


@pytest.mark.parametrize(
    ("element", "fraction_bits", "top_exponent"), [("e2m1", 1, 2), ("e4m3", 3, 8), ("e5m2", 2, 15)]
)
def test_torchaos_even_and_ceil_rules(element, fraction_bits, top_exponent):
    """Against their definitions on float32's bits, for every bf16 magnitude that gives a scale above the smallest."""
    bits = np.arange(0x1000, 0x7F00, dtype=np.uint32) << 16
    rounded_up_from = {"even": 1 << (22 - fraction_bits), "ceil": (1 << 23) - 1}
    for rule, carry in rounded_up_from.items():
        got = mx.block_scales(bits.view(np.float32), element, rule).view(np.uint8)
        np.testing.assert_array_equal(got, ((bits + carry) >> 23) - top_exponent)


def test_quantise_takes_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    for got, expected in zip(mx.quantise(x, "e2m1"), mx.quantise(x.detach().float().numpy(), "e2m1"), strict=True):
        assert_same_bits(got, expected)


# Pickles and commands

Outputs = collections.namedtuple("Outputs", "o lse")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pt_file_with_objects_of_other_classes(verify, path, protocol, monkeypatch):
    torch = pytest.importorskip("torch")
    tagged = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Tagged", tagged)  # where pickle looks for it
    dump = right_dump(mask="bottom_right")
    q = torch.from_numpy(dump.pop("q").view(np.int16)).view(torch.bfloat16)
    dump |= {
        "q": q.as_subclass(tagged),
        "outputs": Outputs(dump.pop("o"), dump.pop("lse")),
        "grads": types.SimpleNamespace(**{name: dump.pop(f"d{name}") for name in "qkv"}),
        "args": argparse.Namespace(lr=0.1, causal=True, output_dir=Path("runs")),
        "output_path": Path("a.pt"),
        "tags": {"a", "b"},
        "seen": frozenset({1}),
        "counts": collections.defaultdict(list, {"a": [1]}),
        "rotations": np.ones(3, np.complex64),
    }
    torch.save(dump, path, pickle_protocol=protocol)
    verify(0, path, says=["output_path", "tags", "args.lr"])
    assert load_case(path).outputs.keys() == {"o", "lse", "dq", "dk", "dv"}


def test_an_output_that_cannot_be_read_is_not_skipped_in_silence(verify, path):
    dump = right_dump()
    verify(2, save_pt(path, dump | {"dq": dump["dq"].astype(np.complex64)}), says="--ignore dq")


@pytest.mark.parametrize(
    "words",
    [
        "op_tests/test_mha.py::test_flash_attn_output[1-8-128-True]",
        "pytest op_tests/test_mha.py -k causal",
        "python op_tests/test_mha_varlen.py -b 2",
        "./bench_fmha -b=2",
    ],
)
@pytest.mark.parametrize("command", ["dispatch", "sanitize", "verify"])
def test_a_line_that_is_not_understood(fmha, command, words):
    done = fmha(command, words, "--kernel", CK)
    assert (done.status, "tile_example_fmha_fwd" in done.err, "no such file" in done.err) == (2, True, False)
