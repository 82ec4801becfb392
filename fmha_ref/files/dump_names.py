"""Finds which entry of a dump has which meaning: `inputs.query` is q, `kwargs.scale` is the scale, `lora.scale` is not.

"Our name" is the name that a case file would use. A dump's *sources* give, for each of our names, the entry to read.
"""

import re
from collections.abc import Iterable, Mapping
from enum import Enum

import numpy as np

from fmha_ref.files import paged_names
from fmha_ref.files.entries import Entries, Skipped, describe, escaped, is_tensor, listing, plain_value, same_value
from fmha_ref.files.hints import Hints
from fmha_ref.files.paged_names import paged_name, plain
from fmha_ref.problem import problem
from fmha_ref.problem.case import ignore_flag
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, DESCALES, FORWARD_OUTPUTS, SCALES, SECOND_RUN


def _gradient(*names: str) -> str:
    return " ".join(f"d{name} grad_{name} grads_{name} {name}_grad" for name in names)


# Each of our names, and its aliases. Letter case and punctuation do not count.
# `out.1` is the second item of a tuple named `out`.
_TENSORS = {
    "q": "query queries query_states xq qkv.0",
    "k": "key keys key_states xk qkv.1",
    "v": "value values value_states xv qkv.2",
    "o": "out output attn_out attn_output out.0 output.0 outputs.0",
    "lse": "softmax_lse final_lse logsumexp log_sumexp out.1 output.1 outputs.1",
    "do": _gradient("o", "out", "output"),
    "dq": _gradient("q", "query") + " grads.0",
    "dk": _gradient("k", "key") + " grads.1 dk_expanded",
    "dv": _gradient("v", "value") + " grads.2 dv_expanded",
    "d": "softmax_d delta dsoftmax_sum",
    "dq_acc": "dq_accum",
    "bias": "attn_bias",
    "dbias": _gradient("bias", "attn_bias"),
    "alibi_slopes": "alibi_slope alibi",
    "sink": "sinks sink_ptr sink_logits s_aux learnable_sink",
    "dsink": _gradient("sink", "sinks", "sink_logits"),
    "dqkv": _gradient("qkv"),
    "dkv": _gradient("kv"),
    **dict.fromkeys(("qkv", "kv", "dq_alt", "dq_acc_alt"), ""),
    **{f"{x}_scale": f"{x}_scales scale_{x}" for x in "qkv"},
    **{f"{x}_descale": f"descale_{x}" for x in "qkv"},
    "cu_seqlens": "",
    "cu_seqlens_q": "cu_seqlen_q cum_seq_q seqstart_q",
    "cu_seqlens_k": "cu_seqlens_kv cu_seqlen_k cu_seqlen_kv cum_seq_k seqstart_k",
    "cu_seqlens_q_padded": "",
    "cu_seqlens_k_padded": "cu_seqlens_kv_padded",
    "seqlens_q": "seqused_q",
    "seqlens_k": "seqused_k seqlens_kv",
}
_OPTIONS = {
    "causal": "is_causal",
    "mask": "mask_type",
    "window_size": "window",
    "sliding_window": "sliding_window_size",
    "window_size_left": "window_left",
    "window_size_right": "window_right",
    **{option.name: " ".join(option.aliases) for option in problem.OPTIONS},
    "kernel": "kernel_spec",
    "causal_alignment": "mask_alignment diagonal_alignment",
    "how_v3_bf16_cvt": "v3_bf16_cvt",
    "is_v3_atomic_fp32": "v3_atomic_fp32",
    **dict.fromkeys(("rng_state", "max_seqlen", "layout", "dtype", "pass"), ""),
}
_OUT_OF_SCOPE = {
    "append-KV": "k_new v_new",
    "a cache that is padded on the left": "cache_leftpad leftpad_k",
    "a scale for each page": "kv_block_descale",
    "rotary embedding": "rotary_cos rotary_sin rotary_dim",
    "a mask given as a tensor": "attn_mask attention_mask key_padding_mask query_padding_mask",
}
TENSORS = frozenset(_TENSORS) | paged_names.TENSORS
OPTIONS = frozenset(_OPTIONS) - {"kernel", "layout", "dtype", "pass", "rng_state"}  # those that change a result
OUTPUTS = frozenset({*FORWARD_OUTPUTS, *BACKWARD_OUTPUTS, *SECOND_RUN, "dqkv", "dkv"})
BACKWARD_TENSORS = OUTPUTS - set(FORWARD_OUTPUTS) | {"do"}
PACKED = {"qkv": ("q", "k", "v"), "kv": ("k", "v"), "dqkv": ("dq", "dk", "dv"), "dkv": ("dk", "dv")}
QKV = frozenset({"q", "k", "v", "kv", "qkv"}) | paged_names.CACHES | paged_names.QUERIES
OPERANDS = QKV | {"o", "lse", "do", "dq", "dk", "dv", "dqkv", "dkv"}  # the other names only modify a call
OPERANDS |= paged_names.INTEGERS - _TENSORS.keys()

