"""The expectation and the risk of a loss under a given control, with Monte Carlo error bars."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, Seed, accepts, as_floats
from sdefit.compute.limits import MAX_SIMULATED_VALUES
from sdefit.data.controls import ControlLike, Feedback, as_control
from sdefit.data.experiment import Experiment
from sdefit.decisions.grids import checked_times, subdivide
from sdefit.decisions.measures import MEASURES, Estimate, check_tail, standard_error, threshold
from sdefit.model.draws import UNCERTAIN_MODELS
from sdefit.model.sde import SDE, check_model, warn_outside
from sdefit.model.starts import Origin

Loss: TypeAlias = Callable[[Array], ArrayLike]
RunningCost: TypeAlias = Callable[[float, Array, Array], ArrayLike]

_COST_INTERVALS = 96  # the fewest; just under 100, so that a grid of 100 times is not cut in two
_HALVINGS, _PILOT_PATHS, _TOLERANCE = 4, 64, 0.002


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
    x0: Origin,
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
    check_model(model)
    check_tail(tail)
    grid, held = checked_horizon(times, loss, running_cost), as_control(control)
    grid = subdivide(np.union1d(grid, held.breaks(grid)), (grid[-1] - grid[0]) / _COST_INTERVALS)
    simulate = partial(model.simulate, x0, control=held, warn=False)
    if running_cost is not None:
        grid = _refined(grid, simulate, running_cost, n_paths)
    forecast = simulate(grid, n_paths=n_paths, rng=rng, uncertainty=uncertainty)
    if warn:
        warn_outside(model.outside_data(forecast), "the forecast")
    costs = _path_costs(forecast, loss, running_cost)
    groups = UNCERTAIN_MODELS if uncertainty else len(costs)
    mean = Estimate(float(costs.mean()), standard_error(costs, groups))
    variance, influence = MEASURES["variance"](costs, tail)
    spread = Estimate(variance, standard_error(influence(costs), groups))
    return Assessment(mean, spread, *_tail_estimates(costs, tail, groups), tail, costs, forecast)


def _refined(grid: Array, simulate: Callable[..., Experiment], cost: RunningCost, n_paths: int) -> Array:
    """`grid`, halved while that changes the running cost of a few paths, as a fast transient does."""
    for _ in range(_HALVINGS):
        finer = np.union1d(grid, (grid[:-1] + grid[1:]) / 2)
        pilot = simulate(finer, n_paths=_PILOT_PATHS, rng=0)
        costs = _path_costs(pilot, None, cost)
        coarse = replace(pilot, times=grid, observations=pilot.states[:, np.isin(finer, grid)])
        change = costs - _path_costs(coarse, None, cost)
        negligible = max(_TOLERANCE * np.abs(costs).mean(), 3 * standard_error(change, len(change)))
        if abs(change.mean()) <= negligible or n_paths * pilot.states[0].size > MAX_SIMULATED_VALUES / 10:
            break
        grid = finer
    return grid


def _tail_estimates(costs: Array, tail: float, groups: int) -> tuple[Estimate, Estimate]:
    """The value at risk and the CVaR."""
    edge, (cvar, influence) = threshold(costs, tail), MEASURES["cvar"](costs, tail)
    if tail * len(costs) < 1 - 1e-12:  # no path shows what lies in so thin a tail
        return Estimate(edge, np.inf), Estimate(cvar, np.inf)
    slip = standard_error(costs > edge, groups)  # how far off the share beyond the edge may be
    band = (threshold(costs, tail - 2 * slip) - threshold(costs, tail + 2 * slip)) / 4
    return Estimate(edge, band), Estimate(cvar, standard_error(influence(costs), groups))


def checked_horizon(times: ArrayLike, loss: Loss | None, running_cost: RunningCost | None) -> Array:
    if loss is None and running_cost is None:
        raise ValueError("there is no cost; give loss=, running_cost=, or both")
    for name, function, arguments in (("loss", loss, "x"), ("running_cost", running_cost, "txu")):
        if function is not None and not accepts(function, len(arguments)):
            raise ValueError(f"{name} must be a function of ({', '.join(arguments)}), with x of shape (P, n)")
    return checked_times(times)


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
