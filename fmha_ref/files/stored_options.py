"""The options that a dump stores beside its tensors, with the meaning that flash-attention and AITER give them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fmha_ref.files.stored import Entries, RawBytes, TextValues, describe
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.problem import Problem

V3_BF16_CASTS = ("nearest_even", "nearest_away", "truncate")  # by AITER's how_v3_bf16_cvt
_MAX_ITEMS = 4
_MASKS = {"none": "none", "no_mask": "none", "top_left": "top_left", "bottom_right": "bottom_right"}
_MASKS |= {"causal": "bottom_right", "0": "none", "1": "top_left", "t": "top_left", "2": "bottom_right"}
_MASKS |= {"b": "bottom_right"}


class StoredOptions:
    """Typed access to values that may be Python's, small tensors, or the strings of safetensors' metadata."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries

    def value(self, name: str) -> Any:
        value = self.entries.get(name)
        if isinstance(value, TextValues):
            value = value.values
        if isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS:
            value = value.item() if value.size == 1 else value.ravel().tolist()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        return _from_text(value) if isinstance(value, str) else value

    def word(self, name: str) -> str | None:
        value = self.value(name)
        if value is not None and not isinstance(value, str | int | np.dtype):
            raise self.wrong(name, "a word")
        return None if value is None else str(value).strip().lower()

    def number(self, name: str) -> float | None:
        value = self.value(name)
        if value is not None and not (isinstance(value, int | float) and abs(value) < 2**128):
            raise self.wrong(name, "a number")
        return None if value is None else float(value)

    def integers(self, name: str, counts: tuple[int, ...], form: str) -> list[int] | None:
        if (value := self.value(name)) is None:
            return None
        items = list(value[: _MAX_ITEMS + 1]) if isinstance(value, list | tuple) else [value]
        items = [_from_text(item) if isinstance(item, str) else item for item in items]
        if len(items) not in counts or not all(isinstance(x, int | float) and x % 1 == 0 for x in items):
            raise self.wrong(name, form)
        return [int(x) for x in items]

    def integer(self, name: str) -> int | None:
        items = self.integers(name, (1,), "a whole number")
        return items[0] if items else None

    def flag(self, name: str) -> bool | None:
        items = self.integers(name, (1,), "true or false")
        if items not in (None, [0], [1]):
            raise self.wrong(name, "true or false")
        return bool(items[0]) if items else None

    def wrong(self, name: str, form: str) -> BadInput:
        return BadInput(f"the dump's {name} is {describe(self.entries[name])}; it must be {form}")


def _from_text(text: str) -> Any:
    """What `str(value)` was made from, for numbers, flags, None and tuples of numbers."""
    as_json = text[:200].strip().lower().replace("none", "null").strip("()[]").rstrip(",")
    try:
        items = json.loads(f"[{as_json}]")
    except (ValueError, RecursionError):
        return text
    return items[0] if len(items) == 1 else items


def problem_options(stored: StoredOptions, max_seqlen_k: int) -> dict[str, Any]:
    """Those of Problem's options that the dump gives."""
    state = stored.integers("rng_state", (2,), "a seed and an offset")
    seed, offset = state or (stored.integer("dropout_seed"), stored.integer("dropout_offset"))
    options = {
        "softmax_scale": stored.number("softmax_scale"),
        "softcap": stored.number("softcap"),
        "deterministic": stored.flag("deterministic"),
        "dropout_p": stored.number("dropout_p"),
        "dropout_seed": None if seed is None else seed % 2**64,  # torch holds them as int64
        "dropout_offset": None if offset is None else offset % 2**64,
        "min_seqlen_q": stored.integer("min_seqlen_q"),
        "sink_tokens": stored.integer("sink_tokens"),
        **_mask(stored, max_seqlen_k),
    }
    return {name: value for name, value in options.items() if value is not None}


def _mask(stored: StoredOptions, max_seqlen_k: int) -> dict[str, Any]:
    if isinstance(stored.value("mask"), np.ndarray | RawBytes):
        raise NotModelled(
            f"the dump has mask ({describe(stored.entries['mask'])}): a mask given as a tensor is not modelled"
        )
    causal, word = stored.flag("causal"), stored.word("mask")
    if word is None and isinstance(stored.entries.get("mask"), str):
        word = "none"
    if word is not None and word not in _MASKS:
        raise stored.wrong("mask", "none, top_left or bottom_right")
    sides = [stored.integer("window_size_left"), stored.integer("window_size_right")]
    window = stored.integers("window_size", (2, 3), "(left, right) or (left, right, sink tokens)") or sides
    if causal is None and word is None and window == [None, None]:
        return {}
    if causal and word and _MASKS[word] == "none":
        raise BadInput("the dump has causal set, and also mask=none")
    # Upstream takes a side that spans all keys as unbounded, and lets `causal` close the right side.
    left, right = (-1 if side is None or not 0 <= side < max_seqlen_k else side for side in window[:2])
    if causal or (word and _MASKS[word] != "none" and window == [None, None]):
        right = 0
    alignment = "top_left" if word and _MASKS[word] == "top_left" else "bottom_right"
    options = {"mask": "none" if (left, right) == (-1, -1) else alignment, "window": (left, right)}
    return options | ({"sink_tokens": window[2]} if len(window) == 3 and window[2] else {})


def check_max_seqlens(stored: StoredOptions, problem: Problem, notes: list[str]) -> None:
    for side, longest in (("q", problem.max_seqlen_q), ("k", problem.max_seqlen_k)):
        given = stored.integer(f"max_seqlen_{side}") or stored.integer("max_seqlen") or longest
        if given < longest:
            cause = "the kernel's grid would miss rows" if problem.varlen else f"is cu_seqlens_{side} missing?"
            raise BadInput(f"max_seqlen_{side} is {given}, but the longest sequence has {longest} rows: {cause}")
        if given > longest:
            notes.append(f"max_seqlen_{side} is {given}; the model takes the longest sequence's {longest}")


def describe_options(stored: StoredOptions, given: Mapping[str, Any], problem: Problem, notes: list[str]) -> None:
    """Say what was assumed. `given` holds the options that the dump or the user gave."""
    if "mask" not in given:
        notes.append("the dump gives no mask: none is assumed (--mask, --window)")
    elif stored.flag("causal") and problem.mask == "bottom_right" and problem.seqlens_q != problem.seqlens_k:
        notes.append("causal is taken as bottom_right, as in flash-attention; for PyTorch's SDPA give --mask top_left")
    if "softmax_scale" not in given:
        notes.append(f"the dump gives no scale: 1/sqrt(hdim) = {problem.softmax_scale:.6g} is assumed (--scale)")
    if problem.dropout_p and "dropout_seed" not in given:
        raise BadInput("dropout_p is set, but the dump has no rng_state (or dropout_seed and dropout_offset)")
    if (cast := stored.integer("how_v3_bf16_cvt")) in range(len(V3_BF16_CASTS)):
        notes.append(
            f"how_v3_bf16_cvt={cast} belongs in the kernel spec: aiter_v3's bf16_cast={V3_BF16_CASTS[cast or 0]}"
        )
    if (wide := stored.flag("is_v3_atomic_fp32")) is not None:
        notes.append(f"is_v3_atomic_fp32 belongs in the kernel spec: aiter_v3's atomic_bits={32 if wide else 16}")
