"""`sdefit plan`."""

from typing import Annotated, TypeAlias

import numpy as np
from cyclopts import Parameter

from sdefit.arrays import Array, as_floats
from sdefit.cli.arguments import NO_LAYOUT, Count, Layout, ModelFile, OptionalOutput, Seed, Values, numbers
from sdefit.cli.outputs import write_control
from sdefit.cli.scenario import check_files, read_start, read_times
from sdefit.cli.terminal import progress, say
from sdefit.decisions import planning
from sdefit.decisions.measures import RiskName
from sdefit.decisions.reach import as_bounds
from sdefit.model.learned import LearnedSDE, load
from sdefit.text import aligned

Required: TypeAlias = Annotated[str, Parameter(allow_leading_hyphen=True)]

_PRINTED_TIMES = 11


def plan(
    model: ModelFile,
    /,
    *,
    x0: Annotated[str, Parameter(name="--x0", allow_leading_hyphen=True)],
    target: Required,
    bounds: Values = None,
    times: Values = None,
    scale: str | None = None,
    track: bool = False,
    effort: float = 0.0,
    risk_weight: float = 1.0,
    risk: RiskName = "cvar",
    tail: float = 0.05,
    output: OptionalOutput = None,
    paths: Count | None = None,
    seed: Seed = 0,
    select: Values = None,
    layout: Layout = NO_LAYOUT,
) -> None:
    """Find the control that best brings the state to a target, allowing for risk.

    The cost is the squared distance from the target at the last time, with each state divided by its scale.

    Parameters
    ----------
    x0
        The initial state, as in 0,1.5; or a table, to start from its first observations.
    target
        A value for each state, as in 9,0. An underscore leaves a state free, as in 9,_.
    bounds
        LOW:HIGH for all controls, or for each, as in -1:1,0:5. By default their range in the training data.
    times
        START:STOP:STEP, or a list. The control is held between them.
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
    output
        A .csv, .tsv or .parquet file for the control, which `sdefit simulate --control` reads.
    paths
        How many paths the search uses. By default 2,000, or more for a thin tail.
    seed
        The same seed gives the same plan.
    select
        Which value of the --experiment column to take from the --x0 table.
    """
    learned = load(model)
    check_files(model, x0, output, select, layout)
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
        start = read_start(x0, learned, layout, select, with_control=False)
        grid = read_times(times, learned, start)
        best = planning.plan(
            learned,
            start.states,
            grid,
            loss=None if track else distance,
            running_cost=running_cost if track or effort else None,
            bounds=(low, high),
            risk_weight=risk_weight,
            risk=risk,
            tail=tail,
            n_paths=paths,
            rng=seed,
        )
    _show(best, learned)
    if output:
        write_control(best.control, learned.names, output)
        say(f"saved to {output}")


def parse_bounds(text: str | None, model: LearnedSDE) -> tuple[Array, Array]:
    """`--bounds`, or else the range of each control in the training data."""
    domain, names = model.domain, model.names.control
    if text is None or not names:
        return as_bounds((domain.low[domain.controls], domain.high[domain.controls]), model)
    pairs = [numbers(item.replace(":", ",")) or [] for item in text.split(",")]
    if len(pairs) not in (1, len(names)) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"--bounds must be LOW:HIGH, once or for each of {', '.join(names)}; not {text!r}")
    low, high = as_floats(pairs, "--bounds").T
    return as_bounds((low, high), model)


def _goal(target: str, scale: str | None, model: LearnedSDE) -> tuple[Array, Array]:
    """The target state, and the weight of each state's squared miss."""
    names, items = model.names.state, target.split(",")
    wanted = np.array([item.strip() != "_" for item in items])
    goal = numbers(",".join(np.where(wanted, items, "0")))
    if goal is None or len(goal) != len(names) or not wanted.any():
        raise ValueError(
            f"--target must be a number, or _ for all but one, for each of {', '.join(names)}; not {target!r}"
        )
    sizes = model.domain.scale[model.domain.states] if scale is None else np.array(numbers(scale) or [])
    if len(sizes) not in (1, len(names)) or not ((sizes > 0) & (sizes < np.inf)).all():
        raise ValueError(f"--scale must be a positive number, once or for each of {', '.join(names)}")
    return as_floats(goal, "--target"), wanted / sizes**2


def _show(best: planning.Plan, model: LearnedSDE) -> None:
    names, forecast = model.names, best.assessment.forecast
    times = best.control.times[
        np.unique(np.linspace(0, len(best.control.times) - 1, _PRINTED_TIMES).astype(int))
    ]
    states = forecast.states[:, np.searchsorted(forecast.times, times)].swapaxes(0, 1)
    rows = [[names.time, *names.control, *(f"{name} (mean ± std)" for name in names.state)]]
    for t, u, x in zip(times, best.control(times), states, strict=True):
        spreads = map("{:.4g} ± {:.2g}".format, x.mean(0), x.std(0))
        rows.append([f"{t:.10g}", *(f"{value:.4g}" for value in u), *spreads])
    say(aligned(rows))
    say(best)
