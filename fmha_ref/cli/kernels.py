"""`fmha-ref kernels`."""

import json

from fmha_ref.cli.flags import InputArgument, InputFlags, JsonFlag, ShapeFlags, SourceFlags, grouped


@grouped
def kernels(
    *,
    words: InputArgument = None,
    as_json: JsonFlag = False,
    flags: InputFlags,
    shape: ShapeFlags,
    objects: SourceFlags,
) -> None:
    """Fetch and build a problem's real kernels ahead of time.

    Without --kernel or INPUT, fetch the pinned wheel and list what has been built.
    """
    from fmha_ref.backends.interface import kernel_of
    from fmha_ref.cli.inputs import read_input
    from fmha_ref.cli.working import sources_of
    from fmha_ref.families.plans.planner import find_stages

    if not words and flags == InputFlags() and shape == ShapeFlags() and objects == SourceFlags():
        _list_cache(as_json)
        return
    posed = read_input(words, flags, shape)
    kernel = kernel_of(posed)
    sources = sources_of(objects)
    stages = [stage for way in kernel.passes for stage in find_stages(kernel, way, posed.problem, sources).stages]
    if as_json:
        found = [{"stage": s.name, "path": str(s.binary.path), "symbol": s.binary.kernel} for s in stages]
        print(json.dumps({"kernel": str(kernel), "stages": found}, indent=2))
    else:
        print(f"{'kernel':<12}{kernel}", *(f"{stage.name:<12}{stage.binary.path}" for stage in stages), sep="\n")


def _list_cache(as_json: bool) -> None:
    from fmha_ref.families.ck.plans.build import built_objects
    from fmha_ref.families.plans.wheel import wheel_aiter

    wheel, built = str(wheel_aiter()), [str(path) for path in built_objects()]
    if as_json:
        print(json.dumps({"wheel": wheel, "built": built}, indent=2))
    else:
        print(f"{'wheel':<12}{wheel}", *(f"{'built':<12}{path}" for path in built), sep="\n")
