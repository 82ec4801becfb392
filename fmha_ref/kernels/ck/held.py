"""Where a test holds CK's models equal to real machine code. Everything else has the evidence level `source`."""

from fmha_ref.kernels.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.kernels.evidence import OrderLevel
from fmha_ref.problem.problem import Problem

# For version 2025: the features and types that are held, by architecture and pipeline.
HELD = {
    ("gfx942", "qr"): {"bf16", "bias"},
    ("gfx942", "qr_async"): {"bf16", "fp16", "varlen", "window", "alibi", "dropout", "softcap"},
    ("gfx942", "kr_ktr_vr_iglp"): {"bf16", "fp16", "varlen", "window", "alibi", "dropout", "bias"},
    ("gfx950", "qr_async"): {"bf16"},
    ("gfx950", "qr_async_trload"): {"bf16"},
    ("gfx950", "trload_kr_ktr_vr"): {"bf16"},
    ("gfx1201", "qr"): {"bf16"},
    ("gfx1201", "kr_ktr_vr_iglp"): {"bf16"},
}
# Held on a few shapes, and not in combination with the above.
HELD_APART = {
    ("gfx942", "qr"): ({"fp8", "bias"}, {"bf16", "splits", "window"}),
    ("gfx942", "qr_async"): ({"bf16", "varlen", "min_seqlen_q"},),
    ("gfx950", "trload_qr_qtr_dor"): ({"bf16", "bias"},),
}


def used_features(problem: Problem, instance: ForwardInstance | BackwardInstance) -> set[str]:
    used = {problem.dtype, *problem.features}
    if isinstance(instance, BackwardInstance) and instance.deterministic:
        used.add("deterministic")
    if isinstance(instance, ForwardInstance) and instance.splits:
        used.add("splits")
    if isinstance(instance, ForwardInstance) and not instance.lse and problem.dtype != "fp8":
        used.add("no LSE")
    return used


def order_level(arch: str, problem: Problem, instance: ForwardInstance | BackwardInstance) -> OrderLevel:
    used, key = used_features(problem, instance), (arch, instance.pipeline)
    held = any(used <= each for each in (HELD.get(key, set()), *HELD_APART.get(key, ())))
    return "machine_code" if held and instance.version == 2025 and not instance.custom else "source"
