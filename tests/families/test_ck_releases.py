"""A release of CK is one row. These tests compare the model with itself."""

from dataclasses import replace

import pytest

from fmha_ref.families.ck.releases import CK_2025, RELEASES
from fmha_ref.families.ck.targets import table_of
from fmha_ref.families.ck.tile_tables import backward_rows, forward_rows, table_names
from fmha_ref.families.spec import Spec
from tests.verify.dumps import dump_of, examined, posed


def test_verify_tries_a_new_row(monkeypatch):
    monkeypatch.setitem(RELEASES, "1.4-rc1", replace(CK_2025, name="1.4-rc1", conditional_rescale=True))
    dump = dump_of(posed("ck_tile:gfx942", "forward", hdim=128), "ck_tile:gfx942,version=1.4-rc1")
    found = examined(dump)
    assert found.passed
    assert Spec.parse(found.kernel).options["version"] == "1.4-rc1"


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_every_branch_of_a_release_has_tiles(release):
    for table in table_names(release, "forward"):
        assert forward_rows(release, table, "bf16") and forward_rows(release, table, "bf16", splits=2)
        assert backward_rows(release, table_of(table, release, "backward"))
