"""`verify` on a runner's log. The numbers of the first tests are printed in upstream's pull requests.

That #10616 ran on silicon is inferred from its timing. Its 7 outputs equal the model's with the stale K tile that it
reports and, fitted, a stale V tile; `pipeline=qr` gives 5 of them. So one row supports the operation order, and not the
matrix core. The seeds of #3135 are fitted. Its outputs come from a race and those of #3369 from a miscompiled kernel,
so they confirm nothing.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.families.pasted.log import is_log
from fmha_ref.families.pasted.reader import parse_command
from fmha_ref.families.spec import Spec
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of
from fmha_ref.workflows.recipe import Recipe

LABELS = {"o": "OUT Error:", "lse": "LSE Error:", "dq": "Error: QGrad", "dk": "Error: KGrad", "dv": "Error: VGrad"}
LABELS["dbias"] = "Error: BiasGrad"


class Printed(NamedTuple):
    command: str
    tensor: str
    first: int
    outputs: list[float]
    references: list[float]
    batch: int | None = None

    def lines(self):
        pairs = enumerate(zip(self.outputs, self.references, strict=True), self.first)
        label = LABELS[self.tensor]
        lines = [f"{label} Incorrect results!        out[{i}] != ref[{i}]: {a:.7g} != {b:.7g}" for i, (a, b) in pairs]
        return lines + [f"mismatch found at batch: {self.batch}"] * (self.batch is not None)


# ROCm/rocm-libraries#10616, on gfx1250.
STALE_TILE = Printed(
    "./build/bin/tile_example_fmha_fwd -prec=fp16 -mode=0 -b=1 -h=1 -d=128 -d_v=128 -s=2048 -s_k=2048 -bias=n -lse=0 "
    "-iperm=0 -operm=0 -vlayout=r -kname=1 -v=1 -warmup=0 -repeat=1 -mask=t:2,0,2",
    "o",
    32768,
    [0.5292969, 0.5234375, 0.7431641, 0.7167969, 0.4384766, 0.3674316, 0.6723633],
    [0.5429688, 0.387207, 0.7158203, 0.640625, 0.4077148, 0.4516602, 0.6000977],
)
# ROCm/composable_kernel#3135, on gfx12. The command is made from the log's first line, with the runner's defaults.
DROPOUT_RACE = Printed(
    "tile_example_fmha_fwd -b=3 -h=2 -h_k=1 -s=200 -s_k=520 -d=32 -iperm=0 -operm=0 -bias=e -p_drop=0.2 -lse=1 "
    "-mask=t:128,30",
    "o",
    5120,
    [0.5283203, 0.5029297, 0.4931641, 0.4858398, 0.5078125, 0.5024414, 0.4829102],
    [0.5258789, 0.5048828, 0.5019531, 0.4885254, 0.5112305, 0.5083008, 0.4768066],
    batch=1,
)
# ROCm/composable_kernel#3369, on gfx90a. The command is made from the gtest's parameters and seed.
MISCOMPILED = Printed(
    "tile_example_fmha_bwd -prec=bf16 -b=1 -h=4 -h_k=2 -s=480 -d=256 -d_v=108 -seed=123456",
    "dv",
    0,
    [0.4453125],
    [0.4707031],
)
FORWARD = "tile_example_fmha_fwd -prec=bf16 -b=2 -h=4 -h_k=2 -s=40 -s_k=70 -d=64 -lse=1"
BACKWARD = "tile_example_fmha_bwd -b=2 -h=4 -h_k=2 -s=40 -s_k=70 -d=64 -bias=e -dbias=1"
HEADING = "[bf16|batch|bhsd] b:2, h:4/2, s:40/70, d:64/64, lse:1, 0.1 ms, 1.00 GB/s"


@pytest.fixture
def verify(fmha, tmp_path):
    def call(lines, *arguments, kernel="gfx942", end="\n", encoding="utf-8"):
        (tmp_path / "ci.txt").write_bytes(end.join(lines).encode(encoding))
        return fmha("verify", tmp_path / "ci.txt", *arguments, *["--kernel", kernel] * bool(kernel))

    return call


def case_of(command, kernel):
    pasted = parse_command(command)
    kernel = pasted.kernel(kernel)
    runner = pasted.inputs(Spec.parse(kernel), pasted.problem)
    return Recipe(pasted.problem, pasted.pass_, kernel, placement=pasted.placement, runner=runner).case(), runner


def printed_by_model(command, tensor, kernel="gfx942", batch=1, head=3, count=5):
    """The last elements of one head, as a run of the model on the whole problem would print them."""
    case, runner = case_of(command, kernel)
    problem = case.problem
    sequence = problem.sequences[batch]
    if tensor in ("dk", "dv", "dbias"):  # Give each query head a K, a V and a bias of its own.
        tensors = {name: case.tensors[name].repeat(problem.group, axis=2) for name in "kv"}
        tensors["bias"] = np.tile(case.tensors["bias"], (problem.batch, problem.heads, 1, 1))
        problem = replace(problem, kv_heads=problem.heads, bias=(problem.batch, problem.heads))
        result = run(type(case)(problem, case.pass_, case.tensors | tensors, case.kernel))
    else:
        result = run(case)
    outputs = head_of(problem, tensor, result.outputs[tensor], sequence, head).ravel().astype(float)
    references = runner.reference(case.inputs, sequence, head)[tensor].ravel().astype(float)
    first = (head + 1) * len(outputs) - count
    return Printed(command, tensor, first, list(outputs[-count:]), list(references[-count:]), batch)


@pytest.mark.parametrize(
    ("log", "gpu", "release", "other"),
    [
        (STALE_TILE, "gfx1250", "CK 2026,", None),
        (DROPOUT_RACE, "gfx1201", "CK 2025,", "2026.01"),
        (MISCOMPILED, "gfx90a", "CK 2025,", "2026.01"),
    ],
    ids=["10616", "3135", "3369"],
)
def test_upstreams_logs_have_our_reference_and_not_a_sound_kernels_outputs(verify, log, gpu, release, other):
    ran = verify([f"$ {log.command}", *log.lines()], "--json", kernel=gpu)
    (found,) = ran.json
    assert [float(each["our_reference"]) for each in found["elements"]] == log.references
    assert (ran.status, found["verdict"], found["equal_outputs"]) == (1, "different", 0)
    assert release in found["inputs"]
    if other:
        ran = verify([f"$ {log.command}", *log.lines()], "--json", kernel=f"{gpu},version={other}")
        assert (ran.status, ran.json[0]["verdict"], ran.json[0]["equal_references"]) == (2, None, 0)


@pytest.mark.parametrize(
    ("kernel", "stale", "equal"),
    [("gfx1250", "kv", 7), ("gfx1250,pipeline=qr", "kv", 5), ("gfx942", "kv", 2), ("gfx1250", "k", 0)],
)
def test_with_its_fault_applied_the_model_gives_the_outputs_of_10616(kernel, stale, equal):
    """After the sink's tile, the kernel read the next tile and not the window's first. That V's was too is fitted."""
    case, _ = case_of(STALE_TILE.command, kernel)
    for name in stale:
        case.tensors[name][0, 192:256] = case.tensors[name][0, 64:128]
    row = run(replace(case, selection=Selection(rows=(256,)))).outputs["o"][0, 256, 0, :7]
    assert (row == np.float16(STALE_TILE.outputs)).sum() == equal


