"""The options that a dump stores beside its tensors, with the meaning that flash-attention and AITER give them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.files.hints import Hints
from fmha_ref.files.log import Alternative, Log
from fmha_ref.files.stored import Entries, RawBytes, TextValues, describe, is_tensor
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import MASK_CODES, NO_MASK, UNBOUNDED, Mask, Masking, resolve_mask
from fmha_ref.problem.options import OptionValue, ProblemOption
from fmha_ref.problem.problem import OPTIONS, Problem

_MAX_ITEMS = 4
_MASKS: dict[str, Mask] = {"none": "none", "no_mask": "none", "top_left": "top_left", "bottom_right": "bottom_right"}
_MASKS |= {"causal": "bottom_right", **MASK_CODES}
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
# Arguments that PyTorch's scaled_dot_product_attention does not have.
_NOT_PYTORCHS = ("window_size", "window_size_left", "window_size_right", "how_v3_bf16_cvt", "is_v3_atomic_fp32")


def plain_value(value: object) -> object:
    """Python's own value for one that is stored as a small tensor, or as the text of safetensors' metadata."""
    if isinstance(value, TextValues):
        value = value.values
    if isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS:
        value = value.item() if value.size == 1 else value.ravel().tolist()
    if isinstance(value, bytes):
        value = value.decode("latin1")  # options are ASCII words
    return _from_text(value) if isinstance(value, str) else value


def _from_text(text: str) -> object:
    """What `str(value)` was made from, for numbers, flags, None and tuples of numbers."""
    words = [word.strip() for word in text[:200].strip().lower().strip("()[]").rstrip(",").split(",")]
    try:
        items = [_CONSTANTS[word] if word in _CONSTANTS else _number(word) for word in words]
    except ValueError:
        return text
    return items[0] if len(items) == 1 else items


def _number(word: str) -> int | float:
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def same_value(a: object, b: object) -> bool:
    """Whether two entries are copies. Tensors must have the same bits."""
    if isinstance(a, TextValues) and isinstance(b, TextValues):
        return np.array_equal(a.values, b.values, equal_nan=True)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and is_tensor(a):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, RawBytes) and isinstance(b, RawBytes):
        return np.array_equal(a.data, b.data)
    if isinstance(a, RawBytes) and isinstance(b, np.ndarray):
        return len(a.data) == b.nbytes and a.data.tobytes() == b.tobytes()
    a, b = plain_value(a), plain_value(b)
    return not is_tensor(a) and not is_tensor(b) and a == b


@dataclass(frozen=True)
class StoredOptions:
    """Typed access to the entries that were read."""

    entries: Entries  # by our names
    sources: Mapping[str, str]  # the dump's own name for each
    of_case_file: bool  # which leaves out options that are zero

    def value(self, name: str) -> object:
        return plain_value(self.entries.get(name))

    def word(self, name: str) -> str | None:
        value = self.value(name)
        if value is not None and not isinstance(value, str | int | np.dtype):
            raise self.wrong(name, "a word")
        return None if value is None else str(value).strip().lower()

    def number(self, name: str) -> float | None:
        value = self.value(name)
        if value is None:
            return None
        if not (isinstance(value, int | float) and abs(value) < 2**128):
            raise self.wrong(name, "a number")
        return float(value)

    def integers(self, name: str, counts: tuple[int, ...], form: str) -> list[int] | None:
        if (value := self.value(name)) is None:
            return None
        items = list(value[: _MAX_ITEMS + 1]) if isinstance(value, list | tuple) else [value]
        items = [_from_text(item) if isinstance(item, str) else item for item in items]
        whole = [int(x) for x in items if isinstance(x, int | float) and x % 1 == 0]
        if len(items) not in counts or len(whole) != len(items):
            raise self.wrong(name, form)
        return whole

    def integer(self, name: str) -> int | None:
        items = self.integers(name, (1,), "a whole number")
        return items[0] if items else None

    def flag(self, name: str) -> bool | None:
        items = self.integers(name, (1,), "true or false")
        if items not in (None, [0], [1]):
            raise self.wrong(name, "true or false")
        return bool(items[0]) if items else None

    def option(self, option: ProblemOption) -> OptionValue | None:
        """The stored value of a declared option."""
        readers = {bool: self.flag, int: self.integer, float: self.number}
        return readers[option.limits.type](option.name)

    def wrong(self, name: str, form: str) -> BadInput:
        return BadInput(f"the dump's {name} is {describe(self.entries[name])}; it must be {form}")


def host_arguments(stored: StoredOptions) -> dict[str, int]:
    """The arguments of AITER's calls that choose a build."""
    cast = stored.integer("how_v3_bf16_cvt")
    if cast is not None and cast not in V3_CASTS:
        raise stored.wrong("how_v3_bf16_cvt", "0, 1 or 2")
    given = {"how_v3_bf16_cvt": cast, "is_v3_atomic_fp32": stored.flag("is_v3_atomic_fp32")}
    return {name: int(value) for name, value in given.items() if value is not None}


