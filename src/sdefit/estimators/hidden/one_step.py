"""The likeliest state-space model one step ahead, by Schwarz's criterion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from sdefit.compute.parallel import map_blocks
from sdefit.compute.progress import announce
from sdefit.estimators.hidden.derivatives import Parameters
from sdefit.estimators.hidden.growth import modulated_models, nonlinear_models, speeds_of, standardised
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.terms.protocol import Term

MOST_TERMS = 12
RUNAWAY = 10.0  # e-foldings; and the log prior odds against that under a control
_MOST_GROWN = 3  # hidden states in a nonlinear model, unless more were asked for
_TURN = 0.35  # radians of the fastest oscillation in one step, for a nonlinear model


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fit, with the `score` by which it is compared to others of its objective. Less is better."""

    objective: OneStep
    fit: Fit
    score: float

    @property
    def log(self) -> Log:
        return self.objective.log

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
    return order * (2 * n + len(model.delays)) + int(np.count_nonzero(model.delays)) + nonlinear


def by_schwarz(objective: OneStep, fit: Fit) -> Candidate:
    log = objective.log
    score = fit.loss + count_parameters(fit.model) * np.log(log.count) / 2
    # The filter holds an unstable mode in place as a controller would, and only a controller really can.
    if fit.model.is_linear and runs_away(fit, log):
        score += RUNAWAY if np.ptp(log.controls(fit.model.delays), axis=1).max(initial=0) > 1e-6 else np.inf
    return Candidate(objective, fit, score)


def runs_away(fit: Fit, log: Log) -> bool:
    """Whether its mean slope would carry a state far off within one stretch."""
    growth = np.linalg.eigvals(fit.filtered.linear.slope.mean(0)).real.max()
    return bool(growth * np.bincount(log.stretches, log.durations).max() > RUNAWAY)


def best_one_step(
    linear: Sequence[Candidate], log: Log, waves: Sequence[Term], *, modulates: bool
) -> Candidate:
    """The likeliest model by Schwarz's criterion, among the `linear` ones and those that grow from them."""

    def grow(start: Candidate) -> Candidate:
        objective = replace(start.objective, log=resolved(log, start.model), speeds=speeds_of(start.fit))
        if not (fit := objective.fit(standardised(start.fit))):
            return start
        objective = replace(objective, speeds=speeds_of(fit))
        best = by_schwarz(objective, fit)
        # Each can pass for the other, so the drift and the noise's level take two turns.
        terms = partial(nonlinear_models, waves=waves, seed=0, least_gain=0)
        for models in (terms, modulated_models) * 2 if modulates else (terms,):
            for grown in islice(models(objective, best.fit), MOST_TERMS):
                if (candidate := by_schwarz(objective, grown)).score > best.score:
                    break
                best = candidate
            if models is modulated_models and not best.model.modulation.size:
                break
        return best

    announce("looking for nonlinear terms")
    return min([*linear, *map_blocks(grow, to_grow(linear))], key=lambda candidate: candidate.score)


def to_grow(starts: Sequence[Candidate]) -> Sequence[Candidate]:
    """Many states in a linear model mostly mimic a nonlinear one with few."""
    return [s for s in starts if s.model.order - len(s.model.sensors) <= _MOST_GROWN] or starts[:1]


def resolved(log: Log, model: StateSpace, fineness: float = 1.0) -> Log:
    """The log, with steps that follow the oscillations of the model's linear part."""
    return log.refined(_TURN / fineness / max(np.abs(model.poles.imag).max(), 1e-300))
