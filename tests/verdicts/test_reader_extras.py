"""What a dump holds beside its tensors: the call's options bind, other things do not, and each flag given works."""

import re
import shlex

import ml_dtypes
import numpy as np
import pytest

from fmha_ref import BadInput, NotModelled
from fmha_ref.files.load import Hints, load_case
from fmha_ref.problem.case import unsettled_message
from tests.verdicts.dumps import CK, right_dump, save_folder, save_pt

pytestmark = pytest.mark.usefixtures("no_diagnosis")

RNG = np.random.default_rng(0)
TWO_DOCUMENTS = np.repeat([[0, 1]], 20, axis=1)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def like_o(*shape):
    return floats(*shape).astype(right_dump(pass_="forward")["o"].dtype)


def first_name(extras):
    return next(iter(extras))


@pytest.fixture
def save(tmp_path):
    """A right forward dump of q [1, 40, 2, 64], with more entries."""
    return lambda extras, **shape: save_pt(tmp_path / "dump", right_dump(pass_="forward", **shape) | extras)


def unsettled(case):
    return {each.name: each.kind for each in case.unused if each.kind != "extra"}


def printed_ignore(message):
    (flag,) = re.findall(r"--ignore .*", message)
    return shlex.split(flag)


@pytest.mark.parametrize(
    "extras",
    [
        {"lora": {"r": 8, "scaling": 2.0, "dropout": 0.1}},
        {"cudnn": {"deterministic": True}},
        {"model": {"weight": floats(8, 8), "bias": floats(8)}},
        {"state_dict": {"h.0.attn.bias": floats(1, 1, 40, 40), "out.weight": floats(40, 128)}},
        {"o_proj.bias": floats(128)},
        {"fc": {"bias": floats(8)}},
        {"weight": floats(8, 8), "bias": floats(8)},
        {"generation_config": {"temperature": 0.7}},
        {"config": {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 28}},
        {"config": {"hidden_dropout": 0.1, "resid_pdrop": 0.1, "bias": True, "mask_token_id": 4}},
        {name: like_o(1, 40, 128) for name in ("hidden_states", "x", "input", "residual")},
        {"attention_mask": np.ones((1, 40), np.int64), "attn_mask": np.zeros((40, 40), np.float32)},
        {"doc_ids": np.zeros((1, 40), np.int64), "position_ids": np.arange(40)[None]},
        {"local_rank": 3, "local_batch_size": 4, "python": "/usr/local/bin/python", "mode": "non_causal"},
        {"dk": 64, "d": 64, "output": "a.pt", "errors": {"dq": 0.01}},
    ],
    ids=first_name,
)
def test_what_is_not_the_calls_is_harmless(save, extras):
    plain = load_case(save({}))
    case = load_case(save(extras))
    assert (case.problem, case.unstated, unsettled(case)) == (plain.problem, plain.unstated, {})
    assert case.unused


@pytest.mark.parametrize("holder", ["kwargs", "attn_config", "meta", "config", "model_args", "whatever"])
def test_a_nested_option_binds_and_is_named(save, holder):
    case = load_case(save({holder: {"sm_scale": 0.5}}))
    assert case.problem.softmax_scale == 0.5
    assert f"read the dump's {holder}.sm_scale as softmax_scale" in case.notes


def test_the_dict_of_q_is_the_calls_whatever_its_name(tmp_path, save):
    saved = save_pt(tmp_path / "nested", {"model": right_dump(pass_="forward") | {"scale": 0.5}})
    assert load_case(saved).problem.softmax_scale == 0.5
    mapped = load_case(save({"lora": {"scaling": 2.0}}), Hints(names={"scale": "lora.scaling"}))
    assert mapped.problem.softmax_scale == 2


def test_an_unclear_option_neither_fails_nor_passes_a_kernel_without_it(fmha, save):
    def verify(extras, *flags, **shape):
        return fmha("verify", save(extras, **shape), "--kernel", CK, "--strict", *flags)

    extras = {"config": {"scale": 2.0, "causal": True, "sliding_window": 8}, "chunk": 16}
    done = verify(extras, mask="bottom_right")
    assert (done.status, printed_ignore(done.err)) == (2, ["--ignore", "config.scale,config.sliding_window,chunk"])
    assert verify(extras, *printed_ignore(done.err), mask="bottom_right").status == 0
    assert verify({"config": {"scale": 2.0}}, softmax_scale=2.0).status == 0
    assert verify({"config": {"scale": 2.0}}, softmax_scale=0.5).status == 1
    assert verify({"kwargs": {"scale": 2.0}}).status == 1


@pytest.mark.parametrize(
    "config",
    [
        {"dropout": 0.1},
        {"scale": "auto"},
        {"window": 7},
        {"softcap": -1.0},
        {"max_seqlen": 8},
        {"bias": like_o(8, 8)},
        {"mask": np.eye(40, dtype=bool)},
        {"rotary_dim": 32},
        {"dtype": "fp16"},
    ],
    ids=first_name,
)
def test_an_error_names_the_users_entry(save, config):
    saved = save({"config": config})
    with pytest.raises((BadInput, NotModelled)) as raised:
        load_case(saved)
    name = f"config.{first_name(config)}"
    assert printed_ignore(str(raised.value)) == ["--ignore", name]
    assert load_case(saved, Hints(ignore=(name,))).ignored == (name,)


