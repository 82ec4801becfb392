"""Every recorded case, from its inputs and spec alone.

The outputs are a real kernel's. No case records a memory report, so that check compares the model with itself: a run
must report what a walk of its addresses does.
"""

from dataclasses import replace

import pytest

from fmha_ref.files.load import load_case
from fmha_ref.verify.compare import compare
from tests.support import EXTERNAL, GOLDEN, assert_same_bits, external
from tests.tiles.touched import run_and_compare_with_the_walk

OWN = sorted(path.relative_to(GOLDEN) for path in GOLDEN.glob("*/*.safetensors"))
_FOUND = [*EXTERNAL.glob("*/*.safetensors"), *EXTERNAL.glob("incoming/ck-2026/*.safetensors")]
OTHERS = sorted({path.relative_to(EXTERNAL) for path in _FOUND} - set(OWN))


def replay(path):
    case = load_case(path)
    result = run_and_compare_with_the_walk(replace(case, tensors=case.inputs))
    # On a GPU, three or more key tiles reach dQ in no fixed order.
    unordered = case.evidence == "hardware" and not case.problem.deterministic
    assert case.outputs
    for name, recorded in case.outputs.items():
        if not (unordered and name.startswith("dq")):
            assert_same_bits(result.outputs[name], recorded, name)
    assert compare(case).verdict in (("identical", "legal") if unordered else ("identical",))
    return case, result


@pytest.mark.parametrize("name", OWN, ids=str)
def test_golden_case(name):
    case, result = replay(GOLDEN / name)
    expected = {"hardware": "hardware", "emulated": "machine_code", "model": "source"}[case.evidence]
    assert result.evidence.order == expected


@pytest.mark.parametrize("name", OTHERS or ["sm90"], ids=str)
def test_external_case(name):
    """The repository does not hold these, so they raise no level of evidence."""
    replay(external(name))


def test_a_language_models_activations_from_an_h100():
    case = replace(load_case(external("real/smollm2_layer11_h100.pt")), kernel="flash_attn_2:sm90")
    verdicts = {check.name: check.verdict for check in compare(case).tensors.values()}
    assert verdicts.pop("dq") in ("identical", "legal")
    assert verdicts == dict.fromkeys(["out", "softmax_lse", "dk", "dv"], "identical")


def test_the_folder_stays_small():
    assert sum(path.stat().st_size for path in GOLDEN.rglob("*")) < 15 * 2**20
