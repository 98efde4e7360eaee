"""`sdefit plan`."""

from typing import Annotated

import numpy as np
from cyclopts import Parameter

from sdefit.cli.arguments import (
    NO_START,
    Bounds,
    ControlOutput,
    ControlTimes,
    Count,
    ModelFile,
    Start,
)
from sdefit.cli.outputs import write_control
from sdefit.cli.scenario import Scenario
from sdefit.cli.terminal import progress, say
from sdefit.cli.values import numbers, parse_bounds
from sdefit.compute.arrays import Array, as_floats, spaced
from sdefit.compute.text import aligned
from sdefit.decisions import planning
from sdefit.decisions.measures import RiskName
from sdefit.model.hidden import load
from sdefit.model.learned import LearnedSDE

_PRINTED_TIMES = 11


def plan(
    model: ModelFile,
    /,
    *,
    start: Start = NO_START,
    target: Annotated[str, Parameter(allow_leading_hyphen=True)],
    bounds: Bounds = None,
    times: ControlTimes = None,
    scale: str | None = None,
    track: bool = False,
    effort: float = 0.0,
    risk_weight: float = 1.0,
    risk: RiskName = "cvar",
    tail: float = 0.05,
    output: ControlOutput = None,
    paths: Count | None = None,
) -> None:
    """Find the control that best brings the state to a target, allowing for risk.

    The cost is the squared distance from the target at the last time, with each state divided by its scale.

    Parameters
    ----------
    target
        A value for each state, as in 9,0. An underscore leaves a state free, as in 9,_.
    scale
        The miss in each state that costs 1. By default its standard deviation in the training data.
    track
        Average the distance over the whole time, so that the state arrives early and stays.
    effort
        What it costs to hold a control at its largest allowed size throughout. Effort is quadratic.
    risk_weight
        The objective is the mean cost plus this times the risk.
    risk
        The measure of risk.
    tail
        The share of worst outcomes that the CVaR and the value at risk are about.
    paths
        How many paths the search uses. By default 2,000, or more for a thin tail.
    """
    learned = load(model)
    scenario = Scenario(learned, start, times)
    scenario.check_files(model, output)
    if not 0 <= effort < np.inf:
        raise ValueError(f"--effort must be zero or positive, and finite, not {effort}")
    low, high = parse_bounds(bounds, learned)
    goal, weights = _goal(target, scale, learned)
    largest = np.maximum(np.abs(low), np.abs(high)) + 1e-300

    def distance(x: Array) -> Array:
        return np.asarray((x - goal) ** 2 @ weights)

    def running_cost(t: float, x: Array, u: Array) -> Array:
        return np.asarray((track * distance(x) + effort * ((u / largest) ** 2).sum(1)) / np.ptp(grid))

    with progress("reading"):
        states, grid = scenario.without_control()
        best = planning.plan(
            learned,
            states,
            grid,
            loss=None if track else distance,
            running_cost=running_cost if track or effort else None,
            bounds=(low, high),
            risk_weight=risk_weight,
            risk=risk,
            tail=tail,
            n_paths=paths,
            rng=start.seed,
        )
    scenario.describe()
    _show(best, learned)
    if output:
        write_control(best.control, learned.names, output)
        say(f"saved to {output}")


def _goal(target: str, scale: str | None, model: LearnedSDE) -> tuple[Array, Array]:
    """The target state, and the weight of each state's squared miss."""
    names, items = model.names.state, target.split(",")
    wanted = np.array([item.strip() != "_" for item in items])
    goal = numbers(",".join(np.where(wanted, items, "0")))
    if goal is None or len(goal) != len(names) or not wanted.any():
        raise ValueError(
            f"--target must be a number, or _ for free, for each of {', '.join(names)}; not {target!r}"
        )
    sizes = (
        model.domain.scale[model.domain.states][: len(names)]
        if scale is None
        else np.array(numbers(scale) or [])
    )
    if len(sizes) not in (1, len(names)) or not ((sizes > 0) & (sizes < np.inf)).all():
        raise ValueError(f"--scale must be a positive number, once or for each of {', '.join(names)}")
    return as_floats(goal, "--target"), wanted / sizes**2


def _show(best: planning.Plan, model: LearnedSDE) -> None:
    names, forecast = model.names, best.assessment.forecast
    times = best.control.times[spaced(len(best.control.times), _PRINTED_TIMES)]
    states = forecast.states[:, np.searchsorted(forecast.times, times)].swapaxes(0, 1)
    rows = [[names.time, *names.control, *(f"{name} (mean ± std)" for name in names.state)]]
    for t, u, x in zip(times, best.control(times), states, strict=True):
        spreads = map("{:.4g} ± {:.2g}".format, x.mean(0), x.std(0))
        rows.append([f"{t:.10g}", *(f"{value:.4g}" for value in u), *spreads])
    say(aligned(rows))
    say(best)
