"""Risk-averse optimal control (Eq. 33): the open-loop control with the lowest mean cost plus risk."""

import heapq
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, Seed, check_choice, check_count
from sdefit.compute.parallel import serial_blas
from sdefit.compute.progress import announce
from sdefit.data.controls import Sampled
from sdefit.data.experiment import Experiment
from sdefit.decisions.assessment import Assessment, Loss, RunningCost, assess, checked_horizon
from sdefit.decisions.grids import search_knots, search_step
from sdefit.decisions.measures import MEASURES, Estimate, RiskName, check_tail
from sdefit.decisions.reach import as_bounds, beyond_data
from sdefit.decisions.rollout import Problem, Rollout, Trial
from sdefit.model.sde import SDE, check_model, warn_outside
from sdefit.model.starts import Origin, Start, begin

_ROUGH_PIECES, _ROUGH_STEPS = 10, 20
_CANDIDATES, _CONTENDERS = 32, 3
_PATHS_IN_TAIL = 100
_FRESH_PATHS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A control, and how it fares on noise that the search never saw.

    Attributes
    ----------
    control : Sampled
    objective : Estimate
        The expected cost plus `risk_weight` times the risk.
    assessment : Assessment
        The cost's mean, variance, value at risk and CVaR, and the paths behind them.
    outside_data : tuple of str
        Each way in which the plan leaves the region that the training data covers.
    """

    control: Sampled
    objective: Estimate
    assessment: Assessment
    outside_data: tuple[str, ...]

    def __repr__(self) -> str:
        cautions = [f"outside the data: {finding}" for finding in self.outside_data]
        return "\n".join([f"objective on fresh noise: {self.objective}", repr(self.assessment), *cautions])


def plan(
    model: SDE,
    x0: Origin,
    times: ArrayLike,
    *,
    loss: Loss | None = None,
    running_cost: RunningCost | None = None,
    bounds: tuple[ArrayLike, ArrayLike],
    risk_weight: float = 1.0,
    risk: RiskName = "cvar",
    tail: float = 0.05,
    n_paths: int | None = None,
    rng: Seed = None,
) -> Plan:
    """Minimise `E[C] + risk_weight · risk(C)`, where `C = loss(X(T)) + ∫ running_cost(t, X, u) dt`.

    The search starts from several controls and finds a local optimum. It warns if the plan leaves the
    region that the training data covers.

    Parameters
    ----------
    x0 : (n,), (Q, n) or an Experiment
        One state, samples of the initial law, or a history that ends at `times[0]`.
    times : (M,)
        The control is held between them. Beyond 100 intervals, neighbours share a value.
    loss : `final states (P, n) -> (P,)`
    running_cost : `(t, x (P, n), u (P, d)) -> (P,)`
    bounds : (low, high)
        Each is a number, or has one for each control channel.
    risk : "cvar", "value_at_risk" or "variance"
    tail : the share of worst outcomes that the value at risk and the CVaR are about
    n_paths : int, optional
        The paths that the search uses: by default 2,000, or up to 10,000 to put 100 in the tail.
    """
    grid, generator = checked_horizon(times, loss, running_cost), np.random.default_rng(rng)
    check_model(model)
    check_tail(tail)
    check_choice("risk", risk, tuple(MEASURES))
    if not 0 <= risk_weight < np.inf:
        raise ValueError(f"risk_weight must be zero or positive, and finite, not {risk_weight}")
    count = int(np.clip(_PATHS_IN_TAIL / tail, 2000, 10_000)) if n_paths is None else n_paths
    check_count("n_paths", count, 2)
    problem = Problem(model, loss, running_cost, *as_bounds(bounds, model), risk, risk_weight, tail)
    start = begin(model, x0, grid, None, count // 2, generator)
    with serial_blas(), np.errstate(all="ignore"):  # trial controls may blow up; the last one is checked
        best = _search(problem, start[generator.permutation(count // 2)], grid, generator)

    announce("checking the plan on fresh noise")
    control = Sampled(grid, best.step_means(grid)[0].clip(problem.low, problem.high))
    if model.n_hidden and not isinstance(x0, Experiment):  # or the plan's first value would choose them
        x0 = begin(model, x0, grid, None, _FRESH_PATHS, generator).states
    fresh = assess(
        model,
        x0,
        grid,
        loss=loss,
        running_cost=running_cost,
        control=control,
        tail=tail,
        n_paths=_FRESH_PATHS,
        rng=generator,
        warn=False,
    )
    measured: Estimate = getattr(fresh, risk)
    error = np.inf if risk_weight and np.isinf(measured.error) else problem.error(fresh.costs)
    objective = Estimate(fresh.mean.value + risk_weight * measured.value, error)
    findings = beyond_data(model, fresh.forecast)
    warn_outside(findings, "the plan")
    return Plan(control, objective, fresh, tuple(findings))


def _search(problem: Problem, start: Start, times: Array, rng: np.random.Generator) -> Sampled:
    """Descend from several controls with few pieces, steps and paths, then refine the best."""
    middle = Sampled(times[[0, -1]], [(problem.low + problem.high) / 2])
    step = search_step(start, middle)
    step = np.clip(np.ptp(times) / _ROUGH_STEPS, step, 2 * step)
    few = start[np.arange(len(start.states))[: max(len(start.states) // 6, 64)]]
    rough = Rollout(problem, few, search_knots(times, _ROUGH_PIECES), step, rng)
    trials, found = map(rough.run, _candidates(problem, rough.knots, rng)), []
    for i, trial in enumerate(heapq.nsmallest(_CONTENDERS, trials, key=lambda trial: trial.value)):
        announce("searching for a plan", i / _CONTENDERS)
        found.append(_descend(rough, trial, 30))
    contenders = [Sampled(rough.knots, controls) for _, controls in sorted(found, key=lambda pair: pair[0])]

    announce("refining the plan")
    step = search_step(start, contenders[0])
    fine = Rollout(problem, start, search_knots(times), step, rng)
    trials = map(fine.run, (control.step_means(fine.knots)[0] for control in contenders))
    return Sampled(fine.knots, _descend(fine, min(trials, key=lambda trial: trial.value), 60)[1])


def _candidates(problem: Problem, knots: Array, rng: np.random.Generator) -> Array:
    """The middle of the bounds, and slow waves about it of all sizes: (candidates, pieces, d)."""
    phase = np.pi * ((knots[:-1] + knots[1:]) / 2 - knots[0]) / (knots[-1] - knots[0])
    weights = rng.normal(size=(_CANDIDATES // 2, 3, len(problem.low)))
    waves = np.cos(np.outer(phase, range(3))) @ (weights * np.linspace(0, 0.4, len(weights))[:, None, None])
    shares = np.clip(0.5 + np.concatenate([waves, -waves[1:]]), 0, 1)
    return np.asarray(problem.low + shares * (problem.high - problem.low))


def _descend(rollout: Rollout, start: Trial, evaluations: int) -> tuple[float, Array]:
    """The lowest value that L-BFGS-B meets, and its controls, in units in which the first step is modest.

    It stops once its gains are lost in the objective's own sampling error.
    """
    from scipy.optimize import minimize

    low, high = rollout.problem.low, rollout.problem.high
    best, history, slope = start.controls, [start.value], rollout.gradient(start)
    lengths = np.diff(rollout.knots)[:, None]
    extent = np.sqrt(lengths / lengths.sum()) * np.ones_like(best)
    unit = (high - low) / extent
    size = 10 * float(np.linalg.norm(slope * unit))
    if not 0 < size < np.inf:
        return start.value, best
    blur = rollout.problem.error(start.costs)

    def scaled(point: Array) -> tuple[float, Array]:
        nonlocal best
        controls = np.clip(start.controls + point.reshape(unit.shape) * unit, low, high)
        trial = rollout.run(controls) if point.any() else start
        if trial.value < history[-1]:
            best = controls
        history.append(min(trial.value, history[-1]))
        worthwhile = max(blur / 20, 1e-4 * min(abs(history[-1]), start.value - history[-1]))
        if len(history) > evaluations or (len(history) > 5 and history[-5] - history[-1] < worthwhile):
            raise StopIteration
        gradient = slope if trial is start else rollout.gradient(trial)
        return min((trial.value - start.value) / size, 1e3), (gradient * unit).ravel() / size

    below = ((low - start.controls) / np.where(unit > 0, unit, 1)).ravel()
    limits = list(zip(below, below + (extent * (unit > 0)).ravel(), strict=True))
    with suppress(StopIteration):
        options: Any = {"ftol": 0, "gtol": 1e-9, "maxls": 10, "maxcor": 30}
        minimize(scaled, np.zeros(unit.size), jac=True, method="L-BFGS-B", bounds=limits, options=options)
    return history[-1], best
