"""What the metadata of AITER's objects calls each field of abi.py. Its authors spell one field in several ways."""

_AXES = {"Seqs": "row", "Hs": "head", "Bs": "batch", "BAs": "batch"}


def _spellings(names: dict[str, str]) -> dict[str, str]:
    """From each field's spellings, with spaces between, to the field of each spelling. Any may start with `s_`."""
    return {prefix + name: field for field, text in names.items() for name in text.split() for prefix in ("", "s_")}


def _strides(pattern: str, **tensors: str) -> dict[str, str]:
    """The spellings of strides. `tensors` gives our name for each of theirs."""
    return {
        prefix + pattern.format(tensor=theirs, axis=word): f"{ours}.{axis}"
        for theirs, ours in tensors.items()
        for word, axis in _AXES.items()
        for prefix in ("", "s_")
    }


_OF_Q = _strides("{axis}", q="q")
_SEQUENCES = {
    "*cu_lengths_q": "ptr_qseq ptr_seqstart_q",
    "*cu_lengths_k": "ptr_kseq ptr_seqstart_k",
    "*cu_seqlens_q": "ptr_qseq_padding ptr_qseq_padded ptr_seqstart_q_padded",
    "*cu_seqlens_k": "ptr_kseq_padding ptr_kseq_padded ptr_seqstart_k_padded",
}
_INPUTS = {"*q": "Q ptr_q", "*k": "K ptr_k", "*v": "V ptr_v", "*lse": "LSE Lse ptr_lse", "scale": "scalar"}

FORWARD = {
    **_spellings(_INPUTS | _SEQUENCES),
    **_spellings({"*o": "R ptr_o", "seqlen_q": "seq_len", "seqlen_k": "kv_seq_len", "q_tile_stride": "Ts"}),
    **_spellings({"group": "gqa", "heads": "q_head_num", "option": "msk_opt opt", "store_lse": "lse"}),
    **_spellings({"hdim_q": "qk_head_dim", "hdim_v": "v_head_dim"}),
    **_spellings({f"*{x}_descale": f"ptr_descale_{x} ptr_{x}_descale" for x in "qkv"}),
    **_OF_Q,
    **_strides("{tensor}_{axis}", k="k", kv="k", v="v", r="o", o="o", lse="lse"),
    **_strides("d{tensor}_{axis}", q="q_descale", k="k_descale", v="v_descale"),
    **_strides("descale_{tensor}_{axis}", q="q_descale", k="k_descale", v="v_descale"),
}
ODO = {
    **_spellings({"*o": "O ptr_o", "*do": "dO ptr_do", "*d": "D ptr_d", "seqlen_q": "seqlen_q", "hdim_q": "head_dim"}),
    **_spellings(_SEQUENCES),
    **_strides("{axis}_{tensor}", o="o", odo="o", do="do", d="d"),
}
MAIN = {
    **_spellings(_INPUTS | _SEQUENCES),
    **_spellings({"*dq_acc": "dQ ptr_dq", "*dk": "dK ptr_dk", "*dv": "dV ptr_dv", "*do": "dO ptr_do", "*d": "D ptr_d"}),
    **_spellings({"seqlen_q": "seqlen_q seq_len seq_len_q", "seqlen_k": "seqlen_k seq_len_k", "k_tile_stride": "Ts"}),
    **_spellings({"hdim_q": "head_dim head_dim_q", "hdim_v": "head_dim_v head_dim_k"}),
    **_spellings({"group": "ratio", "heads": "nhead nhead_q", "max_seqlen_dq": "max_seq_len_dq"}),
    **_spellings({name: name for name in ("log2e", "mask_x", "mask_y")}),
    **_OF_Q,
    **_strides("{axis}_{tensor}", q="q", k="k", kv="k", v="v", do="do", dk="dk", dkv="dk", dv="dv", lsed="lse"),
}
CONVERT = {
    **_spellings({"*dq_acc": "dQ_acc", "*dq": "dQ", "seqlen_q": "seqlen_q", "hdim_q": "head_dim"}),
    **_spellings(_SEQUENCES | {"dq_tile_stride": "Ts", "max_seqlen_dq": "max_seqlen_dq"}),
    **_strides("{axis}_{tensor}", dQ_acc="dq_acc", dq_acc="dq_acc", dQ="dq", dq="dq"),
    "BAs_dQ_acc": "dq_acc_batch_stride",
}
