import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from fmha_ref.files.digits import printed_alike, restore_digits
from fmha_ref.files.load import load_case
from fmha_ref.problem.case import Digits
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import length_tensors
from tests.files.samples import BF16, assert_same_case, parsed_hints, sample, savetxt, stored_as
from tests.support import assert_same_bits

RAW_SHAPES = ["q=2x4x11x8", "k=2x2x13x8"]
VARLEN = {"seqlen_q": [3, 8], "seqlen_k": [9, 4]}


@pytest.fixture
def load(tmp_path):
    """Through an .npz file."""

    def load(entries, **hints):
        np.savez_compressed(tmp_path / "dump.npz", **entries)
        return load_case(tmp_path / "dump.npz", parsed_hints(**hints))

    return load


def each(case, change):
    """The case's tensors, with a change to those of q's type."""
    return {name: change(x) if x.dtype == case.tensors["q"].dtype else x for name, x in case.tensors.items()}


@pytest.mark.parametrize(
    ("dtype", "disguise"),
    [
        ("bf16", lambda x: x),
        ("bf16", lambda x: x.view(np.int16)),
        ("bf16", lambda x: x.view(np.uint16)),
        ("bf16", lambda x: x.astype(np.float32)),
        ("bf16", lambda x: np.asfortranarray(x.astype(">f8"))),
        ("fp16", lambda x: x),
        ("fp16", lambda x: x.astype(np.float32)),
        ("mxfp8", lambda x: x),
        ("mxfp8", lambda x: x.view(np.uint8)),
    ],
)
def test_types_in_disguise(load, dtype, disguise):
    case = sample("forward", dtype=dtype, hdim=32)
    assert_same_case(load(each(case, disguise), dtype="mxfp8" if dtype == "mxfp8" else None), case)


def test_what_no_disguise_explains(load):
    case = sample()
    wide = each(case, lambda x: x.astype(np.float32))
    with pytest.raises(NotModelled, match="fp32 inputs"):
        load(wide | {"q": wide["q"] / 3})
    with pytest.raises(BadInput, match=r"o is float32, and \d+ of its values .* are no bfloat16"):
        load(wide | {"o": wide["o"] / 3})
    fp8 = sample("forward", dtype="fp8")
    with pytest.raises(BadInput, match="--dtype e4m3fnuz"):
        load(fp8.tensors)
    assert_same_case(load(fp8.tensors, dtype="e4m3fn"), fp8)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize("shape", [{}, {"kv_heads": 4, "seqlen_k": 11}])
@pytest.mark.parametrize("without", [(), ("lse",)])
def test_layouts_are_inferred_and_kept_as_strides(load, layout, shape, without):
    case = sample(**shape)
    case = replace(case, tensors={name: x for name, x in case.tensors.items() if name not in without})
    got = load(each(case, lambda x: stored_as(layout, x)))
    assert_same_case(got, case)
    assert got.placement["q"].strides == {"bshd": None, "bhsd": (352, 8, 88, 1), "sbhd": (32, 64, 8, 1)}[layout]
    assert any(note.startswith(f"layout {layout}") for note in got.notes)


def test_heads_equal_to_seqlen_needs_the_flag(load):
    case = sample(kv_heads=4, seqlen_q=4, seqlen_k=4)
    dump = each(case, lambda x: stored_as("bhsd", x))
    with pytest.raises(BadInput, match="--layout bshd or --layout bhsd"):
        load(dump)
    assert_same_case(load(dump, layout="BHSD"), case)
    assert_same_case(load(dump | {"layout": "BHSD"}), case)


@pytest.mark.parametrize("view", [np.int16, np.uint16])
def test_fp16_viewed_as_integers_is_not_taken_for_bf16(load, view):
    case = sample(dtype="fp16")
    with pytest.raises(BadInput, match="--dtype fp16 or --dtype bf16"):
        load(each(case, lambda x: x.view(view)))
    assert_same_case(load(each(case, lambda x: x.view(view)), dtype="fp16"), case)


def test_a_name_cannot_steer_the_terminal(load):
    tensors = dict(sample("forward").tensors)
    got = load({"o\x1b\n": tensors.pop("o")} | tensors)
    assert (got.labels["o"], got.notes[0]) == (r"o\x1b\n", r"read the dump's o\x1b\n as o")