@pytest.mark.parametrize(
    ("command", "tensor"), [(FORWARD, "o"), (FORWARD, "lse"), *((BACKWARD, x) for x in ("dq", "dk", "dv", "dbias"))]
)
def test_equal_elements_are_identical_and_never_pass(verify, command, tensor):
    log = printed_by_model(command, tensor)
    ran = verify([f"+ {command}", *log.lines()])
    assert (ran.status, "identical: 5 of 5" in ran.out, "too few elements to pass" in ran.err) == (2, True, True)
    ran = verify([f"+ {command}", *log._replace(outputs=[np.nan, *log.outputs[1:]]).lines()], "--strict")
    assert (ran.status, "different: 4 of 5" in ran.out) == (1, True)


def test_the_release_and_the_batch_entry_are_found_unless_stated(verify):
    lines = [FORWARD, *printed_by_model(FORWARD, "o", "gfx942,version=2025")._replace(batch=None).lines()]
    (found,) = verify(lines, "--json").json
    assert (found["verdict"], found["elements"][-1]["index"]) == ("identical", [1, 3, 39, 63])
    for ran in (verify(lines, "--strict"), verify(lines, kernel="gfx942,version=2026")):
        assert (ran.status, "no verdict" in ran.err, "identical" in ran.out) == (2, True, False)


def test_another_compilers_fusing_is_found_unless_stated(verify):
    command = FORWARD.replace("-s_k=70", "-s_k=700 -init=nf")
    lines = [command, *printed_by_model(command, "lse", "gfx942,version=2025,rescale_fma=false", count=40).lines()]
    assert "identical: 40 of 40" in verify(lines, kernel="gfx942,version=2025").out
    assert verify(lines, kernel="gfx942,version=2025,rescale_fma=true").status == 1


def test_a_faulty_kernels_own_bits_fail(verify):
    kernel = "gfx942,key_tail=unmasked"
    lines = [FORWARD, *printed_by_model(FORWARD, "o", kernel).lines()]
    ran = verify(lines, kernel=kernel)
    assert (ran.status, "faulty: 5 of 5" in ran.out) == (1, True)
    assert verify(lines, "--accept", "faulty", kernel=kernel).status == 2


