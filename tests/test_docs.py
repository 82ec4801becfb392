"""The docs' examples run, their links lead somewhere, and what is generated is current."""

import re
import shlex

import pytest

from fmha_ref.workflows.support import support_page
from tests.support import GOLDEN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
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
        if "torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page.name, "exec"), names)


@having("console")
def test_commands_end_and_print_as_shown(page, scratch, fmha):
    for name, text in re.findall(r"^```toml\n# (\S+)\n(.*?)^```", page.read_text(), re.M | re.S):
        (scratch / name).write_text(text)
    for block in blocks(page, "console"):
        for line, shown in re.findall(r"^\$ fmha-ref (.*)\n((?:(?!\$ ).*\n)*)", block.replace("\\\n", " "), re.M):
            done = fmha("", *shlex.split(line, comments=True))
            assert done.status == int(re.search(r"# exits (\d)|$", line)[1] or 0), (line, done.err)
            for piece in re.split(r"\n|\.\.\.", shown):
                assert piece.strip() in done.out + done.err, line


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


def test_the_support_table_is_current():
    assert (ROOT / "docs/support.md").read_text() == support_page()
