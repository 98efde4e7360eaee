"""Eq. 33 on a fixed sample of noise, as a function of a piecewise constant control, and its gradient.

The gradient is an adjoint: one pass backward in time, whatever the number of pieces. Each step's
Jacobian comes from one batch of finite differences, so any drift, diffusion and cost will do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_SIMULATED_VALUES
from sdefit.decisions.assessment import Loss, RunningCost, per_path
from sdefit.decisions.grids import Schedule
from sdefit.decisions.measures import MEASURES, Influence, Measured, standard_error, threshold
from sdefit.model.sde import SDE
from sdefit.model.starts import Start
from sdefit.model.stepping import Scheme

_NUDGE = 1e-6  # of an input's range
_COST_NUDGE = 0.1  # of the paths' spread: wide enough to feel a cost that jumps, such as a collision
_GRADIENT_WORK = 100_000  # path steps in a gradient, above which it follows a sample of the paths


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise `E[cost] + risk_weight · risk(cost)` over controls between `low` and `high` (d,)."""

    model: SDE
    loss: Loss | None
    running_cost: RunningCost | None
    low: Array
    high: Array
    risk: str
    risk_weight: float
    tail: float

    def objective(self, costs: Array) -> Measured:
        mean, weight = float(costs.mean()), self.risk_weight
        risk, influence = MEASURES[self.risk](costs, self.tail)
        if np.ptp(costs) <= 1e-12 * abs(mean):  # with no spread there is no tail, and all paths count
            slope = 1 + weight * (self.risk != "variance")
            return mean + weight * risk, lambda values: slope * values
        return mean + weight * risk, lambda values: values + weight * influence(values)

    def error(self, costs: Array) -> float:
        return standard_error(self.objective(costs)[1](costs), len(costs))


@dataclass(frozen=True, eq=False)
class Trial:
    """What `controls` (pieces, d) give: `states` (steps + 1, n, P), `costs` (P,), and the objective.

    The `value` is infinite, and the arrays unfinished, if the paths or the costs blow up.
    """

    controls: Array
    states: Array
    costs: Array
    value: float


