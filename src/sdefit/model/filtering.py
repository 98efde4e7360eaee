"""The continuous-discrete Gaussian filter and smoother.

Every step is linearised at once, over the Gaussian forecast of its middle, and a compiled Kalman filter runs
along the result. That is repeated until the forecasts are those that the steps were linearised over.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import check_cancelled
from sdefit.data.domain import TIME, Domain
from sdefit.data.readings import Readings, straight_for
from sdefit.model.observation import LEAP, Observation, gross_errors
from sdefit.model.roots import root, square

_MOST_SWEEPS, _TOLERANCE = 60, 2e-3
_STEP = 0.25  # the longest step, in response times of the drift
_NUDGE = 1e-4  # of a state's spread: the least distance over which the drift's slope is taken


class Gaussian(NamedTuple):
    mean: Array
    covariance: Array


class Linear(NamedTuple):
    """On each step, `dX = (drift + slope (X − centre)) dt + √diffusion dW`."""

    centre: Array
    drift: Array
    slope: Array
    diffusion: Array


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass of the Kalman filter. `recursions.forward` describes the arrays."""

    linear: Linear
    means: Array
    covariances: Array
    flows: Array
    gains: Array
    innovations: Array

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.means[0].sum() + self.covariances[0].sum()))

    def smoothed(self) -> Gaussian:
        """The state at each node, given all the readings of its path."""
        from sdefit.model.recursions import backward

        means, covariances = self.means.copy(), self.covariances.copy()
        gains = np.linalg.solve(covariances[1, 1:], self.flows[0, 1:] @ covariances[2, :-1]).mT
        backward(np.ascontiguousarray(gains), means, covariances)
        return Gaussian(means[2], covariances[2])


@dataclass(frozen=True, eq=False)
class Filtered(Pass):
    readings: Readings


