"""`fmha-ref kernels`."""

import json

from fmha_ref.cli.flags import Common, Input, Json, Objects, Shape, grouped


@grouped
def kernels(*, words: Input = None, as_json: Json = False, common: Common, shape: Shape, objects: Objects) -> None:
    """Fetch and build a problem's real kernels ahead of time.

    Without --kernel or INPUT, fetch the pinned wheel and list what has been built.
    """
    from fmha_ref.backends.interface import kernel_of
    from fmha_ref.cli.inputs import pose
    from fmha_ref.cli.working import sources_of
    from fmha_ref.families.plans.planner import find_stages

    if not words and common == Common() and shape == Shape() and objects == Objects():
        _list_cache(as_json)
        return
    posed = pose(words, common, shape)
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
