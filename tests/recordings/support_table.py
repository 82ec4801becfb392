"""The support table of the docs. Its levels come from the index of recordings, and from nothing else."""

import re
from collections import defaultdict
from itertools import product

from fmha_ref.families.evidence import shipped_index
from fmha_ref.families.registry import resolve
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem
from tests.support import ROOT

PAGE = ROOT / "docs" / "reference" / "kernels.md"
_BLOCK = re.compile(r"(?<=<!-- support table: begin -->\n).*(?=<!-- support table: end -->)", re.S)

_CK_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
_ARCHS = {"ck_tile": _CK_ARCHS, "rocm_ck": ("gfx90a", "gfx942"), "aiter_v3": ("gfx942", "gfx950", "gfx1250")}
_WINDOW = {"mask": "bottom_right", "window": (64, 0)}
_FEATURES = {  # how a problem asks for each
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16"},
    "fp8": {"dtype": "fp8"},
    "mxfp8": {"dtype": "mxfp8"},
    "mxfp4": {"dtype": "mxfp4"},
    "causal": {"mask": "bottom_right"},
    "window": _WINDOW,
    "varlen": {"seqlen_q": [256, 128]},
    "bias": {"bias": True},
    "alibi": {"alibi": True},
    "softcap": {"softcap": 30},
    "dropout": {"dropout_p": 0.1},
    "sink_tokens": _WINDOW | {"sink_tokens": 4},
    "sink_logits": {"sink_logits": True},
    "unequal_hdims": {"hdim": 192, "hdim_v": 128},
    "deterministic": {"deterministic": True},
}


def recorded_table():
    """A row for each family and GPU that has a recording."""
    recordings = defaultdict(list)
    for fingerprint, recorded in shipped_index().items():
        recordings[f"`{fingerprint.family}:{fingerprint.arch}`", f"`{recorded.level}`"].append((fingerprint, recorded))
    lines = ["| Kernel | Level | Releases | Instances (forward/backward) | Features |", "|---|---|---|---|---|"]
    for row, found in sorted(recordings.items()):
        releases = _listed(found, _releases_of)
        features = _listed(found, _features_of)
        counts = (
            len({fingerprint.instance for fingerprint, recorded in found if recorded.direction == direction})
            for direction in ("forward", "backward")
        )
        lines.append(f"| {' | '.join(row)} | {releases} | {'/'.join(map(str, counts))} | {features} |")
    return "\n".join(lines)


def _releases_of(fingerprint):
    versions = re.findall(r"(?:^|,)version=([^,]*)", fingerprint.build)
    return [re.sub(r"^0\.1\..*", "tags", version) for version in versions]


def _features_of(fingerprint):
    return [feature.partition("=")[0] for feature in fingerprint.features.split()]


def _listed(recordings, names_of):
    """The names that these recordings have. One that only a patched tree gave gets a dagger."""
    names = {name for fingerprint, _ in recordings for name in names_of(fingerprint)}
    unedited = {name for fingerprint, each in recordings if not each.patched_tree for name in names_of(fingerprint)}
    ordered = [name for name in _FEATURES if name in names] + sorted(names - set(_FEATURES))
    return ", ".join(name if name in unedited else f"{name}†" for name in ordered)


def _is_modelled(spec, feature):
    """In either direction, at head dim 64 or 128."""
    backward_only = feature == "deterministic" or spec.startswith("rocm_ck")
    passes = ("backward",) if backward_only else ("forward", "backward")
    for pass_, hdim, dtype in product(passes, (64, 128), ("bf16", "fp16")):
        try:
            resolve(spec, make_problem(**{"seqlen_q": 256, "hdim": hdim, "dtype": dtype} | _FEATURES[feature]), pass_)
        except FmhaError:
            continue
        return True
    return False


def _modelled_line(family, options, archs):
    found = {name: [arch for arch in archs if _is_modelled(f"{family}:{arch}{options}", name)] for name in _FEATURES}
    archs = [arch for arch in archs if arch in found["bf16"]]
    names = [name if on == archs else f"{name} ({'/'.join(on)})" for name, on in found.items() if on]
    return f"- `{family}{options}` on {'/'.join(archs)}: {', '.join(names)}."


def support_table():
    lines = [recorded_table(), "", "All else is `source`. These features have a model in at least one direction:", ""]
    for (family, archs), version in product(_ARCHS.items(), (2025, 2026)):
        lines.append(_modelled_line(family, f",version={version}", archs))
    lines.append(_modelled_line("flash_attn_2", "", ["sm90"]))
    return "\n".join(lines) + "\n"


def page_text():
    """The page, with the block between its two markers made afresh."""
    text, count = _BLOCK.subn(lambda _: support_table(), PAGE.read_text())
    assert count == 1, f"{PAGE} has lost the markers of the support table"
    return text
