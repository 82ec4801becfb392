"""What an entry that plays no part in the case may be: an output, an option, or a harmless extra."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fmha_ref.files import names, unknown_options
from fmha_ref.files.scopes import Scope
from fmha_ref.files.stored import Skipped, describe, element_counts, is_tensor
from fmha_ref.files.stored_options import plain_value, same_value
from fmha_ref.problem.case import Unused
from fmha_ref.problem.head_sums import per_head_shape
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes

# With one of these words, a tensor is the model's, and only happens to be as large as an output.
_MODEL_WORDS = {"hidden", "x", "dx", "input", "inputs", "residual", "resid", "embed", "embeds", "embeddings"}
_MODEL_WORDS |= {"weight", "weights", "logits", "cos", "sin"}
_MOST_TRIALS = 12  # each reads the dump once more


@dataclass
class MapFlags:
    """Suggests `--map` only after reading the dump with it."""

    can_read: Callable[[str, str], bool]  # from our name and the entry's
    trials: int = 0

    def suggest(self, verb: str, meanings: Iterable[str], name: str) -> str:
        """A sentence to append to a cause, or nothing."""
        flags = []
        for ours in meanings:
            self.trials += 1
            if self.trials <= _MOST_TRIALS and self.can_read(ours, name):
                flags.append("--map " + shlex.quote(f"{ours}={names.printable(name)}"))
        return f". {verb} it with {' or '.join(flags)}" if flags else ""


def classify(
    name: str, value: object, scope: Scope, problem: Problem, used: Mapping[str, object], maps: MapFlags
) -> Unused:
    """`used` holds the entries that were read, by our names."""
    shown = names.printable(name)
    subject = f"{shown} ({describe(value)})"
    ours = names.our_name(name)
    if _repeats(name, value, used) or ("o" in used and _is_the_models(name, value, scope, problem)):
        return Unused(shown, "extra")
    if output := output_like(name, value, problem):
        if isinstance(value, list):  # the rows of a nested list are entries of their own
            shown = re.sub(r"(\.[0-9]+)+$", "", shown)
            subject = f"{shown} (a list)"
        remedy = maps.suggest("Check", [output], name) if is_tensor(value) else ". Save it as a plain tensor"
        return Unused(shown, "output", f"{subject} may be an output, and is not checked{remedy}")
    if scope is Scope.CALL and _replaces_output(name, value, problem, used):
        return Unused(shown, "output", f"{subject} has an output's name, but is no tensor, and is not checked")
    if scope is Scope.OTHER:
        return Unused(shown, "extra")
    if ours in used and ours in names.OPTIONS and not names.is_of_the_run(name):
        remedy = maps.suggest("Choose", [ours], name)
        return Unused(shown, "option", f"{subject} differs from the {ours} that is used{remedy}")
    if not unknown_options.may_be_option(name, value, problem, used):
        return Unused(shown, "extra")
    if isinstance(value, Skipped) and value.settings:
        lines = [
            f"{key}: {text}" for key, text in value.settings if unknown_options.may_be_option(key, text, problem, used)
        ]
        cause = f"{shown} is not read, and has {names.shortlist(lines)}. Options are read from .json, or from flags"
        return Unused(shown, "option", cause)
    remedy = maps.suggest("Apply", unknown_options.meanings(name, value), name)
    return Unused(shown, "option", f"{subject} may be an option of the attention, and is not applied{remedy}")


def _repeats(name: str, value: object, used: Mapping[str, object]) -> bool:
    """A second copy of what was read. An `o_gpu` that equals v is no copy, but a wrong output."""
    meant = names.our_name(name) or names.tensor_in(name)
    if meant:
        return meant in used and same_value(value, used[meant])
    return any(same_value(value, other) for ours, other in used.items() if ours in names.TENSORS)


def _is_the_models(name: str, value: object, scope: Scope, problem: Problem) -> bool:
    """Such as `hidden_states` of [batch, seqlen, heads * dim]. A tensor with an output's own axes never is."""
    if not isinstance(value, np.ndarray):
        return False
    if any(sorted(value.shape) == sorted(shape) for _, shape in _output_shapes(problem)):
        return False
    leaf = names.leaf(name)
    is_as_large = any(value.size == size for _, size in _output_sizes(problem))
    if is_as_large and names.tensor_in(leaf) in names.OUTPUTS:
        return False
    has_models_name = not _MODEL_WORDS.isdisjoint(names.words_in(leaf))
    return scope is Scope.OTHER or (is_as_large and value.ndim > 1 and has_models_name)


def _replaces_output(name: str, value: object, problem: Problem, used: Mapping[str, object]) -> bool:
    """Such as `out=nan`. But `lse=True` is a switch, `dk=64` is a size, and `out="a.pt"` beside `o` is a path."""
    ours = names.our_name(name)
    plain = plain_value(value)
    if ours not in ("o", "lse", "dq", "dk", "dv") or plain is None:
        return False
    if isinstance(plain, int) and ours != "o" and plain in (0, 1, problem.hdim_q, problem.hdim_v):
        return False
    return isinstance(plain, float) or ours not in used


def output_like(name: str, value: object, problem: Problem) -> str | None:
    """The output that the entry is named like, or else one that is as large."""
    counts = element_counts(value)
    if isinstance(value, Skipped) and value.size is not None:
        name = name.rpartition(".")[0] or name  # a file's suffix says nothing: `slurm.out`
    meant = names.tensor_in(name)
    meant = meant if meant in names.OUTPUTS else None
    as_large = [output for output, size in _output_sizes(problem) if size in counts and size > 1]
    if as_large:
        return meant or as_large[0]
    if not names.SUMMARY_WORDS.isdisjoint(names.words_in(name)):
        return None
    if isinstance(value, Skipped):
        return meant if value.may_be_tensor else None
    if max(counts, default=0) <= 1:
        return None
    padded = isinstance(value, np.ndarray) and value.ndim >= 4 and value.shape[-1] in (problem.hdim_q, problem.hdim_v)
    return meant or ("o" if padded else None)


def _output_shapes(problem: Problem) -> list[tuple[str, tuple[int, ...]]]:
    logical = logical_shapes(problem)
    shapes = [(name, logical[name]) for name in ("o", "lse", "dq", "dk", "dv")]
    shapes += [(name, per_head_shape(problem, name)) for name in ("dk", "dv")]
    return shapes + ([("dbias", logical["dbias"])] if problem.bias else [])


def _output_sizes(problem: Problem) -> list[tuple[str, int]]:
    logical = logical_shapes(problem)
    sizes = [(name, math.prod(shape)) for name, shape in _output_shapes(problem)]
    packed_keys = math.prod(logical["dk"]) + math.prod(logical["dv"])
    return [*sizes, ("dkv", packed_keys), ("dqkv", packed_keys + math.prod(logical["dq"]))]
