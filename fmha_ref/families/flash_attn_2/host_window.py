"""The rule of flash-attention's host, which AITER's copies: a window's side that reaches seqlen_k is unbounded."""

from collections.abc import Iterator
from dataclasses import replace

from fmha_ref.families.defects import is_nonzero, right_edge_hides_a_key, with_keys
from fmha_ref.families.kernel import Defect
from fmha_ref.problem.problem import Problem


def with_host_window(problem: Problem) -> Problem:
    """The problem as the host passes it to the kernel. A right side of 0 stands for `causal`, and stays."""
    left, right = problem.window
    if left >= problem.host_seqlen_k:
        left = -1
    if right >= max(problem.host_seqlen_k, 1):
        right = -1
    if (left, right) == problem.window:
        return problem
    return replace(problem, mask="none" if (left, right) == (-1, -1) else problem.mask, window=(left, right))


def host_window_change(problem: Problem) -> list[str]:
    """What `with_host_window` changes, in words. The list is empty if it changes nothing."""
    window = with_host_window(problem).window
    if window == problem.window:
        return []
    return [f"a side of the window that reaches seqlen_k counts as unbounded, so it is {window}"]


def host_window_defects(problem: Problem) -> Iterator[Defect]:
    """Dropping the right side is a defect if there are more queries than keys. The left side matters only to ALiBi."""
    seen = with_host_window(problem)
    if problem.alibi and seen.causal and not problem.causal and with_keys(problem):
        yield Defect(
            "alibi-window",
            "The host turns this window into a causal mask, since its left side reaches seqlen_k. ALiBi then adds "
            "slope * key, so each row of lse is off by a constant, and a backward needs that lse.",
            "Give the left side as -1, or keep it below seqlen_k.",
            shows_in=lambda tensors: is_nonzero(tensors, "alibi_slopes"),
        )
    dropped = seen.window[1] != problem.window[1]
    if dropped and any(right_edge_hides_a_key(problem, sequence) for sequence in with_keys(problem)):
        yield Defect(
            "dropped-window",
            f"The host drops the window's right side of {problem.window[1]}, since it reaches seqlen_k, though it "
            "hides keys from the first query rows.",
            "If those rows are to see every key, give that side as -1. If not, keep it below seqlen_k.",
        )
