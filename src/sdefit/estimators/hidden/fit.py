"""The fit with hidden states and delays, and whether it should replace the one without."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_HIDDEN
from sdefit.compute.progress import announce
from sdefit.data.experiment import Experiment
from sdefit.estimators.hidden.export import as_sde
from sdefit.estimators.hidden.free_runs import CLEARLY, Judged, as_free_run, best_free_run
from sdefit.estimators.hidden.growth import STEPS, linear_models
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.noise import noise_of
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.hidden.one_step import Candidate, best_one_step, by_schwarz, resolved, runs_away
from sdefit.estimators.hidden.rival import Rival, in_a_control
from sdefit.estimators.hidden.signs import foretells, recent_means
from sdefit.estimators.paths.parts import load
from sdefit.estimators.paths.rows import MEMORY, PathRows, variance_inflation
from sdefit.estimators.paths.survey import Survey
from sdefit.estimators.settings import Settings
from sdefit.model.learned import LearnedSDE
from sdefit.terms.protocol import Term

_SEARCH_ROWS, _LAST_ROWS = 5000, 30_000
_DETERMINISTIC = 0.5  # in standard deviations: the largest error at which free runs may be fitted


def fit_hidden(
    paths: PathRows,
    plain: LearnedSDE,
    count: int | None,
    waves: Sequence[Term],
    settings: Settings,
    glitches: Sequence[float],
) -> LearnedSDE | None:
    """With `count` hidden states, or as many as the data needs. Then None means that `plain` is as good."""
    domain, sensors = plain.domain, settings.per_state("sensor_noise", plain.names)
    known = None if sensors is None else sensors / domain.scale[domain.states]
    share = min((4 / (domain.n_states + 2)) ** 2, 1)  # many states make each row dear
    whole = Log.of(_runs(paths.survey, glitches), domain, paths.typical_step).within(int(share * _LAST_ROWS))
    log = whole.within(int(share * _SEARCH_ROWS))
    unforced = [wave for wave in waves if settings.time_dependent is True or not in_a_control(wave, log)]
    rival = Rival(plain, log, len(unforced) < len(waves))
    if (count is None and rival.is_exact) or not (linear := _orders(log, count, known)):
        return None
    best = best_one_step(linear, log, unforced, modulates=settings.diffusion != "constant")
    free = best_free_run(linear, log, unforced) if domain.varies[domain.controls].any() else None
    is_free = bool(
        free and _trusts_free_runs(free, best) and (count is not None or rival.loses_to(free, is_free=True))
    )
    if free and is_free:
        best = free
    elif count is None and not rival.loses_to(best, is_free=False):
        return None
    announce("fitting all the data")
    objective, fit = _polished(best, whole)
    noise = noise_of(objective, fit, free.errors if free and is_free else None, known)
    return as_sde(objective, fit, noise, _noted(plain, is_free=is_free))


def _runs(survey: Survey, glitches: Sequence[float]) -> list[Experiment]:
    """The paths themselves if they are few, else the excerpt; without the rows that held gross errors."""
    runs = (
        [run for group, _ in load(survey.parts[0]) for run in group]
        if len(survey.parts) == 1
        else survey.excerpt
    )
    return [
        replace(run, observations=np.where(np.isin(run.times, glitches)[:, None], np.nan, run.states))
        for run in runs
    ]


def _trusts_free_runs(free: Judged, one_step: Candidate) -> bool:
    """Only for a nearly deterministic plant, and where the fit to one step runs free less well.

    If that fit leaves white innovations it may be the true model, and then no other fit is as efficient.
    """
    error = float(np.exp(np.log(free.errors).mean()))
    if error > _DETERMINISTIC:
        return False
    rival, log, n = as_free_run(one_step), one_step.log, len(one_step.model.sensors)
    read = ~np.isnan(log.values).all(1)
    innovations, variances, _ = one_step.fit.filtered.innovations[:, read, :n]
    errors = (innovations / np.sqrt(variances)).T
    is_white = variance_inflation(errors).max() < MEMORY
    if rival and rival.score < free.score + CLEARLY * is_white:
        return False
    # In a closed loop a free run learns some of the controller: of an unstable plant's, all of it.
    controls = log.controls(0 * one_step.model.delays)[:, read]
    known = np.vstack([np.ones(len(innovations)), recent_means(controls), np.roll(controls, 2, axis=1)])
    answers = error > _DETERMINISTIC / 10 and foretells(recent_means(np.nan_to_num(errors)), controls, known)
    return not (is_white and (answers or runs_away(one_step.fit, log)))


def _noted(plain: LearnedSDE, *, is_free: bool) -> LearnedSDE:
    horizon = (
        "free runs, which foretold held-out readings better; the diffusion includes the drift's misfit"
        if is_free
        else "one step"
    )
    decisions = plain.record.decisions | {"likelihood": "extended Kalman filter", "horizon": horizon}
    decisions.pop("time", None)  # that was about the plain model's terms
    return replace(plain, record=replace(plain.record, decisions=decisions))


def _orders(log: Log, count: int | None, sensors: Array | None) -> list[Candidate]:
    """Linear models of the likeliest order and the orders beside it, which nonlinear terms may favour."""
    found: list[Candidate] = []
    for objective, fit in linear_models(log, MAX_HIDDEN if count is None else count, sensors):
        announce("counting the hidden states")
        found.append(by_schwarz(objective, fit))
        best = int(np.argmin([candidate.score for candidate in found]))
        if count is None and len(found) > max(best + 1, min(best + 2, 3)):
            break
    if count is not None or not found:
        return found[-1:]
    top = min(best + 1, 3) if best else 0
    return [candidate for k, candidate in enumerate(found) if top - 2 <= k <= top or k == best]


def _polished(best: Candidate, whole: Log) -> tuple[OneStep, Fit]:
    """On all the rows and shorter steps, and without the delays that chance could explain."""
    objective, fit = best.objective, best.fit
    log = resolved(whole, best.model, 2)
    larger = objective.on(log)
    states = np.column_stack([np.interp(log.clock, objective.log.clock, x) for x in fit.filtered.means[0].T])
    if start := larger.fit(fit.model, states) or larger.fit(fit.model):
        objective, fit = larger, larger.improve(start, STEPS // 2)
    delays = fit.model.delays
    for j in np.flatnonzero(delays):
        others = np.arange(len(delays)) != j
        without = replace(objective, learns_delays=objective.learns_delays & others)
        if start := without.fit(replace(fit.model, delays=fit.model.delays * others), fit.filtered.means[0]):
            trial = without.improve(start, STEPS // 4)
            if trial.loss < fit.loss + np.log(objective.independent) / 2:
                objective, fit = without, trial
    return objective, fit
