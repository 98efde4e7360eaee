"""Plots of a model. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes

from sdefit.compute.arrays import Seed
from sdefit.data.domain import state_input
from sdefit.data.experiment import Experiment, as_experiments
from sdefit.model.sde import SDE
from sdefit.reporting.axes import axes_or_new, index_of, legend
from sdefit.reporting.curves import Coefficient, draw_flow, draw_memory
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.fans import Fan
from sdefit.reporting.residuals import Residuals

__all__ = ["diffusion", "diffusion_map", "distribution", "drift", "flow", "forecast", "memory"]

Column: TypeAlias = int | str
Runs: TypeAlias = Experiment | Iterable[Experiment]


def forecast(
    model: SDE,
    run: Runs,
    state: Column = 0,
    *,
    uncertainty: bool = False,
    rng: Seed = 0,
    ax: Axes | None = None,
) -> Axes:
    """The median and the central 50% and 90% of a forecast from the run's start, under the data.

    Of a few paths, one is shown. On a long record, the forecast restarts whenever it has forgotten its start.
    """
    fan, index = _fan(model, run, state, rng, uncertainty)
    fan.draw(ax := axes_or_new(ax), index)
    legend(ax)
    return ax


def distribution(
    model: SDE,
    run: Runs,
    state: Column = 0,
    *,
    uncertainty: bool = False,
    rng: Seed = 0,
    ax: Axes | None = None,
) -> Axes:
    """Histograms of the forecast and the data at the run's last time or, for a single path, at any time."""
    fan, index = _fan(model, run, state, rng, uncertainty)
    fan.draw_distribution(ax := axes_or_new(ax), index)
    return ax


def drift(
    model: SDE,
    state: Column = 0,
    *,
    against: Column | None = None,
    runs: Runs | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One state's drift along an input, with a 90% band, as far as the data reaches.

    Parameters
    ----------
    against : the name of the time, a state or a control, or its position in `(t, x, u)`
        By default the input that matters most. The next gets up to three curves, and the rest are held
        at typical values.
    runs : experiments
        Where the data was. Only a handwritten model needs them.
    """
    dynamics = _dynamics(model, runs)
    return _curves(Coefficient(dynamics, (index_of(state, dynamics.names.state, "state"),)), against, ax)


def diffusion(
    model: SDE,
    state: Column = 0,
    other: Column | None = None,
    *,
    against: Column | None = None,
    runs: Runs | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The entry of `a = σσᵀ` for one state, or for it and an `other`, drawn as by `drift`."""
    return _curves(_entry(_dynamics(model, runs), state, other), against, ax)


def flow(
    model: SDE, states: tuple[Column, Column] = (0, 1), *, runs: Runs | None = None, ax: Axes | None = None
) -> Axes:
    """The drift as arrows in the plane of two states, each the mean over the data in its cell."""
    dynamics = _dynamics(model, runs)
    plane, ax = _plane(dynamics, states), axes_or_new(ax)
    draw_flow(ax, dynamics, plane)
    return ax


def diffusion_map(
    model: SDE,
    state: Column = 0,
    other: Column | None = None,
    *,
    states: tuple[Column, Column] = (0, 1),
    runs: Runs | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An entry of the diffusion as colours in the plane of two states, in the cells that hold data."""
    dynamics = _dynamics(model, runs)
    entry, (across, up), ax = _entry(dynamics, state, other), _plane(dynamics, states), axes_or_new(ax)
    entry.draw_map(ax, (state_input(across), state_input(up)))
    return ax


def memory(model: SDE, runs: Runs, *, ax: Axes | None = None) -> Axes:
    """How well the model's errors over a window predict those over the next, by the window's length.

    Without a hidden state, the curves stay near the shaded band of two standard errors.
    """
    experiments = as_experiments(runs)
    residuals = Residuals.of(Dynamics.of(model, experiments), experiments)
    if not (residuals and residuals.echoes):
        raise ValueError("runs has too few consecutive steps to show memory; pass longer tracked paths")
    draw_memory(ax := axes_or_new(ax), residuals.echoes, residuals.dynamics.measured)
    return ax


def _dynamics(model: SDE, runs: Runs | None) -> Dynamics:
    return Dynamics.of(model, [] if runs is None else as_experiments(runs))


def _fan(model: SDE, run: Runs, state: Column, rng: Seed, uncertainty: bool) -> tuple[Fan, int]:
    runs = as_experiments(run)
    if len(runs) > 1:
        raise ValueError(f"run must be one Experiment, but there are {len(runs)}; pick one, as in runs[0]")
    dynamics = Dynamics.of(model, runs)
    index = index_of(state, dynamics.measured.state, "state")
    return Fan.of(dynamics, runs[0], rng, uncertainty), index


def _entry(dynamics: Dynamics, state: Column, other: Column | None) -> Coefficient:
    row = index_of(state, dynamics.names.state, "state")
    return Coefficient(
        dynamics, (row, row if other is None else index_of(other, dynamics.names.state, "other"))
    )


def _plane(dynamics: Dynamics, states: tuple[Column, Column]) -> tuple[int, int]:
    plane = (
        [index_of(state, dynamics.names.state, "states") for state in states] if np.iterable(states) else []
    )
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"states must name two different states, not {states!r}")
    return plane[0], plane[1]


def _curves(coefficient: Coefficient, against: Column | None, ax: Axes | None) -> Axes:
    along = None if against is None else index_of(against, coefficient.dynamics.names.inputs, "against")
    coefficient.draw(ax := axes_or_new(ax), along)
    return ax