# With one of these words, a name is about the training run or the benchmark: `scaler.scale`, `causal_time_ms`.
_JOB_WORDS = {"loss", "losses", "lr", "grad", "gradient", "scaler", "amp", "optimizer", "scheduler", "rope"}
_JOB_WORDS |= {"time", "times", "timing", "timings", "ms", "us", "latency", "tflops", "path", "dir"}
# Words in the names of dicts, by what the dict describes.
_CALL = {"kwargs", "kw", "args", "arguments", "options", "opts", "params", "input", "inputs", "output", "outputs"}
_CALL |= {"attn", "attention", "fmha", "mha", "flash", "sdpa", "kernel", "call", "ctx", "meta", "metadata"}
_CALL |= {"fwd", "bwd", "forward", "backward"}
_CONFIG = {"config", "cfg", "settings"}
_MODEL = {"model", "module", "net", "weights", "ema"}
_OTHER = {"optimizer", "optim", "scheduler", "scaler", "amp", "lora", "peft", "adapter", "cudnn", "backends"}
_OTHER |= {"tokenizer", "generation", "sampling", "dataset", "dataloader", "metrics", "rope"}
_OTHER |= {"proj", "linear", "mlp", "ffn", "norm", "layernorm", "embed", "embedding", "embeddings"}
_WINDOWS = ("sliding_window", "window_size", "window_size_left", "window_size_right")
_LIST_ITEMS = re.compile(r"(\.[0-9]+)+$")  # of a list of lists too
_DECORATION = re.compile(r"[_.](host|dev|device|gpu|cpu|buf|tensor|unpad)$", re.IGNORECASE)


class Scope(Enum):
    """Whether an entry belongs to the attention call."""

    CALL = "call"  # an option here is applied
    UNCLEAR = "unclear"  # it is applied, but outputs that are right only without it are not blamed on the kernel
    OTHER = "other"  # it has no bearing on the call


_OURS = {plain(alias): name for name, aliases in (_TENSORS | _OPTIONS).items() for alias in (name, *aliases.split())}
_REFUSED = {plain(name): feature for feature, names in _OUT_OF_SCOPE.items() for name in names.split()}


def our_name(name: str) -> str | None:
    """The meaning of a name, if it has one: `inputs.Query` is q, and `grads.q` is dq."""
    parts = _DECORATION.sub("", name).split(".")
    return _OURS.get(plain("".join(parts[-2:]))) or _OURS.get(plain(parts[-1]))


def is_known(name: str) -> bool:
    """Whether the name has a meaning, even one that is not modelled."""
    return bool(our_name(name) or paged_name(name)) or plain(name) in _REFUSED


def unpacked(names: Iterable[str]) -> set[str]:
    """These names of ours, with each packed tensor replaced by its parts."""
    return {part for name in names for part in PACKED.get(name, [name])}


def _dicts_around(name: str) -> tuple[str, ...]:
    """`a.b.scale` lies in a and b. `a.window.left` lies in a alone, since `window.left` is one of our names."""
    parts = _DECORATION.sub("", name).split(".")
    return tuple(parts[:-2] if plain("".join(parts[-2:])) in _OURS else parts[:-1])


def leaf(name: str) -> str:
    """The name without the dicts around it."""
    return name.split(".", len(_dicts_around(name)))[-1]


def _word_list(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name[:400]).lower())


