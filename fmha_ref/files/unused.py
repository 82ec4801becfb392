"""What an entry that plays no part in the case may be: an output, an option, or a harmless extra."""

import math
from collections.abc import Mapping

import numpy as np

from fmha_ref.files import names
from fmha_ref.files.expanded import expanded_shape
from fmha_ref.files.stored import RawBytes, Skipped, TextValues, describe
from fmha_ref.files.stored_options import plain_value, same_value
from fmha_ref.problem.case import Unused
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes

# Parts of a name that suggest an option, with the features of a problem that such an option would switch on.
_OPTION_STEMS = {
    "causal": {"mask"},
    "mask": {"mask"},
    "window": {"window"},
    "sliding": {"window"},
    "softcap": {"softcap"},
    "capping": {"softcap"},
    "sink": {"sink_tokens", "sink_logits"},
    "alibi": {"alibi"},
    "slope": {"alibi"},
    "bias": {"bias"},
    "dropout": {"dropout"},
    "scale": set(),
    "scaling": set(),
    "chunk": set(),
    "temperature": set(),
    "sparse": set(),
    "lookahead": set(),
    "lookback": set(),
}
_OPTION_WORDS = {"cap", "clamp", "clip", "drop", "pdrop", "swa", "mod", "multiplier", "scalar", "temp", "segment"}
_OPTION_WORDS |= {"left", "right", "diagonal", "offset", "prefix", "bidirectional", "tanh"}
_LENGTH_WORDS = {"len", "lens", "length", "lengths", "seqlen", "seqlens"}
# With one of these words, a name says something about a tensor, and is not the tensor: `o_shape`, `dq_error`.
_SUMMARY_WORDS = {"shape", "stride", "strides", "err", "error", "errors", "diff", "norm", "norms", "max", "mean", "sum"}
_SUMMARY_WORDS |= {"ids", "weight", "weights", "proj", "step", "steps", "seed", "seeds", "hash", "checksum"}


def classify(name: str, value: object, problem: Problem, used: Mapping[str, object]) -> Unused:
    """`used` holds the entries that were read, by our names."""
    shown = names.printable(name)
    subject = f"{shown} ({describe(value)})"
    ours = names.our_name(name)
    if _repeats(name, value, used):
        return Unused(shown, "extra")
    if output := output_like(name, value, problem):
        remedy = f"Check it with --map {output}={shown}, or leave it out with --ignore {shown}"
        if isinstance(value, Skipped):
            remedy = f"Save it as a plain tensor, or leave it out with --ignore {shown}"
        return Unused(shown, "output", f"{subject} may be an output, and is not checked. {remedy}")
    if ours in used and ours in names.OPTIONS and not names.is_of_the_run(name):
        remedy = f"Choose it with --map {ours}={shown}, or leave it out with --ignore {shown}"
        return Unused(shown, "option", f"{subject} differs from the {ours} that is used. {remedy}")
    if _option_like(name, value, problem):
        remedy = (
            f"Say what it is, as in --map softcap={shown} or --map bias={shown}. "
            f"If it had no effect, or a flag such as --window gives it, add --ignore {shown}"
        )
        return Unused(shown, "option", f"{subject} may be an option of the attention, and is not understood. {remedy}")
    return Unused(shown, "extra")


def _repeats(name: str, value: object, used: Mapping[str, object]) -> bool:
    """A second copy of what was read. An `o_gpu` that equals v is no copy, but a wrong output."""
    meant = names.our_name(name) or names.tensor_in(name)
    if meant:
        return meant in used and same_value(value, used[meant])
    return any(same_value(value, other) for ours, other in used.items() if ours in names.TENSORS)


def output_like(name: str, value: object, problem: Problem) -> str | None:
    """The output that the entry is named like, or else one that is as large."""
    counts = _element_counts(value)
    if isinstance(value, Skipped) and value.size is not None:
        name = name.rpartition(".")[0] or name  # a file's suffix says nothing: `slurm.out`
    meant = names.tensor_in(name)
    meant = meant if meant in names.OUTPUTS else None
    as_large = [output for output, size in _output_sizes(problem) if size in counts and size > 1]
    if as_large:
        return meant or as_large[0]
    if not _SUMMARY_WORDS.isdisjoint(names.words_in(name)):
        return None
    if isinstance(value, Skipped):
        return meant if value.may_be_tensor else None
    if max(counts, default=0) <= 1:
        return None
    padded = isinstance(value, np.ndarray) and value.ndim >= 4 and value.shape[-1] in (problem.hdim_q, problem.hdim_v)
    return meant or ("o" if padded else None)


