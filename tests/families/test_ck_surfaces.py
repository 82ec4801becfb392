"""Each CK feature on each target gives the same bits by flags, by a case file and by the Python API.

All three sides are the model: this tests the ways in, and not the bits.
"""

import numpy as np
import pytest

import fmha_ref
from fmha_ref.files.case_file import case_tensors, read_case
from fmha_ref.problem.tensors import input_names
from tests.support import assert_same_bits

GROUP = "--seqlen-q 40,9 --seqlen-k 70,20"
# Flags; the API's options that are not tensors; spec options.
FEATURES = {
    "window": ("--mask top_left --window 9,3", {"mask": "top_left", "window": (9, 3)}, ""),
    "bias": ("--bias", {}, ""),
    "alibi": ("--alibi", {}, ""),
    "softcap": ("--softcap 2", {"softcap": 2}, ""),
    "dropout": ("--dropout-p 0.3 --dropout-seed 5", {"dropout_p": 0.3, "dropout_seed": 5}, ""),
    "sink_logits": ("--sink-logits", {}, ""),
    "sink_tokens": ("--mask bottom_right --window 9,0 --sink-tokens 3", {"window": (9, 0), "sink_tokens": 3}, ""),
    "hdim_v": ("--hdim 192 --hdim-v 128", {}, ""),
    "gaps": (f"{GROUP} --starts-q 0,48,64 --starts-k 0,80,128", {}, ""),
    "min_seqlen_q": (f"{GROUP} --min-seqlen-q 9", {"min_seqlen_q": 9}, ""),
    "fp8": ("--dtype fp8 --hdim 128", {}, ""),
    "splits": ("", {}, ",splits=3"),
    "deterministic": ("--deterministic", {"deterministic": True}, ""),
}
TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx942,version=2025", "gfx1250")
ABSENT = {("gfx1100", "fp8"), ("gfx942,version=2025", "sink_logits"), ("gfx942,version=2025", "sink_tokens")}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("target", [*(pytest.param(t, marks=pytest.mark.wide) for t in TARGETS[:-1]), TARGETS[-1]])
def test_a_feature_reaches_every_surface(fmha, tmp_path, target, feature):
    (flags, options, spec), path = FEATURES[feature], tmp_path / "case.safetensors"
    kernel = f"ck_tile:{target}{spec}"
    done = fmha(f"run --kernel {kernel} --heads 2 --seqlen-q 40 --seqlen-k 70 {flags} -o", path)
    if (target, feature) in ABSENT:
        assert (done.status, "has no forward kernel" in done.err) == (2, True)
        return
    assert [done.status, fmha("verify", path).status, fmha("sanitize --addresses-only", path).status] == [0, 0, 0]

    case = read_case(path)
    assert ("padded_varlen" in case.problem.features) == (feature == "gaps")
    stored = case_tensors(case)
    names = [*input_names(case.problem, "forward"), *(name for name in stored if "seqlens" in name)]
    given = {name: stored[name] for name in names} | options
    out, true = fmha_ref.forward(**given, kernel=kernel), fmha_ref.forward(**given, backend="float64")
    assert_same_bits(out.o, stored["o"])
    covered = np.broadcast_to(case.selection.covered(case.problem, "o", out.o.shape), out.o.shape)
    np.testing.assert_allclose(out.o.astype(np.float64)[covered], true.o[covered], atol=0.05, rtol=0.02)
    if case.pass_ == "both":
        grads = fmha_ref.backward(stored["do"], o=out.o, lse=out.lse, **given, kernel=kernel)
        for name in {"dq", "dk", "dv", "dbias", "dsink"} & stored.keys():
            assert_same_bits(getattr(grads, name), stored[name])
