"""The two ways to judge a candidate: its held-out residual, which is cheap, and its held-out forecasts."""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from sdefit.compute.arrays import evenly
from sdefit.data.domain import TIME
from sdefit.estimators.snapshots.forecasts import Forecast
from sdefit.estimators.strong.matching import Candidate, Matching, Unknowns
from sdefit.estimators.strong.points import Points
from sdefit.estimators.strong.rows import strong_equations
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.model.learned import LearnedSDE
from sdefit.regression.equations import NormalEquations

_FOLDS, _FEWEST_TO_HOLD_OUT = 3, 5
_TIME_BLOCKS = 50  # with few experiments, stretches of time are held out instead
_PATIENCE = 2  # ridges that are tried beyond the best
_FORECASTS, _PATHS = 6, 1800  # experiments, and the paths that they share


class Trials:
    """Judges candidates on three folds of a matching problem."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        count = len(matching.clouds)
        self.holds_out_experiments = count >= _FEWEST_TO_HOLD_OUT
        tested = evenly(range(count), _FORECASTS)
        n_paths = _PATHS // len(tested)
        self.forecasts = {
            i: Forecast.of(c.times, c.states, c.run.control, n_paths)
            for i, c in enumerate(matching.clouds)
            if i in tested
        }
        order = [*tested, *(i for i in range(count) if i not in tested)]
        self.fold_of = np.argsort(order) % _FOLDS
        self.points = cache(matching.points)
        self._folds = lru_cache(4)(self._build_folds)

    def best_ridge(self, candidate: Candidate, ridges: list[float]) -> tuple[float, Candidate]:
        """The candidate with the best of the falling `ridges`, after its held-out residual."""
        unknowns, folds = self._folds(candidate.bandwidths, candidate.length_scales, candidate.diffusion)
        reduced = [unknowns.reduced(fold) for fold in folds]
        splits = [(_without(reduced, k), held) for k, held in enumerate(reduced)]
        residuals: list[float] = []
        for ridge in ridges:
            residuals.append(sum(_residual(rest, held, ridge) for rest, held in splits))
            if (best := int(np.argmin(residuals))) < len(residuals) - _PATIENCE:
                break
        return residuals[best], replace(candidate, ridge=ridges[best])

    def forecast_error(self, candidate: Candidate, to_beat: float = np.inf) -> float:
        """The mean law distance. It is infinite once it is sure to exceed `to_beat`.

        With enough experiments, each is forecast by a model that has not seen it.
        """
        unknowns, folds = self._folds(candidate.bandwidths, candidate.length_scales, candidate.diffusion)

        @cache
        def model(left_out: int | None) -> LearnedSDE:
            weights = self.matching.solve_softly(candidate, unknowns, _without(folds, left_out))
            return self.matching.model(candidate, unknowns, weights)

        error = 0.0
        for i, forecast in self.forecasts.items():
            fold = int(self.fold_of[i]) if self.holds_out_experiments else None
            error += forecast.error(model(fold)) / len(self.forecasts)
            if error >= to_beat:
                return np.inf
        return error

    def training_error(self, model: LearnedSDE) -> float:
        return float(np.mean([forecast.error(model) for forecast in self.forecasts.values()]))

    def _build_folds(
        self, bandwidths: Bandwidths, length_scales: tuple[float, ...], diffusion: str
    ) -> tuple[Unknowns, list[NormalEquations]]:
        unknowns = self.matching.unknowns(length_scales, diffusion)
        folds = self._split(self.points(bandwidths))
        return unknowns, [strong_equations(unknowns.layout, fold, self.matching.executor) for fold in folds]

    def _split(self, points: list[Points]) -> list[list[Points]]:
        if self.holds_out_experiments:
            return [[points[i] for i in np.flatnonzero(self.fold_of == k)] for k in range(_FOLDS)]
        ranks = [np.unique(part.z[TIME], return_inverse=True)[1] for part in points]
        blocks = [rank // -(-(rank.max(initial=0) + 1) // _TIME_BLOCKS) for rank in ranks]
        return [
            [part[b % _FOLDS == k] for part, b in zip(points, blocks, strict=True)] for k in range(_FOLDS)
        ]


def _residual(fitted: NormalEquations, held: NormalEquations, ridge: float) -> float:
    """The squared residual on the `held` rows, up to a constant that the density fixes."""
    penalised = fitted.gram.copy()
    penalised[np.diag_indices_from(penalised)] += fitted.count * ridge
    try:
        factor = cho_factor(penalised.T, lower=True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:  # the ridge is below the rounding error
        return np.inf
    v = cho_solve(factor, fitted.moment, check_finite=False)
    return float(v @ (held.gram @ v - 2 * held.moment))


def _without(folds: list[NormalEquations], left_out: int | None) -> NormalEquations:
    first, *others = (fold for k, fold in enumerate(folds) if k != left_out)
    return sum(others, first)