def _output_sizes(problem: Problem) -> list[tuple[str, int]]:
    logical = logical_shapes(problem)
    shapes = [(name, logical[name]) for name in ("o", "lse", "dq", "dk", "dv")]
    shapes += [(name, expanded_shape(problem, name)) for name in ("dk", "dv")]
    shapes += [("dbias", logical["dbias"])] if problem.bias else []
    sizes = [(name, math.prod(shape)) for name, shape in shapes]
    packed_keys = math.prod(logical["dk"]) + math.prod(logical["dv"])
    return [*sizes, ("dkv", packed_keys), ("dqkv", packed_keys + math.prod(logical["dq"]))]


def _element_counts(value: object) -> list[float]:
    """How many floating-point values the entry may hold. Untyped bytes may be 16-bit ones, or float32."""
    if isinstance(value, TextValues):
        return [len(value.values)]
    if isinstance(value, list) and any(isinstance(item, float) for item in value):
        return [len(value)]
    if isinstance(value, RawBytes):
        return [len(value.data) / 2, len(value.data) / 4]
    if isinstance(value, Skipped) and value.size is not None and value.may_be_tensor:
        return [value.size / 2, value.size / 4]
    if not isinstance(value, np.ndarray) or value.dtype.kind in "bUS" or value.dtype == np.int64:
        return []
    return [value.size, value.size / 2, value.size / 4] if value.dtype == np.uint8 else [value.size]


def _option_like(name: str, value: object, problem: Problem) -> bool:
    words = set(names.words_in(name))
    plain = plain_value(value)
    if names.is_of_the_run(name) or _is_neutral(name, plain):
        return False
    if isinstance(value, Skipped) and value.size is not None and not value.may_be_tensor:  # a log, or a script
        return False
    stems = [stem for stem in _OPTION_STEMS if stem in name.lower()]
    if stems:
        switched_on = problem.features | ({"mask"} if problem.mask != "none" else set())
        return plain is not True or not all(_OPTION_STEMS[stem] & switched_on for stem in stems)
    if words & _OPTION_WORDS or names.our_name(name) in names.OPTIONS or ("local" in words and plain is True):
        return True
    if words & _LENGTH_WORDS and "max" not in words:
        return not _are_the_lengths(plain, problem)
    return not words & _SUMMARY_WORDS and _shaped_like_option(value, problem)


def _is_neutral(name: str, value: object) -> bool:
    """Whether an option with this value would be switched off."""
    if isinstance(value, np.ndarray):
        return value.size == 0
    if isinstance(value, list | tuple):
        return all(item in (None, -1) for item in value if not isinstance(item, np.ndarray))
    if isinstance(value, str):
        return value.strip().lower() in ("", "no", "off", "no_mask", "no_bias")
    if value is None or value is False:
        return True
    if not isinstance(value, int | float):
        return False
    is_factor = "temp" in name.lower() or "descale" in name.lower() or names.our_name(name) in names.TENSORS
    if is_factor and value is not True:
        return value == 1
    return value in (0, -1) and "scal" not in name.lower()


def _are_the_lengths(value: object, problem: Problem) -> bool:
    """A stored `seqlen` that only repeats the shapes."""
    lengths = np.ravel(value).tolist() if isinstance(value, int | float | list | np.ndarray) else []
    for sides in (problem.seqlens_q, problem.seqlens_k):
        if lengths in ([], list(sides), [max(sides)], [sum(sides)]):
            return True
    return False


def _shaped_like_option(value: object, problem: Problem) -> bool:
    """Like a bias or a mask, like slopes or sinks, or like the lengths or starts of the sequences."""
    if isinstance(value, RawBytes | TextValues):
        scores = problem.max_seqlen_q * problem.max_seqlen_k
        sizes = (scores, problem.heads * scores, problem.batch * problem.heads * scores)
        return any(count in sizes for count in _element_counts(value))
    if not isinstance(value, np.ndarray) or value.size <= 1 or value.dtype.kind in "US":
        return False
    if value.shape[-2:] == (problem.max_seqlen_q, problem.max_seqlen_k):
        return True
    if value.dtype.kind == "b":
        return value.shape[-1] in (problem.max_seqlen_q, problem.max_seqlen_k) and not value.all()
    if value.dtype.kind not in "iu":
        return value.shape in ((problem.heads,), (1, problem.heads), (problem.batch, problem.heads))
    if value.shape == (problem.batch,):
        return bool(((value >= 0) & (value <= problem.max_seqlen_k)).all()) and not _are_the_lengths(value, problem)
    rows = (sum(problem.seqlens_q), sum(problem.seqlens_k))
    are_starts = value.ndim == 1 and value[0] == 0 and value[-1] in rows
    return bool(are_starts) and not _are_the_lengths(np.diff(value), problem)
