"""Real CK and AITER machine code on the emulator, against recorded cases and against the models."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.atomics.report import HAZARDS
from fmha_ref.backends.emulator_switches import read_switches
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.plans.planner import find_stages
from fmha_ref.families.plans.sources import Sources
from fmha_ref.files.case_file import read_case
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.program import decode
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.bits import differs
from fmha_ref.workflows.recipe import Recipe
from tests.families.aiter_objects import hsa_of, sources_of
from tests.gpu.emulator_matrix import QUICK, VARIANTS, Variant
from tests.gpu.emulator_support import needs_decoder
from tests.support import GOLDEN

pytestmark = pytest.mark.kernels
wide = pytest.mark.wide
AITER = "aiter_v3:gfx942,version=2025"
REUSE_LDS_WITHOUT_A_BARRIER = ("aiter-gfx950/*", "aiter-gfx1250/bwd_*", "aiter-gfx1250/fwd_*_causal.*", "mx/aiter_*")
LACK_A_BARRIER = re.compile(r"fwd_d(96|192)_.*_qr_async_vr|bwd_.*_pd\w*1\w*_bias_")


@pytest.fixture(autouse=True)
def _extra():
    needs_decoder("gfx942")


def differences(case, got, expected):
    """By tensor, where there are any."""
    covered = {name: case.selection.covered(case.problem, name, x.shape) for name, x in expected.items()}
    counts = {name: int((differs(got[name], x) & covered[name]).sum()) for name, x in expected.items()}
    return {name: count for name, count in counts.items() if count}


def recorded_cases():
    files = [*sorted(GOLDEN.glob("ck-*/*")), *sorted(GOLDEN.glob("aiter-*/*")), *sorted(GOLDEN.glob("mx/aiter*"))]
    for file in files:
        quick = file.name.startswith("varlen") or (file.parent.name[:2] != "ck" and "2025" not in file.name)
        yield pytest.param(file, id=f"{file.parent.name}/{file.stem}", marks=() if quick else wide)


@pytest.mark.parametrize("file", list(recorded_cases()))
def test_machine_code_reproduces_a_recorded_case(file):
    case = read_case(file)
    sources = sources_of(2025 if "version=2025" in case.kernel else 2026)
    needs_decoder(kernel_of(case).spec.arch)
    result = run(case, "emulator", Settings(sources=sources))
    assert not differences(case, result.outputs, case.outputs)
    assert not [note for note in result.notes if "unlike the spec" in note]
    racy = any(file.match(pattern) for pattern in REUSE_LDS_WITHOUT_A_BARRIER)
    main_stage = "forward" if case.pass_ == "forward" else "dq_dk_dv"
    races = [(race.tensor, race.stage) for race in result.memory.find("race")]
    assert races == ([("LDS", main_stage)] if racy else [])


def inexact_loads(result):
    """By tensor and stage, where the model counts loads without effect otherwise than machine code makes them."""
    forward, backward = (
        pass_kernel and pass_kernel.instance for pass_kernel in map(result.kernel.passes.get, ("forward", "backward"))
    )
    found = set()
    if forward and (forward.pipeline, forward.hdim_q) == ("qr_async", 32):  # each half of K is loaded 32 wide
        found.add(("k", "forward"))
    if forward and forward.bm0 == 16 and forward.bk0 < forward.hdim_q:  # it prefetches only half of K's columns
        found.add(("k", "forward"))
    if forward and forward.table.startswith("gfx11"):  # both half waves load each element
        found.add(("q", "forward"))
    if backward and backward.short_q:  # it loads the rows once, where the model does for each key tile
        found |= {(name, "dq_dk_dv") for name in ("q", "do", "lse", "d")}
    return found


def summary(result):
    """Only machine code shows a race, and only the model knows which element an access was meant for.

    The backward's d96 tile leaves lanes spare, and they repeat part of the next row, which the model does not count.
    """
    report, pass_kernel = result.memory, result.kernel.passes.get("backward")
    if pass_kernel and pass_kernel.instance.hdim == 96:
        stopped = {
            kind: tuple(finding for finding in getattr(report, kind) if finding.stage != "convert_dq")
            for kind in ("dropped", "zero_filled")
        }
        report = replace(report, **stopped, highest_byte=report.highest_byte | {"k": None, "v": None})
    unshared = {
        (kind, *place) for place in inexact_loads(result) for kind in ("zero_filled", "neighbour_read", "padding")
    }
    shared = [
        finding
        for finding in report.findings
        if finding.kind not in (*HAZARDS, "misplaced_read")
        and (finding.kind, finding.tensor, finding.stage) not in unshared
    ]
    counts = {(finding.kind, finding.tensor, finding.stage): finding.count for finding in shared}
    return counts, [finding.bytes for finding in shared if finding in report.faults], report.highest_byte


def assert_model_equals_machine_code(case):
    emulated, modelled = run(case, "emulator"), run(case, "model")
    assert not differences(case, emulated.outputs, modelled.outputs), case.problem
    assert summary(emulated) == summary(modelled), case.problem
    return emulated


@pytest.mark.parametrize("recipe", QUICK.recipes(6), ids=lambda recipe: str(recipe.seed))
def test_ck_model_equals_machine_code(recipe):
    assert not assert_model_equals_machine_code(recipe.case()).memory.faults


@wide
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_ck_model_equals_machine_code_on_twenty_shapes(variant):
    for recipe in variant.recipes(20):
        emulated = assert_model_equals_machine_code(recipe.case())
        races = emulated.memory.find("race")
        assert all(
            LACK_A_BARRIER.search(emulated.kernel.instances["forward" if race.stage == "forward" else "backward"])
            for race in races
        )


@pytest.mark.parametrize("order", ["descending", "7"])
def test_the_order_of_atomics_is_the_spec_s(order):
    recipe = QUICK.recipe(seqlen_k=[600, 400])
    ascending = run(recipe.case(), "emulator", Settings(threads=3))
    ordered = assert_model_equals_machine_code(replace(recipe, kernel=f"{recipe.kernel},atomic_order={order}").case())
    assert "dq_acc" in differences(recipe.case(), ordered.outputs, ascending.outputs)


def test_a_selection_runs_only_its_workgroups():
    recipe = replace(
        QUICK.recipe(seqlen_q=[33, 600], heads=2), pass_="forward", selection=Selection((1,), (1,), (130,))
    )
    emulated = run(recipe.case(), "emulator")
    assert not differences(recipe.case(), emulated.outputs, run(recipe.case(), "model").outputs)
    assert emulated.outputs["lse"][1, 33 + 130] != 0 == emulated.outputs["lse"][1, 33 + 300]


def test_one_workgroup_of_a_huge_launch():
    case = Recipe(make_problem(heads=1, seqlen_q=2**17, seqlen_k=64, hdim=128), "forward", AITER).case()
    lse = run(case, "emulator", Settings(workgroup=(300, 0, 0))).outputs["lse"]
    assert np.flatnonzero(lse).tolist() == list(range(300 * 256, 301 * 256))


def in_both_wave_orders(case):
    return (
        run(case, "emulator", Settings(emulator=EmulatorSettings(waves=waves))) for waves in ("lockstep", "to_barrier")
    )


@pytest.mark.parametrize(("arch", "racy"), [("gfx942", False), pytest.param("gfx950", True, marks=wide)])
def test_aiter_s_forward_has_a_race_just_where_the_wave_order_matters(arch, racy):
    problem = make_problem(heads=1, seqlen_q=600, hdim=128, mask="bottom_right")
    case = Recipe(problem, "forward", f"aiter_v3:{arch},version=2025").case()
    lockstep, apart = in_both_wave_orders(case)
    assert not differences(case, lockstep.outputs, run(case, "model").outputs)
    assert bool(lockstep.memory.find("race")) == bool(differences(case, apart.outputs, lockstep.outputs)) == racy


def test_the_wheel_s_d96_forward_lacks_a_barrier():
    case = Variant("", "gfx942", "forward", {"hdim": 96}).recipe().case()
    lockstep, apart = in_both_wave_orders(case)
    assert not differences(case, lockstep.outputs, run(case, "model").outputs)
    assert differences(case, apart.outputs, lockstep.outputs)
    for result in (lockstep, apart):
        (race,) = result.memory.faults
        assert (race.kind, race.stage) == ("race", "forward")
        assert "ds_write" in race.instruction
        assert "ds_read" in race.instruction


@wide
@pytest.mark.parametrize(
    ("shape", "past_the_end", "in_batch_1"), [((1, 1, 1, 50), 1792, 0), ((2, 2, 2, 40), 6144, 6144)]
)
def test_raw_atomics_stray_where_buffer_atomics_are_dropped(shape, past_the_end, in_batch_1):
    problem, spec = make_problem(*shape, seqlen_k=150), "ck_tile:gfx942,version=2025"
    raw, bounded = (
        assert_model_equals_machine_code(Recipe(problem, "backward", f"{spec},{option}").case()).memory
        for option in ("atomics=raw", "unfused_keys=64-127")
    )
    assert (raw.count("out_of_bounds_write"), raw.count("neighbour_write")) == (past_the_end, in_batch_1)
    assert "global_atomic_add_f32" in raw.faults[0].instruction
    assert (bounded.faults, bounded.count("dropped", "dq_acc")) == ((), past_the_end + in_batch_1)


@wide
@pytest.mark.parametrize(
    "name", ["ck_both_d64", "ck_fwd_qr_async_d128_causal_gqa", "ck_fwd_qr_d64_causal_truncate", "ck_bwd_d128_causal"]
)
def test_switches_are_read_off_an_object(name):
    case = read_case(GOLDEN / "ck-gfx942" / f"{name}.safetensors")
    kernel = kernel_of(case)
    stages = [stage for way in kernel.passes for stage in find_stages(kernel, way, case.problem, Sources()).stages]
    settings = Settings(sources=Sources(code_objects=tuple(f"{stage.name}={stage.binary.path}" for stage in stages)))
    wrong = {
        name: (1,)
        for pass_kernel in kernel.passes.values()
        for name in pass_kernel.options
        if name.startswith("unfused")
    }
    misled = replace(case, kernel=str(kernel.spec.with_options(**wrong, bf16_cast="nearest_away")))
    assert read_switches(misled, settings).spec == kernel.spec
    assert "unlike the spec" in run(misled, "emulator", settings).notes[0]


def test_switches_of_a_fused_build_and_of_assembly():
    recipe = QUICK.recipe(seqlen_q=[33, 300], seqlen_k=[70, 400])
    assert read_switches(recipe.case()) == (kernel_of(recipe).spec, ())
    with pytest.raises(NotModelled, match="no compiler switches"):
        read_switches(Recipe(make_problem(hdim=128), "forward", AITER).case())


@wide
@pytest.mark.parametrize("version", [2025, 2026])
def test_every_instruction_of_every_aiter_object_is_known(version):
    files = sorted(hsa_of(version).glob("*/fmha_*/**/*.co"))
    files = [file for file in files if "fmha_v4" not in str(file)]
    assert len(files) > 250
    for code in map(CodeObject.load, files):
        needs_decoder(code.arch)
        program = decode(code, code.kernel().name, EmulatorSettings())
        assert not [program.describe(instruction) for instruction in program.refusals], code.label
