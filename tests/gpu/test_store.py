"""The cache of builds, and the pinned wheel."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fmha_ref.families.plans import wheel
from fmha_ref.gpu.store import digest, entries, stored
from fmha_ref.problem.errors import Unavailable


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHA_REF_CACHE", str(tmp_path / "cache"))


def test_one_of_many_callers_makes_an_entry_and_all_see_it_whole():
    makers = []

    def make(folder):
        makers.append(folder)
        time.sleep(0.1)
        (folder / "result").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: (stored("kind", "key", make) / "result").read_text(), range(4)))
    assert (seen, len(makers)) == (["whole"] * 4, 1)


def test_a_failed_build_leaves_nothing(capsys):
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stored("kind", "key", fail)
    assert not entries("kind")
    for _ in range(2):
        assert not list(stored("kind", "key", lambda folder: None, "working").iterdir())
    assert capsys.readouterr().err == "fmha-ref: working\n"


def test_parts_of_a_key_do_not_run_together():
    assert digest("ab", "c") != digest("a", "bc")


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(Unavailable, match="FMHA_REF_CACHE"):
        stored("kind", "key", lambda folder: None)


@pytest.mark.parametrize(
    ("pip", "message"),
    [
        ("import sys; open(sys.argv[-1] + '/amd_aiter.whl', 'w').write('other')", "not the pinned fe139d74"),
        ("import sys; sys.exit('ERROR: No matching distribution')", "No matching distribution\n.*PIP_FIND_LINKS"),
    ],
)
def test_only_the_pinned_wheel_is_unpacked(monkeypatch, pip, message):
    monkeypatch.setattr(wheel, "_pip", lambda: [sys.executable, "-c", pip])
    with pytest.raises(Unavailable, match=message):
        wheel.wheel_aiter()
    assert not entries("wheel")