def problem_options(stored: StoredOptions, shape: Problem, hints: Hints, log: Log) -> dict[str, Any]:
    """Problem's options: the user's, over the dump's. `shape` is the problem without them."""
    given = {option.field: stored.option(option) for option in OPTIONS}

    # These options can be stored in a second way too.
    seed, offset = stored.integers("rng_state", (2,), "a seed and an offset") or (None, None)
    given["dropout_seed"] = _agreed("rng_state", seed, "dropout_seed", stored.integer("dropout_seed"))
    given["dropout_offset"] = _agreed("rng_state", offset, "dropout_offset", stored.integer("dropout_offset"))
    given["launch_seqlen_q"] = _launch_seqlen(stored, "q", shape, log)
    given["launch_seqlen_k"] = _launch_seqlen(stored, "k", shape, log)
    stored_masking = _masking(stored, shape, hints, log)
    window = _window(stored)
    if window and len(window) == 3 and window[2]:
        given["sink_tokens"] = _agreed("window_size", window[2], "sink_tokens", stored.integer("sink_tokens") or None)

    masking = hints.masking(stored_masking or NO_MASK)
    if stored.flag("causal") and "mask" not in hints.options:
        masking = masking.without_later_keys()  # --window replaces the stored window, and not `causal`
    options = {name: value for name, value in given.items() if value is not None}
    options = {**options, **hints.options, **masking._asdict()}

    if stored_masking is None and not hints.states_mask:
        log.notes.append("the dump gives no mask: none is assumed (--mask, --window)")
    if "softmax_scale" not in options:
        log.notes.append(f"the dump gives no scale: 1/sqrt(hdim) = {shape.softmax_scale:.6g} is assumed (--scale)")
    if options.get("dropout_p") and "dropout_seed" not in options and not stored.of_case_file:
        raise BadInput("dropout_p is set, but the dump has no rng_state (or dropout_seed and dropout_offset)")
    return options


