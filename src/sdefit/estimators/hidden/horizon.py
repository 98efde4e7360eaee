"""The best state-space model one step ahead, the best over free runs, and which of them to trust."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import map_blocks
from sdefit.compute.progress import announce
from sdefit.estimators.hidden.derivatives import Parameters
from sdefit.estimators.hidden.growth import STEPS, modulated_models, nonlinear_models, speeds_of, standardised
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import Fit, FreeRun, OneStep
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.estimators.paths.rows import variance_inflation
from sdefit.terms.protocol import Term

_MOST_TERMS, _PATIENCE = 12, 3
_PROGRESS = 0.05  # the share by which that many terms must lower the error
_MOST_GROWN = 3  # hidden states in a nonlinear model, unless more were asked for
_TURN = 0.35  # radians of the fastest oscillation in one step, for a nonlinear model
_USUAL_INFLATION, _MOST_INFLATION = 5.0, 10.0  # readings whose errors in a free run count as one
_ERROR = 0.3  # in standard deviations, that a free run's filter allows for while it finds the start


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fit, with the `score` by which it is compared to others of its objective. Less is better.

    `log` is the objective's own, with any readings that were held out of it.
    """

    objective: OneStep
    fit: Fit
    score: float
    log: Log

    @property
    def errors(self) -> Array:
        return free_run_errors(self.fit, self.log, self.objective)

    @property
    def model(self) -> StateSpace:
        return self.fit.model


def count_parameters(model: StateSpace) -> int:
    """Those that the data can tell apart: the hidden states' coordinates are arbitrary."""
    n, order = len(model.sensors), model.order
    nonlinear = (
        model.weights[:, model.n_affine :].size
        + Parameters(model).parts["ridges"].size
        + model.modulation.size
    )
    return order * (2 * n + len(model.delays)) + np.count_nonzero(model.delays) + nonlinear


def by_schwarz(objective: OneStep, fit: Fit) -> Candidate:
    return Candidate(
        objective,
        fit,
        fit.loss + count_parameters(fit.model) * np.log(objective.log.count) / 2,
        objective.log,
    )


def best_one_step(linear: Sequence[Candidate], log: Log, waves: Sequence[Term]) -> Candidate:
    """The likeliest model by Schwarz's criterion, among the `linear` ones and those that grow from them."""

    def grow(start: Candidate) -> Candidate:
        objective = replace(start.objective, log=resolved(log, start.model), speeds=speeds_of(start.fit))
        if not (fit := objective.fit(standardised(start.fit))):
            return start
        objective = replace(objective, speeds=speeds_of(fit))
        best = by_schwarz(objective, fit)
        # Each can pass for the other, so the drift and the noise's level take two turns.
        for models in (partial(nonlinear_models, waves=waves, seed=0, least_gain=0), modulated_models) * 2:
            for grown in islice(models(objective, best.fit), _MOST_TERMS):
                if (candidate := by_schwarz(objective, grown)).score > best.score:
                    break
                best = candidate
        return best

    announce("looking for nonlinear terms")
    return min([*linear, *map_blocks(grow, _to_grow(linear))], key=lambda candidate: candidate.score)


def best_free_run(linear: Sequence[Candidate], log: Log, waves: Sequence[Term]) -> Candidate | None:
    """The model whose free runs best foretell blocks of readings that it was not fitted to."""
    announce("fitting free runs", 0)
    starts = [start for start in map_blocks(lambda c: _linear_free_run(c.model, log), linear) if start]
    if not starts:
        return None

    def grow(task: tuple[Candidate, int]) -> Iterator[Candidate]:
        start, seed = task
        errors = [np.log(start.model.sensors).mean()]
        grown = nonlinear_models(start.objective, start.fit, waves, seed, polynomials=seed % 2 == 0)
        for fit in islice(grown, _MOST_TERMS):
            yield _by_held_out(start.objective, fit, start.log)
            errors.append(np.log(fit.model.sensors).mean())
            if len(errors) > _PATIENCE and errors[-1 - _PATIENCE] - errors[-1] < _PROGRESS:
                return

    # Paths that grow from different ridges end far apart, so the best start gets more of them.
    found = list(starts)
    tasks = [(start, seed) for start in _to_grow(starts) for seed in (0, 1)]
    for stage in range(2):
        for done, path in enumerate(map_blocks(lambda task: list(grow(task)), tasks)):
            announce("fitting free runs", (stage + (done + 1) / len(tasks)) / 2)
            found += path
        best = min(found, key=lambda candidate: candidate.score)
        again = () if best.model.is_linear else (2, 3, 4, 5)
        tasks = [(start, seed) for start in starts if start.model.order == best.model.order for seed in again]
    return best