@pytest.mark.parametrize(
    ("extras", "agreeing"),
    [
        ({"attn_type": "causal"}, {"causal": True}),
        ({"mode": "causal"}, {"causal": True}),
        ({"attention_type": "sliding"}, {"window_size": (7, 0)}),
        ({"layer_type": "sliding_attention"}, {"sliding_window": 4096}),
        ({"local_size": 8}, {"window_size": (7, 0)}),
        ({"doc_ids": TWO_DOCUMENTS}, None),
        ({"document_ids": TWO_DOCUMENTS.astype(np.int32)}, None),
        ({"pos_emb": "alibi"}, None),
        ({"pattern": "block_sparse"}, None),
    ],
    ids=lambda extras: extras and first_name(extras),
)
def test_an_option_that_the_problem_lacks(save, extras, agreeing):
    assert unsettled(load_case(save(extras))) == {first_name(extras): "option"}
    if agreeing:
        assert unsettled(load_case(save(extras | agreeing))) == {}


@pytest.mark.parametrize(("file", "sign"), [("config.yaml", ":"), ("run.toml", " ="), ("args.txt", "=")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_options_in_a_file_that_is_not_read(tmp_path, file, sign, encoding):
    folder = save_folder(tmp_path / "dump", right_dump(pass_="forward"))
    (folder / file).write_text(f"lr{sign} 0.1\nscale{sign} 0.125\n  causal{sign} true  # a decoder\n", encoding)
    assert unsettled(load_case(folder)) == {file: "option"}
    assert unsettled(load_case(folder, Hints(causal=True))) == {}
    assert unsettled(load_case(folder, Hints(ignore=(file,)))) == {}


@pytest.mark.parametrize("value", [float("nan"), "failed", [], floats(1, 40, 2, 64).tolist()], ids=type)
def test_an_output_that_is_no_tensor(tmp_path, value):
    dump = right_dump(pass_="forward")
    del dump["o"]
    (found,) = load_case(save_pt(tmp_path / "dump", dump | {"out": value})).unused
    assert (found.name, found.kind, "--map" in unsettled_message([found])) == ("out", "output", False)


@pytest.mark.parametrize("output", [{}, {"out_ref": like_o(1, 40, 2, 64)}])
def test_one_message_names_all(fmha, save, output):
    extras = {"mode": "causal", "chunk size, max": 16, "qk_scale": 0.5} | output
    done = fmha("verify", save(extras), "--kernel", CK)
    assert done.status == 2
    assert all(name in done.err for name in extras)
    assert fmha("verify", save(extras), "--kernel", CK, *printed_ignore(done.err)).status == 0


@pytest.mark.parametrize(
    ("extras", "meanings"),
    [
        ({"qk_scale": 0.125}, ["softmax_scale"]),
        ({"tanh_cap": 30.0}, ["softcap"]),
        ({"local_size": 8}, ["sliding_window"]),
        ({"use_causal_mask": True}, ["causal"]),
        ({"mode": "causal"}, ["mask"]),
        ({"table": like_o(1, 2, 40, 40)}, ["bias"]),
        ({"out_ref": like_o(1, 40, 2, 64)}, ["o"]),
        ({"use_alibi": True}, []),
        ({"mode": "sliding"}, []),
        ({"attention_chunk_size": 16}, []),
        ({"attn_dropout": 0.1}, []),  # it would need a seed
        ({"out_fp32": floats(1, 40, 2, 64)}, []),
        ({"probs": like_o(1, 2, 40, 128)}, []),  # as large as dk and dv together
        ({"dq_ck": like_o(1, 40, 2, 64)}, []),  # there is no do
    ],
    ids=lambda each: first_name(each) if isinstance(each, dict) else "",
)
def test_only_a_mapping_that_works_is_offered(save, extras, meanings):
    saved = save(extras)
    (found,) = load_case(saved).unused
    assert printed_ignore(unsettled_message([found])) == ["--ignore", found.name]
    assert re.findall(r"--map (\w+)=", unsettled_message([found])) == meanings
    for ours in meanings:
        assert unsettled(load_case(saved, Hints(names={ours: found.name}))) == {}


def test_a_bf16_mask_in_an_npz_file(tmp_path):
    """numpy stores bf16 as two plain bytes, so the mask cannot be shown to hide nothing."""
    path = tmp_path / "dump.npz"
    dump = {name: np.asarray(x, np.float32) for name, x in right_dump(pass_="forward").items() if name in "qkvo"}
    np.savez(path, **dump, attn_mask=np.ones((40, 40), ml_dtypes.bfloat16))
    with pytest.raises(NotModelled, match="--ignore attn_mask"):
        load_case(path, Hints(dtype="bf16"))
