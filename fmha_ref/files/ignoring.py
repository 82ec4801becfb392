"""`--ignore`: the entries of a dump that the user leaves out."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from fmha_ref.files import names
from fmha_ref.files.log import Log
from fmha_ref.problem.errors import BadInput

GAPS = "gaps"  # names no entry, but the rows between the sequences of group mode


def take_ignored(patterns: Iterable[str], entries: Iterable[str], log: Log) -> list[str]:
    """The entries that the patterns name. They are recorded in the log."""
    entries = list(entries)
    taken: list[str] = []
    for pattern in patterns:
        matches = [name for name in entries if is_named(name, pattern)]
        ours = names.our_name(pattern)
        if not matches and ours and pattern not in log.matched:  # `o` for a dump's `out`
            matches = [name for name in entries if names.our_name(name) == ours]
        if matches:
            log.matched.add(pattern)
        taken += matches
    log.ignored += map(names.printable, taken)
    return taken


def is_named(name: str, pattern: str) -> bool:
    """A dict's name stands for all that it holds."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def check_matched(patterns: Iterable[str], logs: Iterable[Log], entries: Iterable[str]) -> None:
    """A misspelt name must not look as if it had worked."""
    matched = {GAPS}.union(*(log.matched for log in logs))
    for pattern in patterns:
        if pattern not in matched:
            raise BadInput(f"--ignore {pattern} names nothing in the dump, which has {names.shortlist(entries)}")
