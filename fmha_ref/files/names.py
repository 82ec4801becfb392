"""From the names in a dump to ours."""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from fmha_ref.files.stored import Entries, Skipped, describe, is_tensor
from fmha_ref.files.stored_options import plain_value, same_value
from fmha_ref.problem import printing, problem
from fmha_ref.problem.case import ignore_flag
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, FORWARD_OUTPUTS, SECOND_RUN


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
    "how_v3_bf16_cvt": "v3_bf16_cvt",
    "is_v3_atomic_fp32": "v3_atomic_fp32",
    **dict.fromkeys(("rng_state", "max_seqlen", "layout", "dtype", "pass"), ""),
}
_OUT_OF_SCOPE = {
    "paged KV": "block_table block_tables page_table kv_page_indices page_block_size",
    "append-KV": "k_cache v_cache kv_cache k_new v_new cache_seqlens cache_batch_idx cache_leftpad leftpad_k",
    "rotary embedding": "rotary_cos rotary_sin rotary_dim",
    "MLA": "qv q_pe k_pe q_nope kv_lora_rank",
    "a mask given as a tensor": "attn_mask attention_mask key_padding_mask query_padding_mask",
}
TENSORS = frozenset(_TENSORS)
OPTIONS = frozenset(_OPTIONS) - {"kernel", "layout", "dtype", "pass", "rng_state"}  # those that change a result
OUTPUTS = frozenset({*FORWARD_OUTPUTS, *BACKWARD_OUTPUTS, *SECOND_RUN, "dqkv", "dkv"})
QKV = frozenset({"q", "k", "v", "kv", "qkv"})
OF_THE_BACKWARD = OUTPUTS - set(FORWARD_OUTPUTS) | {"do"}
OPERANDS = QKV | {"o", "lse", "do", "dq", "dk", "dv", "dqkv", "dkv"}  # the other names only modify a call
# With one of these words, a name is about the training run or the benchmark: `scaler.scale`, `causal_time_ms`.
_OF_THE_RUN = {"loss", "losses", "lr", "grad", "gradient", "scaler", "amp", "optimizer", "scheduler", "rope"}
_OF_THE_RUN |= {"time", "times", "timing", "timings", "ms", "us", "latency", "tflops", "path", "dir"}
# With one of these words, a name says something about a tensor, and is not the tensor: `o_shape`, `dq_error`.
SUMMARY_WORDS = {"shape", "stride", "strides", "err", "error", "errors", "diff", "norm", "norms", "max", "mean", "sum"}
SUMMARY_WORDS |= {"ids", "weight", "weights", "proj", "step", "steps", "seed", "seeds", "hash", "checksum"}
_DECORATION = re.compile(r"[_.](host|dev|device|gpu|cpu|buf|tensor|unpad)$", re.IGNORECASE)


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


_OURS = {_plain(alias): name for name, aliases in (_TENSORS | _OPTIONS).items() for alias in (name, *aliases.split())}
_REFUSED = {_plain(name): feature for feature, names in _OUT_OF_SCOPE.items() for name in names.split()}


def our_name(name: str) -> str | None:
    """`inputs.Query` is q, and `grads.q` is dq."""
    parts = _DECORATION.sub("", name).split(".")
    return _OURS.get(_plain("".join(parts[-2:]))) or _OURS.get(_plain(parts[-1]))


def dicts_around(name: str) -> tuple[str, ...]:
    """`a.b.scale` lies in a and b. `a.window.left` lies in a alone, since `window.left` is one of our names."""
    parts = _DECORATION.sub("", name).split(".")
    return tuple(parts[:-2] if _plain("".join(parts[-2:])) in _OURS else parts[:-1])


def leaf(name: str) -> str:
    """The name without the dicts around it."""
    return name.split(".", len(dicts_around(name)))[-1]


def is_known(name: str) -> bool:
    return bool(our_name(name)) or _plain(name) in _REFUSED


def words_in(name: str) -> list[str]:
    """`gpuOut_2` has gpu and out. `dQ` is one word."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name[:400]).lower())


def tensor_in(name: str) -> str | None:
    """The tensor that a name alludes to: `dq_ck` to dq, and `ref_grad_k` to dk."""
    if our_name(name) in TENSORS:
        return our_name(name)
    words = words_in(name)
    for count in (3, 2, 1):
        for first in range(len(words) - count + 1):
            ours = _OURS.get("".join(words[first : first + count]))
            if ours in TENSORS:
                return ours
    return "o" if {"result", "results", "outputs"} & set(words) else None


def is_of_the_run(name: str) -> bool:
    """Of the options' names, only `scale` is common outside attention."""
    return our_name(name) not in OPTIONS - {"softmax_scale"} and not _OF_THE_RUN.isdisjoint(words_in(name))


