"""Every spec that `generic` takes is right attention, and its options are what the reference says."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref import parts
from fmha_ref.arith.gpus import GPUS
from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.generic.options import options_of
from fmha_ref.families.generic.orders import SumOrder, product_order
from fmha_ref.families.generic.presets import PRESETS
from fmha_ref.families.registry import resolve
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.accuracy import Float64Reference
from tests.recordings.digests import hide_rows
from tests.support import ROOT, assert_same_bits
from tests.verify.dumps import ONE_THREAD, dump_of, examined, posed

WINDOW = {"mask": "bottom_right", "window": (40, 5)}
BOTH = [
    {},
    {"mask": "top_left"},
    {"mask": "bottom_right", "seqlen_q": 200, "seqlen_k": 90},
    {"mask": "bottom_right", "heads": 4, "kv_heads": 2},
    WINDOW,
    {"bias": True},
    {"sink_logits": True, "mask": "bottom_right", "seqlen_q": 170},
    {"seqlen_q": [70, 0, 1, 33], "seqlen_k": [140, 9, 1, 0], "mask": "bottom_right"},
    {"hdim": 40, "hdim_v": 24},
]
FORWARD = [{"softcap": 3.0}, WINDOW | {"sink_tokens": 20}, {"dtype": "fp8"}]


def drawn_case(seed):
    """A random value for a third of the options, on a random GPU."""
    rng = random.Random(seed)
    problems = BOTH + FORWARD
    problem = {"seqlen_q": 70, "seqlen_k": 150, "hdim": 32, "dtype": rng.choice(["bf16", "fp16"])}
    problem |= problems[seed % len(problems)]
    arch = rng.choice(["sm90", "gfx942", "gfx950", "gfx1201"])
    while True:
        options = {
            name: rng.choice(each.values) for name, each in options_of(GPUS[arch]).items() if rng.random() < 1 / 3
        }
        spec = f"generic:{arch}" + "".join(f",{name}={value}" for name, value in options.items())
        case = posed(spec, "both" if seed % len(problems) < len(BOTH) else "forward", **problem)
        try:
            resolve(spec, case.problem, case.pass_)
        except NotModelled:  # two of the options exclude each other
            continue
        return case


def assert_right_attention(case):
    dump = run(case, "model", ONE_THREAD).to_case()
    accuracy = Float64Reference(dump, whole=True).measure(dump.outputs)
    limit = 0.06 if dump.problem.dtype == "fp8" else 0.02
    assert accuracy.verdict == "close", f"{dump.kernel}\n{accuracy}"
    assert max(each.relative_l2 for each in accuracy.tensors.values()) < limit, f"{dump.kernel}\n{accuracy}"


@pytest.mark.parametrize("part", range(4))
def test_every_spec_is_right_attention(part):
    for seed in range(part, 120, 4):
        assert_right_attention(drawn_case(seed))


@pytest.mark.parametrize(
    "choices",
    [
        "splits=7,merge=undivided,merge_l_fma=16,lse_base=2",
        "splits=3,split_keys=even,merge=undivided,log2e_at=exponent,v_descale=reciprocal",
        "split_keys=25,merge=shares,split_o=cast,rescale=difference,row_sum_type=narrow,row_sum=4x4.near.far",
        "splits=4,split_keys=even,merge_fma=even_columns,walk=masked_first",
        "walk=prefix_first,block_m=32",
    ],
)
def test_the_choices_of_serving_kernels_are_right_attention_on_any_problem(choices):
    for problem in [*BOTH, *FORWARD, WINDOW | {"sink_logits": True, "page_size": 16}]:
        shape = {"seqlen_q": 70, "seqlen_k": 150, "hdim": 32} | problem
        assert_right_attention(posed(f"generic:gfx942,{choices}", "forward", **shape))


@pytest.mark.parametrize("seed", range(0, 36, 3))
def test_a_part_of_a_problem_has_the_bits_of_the_whole_on_any_threads(seed):
    case = drawn_case(seed)
    whole = run(case, "model", ONE_THREAD).outputs
    part = replace(case, selection=Selection(rows=(0, 17, 18, 69)))
    for name, x in run(part, "model", Settings(threads=2)).outputs.items():
        covered = np.broadcast_to(part.covered(name, x), x.shape)
        assert_same_bits(x[covered], whole[name][covered], name)


@pytest.mark.parametrize("arch", GPUS)
def test_every_gpu_has_the_family(arch):
    kernel = resolve(f"generic:{arch}", make_problem(), "both")
    assert resolve(kernel.spec, make_problem(), "both").spec == kernel.spec


def test_orders_of_sums():
    assert SumOrder.parse("row_sum", "2x2.chain.far").tree(8) == ((0, 1, 4, 5), (2, 3, 6, 7))
    assert SumOrder.parse("row_sum", "4x1.chain.far").tree(4) == ((0, 2), (1, 3))
    assert SumOrder.parse("row_sum", "4x1.chain.far").tree(3) == ((0, 2), 1)
    assert SumOrder.parse("row_sum", "1x1.packed.far").tree(8) == (((0, 2), (4, 6)), ((1, 3), (5, 7)))
    assert SumOrder.parse("row_sum", "1x1.pairs.far").tree(5) == ((0, 1), (2, 3), 4)
    assert SumOrder.parse("row_sum", "2x1.chain.near/2x4.far").tree(8) == (((0, 2), (1, 3)), ((4, 6), (5, 7)))
    assert product_order("qk_order", "2x2x2") == (0, 1, 4, 5, 2, 3, 6, 7)


def leaves(tree):
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, tuple) else [tree]


@pytest.mark.parametrize("arch", ["sm90", "gfx942", "gfx1100"])
def test_no_order_drops_or_repeats_a_term(arch):
    options = options_of(GPUS[arch])
    for text in options["row_sum"].values + options["d_sum"].values:
        for count in (1, 16, 40, 112):
            assert sorted(leaves(SumOrder.parse("row_sum", text).tree(count))) == list(range(count)), text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("block_n=50", "a multiple of 16"),
        ("walk=up", "use one of ascending"),
        ("row_sum=4x2", "LANESxRUN.JOIN.JOIN"),
        ("pv_order=3x3x3", "natural or AxBxC"),
        ("blockn=64", "Did you mean block_n"),
        ("preset=cudn", "use one of cudnn"),
        ("bwd_block_m=1", "a multiple of 16"),
        ("parts=nobodys", "is not registered"),
    ],
)
def test_a_bad_option_is_named(option, message):
    with pytest.raises(BadInput, match=message):
        resolve(f"generic:sm90,{option}", make_problem(), "forward")


@pytest.mark.parametrize(
    ("spec", "problem", "message"),
    [
        ("generic:sm90", {"alibi": True}, "alibi"),
        ("generic:sm90", {"dropout_p": 0.1}, "dropout"),
        ("generic:gfx950", {"dtype": "mxfp8"}, "mxfp8"),
        ("generic:sm90", {"softmax_scale": -1}, "softmax_scale"),
        ("generic:sm90,unfused_keys=64", {}, "a tile has 64 keys"),
        ("generic:gfx942,preset=cudnn", {}, "sm90 only"),
    ],
)
def test_what_it_lacks_is_refused(spec, problem, message):
    with pytest.raises(NotModelled, match=message):
        resolve(spec, make_problem(**problem), "forward")


def test_the_reference_names_every_option_and_every_word_that_one_takes():
    page = set(re.findall(r"`([^`]+)`", (ROOT / "docs" / "reference" / "generic.md").read_text()))
    options = options_of(GPUS["gfx950"])
    words = {value for option in options.values() for value in option.values if not re.match(r"\d", value)}
    assert {*options, *PRESETS, *words} - page == {"false"}


def test_a_replaced_part_changes_the_bits_and_leaves_the_other_options_open():
    def rounds_l(kernel):
        epilogue = replace(kernel.epilogue, reciprocal=lambda total: 1 / parts.Cast(parts.FP16).round(total))
        return replace(kernel, epilogue=epilogue)

    parts.register("rounds_l", forward=rounds_l)
    case = posed("generic:sm90,parts=rounds_l", "forward", seqlen_q=64, hdim=32)
    dump = dump_of(case, f"{case.kernel},block_n=32")
    found = examined(dump)
    assert found.passed and "block_n=32" in found.pin and "parts=rounds_l" in found.pin
    assert not examined(replace(dump, kernel="generic:sm90,block_n=32"), strict=True).passed


def test_a_function_that_returns_no_kernel_is_named():
    parts.register("forgets", backward=lambda kernel: None)
    with pytest.raises(BadInput, match="parts=forgets must return a Backward, not NoneType"):
        resolve("generic:sm90,parts=forgets", make_problem(), "both")


def test_it_says_that_it_knows_no_addresses():
    q = np.ones((1, 20, 1, 16), np.float16)
    result = fmha_ref.forward(q, q, q, kernel="generic:gfx942")
    assert not result.memory.checked and "No access is checked" in str(result.memory)
    assert any("knows no addresses" in note for note in fmha_ref.check(result).notes)
    with pytest.raises(NotModelled, match="knows no addresses"):
        fmha_ref.sanitize(kernel="generic:gfx942", seqlen_q=20)
    with pytest.raises(NotModelled, match="knows no addresses"):
        fmha_ref.forward(q, q, q, kernel="generic:gfx942", memory={"o": {"size": 64}})


def test_more_sink_tokens_than_keys_let_no_padded_key_in():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 1, 16)).astype(np.float16)
    options = {"kernel": "generic:gfx942", "window": (8, 8)}
    assert_same_bits(fmha_ref.forward(q, k, v, sink_tokens=4, **options).o, fmha_ref.forward(q, k, v, **options).o, "o")


@pytest.mark.parametrize("fusing", ["score", "none", "lse"])
@pytest.mark.parametrize("empty_lse", ["-inf", "inf", "0"])
def test_a_row_that_its_bias_hides_adds_nothing_to_a_gradient(fusing, empty_lse):
    case = hide_rows(posed(f"generic:gfx942,bwd_exponent_fma={fusing},empty_lse={empty_lse}", bias=True, seqlen_q=20))
    outputs = run(case, "model", ONE_THREAD).outputs
    assert all(np.isfinite(outputs[name].astype(np.float32)).all() for name in ("dq", "dk", "dv"))


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
@pytest.mark.parametrize("sink", ["first", "last", "max_first"])
@pytest.mark.parametrize("logit", [100, 1e4])
def test_a_sink_that_outweighs_every_key_does_not_overflow(arch, sink, logit):
    q = np.ones((1, 4, 1, 16), np.float16)
    result = fmha_ref.forward(q, q, q, kernel=f"generic:{arch},sink={sink}", sink=np.float32([logit]))
    assert not result.o.any() and np.allclose(result.lse, logit)
