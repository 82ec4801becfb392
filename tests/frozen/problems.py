"""Seeded problems for every family, architecture and feature, as command lines, and digests of what they give.

Only the command line and documented fields are used, so the digests outlive any change of the code's structure.
"""

import contextlib
import hashlib
import io
import json
import random
import shlex
import tempfile
from pathlib import Path

import numpy as np
from safetensors import deserialize

from fmha_ref.cli import main

DIGESTS = Path(__file__).with_name("digests.jsonl")

_CK_ARCHS = ("gfx90a", "gfx942", "gfx942", "gfx950", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
_AITER_ARCHS = ("gfx942", "gfx942", "gfx950", "gfx950", "gfx1250")
_CK_OPTIONS = (
    *("pipeline=qr", "splits=3", "tile=128x32", "tile_backward=16x64", "compute_units=4", "atomics=raw"),
    *("unfused_keys=23+31", "unfused_keys_backward=64-127", "rescale_fma=false", "dq_acc_layout=B"),
)
_V3_OPTIONS = ("atomic_bits=16", "atomic_bits=16", "device=mi308", "addressing=repaired", "dispatch=forced")
_COMMON_OPTIONS = (
    *("atomic_order=descending", "atomic_order=7", "matrix=exact", "functions=exact"),
    *("key_tail=unmasked", "borrowed_strides=dot_do_o.do:o"),
)
_CASTS = ("bf16_cast=truncate", "bf16_cast=nearest_away", "bf16_cast=nearest_even")
_FAMILIES = {  # architectures, options, and the share of the problems
    "ck_tile": (_CK_ARCHS, _CK_OPTIONS + _CASTS, 10),
    "rocm_ck": (("gfx942", "gfx950", "gfx1100"), ("host_block_n0=64", "atomics=raw"), 1),
    "aiter_v3": (_AITER_ARCHS, _V3_OPTIONS + _CASTS, 5),
    "aiter": (_AITER_ARCHS, ("atomic_bits=16", "num_splits=1", "v3_bf16_cast=truncate"), 3),
    "flash_attn_2": (("sm90",), ("compute_units=114",), 1),
}
_FEATURES = (
    *("--bias", "--alibi", "--softcap 5", "--dropout-p 0.2 --dropout-seed 7", "--sink-logits", "--sink-tokens 3"),
    *("--deterministic", "--deterministic", "--scale 0.3", "--values peaked", "--values extreme"),
    *("--poison", "--tight", "--only-heads 0", "--only-rows 0"),
)
_DTYPES = ("bf16",) * 7 + ("fp16", "fp16", "fp8", "fp8", "mxfp8", "mxfp8", "mxfp4")
# What the general draw seldom reaches: a family, words that the flags must all have, and the number of problems.
_RARE = (
    ("aiter_v3", (":gfx1250", "--dtype bf16", "--pass both"), 16),
    ("aiter_v3", (":gfx1250", "--dtype bf16", "--pass forward"), 8),
    ("aiter_v3", (":gfx1250", "--dtype mxfp8"), 8),
    ("aiter_v3", ("--dtype fp8",), 8),
    ("aiter_v3", ("atomic_bits=16", "--pass both"), 8),
    ("ck_tile", ("--dtype mxfp8",), 12),
    ("ck_tile", ("--dtype mxfp4",), 6),
    ("ck_tile", ("--dtype fp8",), 8),
    ("ck_tile", ("splits=3",), 8),
    ("ck_tile", ("--deterministic", "--pass both", "version=2026"), 8),
)
_COMMON_COUNT = 480
COUNT = _COMMON_COUNT + sum(count for *_, count in _RARE)
_LENGTHS = (1, 16, 33, 64, 100, 128, 192, 257, 300)
_FINDING_FIELDS = ("kind", "tensor", "stage", "count", "ranges", "workgroup", "tile", "row", "column", "value")
_NAN_ABOVE = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00}  # the largest magnitude that is no NaN


