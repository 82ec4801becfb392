"""Where a test holds CK's models equal to real machine code. Everything else has the evidence level `source`."""

from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.families.evidence import OrderLevel
from fmha_ref.problem.problem import Problem

_COMMON = "bf16 fp16 varlen padded_varlen window alibi dropout"
_FORWARD, _BACKWARD = f"{_COMMON} unequal_hdims", f"{_COMMON} deterministic"

# For version 2025, by architecture and pipeline: the tiles (head dim:rows x keys), types and features that are held.
HELD = {
    ("gfx942", "qr"): f"64:128x64 128:128x128 256:128x128 {_FORWARD} bias",
    ("gfx942", "qr_async"): f"32:128x64 64:128x64 96:128x128 128:128x128 192:128x128 {_FORWARD} softcap",
    ("gfx942", "kr_ktr_vr"): "64:32x128 bf16 bias unequal_hdims",
    ("gfx942", "kr_ktr_vr_iglp"): (
        f"32:32x128 64:32x128 96:32x128 128:16x128 256:16x64 {_BACKWARD} bias unequal_hdims raw_atomics"
    ),
    ("gfx950", "qr"): f"128:128x128 256:128x128 {_FORWARD} bias",
    ("gfx950", "qr_async"): f"64:128x64 128:128x128 192:128x128 {_FORWARD} softcap",
    ("gfx950", "qr_async_trload"): "64:32x32 128:16x32 128:128x64 bf16 window",
    ("gfx950", "kr_ktr_vr_iglp"): f"64:32x128 256:16x64 {_BACKWARD} unequal_hdims raw_atomics",
    ("gfx950", "trload_kr_ktr_vr"): f"64:32x128 128:32x128 128:16x192 {_BACKWARD} bias",
    ("gfx950", "trload_qr_qtr_dor"): "128:16x16 bf16",
    ("gfx1201", "qr"): f"32:64x64 64:64x64 128:64x64 192:64x64 256:64x64 {_FORWARD} bias softcap",
    ("gfx1201", "kr_ktr_vr_iglp"): f"32:32x64 64:32x64 128:16x64 256:16x64 {_BACKWARD} bias unequal_hdims raw_atomics",
}
# Held on a few shapes, and not in combination with the above.
HELD_APART = {
    ("gfx942", "qr"): ("128:128x128 fp8 bias", "64:64x64 bf16 splits window"),
    ("gfx942", "qr_async"): ("64:128x64 bf16 varlen min_seqlen_q",),
    ("gfx950", "qr"): ("128:128x128 fp8", "64:64x64 bf16 splits window", "64:128x64 bf16 varlen min_seqlen_q bias"),
    ("gfx1201", "qr"): ("128:64x64 fp8", "64:64x64 bf16 splits window", "64:64x64 bf16 varlen min_seqlen_q bias"),
    ("gfx950", "trload_qr_qtr_dor"): ("64:32x16 bf16 bias",),
}


def used_features(problem: Problem, instance: ForwardInstance | BackwardInstance, atomics: str) -> set[str]:
    if isinstance(instance, ForwardInstance):
        hdim, flags = (
            instance.hdim_q,
            {"splits": instance.splits > 0, "no_lse": not instance.lse and problem.dtype != "fp8"},
        )
    else:
        hdim, flags = instance.hdim, {"deterministic": instance.deterministic, "raw_atomics": atomics == "raw"}
    tile = f"{hdim}:{instance.bm0}x{instance.bn0}"
    return {tile, problem.dtype, *problem.features, *(name for name, on in flags.items() if on)}


def order_level(arch: str, problem: Problem, instance: ForwardInstance | BackwardInstance, atomics: str) -> OrderLevel:
    used, key = used_features(problem, instance, atomics), (arch, instance.pipeline)
    held = any(used <= set(each.split()) for each in (HELD.get(key, ""), *HELD_APART.get(key, ())))
    return "machine_code" if held and instance.release.in_wheel and not instance.custom else "source"
