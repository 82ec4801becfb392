"""What a change to a checkout of CK reaches: what its generator writes, and the headers that kernels are made from."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.ck import targets
from fmha_ref.families.ck.instances import BackwardInstance, CkInstance, ForwardInstance
from fmha_ref.families.ck.plans.build import check_syntax
from fmha_ref.families.ck.plans.marks import FORWARD_GENERATOR
from fmha_ref.families.ck.plans.stages import checkout_at
from fmha_ref.families.ck.plans.tree import CK_EXAMPLE, CkTree
from fmha_ref.families.common import USUAL_FEATURES
from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.change import Breakage, Change, Reach, differing_files, lost_targets
from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, DoesNotBuild

BUILD_SECONDS = 120
_SOURCES = ("include/ck_tile/**/*.*", f"{CK_EXAMPLE}/**/*.*pp", f"{CK_EXAMPLE}/**/*.py", f"{CK_EXAMPLE}/CMakeLists.txt")
# The receipts of those who ship CK: AITER's modules and library, flash-attention and PyTorch.
_RECEIPTS: dict[Direction, tuple[int, ...]] = {"forward": (100, 200, 600, 2, 4), "backward": (300, 400, 600, 2, 4)}
_API_HEADERS: dict[Direction, str] = {"forward": '#include "fmha_fwd.hpp"', "backward": '#include "fmha_bwd.hpp"'}
_OTHER_APIS = re.compile("splitkv|appendkv|pagedkv|batch_prefill|page_block_navigator")
_PAGED_CALLS: tuple[dict[str, object], ...] = (
    {"seqlen_q": 20, "mask": "bottom_right"},
    {"seqlen_q": 150, "mask": "bottom_right", "window": (50, 7)},
    {"seqlen_q": 1},
)
_OTHER_PIPELINE = 5  # added to the distance of a pipeline that a kernel names, but does not select


class _PagedKernel(NamedTuple):
    """It is tried only if one of its own headers differs."""

    headers: str  # a pattern
    page_sizes: tuple[int, ...]  # A release that lacks one has no kernel for it.
    splits: int | None = None


_PAGED = {
    "splitkv": _PagedKernel("splitkv|page_block_navigator", (128,), splits=3),
    "pagedkv": _PagedKernel("pagedkv|page_block_navigator", (128,)),
    "batch_prefill": _PagedKernel("batch_prefill|scatter_gather|kvcache_layout|kv_load_mode", (16, 1, 128, 1024)),
}


@dataclass(frozen=True, kw_only=True)
class CkChange(Change[CkInstance]):
    """A kernel is reached if its generated source differs, or a header that it is made from."""

    tree: CkTree  # HEAD's
    _used: dict[str, dict[str, int]] = field(default_factory=dict, repr=False)  # by `GeneratedKernel.uses`

    def reach(self, base: CkInstance | None, head: CkInstance) -> Reach | None:
        """The nearest change of any stage."""
        if head.launched is None:  # The release's tables gave it: it is split or paged, or the dispatcher unreadable.
            headers = [file for file in self.files if not file.endswith(".py")]
            if isinstance(head, ForwardInstance) and head.paged:
                headers = _own_headers(head.paged, headers)
            else:
                headers = [file for file in headers if not _OTHER_APIS.search(file)] + _own_headers("splitkv", headers)
            return Reach(head.name, 0, ", ".join(headers)) if headers else None
        before = base.launched.kernels if base and base.launched else {}
        found = []
        for stage, kernel in head.launched.kernels.items():
            if stage not in before or before[stage].digest != kernel.digest:
                found.append(Reach(kernel.name, -1, "the generator"))
            for file, distance in self._changed_headers(kernel.uses).items():
                found.append(Reach(kernel.name, distance + _OTHER_PIPELINE * _is_other_pipeline(file, head), file))
        # What all stages share is tested with each main kernel.
        nearest = min(found, key=lambda each: (each.distance, each.kernel != head.name), default=None)
        return nearest and nearest._replace(kernel=f"{head.table}/{nearest.kernel}", distance=nearest.distance + 1)

    def paged_calls(self, spec: Spec) -> list[dict[str, object]]:
        """A prefill under each kind of mask, and a decode."""
        page_sizes = _PAGED[spec.options["paged"]].page_sizes if "paged" in spec.options else ()
        shape = {"hdim": 128, "heads": 4, "kv_heads": 2}
        return [shape | call | {"page_size": size} for size in page_sizes for call in _PAGED_CALLS]

    def _changed_headers(self, uses: str) -> Mapping[str, int]:
        if uses not in self._used:
            distances = self.tree.headers(uses).distances
            paths = {file: self.tree.root / file for file in self.files}
            self._used[uses] = {file: distances[path] for file, path in paths.items() if path in distances}
            self._used[uses] |= {file: 0 for file, path in paths.items() if not path.exists()}
        return self._used[uses]


def _own_headers(paged: str, files: Sequence[str]) -> list[str]:
    return [file for file in files if file.startswith("include") and re.search(_PAGED[paged].headers, file)]


def _is_other_pipeline(file: str, instance: CkInstance) -> bool:
    pipeline = re.search(r"dq_dk_dv_pipeline_(\w*r\w*_\w+)\.hpp", file)
    return bool(pipeline and isinstance(instance, BackwardInstance) and pipeline[1] != instance.pipeline)


def ck_in(root: Path) -> CkTree | None:
    """The CK that a folder holds, if any."""
    try:
        return checkout_at(root)
    except BadInput:
        return None


def change(base: Path, head: Path, archs: Sequence[str]) -> CkChange | None:
    """None unless both folders hold a CK."""
    old = ck_in(base)
    new = ck_in(head)
    if old is None or new is None:
        return None
    differing = differing_files(old.root, new.root, _SOURCES, bare_code)
    generator = {path.relative_to(tree.root).as_posix() for tree in (old, new) for path in tree.generator_files}
    distinct = _one_for_each_table(archs, (old, new))
    files = []
    specs = []
    unparsed: list[Breakage] = []
    for direction, source in _API_HEADERS.items():
        included = {
            path.relative_to(tree.root).as_posix() for tree in (old, new) for path in tree.headers(source).included
        }
        other = "_bwd" if direction == "forward" else "_fwd"
        own = [file for file in differing if file in included or (file in generator and other not in file)]
        own = [file for file in own if not _OTHER_APIS.search(file) and (other not in file or _is_shared(new, file))]
        files += own
        if included.intersection(differing) and not unparsed:
            unparsed = list(_syntax_errors(new, source))
        if own:
            specs += [(spec, direction) for spec in _specs(distinct, direction, bool(generator.intersection(own)))]
    for paged, kernel in _PAGED.items():
        if headers := _own_headers(paged, differing):
            files += headers
            options = {"paged": paged, "splits": kernel.splits}
            specs += [(_everything(arch).with_options(**options), "forward") for arch in distinct[:1]]
    if _own_headers("splitkv", differing):
        specs += [(_everything(arch).with_options(splits=3), "forward") for arch in distinct[:1]]
    files = list(dict.fromkeys(files))
    return CkChange(
        base=Sources(ck_root=base),
        head=Sources(ck_root=head),
        tree=new,
        files=tuple(files),
        not_run=tuple(file for file in differing if file not in files and "fmha" in file),
        broken=(*unparsed, *_lost_builds(old, new, archs)),
        specs=() if unparsed else tuple(specs),
        features=USUAL_FEATURES,
        same_dispatch=old.generator_digest == new.generator_digest,
        build_seconds=BUILD_SECONDS,
    )


def _syntax_errors(tree: CkTree, source: str) -> Iterator[Breakage]:
    try:
        check_syntax(tree, source)
    except DoesNotBuild as error:
        yield Breakage(str(error), kind="does not build")


def _is_shared(tree: CkTree, file: str) -> bool:
    """Whether a header of the other pass can act on this one, by a macro that it leaves defined."""
    code = tree.code(file)
    return code.count("#define") > code.count("#undef")


def _everything(arch: str) -> Spec:
    return Spec("ck_tile", arch).with_options(receipt=0, optdim="all")


def _one_for_each_table(archs: Sequence[str], trees: Sequence[CkTree]) -> list[str]:
    """GPUs of one table get the same sources. A table that neither generator names is left out."""
    code = "".join(tree.code(FORWARD_GENERATOR) for tree in trees)
    by_table: dict[str | None, str] = {}
    for arch in archs:
        by_table.setdefault(targets.table_of(arch), arch)
    first = list(by_table.values())
    return [arch for arch in first if arch == first[0] or f'"{targets.table_of(arch)}"' in code]


def _specs(archs: Sequence[str], direction: Direction, generator_differs: bool) -> Iterator[Spec]:
    yield from map(_everything, archs)
    if direction == "forward":  # On so small a GPU, a small problem gets the tiles of a large one.
        yield from (_everything(arch).with_options(compute_units=1) for arch in archs)
    for arch in archs[:1] if generator_differs else ():
        yield from (_everything(arch).with_options(receipt=receipt) for receipt in _RECEIPTS[direction])


def _lost_builds(base: CkTree, head: CkTree, archs: Sequence[str]) -> Iterator[Breakage]:
    for build, lost in lost_targets(_builds(base, archs), _builds(head, archs)).items():
        command = ("dispatch", "--kernel", f"ck_tile:{lost[0]},targets=default", "--ck-root", str(head.root))
        what = f"{CK_EXAMPLE}/{build} no longer generates kernels for {', '.join(lost)}"
        yield Breakage(what, command if "default" in build or "--targets" not in _cmake(head) else ())


def _cmake(tree: CkTree) -> str:
    path = tree.example / "CMakeLists.txt"
    return bare_code(path) if path.is_file() else ""


def _builds(tree: CkTree, archs: Sequence[str]) -> dict[str, list[str]]:
    """For each way in which the generator is run, the GPUs that get kernels."""
    by_default = targets.built_for(tree.default_targets, archs) if tree.default_targets else list(archs)
    builds = {"generate.py, with its default --targets,": by_default}
    if cmake := _cmake(tree):
        built = list(archs) if "--targets" in cmake else by_default
        for kind, pattern in re.findall(r'FILTER INST_TARGETS (IN|EX)CLUDE REGEX "([\w|^$.]+)"', cmake):
            built = [arch for arch in built if bool(re.search(pattern, arch)) == (kind == "IN")]
        builds["CMakeLists.txt"] = built
    return builds
