"""The observation model: how a sensor's reading differs from its state."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import OpenLoop
from sdefit.data.experiment import Experiment

# A run of k gross errors begins at a reading with the chance `_GLITCH_CHANCE / 2**(k − 1)`. Their size has
# a Cauchy law. A state's own moves get Student's law, so that a jump, which stays, is not taken for one.
_GLITCH_CHANCE, _DEGREES_OF_FREEDOM = 1e-3, 4
_END_CHANCE = 0.1  # at a path's end nothing comes back to prove an error, and a mistake costs one reading
LEAP = 5.0  # standard deviations; a smaller move out and back is always likelier to be the state's own
_LEAPS_IN_A_RUN = 16


@dataclass(frozen=True, eq=False)
class Observation:
    """A reading is `x + e`, rounded to `resolution`, where `e` is Gaussian but for rare gross errors.

    The covariance of `e` is `additive + diag(proportional · x²)`.
    """

    additive: Array
    proportional: Array
    resolution: Array

    @classmethod
    def independent(cls, deviations: Array) -> "Observation":
        """Sensors with these standard deviations (n,), which may be zero."""
        return cls(np.diag(deviations**2), np.zeros(len(deviations)), np.zeros(len(deviations)))

    def variances(self, squares: Array) -> Array:
        """Each sensor's whole variance (..., n), at states with these `squares`."""
        return np.asarray(self.additive.diagonal() + self.proportional * squares + self.resolution**2 / 12)

    def covariance(self, variances: Array) -> Array:
        """The errors' covariance (n, n), where each sensor has these whole `variances`."""
        return np.where(np.eye(len(variances)), variances, self.additive)

    def as_lists(self) -> dict[str, Any]:
        return {name: part.tolist() for name, part in vars(self).items()}


def gross_errors(
    values: Array,
    paths: Array,
    scales: Array,
    least: Array,
    *,
    forecast: Array | None = None,
    controls: Array | None = None,
) -> Array:
    """A mask of the `values` (K, n) that are likelier to be gross errors than moves of the state.

    Each row belongs to one of `paths` (K,). From one reading to the next, a value is expected to change as a
    model's `forecast` does, give or take a multiple of `scales`, and at least `least`. All broadcast to
    (K, n). With no model, a path may begin or end steeply, and may leap as far as the `controls` (K, d) do.
    """
    mask = np.zeros(values.shape, bool)
    left, at_ends = (values, _GLITCH_CHANCE) if forecast is None else (values - forecast, _END_CHANCE)
    for i, (scale, floor) in enumerate(zip(*np.broadcast_arrays(scales.T, least.T, mask.T)[:2], strict=True)):
        rows = np.flatnonzero(~np.isnan(values[:, i]))
        moves = np.diff(left[rows, i], prepend=np.nan)
        moves[np.diff(paths[rows], prepend=-1) != 0] = np.nan
        if (np.abs(moves) > LEAP * floor[rows]).any():
            multiple = np.nanquantile(np.abs(moves) / scale[rows], 0.9) / 1.645
            usual = np.maximum(multiple * scale[rows], floor[rows])
            pushes = np.ones(len(rows)) if controls is None else _pushes(controls, rows)
            for run in _runs(moves, usual, values[rows, i], pushes, at_ends):
                mask[rows[run], i] = True
    return mask


def _pushes(controls: Array, rows: Array) -> Array:
    """How far the `controls` (K, d) moved before each of `rows`, in their usual widths; at least one."""
    widths = np.ptp(np.quantile(controls, [0.1, 0.9], axis=0), axis=0) + 1e-6 * np.ptp(controls, axis=0)
    changes = np.abs(np.diff(controls, axis=0, prepend=controls[:1])) / (widths + 1e-300)
    return np.maximum(np.diff(np.cumsum(changes.max(1, initial=0))[rows], prepend=0), 1)


