"""The examples in the docs run as shown, and links to and within the docs lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.recordings import support_table
from tests.support import GOLDEN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_WORDS = 21_000
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """A block that needs what a test cannot have is fenced as `python skip`, `console skip` or `sh`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def having(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "golden").symlink_to(GOLDEN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@having("python")
def test_python_examples(page, scratch):
    names = {}
    for block in blocks(page, "python"):
        if 'device="cuda"' in block and block.startswith("# "):  # a program that one of the page's commands runs
            continue
        if "torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page.name, "exec"), names)


def write_named_files(page, folder):
    """A block whose first line is `# NAME` is a file that the page's commands read."""
    for name, text in re.findall(r"^```(?:toml|python)\n# (\S+)\n(.*?)^```", page.read_text(), re.M | re.S):
        (folder / name).write_text(f"# {name}\n{text}")


def commands(page, program):
    """Each `$ PROGRAM ...` line, as its arguments, its exit status and the pieces of output that are shown.

    The status is 0 unless the line ends in `# exits N`. In the output, `...` stands for anything.
    """
    for block in blocks(page, "console"):
        for line, shown in re.findall(rf"^\$ {program} (.*)\n((?:(?!\$ ).*\n)*)", block.replace("\\\n", " "), re.M):
            status = int(re.search(r"# exits (\d)|$", line)[1] or 0)
            pieces = [piece.strip() for piece in re.split(r"\n|\.\.\.", shown)]
            yield shlex.split(line, comments=True), status, pieces


@having("console")
def test_commands_end_and_print_as_shown(page, scratch, fmha):
    write_named_files(page, scratch)
    for arguments, status, pieces in commands(page, "fmha-ref"):
        if arguments[0] == "emulate":
            pytest.importorskip("triton", reason="needs the triton extra")
        done = fmha("", *arguments)
        assert done.status == status, (arguments, done.err)
        for piece in pieces:
            assert piece in done.out + done.err, arguments


def test_the_pytest_example_passes_and_fails_as_shown(scratch):
    pytest.importorskip("torch")
    page = ROOT / "docs/gate-your-changes.md"
    write_named_files(page, scratch)
    for arguments, status, pieces in commands(page, "pytest"):
        done = subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        for piece in pieces:
            assert piece in done.stdout, arguments
    assert list((scratch / "failures").rglob("*.safetensors"))


@EACH_PAGE
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = (page.parent / target) if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], (
                target,
                anchor,
            )


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_manual_is_short_enough_to_read():
    """Words are counted as `wc -w` counts them, with tables and examples."""
    words = {page.name: len(page.read_text().split()) for page in PAGES}
    assert sum(words.values()) < MOST_WORDS, words


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.page_text(), "run: python -m tests.regenerate evidence"


def test_the_code_names_only_pages_that_exist():
    files = [file for folder in ("fmha_ref", "benchmarks") for file in (ROOT / folder).rglob("*.*")]
    sources = [file for file in files if file.suffix in (".py", ".hpp")]
    named = {page for file in sources for page in re.findall(r"docs/[\w/*-]+\.md", file.read_text())}
    assert [page for page in named if not (ROOT / page).exists()] == []
