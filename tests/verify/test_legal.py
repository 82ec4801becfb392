"""Legal orders of the atomic adds to dQ.

Dumps that are not read from golden/ come from the model, and so compare the model with itself.
"""

from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.legal import caught
from fmha_ref.atomics.adds import FLUSHING, KEEPING_SUBNORMALS, PACKED_BF16
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.backends.model import execute
from fmha_ref.files.load import load_case
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.compare import compare
from fmha_ref.verify.legal.addends import Addends
from fmha_ref.workflows.repro.entry import seeded
from tests.support import GOLDEN, words

KERNELS = pytest.mark.parametrize("kernel", ["ck_tile:gfx942", "flash_attn_2:sm90"])


def keep_addend(addends, write):
    if write.add:
        addends.append(write.values[0].copy())


def with_outputs(case, **outputs):
    return replace(case, tensors=case.inputs | outputs)


def flipped(tensor, flat_index):
    tensor = tensor.copy()
    words(tensor).reshape(-1)[flat_index] ^= 1
    return tensor


@pytest.mark.parametrize("path", ["sm90/bwd_bf16_d64_varlen_causal_gqa", "ck-gfx942/ck_both_d64"])
@pytest.mark.parametrize("name", ["o", "lse", "d", "dk", "dv", "dq", "dq_acc"])
def test_one_flipped_bit_fails_and_is_named(path, name):
    case = load_case(GOLDEN / f"{path}.safetensors")  # at most two key tiles, so dQ too is independent of order
    tensor = case.tensors[name]
    at = tensor.size - 7
    found = compare(replace(case, tensors=case.tensors | {name: flipped(tensor, at)}))
    check = found.tensors[name]
    assert (found.verdict, check.unexplained, check.worst_ulps) == ("different", 1, 1)
    assert tuple(check.first.index.values()) == np.unravel_index(at, tensor.shape)


def test_a_forward_fault_is_not_reported_twice():
    case = seeded("ck_tile:gfx942", "both", seqlen_q=40)
    forward = run(replace(case, pass_="forward")).outputs
    forward["lse"] += np.float32(0.25)
    backward = run(replace(case, pass_="backward", tensors=case.tensors | forward)).outputs
    found = compare(with_outputs(case, **forward, **backward))
    assert [name for name, check in found.tensors.items() if check.verdict != "identical"] == ["lse"]


@KERNELS
@pytest.mark.parametrize(("seqlen_k", "method"), [(300, "set"), (768, "set"), (4096, "bound")])
@pytest.mark.parametrize("order", ["descending", 1])
def test_other_orders_are_legal(kernel, seqlen_k, method, order):
    case = seeded(kernel, "backward", heads=2, seqlen_q=40, seqlen_k=seqlen_k)
    found = compare(with_outputs(case, **run(replace(case, kernel=f"{kernel},atomic_order={order}")).outputs))
    assert (found.verdict, found.tensors["dq_acc"].method) == ("legal", method)


@KERNELS
@pytest.mark.parametrize("tiles", [3, 32])
@pytest.mark.parametrize("name", ["dq", "dq_acc"])
def test_losing_one_key_tile_of_one_row_fails(kernel, tiles, name):
    case, addends = seeded(kernel, "backward", seqlen_q=20, seqlen_k=128 * tiles), []
    result = execute(kernel_of(case), case, Settings(), watchers=[partial(keep_addend, addends)])
    assert len(addends) == tiles
    for lost in range(0, tiles, 5):
        total = result.outputs["dq_acc"].copy()
        total[0, 11, 0] = sum(part[11] for n, part in enumerate(addends) if n != lost)
        dump = {"dq_acc": total, "dq": result.kernel.backward.finish_dq(total)}
        check = compare(with_outputs(case, **{name: dump[name]})).tensors[name]
        assert (check.verdict, check.first.index["row"]) == ("different", 11)
        assert check.unexplained >= 60


@pytest.mark.parametrize(("name", "exponent"), [("dq_acc", -22), ("dq", -10)])
def test_the_bound_is_tight_enough_to_catch_a_small_error(name, exponent):
    _, (harmless, small) = caught(name, (-60, exponent))
    assert harmless == 0 and small > 0.999


def test_set_membership_refuses_a_value_between_two_legal_ones():
    case, addends = seeded("ck_tile:gfx942", "backward", seqlen_q=64, seqlen_k=384), []
    execute(kernel_of(case), case, Settings(), watchers=[partial(keep_addend, addends)])
    sums = np.sort([(a + b) + c for a, b, c in permutations(addends)], 0)
    between = np.nextafter(sums[0], np.float32(np.inf))
    gap = (between < sums[-1]) & (between != sums).all(0)
    assert gap.sum() > 10
    total = np.where(gap, between, sums[0])[None, :, None]
    assert compare(with_outputs(case, dq_acc=total)).tensors["dq_acc"].unexplained == gap.sum()