@dataclass(frozen=True, eq=False)
class Filter:
    """A model as a filter needs it. `drift` and `diffusion` take inputs (D, K) to (K, n) and (K, n, n)."""

    drift: Callable[[Array], Array]
    diffusion: Callable[[Array], Array]
    observation: Observation
    domain: Domain

    @property
    def scale(self) -> Array:
        return self.domain.scale[self.domain.states]

    def robust(self, readings: Readings, prior: Gaussian) -> tuple[Filtered, list[float]]:
        """Filter from `prior` without the readings that prove gross errors; and their times.

        They are judged by a pass that does not follow far readings, or the drift would be taken at them.
        """
        filtered = self.plain(readings, prior, LEAP)
        (_, before, after), (innovations, variances, _) = filtered.means, filtered.innovations
        drifted = np.cumsum(before - np.roll(after, 1, axis=0), axis=0)
        scales = np.sqrt(diagonals(filtered.covariances[1]) + self.observation.variances(before**2))
        # Gross errors that the model was fitted to have widened its scales.
        least = np.maximum(scales / 3, self.observation.resolution)
        gross = gross_errors(readings.values, readings.paths, scales, least, forecast=drifted)
        if gross.any() or (innovations**2 > LEAP**2 * variances).any():
            filtered = self.plain(readings.without(gross), prior)
        return filtered, readings.times[np.nonzero(gross)[0]].tolist()

    def plain(self, readings: Readings, prior: Gaussian, gate: float = np.inf) -> Filtered:
        linear = self._linearised(readings, readings.interpolated(prior.mean), self.observation.additive)
        widths = np.where(np.isnan(readings.values).all(0), np.inf, self.scale)
        for _ in range(_MOST_SWEEPS):
            check_cancelled()
            along = run_forward(
                readings.durations, readings.values, linear, self.observation, prior, self.scale, gate
            )
            filtered, states = Filtered(**vars(along), readings=readings), linear.centre.T.copy()
            if not filtered.is_finite:
                break  # a trial step of a fit can diverge, and its likelihood then rejects it
            # A forecast far from where the model was linearised shows only which way to go.
            reach = 3 * np.maximum(widths, states.std(1))
            centre = filtered.means[0].clip(states.min(1) - reach, states.max(1) + reach)
            linear = self._linearised(readings, centre, filtered.covariances[0])
            if _agree(filtered, linear):
                break
        return filtered

    def longest_step(self, z: Array) -> float:
        """A step over which the drift changes little with the state or with time, at inputs `z` (D, P)."""

        def at_times(times: Array) -> Array:
            moved = z.copy()
            moved[TIME] = times
            return self.drift(moved)

        rate = max(float(np.quantile(response_rates(self.drift, z, self.domain), 0.9)), 1e-300)
        return min(_STEP / rate, straight_for(at_times, z[TIME]))

    def checked(self, z: Array) -> "Filter":
        """For a diffusion that is a covariance at most inputs `z` (D, P). Elsewhere it is made one."""

        def clipped(z: Array) -> Array:
            a = self.diffusion(z)
            factor = root(np.moveaxis(np.nan_to_num(a, posinf=0, neginf=0), 0, 2), self.scale)
            return np.where(np.isfinite(a), np.moveaxis(square(factor), 2, 0), a)

        a = np.nan_to_num(self.diffusion(z), posinf=0, neginf=0)
        sizes = np.sqrt(np.abs(diagonals(a)))
        rounding = 1e-3 * sizes[:, None] * sizes[..., None] + 1e-9 * np.abs(a).max()
        if (np.abs(a - a.mT) > rounding).any():
            raise ValueError("the diffusion function must return the symmetric matrix a = σσᵀ, not σ itself")
        if (np.abs(a - clipped(z)) > rounding).any((1, 2)).mean() > 0.5:
            raise ValueError("the diffusion function must return a = σσᵀ, which has no negative eigenvalue")
        return replace(self, diffusion=clipped)

    def sigma_points(self, readings: Readings, centre: Array, covariance: Array) -> list[Array]:
        """Inputs (D, K) at `centre` and on both sides of it, for `mean_over`.

        The sides change from node to node, so that a few nodes together average any cubic exactly.
        """
        return self._sigma_points(readings, centre, self._factor(covariance))

    def _sigma_points(self, readings: Readings, centre: Array, factor: Array) -> list[Array]:
        offset = 3**0.5 * np.einsum("ijk,kj->ki", factor, np.resize(self._signs, centre.shape))
        return [readings.inputs(states) for states in (centre, centre + offset, centre - offset)]

    @cached_property
    def _signs(self) -> Array:
        """Columns of a Hadamard matrix, whose products average to zero."""
        n = len(self.scale)
        shared_bits = np.bitwise_count(np.arange(1 << (n - 1).bit_length())[:, None] & np.arange(n))
        return np.where(shared_bits % 2, -1.0, 1.0)

    def _factor(self, covariance: Array) -> Array:
        """A Cholesky factor (n, n, K) of `covariance` (K, n, n), narrowed to the states' own spread."""
        matrices = np.moveaxis(covariance.reshape(-1, *covariance.shape[-2:]), 0, 2)
        shrink = self.scale[:, None] / np.sqrt(
            np.maximum(np.einsum("iik->ik", matrices), self.scale[:, None] ** 2)
        )
        return np.asarray(
            root(matrices * shrink * shrink[:, None] + np.diag(_NUDGE * self.scale)[..., None] ** 2)
        )

    def _linearised(self, readings: Readings, centre: Array, covariance: Array) -> Linear:
        """The means of the coefficients and of the drift's slope over a Gaussian, by central differences."""
        factor, n = self._factor(covariance), len(self.scale)
        z, *sides = self._sigma_points(readings, centre, factor)
        middle = self.drift(z)
        drift, slope = middle.copy(), np.empty((n, len(centre), n))
        for j in range(n - 1, -1, -1):
            offset = 3**0.5 * factor[:, j].T
            ahead, behind = (_or(self.drift(readings.inputs(centre + s * offset)), middle) for s in (1, -1))
            drift += (ahead + behind - 2 * middle) / 6
            known = (slope[j + 1 :] * factor[j + 1 :, j, :, None]).sum(0)
            slope[j] = ((ahead - behind) / 12**0.5 - known) / factor[j, j, :, None]
        diffusion = mean_over(self.diffusion, [z, *sides])
        if not np.isfinite(diffusion).all():
            diffusion = _or(diffusion, self.diffusion(z))
        if not (defined := np.isfinite(drift).all(1) & np.isfinite(diffusion).all((1, 2))).all():
            raise ValueError(
                f"the drift or the diffusion is not finite near t = {readings.times[defined.argmin()]:g}, at "
                f"the state {centre[defined.argmin()].tolist()}; define them wherever the readings may go"
            )
        return Linear(*map(np.ascontiguousarray, (centre, drift, slope.transpose(1, 2, 0), diffusion)))


