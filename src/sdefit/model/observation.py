"""The observation model: how a sensor's reading differs from its state."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Experiment

# A run of k gross errors begins at a reading with the chance `_GLITCH_CHANCE / 2**(k − 1)`. Their size has
# a Cauchy law. A state's own moves get Student's law, so that a jump, which stays, is not taken for one.
_GLITCH_CHANCE, _DEGREES_OF_FREEDOM = 1e-3, 4
_LEAP = 5.0  # standard deviations; a smaller move out and back is always likelier to be the state's own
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


def gross_errors(values: Array, paths: Array, forecast: Array | float, scales: Array, least: Array) -> Array:
    """A mask of the `values` (K, n) that are likelier to be gross errors than moves of the state.

    Each row belongs to one of `paths` (K,). From one reading to the next, a value is expected to change as
    `forecast` does, give or take a multiple of `scales`, and at least `least`. All broadcast to (K, n).
    """
    mask, left = np.zeros(values.shape, bool), values - forecast
    for i, (scale, floor) in enumerate(zip(*np.broadcast_arrays(scales.T, least.T, mask.T)[:2], strict=True)):
        rows = np.flatnonzero(~np.isnan(values[:, i]))
        moves = np.diff(left[rows, i], prepend=np.nan)
        moves[np.diff(paths[rows], prepend=-1) != 0] = np.nan
        if (np.abs(moves) > _LEAP * floor[rows]).any():
            multiple = np.nanquantile(np.abs(moves) / scale[rows], 0.9) / 1.645
            for run in _runs(moves / np.maximum(multiple * scale[rows], floor[rows]), values[rows, i]):
                mask[rows[run], i] = True
    return mask


def _runs(moves: Array, values: Array) -> list[slice]:
    """The runs of gross errors, from the standardised move to each reading, which is NaN at a start."""
    starts, sizes = np.flatnonzero(np.isnan(moves)), np.append(np.nan_to_num(np.abs(moves)), 0)
    leaps, usual, runs, done = np.flatnonzero(sizes > _LEAP).tolist(), np.median(values), [], 0

    def cost(size: float) -> float:
        return (_DEGREES_OF_FREEDOM + 1) / 2 * float(np.log1p(size**2 / _DEGREES_OF_FREEDOM))

    def leap(k: int, beside: int) -> float:
        """Beside another large move, as in fast growth or decay, a large move is to be expected."""
        return float(sizes[k] / max(sizes[beside] / 2, 1))

    def odds(run: slice, size: float) -> float:
        """The log odds that a run of errors, and not the state, made one leap of this size."""
        prior = np.log(_GLITCH_CHANCE) - (run.stop - run.start - 1) * np.log(2)
        return float(prior + cost(size) - np.log1p(size**2))

    for place, out in enumerate(leaps):
        if out < done:
            continue
        path = np.searchsorted(starts, out)
        first, end = starts[path - 1], starts[path] if path < len(starts) else len(moves)
        # At a path's ends nothing comes back, so the error is on the side that is the more unusual.
        if abs(values[out] - usual) > abs(values[out - 1] - usual):
            options = [(odds(slice(out, end), leap(out, out - 1)), slice(out, end))]
        else:
            options = [(odds(slice(first, out), leap(out, out + 1)), slice(first, out))]
        for back in (k for k in leaps[place + 1 : place + _LEAPS_IN_A_RUN] if k < end):
            bridge = moves[out : back + 1].sum() ** 2 / (back + 1 - out) / 2
            size = min(leap(out, out - 1), leap(back, back + 1))
            if (gain := odds(slice(out, back), size) + cost(size) - bridge) > 0:
                options.append((gain, slice(out, back)))
        gain, run = max(options, key=lambda option: option[0])
        if gain > 0:
            runs.append(run)
            done = run.stop + 1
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
    gross = gross_errors(values, np.repeat(np.arange(len(lengths)), lengths), 0.0, np.ones(1), spread)
    kept, times = list(runs), []
    for k, mask in enumerate(np.split(gross.ravel(), np.cumsum([run.states.size for run in runs[:-1]]))):
        if mask.any():
            mask = mask.reshape(runs[k].states.shape)
            kept[k] = replace(runs[k], observations=np.where(mask, np.nan, runs[k].states))
            times += runs[k].times[np.nonzero(mask)[1]].tolist()
    return kept, times


def warn_of_glitches(times: Sequence[float]) -> None:
    if len(times):
        warnings.warn(
            f"left out {len(times)} observation(s) far from the rest, the first at t = {min(times):.10g}; "
            "they look like glitches or codes for missing values",
            stacklevel=2,
        )
