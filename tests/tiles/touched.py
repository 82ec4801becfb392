"""Holds the two sources of addresses together: what a run really loads and writes, and what `audit` walks."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import numpy as np

from fmha_ref.backends.interface import Settings, run
from fmha_ref.tiles import runner
from fmha_ref.tiles.audit import accesses
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.host import lay_out
from fmha_ref.tiles.launch import Launch
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.views import HeadViews


@contextmanager
def each_alone():
    """Every workgroup runs in a batch of its own, and every head through views of its own."""
    with (
        mock.patch.object(Launch, "alike", lambda launch, heads: [Heads([head]) for head in heads]),
        mock.patch.object(runner, "_order_matters", lambda *arguments: True),
    ):
        yield


def run_and_compare_with_the_walk(case):
    """Run a case. Through each view it must touch just the elements that the walk has."""
    touched = defaultdict(list)
    locate = HeadViews.locate

    def recording(views, name, rect, split=None):
        view, box = locate(views, name, rect, split)
        touched[_key(views.launch, view)].append(box)
        return view, box

    with mock.patch.object(HeadViews, "locate", recording), each_alone():
        result = run(case, settings=Settings(threads=2))

    for pass_kernel in result.kernel.passes.values():
        memory = lay_out(pass_kernel.pipeline, case.problem, case.placement, case.tensors)
        walked = defaultdict(list)
        guards = {}
        for access in accesses(launches_of(pass_kernel.pipeline), memory, case.selection.slices(case.problem)):
            walked[_key(access.stage, access.view)] += access.boxes.tolist()
            guards[_key(access.stage, access.view)] = access.view.guard
        for key, boxes in walked.items():
            in_run, in_walk = _painted(touched.pop(key, []), boxes)
            # The model needs no prefetch, and it loads a tile even if the kernel would return before that.
            assert guards[key].lookahead or not (in_walk & ~in_run).any(), key
            assert guards[key].needs_work or not (in_run & ~in_walk).any(), key
    assert not touched
    return result


def _key(launch, view):
    return launch, view.tensor.name, view.matrix.batch, view.head, view.matrix.split, view.origin, view.num_records


def _painted(*box_lists):
    every = np.array([[0, 0, 0, 0], *(box for boxes in box_lists for box in boxes)])
    first_row, first_column = every[:, 0].min(), every[:, 2].min()
    for boxes in box_lists:
        grid = np.zeros((every[:, 1].max() - first_row, every[:, 3].max() - first_column), bool)
        for top, bottom, left, right in boxes:
            grid[top - first_row : bottom - first_row, left - first_column : right - first_column] = True
        yield grid