def words_in(name: str) -> set[str]:
    """The words of a name, in lower case. `gpuOut_2` has gpu and out, and `dQ` is one word."""
    return set(_word_list(name))


def tensor_in(name: str) -> str | None:
    """The tensor that a part of a name stands for: dq in `dq_ck`, and dk in `ref_grad_k`."""
    if our_name(name) in TENSORS:
        return our_name(name)
    words = _word_list(name)
    for count in (3, 2, 1):
        for first in range(len(words) - count + 1):
            ours = _OURS.get("".join(words[first : first + count]))
            if ours in TENSORS:
                return ours
    return "o" if {"result", "results", "outputs"} & set(words) else None


def is_about_the_job(name: str) -> bool:
    """Whether a name belongs to the training run or the benchmark. Of our options, only `scale` is common there."""
    return our_name(name) not in OPTIONS - {"softmax_scale"} and bool(_JOB_WORDS & words_in(name))


def holds_integers(ours: str) -> bool:
    """Whether a tensor holds lengths, starts or page numbers."""
    return "seqlens" in ours or ours in paged_names.INTEGERS


def can_be(ours: str, value: object) -> bool:
    """Whether a value can have this meaning. A number named d or k is a size, and `alibi=True` is a switch."""
    if isinstance(value, Skipped):
        return False
    if ours == "rng_state":  # not the state of a whole generator
        return not isinstance(value, np.ndarray) or value.dtype != np.uint8
    if ours not in TENSORS:
        return True
    if holds_integers(ours) or ours in ("alibi_slopes", "sink", *DESCALES, "kv_descale"):  # or Python's numbers
        return value is not None and not isinstance(plain_value(value), bool | str) and not isinstance(value, str)
    return is_tensor(value)


def meanings_in(entries: Entries, hints: Hints) -> set[str]:
    """Those of our names that some entry has, by its own name or by --map."""
    return _candidates(entries).keys() | _mapped_in(entries, hints).keys()


def find_sources(entries: Entries, scopes: Mapping[str, Scope], hints: Hints) -> dict[str, str]:
    """For each of our names, the entry that has that meaning."""
    # A dict that is not the call's gives no option. It may still hold the only `out`.
    entries = {name: x for name, x in entries.items() if scopes[name] is not Scope.OTHER or our_name(name) in OPERANDS}
    sources = {}
    for ours, theirs in hints.names.items():
        name = _lookup(theirs, entries)
        if name is None:
            raise BadInput(f"--map names {theirs!r}, which is not one entry of the dump. It has {listing(entries)}")
        sources[_map_target(ours)] = name

    rest = {name: value for name, value in entries.items() if name not in sources.values()}
    _refuse_out_of_scope(rest)
    is_paged = bool(paged_names.signs(sources) or signs_of_paging(rest))
    for ours, found in _candidates(rest, "q" not in sources, is_paged).items():
        if ours not in sources:
            clear = [name for name in found if scopes[name] is not Scope.UNCLEAR and entries[name] is not None]
            sources[ours] = _choose(ours, clear if clear and ours not in OPERANDS else found, entries)

    if is_paged and not has_paged_sources(sources):
        raise BadInput(
            f"the dump is paged, but its table or its cache is no single tensor. It has {listing(entries)}. "
            "Choose one as in --map block_table=NAME, or leave out with --ignore what the kernel did not get"
        )

    # AITER and CK name E8M0 block scales `q_descale`, as they name fp8's one factor. The type tells them apart.
    for descale, scale in () if is_paged else zip(DESCALES, SCALES, strict=True):
        value = entries[sources[descale]] if descale in sources else None
        one_byte = isinstance(value, np.ndarray) and value.itemsize == 1
        if scale not in sources and (one_byte or (value is not None and hints.dtype in ("mxfp8", "mxfp4"))):
            sources[scale] = sources.pop(descale)
    return sources


def _candidates(entries: Entries, with_affixes: bool = True, is_paged: bool = False) -> dict[str, list[str]]:
    """For each of our names, the entries that may have that meaning."""
    prefix, suffix = _affixes(entries) if with_affixes else ("", "")
    found: dict[str, list[str]] = {}
    for name, value in entries.items():
        bare = name.removeprefix(prefix).removesuffix(suffix)
        ours = (is_paged and _paged_meaning(bare, value)) or our_name(bare)
        if ours and can_be(ours, value) and (ours in TENSORS or not is_about_the_job(bare)):
            found.setdefault(ours, []).append(name)
    return found


