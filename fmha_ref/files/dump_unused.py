"""Accounts for all that the user gave and that the case does not use, so that nothing is dropped in silence.

An unused entry may be an output or an option, and then `verify` refuses to pass. Otherwise it is a harmless extra.
"""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fmha_ref.files import dump_names as names
from fmha_ref.files.dump_log import Log
from fmha_ref.files.dump_names import Scope
from fmha_ref.files.entries import (
    Dump,
    Skipped,
    describe,
    element_counts,
    escaped,
    is_tensor,
    listing,
    plain_value,
    same_value,
    shortlist,
)
from fmha_ref.files.paged import POOL_NAMES
from fmha_ref.files.possible_options import SUMMARY_WORDS, may_be_option, meanings
from fmha_ref.problem.case import Case, Unused
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.head_sums import KV_GRADIENTS, per_head_shape
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, logical_shapes

_MAIN_OUTPUTS = ("o", "lse", "dq", "dk", "dv")
# With one of these words, a tensor is the network's, and only happens to be as large as an output.
_NETWORK_WORDS = {"hidden", "x", "dx", "input", "inputs", "residual", "resid", "embed", "embeds", "embeddings"}
_NETWORK_WORDS |= {"weight", "weights", "logits", "cos", "sin"}
_WHY_NO_OUTPUT = {
    "dbias": "the problem has no bias",
    "dsink": "the problem has no sink logits",
    **dict.fromkeys(("dq_acc", "dq_acc_alt"), "a deterministic backward has no such accumulator"),
}
_MOST_TRIALS = 12  # of --map; each reads the dump once more


def log_missing_files(dump: Dump, sources: Mapping[str, str], log: Log) -> None:
    """Account for the files that a raw folder's manifest lists, and that are gone."""
    missing = [name for name in dump.header.missing if name not in sources] if dump.header else []
    left_out = log.take_ignored(log.hints.ignore, missing)
    for name in missing:
        cause = f"the manifest lists {name}.bin, which is missing"
        if log.hints.pass_ == "forward" and name in names.BACKWARD_TENSORS:
            log.ignored.append(name)
        elif name not in left_out:
            if name not in names.OUTPUTS:
                raise BadInput(cause)
            log.not_checked(name, cause)


