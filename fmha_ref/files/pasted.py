"""A command line of CK's or AITER's test programs, as pasted from a review or a CI log (docs/pasted-commands.md)."""

import re
import shlex
from dataclasses import replace

from fmha_ref.families.aiter import pasted as aiter_test
from fmha_ref.families.ck import pasted as ck
from fmha_ref.families.ck import pasted_flags as ck_flags
from fmha_ref.families.pasted.command import Pasted
from fmha_ref.files.stored import describe
from fmha_ref.problem.errors import BadInput

MAX_LENGTH = 2**17
_RUNNERS = {
    "tile_example_fmha_fwd": ck_flags.CK_FORWARD,
    "tile_example_fmha_bwd": ck_flags.CK_BACKWARD,
    "benchmark_mha_fwd": ck_flags.AITER_FORWARD,
    "benchmark_mha_bwd": ck_flags.AITER_BACKWARD,
    "fwd.exe": ck_flags.AITER_FORWARD,
    "bwd.exe": ck_flags.AITER_BACKWARD,
}
_NAMES = (*_RUNNERS, "test_mha.py")
_PROGRAM = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, _NAMES))})(?:\.exe)?[\"']?(?=[\s`]|$)")
_PYTEST = re.compile(r"\.py::|(^|\s)pytest\s|^test_\w+\[")
_OTHER_PROGRAM = re.compile(r"\.(py|sh|exe)(\s|$)|\s--?[A-Za-z]")
_END = re.compile(r"\s[0-9]?>|[|;&`<>]|\s#")  # of the command: what follows is the shell's


def looks_like_command(text: str) -> bool:
    """Whether an INPUT names one of the programs."""
    return _PROGRAM.search(text) is not None


def refuse_other_command(text: str) -> None:
    """For an INPUT that is no file: a test's name or another program's line is told what is understood."""
    if _PYTEST.search(text):
        what = "names a pytest test, whose parameters cannot be read from its name"
    elif _OTHER_PROGRAM.search(text):
        what = "is no file, and no command line that is understood"
    else:
        return
    raise BadInput(
        f"{describe(text)} {what}. Lines of these programs are: {', '.join(_NAMES)}. "
        "Otherwise give the problem with flags such as --seqlen-q and --hdim, or dump the call's tensors"
    )


def parse_command(text: str) -> Pasted:
    """A prompt, a path and variables may precede the program; a pipe, a comment or its output may follow."""
    if len(text) > MAX_LENGTH:
        raise BadInput(f"the command has {len(text)} characters; the limit is {MAX_LENGTH}")
    text = re.sub(r"\\[ \t]*\r?\n|\n(?=\s*-[-\w])", " ", text)  # a continued or wrapped line
    if _PYTEST.search(text):
        refuse_other_command(text)
    _, *parts = _PROGRAM.split(text)
    commands = [(name, _words(rest)) for name, rest in zip(parts[::2], parts[1::2], strict=True)]
    if not commands:
        raise BadInput(f"the command names none of {', '.join(_NAMES)}")
    with_flags = [command for command in commands if command[1]]  # `make tile_example_fmha_fwd && ...` has none
    if len(with_flags) > 1:
        raise BadInput(f"the text holds {len(with_flags)} commands; give one at a time")
    name, words = (with_flags or commands)[-1]
    pasted = ck.parse(_RUNNERS[name], words) if name in _RUNNERS else aiter_test.parse(words)
    note = (
        f"the inputs are {pasted.values} values from seed {pasted.seed}; they differ from those that {name} generates"
    )
    return replace(pasted, notes=(note, *pasted.notes))


def _words(rest: str) -> list[str]:
    line = _END.split(rest.partition("\n")[0], maxsplit=1)[0]
    if variable := re.search(r"\$[{(]?\w*", line):
        raise BadInput(f"the command has the shell variable {variable[0]}: put its value in")
    try:
        return shlex.split(line.replace("\N{NO-BREAK SPACE}", " "))
    except ValueError as error:
        raise BadInput(f"the command's quotes do not match: {error}") from error
