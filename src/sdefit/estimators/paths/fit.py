"""The fit to tracked paths: one likelihood, whose filter is left out where its gain is one."""

from dataclasses import replace
from functools import partial

import numpy as np

from sdefit.compute.arrays import Device
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME
from sdefit.estimators.paths.exact import ExactRows, why_not_exact
from sdefit.estimators.paths.free_runs import FREE_RUN_STEPS, FreeRuns
from sdefit.estimators.paths.survey import Survey
from sdefit.estimators.rounds import Outcome, Rounds
from sdefit.estimators.rows import Effort
from sdefit.estimators.search import Search
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.estimators.sources import Rows
from sdefit.model.field import Field
from sdefit.model.learned import LearnedSDE


def fit_paths(
    survey: Survey, snapshots: WeakRows | None, settings: Settings, device: Device
) -> tuple[Search, list[Outcome]]:
    """The search that was used, and its outcomes from the linear model to the last."""
    known = settings.per_state("sensor_noise", survey.names)
    reason = "sensor_noise was given" if np.any(known) else why_not_exact(survey)
    if not reason:
        rows = ExactRows(survey, device)
        search = Search(Rounds(Rows(rows, snapshots), settings))
        history = [search.linear().noting("likelihood", "unit gain, since the readings are exact")]
        why_not = partial(rows.why_not, known_exact=known is not None)
        if not (reason := why_not(history[-1].model, is_final=False)):
            history = search.from_linear(history[0])
            reason = why_not(history[-1].model, is_final=True)
        if not reason:
            return search, [*history[:-1], _with_exact_sensors(history[-1], rows, known=known is not None)]
    # These load Numba, which exact readings do without.
    from sdefit.estimators.paths.filtered import FilteredRows
    from sdefit.estimators.paths.scoring import FilteredRounds

    search = Search(FilteredRounds(FilteredRows(survey, known, device), snapshots, settings))
    return search, search.from_linear(search.linear().noting("likelihood", f"Kalman filter, since {reason}"))


def _with_exact_sensors(outcome: Outcome, rows: ExactRows, *, known: bool) -> Outcome:
    shares, errors, steps = rows.sensor_variances(outcome.model)
    error = np.hypot(errors, np.maximum(shares, 0)) * steps * (not known)
    return outcome.recording(sensor_variance_error=error.tolist())


def checked_by_free_runs(search: Search, first: Outcome, outcome: Outcome) -> Outcome:
    """Where a state seems hidden, keep a nonlinear drift only if its free runs are clearly better.

    Terms may have absorbed the signs of one in a short record, so the `first`, linear, model is asked too.
    """
    paths, n, drift = search.rows.paths, search.n, outcome.model.drift_field
    if not paths or search.settings.pins_terms:
        return outcome
    persists, is_short = paths.has_memory(outcome.model), paths.count <= FREE_RUN_STEPS
    if not (
        persists
        or (
            is_short
            and not outcome.is_affine
            and (drift.inputs[:, TIME].any() or paths.has_memory(first.model))
        )
    ):
        return outcome
    announce("checking by forecasts")
    steps = paths.in_order[:FREE_RUN_STEPS]
    runs = FreeRuns.along(steps, steps.durations < paths.gap, bar=0.6 if persists else 1.25)
    linear = search.linear_with_every_input(first)
    tuned = runs.tuned(linear.model.drift_field)
    if runs.prefers(drift, tuned):
        return outcome.noting("free runs", "they bear out the terms")
    linear = linear.noting("free runs", "they favour a linear drift, as they do where a state is hidden")
    if search.rows.snapshots:  # their rows have fixed the drift together with the diffusion
        return linear
    kept = [choice.library for choice in linear.choices[:n]] if paths.couples_outputs else []
    for offer, effort in (search.libraries.wide, Effort.SAMPLE), (search.libraries.settled, Effort.ALL):
        linear = search.rounds.refit(linear, [*kept, *offer(linear.choices)[n:]], effort)
    return replace(linear, model=_with_drift(linear.model, tuned))


def _with_drift(model: LearnedSDE, drift: Field) -> LearnedSDE:
    """The model with this drift, whose uncertainty is independent of the diffusion's."""
    first, second = drift.covariance_factor, model.diffusion_field.covariance_factor
    padded = (
        np.pad(f, ((0, 0), (0, 0), ends))
        for f, ends in ((first, (0, second.shape[2])), (second, (first.shape[2], 0)))
    )
    return replace(
        model,
        drift_field=replace(drift, covariance_factor=next(padded)),
        diffusion_field=replace(model.diffusion_field, covariance_factor=next(padded)),
    )
