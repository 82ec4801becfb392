"""From the names in a dump to ours."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fmha_ref.files.stored import Entries, describe, is_tensor, to_bytes
from fmha_ref.problem.errors import BadInput, NotModelled


def _gradient(*names: str) -> str:
    return " ".join(f"d{name} grad_{name} grads_{name} {name}_grad" for name in names)


# Letter case and punctuation do not count. `out.1` is the second item of a tuple named `out`.
_TENSORS = {
    "q": "query queries query_states xq qkv.0",
    "k": "key keys key_states xk qkv.1",
    "v": "value values value_states xv qkv.2",
    "o": "out output attn_out attn_output out.0 output.0 outputs.0",
    "lse": "softmax_lse logsumexp log_sumexp out.1 output.1 outputs.1",
    "do": _gradient("o", "out", "output"),
    "dq": _gradient("q", "query") + " grads.0",
    "dk": _gradient("k", "key") + " grads.1 dk_expanded",
    "dv": _gradient("v", "value") + " grads.2 dv_expanded",
    "d": "softmax_d delta dsoftmax_sum",
    "dq_acc": "dq_accum",
    "bias": "attn_bias",
    "dbias": _gradient("bias", "attn_bias"),
    "alibi_slopes": "alibi_slope",
    "sink": "sinks sink_ptr",
    "dsink": _gradient("sink", "sinks"),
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
    "window_size_left": "window_left",
    "window_size_right": "window_right",
    "sink_tokens": "sink_size",
    "softmax_scale": "scale sm_scale scale_s scaling",
    "softcap": "logits_soft_cap",
    "dropout_p": "dropout p_drop p_dropout",
    "dropout_seed": "philox_seed drop_seed",
    "dropout_offset": "philox_offset drop_offset",
    "max_seqlen_q": "max_q",
    "max_seqlen_k": "max_seqlen_kv max_k",
    "kernel": "kernel_spec",
    "how_v3_bf16_cvt": "v3_bf16_cvt",
    "is_v3_atomic_fp32": "v3_atomic_fp32",
    **dict.fromkeys(("deterministic", "rng_state", "min_seqlen_q", "max_seqlen", "layout", "dtype", "pass"), ""),
}
_OUT_OF_SCOPE = {
    "paged KV": "block_table block_tables page_table kv_page_indices page_block_size",
    "append-KV": "k_cache v_cache kv_cache k_new v_new cache_seqlens cache_batch_idx cache_leftpad leftpad_k",
    "rotary embedding": "rotary_cos rotary_sin rotary_dim",
    "MLA": "qv q_pe k_pe q_nope kv_lora_rank",
    "a mask given as a tensor": "attn_mask attention_mask key_padding_mask query_padding_mask",
}
TENSORS = frozenset(_TENSORS)
_DECORATION = re.compile(r"[_.](host|dev|device|gpu|cpu|buf|tensor|unpad)$", re.IGNORECASE)


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


_OURS = {_plain(alias): name for name, aliases in (_TENSORS | _OPTIONS).items() for alias in (name, *aliases.split())}
_REFUSED = {_plain(name): feature for feature, names in _OUT_OF_SCOPE.items() for name in names.split()}


def our_name(name: str) -> str | None:
    """`inputs.Query` is q, and `grads.q` is dq."""
    parts = _DECORATION.sub("", name).split(".")
    return _OURS.get(_plain("".join(parts[-2:]))) or _OURS.get(_plain(parts[-1]))


def is_known(name: str) -> bool:
    return bool(our_name(name)) or _plain(name) in _REFUSED


def rename(entries: Entries, mapped: Mapping[str, str], notes: list[str]) -> tuple[Entries, dict[str, str]]:
    """The entries that mean something, by our names; and the dump's name for each. The rest go into a note."""
    sources = {_wanted(ours): _find(theirs, entries) for ours, theirs in mapped.items()}
    rest = {name: value for name, value in entries.items() if name not in sources.values()}
    prefix, suffix = ("", "") if "q" in sources else _affixes(rest)
    found: dict[str, list[str]] = {}
    for name, value in rest.items():
        bare = name.removeprefix(prefix).removesuffix(suffix)
        _refuse_out_of_scope(bare, value)
        if (ours := our_name(bare)) and ours not in sources and _can_be(ours, value):
            found.setdefault(ours, []).append(name)
    sources |= {ours: _choose(ours, names, entries) for ours, names in found.items()}
    if renamed := [f"{printable(x)} as {ours}" for ours, x in sources.items() if x != ours and ours in TENSORS]:
        notes.append(f"read {', '.join(renamed)}")
    unused = [name for name, value in rest.items() if name not in sources.values() and value is not None]
    if unused:
        notes.append(f"not used: {listing(entries, unused)}. To use one, name it as in --map o=NAME")
    return {ours: entries[name] for ours, name in sources.items() if entries[name] is not None}, sources