def signs_of_paging(entries: Entries) -> list[str]:
    """The entries whose names show that the dump is paged."""
    prefix, suffix = _affixes(entries)
    bare = {name: name.removeprefix(prefix).removesuffix(suffix) for name, value in entries.items() if _is_set(value)}
    last_parts = {name: _last_part(_LIST_ITEMS.sub("", rest)) for name, rest in bare.items()}
    signs = paged_names.signs(last_parts.values())
    return [name for name, part in last_parts.items() if part in signs]


def has_paged_sources(sources: Mapping[str, str]) -> bool:
    """Whether the entries that are read make a paged call. Only such a call has a source for `page_size`."""
    return bool(paged_names.signs(sources)) or "page_size" in sources


def _is_set(value: object) -> bool:
    return value is not None and (value.size > 0 if isinstance(value, np.ndarray) else value not in (0, "0"))


def _last_part(name: str) -> str:
    return _DECORATION.sub("", name).rpartition(".")[2]


def _paged_meaning(name: str, value: object) -> str | None:
    """A number named `seqlen_k` is the size of a test, and only a tensor of that name has the lengths."""
    ours = paged_name(_last_part(name))
    if not _is_set(value) or (ours == "seqlens_k" and not (is_tensor(value) or isinstance(value, list))):
        return None
    return ours


def _mapped_in(entries: Entries, hints: Hints) -> dict[str, str]:
    """Those of our names that --map finds among these entries, each with its entry."""
    found = {_map_target(ours): _lookup(theirs, entries) for ours, theirs in hints.names.items()}
    return {ours: name for ours, name in found.items() if name}


def _map_target(name: str) -> str:
    ours = our_name(name) or paged_name(name)
    if not ours:
        raise BadInput(f"--map {name}=...: the left side must be one of our names, such as q, k, v, o, lse, do or dq")
    return ours


def _lookup(name: str, entries: Entries) -> str | None:
    """The entry with this name, or the only one that has it but for letter case, a file's suffix or a leading path."""
    if name in entries:
        return name
    file = name.lower().rpartition("/")[2]
    for wanted in (name.lower(), file.rpartition(".")[0]):
        fits = [entry for entry in entries if f".{entry.lower()}".endswith(f".{wanted}")]
        if len(fits) == 1:
            return fits[0]
    return None


def _affixes(entries: Entries) -> tuple[str, str]:
    """The prefix and the suffix that q, k and v share when they have no plain name, as in layer3_q_step7."""
    if any(our_name(name) in ("q", "qkv") for name in entries):
        return "", ""
    meanings: dict[tuple[str, str], set[str | None]] = {}
    for name in entries:
        for word in re.finditer("[A-Za-z]+", name[:200]):
            affixes = (name[: word.start()], name[word.end() :])
            meanings.setdefault(affixes, set()).add(_OURS.get(word[0].lower()))
    fits = [affixes for affixes, found in meanings.items() if found >= {"q", "k", "v"}]
    return fits[0] if len(fits) == 1 else ("", "")


def _refuse_out_of_scope(entries: Entries) -> None:
    prefix, suffix = _affixes(entries)
    causes = {}
    for name, value in entries.items():
        whole = _LIST_ITEMS.sub("", name)
        feature = _REFUSED.get(plain(whole.removeprefix(prefix).removesuffix(suffix).rpartition(".")[2]))
        if feature and _is_set(value):
            causes[escaped(whole)] = f"{escaped(name)} ({describe(value)}): {feature} is not modelled"
    if causes:
        raise NotModelled(
            f"the dump has {'; and '.join(causes.values())}. "
            f"Leave out what the kernel did not get, with {ignore_flag(causes)}"
        )


