"""The fit with hidden states and delays, and whether it should replace the one without."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_HIDDEN
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME
from sdefit.data.readings import Readings
from sdefit.estimators.hidden.export import as_sde
from sdefit.estimators.hidden.growth import STEPS, linear_models
from sdefit.estimators.hidden.horizon import (
    Candidate,
    as_free_run,
    best_free_run,
    best_one_step,
    by_schwarz,
    quiet,
    resolved,
    rms_errors,
)
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.noise import noise_of
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.hidden.signs import foretells, noting, recent_means
from sdefit.estimators.paths.parts import load
from sdefit.estimators.paths.rows import PathRows, variance_inflation
from sdefit.model.filtering import Gaussian
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import Observation
from sdefit.terms.protocol import Term

_SEARCH_ROWS, _LAST_ROWS = 5000, 30_000
_DETERMINISTIC = 0.5  # in standard deviations: the largest error at which free runs may be fitted
_CLEARLY = 0.0  # the share by which a free-run fit's held-out error must be less than its rival's
_TIME_HANDICAP = 0.05, 3.0  # a model in time has seen the held-out rows: in log likelihood, and in error


def fit_hidden(
    paths: PathRows, plain: LearnedSDE, count: int | None, waves: Sequence[Term], sensors: Array | None
) -> LearnedSDE | None:
    """With `count` hidden states, or as many as the data needs. Then None means that `plain` is as good."""
    survey, scale = paths.survey, plain.domain.scale[plain.domain.states]
    runs = (
        [run for group, _ in load(survey.parts[0]) for run in group]
        if len(survey.parts) == 1
        else survey.excerpt
    )
    whole = Log.of(runs, plain.domain, paths.typical_step).within(_LAST_ROWS)
    log, known = whole.within(_SEARCH_ROWS), None if sensors is None else sensors / scale
    linear = _orders(log, count, known)
    free = best_free_run(linear, log, waves) if plain.domain.varies[plain.domain.controls].any() else None
    error = np.exp(np.log(free.errors).mean()) if free else np.inf
    one_step = best_one_step(linear, log, waves)
    rival = as_free_run(one_step) if free else None
    trusts_free_runs = free and error < _DETERMINISTIC and not (rival and rival.score < free.score + _CLEARLY)
    best = free if free and trusts_free_runs and not _is_a_noisy_loop(one_step, error) else one_step
    if count is None and not _beats(best, best is free, plain, log):
        return None
    announce("fitting all the data")
    objective, fit = _polished(best, whole)
    errors = best.errors if best is free else None
    return as_sde(
        objective, fit, noise_of(objective, fit, errors, known), _noted(plain, is_free=best is free)
    )


def _noted(plain: LearnedSDE, *, is_free: bool) -> LearnedSDE:
    horizon = (
        "free runs, which foretold held-out readings better; the diffusion includes the drift's misfit"
        if is_free
        else "one step"
    )
    return noting(noting(plain, "likelihood", "extended Kalman filter"), "horizon", horizon)


def _orders(log: Log, count: int | None, sensors: Array | None) -> list[Candidate]:
    """Linear models of the likeliest order and the orders beside it, which nonlinear terms may favour."""
    found: list[Candidate] = []
    for objective, fit in linear_models(log, MAX_HIDDEN if count is None else count, sensors):
        announce("counting the hidden states")
        found.append(by_schwarz(objective, fit))
        best = int(np.argmin([candidate.score for candidate in found]))
        if count is None and len(found) > best + 2:
            break
    if count is not None:
        return found[-1:]
    top = min(best + 1, 3) if best else 0
    return [candidate for k, candidate in enumerate(found) if top - 2 <= k <= top or k == best]


def _is_a_noisy_loop(candidate: Candidate, error: float) -> bool:
    """Whether the controls answer to noise that the model explains. A free run would learn the controller.

    That bias is no larger than the free runs' `error`, unless the plant is unstable.
    """
    growth = np.linalg.eigvals(candidate.fit.filtered.linear.slope.mean(0)).real.max()
    if error < _DETERMINISTIC / 10 and growth * candidate.log.durations.sum() < 10:
        return False
    log, n = candidate.objective.log, len(candidate.model.sensors)
    read = ~np.isnan(log.values).all(1)
    innovations, variances, _ = candidate.fit.filtered.innovations[:, read, :n]
    errors, controls = (innovations / np.sqrt(variances)).T, log.controls(0 * candidate.model.delays)[:, read]
    known = np.vstack([np.ones(len(innovations)), recent_means(controls), np.roll(controls, 2, axis=1)])
    return variance_inflation(errors).max() < 1.5 and foretells(
        recent_means(np.nan_to_num(errors)), controls, known
    )


def _beats(best: Candidate, is_free: bool, plain: LearnedSDE, log: Log) -> bool:
    """By its held-out error if it was fitted to free runs, else by Schwarz's criterion."""
    domain, uses_time = plain.domain, plain.drift_field.inputs[:, TIME].any() and len(log.areas) > 0
    filter, (_, mean, offset), (_, scale, size) = (
        plain.as_filter(domain),
        *(domain.split(p[:, None]) for p in (domain.mean, domain.scale)),
    )
    log = log.refined(filter.longest_step(plain.support[:, -100:]) / log.step)
    readings = Readings(
        domain.mean[TIME] + domain.scale[TIME] * log.times,
        log.step * log.durations,
        mean + scale * (log.without(log.held_out) if is_free else log).values,
        offset + size * log.controls(np.zeros(len(log.areas))).T,
        np.zeros(len(log), bool),
        (),
    )
    prior = Gaussian(mean[0], np.diag(scale[0] ** 2))
    if is_free:
        sensors = Observation.independent(quiet(best.model).sensors * scale[0])
        filter = replace(
            filter, diffusion=lambda z: np.zeros((z.shape[1], *prior.covariance.shape)), observation=sensors
        )
        errors = rms_errors(log, (filter.plain(readings, prior).means[1] - mean) / scale, log.held_out)
        own = rms_errors(best.log, best.fit.filtered.means[1], best.log.held_out)
        return not np.log(errors / own).mean() + uses_time * np.log(_TIME_HANDICAP[1]) < 0
    if best.model.order == domain.n_states and not best.model.delays.any() and not uses_time:
        return False
    loss = -np.nansum(filter.plain(readings, prior).innovations[2] + np.log(scale))
    terms = sum(map(len, plain.record.terms.values()))
    return bool(best.score < loss + terms * np.log(log.count) / 2 + uses_time * _TIME_HANDICAP[0] * log.count)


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
