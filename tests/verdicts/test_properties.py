"""Seeded, over containers, families and selections: a spoilt dump never passes, and a right one never fails.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

import os
import random

import numpy as np
import pytest

from fmha_ref.files.case_file import case_tensors
from tests.files.samples import savetxt, stored_as
from tests.verdicts.dumps import DUMP_SAVERS, right_case, save_case, save_folder, save_raw

pytestmark = pytest.mark.usefixtures("no_diagnosis")

CAUSAL = {"mask": "bottom_right"}
# A kernel, a pass, a problem, and the options that its caller would store.
CALLS = [
    ("ck_tile:gfx942", "both", {"batch": 2, **CAUSAL}, {"causal": True}),
    ("ck_tile:gfx1100", "both", {"dtype": "fp16", "heads": 4, "kv_heads": 2}, {"causal": False}),
    ("ck_tile:gfx950", "forward", {"window": (9, 3), **CAUSAL}, {"window_size": (9, 3)}),
    ("ck_tile:gfx942", "both", {"seqlen_q": (33, 20), "softmax_scale": 0.25}, {"softmax_scale": 0.25}),
    ("aiter:gfx942", "both", {"hdim": 128, "seqlen_q": 130, **CAUSAL}, {"causal": True}),
    ("aiter_v3:gfx950", "forward", {"hdim": 128, "seqlen_q": 130}, {}),
    ("flash_attn_2:sm90", "both", {"heads": 4, "kv_heads": 2, **CAUSAL}, {"is_causal": True}),
]
ALIASES = {
    "q": ["query", "Q"],
    "k": ["key", "K"],
    "v": ["value", "V"],
    "o": ["out", "output", "o_host"],
    "lse": ["softmax_lse", "LSE"],
    "do": ["dout", "grad_output"],
    "dq": ["grad_q", "dQ"],
    "dk": ["k_grad", "dK"],
    "dv": ["grad_value", "dV"],
}
EXTRAS = {"step": 1200, "loss": 2.5, "run_name": "baseline", "loss_scale": 1024.0, "bias": None, "dropout_p": 0.0}
WRONG_OPTIONS = [
    {"softmax_scale": 0.2},
    {"sm_scale": 0.2},
    {"window_size_left": 3},
    {"sliding_window": 4},
    {"attn_logit_softcapping": 1.5},
    {"local_attention_size": 4, "use_local": True},
    {"attn_temperature": 0.5},
]
SELECTIONS = [[], [], ["--only-heads", "0-1"], ["--only-batches", "0"], ["--only-rows", "0-15"]]
ROUNDS = int(os.environ.get("FMHA_REF_VERDICT_ROUNDS", "35"))


def draw(seed):
    rng = random.Random(seed)
    kernel, pass_, shape, options = CALLS[seed % len(CALLS)]
    case = right_case(kernel, pass_, **shape)
    tensors = {name: x for name, x in case_tensors(case).items() if name not in ("d", "dq_acc")}
    return rng, case, tensors, dict(options), ["--kernel", kernel, *rng.choice(SELECTIONS)]


def renamed(rng, tensors):
    return {rng.choice([name, *ALIASES.get(name, ())]): x for name, x in tensors.items()}


def spoil(rng, case, tensors, options):
    """Changes one thing, within the rows and heads that every selection has."""
    name = rng.choice([name for name in case.outputs if name in tensors])
    x = tensors[name].copy()
    first_sequence = x if case.problem.varlen else x[0]
    head = first_sequence[0] if name == "lse" else first_sequence[:, 0]
    what = rng.choice(["value", "tile", "name", "twin", "option"])
    if what == "value":
        place = tuple(rng.randrange(1, 16) for _ in head.shape)
        # The order of atomic adds can explain dq's last bit.
        head.view(f"u{x.itemsize}")[place] ^= 0x200 if name == "dq" else 1
    else:
        head[:16] = rng.choice([0, np.nan])
    if what == "option":
        options |= rng.choice(WRONG_OPTIONS)
        return what
    if what == "name":
        del tensors[name]
    if what in ("name", "twin"):
        name = rng.choice([f"{name}_kernel", f"hip_{name}", "mine", f"gpu.{name}"])
    tensors[name] = x
    return what


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_spoilt_dump_never_passes(fmha, tmp_path, seed):
    rng, case, tensors, options, flags = draw(seed)
    before = dict(options)
    what = spoil(rng, case, tensors, options)
    save = rng.choice([*DUMP_SAVERS, save_case, save_case if what == "option" else save_raw])
    if save in DUMP_SAVERS:
        saved = save(tmp_path / "dump", renamed(rng, tensors) | options | EXTRAS)
    else:
        added = {name: value for name, value in options.items() if before.get(name) != value}
        saved = save(tmp_path / "dump", case, tensors | added)
    if case.kernel.startswith("aiter:"):  # a failure tries the builds of two families, which takes seconds
        flags.append("--strict")
    done = fmha("verify", saved, *flags)
    assert done.status in (1, 2), (what, done.out)


def disguised(rng, tensors, flags):
    """In another layout, and as numpy's users store 16-bit values."""
    layout = rng.choice(["bshd", "bhsd", "sbhd"])
    element = tensors["q"].dtype
    retype = rng.choice([lambda x: x, lambda x: x.astype(np.float32), lambda x: x.view(np.int16)])
    if retype(tensors["q"]).dtype == np.int16:
        flags += ["--dtype", "fp16" if element == np.float16 else "bf16"]
    return {name: retype(stored_as(layout, x)) if x.dtype == element else x for name, x in tensors.items()}


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_right_dump_passes_however_it_is_saved(fmha, tmp_path, seed):
    rng, case, tensors, options, flags = draw(seed)
    path = tmp_path / "dump"
    way = rng.choice(["dump", "dump", "dump", "parts", "text", "case", "raw", "beside"])
    if way == "dump":
        paths = [rng.choice(DUMP_SAVERS)(path, renamed(rng, disguised(rng, tensors, flags)) | options | EXTRAS)]
    elif way == "parts":
        outputs = {name: tensors.pop(name) for name in list(tensors) if name in case.outputs}
        paths = [rng.choice(DUMP_SAVERS)(path, renamed(rng, tensors) | options)]
        paths.append(rng.choice(DUMP_SAVERS)(tmp_path / "outputs", renamed(rng, outputs) | EXTRAS))
    elif way == "text":
        as_text = {"o": "%g", "lse": rng.choice(["%f", "%g", "%e", "%.9g"])}
        paths = [save_folder(path, {name: x for name, x in tensors.items() if name not in as_text} | options)]
        for name, form in as_text.items():
            savetxt(path / f"{name}.txt", tensors[name], form)
    elif way == "case":
        paths = [save_case(path, case, renamed(rng, tensors) | {"step": 3})]
    elif way == "raw":
        paths = [save_raw(path, case, case_tensors(case))]
    else:
        name = rng.choice([name for name in case.outputs if name in tensors])
        paths = [save_case(path, case, tensors), tmp_path / f"{rng.choice(ALIASES[name])}.bin"]
        tensors[name].tofile(paths[1])
    done = fmha("verify", *paths, *flags)
    assert done.status == 0, (way, done.out, done.err)
