"""The fit to tracked paths: one likelihood, whose filter is left out where its gain is one."""

from functools import partial

import numpy as np

from sdefit.compute.arrays import Device
from sdefit.estimators.paths.exact import ExactRows, why_not_exact
from sdefit.estimators.paths.survey import Survey
from sdefit.estimators.rounds import Outcome, Rounds
from sdefit.estimators.search import Search
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.estimators.sources import Rows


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
