"""The part of the family `aiter` that its paged assembly takes."""

from dataclasses import replace

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.families.aiter.paged import buffers
from fmha_ref.families.aiter.paged.objects import PagedObject
from fmha_ref.families.aiter.releases import release_of
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import FromCheckout
from fmha_ref.families.registry import DESCRIBED_FAMILY, DEVICE_OPTIONS, family_named
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass

OPTIONS: dict[str, Pass] = {"persistent_decode": "forward", "object": "forward"}


def from_checkout(spec: Spec, sources: Sources) -> FromCheckout:
    """A checkout's tables and host decide, whatever release it is."""
    if sources.aiter_root is None or "version" in spec.options:
        return FromCheckout({})
    return FromCheckout({"version": release_of(spec).name})


def refusal(kernel: PagedObject) -> NotModelled:
    """What the model backend says."""
    return NotModelled(
        f"the bits of AITER's {kernel.name} are not modelled. Its machine code runs with --backend emulator, and "
        f"`compare DUMP --against aiter:{kernel.arch} --against-backend emulator` holds a dump to that. "
        f"float64 and {DESCRIBED_FAMILY}:{kernel.arch} compute the same problem"
    )


def buffers_only(request: Request, kernel: PagedObject, all_options: tuple[str, ...]) -> PassKernel:
    """A described kernel, with this object's buffers. `all_options` are those of the family."""
    spec = request.spec
    problem = request.problem
    described = family_named(DESCRIBED_FAMILY)
    of_device = {name: value for name, value in spec.options.items() if name in DEVICE_OPTIONS}
    plain = Request(Spec(DESCRIBED_FAMILY, spec.arch, of_device), problem, "forward", Placement(), alone=True)
    stand_in = described.model(plain, described.choose(plain).require())
    pipeline = replace(stand_in.pipeline, layouts=buffers.layouts_of(problem, kernel), knows_addresses=True)

    options: dict[str, object] = {"version": kernel.release.name}
    if kernel.row.folder != "mla_v4":
        options["persistent_decode"] = kernel.is_persistent
    if kernel.row.folder != "pa":
        options["num_splits"] = kernel.merge.splits if kernel.merge else kernel.most_splits
    if kernel.is_persistent:
        options["compute_units"] = spec.integer("compute_units", gpu_named(spec.arch).compute_units)
    lacks = {name: f"AITER runs {kernel.name}" for name in all_options if name not in (*options, "object")}
    return PassKernel(pipeline, kernel, stand_in.assumed, options, lacks=lacks)
