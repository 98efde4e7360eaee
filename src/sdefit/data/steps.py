"""Tracked paths as steps between consecutive complete readings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import OpenLoop, Sampled
from sdefit.data.domain import TIME, stack_inputs
from sdefit.data.experiment import Experiment

_SPIKE = 5.0  # times the 99th percentile of the steps' sizes: 13 standard deviations of a Gaussian
_SAMPLE = 2048


@dataclass(frozen=True, eq=False)
class Steps:
    """Inputs (D, P) at both ends of steps, with the control that acted during each.

    `before` is the start of the previous step on the same path, or a copy of `start` on a first step.
    `opening` (d, P) is the control as the step began. `is_last` (1, P) marks the steps that no other follows.
    """

    before: Any
    start: Any
    end: Any
    opening: Any
    is_last: Any

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.before, self.start, self.end, self.opening, self.is_last

    def __len__(self) -> int:
        return int(self.start.shape[1])

    def __getitem__(self, which: Array | slice) -> "Steps":
        # Indexing by an array gives columns that are contiguous, and every later pass runs along rows.
        chosen = (z[:, which] for z in self._arrays)
        return Steps(*(chosen if isinstance(which, slice) else map(np.ascontiguousarray, chosen)))

    def on(self, xp: Any) -> "Steps":
        return Steps(*map(xp.asarray, self._arrays))

    @property
    def durations(self) -> Any:
        return self.end[TIME, :] - self.start[TIME, :]

    @property
    def has_previous(self) -> Any:
        return self.before[TIME, :] < self.start[TIME, :]

    @cached_property
    def places(self) -> Array:
        """For steps in path order, how many steps of the same path come directly before each."""
        follows = self.has_previous & np.append(False, self.start[TIME, 1:] == self.end[TIME, :-1])
        order = np.arange(len(self))
        return np.asarray(order - np.maximum.accumulate(np.where(follows, 0, order)))

    @classmethod
    def join(cls, many: Sequence["Steps"]) -> "Steps":
        if len(many) == 1:
            return many[0]
        return cls(*map(np.hstack, zip(*(steps._arrays for steps in many), strict=True)))


def cut_into_steps(
    run: Experiment, pick: Callable[[int], Array] | None = None, *, continues: bool = False, skip: Any = False
) -> tuple[Steps, int]:
    """Steps between consecutive complete observations (those that `pick(count)` lists), and the count.

    `skip` indexes readings (Q, M) to leave out. If `continues`, the first step only precedes the second.
    """
    times, states = run.times, run.states
    flat = states.reshape(-1, states.shape[2])
    usable = ~np.isnan(flat @ np.ones(states.shape[2]))
    usable.reshape(states.shape[:2])[skip] = False
    seen = np.flatnonzero(usable)
    path = seen // len(times)
    column = seen - path * len(times)
    follows = np.append(False, path[1:] == path[:-1])
    last = np.flatnonzero(follows & (column > continues))
    count = len(last)
    last = last[pick(count)] if pick else last
    nothing = (np.empty((run.n_controls, 0)),) * 3
    starts, ends, openings = _controls(run, path, column, follows) if count else nothing
    previous = last - follows[last - 1]

    def inputs(observation: Array, controls: Array, step: Array) -> Array:
        x = flat.take(seen[observation], axis=0).T
        return np.asarray(stack_inputs(times[column[observation]], x, controls.take(step, axis=1)))

    before, start = inputs(previous - 1, starts, previous), inputs(last - 1, starts, last)
    is_last = ~np.append(follows, False)[None, last + 1]
    return Steps(before, start, inputs(last, ends, last), openings.take(last, axis=1), is_last), count


def _controls(run: Experiment, path: Array, column: Array, follows: Array) -> tuple[Array, ...]:
    """The control (d, observations) at the start, end and opening of the step to each observation."""
    control, times = run.control, run.times
    if not run.n_controls:
        return (np.empty((0, len(path))),) * 3
    record = path * len(times) if control.n_paths or not isinstance(control, OpenLoop) else 0
    here = record + column
    there = np.where(follows, np.roll(here, 1), here)
    # A value that may answer to the state is taken at each end: a mean would carry the step's noise.
    if not isinstance(control, OpenLoop):
        values = np.zeros((*run.states.shape[:2], run.n_controls))
        for i, (t, x) in enumerate(zip(times.tolist(), run.states.swapaxes(0, 1), strict=True)):
            if (complete := ~np.isnan(x).any(1)).any():
                values[complete, i] = control.at(t, x[complete])
    elif (
        isinstance(control, Sampled)
        and control.hold == "linear"
        and np.isin(control.breaks(times), times).all()
    ):
        values = control.series(times)
    else:
        means = control.step_means(times)
        held = np.concatenate([means[:, :1], means], axis=1).reshape(-1, means.shape[2]).take(here, axis=0)
        if (gaps := np.flatnonzero(here - there > 1)).size:
            areas = np.cumulative_sum(means * np.diff(times)[:, None], axis=1, include_initial=True)
            areas, spans = (
                areas.reshape(-1, means.shape[2]),
                times[column[gaps]] - times[column[gaps - 1]],
            )
            held[gaps] = (areas[here[gaps]] - areas[there[gaps]]) / spans[:, None]
        # One record that steers several paths cannot be answering to any of them.
        if not (isinstance(control, Sampled) and (control.n_paths or 1) == len(run.states)):
            return held.T, held.T, held.T
        return held.T, held.T, control.series(times).reshape(-1, means.shape[2]).take(there, axis=0).T
    values = values.reshape(-1, values.shape[2])
    return (first := values[there].T), values[here].T, first


def spikes(states: Array) -> tuple[Array, Array]:
    """The paths and rows at which `states` (Q, M, n) leaps far away, and straight back."""
    moves = np.diff(states, axis=1)
    flat = moves.reshape(-1, states.shape[2])
    sizes = np.sort(np.nan_to_num(np.abs(flat[:: 1 + len(flat) // _SAMPLE])), axis=0)
    usual = sizes[int(0.99 * len(sizes))] if len(sizes) >= 300 else np.zeros(1)
    if not usual.any() or np.fmax.reduce(flat.ravel(), initial=0) <= _SPIKE * usual[usual > 0].min():
        return np.empty(0, int), np.empty(0, int)
    far = np.abs(moves) > np.where(usual > 0, _SPIKE * usual, np.inf)
    path, row, state = np.nonzero(far[:, :-1] & far[:, 1:])
    out, back = moves[path, row, state], moves[path, row + 1, state]
    returns = np.abs(out + back) < 0.3 * np.abs(out)
    return path[returns], row[returns] + 1