def find_sources(entries: Entries, mapped: Mapping[str, str], unclear: Collection[str]) -> dict[str, str]:
    """For each of our names, the entry that has that meaning. An `unclear` entry gives way to any other."""
    sources = {_wanted(ours): _find(theirs, entries) for ours, theirs in mapped.items()}
    rest = {name: value for name, value in entries.items() if name not in sources.values()}
    prefix, suffix = _affixes(rest)
    _refuse_out_of_scope(rest, prefix, suffix)
    for ours, found in candidates(rest, with_affixes="q" not in sources).items():
        if ours not in sources:
            clear = [name for name in found if name not in unclear and entries[name] is not None]
            sources[ours] = _choose(ours, found if ours in OPERANDS else clear or found, entries)
    return sources


def candidates(entries: Entries, with_affixes: bool = True) -> dict[str, list[str]]:
    """For each of our names, the entries that may have that meaning."""
    prefix, suffix = _affixes(entries) if with_affixes else ("", "")
    found: dict[str, list[str]] = {}
    for name, value in entries.items():
        bare = name.removeprefix(prefix).removesuffix(suffix)
        ours = our_name(bare)
        if ours and can_be(ours, value) and (ours in TENSORS or not is_of_the_run(bare)):
            found.setdefault(ours, []).append(name)
    return found


def mapped_in(entries: Entries, mapped: Mapping[str, str]) -> dict[str, str]:
    """Those of our names that --map finds among these entries, each with its entry."""
    found = {_wanted(ours): _lookup(theirs, entries) for ours, theirs in mapped.items()}
    return {ours: name for ours, name in found.items() if name}


def printable(name: str) -> str:
    """A name from a file must not steer the terminal. Unlike other text, it may not hold a line break or a tab."""
    return printing.printable(name).replace("\n", r"\n").replace("\t", r"\t")


def shortlist(names: Iterable[str], most: int = 24) -> str:
    names = list(names)
    shown = ", ".join(printable(name[:200]) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "") or "nothing"


def listing(entries: Entries) -> str:
    return shortlist(f"{name[:60]} ({describe(value)})" for name, value in entries.items())


def _wanted(name: str) -> str:
    if not (ours := our_name(name)):
        raise BadInput(f"--map {name}=...: the left side must be one of our names, such as q, k, v, o, lse, do or dq")
    return ours


def _lookup(name: str, entries: Entries) -> str | None:
    """The entry with this name, or the only one that has it but for letter case, a file's suffix or a leading path."""
    if name in entries:
        return name
    file = name.lower().rpartition("/")[2]
    for wanted in (name.lower(), file.rpartition(".")[0]):
        if len(fits := [entry for entry in entries if f".{entry.lower()}".endswith(f".{wanted}")]) == 1:
            return fits[0]
    return None


def _find(name: str, entries: Entries) -> str:
    found = _lookup(name, entries)
    if found is None:
        raise BadInput(f"--map names {name!r}, which is not one entry of the dump. It has {listing(entries)}")
    return found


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


def _refuse_out_of_scope(entries: Entries, prefix: str, suffix: str) -> None:
    causes = {}
    for name, value in entries.items():
        whole = re.sub(r"(\.[0-9]+)+$", "", name)  # a list of lists too
        feature = _REFUSED.get(_plain(whole.removeprefix(prefix).removesuffix(suffix).rpartition(".")[2]))
        unset = value is None or (value.size == 0 if isinstance(value, np.ndarray) else value in (0, "0"))
        if feature and not unset:
            causes[printable(whole)] = f"{printable(name)} ({describe(value)}): {feature} is not modelled"
    if causes:
        raise NotModelled(
            f"the dump has {'; and '.join(causes.values())}. "
            f"Leave out what the kernel did not get, with {ignore_flag(causes)}"
        )


def can_be(ours: str, value: object) -> bool:
    """A number named d or k is a size, and `alibi=True` is a switch. Neither is a tensor."""
    if isinstance(value, Skipped):
        return False
    if ours == "rng_state":  # not the state of a whole generator
        return not isinstance(value, np.ndarray) or value.dtype != np.uint8
    if ours not in TENSORS:
        return True
    if "seqlens" in ours or ours in ("alibi_slopes", "sink") or ours.endswith("_descale"):
        return value is not None and not isinstance(plain_value(value), bool | str) and not isinstance(value, str)
    return is_tensor(value)


def _choose(ours: str, names: list[str], entries: Entries) -> str:
    """Of several entries that fit a name, the least nested. Equals must agree, unless they are outputs.

    An output that is not chosen is reported as unchecked, which stops `verify` but not `run`.
    """
    names = [name for name in names if entries[name] is not None] or names
    depth = min(name.count(".") for name in names)
    first, *others = sorted((name for name in names if name.count(".") == depth), key=lambda name: name != ours)
    for other in others:
        if ours not in OUTPUTS and not same_value(entries[first], entries[other]):
            first, other = printable(first), printable(other)
            raise BadInput(
                f"{first} and {other} differ, and either could be {ours}: "
                f"choose with --map {ours}={first}, or leave one out, as in {ignore_flag([other])}"
            )
    return first