def test_an_output_with_a_layout_of_its_own(load):
    case = sample()
    assert_same_case(load(case.tensors | {"o": stored_as("bhsd", case.tensors["o"])}), case)


@pytest.mark.parametrize("shape", [{}, {"seqlen_q": [3, 8], "seqlen_k": [3, 8]}])
@pytest.mark.parametrize("packed", ["qkv", "kv"])
def test_packed_tensors(load, packed, shape):
    case = sample(**{"kv_heads": 4, "seqlen_k": 11} | shape)
    dump = dict(case.tensors) | ({"cu_seqlens": [0, 3, 11]} if shape else {})
    for prefix in ("", "d"):
        dump[prefix + packed] = np.stack([dump.pop(prefix + name) for name in packed], -3)
    got = load(dump)
    assert_same_case(got, case)
    assert got.placement["k"].strides[-3] == len(packed) * 4 * 8


def test_varlen_in_each_form(load):
    case = sample(**VARLEN)
    dump = case.tensors | length_tensors(case.problem) | {"max_seqlen_q": 8}
    assert_same_case(load(dump), case)
    padded = np.full((2, 4, 16), np.nan, np.float32)
    padded[0, :, :3], padded[1, :, :8] = np.split(case.tensors["lse"], [3], axis=1)
    assert_same_case(load(dump | {"lse": padded}), case)
    as_ck = {name: stored_as("bhsd", x[None]) for name, x in case.tensors.items()}
    assert_same_case(load(dump | as_ck), case)
    with pytest.raises(BadInput, match="is cu_seqlens_q missing"):
        load(case.tensors | {"max_seqlen_q": 8})
    with pytest.raises(BadInput, match="decreases from 12 to 11"):
        load(dump | {"cu_seqlens_q": [0, 12, 11]})


def test_aiters_padded_starts(load):
    case = sample(**VARLEN, starts_q=(0, 4, 14))
    lengths = {"cu_seqlens_q": [0, 3, 11], "cu_seqlens_q_padded": [0, 4, 14], "cu_seqlens_kv": [0, 9, 13]}
    assert_same_case(load(case.tensors | lengths), case)


def test_gradients_for_each_query_head_are_summed(load):
    case = sample()
    halves = np.repeat(case.tensors["dk"] * BF16.type(0.5), 2, axis=2)
    assert_same_case(load(case.tensors | {"dk": halves}), case)


def test_broadcast_bias_and_slopes(load):
    for options, name in (({"bias": (1, 1)}, "bias"), ({"alibi": (1,)}, "alibi_slopes")):
        case = sample(**options)
        assert_same_case(load(case.tensors | {name: case.tensors[name].squeeze()}), case)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"causal": False, "softmax_scale": None, "window_size": (-1, -1), "alibi_slopes": None}, {}),
        ({"causal": True}, {"mask": "bottom_right"}),
        ({"causal": True, "window_size": (4, 7)}, {"mask": "bottom_right", "window": (4, 0)}),
        ({"window_size": (4, 7, 2)}, {"mask": "bottom_right", "window": (4, 7), "sink_tokens": 2}),
        ({"window_size_left": 13, "window_size_right": 13}, {"mask": "bottom_right", "window": (13, 13)}),
        ({"mask": "top_left", "sm_scale": 0.5}, {"mask": "top_left", "softmax_scale": 0.5}),
        ({"causal": True, "causal_alignment": "upper_left"}, {"mask": "top_left"}),
        ({"causal": False, "causal_alignment": "top_left"}, {}),
        ({"logits_soft_cap": 30, "deterministic": 1}, {"softcap": 30, "deterministic": True}),
    ],
)
def test_stored_options_in_each_container(load, tmp_path, stored, expected):
    case = sample(**expected)
    assert_same_case(load(case.tensors | stored), case)
    text = {name: str(value) for name, value in stored.items()}
    safetensors.numpy.save_file(case.tensors, tmp_path / "a.safetensors", text | {"format": "pt"})
    assert_same_case(load_case(tmp_path / "a.safetensors"), case)
    (tmp_path / "options.json").write_text(json.dumps(stored))
    load(case.tensors)
    assert_same_case(load_case([tmp_path / "dump.npz", tmp_path / "options.json"]), case)


