import json
import shlex
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "wide" not in config.getoption("-m"):
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def fmha(capsys):
    """Run the command line in this process: `fmha("verify", path, "--json")`, or `fmha("sanitize --hdim 64")`."""
    from fmha_ref.cli import main

    def call(first, *rest):
        with pytest.raises(SystemExit) as stop:
            main([*shlex.split(first), *map(str, rest)])
        return Finished(stop.value.code, *capsys.readouterr())

    return call
