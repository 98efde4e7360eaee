"""A run of consecutive snapshots, with the statistics that its rows need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, Device, device_namespace, to_numpy
from sdefit.compute.parallel import BLOCK_VALUES, check_cancelled, slices
from sdefit.data.controls import Control, as_control
from sdefit.data.domain import stack_inputs
from sdefit.estimators.snapshots.quadrature import Quadrature
from sdefit.estimators.snapshots.scales import Scales
from sdefit.estimators.snapshots.test_functions import TestFunctions

_CHUNK = 8192
_POOLED = 2000  # individuals behind each estimate of a covariance, where neighbours have that many
_RIDGE = 2e-3


@dataclass(frozen=True, eq=False)
class Window:
    """Snapshots `clouds` at `times`, seen through T test functions.

    Attributes
    ----------
    changes : (L − 1, T)
        How each test function's mean changed over each interval: the left side of the equation.
    mean_slopes : (L, T)
        `E g′`, which the cloud's own motion multiplies; zero for the linear test functions, which track it.
    level_noise : (L, T, T)
        Covariance of the test functions' means, were each snapshot a fresh sample.
    slope_products : (L, T, T)
        Times `vᵀ a v′`, the rate at which the means wander, were the individuals the same throughout.
    abrupt : (L − 1,)
        The intervals whose integral uses a snapshot much narrower than the next, as after a point start.
    padding, rates : (n,)
        The variance that the clouds lack of `Scales.least_variance`, and `Scales.rates`.
    """

    times: Array
    clouds: Sequence[Array]
    control: Control
    quadrature: Quadrature
    tests: TestFunctions
    means: Array
    changes: Array
    mean_slopes: Array
    level_noise: Array
    slope_products: Array
    abrupt: Array
    padding: Array
    rates: Array

    @classmethod
    def of(cls, times: Array, clouds: Sequence[Array], control: Control, scales: Scales) -> "Window":
        n, counts = len(scales.rates), np.array([len(cloud) for cloud in clouds])
        means = np.array([np.ones(len(cloud)) @ cloud for cloud in clouds]) / counts[:, None]
        covariance = np.zeros((n, n))
        for cloud, mean in zip(clouds, means, strict=True):
            deviations = cloud[:: 1 + len(cloud) // _CHUNK] - mean
            covariance += deviations.T @ deviations / (len(deviations) * len(clouds))
        padding = np.maximum(scales.least_variance - covariance.diagonal(), 0)
        tests = TestFunctions.for_clouds(covariance + np.diag(padding), scales.grain, float(counts.mean()))
        levels, mean_slopes, level_noise, slope_products = _statistics(clouds, means, tests, padding)
        levels[:, :n] = (means - means[0]) @ tests.directions[:n].T
        quadrature, variances = Quadrature.between(times, control, scales.rates), levels[:, n : 2 * n]
        narrow = np.append((3 * variances[:-1] < variances[1:]).any(1), False)
        return cls(
            times,
            clouds,
            control if quadrature.controls is None else as_control(None),  # its values are in the nodes
            quadrature,
            tests,
            means,
            np.diff(levels, axis=0),
            mean_slopes,
            level_noise,
            slope_products,
            (quadrature.weights != 0) @ narrow[quadrature.snapshots],
            padding,
            scales.rates,
        )

    def without_noise(self) -> "Window":
        """The window without its two large arrays, which `with_noise` computes again."""
        return replace(self, level_noise=np.empty(0), slope_products=np.empty(0))

    def with_noise(self) -> "Window":
        if self.level_noise.size:
            return self
        *_, level_noise, slope_products = _statistics(self.clouds, self.means, self.tests, self.padding)
        return replace(self, level_noise=level_noise, slope_products=slope_products)

    @property
    def n_points(self) -> int:
        return sum(len(cloud) for cloud in self.clouds)

    def inputs(self, node: int, x: Array) -> Array:
        """Inputs (D, P) for individuals `x` (P, n) of a node's snapshot."""
        t, controls = float(self.times[self.quadrature.snapshots[node]]), self.quadrature.controls
        u = self.control.at(t, x) if controls is None else controls[node, None]
        return np.asarray(stack_inputs(t, x.T, u.T))

    def integrals(self, functions: Callable[[Any], Any], count: int, device: Device) -> tuple[Array, Array]:
        """`∫ E[f (g′ − E g′)] dt` and `∫ E[f g″] dt`, each (count, L − 1, T), for `count` functions f."""
        xp, snapshots = device_namespace(device), self.quadrature.snapshots
        slopes, curvatures = self.tests.recipes()
        moments = np.zeros((len(snapshots), slopes.shape[1], count))
        for batch in self._batches(
            max(2 * BLOCK_VALUES // (count + 30), 512) if device == "cpu" else 1 << 18
        ):
            check_cancelled()
            deviations, inputs = [], []
            for node, chunk in batch:
                cloud, mean = self.clouds[snapshots[node]], self.means[snapshots[node]]
                deviations.append(_deviations(cloud[chunk], mean, len(cloud)))
                inputs.append(self.inputs(node, deviations[-1].T + mean))
            left, right = (
                xp.permute_dims(xp.reshape(values, (values.shape[0], len(batch), -1)), (1, 0, 2))
                for values in (
                    self.tests.ingredients(xp.asarray(np.hstack(deviations))),
                    functions(xp.asarray(np.hstack(inputs))),
                )
            )
            for (node, _), total in zip(batch, to_numpy(left @ right.mT), strict=True):
                moments[node] += total / len(self.clouds[snapshots[node]])
        first = slopes @ moments - self.mean_slopes[snapshots][:, :, None] * moments[:, :1]
        second = curvatures @ moments
        first, second = (np.tensordot(self.quadrature.weights, values, 1) for values in (first, second))
        return first.transpose(2, 0, 1), second.transpose(2, 0, 1)

    def _batches(self, points: int) -> Iterator[list[tuple[int, slice]]]:
        """Chunks of the nodes' clouds, with those of equal length together, about `points` at a time."""
        chunks = [
            (node, chunk)
            for node, k in enumerate(self.quadrature.snapshots)
            for chunk in slices(len(self.clouds[k]), 2 * points)
        ]
        for length, equal in groupby(chunks, lambda item: item[1].stop - item[1].start):
            group = list(equal)
            yield from (group[part] for part in slices(len(group), max(points // length, 1)))


def _statistics(
    clouds: Sequence[Array], means: Array, tests: TestFunctions, padding: Array
) -> tuple[Array, ...]:
    """The test functions' means, then a window's `mean_slopes`, `level_noise` and `slope_products`."""
    n, size, counts = tests.n_states, tests.size, np.array([len(cloud) for cloud in clouds])
    first, second, slopes_second = (
        np.zeros((len(clouds), *shape)) for shape in ((2, size), *[(size, size)] * 2)
    )
    for k, cloud in enumerate(clouds):
        for chunk in slices(len(cloud), _CHUNK):
            values, slopes = tests.values_and_slopes(_deviations(cloud[chunk], means[k], len(cloud)))
            first[k] += values.sum(1), slopes.sum(1)
            second[k] += values @ values.T
            slopes_second[k] += slopes @ slopes.T
    levels, mean_slopes = (first / counts[:, None, None]).swapaxes(0, 1)
    slope_products = slopes_second / counts[:, None, None] - _outer(mean_slopes)
    mean_slopes[:, :n], slope_products[:, :n, :n] = 0, 1
    covariances = second / counts[:, None, None] - _outer(levels)
    # Centring on the sample's own mean takes the linear part out of every other test function's noise.
    centring = np.tile(np.eye(size), (len(clouds), 1, 1))
    centring[:, :, :n] -= mean_slopes[:, :, None] * (tests.directions @ np.linalg.inv(tests.directions[:n]))
    lacking = np.diag(tests.directions**2 @ padding)
    level_noise = _pooled(centring @ covariances @ centring.mT + lacking, counts)
    slope_products[:, n:, n:] += lacking[n:, n:]
    return levels, mean_slopes, level_noise, _pooled(slope_products, counts)


def _deviations(individuals: Array, mean: Array, count: int) -> Array:
    """(n, P), stretched so that second moments about the sample's own mean are unbiased."""
    return np.asarray((np.ascontiguousarray(individuals.T) - mean[:, None]) * (count / (count - 1)) ** 0.5)


def _outer(rows: Array) -> Array:
    return np.asarray(rows[:, :, None] * rows[:, None, :])


def _pooled(covariances: Array, counts: Array) -> Array:
    """Covariances of means. Each is averaged with its neighbours, or its own noise would bias the fit."""
    order = np.arange(len(counts))
    reach = max(_POOLED / (2.5 * counts.mean()), 1.0)
    weights = counts * np.exp(-0.5 * ((order[:, None] - order) / reach) ** 2)
    pooled = np.tensordot(weights / weights.sum(1, keepdims=True), covariances, 1)
    size = covariances.shape[1]
    ridge = (_RIDGE + size / weights.sum(1))[:, None, None] * np.diag(pooled.mean(0).diagonal() + 1e-6)
    return np.asarray((pooled + ridge) / counts[:, None, None])