def test_dq_must_follow_from_the_dumps_own_dq_acc():
    case = load_case(GOLDEN / "sm90/bwd_fp16_d64_q130_k300.safetensors")
    assert compare(case).tensors["dq"].verdict == "legal"
    mixed = with_outputs(case, dq=case.tensors["dq"], dq_acc=run(case).outputs["dq_acc"])
    assert compare(mixed).tensors["dq"].verdict == "different"


def test_a_float32_sum_is_no_order_of_16_bit_atomics():
    case = seeded("aiter_v3:gfx950,atomic_bits=16", "backward", seqlen_q=17, seqlen_k=2048, hdim=128)
    wide = run(replace(case, kernel="aiter_v3:gfx950")).outputs["dq_acc"]
    check = compare(with_outputs(case, dq_acc=wide)).tensors["dq_acc"]
    assert check.unexplained >= np.count_nonzero(words(wide) & 0xFFFF) > 0.99 * wide.size


def test_deterministic_mode_allows_no_other_order():
    case = seeded("ck_tile:gfx942,version=2025", "backward", dtype="fp16", seqlen_q=256, seqlen_k=1024)
    other = run(replace(case, kernel=f"{case.kernel},atomic_order=descending")).outputs["dq"]
    assert compare(with_outputs(case, dq=other)).verdict == "legal"
    strict = replace(case, problem=replace(case.problem, deterministic=True))
    assert compare(with_outputs(strict, dq=other)).verdict == "different"


def test_a_repaired_kernels_dq_is_not_legal_for_the_shipped_one():
    kernel = "aiter_v3:gfx1250,dispatch=forced"
    case = seeded(kernel, "backward", seqlen_q=33, seqlen_k=400, hdim=128)
    repaired = run(replace(case, kernel=f"{kernel},addressing=repaired,atomic_order=descending")).outputs["dq_acc"]
    assert compare(with_outputs(case, dq_acc=repaired)).tensors["dq_acc"].unexplained == 64


@given(
    st.sampled_from([FLUSHING, KEEPING_SUBNORMALS, PACKED_BF16]),
    st.integers(3, 40),
    st.integers(-128, 100),
    st.integers(0, 99),
)
def test_the_bound_holds_for_any_order(add, count, exponent, seed):
    rng = np.random.default_rng(seed)
    spread = 2.0 ** rng.integers(-rng.integers(0, 12), 1, (count, 1, 64))
    terms = ((rng.standard_normal((count, 1, 64)) + rng.integers(0, 3)) * spread * 2.0**exponent).astype(
        add.format.dtype
    )
    addends = Addends((1, 64), add)
    for term in terms:
        addends.record(0, term)
    low, high, bounded = addends.interval((np.zeros(64, int), np.arange(64)))
    by_value = np.sort(terms.astype(np.float64), 0).astype(terms.dtype)
    for order in (by_value, by_value[::-1], *(rng.permuted(terms, axis=0) for _ in range(5))):
        total = np.zeros((1, 64), terms.dtype)
        for term in order:
            total = add.add(total, term)
        assert (bounded & (low <= total[0]) & (total[0] <= high)).all()


def test_what_is_kept_does_not_grow_with_the_key_tiles():
    def kept(count):
        addends = Addends((8, 8), FLUSHING)
        for _ in range(count):
            addends.record(0, np.ones((8, 8), np.float32))
        return sum(value.nbytes for value in vars(addends).values() if isinstance(value, np.ndarray))

    assert kept(200) == kept(7) <= kept(3)


def test_nan_equals_nan_and_zeros_differ_by_sign():
    case = seeded("ck_tile:gfx942", "forward", seqlen_q=8, seqlen_k=4, mask="bottom_right")
    case.tensors["q"][0, 7] = np.nan
    o = run(case).outputs["o"]
    words(o)[0, 7] = 0x7FC1
    assert compare(with_outputs(case, o=o)).verdict == "identical"
    o[0, 0, 0, 0] = -0.0  # a row that sees no key
    assert compare(with_outputs(case, o=o)).tensors["o"].unexplained == 1


def test_a_dump_without_outputs_is_an_error():
    with pytest.raises(BadInput, match="nothing to check"):
        compare(seeded("ck_tile:gfx942", "both"))


@KERNELS
@pytest.mark.parametrize("word", [0x0001, 0x8000])
def test_a_row_without_a_gradient_has_no_other_order(kernel, word):
    case = seeded(kernel, "backward", seqlen_q=2, seqlen_k=1024)
    case.tensors["do"][0, 1] = 0
    dq = run(case).outputs["dq"]
    words(dq)[0, 1, 0, 5] = word
    assert compare(with_outputs(case, dq=dq)).tensors["dq"].unexplained == 1
