"""The options that a dump stores beside its tensors, with the meaning that flash-attention and AITER give them."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.files.dump_log import Log
from fmha_ref.files.entries import MAX_OPTION_ITEMS, Dump, RawBytes, describe, plain_value
from fmha_ref.files.hints import LAYOUTS
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import MASK_CODES, NO_MASK, UNBOUNDED, Mask, Masking, resolve_mask
from fmha_ref.problem.options import COUNT
from fmha_ref.problem.problem import OPTIONS, Problem

_MASKS: dict[str, Mask] = {"none": "none", "no_mask": "none", "top_left": "top_left", "bottom_right": "bottom_right"}
_MASKS |= {"causal": "bottom_right", **MASK_CODES}
_ALIGNMENTS: dict[str, Mask] = {"top_left": "top_left", "bottom_right": "bottom_right"}
_ALIGNMENTS |= {"upper_left": "top_left", "lower_right": "bottom_right"}  # as PyTorch calls them
_LAYOUTS = {layout: layout for layout in LAYOUTS} | {"thd": "bshd", "kvpacked": "bshd", "qkvpacked": "bshd"}
# Arguments that PyTorch's scaled_dot_product_attention does not have.
_NOT_PYTORCHS = ("window_size", "window_size_left", "window_size_right", "how_v3_bf16_cvt", "is_v3_atomic_fp32")


class StoredOptions:
    """Reads a dump's options by our names. Each method returns None for an option that the dump lacks."""

    def __init__(self, dump: Dump, sources: Mapping[str, str], log: Log) -> None:
        self.entries = {ours: dump.entries[name] for ours, name in sources.items()}
        self.of_case_file = dump.header is not None  # which leaves out options that are zero
        self._sources = sources
        self._log = log
        self._hints = log.hints

    def word(self, name: str) -> str | None:
        """An option that is text, in lower case."""
        value = self._value(name)
        if value is not None and not isinstance(value, str | int | np.dtype):
            raise self._wrong(name, "a word")
        return None if value is None else str(value).strip().lower()

    def layout(self) -> str | None:
        """The order of the axes of q, k and v."""
        word = self.word("layout")
        if word is not None and word not in _LAYOUTS:
            self._log.notes.append(f"not used: layout ({describe(word)})")
        return _LAYOUTS.get(word or "")

    def count(self, name: str) -> int | None:
        """An option that is a whole number from 1 up."""
        count = self._integer(name)
        if count is not None and (count not in COUNT or isinstance(self._value(name), bool)):
            raise self._wrong(name, COUNT.description)
        return count

    def kernel(self) -> str | None:
        """The kernel spec."""
        value = self._value("kernel")
        if isinstance(value, str) and (self.of_case_file or re.fullmatch(r"\w+:\w+(,.*)?", value.strip())):
            return value.strip()
        if value is not None:
            self._log.notes.append(f"not used: kernel ({describe(value)}), which is no kernel spec")
        return None

    def build_arguments(self) -> dict[str, int]:
        """The stored arguments that choose a build, for `Case.call`. What they mean is for a family to say."""
        cast = self._integer("how_v3_bf16_cvt")
        if cast not in (None, 0, 1, 2):
            raise self._wrong("how_v3_bf16_cvt", "0, 1 or 2")
        given = {"how_v3_bf16_cvt": cast, "is_v3_atomic_fp32": self._flag("is_v3_atomic_fp32")}
        return {name: int(value) for name, value in given.items() if value is not None}

    def problem_options(self, shape: Problem) -> dict[str, object]:
        """The fields of Problem: the user's, over the dump's. `shape` is the problem without any."""
        hints = self._hints
        readers = {bool: self._flag, int: self._integer, float: self._number}
        given = {option.field: readers[option.limits.type](option.name) for option in OPTIONS}

        # These options can be stored in a second way too.
        seed, offset = self._integers("rng_state", (2,), "a seed and an offset") or (None, None)
        given["dropout_seed"] = _agreed("rng_state", seed, "dropout_seed", self._integer("dropout_seed"))
        given["dropout_offset"] = _agreed("rng_state", offset, "dropout_offset", self._integer("dropout_offset"))
        given["launch_seqlen_q"] = self._launch_seqlen("q", shape)
        given["launch_seqlen_k"] = self._launch_seqlen("k", shape)
        stored_masking = self._masking(shape)
        window = self._window()
        if window and len(window) == 3 and window[2]:
            sink_tokens = self._integer("sink_tokens") or None
            given["sink_tokens"] = _agreed("window_size", window[2], "sink_tokens", sink_tokens)

        masking = hints.masking(stored_masking or NO_MASK)
        if self._flag("causal") and "mask" not in hints.options:
            masking = masking.without_later_keys()  # --window replaces the stored window, and not `causal`
        stored = {name: value for name, value in given.items() if value is not None}
        options = {**stored, **hints.options, **masking._asdict()}

        if stored_masking is None and not hints.states_mask:
            self._log.notes.append("the dump gives no mask: none is assumed (--mask, --window)")
        if "softmax_scale" not in options:
            default = f"1/sqrt(hdim) = {shape.softmax_scale:.6g}"
            self._log.notes.append(f"the dump gives no scale: {default} is assumed (--scale)")
        if options.get("dropout_p") and "dropout_seed" not in options and not self.of_case_file:
            raise BadInput("dropout_p is set, but the dump has no rng_state (or dropout_seed and dropout_offset)")
        return options

    def _launch_seqlen(self, side: str, shape: Problem) -> int | None:
        name = f"max_seqlen_{side}"
        given = self._integer(name) or self._integer("max_seqlen")
        longest = shape.max_seqlen_q if side == "q" else shape.max_seqlen_k
        if given is None or given == longest or shape.varlen or (shape.paging and side == "k"):
            return given
        if given < longest:
            raise BadInput(
                f"{name} is {given}, but the longest sequence has {longest} rows: is cu_seqlens_{side} missing?"
            )
        self._log.notes.append(f"{name} is {given}, which only calls in group mode take")
        return None

    def _masking(self, shape: Problem) -> Masking | None:
        if isinstance(self._value("mask"), np.ndarray | RawBytes):
            raise NotModelled(
                f"the dump has mask ({describe(self.entries['mask'])}): a mask given as a tensor is not modelled"
            )
        causal = self._flag("causal")
        word = self.word("mask")
        if word is None and "mask" in self.entries:  # the text "none"
            word = "none"
        if word is not None and word not in _MASKS:
            raise self._wrong("mask", "none, top_left or bottom_right")
        mask = _MASKS.get(word or "")
        if causal and mask == "none":
            raise BadInput("the dump has causal set, and also mask=none")
        window = self._window() or self._sliding_window(shape, is_masked=bool(causal) or mask not in (None, "none"))
        if causal is None and mask is None and window is None:
            return None
        masking = resolve_mask(None if causal else mask, window[:2] if window else None, causal)
        if masking.window == UNBOUNDED:  # only a case file keeps a mask that hides nothing
            return masking if self.of_case_file else NO_MASK
        aligned = self._stored_alignment()
        if aligned and mask in _ALIGNMENTS and mask != aligned and word != "causal":
            raise BadInput(f"the dump has mask={mask}, and also causal_alignment={aligned}")
        if aligned or mask is None or mask == "none":
            mask = aligned or self._alignment(shape)
        return Masking(mask, masking.window)

    def _window(self) -> list[int] | None:
        """Left, right and perhaps sink tokens, from all entries that give a window by its sides."""
        windows = {"window_size": self._integers("window_size", (2, 3), "(left, right) or (left, right, sink tokens)")}
        sides = [self._integer("window_size_left"), self._integer("window_size_right")]
        if sides != [None, None]:
            windows["window_size_left or window_size_right"] = [-1 if side is None else side for side in sides]
        sliding = self._integers("sliding_window", (1, 2), "a number of keys, or (left, right)")
        if sliding and len(sliding) == 2:
            windows["sliding_window"] = sliding
        given = {name: [max(side, -1) for side in window] for name, window in windows.items() if window}
        lefts = {window[0] for window in given.values()}
        if len({(window[0], window[1]) for window in given.values()}) > 1:
            raise BadInput(f"the dump's {' and '.join(given)} disagree")
        if sliding and len(sliding) == 1 and sliding[0] > 0 and not lefts <= {sliding[0], sliding[0] - 1}:
            raise BadInput(f"the dump's sliding_window and {min(given)} disagree")
        return next(iter(given.values()), None)

    def _sliding_window(self, shape: Problem, is_masked: bool) -> list[int] | None:
        """A model's `sliding_window` counts the keys that a row sees, its own among them."""
        hints = self._hints
        keys = self._integer("sliding_window")
        if keys is None or not 0 < keys < max(shape.max_seqlen_q, shape.max_seqlen_k):
            return None
        causal = is_masked or hints.causal or "mask" in hints.options
        window = [keys - 1, 0 if causal else keys - 1]
        if "window" not in hints.options:
            note = f"sliding_window={keys} counts a row's own key, so the window is {tuple(window)} (--window)"
            self._log.notes.append(note)
            others = [(keys, 0)] if window[1] == 0 else [(keys, keys), (keys - 1, 0), (keys, 0)]
            for left, right in others:
                other = replace(hints, options={**hints.options, "window": (left, right)})
                claim = f"sliding_window={keys} means the window ({left}, {right})"
                self._log.offer(claim, f"--window {left},{right}", other)
        return window

    def _stored_alignment(self) -> Mask | None:
        word = self.word("causal_alignment")
        if word is not None and word not in _ALIGNMENTS:
            raise self._wrong("causal_alignment", "top_left or bottom_right")
        return _ALIGNMENTS.get(word or "")

    def _alignment(self, shape: Problem) -> Mask:
        """Where the diagonal lies, for a dump that does not say. It matters only where the lengths differ."""
        user_says = self._hints.causal or "mask" in self._hints.options
        if shape.seqlens_q == shape.seqlens_k or user_says or not self._flag("causal"):
            return "bottom_right"
        named_is_causal = "iscausal" in self._sources["causal"].lower().replace("_", "")
        is_not_pytorchs = shape.varlen or shape.paging or any(name in self.entries for name in _NOT_PYTORCHS)
        if not named_is_causal or is_not_pytorchs:
            self._log.notes.append("causal is taken as bottom_right, as in flash-attention and AITER (--mask)")
            return "bottom_right"
        inputs = [self._sources.get(name, "").rpartition(".")[2].lower() for name in "qkv"]
        if inputs == ["query", "key", "value"]:
            self._log.notes.append("is_causal beside query, key and value is taken as top_left, as in PyTorch (--mask)")
            return "top_left"
        raise BadInput(
            f"the dump has is_causal, with {shape.max_seqlen_q} queries and {shape.max_seqlen_k} keys. "
            "Give --mask top_left if it is PyTorch's argument, or --mask bottom_right if it is AITER's"
        )

    def _value(self, name: str) -> object:
        return plain_value(self.entries.get(name))

    def _number(self, name: str) -> float | None:
        value = self._value(name)
        if value is None:
            return None
        if not (isinstance(value, int | float) and abs(value) < 2**128):
            raise self._wrong(name, "a number")
        return float(value)

    def _integers(self, name: str, counts: tuple[int, ...], form: str) -> list[int] | None:
        value = self._value(name)
        if value is None:
            return None
        items = list(value[: MAX_OPTION_ITEMS + 1]) if isinstance(value, list | tuple) else [value]
        items = [plain_value(item) if isinstance(item, str) else item for item in items]
        whole = [int(x) for x in items if isinstance(x, int | float) and x % 1 == 0]
        if len(items) not in counts or len(whole) != len(items):
            raise self._wrong(name, form)
        return whole

    def _integer(self, name: str) -> int | None:
        items = self._integers(name, (1,), "a whole number")
        return items[0] if items else None

    def _flag(self, name: str) -> bool | None:
        items = self._integers(name, (1,), "true or false")
        if items not in (None, [0], [1]):
            raise self._wrong(name, "true or false")
        return bool(items[0]) if items else None

    def _wrong(self, name: str, form: str) -> BadInput:
        return BadInput(f"the dump's {name} is {describe(self.entries[name])}; it must be {form}")


def _agreed(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    """An unsigned 64-bit number that two entries can give. torch holds it as int64."""
    given = {number % 2**64 for number in (value, other) if number is not None}
    if len(given) > 1:
        raise BadInput(f"the dump's {name} and {other_name} disagree")
    return min(given, default=None)