def _runs(moves: Array, usual: Array, values: Array, pushes: Array, at_ends: float) -> list[slice]:
    """The likeliest runs of gross errors, from the move to each reading (NaN at a start) and its scale."""
    starts, sizes = np.flatnonzero(np.isnan(moves)), np.append(np.nan_to_num(np.abs(moves) / usual), 0)
    leaps, unusual = np.flatnonzero(sizes > LEAP).tolist(), np.abs(values - np.median(values))

    def cost(size: float) -> float:
        return (_DEGREES_OF_FREEDOM + 1) / 2 * float(np.log1p(size**2 / _DEGREES_OF_FREEDOM))

    def leap(k: int, beside: int) -> float:
        """Beside another large move, as in fast growth or decay, a large move is to be expected."""
        return float(sizes[k] / max(sizes[beside] / 2, 1))

    def odds(chance: float, halvings: int, size: float) -> float:
        """The log odds that a run of errors, and not the state, made one leap of this size."""
        return float(np.log(chance) - halvings * np.log(2) + cost(size) - np.log1p(size**2))

    options = []
    for place, out in enumerate(leaps):
        path = np.searchsorted(starts, out)
        first, end = starts[path - 1], starts[path] if path < len(starts) else len(moves)
        size, late = leap(out, out - 1) / pushes[out], unusual[out] > unusual[out - 1]
        # At a path's ends nothing comes back, and the error is rather on the side that is the more unusual.
        early = odds(at_ends, (1 + late) * (out - first) - 1, leap(out, out + 1) / pushes[out])
        options += [(out, first, early), (end, out, odds(at_ends, (2 - late) * (end - out) - 1, size))]
        for back in (k for k in leaps[place + 1 : place + _LEAPS_IN_A_RUN] if k < end):
            span = slice(out, back + 1)  # over which the state's own moves must add up to what is left
            bridge = (back + 1 - out) * cost(moves[span].sum() / usual[span].sum())
            lesser = min(size, leap(back, back + 1))
            options.append((back, out, odds(_GLITCH_CHANCE, back - out - 1, lesser) + cost(lesser) - bridge))
    # Weighted interval scheduling. Two runs of one path have a good reading between them.
    options = sorted(option for option in options if option[2] > 0)
    stops, totals, earlier, runs = [stop for stop, _, _ in options], [0.0], [], []
    for _, start, gain in options:
        earlier.append(bisect_left(stops, start + np.isnan(moves[start])))
        totals.append(max(totals[-1], totals[earlier[-1]] + gain))
    count = len(options)
    while count := bisect_left(totals, totals[count]):
        runs.append(slice(options[count - 1][1], stops[count - 1]))
        count = earlier[count - 1]
    return runs


def without_glitches(runs: Sequence[Experiment]) -> tuple[list[Experiment], list[float]]:
    """The paths without the gross errors that show with no model at all, and the times of those.

    They leap by several times the width of all the readings, and would spoil the first model.
    """
    values = np.concatenate([run.states.reshape(-1, run.n_states) for run in runs])
    distinct = (np.unique(column[~np.isnan(column)]) for column in values[:: 1 + len(values) // 4000].T)
    spread = np.array(
        [np.ptp(np.quantile(d, [0.1, 0.9], method="nearest")) if d.size else 0 for d in distinct]
    )
    spread = np.where(spread > 0, spread, np.inf)[None]
    lengths = np.concatenate([np.full(len(run.states), len(run.times)) for run in runs])
    find = partial(gross_errors, values, np.repeat(np.arange(len(lengths)), lengths), np.ones(1), spread)
    if not find().any():  # the controls take longer to work out
        return list(runs), []
    gross = find(controls=np.concatenate([_controls_before(run) for run in runs]))
    kept, times = list(runs), []
    for k, mask in enumerate(np.split(gross.ravel(), np.cumsum([run.states.size for run in runs[:-1]]))):
        if mask.any():
            mask = mask.reshape(runs[k].states.shape)
            kept[k] = replace(runs[k], observations=np.where(mask, np.nan, runs[k].states))
            times += runs[k].times[np.nonzero(mask)[1]].tolist()
    return kept, times


def _controls_before(run: Experiment) -> Array:
    """The control (Q·M, d) during the step to each row. A feedback law would answer to the glitches."""
    controls = np.zeros((*run.states.shape[:2], run.n_controls))
    if isinstance(run.control, OpenLoop) and len(run.times) > 1:
        controls[:, 1:] = run.control.step_means(run.times)
        controls[:, 0] = controls[:, 1]
    return controls.reshape(len(run.states) * len(run.times), run.n_controls)


def warn_of_glitches(times: Sequence[float]) -> None:
    if len(times):
        warnings.warn(
            f"left out {len(times)} observation(s) far from the rest, the first at t = {min(times):.10g}; "
            "they look like glitches or codes for missing values",
            stacklevel=2,
        )
