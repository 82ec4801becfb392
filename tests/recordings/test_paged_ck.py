"""CK's paged kernels. The long run holds the model to machine code, and records what that gave."""

from dataclasses import replace

import pytest
from filelock import FileLock

from fmha_ref.backends.interface import run
from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.cache import cache_root
from tests.gpu.emulator_support import needs_decoder
from tests.recordings.awkward import ONE_THREAD, Outcome
from tests.recordings.paged_ck import DIGESTS, SUBJECTS, read_digests, recipes
from tests.recordings.trees import given_tree

every_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.label)


def outcome(name, case, backend, sources=None):
    result = run(case, backend, replace(ONE_THREAD, sources=sources or Sources()))
    found = Outcome.of(case, result.outputs, result.memory)
    findings = found.findings | {each.key: each.bytes for each in result.memory.find("stale_slot")}
    if name in ("outside", "minus_one"):
        assert any("outside the pool" in fault.fix for fault in result.memory.faults)
    if name == "minus_one":
        # A negative page can lead to address 0. The emulator lists such reads under the nearest tensor.
        findings = {key: span[1] for key, span in findings.items() if key[1] in ("k", "v")}
    return replace(found, findings=findings)


def record(subject, digests):
    cache_root().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / "digests.lock"):  # the long runs use several processes
        stored = read_digests()
        known = stored.setdefault(subject.label, {})
        changed = [name for name, digest in digests.items() if known.setdefault(name, digest) != digest]
        assert not changed, "the real kernel no longer gives what was recorded"
        lines = (" ".join([label, *map(":".join, stored[label].items())]) for label in sorted(stored))
        DIGESTS.write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.wide
@pytest.mark.kernels
@every_subject
def test_the_model_equals_the_machine_code(subject):
    needs_decoder("gfx942")
    sources = given_tree(subject.tree).sources if subject.tree else None
    differing = {}
    digests = {}
    for name, recipe in recipes(subject):
        case = recipe.case()
        emulated = outcome(name, case, "emulator", sources)
        digests[name] = emulated.digest
        if differences := outcome(name, case, "model").differences(emulated):
            differing[name] = differences
    record(subject, digests)
    assert differing == {}


@every_subject
def test_the_model_gives_every_digest(subject):
    found = {name: outcome(name, recipe.case(), "model").digest for name, recipe in recipes(subject)}
    assert found == read_digests()[subject.label]
