"""A release of CK is one row. These tests compare the model with itself."""

import contextlib
from collections import defaultdict
from dataclasses import fields, replace

import pytest

from fmha_ref.backends.interface import run
from fmha_ref.families.ck import same_kernel
from fmha_ref.families.ck.releases import CK_2025, RELEASES
from fmha_ref.families.ck.targets import table_of
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows, table_names
from fmha_ref.families.registry import resolve
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.verify.resolve.candidates import Candidate, Candidates, Open
from tests.verify.dumps import dump_of, examined, posed

DISTINCT = tuple(dict.fromkeys(RELEASES.values()))
DETERMINISTIC = {"deterministic": True}


def test_verify_tries_a_new_row(monkeypatch):
    monkeypatch.setitem(RELEASES, "1.4-rc1", replace(CK_2025, name="1.4-rc1", conditional_rescale=True))
    dump = dump_of(posed("ck_tile:gfx942", "forward", hdim=128), "ck_tile:gfx942,version=1.4-rc1")
    found = examined(dump)
    assert found.passed
    assert Spec.parse(found.kernel).options["version"] == "1.4-rc1"


@pytest.mark.parametrize("release", DISTINCT, ids=str)
def test_every_branch_of_a_release_has_tiles(release):
    for table in table_names(release, "forward"):
        assert forward_rows(release, table, "bf16") and forward_rows(release, table, "bf16", splits=2)
        assert backward_rows(release, table_of(table, release, "backward"))


def bits_of(kernel, pass_="forward", **problem):
    outputs = dump_of(posed(f"ck_tile:gfx942,{kernel}", pass_, **problem)).outputs
    return {name: x.tobytes() for name, x in outputs.items()}


def test_a_behaviour_is_an_option_in_any_release():
    same_cast = "bf16_cast=truncate,tile=128x64"
    old, new = (f"version={name},{same_cast}" for name in ("2025", "2026"))
    assert bits_of(old) != bits_of(new)
    assert bits_of(f"{new},rescale=always") == bits_of(old)
    assert bits_of(f"{old},rescale=conditional") == bits_of(new)


def test_each_behaviour_of_a_kernel_that_changes_bits_is_an_option():
    without_bits = {"async_lacks_barrier", "tests_lse_rows"}  # They change notes and counts.
    without_bits.add("prefill_page_sizes")  # It decides which other kernels `verify` can go on to try.
    in_the_kernel = {each.name for each in fields(CK_2025)} - same_kernel._NOT_IN_THE_KERNEL
    assert in_the_kernel - without_bits <= CK_2025.behaviour_options().keys()

    problem = posed(seqlen_q=[0, 33], seqlen_k=[5, 40]).problem
    for word in ("faulty", "right"):
        defects = resolve(f"ck_tile:gfx942,no_queries={word}", problem, "backward").defects
        assert ("no-queries" in {defect.name for defect in defects}) == (word == "faulty")


def test_only_the_persistent_backward_depends_on_the_device():
    def dq(options):
        return bits_of(options, "both", deterministic=True, seqlen_k=1100, seqlen_q=300, hdim=64, dtype="fp16")["dq"]

    assert dq("compute_units=3") != dq("compute_units=300")
    assert dq("compute_units=3,persistent=false") == dq("compute_units=300,persistent=false")


@pytest.mark.parametrize("family", ["ck_tile", "aiter"])
def test_a_resolved_spec_names_a_behaviour_that_was_stated(family):
    problem = posed(dtype="fp16").problem
    assert "rescale" not in resolve(f"{family}:gfx942", problem, "forward").spec.options
    kernel = resolve(f"{family}:gfx942,rescale=always", problem, "forward")
    assert kernel.spec.options["rescale"] == "always"
    assert kernel.forward.softmax.rescale_threshold is None
    with pytest.raises(BadInput, match=r"rescale=never is not valid .* always, conditional"):
        resolve(f"{family}:gfx942,rescale=never", posed(hdim=128).problem, "forward")  # AITER takes its assembly.


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_row_sum_is_found_unless_the_fusing_is_stated(strict):
    case = posed("ck_tile:gfx950", "forward", dtype="mxfp8")
    dump = dump_of(case, "ck_tile:gfx950,row_sum_fma=true")
    found = examined(dump, strict=strict)
    assert found.passed
    assert Spec.parse(found.kernel).options["row_sum_fma"] == "true"

    found = examined(replace(dump, kernel=str(resolve(case.kernel, case.problem, "forward"))), strict=strict)
    assert not found.passed
    assert "row_sum_fma=true" in found.identified


PROBLEMS = {
    "head dim 64": ("gfx942", "both", {"hdim": 64, "mask": "bottom_right"}),
    "head dim 192, which some builds lack": ("gfx950", "forward", {"hdim": 192}),
    "deterministic groups": (
        "gfx950",
        "both",
        {"seqlen_q": [40, 9], "seqlen_k": [300, 70], "hdim": 96} | DETERMINISTIC,
    ),
}


def dumps_by_release(arch, pass_, problem):
    """The case under a spec that states no release, and its dump from each release that has a kernel for it."""
    case = posed(f"ck_tile:{arch}", pass_, **problem)
    for release in DISTINCT:
        with contextlib.suppress(NoKernel):
            yield f"ck_tile:{arch},version={release.name}", dump_of(case, f"ck_tile:{arch},version={release.name}")