def test_another_order_of_the_atomics_is_legal(verify):
    command = "bwd.exe -prec=bf16 -b=1 -h=1 -s=768 -d=128 -bwd_v3=1 -v3_atomic_fp32=0"
    log = printed_by_model(command, "dq", "gfx942,atomic_order=descending", batch=0, head=0, count=40)
    ran = verify([command, *log.lines()], "--strict")
    assert (ran.status, "\nlegal: " in ran.out) == (2, True)


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("[2026-08-11T07:36:38.037Z] ", {}),
        ("test\tRun\t2026-08-11T07:36:38.0371234Z \x1b[0;31m", {"end": "\x1b[0m\r\n"}),
        ("", {"end": "\r\n", "encoding": "utf-16"}),
        ("caf\xe9 ", {"encoding": "latin1"}),
    ],
)
def test_a_log_as_it_is_saved(verify, start, options):
    first, *rest = printed_by_model(FORWARD, "o").lines()
    program, flags = FORWARD.split(" ", 1)
    command = [f"+ bin/{program} \\", f"  {flags} 2>&1"] if "caf" not in start else [FORWARD]
    lines = [
        "[9/9] Linking CXX executable bin/tile_example_fmha_fwd",
        *("+ tile_example_fmha_fwd -prec=fp32", "[fp32|batch|bhsd] b:2, h:8/8, s:3328/3328, d:128/128, valid:y"),
        *(*command, HEADING + first, *rest, ", valid:n"),
        *printed_by_model(FORWARD, "lse", batch=0).lines(),
        *("+ tile_example_fmha_fwd -s_knew=5", first),
    ]
    ran = verify([start + line for line in lines], "--json", **options)
    assert [each["verdict"] for each in ran.json] == ["identical", "identical", None]
    assert (ran.status, "append-KV" in ran.err, "1 of the log's 4 runs" in ran.err) == (2, True, True)


def test_a_command_beside_the_log_is_for_the_runs_of_its_shape(verify):
    first, *rest = printed_by_model(FORWARD, "o").lines()
    lines = [
        HEADING.replace("s:40", "s:41") + first,
        HEADING + first,
        *rest,
        "OUT Error: Incorrect results! out[3] != ref[",
    ]
    ran = verify(lines[:-2] + lines[-1:], FORWARD, "--json")
    assert [each["verdict"] for each in ran.json] == [None, "identical"]
    assert ("has no command" in ran.err, "cut short" in ran.json[1]["notes"][-1]) == (True, True)


ELEMENT = "OUT Error: Incorrect results!        out[3] != ref[3]: 1 != 0.5"


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        ([FORWARD, f"{HEADING}, valid:y"], (), "nothing to check"),
        ([ELEMENT], (), "has no command"),
        ([FORWARD, ELEMENT], (FORWARD,), "the command is not used"),
        ([f"{FORWARD} -s=41", HEADING, ELEMENT], (), "another type or shape"),
        ([f"{FORWARD} -v=2", ELEMENT], (), "-v=2"),
        ([f"{FORWARD} -seed=0", ELEMENT], (), "differ on every run"),
        ([FORWARD, ELEMENT.replace("3", "99999")], (), "does not have"),
        ([FORWARD, ELEMENT, "mismatch found at batch: 2"], (), "does not have"),
        ([FORWARD, ELEMENT.replace("OUT Error:", "Error: QGrad")], (), "does not have"),
        ([FORWARD, ELEMENT], ("--causal",), "--causal cannot be used"),
        ([FORWARD, ELEMENT], ("--scale", 2), "--scale cannot be used"),
        ([FORWARD, ELEMENT], ("other.npz",), "Give it alone"),
    ],
)
def test_refusals(verify, lines, arguments, message):
    ran = verify(lines, *arguments)
    assert (ran.status, message in ran.err) == (2, True), ran


@pytest.mark.parametrize("count", [1, 5])
def test_a_reference_that_may_agree_by_chance_has_a_note(verify, count):
    ran = verify([FORWARD, *printed_by_model(FORWARD, "o", count=count).lines()])
    assert ("other inputs may give them too" in ran.out) == (count == 1)


def test_a_raw_tensor_is_no_log(tmp_path):
    """Two neighbours in fp16 can spell a few characters of a heading, as 0.0085 and 0.798 do."""
    path = tmp_path / "q.bin"
    path.write_bytes(np.full(64, 0.3, np.float16).tobytes() + b"] b:")
    assert not is_log(path)
    path.write_text(HEADING)
    assert is_log(path)


def test_the_gpu_is_never_guessed(verify):
    ran = verify([FORWARD, ELEMENT], kernel=None)
    assert (ran.status, "give --kernel" in ran.err) == (2, True)