def printable(name: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def listing(entries: Entries, names: Iterable[str], most: int = 24) -> str:
    names = list(names)
    shown = [f"{describe(name)[1:-1]} ({describe(entries[name])})" for name in names[:most]]
    return ", ".join(shown) + (f" and {len(names) - most} more" if len(names) > most else "") or "nothing"


def _wanted(name: str) -> str:
    if not (ours := our_name(name)):
        raise BadInput(f"--map {name}=...: the left side must be one of our names, such as q, k, v, o, lse, do or dq")
    return ours


def _find(name: str, entries: Entries) -> str:
    """The entry with this name, or the only one that has it but for letter case, a file's suffix or a leading path."""
    if name in entries:
        return name
    for wanted in (name.lower(), name.lower().rpartition(".")[0]):
        if len(fits := [entry for entry in entries if f".{entry.lower()}".endswith(f".{wanted}")]) == 1:
            return fits[0]
    raise BadInput(f"--map names {name!r}, which is not one entry of the dump. It has {listing(entries, entries)}")


def _affixes(names: Iterable[str]) -> tuple[str, str]:
    """What surrounds q, k and v alike when they have no plain name, as in layer3_q_step7."""
    names = list(names)
    if any(our_name(name) in ("q", "qkv") for name in names):
        return "", ""
    roles: dict[tuple[str, str], set[str | None]] = {}
    for name in names:
        for word in re.finditer("[A-Za-z]+", name[:200]):
            roles.setdefault((name[: word.start()], name[word.end() :]), set()).add(_OURS.get(word[0].lower()))
    fits = [affixes for affixes, found in roles.items() if found >= {"q", "k", "v"}]
    return fits[0] if len(fits) == 1 else ("", "")


def _refuse_out_of_scope(name: str, value: Any) -> None:
    feature = _REFUSED.get(_plain(re.sub(r"(\.[0-9]+)+$", "", name).rpartition(".")[2]))  # a list of lists too
    unset = value is None or (value.size == 0 if isinstance(value, np.ndarray) else value in (0, "0"))
    if feature and not unset:
        raise NotModelled(f"the dump has {name} ({describe(value)}): {feature} is not modelled")


def _can_be(ours: str, value: Any) -> bool:
    """A number named d or k is a size, not a tensor."""
    if ours not in TENSORS:
        return True
    if "seqlens" in ours or ours in ("alibi_slopes", "sink") or ours.endswith("_descale"):
        return value is not None
    return is_tensor(value)


def _choose(ours: str, names: list[str], entries: Entries) -> str:
    """Of several entries that fit a name, the least nested. Equals must agree."""
    names = [name for name in names if entries[name] is not None] or names
    depth = min(name.count(".") for name in names)
    first, *others = (name for name in names if name.count(".") == depth)
    for other in others:
        if not _same(entries[first], entries[other]):
            raise BadInput(f"{first} and {other} differ, and either could be {ours}: choose with --map {ours}={first}")
    return first


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(to_bytes(a), to_bytes(b))
    return not is_tensor(a) and not is_tensor(b) and describe(a) == describe(b)