def _to_grow(starts: Sequence[Candidate]) -> Sequence[Candidate]:
    """Many states in a linear model mostly mimic a nonlinear one with few."""
    return [s for s in starts if s.model.order - len(s.model.sensors) <= _MOST_GROWN] or starts[:1]


def as_free_run(candidate: Candidate) -> Candidate | None:
    """A model that was fitted one step ahead, scored by its free runs. It has seen the held-out rows."""
    log = candidate.log
    objective = FreeRun(log.without(log.held_out), candidate.objective.speeds)
    fit = objective.fit(quiet(candidate.model), candidate.fit.filtered.means[0])
    return _by_held_out(objective, objective.settled(fit), log) if fit else None


def _linear_free_run(model: StateSpace, log: Log) -> Candidate | None:
    whole = resolved(log, model)
    objective = FreeRun(whole.without(whole.held_out), np.ones(model.order), count=log.count)
    if not (fit := objective.fit(quiet(model))):
        return None
    if not (fit := objective.fit(standardised(objective.improve(objective.settled(fit), STEPS)))):
        return None
    errors = fit.filtered.innovations[0, :, : len(model.sensors)].T
    count = objective.log.count / min(variance_inflation(errors).max(), _MOST_INFLATION)
    objective = replace(objective, speeds=speeds_of(fit), count=count)
    return (
        _by_held_out(objective, objective.settled(fit), whole) if (fit := objective.fit(fit.model)) else None
    )


def _by_held_out(objective: OneStep, fit: Fit, whole: Log) -> Candidate:
    """The best of many models is lucky on a few held-out blocks, so parameters cost as in Akaike's rule."""
    error = np.log(free_run_errors(fit, whole, objective)).mean()
    return Candidate(
        objective, fit, float(error) + _USUAL_INFLATION * count_parameters(fit.model) / whole.count, whole
    )


def free_run_errors(fit: Fit, whole: Log, objective: OneStep) -> Array:
    """The error (n,) on the held-out blocks: the geometric mean of one long run's, and that of fresh starts.

    In one long run, an undamped hidden state can keep time with a repeated signal, as a clock would.
    """
    log, later = whole.restarted
    fresh = objective.on(log.without(later)).fit(fit.model, fit.filtered.means[0])
    anew = rms_errors(log, fresh.filtered.means[1], later) if fresh else 1.0
    return np.sqrt(rms_errors(whole, fit.filtered.means[1], whole.held_out) * anew)


def rms_errors(log: Log, forecasts: Array, mask: Array) -> Array:
    """The root mean square error (n,) of `forecasts` (K, N) at the nodes in `mask`."""
    errors = (log.values - forecasts[:, : log.values.shape[1]])[mask[:, 0]]
    return np.asarray(np.sqrt(np.nansum(errors**2, axis=0) / np.isfinite(errors).sum(0).clip(1)) + 1e-12)


def quiet(model: StateSpace) -> StateSpace:
    """With no diffusion, its filter only finds where a run starts."""
    return replace(
        model,
        noise=0 * model.noise,
        modulation=model.modulation[:0],
        sensors=np.full(len(model.sensors), _ERROR),
    )


def resolved(log: Log, model: StateSpace, fineness: float = 1.0) -> Log:
    """The log, with steps that follow the oscillations of the model's linear part."""
    return log.refined(_TURN / fineness / max(np.abs(model.poles.imag).max(), 1e-300))
