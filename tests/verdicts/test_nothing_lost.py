"""No command replaces a file that it did not just write, and a killed write leaves nothing for ever."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fmha_ref.files.atomic_write import atomic_folder, atomic_write, write_text
from fmha_ref.files.case_file import read_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.problem.errors import BadInput
from tests.support import ROOT

RUN = "run --kernel ck_tile:gfx942 --seqlen-q 4"
WRITERS = [
    f"{RUN} -o out.json",
    "repro padded-keys --save out.json",
    "repro padded-keys --save-fixed out.json",
    "sweep grid.toml -o out.json",
    "sweep grid.toml --junit out.json",
    "golden make grid.toml --compact -o out.json",
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.toml").write_text('kernel = "ck_tile:gfx942"\nseqlen_q = [4, 5]\n')


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def refusal(fmha):
    """The message of a command that must exit with 2 and change no file."""

    def call(line):
        before = files()
        done = fmha(line)
        assert (done.status, done.out) == (2, "")
        assert files() == before
        return done.err

    return call


@pytest.mark.parametrize("line", WRITERS)
def test_an_earlier_output_is_replaced_only_with_overwrite(fmha, refusal, line):
    assert fmha(line).status == 0
    assert "--overwrite" in refusal(line)
    Path("out.json").write_text("mine")
    assert "--overwrite" in refusal(line)
    assert fmha(line, "--overwrite").status == 0
    assert b"ck_tile" in Path("out.json").read_bytes()


@pytest.mark.parametrize(
    "line",
    [
        "sweep grid.toml -o r.jsonl --junit {here}/r.jsonl",
        "sweep grid.toml -o r.jsonl --junit sub/../r.jsonl",
        "sweep grid.toml -o hard-link",
        "sweep grid.toml --junit soft-link",
        "repro padded-keys --save a --save-fixed {here}/a",
        "run raw -o raw/q.bin",
    ],
)
def test_an_input_or_another_output_is_never_replaced(fmha, refusal, line):
    os.link("grid.toml", "hard-link")
    Path("soft-link").symlink_to("grid.toml")
    fmha(f"{RUN} -o case")
    export_raw("raw", read_case("case"))
    assert "also an input or another output" in refusal(line.format(here=Path.cwd()) + " --overwrite")


def test_a_case_file_may_be_computed_again_in_place(fmha, refusal):
    fmha(f"{RUN} -o case")
    assert "--overwrite" in refusal("run case -o case --causal")
    assert fmha("run case -o ./case --causal --overwrite").status == 0
    assert read_case("case").problem.mask == "bottom_right"


def test_a_resume_rewrites_its_own_junit_file_and_no_other(fmha, refusal):
    assert fmha("sweep grid.toml -o r.jsonl --junit r.xml --shard 1/2").status == 0
    assert fmha("sweep grid.toml -o r.jsonl --junit r.xml --resume").status == 0
    assert 'tests="2"' in Path("r.xml").read_text()
    assert "not this sweep's report" in refusal("sweep grid.toml -o s.jsonl --junit r.xml --resume --addresses-only")


def test_golden_make_keeps_the_folder_itself(fmha, refusal, monkeypatch):
    assert "left as it is" in refusal("golden make grid.toml -o . --overwrite")
    Path("set").mkdir()
    monkeypatch.chdir("set")
    assert fmha("golden make ../grid.toml -o .").status == 0
    assert fmha("golden check .").out.endswith("2 of 2 cases match\n")
    assert "--overwrite" in refusal("golden make ../grid.toml -o .")
    assert fmha("golden make ../grid.toml -o . --raw --overwrite").status == 0
    assert fmha("golden make ../grid.toml -o . --compact --overwrite").status == 0
    assert names() == ["manifest.json"]


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(BadInput, match="exists already"), atomic_write("out", overwrite=False):
        Path("out").write_text("theirs")
    assert Path("out").read_text() == "theirs"

    Path("set").mkdir()
    with atomic_folder("set") as draft:
        (draft / "ours").write_text("ours")
        Path("set/theirs").write_text("theirs")
    assert names("set") == ["ours", "theirs"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("writer", ["atomic_write", "atomic_folder"])
def test_the_next_write_removes_a_killed_writers_draft_and_spares_a_live_one(tmp_path, writer):
    program = (
        f"import sys; from fmha_ref.files.atomic_write import {writer}\n"
        f"with {writer}(sys.argv[1]): print(flush=True); input()"
    )

    def start(name):
        command = [sys.executable, "-c", program, tmp_path / name]
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with start("live") as live, start("killed") as killed:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.glob(".*.part"))) == 2
        write_text("next", "text")
        assert [path.name[:6] for path in tmp_path.glob(".*.part")] == [".live."]
        live.communicate(b"\n")
    assert live.returncode == 0
    assert names() == ["grid.toml", "live", "next"]
