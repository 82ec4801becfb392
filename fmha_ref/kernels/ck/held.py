"""Where a test holds CK's models equal to real machine code. Everything else has the evidence level `source`."""

from fmha_ref.kernels.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.kernels.evidence import OrderLevel
from fmha_ref.problem.problem import Problem

_GROUPS = "varlen padded_varlen window"

# For version 2025, by architecture and pipeline: the tiles (head dim:rows x keys), types and features that are held.
HELD = {
    ("gfx942", "qr"): "64:128x64 bf16 window bias",
    ("gfx942", "qr_async"): f"64:128x64 96:128x128 128:128x128 bf16 fp16 {_GROUPS} alibi dropout softcap unequal_hdims",
    ("gfx942", "kr_ktr_vr_iglp"): (
        f"64:32x128 96:32x128 128:16x128 bf16 fp16 {_GROUPS} alibi bias dropout unequal_hdims raw_atomics"
    ),
    ("gfx950", "qr_async"): f"64:128x64 bf16 {_GROUPS}",
    ("gfx950", "qr_async_trload"): "128:128x64 bf16 window",
    ("gfx950", "trload_kr_ktr_vr"): f"64:32x128 bf16 {_GROUPS}",
    ("gfx1201", "qr"): "64:64x64 bf16 window",
    ("gfx1201", "kr_ktr_vr_iglp"): "64:32x64 bf16 window",
}
# Held on a few shapes, and not in combination with the above.
HELD_APART = {
    ("gfx942", "qr"): ("128:128x128 fp8 bias", "64:64x64 bf16 splits window"),
    ("gfx942", "qr_async"): ("64:128x64 bf16 varlen min_seqlen_q",),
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
    return "machine_code" if held and instance.version == 2025 and not instance.custom else "source"