def test_an_alignment_must_be_known_and_agree_with_the_mask(load):
    with pytest.raises(BadInput, match="top_left or bottom_right"):
        load(sample().tensors | {"causal": True, "causal_alignment": "middle"})
    with pytest.raises(BadInput, match="mask=top_left, and also causal_alignment=bottom_right"):
        load(sample().tensors | {"mask": "top_left", "causal_alignment": "bottom_right"})


def test_where_a_kernel_scales_ds_is_no_option_of_the_problem(load):
    assert [each.kind for each in load(sample().tensors | {"scale_ds": True}).unused] == ["extra"]


def test_options_in_json_lists(tmp_path):
    np.savez(tmp_path / "dump.npz", **sample().tensors)
    (tmp_path / "options.json").write_text('{"window_size": ["2", "1"]}')
    assert load_case(tmp_path).problem.window == (2, 1)
    (tmp_path / "options.json").write_text('{"kwargs": {"block_table": [[0, 1], [2, 3]]}}')
    with pytest.raises(BadInput, match="block_table needs seqlens_k"):
        load_case(tmp_path)


def test_assumptions_and_strangers_are_noted(load):
    case = sample()
    got = load(case.tensors | {"step": 7, "o_ref": case.tensors["o"]})
    for words in ("gives no mask", "1/sqrt(hdim) = 0.353553"):
        assert words in "\n".join(got.notes)
    assert [(each.name, each.kind) for each in got.unused] == [("step", "extra"), ("o_ref", "extra")]
    got = load(case.tensors, mask="top_left", softmax_scale=2.0, pass_="backward")
    assert (got.problem.mask, got.problem.softmax_scale, got.pass_) == ("top_left", 2.0, "backward")
    assert not any("gives no" in note for note in got.notes)


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [
        ({"block_table": [[0], [1]], "seqlens_k": [13, 5]}, NotModelled, "paged KV has no backward"),
        ({"rotary_cos": np.ones((4, 4))}, NotModelled, "rotary"),
        ({"k_cache": np.ones((4, 4)), "cache_seqlens": np.array(1)}, NotModelled, "append-KV"),
        ({"attn_mask": np.eye(11, 13, dtype=bool)}, NotModelled, "attn_mask"),
        ({"dropout_p": 0.1}, BadInput, "rng_state"),
        ({"causal": "yes please"}, BadInput, "causal is"),
        ({"query": np.zeros((2, 11, 4, 8), BF16)}, BadInput, "--map q=q"),
        ({"do": None}, BadInput, "--map do=NAME"),
        ({"lse": np.zeros((2, 4, 10), np.float32)}, BadInput, r"lse has shape \[2, 4, 10\]"),
    ],
)
def test_refusals_name_their_cause(load, extra, error, message):
    with pytest.raises(error, match=message):
        load(sample().tensors | extra)


def test_pass_forward_leaves_gradients_alone(load):
    assert set(load(sample().tensors | {"do": None}, pass_="forward").outputs) == {"o", "lse"}


def test_a_folder_of_npy_files_with_a_common_prefix(tmp_path):
    case = sample()
    for name, x in case.tensors.items():
        np.save(tmp_path / f"layer3_{name.upper()}_step7.npy", x)
    (tmp_path / "README.txt").write_text("the run that failed")
    got = load_case(tmp_path)
    assert_same_case(got, case)
    assert [(each.name, each.kind) for each in got.unused] == [("README.txt", "extra")]


