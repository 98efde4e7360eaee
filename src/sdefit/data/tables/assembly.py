"""From rows to experiments."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import Constant, Control, Hold, Sampled
from sdefit.data.experiment import Experiment
from sdefit.data.tables.grids import Grids, share_grids
from sdefit.data.tables.logged import fill_gaps, shared_control, unknown_control
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.rows import Rows, changes


def assemble(rows: Rows, options: Options) -> list[Experiment]:
    rows = rows.sorted()
    if options.snapshots:
        return [_snapshots(part, options.hold) for part in each_run(rows)]
    _check_distinct_times(rows, options)
    rows = _usable(rows, options.hold)
    return _paths(rows, options.hold) if len(rows) else []


def each_run(rows: Rows) -> list[Rows]:
    """Sorted rows, cut into experiments."""
    bounds = [*np.flatnonzero(changes(rows.run)).tolist(), len(rows)]
    return [rows.take(slice(start, stop)) for start, stop in pairwise(bounds)]


def _snapshots(rows: Rows, hold: Hold) -> Experiment:
    control, label = shared_control(rows, hold), rows.labels[rows.run[0]]
    rows = rows.take(np.flatnonzero(~np.isnan(rows.state).any(1)))
    if not len(rows):
        raise ValueError(f"{label or rows.place.name} has no row with a value for every state; leave it out")
    first = np.flatnonzero(changes(rows.time))
    clouds = np.split(rows.state, first[1:])
    return Experiment.from_snapshots(rows.time[first], clouds, control=control, names=rows.names, label=label)


def _check_distinct_times(rows: Rows, options: Options) -> None:
    repeats = np.flatnonzero(~(rows.path_starts() | changes(rows.time)))
    if not repeats.size:
        return
    row = repeats[np.argmin(rows.index[repeats])]
    earlier = rows.place.describe_row(int(rows.index[row - 1]))
    if options.path is None:
        question = (
            f"Did you mean {option('path')}, to name the column that tells individuals apart, or "
            f"{option('snapshots')}, if each row is another individual?"
        )
    else:
        question = (
            f"Does {option('path')} name the right column, or did you mean {option('snapshots')}, "
            "if each row is another individual?"
        )
    if options.experiment is None:
        question += f" If the table holds several runs, name their column with {option('experiment')}."
    problem = f"the time is repeated within one path, after {earlier}. {question}"
    raise rows.place.error(rows.index[row], rows.names.time, problem)


def _usable(rows: Rows, hold: Hold) -> Rows:
    """The rows with a control throughout, of the paths that have an observation."""
    starts, observed = rows.path_starts(), np.asarray(~np.isnan(rows.state).all(1))
    rows = replace(rows, control=fill_gaps(rows.control, rows.time, starts, hold))
    unknown = np.isnan(rows.control)
    if observed.all() and not unknown.any():
        return rows
    if (needed := np.argwhere(unknown & observed[:, None])).size:
        raise unknown_control(rows, *needed[0])
    seen = np.logical_or.reduceat(observed, np.flatnonzero(starts))[np.cumsum(starts) - 1]
    return rows.take(seen & ~unknown.any(1))


def _paths(rows: Rows, hold: Hold) -> list[Experiment]:
    first = np.flatnonzero(rows.path_starts())
    grids = share_grids(rows.time, first, rows.run[first])
    padding = _Padding(grids, np.diff(first, append=len(rows)))
    states, controls = padding.spread(rows.state), _controls(rows, grids, padding, hold)
    run = np.empty(len(controls), int)
    run[grids.group] = rows.run[first]
    return [
        Experiment(
            grids.times[start:stop], padding.block(states, g), controls[g], rows.names, rows.labels[run[g]]
        )
        for g, (start, stop) in enumerate(pairwise(grids.bounds.tolist()))
    ]


class _Padding:
    """The arrays (paths, times, ·) of all groups, end to end in one buffer."""

    def __init__(self, grids: Grids, lengths: Array) -> None:
        self.grids, self.counts = grids, np.bincount(grids.group)
        self.order = np.argsort(grids.group, kind="stable")
        self.widths = np.diff(grids.bounds)[grids.group[self.order]]
        self.path_starts = np.cumsum(self.widths) - self.widths
        self.size = int(self.widths.sum())
        self.group_bounds = [*self.path_starts[np.cumsum(self.counts) - self.counts].tolist(), self.size]
        self.shift = np.empty(len(lengths), int)
        self.shift[self.order] = self.path_starts - grids.bounds[grids.group[self.order]]
        self.cell = grids.slot + np.repeat(self.shift, lengths)

    def spread(self, values: Array) -> Array:
        buffer = np.full((self.size, values.shape[1]), np.nan)
        buffer[self.cell] = values
        return buffer

    def filled(self, values: Array, hold: Hold) -> Array:
        """As `spread`, with each path's values carried into its padding."""
        starts = np.zeros(self.size, bool)
        starts[self.path_starts] = True
        times = self.grids.times[np.arange(self.size) - np.repeat(self.shift[self.order], self.widths)]
        return fill_gaps(self.spread(values), times, starts, hold, backward=True)

    def block(self, buffer: Array, group: int) -> Array:
        part = buffer[self.group_bounds[group] : self.group_bounds[group + 1]]
        return part.reshape(self.counts[group], -1, buffer.shape[1])


def _controls(rows: Rows, grids: Grids, padding: _Padding, hold: Hold) -> list[Control]:
    """For each group a constant, or else one record, or else a record for each path."""
    if not rows.names.control:
        return [Constant(np.empty(0))] * len(padding.counts)
    shared = np.empty((len(grids.times), rows.control.shape[1]))
    shared[grids.slot] = rows.control
    disputed = np.zeros(len(shared), bool)
    disputed[grids.slot[(rows.control != shared[grids.slot]).any(1)]] = True
    starts = grids.bounds[:-1]
    per_path = np.logical_or.reduceat(disputed, starts)
    varies = (np.maximum.reduceat(shared, starts) != np.minimum.reduceat(shared, starts)).any(1)
    records = padding.filled(rows.control, hold) if per_path.any() else shared
    controls: list[Control] = []
    for g, (start, stop) in enumerate(pairwise(grids.bounds.tolist())):
        if per_path[g] or varies[g]:
            values = padding.block(records, g) if per_path[g] else shared[start:stop]
            controls.append(Sampled(grids.times[start:stop], values, hold))
        else:
            controls.append(Constant(shared[start]))
    return controls