class Rollout:
    """Paths from `start` that meet the same noise under every control held between `knots`."""

    def __init__(
        self, problem: Problem, start: Start, knots: Array, step: float, rng: np.random.Generator
    ) -> None:
        if 8 * start.states.size * (knots[-1] - knots[0]) / step > MAX_SIMULATED_VALUES:
            raise ValueError(
                f"planning with steps of {step:.3g} would exceed the limit of {MAX_SIMULATED_VALUES:,} "
                "values; shorten the horizon or lower n_paths"
            )
        self.problem, self.scheme, self.knots = problem, Scheme(problem.model.full), knots
        # Each start is used twice, with opposite noise, which cancels the error of anything linear.
        twice = start[np.tile(np.arange(len(start.states)), 2)]
        self.schedule = Schedule(twice, knots, step, len(problem.low))
        self.times, self.pieces = self.schedule.times.tolist(), self.schedule.pieces
        noise = rng.standard_normal((len(self.pieces), 2, *start.states.T.shape))
        self.start, self.noise = twice.states.T.copy(), np.concatenate([noise, -noise], axis=3)
        self.measured = len(self.start) - problem.model.n_hidden

    def run(self, controls: Array) -> Trial:
        states = np.empty((len(self.times), *self.start.shape))
        states[0], costs = self.start, np.zeros(self.start.shape[1])
        for k, u in enumerate(controls[self.pieces][:, :, None]):
            states[k + 1] = self._step(k, states[k], self.schedule.acting(controls, k), self.noise[k])
            if _blown_up(states[k + 1]):
                return Trial(controls, states, costs, np.inf)
            if self.problem.running_cost is not None:
                costs += self._step_cost(k, k, states[k], u) + self._step_cost(k, k + 1, states[k + 1], u)
        if self.problem.loss is not None:
            costs += self._final_cost(states[-1], controls[-1])
        value = np.inf if _blown_up(costs) else self.problem.objective(costs)[0]
        return Trial(controls, states, costs, value)

    def gradient(self, trial: Trial) -> Array:
        """The slope (pieces, d) of the trial's value in its controls; zero if it blew up."""
        controls, states, costs = trial.controls, trial.states, trial.costs
        gradient = np.zeros_like(controls)
        if np.isinf(trial.value):
            return gradient
        influence = self.problem.objective(costs)[1]
        n, reach = len(self.start), self.problem.high - self.problem.low
        ranges = np.concatenate([np.ptp(states, axis=(0, 2)) + 1e-4 * np.abs(states).max((0, 2)), reach])
        nudges = _NUDGE * np.where(ranges > 0, ranges, 1)
        paths, weights = self._sample(costs, len(nudges))
        states, costs = states[:, :, paths], costs[paths]
        slopes = partial(self._cost_slopes, nudges, costs, influence)

        # Rows: the objective's slope in each path's state, then in its control during one step.
        adjoint = np.zeros((len(nudges), len(costs)))
        if self.problem.loss is not None:
            adjoint += slopes(self._final_cost, states[-1], controls[-1])
        running = self.problem.running_cost is not None
        for k in reversed(range(len(self.pieces))):
            u = controls[self.pieces[k]]
            if running:
                adjoint += slopes(partial(self._step_cost, k, k + 1), states[k + 1], u)
            direct, acting = adjoint[n:] @ weights, self.schedule.acting(controls, k)
            acting = acting[:, paths] if acting.shape[1] > 1 else acting
            jacobian = self._jacobian(k, states[k : k + 2], acting, self.noise[k][:, :, paths], nudges)
            adjoint = np.einsum("ijp,ip->jp", jacobian, adjoint[:n])
            # A cost is paid on the piece that is sent, but the state moves with the one that acts.
            sources = self.schedule.sources[k]
            gradient[sources, range(len(u))] += (sources >= 0) * (adjoint[n:] @ weights)
            adjoint[n:] = 0
            if running:
                adjoint += slopes(partial(self._step_cost, k, k), states[k], u)
            gradient[self.pieces[k]] += direct + adjoint[n:] @ weights
            adjoint[n:] = 0
        return np.nan_to_num(gradient, posinf=0, neginf=0)

    def _sample(self, costs: Array, n_inputs: int) -> tuple[Array, Array]:
        """The paths that a gradient follows, and their weights: all of the tail, and some of the rest."""
        pairs = len(costs) // 2
        stride = min(1 + len(costs) * len(self.pieces) * n_inputs // _GRADIENT_WORK, max(pairs // 100, 1))
        sampled = np.tile(np.arange(pairs) % stride == 0, 2)
        in_tail = self.problem.risk_weight * (costs > threshold(costs, 1.5 * self.problem.tail)) > 0
        weights = np.where(in_tail, 1, sampled / sampled.mean()) / len(costs)
        return np.flatnonzero(weights), weights[weights > 0]

    def _step(self, k: int, x: Array, u: Array, noise: Array) -> Array:
        t = self.times[k]
        return np.asarray(self.scheme.step(t, self.times[k + 1] - t, x, lambda t, x: u, noise).x)

    def _final_cost(self, x: Array, u: Array) -> Array:
        assert self.problem.loss is not None
        return per_path(self.problem.loss(x[: self.measured].T.copy()), x.shape[1], "loss")

    def _step_cost(self, k: int, end: int, x: Array, u: Array) -> Array:
        """The trapezoid rule's term for one end of step `k`."""
        assert self.problem.running_cost is not None
        count, seen = x.shape[1], x[: self.measured].T.copy()
        rate = self.problem.running_cost(self.times[end], seen, np.broadcast_to(u.T, (count, len(u))))
        return per_path(rate, count, "running_cost") * float(self.times[k + 1] - self.times[k]) / 2

    def _jacobian(self, k: int, ends: Array, u: Array, noise: Array, nudges: Array) -> Array:
        """Derivatives (n, n + d, P) of the state after step `k` in the state before it and the control."""
        n, count = ends[0].shape
        inward = np.where(u[:, 0] > (self.problem.low + self.problem.high) / 2, -1, 1)
        shifts = nudges * np.concatenate([np.ones(n), inward])
        moved = _shifted(ends[0], u, np.diag(shifts))
        after = self._step(k, moved[:n], moved[n:], np.tile(noise, len(shifts)))
        return np.asarray((after.reshape(n, -1, count) - ends[1][:, None]) / shifts[:, None])

    def _cost_slopes(
        self,
        nudges: Array,
        totals: Array,
        influence: Influence,
        cost: Callable[[Array, Array], Array],
        x: Array,
        u: Array,
    ) -> Array:
        """The objective's slopes (n + d, P) through one term of the paths' `totals`, times P."""
        n, size = len(x), len(nudges)
        across = _COST_NUDGE * x.std(1) + nudges[:n]
        up = np.concatenate([across, np.clip(self.problem.high - u, 0, 100 * nudges[n:])])
        down = np.concatenate([across, np.clip(u - self.problem.low, 0, 100 * nudges[n:])])
        moved = _shifted(x, u[:, None], np.hstack([np.zeros((size, 1)), np.diag(up), -np.diag(down)]))
        values = cost(moved[:n], moved[n:]).reshape(1 + 2 * size, -1)
        effects = influence(totals + (values[1:] - values[0]))
        slopes = (effects[:size] - effects[size:]) / (up + down)[:, None]
        return np.where(np.isfinite(slopes), slopes, 0)  # a nudge may leave the cost's domain


def _blown_up(values: Array) -> bool:
    return not (np.abs(values) < 1e100).all()


def _shifted(x: Array, u: Array, shifts: Array) -> Array:
    """States (n, P) over a control (d, 1 or P), once for each column of `shifts` (n + d, m): (n + d, m P)."""
    point = np.vstack([x, np.broadcast_to(u, (len(u), x.shape[1]))])
    return np.asarray(point[:, None] + shifts[:, :, None]).reshape(len(point), -1)