def test_aiters_bin_and_meta(tmp_path):
    case = sample()
    for name, x in case.tensors.items():
        x.tofile(tmp_path / f"{name}.bin")
        (tmp_path / f"{name}.meta").write_text(f"torch.Size({list(x.shape)})\r\ntorch.{x.dtype}\r\n", "utf-8-sig")
    assert_same_case(load_case(tmp_path), case)
    assert_same_case(load_case(tmp_path.iterdir()), case)
    (tmp_path / "q.meta").write_text("__import__('os').getpid()\ntorch.bfloat16\n")
    with pytest.raises(BadInput, match=r"q\.meta holds"):
        load_case(tmp_path)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_raw_files_ask_for_type_and_shape(tmp_path, dtype):
    case = sample(dtype=dtype)
    for name, x in case.tensors.items():
        stored_as("bhsd", x).tofile(tmp_path / f"{name}.bin")
    for hints, message in (
        ({}, "--dtype bf16 or --dtype fp16"),
        ({"dtype": dtype}, "--shape q=1x2x3x4"),
        ({"dtype": dtype, "shapes": RAW_SHAPES[:1]}, "--shape k=1x2x3x4"),
        ({"dtype": dtype, "shapes": ["q=2x4x12x8"]}, "has 768 elements, but the file has 704"),
    ):
        with pytest.raises(BadInput, match=message):
            load_case(tmp_path, parsed_hints(**hints))
    assert_same_case(load_case(tmp_path, parsed_hints(dtype=dtype, shapes=RAW_SHAPES)), case)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_savetxt_keeps_16_bit_values_and_says_what_lse_lost(tmp_path, dtype):
    case = sample(dtype=dtype)
    for name, x in case.tensors.items():
        savetxt(tmp_path / f"{name}_host.txt", stored_as("bhsd", x))
    got = load_case(tmp_path, parsed_hints(shapes=RAW_SHAPES))
    assert_same_case(got, case, but=["lse"])
    assert got.digits == {"lse": Digits(6)}
    assert (got.tensors["lse"] != case.tensors["lse"]).any()
    assert_same_bits(restore_digits(got.tensors["lse"], case.tensors["lse"], Digits(6)), case.tensors["lse"])
    with pytest.raises(BadInput, match=r"lse is an input of the backward pass.*9 digits"):
        load_case(tmp_path, parsed_hints(shapes=RAW_SHAPES, pass_="backward"))


@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16)])
def test_every_finite_16_bit_value_survives_six_digits(tmp_path, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    values = values[np.isfinite(values.astype(np.float32))]
    savetxt(tmp_path / "q.txt", values)
    for name in "kv":
        savetxt(tmp_path / f"{name}.txt", values[:64])
    got = load_case(tmp_path, parsed_hints(shapes=[f"q=1x{len(values) // 64}x1x64", "k=1x1x1x64"], layout="bshd"))
    assert_same_bits(got.tensors["q"].ravel(), values)


@pytest.mark.parametrize(
    ("form", "digits"),
    [("%g", Digits(6)), ("%.7g", Digits(7)), ("%.4e", Digits(5)), ("%f", Digits(7, 6)), ("%.9g", None)],
)
def test_the_digits_that_text_kept(tmp_path, form, digits):
    case = sample("forward")
    np.savez(tmp_path / "inputs.npz", **case.inputs)
    savetxt(tmp_path / "lse.txt", case.tensors["lse"], form)
    got = load_case(tmp_path)
    assert got.digits.get("lse") == digits
    assert printed_alike(got.tensors["lse"], case.tensors["lse"], digits or Digits(9)).all()


def test_a_difference_that_text_can_show_is_not_excused():
    exact = np.array([5.123456, 5.123456, np.inf, -np.inf, 0], np.float32)
    read = np.array([5.12346, 5.12347, np.inf, 3, 1e-30], np.float32)
    assert printed_alike(read, exact, Digits(6)).tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("# q\n\n" + text.replace("\n", " \n\n")).encode("utf-8-sig"),
        lambda text: text.replace("\n", ", ").encode(),
        lambda text: text.replace(".", ",").encode(),
        lambda text: text.replace(".", ",").replace("\n", ";").encode(),
        lambda text: ",".join(f'"{word}"' for word in text.split()).encode(),
    ],
)
def test_text_as_other_programs_write_it(tmp_path, retype):
    case = sample("forward")
    np.savez(tmp_path / "rest.npz", **{name: x for name, x in case.tensors.items() if name != "o"})
    savetxt(tmp_path / "o.txt", case.tensors["o"])
    (tmp_path / "o.txt").write_bytes(retype((tmp_path / "o.txt").read_text()))
    assert_same_case(load_case(tmp_path), case)


def test_text_that_is_no_tensor(tmp_path):
    case = sample("forward")
    np.savez(tmp_path / "inputs.npz", **case.inputs)
    savetxt(tmp_path / "o.txt", case.tensors["o"], "%.2f")
    with pytest.raises(BadInput, match="no bfloat16 values"):
        load_case(tmp_path)
    (tmp_path / "o.txt").write_text("1\n2\nSegmentation fault\n")
    with pytest.raises(BadInput, match="line 3 has 'segmentation'"):
        load_case(tmp_path)
