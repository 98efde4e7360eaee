"""Choosing the forecasts to judge a model by: a bounded number, each over a horizon that means something."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import evenly
from sdefit.data.controls import Constant
from sdefit.data.experiment import Experiment
from sdefit.model.forecast import WARM_UP
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.pieces import (
    can_forecast,
    grouped,
    individuals,
    is_record,
    size,
    thinned,
    typical_step,
)

_MOST_EXPERIMENTS = 8
_MOST_PIECES = 64
_MOST_INDIVIDUALS = 1000
_SMALL = 200  # rows in an experiment that says little by itself
_MOST_ROWS = 1500  # in one forecast
_FEWEST_ROWS = 10
_DRIVEN_ROWS = 200
_FEWEST_WINDOWS = 4
_SEARCHED_ROWS = 30_000
_MEMORIES = 2  # in one horizon


@dataclass(frozen=True, eq=False)
class Trials:
    """Pieces of `used` of the `given` experiments. Long records are cut into windows of `horizon`."""

    pieces: list[Experiment]
    used: int
    given: int
    horizon: float | None

    @classmethod
    def choose(cls, dynamics: Dynamics, runs: Sequence[Experiment]) -> "Trials":
        groups = grouped(runs)
        chosen = evenly(groups, _MOST_EXPERIMENTS)
        used = len(chosen)
        if len(groups) > used and all(run.tracked and size(run) < _SMALL for g in chosen for run in g):
            pooled = evenly(groups, _MOST_PIECES)
            used = len(pooled)
            chosen = [[replace(run, label=f"{used} short experiments") for group in pooled for run in group]]
        quota, pieces, horizons = _MOST_PIECES // len(chosen), [], []
        for group in chosen:
            members = evenly(group, quota)
            for run in (thinned(member, _MOST_INDIVIDUALS) for member in members):
                parts = windows(dynamics, run, quota // len(members))
                pieces += parts
                horizons += [np.ptp(part.times) for part in parts if 1.5 * size(part) < size(run)]
        if not pieces:
            raise ValueError("runs has nothing to forecast: no complete row is followed by an observation")
        return cls(pieces, used, len(groups), float(np.median(horizons)) if horizons else None)

    def independent(self, memory: float) -> float:
        """About how many independent observations the pieces hold."""
        return sum(
            individuals(run) * float(np.clip(np.ptp(run.times) / (2 * memory), 1, len(run.times) - 1))
            for run in self.pieces
        )


def windows(dynamics: Dynamics, run: Experiment, count: int, *, adjoining: bool = False) -> list[Experiment]:
    """The run whole, or up to `count` windows of it if a forecast from its start would say too little."""
    if not can_forecast(run):
        return []
    if run.tracked:  # paths that share their times with others are padded
        seen = np.flatnonzero((~np.isnan(run.states)).any((0, 2)))
        run = run.piece(rows=slice(seen[0], seen[-1] + 1))
    rows = _window_rows(dynamics, run)
    starts = range(0, len(run.times) - rows, rows)
    count = count if is_record(run) else 1  # a population is cut only to bound the work
    candidates = starts if adjoining or not is_record(run) else evenly(starts, count)
    parts = (run.piece(rows=slice(start, start + rows + 1)) for start in candidates)
    return list(itertools.islice(filter(can_forecast, parts), count))


def _window_rows(dynamics: Dynamics, run: Experiment) -> int:
    steps = len(run.times) - 1
    if not is_record(run):
        return min(steps, _MOST_ROWS)
    memory = dynamics.memory / typical_step([run])
    if not isinstance(run.control, Constant):  # a changing control keeps a free run informative
        return steps if steps <= _MOST_ROWS else int(np.clip(_MEMORIES * memory, _DRIVEN_ROWS, _MOST_ROWS))
    rows = int(np.clip(_MEMORIES * min(memory, _observed_memory(run)), _FEWEST_ROWS, _MOST_ROWS))
    rows += WARM_UP * bool(dynamics.model.n_hidden)
    return steps if steps <= min(_MOST_ROWS, _FEWEST_WINDOWS * rows) else rows


def _observed_memory(run: Experiment) -> float:
    """The rows after which every state's autocorrelation is below 1/e, as a poor model may not know."""
    states = np.ma.masked_invalid(run.states[:, :_SEARCHED_ROWS])
    variance = states.var((0, 1))
    for lag in np.unique(np.geomspace(1, _MOST_ROWS, 25).astype(int)).tolist():
        if _FEWEST_WINDOWS * _MEMORIES * lag > len(run.times):
            break
        apart = ((states[:, lag:] - states[:, :-lag]) ** 2).mean((0, 1))
        if np.ma.filled(apart >= 2 * (1 - 1 / math.e) * variance, False).all():
            return float(lag)
    return np.inf
