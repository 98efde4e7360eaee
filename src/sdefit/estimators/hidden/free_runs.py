"""The state-space model whose free runs are best, by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import map_blocks
from sdefit.compute.progress import announce
from sdefit.estimators.hidden.growth import STEPS, nonlinear_models, speeds_of, standardised
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import Fit, FreeRun, OneStep
from sdefit.estimators.hidden.one_step import MOST_TERMS, Candidate, count_parameters, resolved, to_grow
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.estimators.paths.rows import variance_inflation
from sdefit.terms.protocol import Term

CLEARLY = 0.15  # the share by which a free-run fit must beat one that may be the true model
_PATIENCE, _PROGRESS = 3, 0.05  # growth ends where this many terms lower the error by less than this share
_RIVALS = 3  # recipes that are tried on the second fold
_INFLATION = 5.0  # readings whose errors in a free run usually count as one; at most twice as many do
_ERROR = 0.3  # in standard deviations: the first guess of a free run's error


@dataclass(frozen=True, eq=False)
class Judged(Candidate):
    """A fit, and the `errors` (n,) of its free runs where the readings were held out."""

    errors: Array


class Recipe(NamedTuple):
    """A linear model to start from, and whether monomials are among the terms to add."""

    start: Candidate
    polynomials: bool


def best_free_run(linear: Sequence[Candidate], log: Log, waves: Sequence[Term]) -> Judged | None:
    """Choose a recipe and a number of terms on two held-out quarters, then follow it on the whole record."""

    def on_fold(task: tuple[Recipe, int]) -> list[Judged]:
        recipe, fold = task
        whole = replace(resolved(log, recipe.start.model), fold=fold)
        most = MOST_TERMS if recipe.start in to_grow(linear) else 0
        objective, fits = _grown(recipe, whole.without(whole.held_out), waves, fold, most)
        return [_judged(objective, fit, whole, _INFLATION / 2) for fit in fits]

    recipes = [Recipe(start, True) for start in linear] + [Recipe(start, False) for start in to_grow(linear)]
    first = {}
    for done, (recipe, path) in enumerate(
        zip(recipes, map_blocks(on_fold, [(r, 0) for r in recipes]), strict=True)
    ):
        announce("fitting free runs", done / (len(recipes) + 2 * _RIVALS))
        first[recipe] = path
    rivals = sorted(filter(first.get, recipes), key=lambda r: min(step.score for step in first[r]))[:_RIVALS]
    options = [
        (recipe, size, [path[min(size, len(path) - 1)] for path in (first[recipe], second) if path])
        for recipe, second in zip(rivals, map_blocks(on_fold, [(r, 1) for r in rivals]), strict=True)
        for size in range(max(len(first[recipe]), len(second)))
    ]
    if not options:
        return None
    recipe, size, folds = min(options, key=lambda option: np.mean([fold.score for fold in option[2]]))
    whole = resolved(log, recipe.start.model)

    def on_whole(source: Judged | int) -> Judged | None:
        """A fold's model with all the rows, or one that is grown anew from this seed."""
        if isinstance(source, int):
            objective, fits = _grown(recipe, whole, waves, source, size)
            return _judged(objective, fits[-1], whole, _INFLATION) if fits else None
        larger = source.objective.on(whole)
        fit = larger.fit(source.model, source.fit.filtered.means[0])
        return _judged(larger, larger.settled(larger.improve(fit, STEPS)), whole, _INFLATION) if fit else None

    announce("fitting free runs", 1 - _RIVALS / (len(recipes) + 2 * _RIVALS))
    sources: list[Judged | int] = [*((0, 2) if size else ()), *folds]
    best = min(filter(None, map_blocks(on_whole, sources)), key=lambda fit: fit.score, default=None)
    return replace(best, errors=np.exp(np.log([fold.errors for fold in folds]).mean(0))) if best else None


def as_free_run(candidate: Candidate) -> Judged | None:
    """A model that was fitted one step ahead, scored as the best of the free runs is."""
    objective = FreeRun(candidate.log, candidate.objective.speeds)
    fit = objective.fit(_quiet(candidate.model), candidate.fit.filtered.means[0])
    return _judged(objective, objective.settled(fit), candidate.log, _INFLATION) if fit else None


def _grown(
    recipe: Recipe, log: Log, waves: Sequence[Term], seed: int, most: int
) -> tuple[FreeRun, list[Fit]]:
    """The linear fit to free runs, and those with one more term each."""
    model = recipe.start.model
    objective = FreeRun(log, np.ones(model.order), count=log.count)
    if not (fit := objective.fit(_quiet(model))):
        return objective, []
    if not (fit := objective.fit(standardised(objective.improve(objective.settled(fit), STEPS)))):
        return objective, []
    inflation = variance_inflation(fit.filtered.innovations[0, :, : len(model.sensors)].T).max()
    objective = replace(objective, speeds=speeds_of(fit), count=log.count / min(inflation, 2 * _INFLATION))
    fits = [objective.settled(fit)]
    for fit in islice(
        nonlinear_models(objective, fits[0], waves, seed, polynomials=recipe.polynomials), most
    ):
        fits.append(fit)
        if (
            len(fits) > _PATIENCE
            and np.log(fits[-1 - _PATIENCE].model.sensors / fit.model.sensors).mean() < _PROGRESS
        ):
            break
    return objective, fits


def _judged(objective: OneStep, fit: Fit, whole: Log, cost: float) -> Judged:
    """By the geometric mean of one long run's error on the held-out blocks, and that of fresh starts.

    In one long run, an undamped hidden state can keep time with a repeated signal, as a clock would. Rows
    that the fit has seen flatter it, so each parameter has a `cost` in readings, as in Akaike's criterion.
    """
    log, later = whole.restarted
    fresh = objective.on(log.without(later)).fit(fit.model, fit.filtered.means[0])
    anew = rms_errors(log, fresh.filtered.means[1], later) if fresh else 1.0
    errors = np.sqrt(rms_errors(whole, fit.filtered.means[1], whole.held_out) * anew)
    return Judged(
        objective, fit, np.log(errors).mean() + cost * count_parameters(fit.model) / whole.count, errors
    )


def rms_errors(log: Log, forecasts: Array, mask: Array) -> Array:
    """The root mean square error (n,) of `forecasts` (K, N) at the nodes in `mask`."""
    errors = (log.values - forecasts[:, : log.values.shape[1]])[mask[:, 0]]
    return np.asarray(np.sqrt(np.nansum(errors**2, axis=0) / np.isfinite(errors).sum(0).clip(1)) + 1e-12)


def _quiet(model: StateSpace) -> StateSpace:
    """With no diffusion, its filter only finds where a run starts."""
    sensors = np.full(len(model.sensors), _ERROR)
    return replace(model, noise=0 * model.noise, modulation=model.modulation[:0], sensors=sensors)