class Leftovers:
    """What a dump holds beyond its case. `can_map(ours, name)` tells whether the flag `--map ours=name` would work."""

    def __init__(
        self, dump: Dump, case: Case, sources: Mapping[str, str], log: Log, can_map: Callable[[str, str], bool]
    ) -> None:
        self._dump = dump
        self._case = case
        self._sources = sources
        self._log = log
        self._can_map = can_map
        self._trials = 0
        self._used = {ours: dump.entries[name] for ours, name in sources.items()}

        problem = case.problem
        self._hdims = (problem.hdim_q, problem.hdim_v)
        logical = logical_shapes(problem)
        shapes = [(name, logical[name]) for name in FORWARD_OUTPUTS]
        if problem.paging:  # A pool is never compared with another entry, which would read all of it.
            self._used = {ours: value for ours, value in self._used.items() if ours not in POOL_NAMES}
        else:
            shapes += [(name, logical[name]) for name in ("dq", *KV_GRADIENTS)]
            shapes += [(name, per_head_shape(problem, name)) for name in KV_GRADIENTS]
        if problem.bias:
            shapes.append(("dbias", logical["dbias"]))
        self._output_extents = [sorted(shape) for _, shape in shapes]
        self._output_sizes = [(name, math.prod(shape)) for name, shape in shapes]
        for packed in () if problem.paging else ("dkv", "dqkv"):
            self._output_sizes.append((packed, sum(math.prod(logical[part]) for part in names.PACKED[packed])))

    def log_all(self, scopes: Mapping[str, Scope]) -> None:
        """Record each leftover as unused or ignored. `scopes` has all entries but those that --ignore names."""
        self._log_unread_entries(scopes)
        self._log_tensors_of_no_pass()
        self._log_lack_of_gradients()
        self._log_unread_files()

    def _log_unread_entries(self, scopes: Mapping[str, Scope]) -> None:
        log = self._log
        header = self._dump.header
        mapped = {names.our_name(name) for name in log.hints.names}
        placed = header.placement.tensors.keys() - names.TENSORS if header else set()
        # Calls do return None for LSE and the like, but never for these.
        required = set() if self._case.pass_ == "backward" else {"o"}
        if self._sources.keys() & names.BACKWARD_TENSORS - {"do"}:
            required |= {"dq", "dk", "dv"}

        for name, scope in scopes.items():
            value = self._dump.entries[name]
            if value is None and names.our_name(name) in required - self._case.tensors.keys():
                log.not_checked(name, "it is None")
            if value is None or name in self._sources.values() or name in placed:
                continue
            of_the_backward = names.tensor_in(name) in names.BACKWARD_TENSORS and is_tensor(value)
            if names.our_name(name) in mapped or (log.hints.pass_ == "forward" and of_the_backward):
                log.ignored.append(escaped(name))
                continue
            unused = self._classify(name, value, scope)
            if unused.kind != "extra" or not header or name not in header.provenance:
                log.unused.append(unused)

    def _log_tensors_of_no_pass(self) -> None:
        """Tensors that were read, and that the pass neither takes nor gives."""
        case = self._case
        unused = self._log.unused
        for name, tensor in case.tensors.items():
            if name in case.inputs or name in case.outputs:
                continue
            label = case.label(name)
            if name in names.BACKWARD_TENSORS and case.pass_ == "forward":
                self._log.not_checked(label, "the file's pass is forward. Give --pass both, or --pass forward")
            elif name in names.BACKWARD_TENSORS:
                self._log.not_checked(label, _WHY_NO_OUTPUT[name])
            elif (tensor.astype(np.float32) == 1).all():  # a scale that changes nothing
                unused.append(Unused(label, "extra"))
            else:
                unused.append(Unused(label, "option", f"{label} has no part in {case.problem.dtype} attention"))

    def _log_lack_of_gradients(self) -> None:
        """A dump with `do` is that of a backward, and must not pass on its forward alone."""
        case = self._case
        if case.pass_ != "both" or not case.outputs.keys() <= {"o", "lse"} or not case.outputs:
            return
        if self._dump.header and self._dump.header.outputs_replaced:
            return
        for name in self._log.ignored:  # the user may have left the gradients out
            meant = names.tensor_in(name)
            if meant in names.BACKWARD_TENSORS or (not meant and self._output_like(name, self._dump.entries.get(name))):
                return
        label = case.label("do")
        message = (
            f"the dump has {label} but no gradient, so the backward is not checked. "
            "Name the gradients as in --map dq=NAME, or check the forward alone with --pass forward"
        )
        self._log.unused.append(Unused(label, "output", message, can_ignore=False))

    def _log_unread_files(self) -> None:
        """Files that the user named, and from which nothing was read."""
        log = self._log
        accounted = {*map(escaped, self._sources.values()), *log.ignored}
        accounted |= {each.name for each in log.unused if each.kind != "extra"}
        for file, held in self._dump.named_files.items():
            if any(escaped(name) in accounted or names.our_name(name) in self._sources for name in held):
                continue
            entries = {name: self._dump.entries[name] for name in held}
            message = f"{escaped(file)} gives nothing to check: it has {listing(entries)}"
            if len(held) == 1 and is_tensor(entries[held[0]]):
                message += self._suggest_map("Check", ["o"], held[0])
            log.unused = [each for each in log.unused if each.name not in map(escaped, held)]
            log.unused.append(Unused(escaped(file), "output", message))

    def _classify(self, name: str, value: object, scope: Scope) -> Unused:
        """Whether an entry that was not read may be an output or an option, and the flag that would read it."""
        label = escaped(name)
        subject = f"{label} ({describe(value)})"
        if self._is_a_copy(name, value) or self._is_the_networks(name, value, scope):
            return Unused(label, "extra")

        output = self._output_like(name, value)
        if output:
            if isinstance(value, list):  # the rows of a nested list are entries of their own
                label = re.sub(r"(\.[0-9]+)+$", "", label)
                subject = f"{label} (a list)"
            remedy = self._suggest_map("Check", [output], name) if is_tensor(value) else ". Save it as a plain tensor"
            return Unused(label, "output", f"{subject} may be an output, and is not checked{remedy}")
        if scope is Scope.CALL and self._replaces_output(name, value):
            return Unused(label, "output", f"{subject} has an output's name, but is no tensor, and is not checked")
        if scope is Scope.OTHER:
            return Unused(label, "extra")

        problem = self._case.problem
        ours = names.our_name(name)
        if ours in self._used and ours in names.OPTIONS and not names.is_about_the_job(name):
            remedy = self._suggest_map("Choose", [ours], name)
            return Unused(label, "option", f"{subject} differs from the {ours} that is used{remedy}")
        if isinstance(value, Skipped) and value.settings:
            lines = [f"{key}: {text}" for key, text in value.settings if may_be_option(key, text, problem, self._used)]
            if lines:
                cause = f"{label} is not read, and has {shortlist(lines)}. Options are read from .json, or from flags"
                return Unused(label, "option", cause)
        elif may_be_option(name, value, problem, self._used):
            remedy = self._suggest_map("Apply", meanings(name, value), name)
            return Unused(label, "option", f"{subject} may be an option of the attention, and is not applied{remedy}")
        return Unused(label, "extra")

    def _suggest_map(self, verb: str, targets: Iterable[str], name: str) -> str:
        """A sentence with those --map flags that were tried and work, or nothing."""
        flags = []
        for ours in targets:
            self._trials += 1
            if self._trials <= _MOST_TRIALS and self._can_map(ours, name):
                flags.append("--map " + shlex.quote(f"{ours}={escaped(name)}"))
        return f". {verb} it with {' or '.join(flags)}" if flags else ""

    def _is_a_copy(self, name: str, value: object) -> bool:
        """Whether it repeats what was read. An `o_gpu` that equals v is no copy, but a wrong output."""
        meant = names.our_name(name) or names.tensor_in(name)
        if meant:
            return meant in self._used and same_value(value, self._used[meant])
        return any(same_value(value, other) for ours, other in self._used.items() if ours in names.TENSORS)

    def _is_the_networks(self, name: str, value: object, scope: Scope) -> bool:
        """Such as `hidden_states` of [batch, seqlen, heads * dim] beside `o`. One with an output's axes never is."""
        if "o" not in self._used or not isinstance(value, np.ndarray) or sorted(value.shape) in self._output_extents:
            return False
        leaf = names.leaf(name)
        is_as_large = any(value.size == size for _, size in self._output_sizes)
        if is_as_large and names.tensor_in(leaf) in names.OUTPUTS:
            return False
        return scope is Scope.OTHER or (is_as_large and value.ndim > 1 and bool(_NETWORK_WORDS & names.words_in(leaf)))

    def _replaces_output(self, name: str, value: object) -> bool:
        """Such as `out=nan`. But `lse=True` is a switch, `dk=64` is a size, and `out="a.pt"` beside `o` is a path."""
        ours = names.our_name(name)
        plain = plain_value(value)
        if ours not in _MAIN_OUTPUTS or plain is None:
            return False
        if isinstance(plain, int) and ours != "o" and plain in (0, 1, *self._hdims):
            return False
        return isinstance(plain, float) or ours not in self._used

    def _output_like(self, name: str, value: object) -> str | None:
        """The output that the entry is named like, or else one that is as large."""
        counts = element_counts(value)
        if isinstance(value, Skipped) and value.file_size is not None:
            name = name.rpartition(".")[0] or name  # a file's suffix says nothing: `slurm.out`
        meant = names.tensor_in(name) if names.tensor_in(name) in names.OUTPUTS else None
        for output, size in self._output_sizes:
            if size in counts and size > 1:
                return meant or output
        if SUMMARY_WORDS & names.words_in(name):
            return None
        if isinstance(value, Skipped):
            return meant if value.may_be_tensor else None
        if max(counts, default=0) <= 1:
            return None
        may_be_padded_o = isinstance(value, np.ndarray) and value.ndim >= 4 and value.shape[-1] in self._hdims
        if self._case.problem.paging and math.prod(self._case.tensors["k"].shape[:-1]) <= max(counts) // self._hdims[1]:
            return meant  # another layer's cache
        return meant or ("o" if may_be_padded_o else None)
