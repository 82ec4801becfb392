"""Tells which release a tree of CK is, from its sources alone.

A spec without `version` gets the nearest release, and the options in which the tree departs from it. A stated
`version` stands for all of that release's behaviours, as it does in a stored spec. Then nothing is added.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from fmha_ref.families.ck.backward_dispatch import choose_backward
from fmha_ref.families.ck.forward_dispatch import choose_forward
from fmha_ref.families.ck.plans.marks import BACKWARD_GENERATOR, BACKWARD_HOST, FORWARD_GENERATOR, MARKS, behaviours_of
from fmha_ref.families.ck.plans.tree import CkTree
from fmha_ref.families.ck.releases import RELEASES, CkRelease, release_of
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows, table_names
from fmha_ref.families.plans.stages import FromCheckout
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.problem import DType, Problem

Tile = tuple[int, ...]
_COMPARED_TYPES: tuple[DType, ...] = ("bf16", "fp8", "mxfp8")


def read_release(spec: Spec, problem: Problem, tree: CkTree) -> FromCheckout:
    """The options that the tree adds to a spec, and a note wherever the two then disagree."""
    shown = behaviours_of(tree)
    nearest = _nearest(tree, shown, spec, problem.dtype)
    own = {"version": nearest.name, **departures(nearest, shown), **_dq_acc_layout(tree, nearest)}
    if "version" in spec.options:
        stated = release_of(spec)
        notes = list(_contradictions(tree, stated, shown))
        if notes or _tiles_of_release(stated) != _tiles_of_release(nearest):
            notes.append(f"Without version={stated.name}, the spec would take {_spelled(own)} from that tree.")
        return FromCheckout({}, tuple(notes))
    added = {name: value for name, value in own.items() if name not in spec.options}
    added |= _wider_flags(spec.with_options(**added), problem)
    release = release_of(spec.with_options(**added))
    found = f"The CK in {tree.root} reads as {_spelled(own)}."
    return FromCheckout(added, (found, *_contradictions(tree, release, shown)))


def read_behaviours(spec: Spec, pinned: CkRelease, tree: CkTree) -> FromCheckout:
    """The same for a library whose own `version` pins a release of CK. The tree can then add only behaviours."""
    shown = behaviours_of(tree)
    own = {} if "version" in spec.options else {**departures(pinned, shown), **_dq_acc_layout(tree, pinned)}
    added = {name: value for name, value in own.items() if name not in spec.options}
    found = [f"The CK in {tree.root} has {_spelled(own)}."] if own else []
    return FromCheckout(added, (*found, *_contradictions(tree, pinned.as_stated(spec.with_options(**added)), shown)))


def departures(release: CkRelease, shown: Mapping[str, bool]) -> dict[str, str]:
    """The spec options that turn a release into the tree that shows these behaviours, as far as options can."""
    found = {}
    for name, option in release.behaviour_options().items():
        if name in shown and shown[name] != getattr(release, name):
            found[option.name] = next(word for word, value in option.values.items() if value == shown[name])
    return found


def _contradictions(tree: CkTree, release: CkRelease, shown: Mapping[str, bool]) -> Iterator[str]:
    """Say in which behaviours the tree is not the release, as the spec has it."""
    if options := departures(release, shown):
        yield f"The CK in {tree.root} has {_spelled(options)}, unlike the spec. The model follows the spec."
    titled = [name for name in _fixed_differences(release, shown) if MARKS[name].title]
    if listed := "; ".join(f"{'has' if shown[name] else 'lacks'} {MARKS[name].title}" for name in titled):
        yield f"Unlike {release}, which the model follows, the CK in {tree.root} {listed}."


def _fixed_differences(release: CkRelease, shown: Mapping[str, bool]) -> list[str]:
    """The differing behaviours that no option can set."""
    options = release.behaviour_options()
    return [name for name, value in shown.items() if name not in options and value != getattr(release, name)]


def _nearest(tree: CkTree, shown: Mapping[str, bool], spec: Spec, dtype: DType) -> CkRelease:
    """What no option can repair counts first. Of equally near releases, one whose own tree was read is taken."""
    releases = list(dict.fromkeys(RELEASES.values()))
    generator = tree.code(FORWARD_GENERATOR)
    tiles = _tiles_of_tree(tree)
    # The tree may have gained a GPU, a type or a pipeline that the release nearest to it lacks.
    kinds = {kind for release in releases for kind in _kinds(release, spec, dtype)}
    named = {kind for kind in kinds if all(f'"{word}"' in generator for word in kind)}

    def distance(release: CkRelease) -> tuple[int, ...]:
        lacking = named - _kinds(release, spec, dtype)
        other_tiles = tiles ^ _tiles_of_release(release) if tiles else ()
        fixed = _fixed_differences(release, shown)
        return len(lacking), len(other_tiles) + len(fixed), len(departures(release, shown)), release.inferred

    return min(releases, key=distance)


def _kinds(release: CkRelease, spec: Spec, dtype: DType) -> set[tuple[str, ...]]:
    """What a release has for this run, in the generator's words: a branch, the type in it, and the spec's pipeline."""
    kinds: set[tuple[str, ...]] = set()
    for table in filter(spec.arch.startswith, table_names(release, "forward")):
        kinds.add((table,))
        for row in forward_rows(release, table, dtype):
            kinds.add((table, dtype))
            if row.tile.pipeline == spec.options.get("pipeline"):
                kinds.add((table, dtype, row.tile.pipeline))
    return kinds


def _wider_flags(spec: Spec, problem: Problem) -> dict[str, str]:
    """A tree can generate every instance. So where its release's usual flags leave this one out, they are lifted."""
    added: dict[str, str] = {}
    for choose, suffix in ((choose_forward, ""), (choose_backward, "_backward")):
        lifted = {"receipt": "0", "optdim": "all"}
        stated = {name.removesuffix(suffix) for name in spec.options}
        wider = {name + suffix: value for name, value in lifted.items() if name not in stated}
        usual = spec.with_options(**added)
        with suppress(FmhaError):  # The pass may not run. If it does, its dispatcher reports the error.
            if choose(usual, problem).instance is None and choose(usual.with_options(**wider), problem).instance:
                added |= wider
    return added


