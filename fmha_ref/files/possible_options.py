"""Guesses whether an entry that was not read is an option that the problem lacks, and which option it may be."""

import math
from collections.abc import Collection

import numpy as np

from fmha_ref.files import dump_names as names
from fmha_ref.files.entries import RawBytes, Skipped, TextValues, element_counts, is_tensor, plain_value
from fmha_ref.problem.problem import Problem

# With one of these words, a name says something about a tensor, and is not the tensor: `o_shape`, `dq_error`.
SUMMARY_WORDS = {"shape", "stride", "strides", "err", "error", "errors", "diff", "norm", "norms", "max", "mean", "sum"}
SUMMARY_WORDS |= {"ids", "weight", "weights", "proj", "step", "steps", "seed", "seeds", "hash", "checksum"}
# Parts of a name that suggest an option, with the features of a problem that such an option would switch on.
_OPTION_STEMS: dict[str, set[str]] = {
    **{stem: {"mask"} for stem in ("causal", "mask")},
    **{stem: {"window"} for stem in ("window", "sliding")},
    **{stem: {"softcap"} for stem in ("softcap", "capping")},
    **{stem: {"alibi"} for stem in ("alibi", "slope")},
    "sink": {"sink_tokens", "sink_logits"},
    "bias": {"bias"},
    "dropout": {"dropout"},
    **{stem: set() for stem in ("scale", "scaling", "chunk", "temperature", "sparse", "lookahead", "lookback")},
}
_OPTION_WORDS = {"cap", "clamp", "clip", "drop", "pdrop", "swa", "mod", "multiplier", "scalar", "temp", "segment"}
_OPTION_WORDS |= {"left", "right", "diagonal", "offset", "prefix", "bidirectional", "tanh", "band", "dilation"}
_WINDOW_WORDS = {"window", "windowed", "sliding", "swa", "local", "band", "banded"}
_LENGTH_WORDS = {"len", "lens", "length", "lengths", "seqlen", "seqlens"}
_DOCUMENT_WORDS = {"doc", "docs", "document", "documents", "segment", "segments", "seg", "seq", "sequence"}
_GRADIENT_WORDS = {"ds", "dq", "dk"}
_NEGATIONS = {"no", "non", "not"}
# Words in a value such as `mode="causal"`, with the feature that each asks for.
_KINDS = {"causal": "causal", "alibi": "alibi", "softcap": "softcap", **dict.fromkeys(_WINDOW_WORDS, "window")}
_KINDS |= {"bidirectional": "noncausal", "noncausal": "noncausal"}
_KINDS |= {word: word for word in ("chunked", "sparse", "dilated", "prefix", "document")}  # no problem has these
# With one of these words, a name is about another part of the model or of the job: `hidden_dropout`, `local_rank`.
_ELSEWHERE = {"hidden", "resid", "residual", "embd", "embed", "emb", "mlp", "ffn", "activation", "classifier", "lora"}
_ELSEWHERE |= {"proj", "layers", "experts", "router", "id", "penalty", "rank", "world"}
# In a paged dump, one of these words marks where a server writes its cache, or how it deals out the work.
_OF_A_SERVER = {"slot", "slots", "loc", "positions", "splits", "work", "reduce"}
_SIZE_WORDS = {"batch", "heads", "step", "steps", "seed", "device", "files"}  # `local_batch_size` is no window
# With one of these words, a text is a label, whatever it says: `run_name="causal"`.
_LABEL_WORDS = {"name", "tag", "tags", "label", "title", "note", "notes", "comment", "description", "id", "task"}
_LABEL_WORDS |= {"test", "run", "experiment", "file", "host", "hostname", "branch", "architectures"}


def may_be_option(name: str, value: object, problem: Problem, used: Collection[str]) -> bool:
    """False also for an option that is switched off, or that the problem has anyway. `used` are our names in use."""
    if isinstance(value, Skipped) and value.file_size is not None and not value.may_be_tensor:  # a log, or a script
        return False
    words = names.words_in(name)
    plain = plain_value(value)
    if names.is_about_the_job(name) or _is_switched_off(name, plain):
        return False
    if problem.paging and words & _OF_A_SERVER:
        return False
    features = _features(problem, used)
    wanted = _features_named(name, plain)
    if wanted:
        return not wanted <= features
    keys = sum(problem.seqlens_k)
    if words & _DOCUMENT_WORDS and isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size == keys:
        # A document id for each key. Several ids in one sequence are a mask.
        ids_by_sequence = np.split(value.ravel(), np.cumsum(problem.seqlens_k)[:-1])
        return any(len(np.unique(ids)) > 1 for ids in ids_by_sequence)
    # A tensor is judged by its shape too, so its name alone does not clear it.
    is_elsewhere = not is_tensor(value) and _ELSEWHERE & names.words_in(names.leaf(name))
    if is_elsewhere or _repeats_the_problem(name, plain, problem):
        return False
    if plain is True and words & _GRADIENT_WORDS and words & {"scale", "scaled"}:  # where the kernel applies the scale
        return False
    stems = [stem for stem in _OPTION_STEMS if stem in name.lower()]
    if stems:
        return plain is not True or not all(_OPTION_STEMS[stem] & features for stem in stems)
    if words & _OPTION_WORDS or names.our_name(name) in names.OPTIONS:
        return True
    if words & _LENGTH_WORDS and "max" not in words:
        return not _are_the_lengths(plain, problem)
    if "local" in words and not words & _SIZE_WORDS and isinstance(plain, int | list):
        return plain is not True or "window" not in features
    return not words & SUMMARY_WORDS and _shaped_like_option(value, problem)