def _agreed(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    """An unsigned 64-bit number that two entries can give. torch holds it as int64."""
    given = {number % 2**64 for number in (value, other) if number is not None}
    if len(given) > 1:
        raise BadInput(f"the dump's {name} and {other_name} disagree")
    return min(given, default=None)


def _launch_seqlen(stored: StoredOptions, side: str, shape: Problem, log: Log) -> int | None:
    given = stored.integer(f"max_seqlen_{side}") or stored.integer("max_seqlen")
    longest = shape.max_seqlen_q if side == "q" else shape.max_seqlen_k
    if shape.varlen or given in (None, longest):
        return given
    if given is not None and given < longest:
        raise BadInput(
            f"max_seqlen_{side} is {given}, but the longest sequence has {longest} rows: is cu_seqlens_{side} missing?"
        )
    log.notes.append(f"max_seqlen_{side} is {given}, which only calls in group mode take")
    return None


def _masking(stored: StoredOptions, shape: Problem, hints: Hints, log: Log) -> Masking | None:
    """The dump's own mask and window, or None if it says nothing about them."""
    if isinstance(stored.value("mask"), np.ndarray | RawBytes):
        raise NotModelled(
            f"the dump has mask ({describe(stored.entries['mask'])}): a mask given as a tensor is not modelled"
        )
    causal = stored.flag("causal")
    word = stored.word("mask")
    if word is None and "mask" in stored.entries:  # the text "none"
        word = "none"
    if word is not None and word not in _MASKS:
        raise stored.wrong("mask", "none, top_left or bottom_right")
    mask = _MASKS.get(word or "")
    if causal and mask == "none":
        raise BadInput("the dump has causal set, and also mask=none")
    window = _window(stored) or _sliding_window(stored, shape, hints, log)
    if causal is None and mask is None and window is None:
        return None
    masking = resolve_mask(None if causal else mask, window[:2] if window else None, causal)
    if masking.window == UNBOUNDED:  # only a case file keeps a mask that hides nothing
        return masking if stored.of_case_file else NO_MASK
    if mask is None or mask == "none":
        mask = _alignment(stored, shape, hints, log)
    return Masking(mask, masking.window)


def _window(stored: StoredOptions) -> list[int] | None:
    """Left, right and perhaps sink tokens, from all entries that give a window by its sides."""
    form = "(left, right) or (left, right, sink tokens)"
    windows = {"window_size": stored.integers("window_size", (2, 3), form)}
    sides = [stored.integer("window_size_left"), stored.integer("window_size_right")]
    if sides != [None, None]:
        windows["window_size_left or window_size_right"] = [-1 if side is None else side for side in sides]
    sliding = stored.integers("sliding_window", (1, 2), "a number of keys, or (left, right)")
    if sliding and len(sliding) == 2:
        windows["sliding_window"] = sliding
    given = {name: [max(side, -1) for side in window] for name, window in windows.items() if window}
    lefts = {window[0] for window in given.values()}
    if len({(window[0], window[1]) for window in given.values()}) > 1:
        raise BadInput(f"the dump's {' and '.join(given)} disagree")
    if sliding and len(sliding) == 1 and sliding[0] > 0 and not lefts <= {sliding[0], sliding[0] - 1}:
        raise BadInput(f"the dump's sliding_window and {min(given)} disagree")
    return next(iter(given.values()), None)


def _sliding_window(stored: StoredOptions, shape: Problem, hints: Hints, log: Log) -> list[int] | None:
    """A model's `sliding_window` counts the keys that a row sees, its own among them."""
    keys = stored.integer("sliding_window")
    if keys is None or not 0 < keys < max(shape.max_seqlen_q, shape.max_seqlen_k):
        return None
    causal = hints.causal or stored.flag("causal") or _MASKS.get(stored.word("mask") or "", "none") != "none"
    window = [keys - 1, 0 if causal or "mask" in hints.options else keys - 1]
    if "window" not in hints.options:
        log.notes.append(f"sliding_window={keys} counts a row's own key, so the window is {tuple(window)} (--window)")
        others = [(keys, 0)] if window[1] == 0 else [(keys, keys), (keys - 1, 0), (keys, 0)]
        for left, right in others:
            other = replace(hints, options={**hints.options, "window": (left, right)})
            claim = f"sliding_window={keys} means the window ({left}, {right})"
            log.alternatives.append(Alternative(claim, f"--window {left},{right}", other))
    return window


def _alignment(stored: StoredOptions, shape: Problem, hints: Hints, log: Log) -> Mask:
    """For a dump that does not state it. It matters only where the lengths differ."""
    if shape.seqlens_q == shape.seqlens_k or hints.causal or "mask" in hints.options or not stored.flag("causal"):
        return "bottom_right"
    named_is_causal = "iscausal" in stored.sources["causal"].lower().replace("_", "")
    if not named_is_causal or shape.varlen or any(name in stored.entries for name in _NOT_PYTORCHS):
        log.notes.append("causal is taken as bottom_right, as in flash-attention and AITER (--mask)")
        return "bottom_right"
    inputs = [stored.sources.get(name, "").rpartition(".")[2].lower() for name in "qkv"]
    if inputs == ["query", "key", "value"]:
        log.notes.append("is_causal beside query, key and value is taken as top_left, as in PyTorch (--mask)")
        return "top_left"
    raise BadInput(
        f"the dump has is_causal, with {shape.max_seqlen_q} queries and {shape.max_seqlen_k} keys. "
        "Give --mask top_left if it is PyTorch's argument, or --mask bottom_right if it is AITER's"
    )
