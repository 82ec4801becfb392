"""From a recipe back to the flags that make it, for reports that give a command which runs a case again."""

import itertools
import json
from collections.abc import Iterable
from functools import partial

import numpy as np

from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.problem.paging import shuffled_paging
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import OPTIONS, Problem
from fmha_ref.workflows.recipe import POISON, Recipe, usual_pass

# Flags by their names without the dashes. True is a switch, and None or False leaves the flag out.
_Flags = dict[str, object]


def flags_of(recipe: Recipe) -> list[str]:
    """The flags with which `diff`, `sanitize` or `compare` make this recipe again. Defaults are left out."""
    if recipe.runner or recipe.call:
        raise BadInput("no flags give a test program's own inputs or call; use its command line")
    problem = recipe.problem
    flags: _Flags = {"kernel": recipe.kernel, "pass": _unless(recipe.pass_, usual_pass(problem))}
    flags |= _shape(problem) | _lengths(problem) | _paging(problem) | _options(problem)
    flags |= {"seed": _unless(recipe.seed, 0), "values": _unless(recipe.values, "normal")}
    flags |= _placement(recipe.placement)
    flags |= {f"only_{axis}": items and format_list(items) for axis, items in vars(recipe.selection).items()}
    return _words(flags)


def flags_of_sources(sources: Sources, prefix: str = "") -> list[str]:
    """The flags that name these sources. The prefix `against-` gives `--against-aiter-root`."""
    words = _words({f"{prefix}aiter_root": sources.aiter_root, f"{prefix}ck_root": sources.ck_root})
    for code_object in sources.code_objects:
        words += _words({f"{prefix}code_object": code_object})
    return words


def _shape(problem: Problem) -> _Flags:
    whole_bias = (1 if problem.varlen else problem.batch, problem.heads)
    if problem.bias not in (None, whole_bias) or problem.alibi not in (None, (problem.batch,)):
        raise BadInput("no flags give a bias or ALiBi slopes that are broadcast; use a case file")
    usual = {"kv_heads": problem.heads, "hdim": 64, "hdim_v": problem.hdim_q}
    if "mla" in problem.features:
        usual = MLA_SHAPE
    return {
        "dtype": _unless(problem.dtype, "bf16"),
        "batch": None if problem.varlen else _unless(problem.batch, 1),
        "heads": _unless(problem.heads, 1),
        "kv_heads": _unless(problem.kv_heads, usual["kv_heads"]),
        "hdim": _unless(problem.hdim_q, usual["hdim"]),
        "hdim_v": _unless(problem.hdim_v, usual["hdim_v"]),
        "bias": problem.bias is not None,
        "alibi": problem.alibi is not None,
        "sink_logits": problem.sink_logits,
    }


def _lengths(problem: Problem) -> _Flags:
    if not problem.varlen:
        seqlen_q = problem.max_seqlen_q
        seqlen_k = problem.max_seqlen_k if len(set(problem.seqlens_k)) == 1 else _listed(problem.seqlens_k)
        return {"seqlen_q": _unless(seqlen_q, 128), "seqlen_k": _unless(seqlen_k, seqlen_q)}
    flags: _Flags = {"seqlen_q": _listed(problem.seqlens_q)}
    flags["seqlen_k"] = _unless(_listed(problem.seqlens_k), flags["seqlen_q"])
    for side, starts, lengths in ("q", problem.starts_q, problem.seqlens_q), ("k", problem.starts_k, problem.seqlens_k):
        without_gaps = (0, *itertools.accumulate(lengths))
        flags[f"starts_{side}"] = starts and _unless(_listed(starts), _listed(without_gaps))
    return flags


def _paging(problem: Problem) -> _Flags:
    """The table is spelled out only if the other flags would give another."""
    paging = problem.paging
    if not paging:
        return {}
    flags: _Flags = {"mla": paging.v_in_k, "page_size": paging.page_size}
    scattered = partial(shuffled_paging, problem.seqlens_k, paging.page_size, v_in_k=paging.v_in_k)
    if paging == scattered():
        return flags
    flags["pages"] = paging.pages
    has_room = paging.pages >= sum(map(paging.entries, problem.seqlens_k))
    if not has_room or paging != scattered(paging.pages):
        flags["block_table"] = json.dumps(paging.table.tolist(), separators=(",", ":"))
    return flags


def _options(problem: Problem) -> _Flags:
    flags: _Flags = {"mask": _unless(problem.mask, "none"), "window": problem.windowed and _listed(problem.window)}
    plain = make_problem(hdim=problem.hdim_q)
    for option in OPTIONS:
        value = _unless(getattr(problem, option.field), getattr(plain, option.field))
        flags[option.short_name] = np.float32(value) if isinstance(value, float) else value  # prints fewest digits
    return flags


def _placement(placement: Placement) -> _Flags:
    memory = json.loads(placement.to_json())
    del memory["tight"]
    poison = placement.fill == POISON
    if poison:
        del memory["fill"]
    text = json.dumps(memory, separators=(",", ":")) if memory else None
    return {"memory": text, "poison": poison, "tight": placement.tight}


def _unless(value: object, default: object) -> object:
    return None if value == default else value


def _listed(numbers: Iterable[int]) -> str:
    """A list of one keeps its comma, which is what asks for group mode."""
    text = ",".join(map(str, numbers))
    return text if "," in text else f"{text},"


def _words(flags: _Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words
