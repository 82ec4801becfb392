import json
import shlex
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


WIDE_LEFT_OUT = pytest.StashKey[int]()


@pytest.hookimpl(trylast=True)  # after -k and -m, so that only tests which were asked for are counted
def pytest_collection_modifyitems(config, items):
    if "wide" in config.getoption("-m"):
        return
    wide = [item for item in items if item.get_closest_marker("wide")]
    items[:] = [item for item in items if not item.get_closest_marker("wide")]
    config.hook.pytest_deselected(items=wide)
    config.stash[WIDE_LEFT_OUT] = len(wide)
    if hasattr(config, "workeroutput"):
        config.workeroutput["wide_left_out"] = len(wide)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and each counts the same tests."""
    if count := getattr(node, "workeroutput", {}).get("wide_left_out"):
        node.config.stash[WIDE_LEFT_OUT] = count


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(WIDE_LEFT_OUT, 0):
        terminalreporter.write_line(f"{count} wide tests did not run. `make test-wide` or `-m wide` runs them.")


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
