"""A pasted line's inputs, and the reference of its program.

runner_digests.jsonl is from upstream's own programs, compiled for the host alone with clang 22, libstdc++ 12 and glibc
2.36, around a stub that kept what the kernel was given. Their `check_err` was patched to print every element. A digest
covers those inputs and the first sequence's reference. fmha_ref/families/ck/SOURCES.md names the trees.
"""

import hashlib
import itertools
import json
import platform
from pathlib import Path

import numpy as np
import pytest

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.pasted.fills import mt19937
from fmha_ref.families.pasted.reader import parse_command
from fmha_ref.families.spec import Spec
from fmha_ref.files.case_file import read_case
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import row_index
from fmha_ref.workflows.recipe import Recipe

RECORDS = list(map(json.loads, Path(__file__).with_name("runner_digests.jsonl").read_text().splitlines()))
SMALL = "-b=2 -h=4 -h_k=2 -s=37 -s_k=50 -d=64"
FORWARD = f"tile_example_fmha_fwd {SMALL}"


def inputs_of(line, kernel=None):
    pasted = parse_command(line)
    return pasted, pasted.inputs(Spec.parse(pasted.kernel(kernel)), pasted.problem)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the digests hold values of glibc's expf and logf")
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['kernel']} {record['line']}")
def test_inputs_and_reference_are_the_real_programs(record):
    pasted, runner = inputs_of(record["line"], record["kernel"])
    tensors = runner.draw(pasted.pass_, Selection())
    heads = [runner.reference(tensors, pasted.problem.sequences[0], head) for head in range(pasted.problem.heads)]
    parts = [tensors[name] for name in record["inputs"].split()]
    parts += [head[name] for name in record["reference"].split() for head in heads]
    assert hashlib.sha256(b"".join(x.tobytes() for x in parts)).hexdigest()[:16] == record["digest"]


@pytest.mark.parametrize("flags", ["-init=uf", "-init=uf -iperm=0", "-init=nf -s=700", "-init=ui -iperm=0 -s=700"])
def test_rows_drawn_alone_have_the_values_of_the_whole(flags):
    _, runner = inputs_of(f"{FORWARD} -bias=e {flags}")
    rows = dict.fromkeys(("q", "k", "v"), np.array([1, 2, 7, 130, 199])) | {"bias": np.array([3, 36])}
    rows["q"] = np.append(rows["q"], 8 * runner.problem.max_seqlen_q - 1)
    whole = runner.draw("forward", Selection())
    part = runner.draw("forward", Selection(), rows)
    for name, x in part.items():
        index = row_index(x, rows[name])
        assert x[index].tobytes() == whole[name][index].tobytes()
        assert np.count_nonzero(x) == np.count_nonzero(x[index])


def test_a_part_of_a_huge_problem_draws_only_what_it_reads():
    pasted, runner = inputs_of("tile_example_fmha_fwd -b=64 -h=64 -s=1 -s_k=8192")  # K and V take 16 GiB
    last_head = Selection(batches=(63,), heads=(63,))
    recipe = Recipe(pasted.problem, "forward", pasted.kernel(), selection=last_head, runner=runner)
    k = recipe.sparse(kernel_of(recipe)).case().tensors["k"]
    seed = list(itertools.islice(mt19937(11939), 3))[-1]
    last_word = seed * pow(48271, k.size, 2**31 - 1) % (2**31 - 1)  # of minstd_rand, 2^32 draws on
    assert k[63, -1, 63, -1] == np.float16(np.float32(last_word - 1) / 2**31)
    assert not k[0, :, 0].any()


@pytest.mark.parametrize(
    "flags",
    [
        "-init_sink=1",
        "-prec=fp8bf16 -qscale=pt -init=3",
        "-prec=mxfp8 -qscale=mx -vlayout=c -init=3",
        "-prec=mxfp4 -qscale=mx -vlayout=c -init=3 -iperm=0 -mode=1 -s_k=70,34 -s=5,9",
    ],
)
def test_the_references_that_were_only_read_are_attention(flags):
    pasted, runner = inputs_of(f"{FORWARD} {flags}", "gfx950")
    tensors = runner.draw("forward", Selection())
    sequence = pasted.problem.sequences[1]
    exact = attention(Case(pasted.problem, "forward", tensors))["o"]
    exact = exact[sequence.start_q :, 3] if pasted.problem.varlen else exact[1, :, 3]
    ours = runner.reference(tensors, sequence, 3)["o"].astype(np.float64)
    assert 0 < abs(ours - exact).max() < abs(exact).max() / 200


def written(fmha, tmp_path, *arguments):
    ran = fmha("run", *arguments, "-o", tmp_path / "case", "--overwrite")
    assert ran.status == 0, ran
    return read_case(tmp_path / "case"), ran.out


@pytest.mark.parametrize("program", ["tile_example_fmha_fwd", "tile_example_fmha_bwd", "fwd.exe", "bwd.exe"])
def test_run_stores_the_programs_inputs_and_says_so(fmha, tmp_path, program):
    pasted, runner = inputs_of(f"{program} {SMALL}")
    case, out = written(fmha, tmp_path, f"{program} {SMALL}")
    assert case.provenance["inputs"].endswith("'s own with CK 2026, -init=1 -seed=11939")
    assert f"the inputs are {case.provenance['inputs']}" in out
    for name, x in runner.draw(pasted.pass_, Selection()).items():
        assert case.tensors[name].tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("arguments", "values", "seed", "reason"),
    [
        ((FORWARD, "--seed", 3), "uniform", 3, "--seed is given"),
        ((FORWARD, "--values", "peaked"), "peaked", 11939, "--values is given"),
        ((FORWARD, "--pass", "both"), "uniform", 11939, "it has no backward"),
        ((f"{FORWARD} -seed=0",), "uniform", 0, "differ on every run"),
        ((f"{FORWARD} -init=3 -bias=e",), "uniform", 11939, "-init=3"),
        ((f"{FORWARD} -init_sink=1", "--kernel", "gfx942,version=aiter-0.1.13"), "uniform", 11939, "sink logits"),
        ((f"bwd.exe {SMALL} -mode=1",), "uniform", 11939, "other lengths"),
        ((f"bwd.exe {SMALL} -init=uf",), "uniform", 11939, "no fill -init=uf"),
        (("test_mha.py -b 1 -n 1 -q 9 -k 9 -gr 1",), "normal", 0, "torch.randn"),
    ],
)
def test_other_inputs_are_seeded_and_the_note_says_why(fmha, tmp_path, arguments, values, seed, reason):
    case, out = written(fmha, tmp_path, *arguments)
    assert case.provenance["inputs"] == f"{values}, seed {seed}"
    assert reason in next(line for line in out.splitlines() if "and not those of" in line)
    assert case.tensors["q"].tobytes() == generate(case.problem, "forward", seed, values)["q"].tobytes()


def test_a_build_that_also_targets_gfx950_rounds_its_inputs_as_gfx950s_does():
    line = f"{FORWARD} -prec=bf16"
    alone, mixed, gfx950 = (inputs_of(line, gpu)[1] for gpu in ("gfx942", "gfx942,targets=gfx942+gfx950", "gfx950"))
    assert alone != mixed == gfx950


def test_aiters_benchmark_ignores_sink_tokens():
    assert parse_command(f"fwd.exe {SMALL} -mask=t:3,0,5").problem.sink_tokens == 0
