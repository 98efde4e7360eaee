"""Tracked paths as one sequence of nodes in time, which is what a filter runs along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, spaced
from sdefit.data.controls import Constant, Feedback, OpenLoop, Sampled
from sdefit.data.domain import stack_inputs
from sdefit.data.experiment import Experiment

_MOST_SUBSTEPS = 8
_TURN = 0.5  # radians of a wave, over which its middle value is within a percent of its mean


class Tabulated(Sampled):
    """The values of a function of time. Unlike a log, they cannot have answered to the noise."""


@dataclass(frozen=True, eq=False)
class Readings:
    """Paths one after another, with a node at each row, at each change of the control, and in long steps.

    Attributes
    ----------
    times, durations : (K,)
        The duration is that of the step to the node, and zero where a path starts.
    values : (K, n), NaN where a sensor was not read
    controls : (K, d), during the step to the node
    logged : (K,), whether that control is the path's own log, which may have answered to its noise
    laws : the nodes at which a feedback law takes the place of `controls`
    """

    times: Array
    durations: Array
    values: Array
    controls: Array
    logged: Array
    laws: tuple[tuple[slice, Feedback], ...]

    @classmethod
    def of(cls, run: Experiment, longest: float = np.inf, *, trimmed: bool = True) -> "Readings":
        """With steps up to about `longest`. If `trimmed`, a path lasts from its first reading to its last."""
        control, count = run.control, len(run.states)
        grid = node_times(run, longest)
        values = np.full((count, len(grid), run.n_states), np.nan)
        values[:, np.searchsorted(grid, run.times)] = run.states
        read = np.asarray(~np.isnan(values).all(2)) | (not trimmed)
        begun = np.logical_or.accumulate(read, axis=1)
        path, node = np.nonzero(begun & np.logical_or.accumulate(read[:, ::-1], axis=1)[:, ::-1])
        durations = np.diff(grid, prepend=grid[0])[node] * (np.diff(path, prepend=-1) == 0)
        controls = np.zeros((len(node), run.n_controls))
        if isinstance(control, OpenLoop):
            series = control.series((grid + np.append(grid[0], grid[:-1])) / 2)
            controls = series[path if control.n_paths else 0, node]
        logged = type(control) is Sampled and (control.n_paths or 1) == count
        laws = ((slice(0, len(node)), control),) if isinstance(control, Feedback) else ()
        return cls(grid[node], durations, values[path, node], controls, np.full(len(node), logged), laws)

    @classmethod
    def join(cls, many: Sequence["Readings"]) -> "Readings":
        offsets = np.cumsum([0, *map(len, many)]).tolist()
        laws = tuple(
            (slice(span.start + offset, span.stop + offset), law)
            for part, offset in zip(many, offsets, strict=False)
            for span, law in part.laws
        )
        arrays = ((r.times, r.durations, r.values, r.controls, r.logged) for r in many)
        times, durations, values, controls, logged = map(np.concatenate, zip(*arrays, strict=True))
        return cls(times, durations, values, controls, logged, laws)

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def paths(self) -> Array:
        """The number of each node's path."""
        return np.cumsum(self.durations == 0)

    def without(self, mask: Array) -> "Readings":
        return replace(self, values=np.where(mask, np.nan, self.values))

    def interpolated(self, default: Array) -> Array:
        """States (K, n) between the readings, and `default` (n,) for a sensor that has none."""
        nodes, states = np.arange(len(self)), np.tile(default, (len(self), 1))
        for state, values in zip(states.T, self.values.T, strict=True):
            if (read := ~np.isnan(values)).any():
                state[:] = np.interp(nodes, nodes[read], values[read])
        return states

    def inputs(self, states: Array) -> Array:
        """Inputs (D, K) halfway through each step, where the states are `states` (K, n)."""
        times, controls = self.times - self.durations / 2, self.controls.copy()
        for span, law in self.laws:
            controls[span] = at_each_time(law.at, times[span], states[span])
        return np.asarray(stack_inputs(times, states.T, controls.T))


def at_each_time(function: Callable[..., Array], times: Array, *arguments: Array) -> Array:
    """Rows of a user's `function(t, *arguments)`, which may rely on getting one time in each call."""

    def call(t: Any, rows: Array | slice) -> Array:
        some = [argument[rows] for argument in arguments]
        values = function(t, *some)
        return np.broadcast_to(values, (len(some[0]), *values.shape[1:]))

    with np.errstate(all="ignore"):  # it may be undefined just beside the data
        try:  # any use of this object as a time raises, so a function that accepts it needs one call only
            return call(_NoTime(), slice(None))
        except Exception:
            order = np.argsort(times, kind="stable")
            groups = np.split(order, 1 + np.flatnonzero(np.diff(times[order])))
            return np.concatenate([call(float(times[rows[0]]), rows) for rows in groups])[np.argsort(order)]


class _NoTime:
    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


def straight_for(function: Callable[[Array], Array], times: Array) -> float:
    """A step over which `function` (P,) → (..., P, k) is nearly straight, judged at `times` (P,)."""
    nudge, values = 1e-7 * np.ptp(times), function(times)
    others = times - nudge, np.random.default_rng(0).permutation(times)
    near, far = (np.nansum((function(t) - values) ** 2, axis=-2) for t in others)
    turns = near > 1e-24 * np.nansum(values**2, axis=-2)  # more than rounding
    return float(np.min(_TURN * nudge * np.sqrt(far[turns] / near[turns] / 2), initial=np.inf)) or np.inf


def node_times(run: Experiment, longest: float = np.inf) -> Array:
    """The rows' times, the control's breaks, and enough others that each step's middle stands for it."""
    control, grid = run.control, np.union1d(run.times, run.control.breaks(run.times))
    if isinstance(control, OpenLoop) and not isinstance(control, Sampled | Constant) and len(grid) > 1:
        some = spaced(len(grid) - 1, 100)  # at phases that differ, which no period can hide from
        times = grid[some] + np.random.default_rng(0).uniform(0.2, 0.8, len(some)) * np.diff(grid)[some]
        longest = min(longest, straight_for(control.series, times))
    steps = np.diff(grid)
    counts = np.clip(np.ceil(steps / longest), 1, _MOST_SUBSTEPS).astype(int)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    inner = np.repeat(grid[:-1], counts) + places * np.repeat(steps / counts, counts)
    return np.unique(np.append(inner, grid[-1]))


def resolution_of(moves: Array) -> Array:
    """The spacing (n,) of each sensor's readings, from their `moves` (n, P); zero if they seldom repeat."""
    sizes = (np.abs(row[~np.isnan(row)]) for row in moves)
    return np.array(
        [np.quantile(s[s > 0], 0.1) if 0.02 * len(s) < np.sum(s == 0) < len(s) else 0.0 for s in sizes]
    )
