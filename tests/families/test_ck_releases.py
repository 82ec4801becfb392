"""A release of CK is one row. These tests compare the model with itself."""

from dataclasses import replace

import pytest

from fmha_ref.families.ck.releases import CK_2025, RELEASES
from fmha_ref.families.ck.targets import table_of
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows, table_names
from fmha_ref.families.registry import resolve
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from tests.verify.dumps import dump_of, examined, posed


def test_verify_tries_a_new_row(monkeypatch):
    monkeypatch.setitem(RELEASES, "1.4-rc1", replace(CK_2025, name="1.4-rc1", conditional_rescale=True))
    dump = dump_of(posed("ck_tile:gfx942", "forward", hdim=128), "ck_tile:gfx942,version=1.4-rc1")
    found = examined(dump)
    assert found.passed
    assert Spec.parse(found.kernel).options["version"] == "1.4-rc1"


@pytest.mark.parametrize("release", dict.fromkeys(RELEASES.values()), ids=str)
def test_every_branch_of_a_release_has_tiles(release):
    for table in table_names(release, "forward"):
        assert forward_rows(release, table, "bf16") and forward_rows(release, table, "bf16", splits=2)
        assert backward_rows(release, table_of(table, release, "backward"))


def bits_of(kernel, pass_="forward", **problem):
    outputs = dump_of(posed(f"ck_tile:gfx942,{kernel}", pass_, **problem)).outputs
    return {name: x.tobytes() for name, x in outputs.items()}


def test_a_behaviour_is_an_option_in_any_release():
    same_cast = "bf16_cast=truncate,tile=128x64"
    old, new = (f"version={name},{same_cast}" for name in ("2025", "2026"))
    assert bits_of(old) != bits_of(new)
    assert bits_of(f"{new},rescale=always") == bits_of(old)
    assert bits_of(f"{old},rescale=conditional") == bits_of(new)


def test_only_the_persistent_backward_depends_on_the_device():
    def dq(options):
        return bits_of(options, "both", deterministic=True, seqlen_k=1100, seqlen_q=300, hdim=64, dtype="fp16")["dq"]

    assert dq("compute_units=3") != dq("compute_units=300")
    assert dq("compute_units=3,persistent=false") == dq("compute_units=300,persistent=false")


@pytest.mark.parametrize("family", ["ck_tile", "aiter"])
def test_a_resolved_spec_names_a_behaviour_that_was_stated(family):
    problem = posed(dtype="fp16").problem
    assert "rescale" not in resolve(f"{family}:gfx942", problem, "forward").spec.options
    kernel = resolve(f"{family}:gfx942,rescale=always", problem, "forward")
    assert kernel.spec.options["rescale"] == "always"
    assert kernel.forward.softmax.rescale_threshold is None
    with pytest.raises(BadInput, match=r"rescale=never is not valid .* always, conditional"):
        resolve(f"{family}:gfx942,rescale=never", problem, "forward")


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_row_sum_is_found_unless_the_fusing_is_stated(strict):
    case = posed("ck_tile:gfx950", "forward", dtype="mxfp8")
    dump = dump_of(case, "ck_tile:gfx950,row_sum_fma=true")
    found = examined(dump, strict=strict)
    assert found.passed
    assert Spec.parse(found.kernel).options["row_sum_fma"] == "true"

    found = examined(replace(dump, kernel=str(resolve(case.kernel, case.problem, "forward"))), strict=strict)
    assert not found.passed
    assert "row_sum_fma=true" in found.identified
