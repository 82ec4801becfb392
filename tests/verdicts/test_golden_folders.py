"""`golden check` passes over nothing that may be a golden, and its hints work as printed."""

import json
import re
import shutil

import pytest

from fmha_ref.cli import main

GRID = 'kernel = "ck_tile:gfx942"\nseqlen_q = 20\nseqlen_k = 40\n'
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1600\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    grid = folder / "grid.toml"
    grid.write_text(GRID)
    for name, flags in {"full": [], "raw": ["--raw"], "pins.json": ["--compact"]}.items():
        with pytest.raises(SystemExit, match="0"):
            main(["golden", "make", str(grid), "-o", str(folder / name), *flags])
    grid.unlink()
    return folder


@pytest.fixture
def sets(originals, tmp_path):
    """A folder with one set of each form, of one case each."""
    return shutil.copytree(originals, tmp_path / "sets")


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def test_a_linked_set_is_checked(fmha, sets, tmp_path):
    outside = (sets / "full").rename(tmp_path / "outside")
    (sets / "link").symlink_to(outside)
    (sets / "loop").symlink_to(sets)
    done = fmha("golden check", sets)
    assert (done.status, done.out.splitlines()[-1], done.err.count("not read")) == (0, "3 of 3 cases match", 0)

    only(outside, "*.safetensors").write_bytes(b"")
    done = fmha("golden check", sets)
    assert (done.status, done.out.splitlines()[-1]) == (1, "2 of 3 cases match")

    shutil.rmtree(outside)
    done = fmha("golden check", sets)
    assert (done.status, "which does not exist" in done.err) == (2, True)


@pytest.mark.parametrize("name", ["pins.json", "full/manifest.json", "raw/manifest.json"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "the file is empty"),
        (lambda text: "\n", "not a whole manifest"),
        (lambda text: "{}", "its format is"),
        (lambda text: LFS_POINTER, "git lfs pull"),
        (lambda text: "\0" * len(text), "not a whole manifest"),
        (lambda text: text[:15], "not a whole manifest"),
        (lambda text: text.replace("fmha-ref-golden", "golden"), "its format is"),
        (lambda text: json.dumps(json.loads(text) | {"cases": []}), "lists no case"),
    ],
)
def test_a_spoilt_manifest_beside_good_sets_is_refused(fmha, sets, name, spoil, message):
    path = sets / name
    path.write_text(spoil(path.read_text()))
    done = fmha("golden check", sets)
    assert done.status == 2
    assert str(path) in done.err
    assert message in done.err


@pytest.mark.parametrize("text", ["", LFS_POINTER, None], ids=["emptied", "pointer", "deleted"])
def test_a_raw_case_outside_a_set_needs_its_manifest(fmha, sets, text):
    (sets / "raw/manifest.json").unlink()
    assert fmha("golden check", sets).out.endswith("3 of 3 cases match\n")
    manifest = only(sets, "raw/*/manifest.txt")
    if text is None:
        manifest.unlink()
    else:
        manifest.write_text(text)
    done = fmha("golden check", sets)
    assert (done.status, "manifest.txt" in done.err) == (2, True)


def test_a_case_file_is_found_under_any_name(fmha, sets):
    data = bytearray(only(sets, "full/*.safetensors").read_bytes())
    data[-1] ^= 0x40
    (sets / "case.old").write_bytes(data)
    done = fmha("golden check", sets)
    assert (done.status, done.out.splitlines()[-1]) == (1, "3 of 4 cases match")


def test_what_is_not_read_is_named(fmha, sets):
    (sets / "README.md").write_text("These are fmha-ref-golden/1 sets.")
    (sets / "settings.json").write_text('{"theme": "dark"}')
    (sets / "submodule").mkdir()
    (sets / "pins.json").rename(sets / ".pins.json")
    done = fmha("golden check", sets)
    assert (done.status, done.out.splitlines()[-1]) == (0, "2 of 2 cases match")
    for name in ("README.md", "settings.json", "submodule", ".pins.json"):
        assert str(sets / name) in done.err


@pytest.mark.parametrize("flags", [(), ("--raw",), ("--compact",)], ids=["full", "raw", "compact"])
def test_an_empty_case_matches(fmha, tmp_path, flags):
    grid = tmp_path / "grid.toml"
    grid.write_text('kernel = "ck_tile:gfx942"\nseqlen_q = [0, 5]\nseqlen_k = [0, 7]\npass = ["forward", "both"]\n')
    assert fmha("golden make", grid, "-o", tmp_path / "set", *flags).status == 0
    done = fmha("golden check", tmp_path / "set")
    assert (done.status, done.out.splitlines()[-1]) == (0, "8 of 8 cases match")


@pytest.mark.parametrize("form", ["full", "raw"])
@pytest.mark.parametrize("kernel", ["ck_tile:gfx942,bf16_cast=nearest_even", "flash_attn_2:sm90"])
def test_the_hint_after_a_failure_reaches_the_same_verdict(fmha, sets, form, kernel):
    folder = (sets / form).rename(sets / "it's my $set")
    checked = fmha("golden check", folder, "--kernel", kernel)
    assert checked.status == 1
    (hint,) = re.findall("run: fmha-ref (.*)", checked.out)
    verified = fmha(hint, "--json")
    assert (verified.status, verified.json["verdict"]) == (1, checked.out.split()[0])