def meanings(name: str, value: object) -> list[str]:
    """Those of our options that fit both the name and the kind of value."""
    words = names.words_in(name)
    plain = plain_value(value)
    if isinstance(plain, bool):
        return ["causal"] if "causal" in words and not words & _NEGATIONS else []
    if isinstance(plain, str):
        return ["mask"] if _features_named(name, plain) or "mask" in words else []
    if words & _WINDOW_WORDS and isinstance(plain, list):
        return ["window_size"]
    if isinstance(plain, int) and words & {"left", "right"}:
        return ["window_size_left" if "left" in words else "window_size_right"]
    if isinstance(plain, int) and words & _WINDOW_WORDS:
        return ["sliding_window"]
    by_stem = {"cap": "softcap", "scale": "softmax_scale", "scaling": "softmax_scale", "drop": "dropout_p"}
    by_stem |= {"multiplier": "softmax_scale", "sink": "sink_tokens"}
    if isinstance(plain, int | float):
        return [ours for stem, ours in by_stem.items() if stem in name.lower() and "descale" not in words][:1]
    if not is_tensor(value):
        return []
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return ["cu_seqlens"] if value.ndim == 1 else []
    by_stem = {"alibi": "alibi_slopes", "slope": "alibi_slopes", "sink": "sink", "bias": "bias", "mask": "bias"}
    return [ours for stem, ours in by_stem.items() if stem in name.lower()][:1] or ["bias", "alibi_slopes", "sink"]


def _features(problem: Problem, used: Collection[str]) -> set[str]:
    features = set(problem.features)
    features.add("causal" if problem.mask != "none" and problem.window[1] == 0 else "noncausal")
    if problem.mask != "none":
        features.add("mask")
    if "sliding_window" in used:  # even one that is longer than the sequences
        features.add("window")
    return features


def _features_named(name: str, value: object) -> set[str]:
    """The features that a word such as "sliding_attention" asks for. A sentence or a path asks for none."""
    if _LABEL_WORDS & names.words_in(names.leaf(name)):
        return set()
    kinds = set()
    for text in value if isinstance(value, list) else [value]:
        if not isinstance(text, str) or "/" in text or len(text.split()) > 3:
            continue
        words = names.words_in(text)
        if not words & _NEGATIONS:
            kinds |= {_KINDS[word] for word in words & _KINDS.keys()}
        elif "causal" in words:
            kinds.add("noncausal")
    return kinds


def _repeats_the_problem(name: str, value: object, problem: Problem) -> bool:
    """Whether a number is the problem's own, as `local_size=8` is beside `--window 7,0`."""
    ours = names.our_name(name)
    if ours in ("softmax_scale", "softcap", "dropout_p") and isinstance(value, int | float):
        return abs(value) < 2**128 and math.isclose(value, getattr(problem, ours), rel_tol=1e-6)
    words = names.words_in(name)
    if not problem.windowed or not words & _WINDOW_WORDS or isinstance(value, bool):
        return False
    left, right = problem.window
    if isinstance(value, list):
        return value == [left, right]
    return isinstance(value, int) and value in ((right,) if "right" in words else (left, left + 1))


def _is_switched_off(name: str, value: object) -> bool:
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
    sides = (problem.seqlens_q, problem.seqlens_k)
    return any(lengths in ([], list(side), [max(side)], [sum(side)]) for side in sides)


def _shaped_like_option(value: object, problem: Problem) -> bool:
    """Like a bias or a mask, like slopes or sinks, or like the lengths or starts of the sequences."""
    if isinstance(value, RawBytes | TextValues):
        scores = problem.max_seqlen_q * problem.max_seqlen_k
        sizes = (scores, problem.heads * scores, problem.batch * problem.heads * scores)
        return any(count in sizes for count in element_counts(value))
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