@pytest.mark.parametrize("name", PROBLEMS)
def test_verify_passes_a_dump_from_any_release_and_gives_a_spec_to_pin(name):
    dumps = dict(dumps_by_release(*PROBLEMS[name]))
    assert len(dumps) >= len(DISTINCT) - 2  # The examples' builds have no deterministic backward.
    different = {tuple(x.tobytes() for x in dump.outputs.values()): (spec, dump) for spec, dump in dumps.items()}
    assert len(different) > 2
    for spec, dump in different.values():
        found = examined(dump)
        assert found.passed, spec
        assert examined(replace(dump, kernel=found.kernel), strict=True).passed, spec


@pytest.mark.parametrize(
    ("built", "problem"),
    [
        ("gfx950,version=2025,pipeline=qr_async", {"seqlen_q": 20, "hdim": 128}),
        ("gfx942,version=1.4.0,splits=4", {"hdim": 64, "sink_logits": True, "mask": "bottom_right", "window": (8, 0)}),
        ("gfx90a,version=flash-attn-main,compute_units=110", {"heads": 108, "kv_heads": 1, "seqlen_q": 8, "hdim": 128}),
    ],
)
def test_verify_finds_a_release_that_only_a_variant_tells_from_another(built, problem):
    case = posed(f"ck_tile:{built.partition(',')[0]}", "forward", **problem)
    assert examined(dump_of(case, f"ck_tile:{built}")).passed


@pytest.mark.parametrize(
    ("stated", "built", "problem"),
    [
        ("version=2026", "optdim=32+64+128+256", {"hdim": 192}),
        ("version=flash-attn-main", "optdim=all", {"hdim": 192}),
        ("version=2026.01", "receipt=0", {"hdim": 64} | DETERMINISTIC),
    ],
)
def test_verify_finds_the_generators_flags_unless_they_are_stated(stated, built, problem):
    case = posed(f"ck_tile:gfx950,{stated}", **problem)
    dump = dump_of(case, f"{case.kernel},{built}")
    found = examined(dump)
    assert found.passed
    assert built in found.kernel.split(",")
    if "optdim" in built:
        other = "all" if "32" in built else "32+64+128+256"
        assert not examined(replace(dump, kernel=f"{case.kernel},optdim={other}")).passed


@pytest.mark.parametrize(
    ("arch", "pass_", "problem"),
    [
        *PROBLEMS.values(),
        ("gfx942", "both", {"seqlen_q": [0, 33], "seqlen_k": [5, 40], "hdim": 128, "dtype": "fp16"}),
        ("gfx942", "forward", {"hdim": 128, "dtype": "fp8"}),
        ("gfx942", "forward", {"hdim": 64, "mask": "bottom_right", "window": (20, 0), "sink_tokens": 4}),
        ("gfx950", "both", {"seqlen_q": 20, "hdim": 64, "bias": (1, 1)}),
    ],
)
def test_releases_that_are_tried_once_give_the_same_result(arch, pass_, problem):
    case = posed(f"ck_tile:{arch}", pass_, **problem)
    candidates = Candidates(case, Open.UNSTATED)
    results = defaultdict(list)
    for spec, dump in dumps_by_release(arch, pass_, problem):
        candidate = Candidate(Spec.parse(spec), case.problem.deterministic)
        outputs = {name: tensor.tobytes() for name, tensor in dump.outputs.items()}
        results[candidates.identity(candidate)].append((outputs, candidates.kernel(candidate).defects))
    assert all(result == same[0] for same in results.values() for result in same)
    assert len(results) < sum(map(len, results.values()))


@pytest.mark.parametrize(
    ("seqlen_q", "places"),
    [(40, {"dq_acc": Place(strides=(0, 2**31, 64, 2560, 1))}), (0, {})],
    ids=["a batch stride of 2^31", "no queries"],
)
def test_releases_that_differ_in_dq_acc_are_both_tried_where_it_strays(seqlen_q, places):
    case = posed("ck_tile:gfx942", "backward", batch=2, heads=2, seqlen_q=seqlen_q, seqlen_k=40)
    case = replace(case, placement=Placement(places))
    candidates = Candidates(case, Open.UNSTATED)
    specs = [f"ck_tile:gfx942,version={name}" for name in ("aiter-0.1.10", "aiter-0.1.10.post1")]
    earlier, later = (run(replace(case, kernel=spec)).memory.faults for spec in specs)
    assert {fault.key for fault in earlier} > {fault.key for fault in later}
    assert len({candidates.identity(Candidate(Spec.parse(spec), False)) for spec in specs}) == 2


def test_a_failing_dump_resolves_no_kernel_twice_and_no_fusing_that_it_lacks(monkeypatch):
    dump = dump_of(posed("ck_tile:gfx942,version=2025", "forward", seqlen_q=40, seqlen_k=100, hdim=64))
    dump.tensors["o"][0, 3, 0, 5] += 1
    resolved = []

    def recording(spec, problem, *arguments):
        if problem == dump.problem:
            resolved.append(spec)
        return resolve(spec, problem, *arguments)

    monkeypatch.setattr("fmha_ref.families.registry.resolve", recording)
    assert examined(replace(dump, kernel="ck_tile:gfx942")).verdict == "different"
    fused = [spec for spec in resolved if "row_sum_fma" in spec.options]
    assert {spec.options.get("version", "2026") for spec in fused} == {"2026"}
    assert len(set(map(str, fused))) == len(fused)


def test_a_plain_forward_has_one_start_for_each_rescale_and_cast():
    starts = Candidates(posed("ck_tile:gfx942", "forward", hdim=64), Open.UNSTATED).starts()
    assert len(list(starts)) == 2 * 3
