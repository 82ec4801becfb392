"""Seeded small problems over every family, each run on the model and compared with float64."""

import random
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.families.kernel import Defect
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import axis_names, logical_shapes
from fmha_ref.workflows.recipe import Recipe

_FAMILIES = ("ck_tile",) * 5 + ("aiter_v3",) * 4 + ("aiter", "aiter", "rocm_ck", "flash_attn_2")
_LENGTHS = (1, 5, 16, 33, 64, 100, 128, 192, 200, 300)
_CK_ARCHS = ("gfx90a", "gfx942", "gfx942", "gfx950", "gfx950", "gfx1100", "gfx1201", "gfx1250", "gfx1250")
_CK_FEATURES = (
    {"bias": True},
    {"alibi": True},
    {"softcap": 5.0},
    {"dropout_p": 0.3},
    {"sink_logits": True},
    {"sink_logits": True},
    {"sink_tokens": 3},
    {"sink_tokens": 40},
    {"deterministic": True},
    {"softmax_scale": -0.1},
    {"softmax_scale": 0.0},
)
_PLANTED = ("key_tail=unmasked", "borrowed_strides=forward.o:q", "borrowed_strides=dot_do_o.do:o", "pad=tfff")
# What rounding can cost, as a share of a tensor's largest value. LSE is summed in float32 whatever the type.
_ROUNDING = {"bf16": 0.03, "fp16": 0.01, "fp8": 0.12, "mxfp8": 0.12, "mxfp4": 0.4}
_LSE_ROUNDING = 2e-3


class Outcome(NamedTuple):
    recipe: Recipe
    far: list[str]  # the outputs that are further from float64 than rounding explains
    defects: tuple[Defect, ...]
    strays: list[str]  # the tensors with a memory fault, but for reads of padding

    @property
    def unexplained(self):
        return bool(self.far) and not self.defects and not self.strays

    @property
    def false_alarms(self):
        """The defects that show neither in the values nor in the memory report."""
        return [each.name for each in self.defects if not self.far and not set(each.findings) & set(self.strays)]


def recipes(seed, count, families=_FAMILIES):
    rng = random.Random(seed)
    while count:
        try:
            recipe = _draw(rng, rng.choice(families))
            kernel_of(recipe)
        except FmhaError:
            continue
        count -= 1
        yield recipe


def _draw(rng, family):
    options = {"dtype": rng.choice(("bf16",) * 6 + ("fp16", "fp8", "fp8", "mxfp8", "mxfp4"))}
    options["hdim"] = rng.choice((128, 128, 128, 64, 64, 96, 40, 192))
    options["heads"], options["kv_heads"] = rng.choice(((1, 1), (2, 1), (2, 2)))
    rows = rng.choice(_LENGTHS + (192, 192, 600, 600) * (family == "aiter_v3"))
    keys = rng.choice((rows, rng.choice(_LENGTHS)))
    if rng.random() < 0.25:
        others = (0, rows, keys, 33)
        options |= {"seqlen_q": [rows, rng.choice(others)], "seqlen_k": [keys, rng.choice(others)]}
    else:
        options |= {"batch": rng.choice((1, 2)), "seqlen_q": rows, "seqlen_k": keys}
    options["mask"] = rng.choice(("none", "none", "top_left", "bottom_right", "bottom_right"))
    if options["mask"] != "none" and rng.random() < 0.5:
        options["window"] = rng.choice((-1, 7, 60, 400)), rng.choice((0, 0, 9, 70))
    for _ in range(rng.choice((0, 1, 2)) if family != "aiter_v3" else 0):
        options |= rng.choice(_CK_FEATURES)
    if family == "aiter_v3" and rng.random() < 0.1:
        options["softmax_scale"] = rng.choice((-0.1, 0.0))
    if family == "aiter" and options.get("alibi") and options.get("window", (0, 0))[0] > 0:
        del options["window"]  # if AITER makes it causal, ALiBi's constant in LSE is another than float64's
    problem = make_problem(**options)
    spec = [f"{family}:{_arch(rng, family)}"]
    if family != "flash_attn_2":
        spec.append(f"version={rng.choice((2025, 2026, 2026))}")
    if family == "ck_tile" and rng.random() < 0.15:
        spec.append("splits=3")
    if family == "aiter_v3":
        spec.append("dispatch=forced" if "gfx1250" in spec[0] else f"atomic_bits={rng.choice((16, 32))}")
    if rng.random() < 0.08 and problem.softmax_scale > 0:
        spec.append(rng.choice(_PLANTED))
    pass_ = rng.choice(("forward", "both" if problem.sink_logits else "backward"))
    return Recipe(problem, pass_, ",".join(spec), rng.randrange(100), placement=_placement(rng, problem))


def _arch(rng, family):
    archs = {"ck_tile": _CK_ARCHS, "rocm_ck": ("gfx942",), "flash_attn_2": ("sm90",)}
    return rng.choice(archs.get(family, ("gfx942", "gfx942", "gfx950", "gfx950", "gfx1250")))


def _placement(rng, problem):
    """What autograd and slicing give: transposed, packed or sliced inputs, and a broadcast dO."""
    kind = rng.choice(("plain", "plain", "plain", "transposed", "packed", "sliced", "broadcast"))
    if kind == "plain" or problem.dtype.startswith("mx"):
        return Placement()
    axes, places = axis_names("q", problem.varlen), {}
    for name in {"broadcast": ["do"], "sliced": ["q", "k", "v", "do"]}.get(kind, "qkv"):
        *batch, rows, heads, hdim = logical_shapes(problem)[name]
        shape = (*batch, rows + 32 * (kind == "sliced"), heads * (3 if kind == "packed" else 1), hdim)
        order = ("batch", "head", "row", "column") if kind == "transposed" else None
        strides = list(dense_strides(axes, shape, order))
        strides[-3] *= kind != "broadcast"
        places[name] = Place(tuple(strides))
    return Placement(places)


def outcome_of(recipe):
    case = recipe.case()
    if "sink" in case.tensors:
        case.tensors["sink"][:] = 6  # a weight that no rounding hides
    if "do" in case.tensors and recipe.placement["do"].strides and not recipe.placement["do"].strides[-3]:
        case.tensors["do"][...] = case.tensors["do"][..., :1, :, :].copy()
    model, exact = run(case), run(case, "float64").outputs
    far = [name for name in exact if name in model.outputs and _is_far(case, name, model.outputs[name], exact[name])]
    strays = [fault.tensor for fault in model.memory.faults if fault.real or not fault.kind.endswith("read")]
    return Outcome(recipe, far, model.defects, strays)


def _is_far(case, name, got, exact):
    covered = np.broadcast_to(Selection().covered(case.problem, name, exact.shape), exact.shape)
    got, exact = got.astype(np.float64)[covered], exact[covered]
    if name == "lse":  # of a row without keys it is an infinity, whose sign is a convention
        empty = np.isinf(exact)
        return not (np.isinf(got[empty]).all() and (abs(got[~empty] - exact[~empty]) <= _LSE_ROUNDING).all())
    # Gradients cancel, so rounding errors stay where the exact value is 0.
    size = max(abs(exact).max(initial=0), {"o": 0, "dv": 0, "dsink": 1}.get(name, 3))
    return not (abs(got - exact) <= _ROUNDING[case.problem.dtype] * size).all()
