"""Cutting tracked paths into parts of a bounded size, which workers take one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import check_can_read_files, slices
from sdefit.data.controls import Sampled, TimeFunction
from sdefit.data.experiment import Experiment
from sdefit.data.readings import Tabulated, node_times
from sdefit.data.shards import Shard
from sdefit.model.observation import without_glitches

PART_ROWS = 1 << 17

Part: TypeAlias = Shard | list[Experiment]


def cut_into_parts(sources: Sequence[Experiment | Shard]) -> list[Part]:
    runs = [_tabulated(source) for source in sources if isinstance(source, Experiment)]
    return [*(source for source in sources if isinstance(source, Shard)), *grouped(runs, PART_ROWS)]


def load(part: Part) -> Iterator[tuple[list[Experiment], list[float]]]:
    """The part's paths in groups of a bounded size, each with the times of the glitches that it has lost."""
    if isinstance(part, Shard):
        check_can_read_files()
    return map(without_glitches, grouped(part.load(), PART_ROWS) if isinstance(part, Shard) else [part])


def grouped(runs: Sequence[Experiment], size: int) -> list[list[Experiment]]:
    """Groups of up to `size` rows: long records are cut, and small experiments go together."""
    groups: list[list[Experiment]] = []
    rows = size
    for piece in (cut(run, *window) for run in runs for window in windows(run, size)):
        if rows + rows_in(piece) > size:
            groups.append([])
            rows = 0
        groups[-1].append(piece)
        rows += rows_in(piece)
    return groups


def rows_in(run: Experiment) -> int:
    return len(run.states) * len(run.times)


def windows(run: Experiment, size: int) -> Iterator[tuple[slice, slice | Array]]:
    """The paths and rows of pieces with up to `size` rows, none empty. Pieces of a path share one row."""
    for paths in slices(len(run.states), size // len(run.times) or 1):
        missing = np.isnan(run.states[paths])
        read = np.flatnonzero(~missing.all((0, 2))) if missing.any() else None
        for span in slices(max(len(run.times if read is None else read) - 1, 1), size - 1):
            rows = slice(span.start, span.stop + 1)
            yield paths, rows if read is None or not read.size else read[rows]


def cut(run: Experiment, paths: slice, rows: slice | Array) -> Experiment:
    """A piece that keeps only its own stretch of the control, since it may be sent to a worker."""
    control = run.control.for_paths(paths)
    piece = replace(run, times=run.times[rows], observations=run.states[paths, rows], control=control)
    if not isinstance(control, Sampled) or len(piece.times) == len(run.times):
        return piece
    first, last = np.searchsorted(control.times, piece.times[[0, -1]])
    near = slice(max(first - 2, 0), last + 2)
    own = type(control)(control.times[near], control.values[..., near, :], control.hold)
    return replace(piece, control=own)


def _tabulated(run: Experiment) -> Experiment:
    """A user's function of time is too slow to call for each piece and pass."""
    if not isinstance(run.control, TimeFunction) or len(run.times) < 2:
        return run
    edges = node_times(run)
    return replace(run, control=Tabulated(edges, run.control.series((edges[:-1] + edges[1:]) / 2)[0]))
