"""Filtered features: how each weight moves the filter's forecast of each reading, and its variance.

A reading with innovation `v` and variance `S` gives two rows of unit noise, `v / √S` on the first derivatives
and `(v² / S − 1) / √2` on the second. Their regression is one step of Fisher scoring.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import numpy as np

from sdefit.compute.arrays import Array, Device, device_namespace, to_numpy
from sdefit.compute.parallel import block_slices, check_cancelled
from sdefit.data.experiment import Experiment
from sdefit.data.readings import Readings
from sdefit.estimators.paths.parts import grouped
from sdefit.estimators.paths.rows import LEAST_NOISE
from sdefit.estimators.paths.sensors import sensor_entries
from sdefit.model.filtering import Filtered, Gaussian, diagonals, mean_over
from sdefit.model.learned import LearnedSDE
from sdefit.model.recursions import DIFFUSION, DRIFT, SENSOR, tangent
from sdefit.model.roots import diagonal_of
from sdefit.regression.layout import Layout

_BLOCK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Sums:
    """Sums over `count` readings.

    `products` holds those of the rows' columns: the layout's unknowns, the sensors' parameters, the pilot's
    own drift and diffusion, and the innovations. `glitches` are the time and the value of each reading that
    was left out.
    """

    products: Array
    log_likelihood: float
    count: int
    glitches: list[tuple[float, float]]

    @property
    def mean_log_likelihood(self) -> float:
        return (
            self.log_likelihood / self.count if self.count and np.isfinite(self.products).all() else -np.inf
        )

    @property
    def glitch_times(self) -> list[float]:
        """Two pieces of a path both find a glitch in the row that they share."""
        return [time for time, _ in dict.fromkeys(self.glitches)]

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*map(add, vars(self).values(), vars(other).values()))


def filter_with(pilot: LearnedSDE, readings: Readings) -> Filtered:
    """The pilot's pass along some paths, which start from the law of their first readings."""
    domain, filter = pilot.domain, pilot.as_filter(pilot.domain)
    least = LEAST_NOISE * diagonal_of(pilot.diffusion_at(pilot.support)).mean(1)

    def raised(z: Array) -> Array:
        a = filter.diffusion(z)
        return np.asarray(a + np.maximum(least - diagonals(a), 0)[:, :, None] * np.eye(len(least)))

    # Two more starts with the law of all the readings stand in where there are few paths.
    usual, wide = domain.mean[domain.states], np.diag(filter.scale**2)
    starts = readings.interpolated(usual)[readings.durations == 0]
    mean = (starts.sum(0) + 2 * usual) / (len(starts) + 2)
    offsets = np.vstack([starts, usual, usual]) - mean
    factor = np.linalg.cholesky((offsets.T @ offsets + 2 * wide) / len(offsets))
    inverse, sensor = np.linalg.inv(factor), pilot.observation
    noise = sensor.covariance(sensor.variances(mean**2))
    shares, directions = np.linalg.eigh(inverse @ noise @ inverse.T)
    factor = factor @ directions * np.sqrt(np.maximum(1 - shares, LEAST_NOISE))
    varying = replace(filter, diffusion=raised) if pilot.diffusion_field.inputs.any() else filter
    return varying.robust(readings, Gaussian(mean, factor @ factor.T))[0]


def standardised_innovations(filtered: Filtered) -> Array:
    """(n, K). They are NaN where nothing was read, and at a path's start, whose law was fitted to them."""
    innovations, variances, _ = filtered.innovations
    return np.where(filtered.flows[1].any((1, 2)), (innovations / np.sqrt(variances)).T, np.nan)