def filter_around(as_filter: Callable[[Domain], Filter], z: Array, variances: Array) -> tuple[Filter, Array]:
    """A model's filter for the inputs `z` (D, P), and those inputs with a spread in every state.

    A state that the readings give none gets what the model does to it in one response time, on top of its
    `variances` (n,) at the start. Each turn passes that on to the states that it drives.
    """
    domain, spread = Domain.around(z, len(variances)), z.copy()
    states, filter = domain.states, as_filter(domain)
    unread, draws = ~domain.varies[states], np.random.default_rng(0).normal(size=z[states].shape)
    for _ in range(2 * unread.sum()):
        time = min(filter.longest_step(spread) / _STEP, domain.scale[TIME])
        moves = (time * filter.drift(spread)) ** 2 + time * np.abs(diagonals(filter.diffusion(spread)))
        sizes = unread * np.sqrt(variances + np.nan_to_num(moves, posinf=0).mean(0))
        spread[states] = z[states] + sizes[:, None] * (draws - draws.mean(1, keepdims=True))
        filter = as_filter(Domain.around(spread, len(variances)))
    return filter.checked(spread), spread


def run_forward(
    durations: Array,
    values: Array,
    linear: Linear,
    sensor: Observation,
    prior: Gaussian,
    scale: Array,
    gate: float = np.inf,
) -> Pass:
    from sdefit.model.recursions import forward  # Numba is slow to load, and exact readings do without

    count, n = values.shape
    moments = np.empty((3, count, n)), np.empty((3, count, n, n))
    steps = np.empty((2, count, n, n)), np.zeros((count, n, 2 * n)), np.full((3, count, n), np.nan)
    noise = sensor.additive, sensor.proportional, sensor.resolution
    forward(durations, values, (*linear,), noise, (*prior,), scale, gate, *moments, *steps)
    return Pass(linear, *moments, *steps)


def mean_over(function: Callable[[Any], Any], points: list[Any]) -> Any:
    """A Gaussian mean by the three-point Gauss-Hermite rule."""
    centre, ahead, behind = map(function, points)
    return (4 * centre + ahead + behind) / 6


def response_rates(drift: Callable[[Array], Array], z: Array, domain: Domain) -> Array:
    """The largest eigenvalue of the drift's slope, at each of the inputs `z` (D, P) where it has one."""
    nudges = np.diag(domain.scale / 4)[domain.states, :, None]
    slopes = np.stack([(drift(z + nudge) - drift(z - nudge)) / (2 * nudge.sum()) for nudge in nudges], axis=2)
    rates = np.abs(np.linalg.eigvals(slopes[np.isfinite(slopes).all((1, 2))])).max(1)
    return np.asarray(rates) if len(rates) else np.zeros(1)


def _agree(filtered: Filtered, new: Linear) -> bool:
    """Whether linearising again would change the forecasts by much less than their drift and their error."""
    old, durations = filtered.linear, filtered.readings.durations[:, None]
    change = durations * (new.drift - old.drift - np.einsum("kij,kj->ki", old.slope, new.centre - old.centre))
    errors = diagonals(filtered.covariances[1])
    if np.mean(change**2 / errors) > _TOLERANCE**2 * min(np.mean((durations * new.drift) ** 2 / errors), 1):
        return False
    growth = durations * diagonals(new.diffusion - old.diffusion) / errors
    return bool(
        np.mean(growth**2) <= _TOLERANCE**2 * np.mean((durations * diagonals(new.diffusion) / errors) ** 2)
    )


def diagonals(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=1, axis2=2)


def _or(values: Array, fallback: Array) -> Array:
    """A handwritten coefficient may be undefined just beside the readings."""
    return np.where(np.isfinite(values), values, fallback)
