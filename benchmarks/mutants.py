"""How many removed waits and barriers the emulator finds: `python -m benchmarks.mutants`.

Each mutant is a compiled kernel with one such instruction turned into `s_nop`. The kernels are the tests' Triton
attention on six GPUs, and CK's forward and backward on gfx942. One that is not found is counted apart if the run never
reaches its instruction.
"""

import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.emulator import ONE_THREAD, triton_plans
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.families.plans.planner import make_plan
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.errors import KernelFault
from fmha_ref.gpu.plan import Plan
from tests.gpu.emulator_matrix import QUICK
from tests.gpu.emulator_support import ARCHS

KINDS = {
    "wait": re.compile(r"s_waitcnt(_vscnt)? |s_wait_(load|store|ds|km|async|tensor)cnt"),
    "barrier": re.compile("s_barrier($|_wait)"),
}
NOP = 0xBF800000
TRAP = {64: 0xBF920002, 32: 0xBF900002}  # by the size of a wave


def with_word(plan: Plan, address: int, word: int) -> Plan:
    (launch,) = plan.launches
    code = launch.code
    at = address - code.text.address + code.text.offset
    image = code.image[:at] + word.to_bytes(4, "little") + code.image[at + 4 :]
    return replace(plan, launches=(replace(launch, code=CodeObject.load(image, code.label)),))


def hazards(plan: Plan) -> list[str]:
    return [fault.kind for fault in run_plan(plan, ONE_THREAD).report.faults if fault.pairs]


def outcomes(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """For each mutant of a plan of one launch: its kind, its outcome, and the instruction that it lacks."""
    unchanged = run_plan(plan, ONE_THREAD)
    assert not any(fault.pairs for fault in unchanged.report.faults), "the kernel has a hazard as it is"
    (observed,) = unchanged.runs.values()
    program = observed.program
    for address, text in dict(program.instructions[: program.certain]).items():
        for kind in (kind for kind, pattern in KINDS.items() if pattern.match(text)):
            if hazards(with_word(plan, address, NOP)):
                yield kind, "found", text
                continue
            try:
                hazards(with_word(plan, address, TRAP[program.gpu.wave_size]))
            except KernelFault:
                yield kind, "not found", text
            else:
                yield kind, "not reached", text


def ck_plans() -> list[Plan]:
    case = QUICK.recipe(seqlen_q=[150], seqlen_k=[400], heads=1).case()
    kernel, outputs = kernel_of(case), run(case).outputs
    plans = [make_plan(kernel, direction, case, earlier=outputs) for direction in kernel.passes]
    main = [[each for each in plan.launches if each.stage in ("forward", "dq_dk_dv")] for plan in plans]
    return [replace(plan, launches=tuple(launches)) for plan, launches in zip(plans, main, strict=True)]


def count(subject: str) -> Counter[tuple[str, str]]:
    plans = ck_plans() if subject == "CK" else triton_plans(subject, heads=1, seqlen=100, hdim=32, block=32)
    return Counter((kind, outcome) for plan in plans for kind, outcome, _ in outcomes(plan))


def line(title: str, counts: Counter[tuple[str, str]]) -> str:
    parts = []
    for kind in KINDS:
        found, reached = counts[kind, "found"], counts[kind, "found"] + counts[kind, "not found"]
        parts.append(f"{kind}s: {found} of {reached} found ({counts[kind, 'not reached']} not reached)")
    return f"{title:<9}{'; '.join(parts)}"


def main() -> None:
    subjects = (*ARCHS, "CK")
    with ProcessPoolExecutor() as pool:
        counts = list(pool.map(count, subjects))
    print(*map(line, subjects, counts), line("all", sum(counts, Counter())), sep="\n")


if __name__ == "__main__":
    main()
