"""The expectation and the risk of a loss under a given control, with Monte Carlo error bars."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.arrays import Array, Seed, as_floats, as_times
from sdefit.data.controls import ControlLike, Feedback, as_control
from sdefit.data.experiment import Experiment
from sdefit.decisions.measures import MEASURES, check_tail, threshold
from sdefit.model.sde import SDE, UNCERTAIN_MODELS, warn_outside

Loss: TypeAlias = Callable[[Array], ArrayLike]
RunningCost: TypeAlias = Callable[[float, Array, Array], ArrayLike]

_COST_INTERVALS = 100


@dataclass(frozen=True, repr=False)
class Estimate:
    """A Monte Carlo estimate and its standard error."""

    value: float
    error: float

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.5g} ± {self.error:.2g}"


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """What a control costs. `costs` (P,) has the total cost of each path of `forecast`."""

    mean: Estimate
    variance: Estimate
    value_at_risk: Estimate
    cvar: Estimate
    tail: float
    costs: Array
    forecast: Experiment

    def __repr__(self) -> str:
        return (
            f"expected cost: {self.mean}\nvariance: {self.variance}\n"
            f"value at risk, worst {100 * self.tail:g}%: {self.value_at_risk}\n"
            f"CVaR, worst {100 * self.tail:g}%: {self.cvar}"
        )


def assess(
    model: SDE,
    x0: ArrayLike,
    times: ArrayLike,
    *,
    loss: Loss | None = None,
    running_cost: RunningCost | None = None,
    control: ControlLike = None,
    tail: float = 0.05,
    n_paths: int = 10_000,
    uncertainty: bool = False,
    rng: Seed = None,
    warn: bool = True,
) -> Assessment:
    """The mean, variance, value at risk and CVaR of `loss(X(T)) + ∫ running_cost(t, X, u) dt`.

    Parameters
    ----------
    x0, times, control, warn : as for `SDE.simulate`
    loss : `final states (P, n) -> (P,)`
    running_cost : `(t, x (P, n), u (P, d)) -> (P,)`
    tail : the share of worst outcomes that the value at risk and the CVaR are about
    uncertainty : whether the figures include the model's own uncertainty
    """
    check_tail(tail)
    grid, held = checked_horizon(times, loss, running_cost), as_control(control)
    grid = subdivide(np.union1d(grid, held.breaks(grid)), (grid[-1] - grid[0]) / _COST_INTERVALS)
    forecast = model.simulate(
        x0, grid, control=held, n_paths=n_paths, rng=rng, uncertainty=uncertainty, warn=False
    )
    if warn:
        warn_outside(model.outside_data(forecast), "the forecast")
    costs = _path_costs(forecast, loss, running_cost)
    groups = UNCERTAIN_MODELS if uncertainty else len(costs)

    def estimate(name: str) -> Estimate:
        value, influence = MEASURES[name](costs, tail)
        return Estimate(value, standard_error(influence(costs), groups))

    edge = threshold(costs, tail)
    slip = standard_error(costs > edge, groups)  # how far off the share beyond the edge may be
    band = (threshold(costs, tail - 2 * slip) - threshold(costs, tail + 2 * slip)) / 4
    mean = Estimate(float(costs.mean()), standard_error(costs, groups))
    return Assessment(
        mean, estimate("variance"), Estimate(edge, band), estimate("cvar"), tail, costs, forecast
    )


def checked_horizon(times: ArrayLike, loss: Loss | None, running_cost: RunningCost | None) -> Array:
    if loss is None and running_cost is None:
        raise ValueError("there is no cost; give loss=, running_cost=, or both")
    for name, function in (("loss", loss), ("running_cost", running_cost)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function, not a {type(function).__name__}")
    return checked_times(times)


def checked_times(times: ArrayLike) -> Array:
    grid = as_times(times)
    if len(grid) < 2:
        raise ValueError("times must hold a start and an end, so at least two values")
    return grid


def subdivide(edges: Array, longest: float) -> Array:
    """`edges`, with each interval cut into equal parts no longer than `longest`."""
    counts = np.ceil(np.diff(edges) / longest * (1 - 1e-9))
    ranks = np.concatenate([[0], np.cumsum(counts)])
    return np.unique(np.interp(np.arange(ranks[-1] + 1), ranks, edges))


def standard_error(values: Array, groups: int) -> float:
    """Of the mean of `values`, where only entries a multiple of `groups` apart may be dependent."""
    sums = np.bincount(np.arange(len(values)) % groups, values - values.mean())
    return float(np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / len(values))


def per_path(values: ArrayLike, count: int, name: str) -> Array:
    """What a user's cost function returned, as (P,)."""
    costs = np.asarray(values, dtype=float)
    if costs.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must return one number for each of its {count} states, not shape {costs.shape}; "
            "sum over the state with axis=1"
        )
    return costs.reshape(count)


def _path_costs(forecast: Experiment, loss: Loss | None, running_cost: RunningCost | None) -> Array:
    states, times, control = forecast.states, forecast.times.tolist(), forecast.control
    count = len(states)
    costs = np.zeros(count)
    if loss is not None:
        costs += as_floats(per_path(loss(states[:, -1].copy()), count, "loss"), "loss")
    if running_cost is None:
        return costs
    for i in range(len(times) - 1):
        for end in (i, i + 1):  # the trapezoid rule, with the control that acts between the ends
            x = states[:, end].copy()
            when = times[end] if isinstance(control, Feedback) else (times[i] + times[i + 1]) / 2
            u = np.broadcast_to(control.at(when, x), (count, forecast.n_controls))
            rate = as_floats(per_path(running_cost(times[end], x, u), count, "running_cost"), "running_cost")
            costs += rate * ((times[i + 1] - times[i]) / 2)
    return costs
