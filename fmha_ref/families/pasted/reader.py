"""Finds a test program's command in text from a review or a CI log, and hands its arguments to the program's family."""

import functools
import re
import reprlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from fmha_ref.families.pasted.command import Pasted
from fmha_ref.families.registry import FAMILIES, family_named
from fmha_ref.problem.errors import BadInput

MAX_LENGTH = 2**17
_PYTEST = re.compile(r"\.py::|(^|\s)pytest\s|^test_\w+\[")
_OTHER_PROGRAM = re.compile(r"\.(py|sh|exe)(\s|$)|\s--?[A-Za-z]")
_END_OF_COMMAND = re.compile(r"\s[0-9]?>|[|;&`<>]|\s#")  # a redirection, a pipe, another command or a comment


def looks_like_command(text: str) -> bool:
    """Whether an INPUT names one of the programs."""
    return _program_pattern().search(text) is not None


def refuse_other_command(text: str) -> None:
    """Refuse an INPUT that is no file if it is a test's name or an unknown program's line. Say what is understood."""
    if _PYTEST.search(text):
        what = "names a pytest test, whose parameters cannot be read from its name"
    elif _OTHER_PROGRAM.search(text):
        what = "is no file, and no command line that is understood"
    else:
        return
    short = reprlib.Repr()
    short.maxstring = 60
    raise BadInput(
        f"{short.repr(text)} {what}. Lines of these programs are: {', '.join(_programs())}. "
        "Otherwise give the problem with flags such as --seqlen-q and --hdim, or dump the call's tensors"
    )


def parse_command(text: str) -> Pasted:
    """Read one command. A prompt, a path and variables may precede it; a pipe, a comment or its output may follow."""
    if len(text) > MAX_LENGTH:
        raise BadInput(f"the command has {len(text)} characters; the limit is {MAX_LENGTH}")
    text = re.sub(r"\\[ \t]*\r?\n|\n(?=\s*-[-\w])", " ", text)  # a continued or wrapped line
    if _PYTEST.search(text):
        refuse_other_command(text)
    parts = _program_pattern().split(text)[1:]  # a program's name, the text after it, the next name...
    commands = [(name, _arguments(rest)) for name, rest in zip(parts[::2], parts[1::2], strict=True)]
    if not commands:
        raise BadInput(f"the command names none of {', '.join(_programs())}")
    # In `make PROGRAM && PROGRAM -b=1`, the first mention has no arguments.
    with_arguments = [(name, arguments) for name, arguments in commands if arguments]
    if len(with_arguments) > 1:
        raise BadInput(f"the text holds {len(with_arguments)} commands; give one at a time")
    name, arguments = (with_arguments or commands)[-1]
    return replace(_programs()[name](arguments), program=name)


@functools.cache
def _programs() -> dict[str, Callable[[Sequence[str]], Pasted]]:
    return {name: read for family in FAMILIES for name, read in family_named(family).programs.items()}


def _program_pattern() -> re.Pattern[str]:
    names = "|".join(map(re.escape, _programs()))
    return re.compile(rf"(?<![\w.-])({names})(?:\.exe)?[\"']?(?=[\s`]|$)")


def _arguments(rest: str) -> list[str]:
    line = _END_OF_COMMAND.split(rest.partition("\n")[0], maxsplit=1)[0]
    variable = re.search(r"\$[{(]?\w*", line)
    if variable:
        raise BadInput(f"the command has the shell variable {variable[0]}: put its value in")
    try:
        return shlex.split(line.replace("\N{NO-BREAK SPACE}", " "))
    except ValueError as error:
        raise BadInput(f"the command's quotes do not match: {error}") from error
