"""Dumps that come from one kernel or problem, and claim to come from another."""

from dataclasses import replace

from fmha_ref.backends.interface import Settings, run
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import Policy
from fmha_ref.workflows.repro.entry import seeded

CK = "ck_tile:gfx942,version=2025"
ONE_THREAD = Settings(threads=1)


def posed(kernel=CK, pass_="both", **problem):
    return seeded(kernel, pass_, **{"seqlen_q": 150, "seqlen_k": 280} | problem)


def dump_of(case, kernel=None, without=(), **problem):
    """The case, with the outputs of a run under this other spec and these other options."""
    other = replace(case, kernel=kernel or case.kernel, problem=replace(case.problem, **problem))
    outputs = run(other, settings=ONE_THREAD).outputs
    return replace(case, tensors=case.inputs | {name: x for name, x in outputs.items() if name not in without})


def changed(case, name, at, values):
    tensor = case.tensors[name].copy()
    tensor[at] = values
    return replace(case, tensors=case.tensors | {name: tensor})


def examined(case, **flags):
    found = verify_case(case, ONE_THREAD, Policy.of(**flags))
    assert not (found.diagnosis and found.diagnosis.error), str(found)
    return found


def verdicts(found):
    return {name: check.verdict for name, check in found.tensors.items() if check.verdict != "identical"}
