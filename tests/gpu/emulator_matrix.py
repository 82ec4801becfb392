"""Seeded random problems on which CK's machine code is held equal to the model.

A build costs as much as hundreds of runs. So each variant is one set of instances, with as many features as one
instance can have, and its problems are drawn until the dispatcher picks those same instances.
"""

import contextlib
import random
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, islice

from fmha_ref.backends.interface import kernel_of
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe

TAILS = {"seqlen_q": 100, "seqlen_k": 150}
GROUP = {"seqlen_q": [33, 140], "seqlen_k": [70, 150]}
MASK, DROPOUT = {"mask": "bottom_right"}, {"dropout_p": 0.2}
MOST = GROUP | MASK | DROPOUT | {"dtype": "fp16", "alibi": True, "deterministic": True}  # that one instance can have
CAPPED = MASK | {"hdim": 192, "hdim_v": 128, "softcap": 5.0}
TRUNCATE = ",bf16_cast=truncate"


@dataclass(frozen=True)
class Variant:
    name: str
    arch: str
    pass_: str
    example: dict = field(repr=False)  # arguments of make_problem
    options: str = ""

    def __str__(self):
        return f"{self.arch} {self.pass_} {self.name}"

    def recipe(self, **changes):
        problem = make_problem(**{**TAILS, **self.example, **changes})
        return Recipe(problem, self.pass_, f"ck_tile:{self.arch},version=2025{self.options}")

    def recipes(self, how_many):
        wanted = instances(self.recipe())

        def fits(recipe):
            with contextlib.suppress(NoKernel):
                return instances(recipe) == wanted

        return list(islice(filter(fits, map(self._draw, count())), how_many))

    def _draw(self, seed):
        rng, example = random.Random(f"{self} {seed}"), self.recipe().problem
        batch, kv_heads = rng.randint(1, 3), rng.randint(1, 2)
        changes = {"batch": batch, "kv_heads": kv_heads, "heads": kv_heads * rng.randint(1, 3)}
        for side, most in (("q", 280), ("k", 400)):
            lengths = [
                rng.choice([rng.randint(1, 33), rng.randint(1, most), 64 * rng.randint(1, 4)]) for _ in range(batch)
            ]
            changes[f"seqlen_{side}"] = lengths if example.varlen else lengths[0]
        if example.varlen and rng.random() < 0.4 and not example.bias:
            for side in "qk":
                changes[f"starts_{side}"] = (0, *accumulate(n + rng.randint(0, 9) for n in changes[f"seqlen_{side}"]))
        if example.mask != "none":
            changes["mask"] = rng.choice(["top_left", "bottom_right"])
            changes["window"] = rng.choice([(-1, 0), (rng.randint(0, 150), rng.choice([-1, 0, rng.randint(0, 60)]))])
        if example.hdim_q % 32:
            changes["hdim"] = example.hdim_q + 8 * rng.randint(-2, 2)
            changes["hdim_v"] = rng.choice([changes["hdim"], example.hdim_q])
        if example.dropout_p:
            changes |= {
                "dropout_p": rng.uniform(0.05, 0.6),
                "dropout_seed": rng.getrandbits(60),
                "dropout_offset": 4 * seed,
            }
        if rng.random() < 0.5:
            changes["softmax_scale"] = rng.uniform(0.05, 0.3)
        return replace(self.recipe(**changes), seed=seed, values=rng.choice(["normal", "normal", "peaked", "uniform"]))


def instances(recipe):
    passes = kernel_of(recipe).passes.values()
    return [
        getattr(pass_kernel.instance, name, None)
        for pass_kernel in passes
        for name in ("name", "dot_do_o_name", "convert_dq_name")
    ]


QUICK = Variant("group mode, masks", "gfx942", "both", GROUP | MASK)
VARIANTS = [
    QUICK,
    Variant("vectorised build", "gfx942", "both", {}, ",unfused_keys=23+31,unfused_keys_backward=64-127"),
    Variant("d128, masks", "gfx942", "forward", MASK | {"hdim": 128}, ",unfused_keys=23+31"),
    Variant("d128, masks", "gfx942", "backward", MASK | {"hdim": 128}),
    Variant("qr, truncating", "gfx942", "forward", MASK, ",pipeline=qr,bf16_cast=truncate,rescale_fma=false"),
    Variant("masks, ALiBi", "gfx942", "both", MASK | {"alibi": True}),
    Variant("bias", "gfx942", "both", {"bias": True}),
    Variant("fp16, masks, dropout", "gfx942", "both", MASK | DROPOUT | {"dtype": "fp16"}),
    Variant("fp16, d128, soft cap", "gfx942", "forward", {"dtype": "fp16", "hdim": 128, "softcap": 5.0}),
    Variant("padded head dims, masks", "gfx942", "backward", MASK | {"hdim": 72}),
    Variant("padded head dims", "gfx942", "forward", {"hdim": 80}),
    Variant("odd head dim, bias", "gfx942", "backward", {"hdim": 43, "bias": True}),
    Variant("fp16, d32, masks, bias", "gfx942", "backward", MASK | {"dtype": "fp16", "hdim": 32, "bias": True}),
    Variant("raw atomics", "gfx942", "backward", {}, ",atomics=raw"),
    Variant("d32, deterministic", "gfx942", "both", {"hdim": 32, "deterministic": True}, ",bf16_cast=nearest_away"),
    Variant("d128, masks, bias", "gfx942", "forward", MASK | {"hdim": 128, "bias": True}),
    Variant("padded d192", "gfx942", "forward", {"hdim": 168}),
    Variant("192/128, soft cap", "gfx942", "forward", CAPPED),
    Variant("padded d256, most features", "gfx942", "both", MOST | {"hdim": 232}),
    Variant("masks", "gfx90a", "both", MASK),
    Variant("d128, most features", "gfx90a", "both", MOST | {"hdim": 128}),
    Variant("fp16, d32, raw atomics", "gfx90a", "backward", {"dtype": "fp16", "hdim": 32}, ",atomics=raw"),
    Variant("qr_async", "gfx950", "forward", {}),
    Variant("trload, d128, masks", "gfx950", "forward", MASK | {"hdim": 128}),
    Variant("trload, masks", "gfx950", "backward", MASK),
    Variant("long keys, masks, raw atomics", "gfx950", "backward", MASK | {"seqlen_k": 300}, ",atomics=raw"),
    Variant("d128, most features", "gfx950", "both", MOST | {"hdim": 128}),
    Variant("d128, long keys, bias", "gfx950", "both", {"hdim": 128, "seqlen_k": 300, "bias": True}, TRUNCATE),
    Variant("d128, 16 rows", "gfx950", "both", {"hdim": 128, "seqlen_q": 10}),
    Variant("32 rows, masks", "gfx950", "forward", MASK | {"seqlen_q": 30}),
    Variant("192/128, soft cap", "gfx950", "forward", CAPPED),
    Variant("padded d256, most features", "gfx950", "both", MOST | {"hdim": 232}),
    Variant("group mode, masks", "gfx950", "both", GROUP | MASK),
    Variant("plain", "gfx1201", "both", {}),
    Variant("masks", "gfx1201", "both", MASK),
    Variant("d32, bias, raw atomics", "gfx1201", "both", {"hdim": 32, "bias": True}, ",atomics=raw"),
    Variant("d128, most features", "gfx1201", "both", MOST | {"hdim": 128}),
    Variant("192/128, soft cap", "gfx1201", "forward", CAPPED),
    Variant("padded d256", "gfx1201", "both", {"hdim": 232}, TRUNCATE),
]
