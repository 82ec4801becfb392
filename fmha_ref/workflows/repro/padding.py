"""Padded keys that are not masked, and strides taken from the wrong tensor."""

from fmha_ref.problem.case import Case
from fmha_ref.workflows.repro.entry import Repro, filled, seeded, under


def _padded_keys() -> tuple[Case, Case]:
    kernel = "ck_tile:gfx942,pipeline=qr,tile=128x64"
    case = seeded(f"{kernel},pad=tfff", "forward", seqlen_q=1, seqlen_k=65, hdim=128)
    return under(filled(case, q=0, v=1), f"{kernel},pad=ttff")


def _padded_keys_nan() -> tuple[Case, Case]:
    case = seeded("flash_attn_2:sm90,key_tail=unmasked_backward", "both", seqlen_q=1, hdim=64)
    return under(filled(case, q=4, k=-4, v=1, do=1), "flash_attn_2:sm90")


def _do_with_strides_of_o() -> tuple[Case, Case]:
    heads_first = {"do": {"strides": [2 * 64 * 128, 128, 64 * 128, 1]}}
    kernel = "ck_tile:gfx942,borrowed_strides=dot_do_o.do:o"
    return under(seeded(kernel, "backward", heads_first, batch=2, heads=2, seqlen_q=64, hdim=128), "ck_tile:gfx942")


REPROS = (
    Repro(
        "padded-keys",
        "padded keys enter the softmax sum",
        "https://github.com/ROCm/rocm-libraries/pull/10309 (gfx1250; shown on gfx942)",
        "An instance built without key padding has no tail mask. Its 63 padded keys score 0, and take their share.",
        _padded_keys,
    ),
    Repro(
        "padded-keys-nan",
        "padded keys give NaN in dQ alone",
        "https://github.com/Dao-AILab/flash-attention/issues/443",
        "With an LSE of -128, a padded key's P is exp(128), which overflows; infinity times its zero K row is NaN.",
        _padded_keys_nan,
    ),
    Repro(
        "do-strides",
        "dO is read with the strides of O",
        "https://github.com/ROCm/aiter/pull/2379 (AITER v3; shown on CK)",
        "One set of strides serves both tensors in the kernel that computes D. So dQ and dK are wrong, and dV exact.",
        _do_with_strides_of_o,
    ),
)
