"""`fmha-ref kernels`."""

import json

from fmha_ref.cli.flags import JsonFlag, ProblemFlags, SourceFlags, grouped


@grouped
def kernels(*, as_json: JsonFlag = False, flags: ProblemFlags, sources: SourceFlags) -> None:
    """Fetch and build a problem's real kernels ahead of time.

    Without --kernel or INPUT, fetch the pinned wheel and list what has been built.
    """
    from fmha_ref.backends.interface import kernel_of
    from fmha_ref.cli.inputs import read_input
    from fmha_ref.cli.working import sources_of
    from fmha_ref.families.plans.planner import find_stages

    if flags == ProblemFlags() and sources == SourceFlags():
        _list_cache(as_json)
        return
    subject = read_input(flags)
    kernel = kernel_of(subject, sources_of(sources))
    stages = []
    for direction in kernel.passes:
        stages += list(find_stages(kernel, direction, subject.problem, sources_of(sources)).stages)
    if as_json:
        found = [{"stage": s.name, "path": str(s.binary.path), "symbol": s.binary.symbol} for s in stages]
        print(json.dumps({"kernel": str(kernel), "stages": found}, indent=2))
    else:
        print(f"{'kernel':<12}{kernel}", *(f"{stage.name:<12}{stage.binary.path}" for stage in stages), sep="\n")


def _list_cache(as_json: bool) -> None:
    from fmha_ref.families.plans.wheel import wheel_aiter
    from fmha_ref.families.registry import FAMILIES, family_named

    wheel = str(wheel_aiter())
    all_plans = [family_named(name).plans for name in FAMILIES]
    built = [str(path) for plans in all_plans if plans for path in plans.built()]
    if as_json:
        print(json.dumps({"wheel": wheel, "built": built}, indent=2))
    else:
        print(f"{'wheel':<12}{wheel}", *(f"{'built':<12}{path}" for path in built), sep="\n")
