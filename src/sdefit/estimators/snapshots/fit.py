"""The fit to snapshots: the search on weak rows, and a check of its outcomes by their forecasts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from sdefit.compute.parallel import map_blocks
from sdefit.data.domain import TIME
from sdefit.estimators.rounds import Outcome
from sdefit.estimators.search import FEW_INDIVIDUALS, Search
from sdefit.estimators.snapshots.rows import WeakRows

_NEAR_FLOOR = 1.2  # of the error that sampling alone gives


def checked_by_snapshots(search: Search, history: list[Outcome], snapshots: WeakRows) -> Outcome:
    """Rows hold only where the data is, so a model can fit them and still send paths astray."""
    trials, rows = snapshots.forecasts(), search.rows
    floor = float(np.mean([trial.floor for trial in trials]))

    @cache
    def error(outcome: Outcome) -> float:
        return float(np.mean(list(map_blocks(lambda trial: trial.error(outcome.model), trials))))

    outcome = _best_forecaster(search, history, error, floor)
    # With few rows, the first pilots' misfit can pass for noise, and then no term seems to be needed.
    if rows.count >= FEW_INDIVIDUALS or error(outcome) < _NEAR_FLOOR * floor:
        return outcome
    strict = Search(search.rounds.with_rows(replace(rows, snapshots=snapshots.with_sampling_noise_only())))
    start = replace(strict.linear(), decisions=history[0].decisions)
    other = _best_forecaster(strict, strict.from_linear(start), error, floor)
    other = other.noting("snapshots' noise", "sampling noise alone, which gave the better forecasts")
    return other if error(other) < 0.85 * error(outcome) else outcome


def _best_forecaster(
    search: Search, history: list[Outcome], error: Callable[[Outcome], float], floor: float
) -> Outcome:
    (linear, *earlier, last), small = history, search.rows.count < FEW_INDIVIDUALS
    if search.settings.pins_terms or last.is_affine:
        return last
    if small and last.model.drift_field.inputs[:, TIME].any():  # time may stand in for an input
        earlier.append(search.linear_with_every_input(linear))
    elif error(last) < floor * (0.7 if small else 1):
        return last
    # A linear model is worth a slightly larger error, since it holds under other controls too.
    errors = [error(candidate) * (0.8 if candidate.is_affine else 1) for candidate in earlier]
    best = earlier[int(np.argmin(errors))].noting(
        "terms", "a simpler model's, which forecast the data better"
    )
    return best if min(errors) < 0.9 * error(last) else last