@dataclass(frozen=True, eq=False)
class Sensitivities:
    """Everything that a worker needs to turn readings into `Sums`. The drift's outputs come first.

    `row_noise` (2, n) holds the variances of each sensor's two kinds of row, as multiples of the model's.
    """

    layout: Layout
    pilot: LearnedSDE
    longest_step: float
    row_noise: Array
    device: Device

    def of_paths(self, runs: Sequence[Experiment]) -> Sums:
        groups = grouped(runs, block_rows(self.pilot.domain.n_states))
        blocks = (Readings.join([Readings.of(run, self.longest_step) for run in group]) for group in groups)
        return reduce(add, map(self, blocks))

    @np.errstate(over="ignore", invalid="ignore")  # a trial step may diverge, and is then rejected
    def __call__(self, readings: Readings) -> Sums:
        (places, shares), n = self._places, self.pilot.domain.n_states
        size = int(places[-1, 3]) + 1
        fixed = sum(len(output.columns) for output in self.layout.outputs if output.is_drift)
        products, xp = np.zeros((size + 1, size + 1)), device_namespace(self.device)
        if not len(readings):
            return Sums(products, 0.0, 0, [])
        filtered = filter_with(self.pilot, readings)
        if not filtered.is_finite:
            return Sums(products + np.nan, 0.0, 0, [])
        lost = np.isnan(filtered.readings.values) > np.isnan(readings.values)
        glitches = list(zip(readings.times[lost.nonzero()[0]].tolist(), readings.values[lost], strict=True))
        errors, (innovations, variances, densities) = standardised_innovations(filtered), filtered.innovations
        used, (inflation, scatter) = ~np.isnan(errors), self.row_noise[:, :, None]
        on_mean = np.where(used, 1 / np.sqrt(variances.T * inflation), 0)
        on_variance = np.where(used, 1 / (variances.T * np.sqrt(2 * scatter)), 0)
        targets = np.nan_to_num(innovations.T), np.nan_to_num(innovations.T**2 - variances.T)
        points = self._instruments(filtered)
        d_mean, d_joint = np.zeros((2 * n, size)), np.zeros((2 * n, 2 * n, size - fixed))
        for block in block_slices(len(readings), size):
            check_cancelled()
            rows = [np.empty((n, block.stop - block.start, count + 1)) for count in (size, size - fixed)]
            steps = readings.durations[block], (*filtered.flows[:, block],), filtered.gains[block]
            features = self._features(filtered, points, block)
            tangent(
                *steps,
                (innovations[block], variances[block]),
                features,
                places,
                shares,
                d_mean,
                d_joint,
                *rows,
            )
            for first, each, weights, target in zip(
                (0, fixed), rows, (on_mean, on_variance), targets, strict=True
            ):
                each[:, :, -1] = target[:, block]
                each *= weights[:, block, None]
                design = xp.asarray(
                    each.reshape(-1, each.shape[2]) if used[:, block].all() else each[used[:, block]]
                )
                products[first:, first:] += to_numpy(design.T @ design)
        return Sums(products, float(densities.T[used].sum()), int(used.sum()), glitches)

    def _instruments(self, filtered: Filtered) -> list[Array]:
        """Points that stand for the forecast of each step's middle, which knows nothing of its noise."""
        readings = replace(filtered.readings, controls=_foreseen_controls(filtered))
        return self.pilot.as_filter(self.pilot.domain).sigma_points(
            readings, filtered.means[0], filtered.covariances[0]
        )

    def _features(self, filtered: Filtered, points: list[Array], block: slice) -> Array:
        """(nodes, F): the outputs' features, then one, the states' squares, and the pilot's coefficients."""
        layout, xp = self.layout, device_namespace(self.device)
        inputs = [z[:, block] for z in points]
        values = {
            features: to_numpy(mean_over(features.values, [xp.asarray(z) for z in inputs]))
            for features in {layout.drift_features, layout.diffusion_features}
        }
        squares = filtered.means[1, block] ** 2 + diagonals(filtered.covariances[1, block])
        drift = mean_over(self.pilot.drift_field, inputs)
        own = [values[layout.features_of(output)][output.columns] for output in layout.outputs]
        diffusion = filtered.linear.diffusion[block].reshape(len(squares), -1)
        return np.vstack([*own, np.ones(len(squares)), squares.T, drift, diffusion.T]).T.copy()

    @cached_property
    def _places(self) -> tuple[Array, Array]:
        """The `places` and `shares` that `tangent` takes, for the features of `_features`."""
        n, one = self.pilot.domain.n_states, self.layout.size
        table = [
            (
                DRIFT if o.is_drift else DIFFUSION,
                at[0],
                at[-1],
                s.start,
                s.start,
                len(o.columns),
                o.pattern[*at],
            )
            for o, s in zip(self.layout.outputs, self.layout.spans, strict=True)
            for at in np.argwhere(o.pattern)
        ]
        entries = sensor_entries(n)
        for column, (i, j, is_proportional) in enumerate(entries, start=one):
            table.append((SENSOR, i, j, column, one + is_proportional * (1 + i), 1, 1))
        pilot = one + len(entries)
        table += [(DRIFT, i, i, pilot, one + 1 + n + i, 1, 1) for i in range(n)]
        table += [(DIFFUSION, k // n, k % n, pilot, one + 1 + 2 * n + k, 1, 1) for k in range(n * n)]
        return np.array(table)[:, :-1].astype(np.int64), np.array(table, dtype=float)[:, -1].copy()


def block_rows(n_states: int) -> int:
    """How many rows to filter at once, so that memory does not grow much with the states."""
    return max(_BLOCK_ROWS // (1 + n_states**2 // 8), _BLOCK_ROWS // 8)


def _foreseen_controls(filtered: Filtered) -> Array:
    """The controls (K, d), less their answer to noise that the readings have not shown yet.

    A controller that acts between the logged readings passes on the noise of the step under way. How it
    answers to noise shows at the readings, and the next innovation tells how much noise there was.
    """
    readings, nodes = filtered.readings, np.arange(len(filtered.readings))
    controls, read = readings.controls, np.flatnonzero(~np.isnan(readings.values).all(1))
    changes = np.append(False, (np.diff(controls, axis=0) != 0).any(1))
    set_at = np.maximum.accumulate(np.where(changes, nodes - 1, 0))
    ahead = np.searchsorted(read, nodes).clip(0, len(read) - 1)
    unseen = np.flatnonzero(readings.logged & (set_at > read[ahead - 1]) & (readings.durations > 0))
    if not unseen.size:
        return controls
    innovations = np.nan_to_num(readings.values - filtered.means[1])
    earlier, later = read[:-2], read[1:-1]
    inside = readings.logged[later] & (readings.paths[earlier] == readings.paths[later + 1])
    answers, causes = (controls[later + 1] - controls[earlier + 1])[inside], innovations[later[inside]]
    solver = np.linalg.pinv(causes)
    gains = solver @ answers
    chance = solver**2 @ (answers - causes @ gains) ** 2
    gains *= np.maximum(1 - np.log(len(causes) + 1) * chance / (gains**2 + 1e-300), 0)
    after, variances = read[ahead[unseen]], diagonals(filtered.covariances[1])
    noise = (filtered.means[2] - filtered.means[1])[after] * variances[set_at[unseen]] / variances[after]
    foreseen = controls.copy()
    foreseen[unseen] -= noise @ gains
    return foreseen