def draw_flags(draw, family):
    archs, own_options, _ = _FAMILIES[family]
    options = draw.sample(own_options * 3 + _COMMON_OPTIONS, draw.choice((0, 0, 1, 2)))
    if family != "flash_attn_2":
        options.append(f"version={draw.choice((2025, 2026))}")
    dtype = draw.choice(_DTYPES)
    hdim, hdim_v = draw.choice([(n, n) for n in (32, 59, 64, 64, 72, 96, 128, 128, 128, 160, 256)] + [(192, 128)])
    heads, kv_heads = draw.choice(((1, 1), (2, 1), (2, 2), (4, 2)))
    flags = [
        f"--kernel {','.join([f'{family}:{draw.choice(archs)}', *options])}",
        f"--dtype {dtype} --hdim {hdim} --hdim-v {hdim_v} --heads {heads} --kv-heads {kv_heads}",
        _draw_lengths(draw, heads, hdim),
        # A backward alone reads float64's O and LSE, whose last bits differ between platforms.
        f"--pass {draw.choice(('forward', 'both', 'both')) if dtype in ('bf16', 'fp16') else 'forward'}",
        f"--seed {draw.randrange(100)}",
    ]
    mask = draw.choice(("none", "none", "top_left", "bottom_right", "bottom_right"))
    if mask != "none":
        flags.append(f"--mask {mask}" + draw.choice(("", "", " --window 40,0", " --window 7,70")))
    features = draw.sample(_FEATURES, draw.choice((0, 1, 1, 2)))
    if "--memory" in " ".join(flags):  # a fill would have to be written through all of a huge stride
        features = [each for each in features if each not in ("--poison", "--tight")]
    return " ".join(flags + features)


def _draw_lengths(draw, heads, hdim):
    rows = draw.choice(_LENGTHS)
    keys = draw.choice((rows, draw.choice(_LENGTHS), 600))
    if draw.random() < 0.25:
        second = draw.choice((0, 1, 70))
        extra = draw.choice(("", "", f" --starts-q 0,{rows + 9},{rows + 90}", " --min-seqlen-q 1"))
        return f"--seqlen-q {rows},{second} --seqlen-k {keys},{draw.choice((0, 33, 130))}{extra}"
    strides = draw.choice(
        (
            *[None] * 5,
            [heads * rows * hdim, hdim, rows * hdim, 1],  # heads first
            [2 * rows * heads * hdim, heads * hdim, hdim, 1],  # every second batch entry
            [2**31 - 2**20, heads * hdim, hdim, 1],  # the third entry lies past 4 GiB
        )
    )
    if strides is None:
        return f"--batch {draw.choice((1, 2))} --seqlen-q {rows} --seqlen-k {keys}"
    memory = json.dumps({"q": {"strides": strides}}, separators=(",", ":"))
    return f"--batch 3 --seqlen-q {rows} --seqlen-k {keys} --memory '{memory}'"


def frozen_records():
    """COUNT problems that have a modelled kernel: each family in its share, and then the rare kinds."""
    draw = random.Random(0)
    turns = [family for family, (*_, share) in _FAMILIES.items() for _ in range(share)]
    for number in range(_COMMON_COUNT):
        yield _draw_record(draw, turns[number % len(turns)])
    yield from rare_records()


def rare_records():
    draw = random.Random(1)
    for family, words, count in _RARE:
        for _ in range(count):
            yield _draw_record(draw, family, words)


def _draw_record(draw, family, words=()):
    while True:
        flags = draw_flags(draw, family)
        record = record_of(flags) if all(word in flags for word in words) else None
        if record is not None:
            return record


def record_of(flags):
    """A digest of each tensor and of the memory report. None if the problem is refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "case.safetensors"
        status, _ = _command(f"run {flags} -o {shlex.quote(str(path))}")
        if status:
            return None
        tensors = {name: _tensor_digest(stored) for name, stored in sorted(deserialize(path.read_bytes()))}
    _, printed = _command(f"sanitize {flags} --json")
    report = json.loads(printed)
    lists = (report[name] for name in ("faults", "known", "dropped", "zero_filled", "padding"))
    findings = sorted(
        json.dumps([_without_nan_bits(each[key]) for key in _FINDING_FIELDS]) for found in lists for each in found
    )
    memory = _digest(json.dumps([findings, report["highest_byte"], report["sizes"]], sort_keys=True).encode())
    return {"flags": flags, "tensors": tensors, "memory": memory}


def _command(line):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        try:
            main(shlex.split(line))
        except SystemExit as stop:
            return stop.code, printed.getvalue()


def _tensor_digest(stored):
    """CPUs differ in the NaN that they make, so every NaN counts as one."""
    data = bytes(stored["data"])
    if stored["dtype"] not in _NAN_ABOVE:
        return _digest(data)
    words = np.frombuffer(data, "<u4" if stored["dtype"] == "F32" else "<u2").copy()
    largest = np.iinfo(words.dtype).max
    words[words & (largest >> 1) > _NAN_ABOVE[stored["dtype"]]] = largest
    return _digest(words.tobytes())


def _without_nan_bits(field):
    return "nan" if isinstance(field, str) and "(nan)" in field else field


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:12]
