"""Whether an entry of a dump belongs to the attention call: `kwargs.scale` does, and `lora.scaling` does not."""

from collections.abc import Mapping
from enum import Enum

import numpy as np

from fmha_ref.files import names
from fmha_ref.files.stored import Entries, Skipped
from fmha_ref.files.stored_options import plain_value


class Scope(Enum):
    CALL = "call"  # an option here binds
    UNCLEAR = "unclear"  # it binds, but outputs that are right only without it are not blamed on the kernel
    OTHER = "other"  # it has no bearing on the call


# Words in the names of dicts.
_CALL = {"kwargs", "kw", "args", "arguments", "options", "opts", "params", "input", "inputs", "output", "outputs"}
_CALL |= {"attn", "attention", "fmha", "mha", "flash", "sdpa", "kernel", "call", "ctx", "meta", "metadata"}
_CALL |= {"fwd", "bwd", "forward", "backward"}
_CONFIG = {"config", "cfg", "settings"}
_MODEL = {"model", "module", "net", "weights", "ema"}
_OTHER = {"optimizer", "optim", "scheduler", "scaler", "amp", "lora", "peft", "adapter", "cudnn", "backends"}
_OTHER |= {"tokenizer", "generation", "sampling", "dataset", "dataloader", "metrics", "rope"}
_OTHER |= {"proj", "linear", "mlp", "ffn", "norm", "layernorm", "embed", "embedding", "embeddings"}

_WINDOWS = ("sliding_window", "window_size", "window_size_left", "window_size_right")


def scopes_of(entries: Entries, mapped: Mapping[str, str]) -> dict[str, Scope]:
    """What --map names is the call's, wherever it lies."""
    chosen = names.mapped_in(entries, mapped)
    homes = _dicts_of_inputs(entries, chosen)
    windows_off = {
        names.dicts_around(name)
        for name, value in entries.items()
        if names.words_in(names.leaf(name)) == ["use", "sliding", "window"] and _is_false(value)
    }
    scopes = {}
    for name, value in entries.items():
        is_file = isinstance(value, Skipped) and value.size is not None  # its dot begins a suffix
        dicts = () if is_file else names.dicts_around(name)
        scope = _scope_of_dict(dicts, homes)
        ours = names.our_name(name)
        is_switched_off = ours == "sliding_window" and dicts in windows_off
        if is_switched_off or _masks_nothing(name, value) or _is_bias_of_a_layer(name, entries, scope):
            scope = Scope.OTHER
        elif ours in _WINDOWS and windows_off and scope is Scope.CALL:
            scope = Scope.UNCLEAR
        scopes[name] = scope
    return scopes | dict.fromkeys(chosen.values(), Scope.CALL)


def _dicts_of_inputs(entries: Entries, chosen: Mapping[str, str]) -> set[tuple[str, ...]]:
    """The dicts that hold q, k or v, and those around them."""
    inputs = {ours: min(found, key=lambda name: name.count(".")) for ours, found in names.candidates(entries).items()}
    paths = [names.dicts_around(name) for ours, name in (inputs | dict(chosen)).items() if ours in names.QKV]
    return {path[:depth] for path in paths for depth in range(len(path) + 1)} | {()}


def _scope_of_dict(dicts: tuple[str, ...], homes: set[tuple[str, ...]]) -> Scope:
    shared = max(depth for depth in range(len(dicts) + 1) if dicts[:depth] in homes)
    words = set(names.words_in(".".join(dicts[shared:])))
    if words & _OTHER or {"state", "dict"} <= words:
        return Scope.OTHER
    if words & _MODEL:  # a model's configuration may well describe its attention
        return Scope.UNCLEAR if words & {*_CONFIG, "args", "kwargs"} else Scope.OTHER
    if not words or (words & _CALL and words <= _CALL | _CONFIG):
        return Scope.CALL
    return Scope.UNCLEAR


def _is_bias_of_a_layer(name: str, entries: Entries, scope: Scope) -> bool:
    """A linear layer's bias has one axis, and a weight beside it. A configuration says `bias=True` of such layers."""
    words = set(names.words_in(names.leaf(name)))
    value = entries[name]
    if "bias" not in words or words & {"attn", "alibi", "rel", "relative", "pos", "position"}:
        return False
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return scope is Scope.UNCLEAR or name.removesuffix("bias") + "weight" in entries
    return scope is Scope.UNCLEAR and plain_value(value) is True


def _masks_nothing(name: str, value: object) -> bool:
    """All ones, or all zeros in a mask that is added to the scores."""
    if "mask" not in names.words_in(names.leaf(name)) or not isinstance(value, np.ndarray):
        return False
    if value.size <= 1 or value.dtype.kind in "US":
        return False
    if value.dtype.kind in "biu":
        return bool((value == 1).all())
    return bool((value == 0).all() or (value.ndim <= 2 and (value == 1).all()))


def _is_false(value: object) -> bool:
    plain = plain_value(value)
    return isinstance(plain, int) and not plain