def _tiles_of_tree(tree: CkTree) -> set[Tile]:
    """The first sizes of each tile that the generator lists: six of a forward's, and three of a backward's."""
    number = r" ?\d+ ?,"
    forward = re.findall(rf"FwdTileSize ?\(((?:{number}){{6}})", tree.code(FORWARD_GENERATOR))
    backward = re.findall(rf"DQDKDVTileSize ?\(((?:{number}){{3}})", tree.code(BACKWARD_GENERATOR))
    return {tuple(map(int, re.findall(r"\d+", sizes))) for sizes in (*forward, *backward)}


@cache
def _tiles_of_release(release: CkRelease) -> set[Tile]:
    tiles: set[Tile] = set()
    for table in table_names(release, "forward"):
        forward = (row.tile for dtype in _COMPARED_TYPES for row in forward_rows(release, table, dtype))
        tiles |= {(tile.bm0, tile.bn0, tile.bk0, tile.bn1, tile.bk1, tile.bk0max) for tile in forward}
    for table in table_names(release, "backward"):
        tiles |= {(row.tile.bm0, row.tile.bn0, row.tile.hdim) for row in backward_rows(release, table)}
    return tiles


def _dq_acc_layout(tree: CkTree, release: CkRelease) -> dict[str, str]:
    """A tree has layout C exactly if it manages its own workspace. B is the nearest that strides can describe."""
    manages_workspace = "workspace_ptr" in tree.code(BACKWARD_HOST)
    if manages_workspace == (release.dq_acc_layout == "C"):
        return {}
    return {"dq_acc_layout": "C" if manages_workspace else "B"}


def _spelled(options: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in options.items())