def _choose(ours: str, names: list[str], entries: Entries) -> str:
    """Of several entries that fit a name, the least nested. Equals must agree, unless they are outputs.

    An output that is not chosen is reported as unchecked, which stops `verify` but not `run`.
    """
    names = [name for name in names if entries[name] is not None] or names
    depth = min(name.count(".") for name in names)
    first, *others = sorted((name for name in names if name.count(".") == depth), key=lambda name: name != ours)
    for other in others:
        if ours not in OUTPUTS and not same_value(entries[first], entries[other]):
            raise BadInput(
                f"{escaped(first)} and {escaped(other)} differ, and either could be {ours}: "
                f"choose with --map {ours}={escaped(first)}, or leave one out, as in {ignore_flag([escaped(other)])}"
            )
    return first


def scopes_of(entries: Entries, hints: Hints) -> dict[str, Scope]:
    """Whether each entry belongs to the call. What --map names does, wherever it lies."""
    mapped = _mapped_in(entries, hints)
    input_dicts = _dicts_of_inputs(entries, mapped)
    windows_off = set()  # the dicts with use_sliding_window=False
    for name, value in entries.items():
        if _word_list(leaf(name)) == ["use", "sliding", "window"]:
            switch = plain_value(value)
            if isinstance(switch, int) and not switch:
                windows_off.add(_dicts_around(name))

    scopes = {}
    for name, value in entries.items():
        is_file = isinstance(value, Skipped) and value.file_size is not None  # its dot begins a suffix
        dicts = () if is_file else _dicts_around(name)
        scope = _scope_of_dict(dicts, input_dicts)
        is_switched_off = our_name(name) == "sliding_window" and dicts in windows_off
        if is_switched_off or _masks_nothing(name, value) or _is_bias_of_a_layer(name, entries, scope):
            scope = Scope.OTHER
        elif our_name(name) in _WINDOWS and windows_off and scope is Scope.CALL:
            scope = Scope.UNCLEAR
        scopes[name] = scope
    return scopes | dict.fromkeys(mapped.values(), Scope.CALL)


def _dicts_of_inputs(entries: Entries, mapped: dict[str, str]) -> set[tuple[str, ...]]:
    """The dicts that hold q, k or v, and those around them."""
    candidates = _candidates(entries, is_paged=bool(signs_of_paging(entries)))
    outermost = {ours: min(found, key=lambda name: name.count(".")) for ours, found in candidates.items()}
    paths = [_dicts_around(name) for ours, name in (outermost | mapped).items() if ours in QKV]
    return {path[:depth] for path in paths for depth in range(len(path) + 1)} | {()}


def _scope_of_dict(dicts: tuple[str, ...], input_dicts: set[tuple[str, ...]]) -> Scope:
    """Only the part of a dict's path that leads away from q, k and v counts."""
    shared = max(depth for depth in range(len(dicts) + 1) if dicts[:depth] in input_dicts)
    words = words_in(".".join(dicts[shared:]))
    if words & _OTHER or {"state", "dict"} <= words:
        return Scope.OTHER
    if words & _MODEL:  # a model's configuration may well describe its attention
        return Scope.UNCLEAR if words & {*_CONFIG, "args", "kwargs"} else Scope.OTHER
    if not words or (words & _CALL and words <= _CALL | _CONFIG):
        return Scope.CALL
    return Scope.UNCLEAR


def _is_bias_of_a_layer(name: str, entries: Entries, scope: Scope) -> bool:
    """A linear layer's bias has one axis, and a weight beside it. A configuration says `bias=True` of such layers."""
    words = words_in(leaf(name))
    value = entries[name]
    if "bias" not in words or words & {"attn", "alibi", "rel", "relative", "pos", "position"}:
        return False
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return scope is Scope.UNCLEAR or name.removesuffix("bias") + "weight" in entries
    return scope is Scope.UNCLEAR and plain_value(value) is True


def _masks_nothing(name: str, value: object) -> bool:
    """Whether it is a mask of all ones, or one of all zeros that is added to the scores."""
    if "mask" not in words_in(leaf(name)) or not isinstance(value, np.ndarray):
        return False
    if value.size <= 1 or value.dtype.kind in "US" or value.dtype.type is np.void:
        return False
    if value.dtype.kind in "biu":
        return bool((value == 1).all())
    return bool((value == 0).all() or (value.ndim <= 2 and (value == 1).all()))
