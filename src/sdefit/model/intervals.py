"""Intervals on the coefficients and on forecasts. Both describe the models that `draw` gives."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.compute.parallel import block_slices
from sdefit.compute.progress import announce, silence
from sdefit.data.experiment import Experiment
from sdefit.model.discrepancy import noise_factor
from sdefit.model.field import Field
from sdefit.model.starts import Forecast
from sdefit.model.stepping import Batch, natural_step

if TYPE_CHECKING:
    from sdefit.model.learned import LearnedSDE
    from sdefit.model.sde import SDE

Statistic: TypeAlias = Callable[[Array], ArrayLike]
Subject: TypeAlias = Literal["individual", "mean"] | Statistic

_DRAWS = 60
_PATHS_PER_DRAW = 400
_LONGER_STEPS = 2  # than the simulator's: their error cancels between the models
_GROUPS = 8


class Interval(NamedTuple):
    """The ends of a central interval, each with the shape of the thing that it is about."""

    low: Array
    high: Array


def check_level(level: float) -> float:
    if not 0 < level <= 0.999:
        raise ValueError(f"level must be above 0 and at most 0.999, such as 0.9 for 90%, not {level}")
    return level


def deviations(level: float) -> float:
    """How many standard deviations on each side of a Gaussian's mean hold this share of it."""
    return NormalDist().inv_cdf((1 + check_level(level)) / 2)


def why_no_interval(model: "LearnedSDE", field: Field) -> str | None:
    """The reason why one of the model's two fields has no interval, with the remedy."""
    if reason := model.why_certain:
        return reason
    if not model.record.from_paths:
        return (
            "snapshots fix the forecast distributions but not the drift and diffusion, so those have no "
            "intervals; use forecast_interval, or fit tracked paths"
        )
    if not field.covariance_factor.any():
        return 'the hard constraint gives no uncertainty for the diffusion; fit with constraint="soft"'
    return None


def drift_interval(model: "LearnedSDE", z: Array, level: float) -> Interval:
    """Ends (P, n) at inputs `z` (D, P)."""
    fitted, growth = _half_widths(model, model.drift_field, z, level)
    half, drift = np.hypot(fitted, model.discrepancy.sizes[:-1, None] * growth), model.drift_field(z)
    return Interval((drift - half).T, (drift + half).T)


def diffusion_interval(model: "LearnedSDE", z: Array, level: float) -> Interval:
    """Ends (P, n, n) at inputs `z` (D, P), for each entry by itself."""
    fitted, growth = _half_widths(model, model.diffusion_field, z, level)
    n, factor = model.domain.n_states, noise_factor(model.discrepancy.sizes[-1] * growth)
    fitted = model.as_matrices(fitted if len(fitted) == n else fitted[model.entry_of], z.shape[1])
    a = model.as_matrices(model.diffusion_at(z), z.shape[1])
    down, up = np.sort([a / factor[:, None, None] - a, a * factor[:, None, None] - a], axis=0)
    least = np.where(np.eye(n), model.floor, -np.inf)
    return Interval(np.maximum(a - np.hypot(fitted, down), least), a + np.hypot(fitted, up))


def _half_widths(model: "LearnedSDE", field: Field, z: Array, level: float) -> tuple[Array, Array]:
    """From the posterior of the weights (k, P), and from a discrepancy of unit size (P,)."""
    count = deviations(level)
    if reason := why_no_interval(model, field):
        raise ValueError(reason)
    fitted, growth = np.empty((len(field.weights), z.shape[1])), np.empty(z.shape[1])
    for block in block_slices(z.shape[1], field.covariance_factor.size):
        features = field.features.values(z[:, block])
        fitted[:, block] = np.linalg.norm(field.widened_factor.mT @ features, axis=1)
        growth[block] = model.discrepancy.growth(z[:, block])
    return count * fitted, count * growth


def as_statistic(of: Subject) -> Statistic | None:
    """The function of a population that `of` names, or None for an individual."""
    if callable(of):
        return of
    if of not in ("individual", "mean"):
        raise ValueError(f'of must be "individual", "mean" or a function of the states (P, n), not {of!r}')
    return (lambda states: states.mean(0)) if of == "mean" else None


def central(samples: Array, level: float) -> Interval:
    """The interval that one more sample falls in with chance `level`."""
    return Interval(*np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull"))


def statistic_interval(
    model: "SDE", forecast: Experiment, statistic: Statistic, level: float, rng: np.random.Generator
) -> Interval:
    """Ends (M, ...) for a statistic of the population that `forecast`, from `model` itself, samples.

    Drawn models all meet the same noise, so a few paths show how far each moves the statistic.
    """
    n = forecast.n_states
    if isinstance(forecast, Forecast) and forecast.whole:
        model, forecast = model.full, forecast.whole

    def measure(states: Array) -> Array:
        clouds = states[..., :n].swapaxes(0, 1)
        return np.array([as_floats(statistic(x.copy()), "the value of `of`") for x in clouds])

    order, times = rng.permutation(len(forecast.states)), forecast.times
    starts, control = forecast.states[order[:_PATHS_PER_DRAW], 0], forecast.control
    control, seed = control.for_paths(order[:_PATHS_PER_DRAW]), int(rng.integers(2**63))
    stops, step = np.union1d(times, control.breaks(times)), None
    if len(stops) > 1:
        step = _LONGER_STEPS * natural_step(
            Batch(model, starts, control, np.random.SeedSequence(seed)), stops
        )

    def under(some: "SDE") -> Array:
        with silence():
            run = some.simulate(
                starts, times, control=control, n_paths=len(starts), rng=seed, step=step, warn=False
            )
        return measure(run.states)

    count, own, drawn = max(_DRAWS, math.ceil(2 / (1 - level))), under(model), []
    for done in range(count):
        announce("forecasting with other plausible models", done / count)
        drawn.append(under(model.draw(rng)))
    groups = np.array([measure(forecast.states[part]) for part in np.array_split(order, _GROUPS)])
    blur = np.multiply.outer(rng.standard_normal(count), groups.std(0, ddof=1) / _GROUPS**0.5)
    low, high = central(measure(forecast.states) + np.array(drawn) - own + blur, level)
    seen = np.concatenate([drawn, groups])  # so that a share, for one, stays between 0 and 1
    return Interval(np.maximum(low, seen.min(0)), np.minimum(high, seen.max(0)))
