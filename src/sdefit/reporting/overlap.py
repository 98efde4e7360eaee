"""Telling training data from new data, by looking in it for the training rows that a model keeps."""

from collections.abc import Sequence

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import Constant
from sdefit.data.domain import TIME, split_inputs
from sdefit.data.experiment import Experiment
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE
from sdefit.reporting.findings import Basis
from sdefit.reporting.pieces import is_record, size

_SURE = 7.0  # expected matches, above which finding none is no accident
_SHIFT = 7  # rows; far enough that a coarse sensor has moved on


def fairest(model: SDE, runs: Sequence[Experiment]) -> tuple[list[Experiment], Basis]:
    """The runs that the model was not fitted to, if there are any; else all. And which of these it is."""
    if not isinstance(model, LearnedSDE):
        return list(runs), "held-out"
    if model.readings is None and model.full is not model:  # its support is estimated, and matches nothing
        return list(runs), "unknown"
    kept = model.support if model.readings is None else model.readings
    density = kept.shape[1] / max(model.record.n_observations, 1)
    expected = np.array([min(density * size(run), kept.shape[1]) for run in runs])
    bases = np.array([_basis(kept, run, count) for run, count in zip(runs, expected, strict=True)])
    if (bases == "held-out").all() and expected.sum() >= _SURE:
        return list(runs), "held-out"
    new = [runs[i] for i in np.flatnonzero((bases == "held-out") & (expected >= _SURE)).tolist()]
    if new:
        return new, "held-out"
    return list(runs), "training" if (bases == "training").any() else "unknown"


def _basis(kept: Array, run: Experiment, expected: float) -> Basis:
    """`expected` is how many of the kept rows would be this run's, had it been trained on."""
    # The first time is left out: experiments often start from the same state.
    points = kept[:, np.isin(kept[TIME], run.times[1:])]
    if isinstance(run.control, Constant):
        same = np.isclose(split_inputs(points, run.n_states)[2].T, run.control.value, atol=0).all(1)
        points = points[:, same]
    rows, states = np.searchsorted(run.times, points[TIME]), split_inputs(points, run.n_states)[1].T
    found = _matches(run, rows, states)
    if not found:
        return "held-out"
    # Rounded readings also match by chance, and then about as often at another time.
    shift = max(min(_SHIFT, len(run.times) // 8), 1)
    chance = _matches(run, np.where(rows + shift < len(run.times), rows + shift, rows - shift), states)
    if found > 10 * chance + 0.02 * expected:
        return "training"
    if found < 0.7 * expected:
        return "held-out"
    return "training" if found > chance + 3 * chance**0.5 else "unknown"


def _matches(run: Experiment, rows: Array, states: Array) -> int:
    """How many of `states` (P, n) the run holds at their `rows`."""
    if is_record(run):
        return int((run.states[:, rows] == states).all(2).any(0).sum())
    found = 0
    for row in np.unique(rows).tolist():
        cloud, wanted = run.states[:, row] if run.tracked else run.samples[row], states[rows == row]
        cloud = cloud[np.isin(cloud[:, 0], wanted[:, 0])]
        found += int((cloud[:, None] == wanted).all(2).any(0).sum())
    return found
