"""The times at which a control may change, and those at which a search steps."""

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_times, spaced
from sdefit.data.controls import Sampled
from sdefit.model.sde import SDE
from sdefit.model.stepping import Batch, DivergenceError, natural_step

_MOST_PIECES = 100
_PILOT_PATHS = 64  # paths that find the step
_LONGER_STEPS = 2.5  # than the simulator's: an optimum is far less sensitive than the objective's value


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


def search_knots(times: Array, pieces: int = _MOST_PIECES) -> Array:
    """Some of `times`, evenly spread, with at most `pieces` intervals between them."""
    return np.asarray(times[spaced(len(times), pieces + 1)])


def steps_between(knots: Array, longest: float) -> tuple[Array, Array]:
    """The ends of steps that are no longer than `longest`, and the piece between `knots` that each is in."""
    times = subdivide(knots, longest)
    return times, np.searchsorted(knots, times[:-1], side="right") - 1


def search_step(model: SDE, starts: Array, control: Sampled) -> float:
    """How long a step may be, for paths from `starts` under controls like this one."""
    stops = np.linspace(control.times[0], control.times[-1], 21)
    try:
        batch = Batch(model, starts[:_PILOT_PATHS], control, np.random.SeedSequence(0))
        return _LONGER_STEPS * natural_step(batch, np.union1d(stops, control.breaks(stops)))
    except DivergenceError:  # under this control; another may hold the system
        return float(stops[-1] - stops[0]) / 100
