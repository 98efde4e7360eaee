"""The times at which a control may change, and those at which a search steps."""

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_times, spaced
from sdefit.data.controls import Constant, OpenLoop, Sampled, snap
from sdefit.model.starts import Start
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


class Schedule:
    """Steps no longer than `longest`, in each of which one value acts of a control held between `knots`.

    Attributes
    ----------
    times : (steps + 1,)
    pieces : (steps,), the piece that is being sent
    sources : (steps, d), the piece that acts on each channel, or −1 while the history's control still does
    """

    def __init__(self, start: Start, knots: Array, longest: float, n_controls: int) -> None:
        delays = np.resize(start.model.delays, n_controls)
        earlier = start.acting(Constant(np.zeros(n_controls)), knots)
        felt = snap(np.add.outer(knots[:-1], delays).ravel(), knots, 1e-9 * float(np.ptp(knots)))
        self.times = subdivide(np.union1d(knots, felt[felt < knots[-1]]), longest)
        middles = (self.times[:-1] + self.times[1:]) / 2
        self.pieces = np.searchsorted(knots, middles) - 1
        self.sources = np.maximum(np.searchsorted(knots, middles[:, None] - delays) - 1, -bool(start.past))
        assert isinstance(earlier, OpenLoop)
        self._earlier = earlier.step_means(self.times).transpose(1, 2, 0)
        self._channels = np.arange(n_controls)

    def acting(self, controls: Array, step: int) -> Array:
        """Values (..., d, 1 or P) during one step, of `controls` (..., pieces, d)."""
        sources = self.sources[step]
        return np.where(
            sources[:, None] < 0, self._earlier[step], controls[..., sources, self._channels, None]
        )


def search_step(start: Start, control: Sampled) -> float:
    """How long a step may be, for paths from `start` under controls like this one."""
    stops = np.linspace(control.times[0], control.times[-1], 21)
    try:
        batch = Batch(start.model.full, start.states[:_PILOT_PATHS], control, np.random.SeedSequence(0))
        return _LONGER_STEPS * natural_step(batch, np.union1d(stops, control.breaks(stops)))
    except DivergenceError:  # under this control; another may hold the system
        return float(stops[-1] - stops[0]) / 100
