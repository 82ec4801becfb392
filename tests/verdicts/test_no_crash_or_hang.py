"""A damaged cache, a huge problem, another Dask or an odd name gets an answer."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fmha_ref
from fmha_ref.atomics.walk import Walk
from fmha_ref.backends.cost import float64_seconds
from fmha_ref.cli.app import COMMANDS
from fmha_ref.gpu import store
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.printing import shell_line
from fmha_ref.problem.selection import Selection
from fmha_ref.workflows import pools
from fmha_ref.workflows.goldens.search import CASES
from fmha_ref.workflows.recipe import Recipe
from tests.support import ROOT

ESCAPES = "a\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"
COMPILED = """
from fmha_ref.arith import jit

@jit.jit
def double(x):
    return 2 * x

compiled = []
jit.on_compile.append(compiled.append)
print(double(3), double(0.25), len(compiled))
"""


def python(*words, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", ["golden make", "golden check", *COMMANDS])
def test_every_command_has_help(fmha, name):
    done = fmha(name, "--help")
    assert (done.status, done.out.lstrip().startswith(f"Usage: fmha-ref {name} ")) == (0, True)


def test_damaged_or_misplaced_machine_code_is_compiled_again(tmp_path):
    (tmp_path / "program.py").write_text(COMPILED)

    def run():
        return python(tmp_path / "program.py", FMHA_REF_CACHE=str(tmp_path)).stdout

    assert run() == "6 0.5 2\n"
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    data = for_integers.read_bytes()
    for_floats.write_bytes(data)
    for_integers.write_bytes(data[:512] + bytes(512) + data[1024:])
    assert run() == "6 0.5 2\n"
    assert run() == "6 0.5 0\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(4))], ids=["gone", "zeroed"])
def test_a_damaged_build_is_made_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("FMHA_REF_CACHE", str(tmp_path))

    def code_object():
        return store.stored("kind", "key", lambda folder: (folder / "kernel.co").write_bytes(b"code")) / "kernel.co"

    damage(code_object())
    assert code_object().read_bytes() == b"code"


@pytest.mark.parametrize("lengths", ["49152", "50001 --causal", "60000,50000"])
def test_a_bias_beyond_4_gib_is_walked_quickly(fmha, lengths):
    start = time.process_time()
    done = fmha(f"sanitize --kernel ck_tile:gfx942 --hdim 128 --bias --seqlen-q {lengths}")
    assert (done.status, "offset_wrap" in done.out, "dbias" in done.out) == (1, True, True)
    assert time.process_time() - start < 10  # element by element, it takes minutes


@pytest.mark.parametrize("row_stride", [2**23 - 32, 2**23 + 32, 2**23 + 4096])
def test_rows_that_a_wrap_shifts_are_counted_as_element_by_element(monkeypatch, row_stride):
    memory = {name: {"strides": [0, 0, row_stride, 1]} for name in ("bias", "dbias")}

    def findings(small):
        monkeypatch.setattr("fmha_ref.atomics.walk.SMALL", small)
        report = fmha_ref.sanitize("ck_tile:gfx942", memory=memory, bias=True, seqlen_q=400, seqlen_k=2048)
        assert report.find("offset_wrap")
        return [(f.kind, f.tensor, f.stage, f.count, f.row, f.column) for f in report.findings], report.highest_byte

    in_bulk = findings(2**10)
    monkeypatch.setattr(Walk, "_common_landing", lambda *_: None)
    assert in_bulk == findings(2**30)


@pytest.mark.parametrize(
    "line",
    [
        "run --pass backward --only-rows 0-15",
        "run --pass backward --only-rows 0-15 --backend emulator",
        "run --backend float64",
        "run --backend float64 --only-rows 0-15",
    ],
)
def test_hours_of_float64_are_refused_at_once(fmha, tmp_path, line):
    done = fmha(line, "--kernel", "ck_tile:gfx942", "--seqlen-q", 1_000_000, "-o", tmp_path / "out")
    assert (done.status, "would take about" in done.err, "--yes" in done.err) == (2, True, True)


def test_the_float64_estimate_counts_only_the_scores_that_are_needed():
    def seconds(pass_="forward", rows=None, **options):
        recipe = Recipe(make_problem(seqlen_q=100_000, **options), pass_, None, selection=Selection(rows=rows))
        return float64_seconds(recipe)

    whole = seconds()
    assert seconds(heads=3) == pytest.approx(3 * whole)
    assert seconds(mask="top_left") == pytest.approx(whole / 2, rel=0.01)
    assert seconds(mask="top_left", window=(999, 0)) == pytest.approx(whole / 100, rel=0.01)
    assert seconds(rows=(5,)) == pytest.approx(whole / 100_000)
    assert seconds("both", rows=(5,)) == seconds("both") > whole


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed", reason="needs the cluster extra")
    routes = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=routes, silence_logs=50
    ) as cluster:
        yield cluster.scheduler


def test_a_scheduler_of_another_version_gets_one_message(fmha, scheduler):
    scheduler.handlers["versions"] = lambda: {"packages": {"distributed": "2023.1.0"}}
    done = fmha("sweep rocm_ck --scheduler", scheduler.address)
    assert (done.status, done.err.count("\n"), "has distributed 2023.1.0" in done.err) == (2, 1, True)


def test_a_scheduler_that_rejects_the_client_does_not_hang_the_exit(scheduler):
    def identity(**arguments):
        raise TypeError("identity() got an unexpected keyword argument")

    scheduler.handlers["identity"] = identity
    done = python("-m", "fmha_ref", "sweep", "rocm_ck", "--scheduler", scheduler.address)
    assert (done.returncode, done.stderr.count("\n"), "refused the work" in done.stderr) == (2, 1, True)


def test_a_listener_that_never_answers_is_given_up(fmha, monkeypatch):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    monkeypatch.setattr(pools, "CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        done = fmha("sweep rocm_ck --scheduler", f"tcp://127.0.0.1:{mute.getsockname()[1]}")
    assert (done.status, "no Dask scheduler answers" in done.err) == (2, True)


@pytest.mark.skipif(sys.platform == "win32", reason="no such name is allowed")
@pytest.mark.parametrize(
    "line",
    [
        "verify {name}.pt",
        "golden check {name}",
        "run --kernel ck_tile:gfx942 --seqlen-q 4 -o {name}.out",
        "sweep {name}.toml",
        "dispatch --kernel {name}",
        "run --{name}",
    ],
)
def test_escape_codes_are_shown_as_text(fmha, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CASES / "gfx942_ck_tile.safetensors", ESCAPES)
    done = fmha(*(word.format(name=ESCAPES) for word in line.split()))
    shown = done.out + done.err
    assert shown.replace("\n", "").isprintable()
    assert "\\x1b]0;title\\x07" in shown


def test_a_crash_is_no_verdict_and_shows_no_escape_code():
    program = (
        "from fmha_ref.cli import main; from fmha_ref.files import load\n"
        "def crash(path): raise RuntimeError('\\x1b[2J')\n"
        "load.load_case = crash; main(['demo'])"
    )
    done = python("-c", program)
    assert (done.returncode, "RuntimeError: \\x1b[2J" in done.stderr, "\x1b" in done.stderr) == (2, True, False)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_printed_command_gives_its_words_back():
    words = ["a b", "it's", "$HOME;*", "é", ESCAPES + "\nb"]
    line = shell_line("printf", "%s|", *words, Path("-x"))
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode() == "|".join([*words, "./-x|"])
