"""The checks that compare forecasts with data."""

from collections.abc import Iterator

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.model.learned import LearnedSDE, leaving
from sdefit.model.score import Score, after_start
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.findings import LEVELS, Basis, Finding, Level
from sdefit.reporting.pieces import grouped
from sdefit.reporting.trials import Trials
from sdefit.reporting.wording import duration, listed

# Each pair is the limit of "good" and the limit of "caution", beyond what chance explains.
_EXCESS_DISTANCE = (0.1, 0.4)
_ERROR_RATIO = (1.25, 2.0)
_SHORTFALL = (0.05, 0.25)
_NEGLIGIBLE, _EXACT = 0.05, 0.005  # of the error of a constant guess
_CHANCE = 2.5  # standard errors
_ENOUGH = 10  # independent observations
_SUBJECTS = {"held-out": "On held-out data", "training": "On the training data", "unknown": "On these data"}
_MORE_DATA = "Test on more experiments, or longer ones."


def forecast_checks(dynamics: Dynamics, trials: Trials, score: Score, basis: Basis) -> Iterator[Finding]:
    if np.isinf(score.law_distance):
        failed = listed(row.label for row in score.experiments if np.isinf(row.law_distance))
        remedy = "Check the controls and the initial states, or fit to data that covers them."
        yield Finding("forecast error", "problem", f"The forecast of {failed} diverged.", remedy)
        return
    count = trials.independent(dynamics.memory)
    subject = _SUBJECTS[basis]
    if trials.used < trials.given:
        subject += f" ({trials.used} of {trials.given:,} experiments)"
    subject += ", forecasts" + (
        f" up to {duration(trials.horizon, dynamics.names)} ahead" if trials.horizon else ""
    )
    naive = _naive_error(dynamics, trials, score)
    yield _error(score, naive, subject, count)
    exact = all(row.rmse for row in score.experiments) and (list(score.rmse.values()) <= _EXACT * naive).all()
    yield _coverage(score.coverage, count, bool(exact))
    if isinstance(dynamics.model, LearnedSDE):
        yield _extrapolation(dynamics.model, score)


def _grade(value: float, limits: tuple[float, float]) -> Level:
    return "good" if value <= limits[0] else "caution" if value <= limits[1] else "problem"


def _error(score: Score, naive: Array, subject: str, count: float) -> Finding:
    clauses, levels = [], []
    clouds = [row for row in score.experiments if not row.rmse]
    if clouds:
        distance, floor = np.mean([(row.law_distance, row.law_floor) for row in clouds], axis=0)
        levels.append(_grade(distance - 1.5 * floor, _EXCESS_DISTANCE))
        clauses.append(
            f"miss the observed distributions by {distance:.2g} standard deviations, "
            f"where sampling alone would give {floor:.2g}"
        )
        outlier = max(clouds, key=lambda row: row.law_distance - 2 * row.law_floor)
        if len(clouds) > 1 and outlier.law_distance - 2 * outlier.law_floor > _EXCESS_DISTANCE[1]:
            levels.append("caution")
            clauses[0] += f"; on {outlier.label} they miss by {outlier.law_distance:.2g}"
    if score.rmse:
        errors, floors = (np.array(list(figures.values())) for figures in (score.rmse, score.rmse_floor))
        # A noiseless state has a floor of zero, which no fit reaches. A model with too much noise has a
        # floor that any error reaches, so it must also beat a guess.
        fair = np.clip(floors, _NEGLIGIBLE * naive, naive) + 1e-300
        ratio = float(np.max(np.nan_to_num(errors / fair)[naive > 0], initial=0))
        levels.append(_grade(ratio / (1 + _CHANCE / (2 * count) ** 0.5), _ERROR_RATIO))
        misses = listed(f"{error:.3g} in {name}" for name, error in score.rmse.items())
        own, guess = (listed(f"{value:.3g}" for value in values) for values in (floors, naive))
        clauses.append(
            f"miss by {misses} (RMSE); the model's own noise would give {own}, "
            f"and a constant guess gives {guess}"
        )
    sentence = f"{subject} {'. Others '.join(clauses)}."
    worst = min(levels, key=LEVELS.index)
    if worst != "good":
        remedy = "Look at where the forecasts part from the data, and fit with more data like that."
        return Finding("forecast error", worst, sentence, remedy)
    if count < _ENOUGH:
        return Finding("forecast error", "note", f"{sentence} So little data is a weak test.", _MORE_DATA)
    return Finding("forecast error", "good", sentence)


def _naive_error(dynamics: Dynamics, trials: Trials, score: Score) -> Array:
    """The RMSE (n,) of guessing that nothing changes, or of guessing the mean, whichever is less."""
    labels, errors = {row.label for row in score.experiments if row.rmse}, []
    for group in grouped([run for run in trials.pieces if run.tracked and run.label in labels]):
        later, starts = [], []
        for run in group:
            complete = ~np.isnan(run.states).any(2)
            paths, rows = np.nonzero(after_start(run.states))
            later.append(run.states[paths, rows])
            starts.append(run.states[paths, complete.argmax(1)[paths]])
        guesses = np.vstack(starts), dynamics.domain.mean[dynamics.domain.states][: group[0].n_states]
        squares = np.ma.masked_invalid([(np.vstack(later) - guess) ** 2 for guess in guesses])
        errors.append(np.sqrt(squares.mean(1).filled(0)))
    return np.asarray(np.mean(errors, 0).min(0)) if errors else np.empty(0)


def _coverage(coverage: float, count: float, exact: bool) -> Finding:
    sentence = f"The 90% forecast intervals hold {coverage:.0%} of the observations"
    chance = _CHANCE * (0.9 * 0.1 / count) ** 0.5
    level = _grade(0.9 - coverage - chance, _SHORTFALL)
    if exact and level != "good":
        return Finding(
            "coverage", "good", f"{sentence}, but the system is so quiet that the misses are tiny."
        )
    if level != "good":
        remedy = "Risks will be understated. Simulate with uncertainty=True, and allow a margin."
        return Finding("coverage", level, f"{sentence}: they are too narrow, or off centre.", remedy)
    if coverage - 0.9 - chance / 2 > _SHORTFALL[0]:
        remedy = (
            "Risks will be overstated. Look for measurement noise or outliers that inflate the diffusion."
        )
        return Finding("coverage", "caution", f"{sentence}: they are wider than they need be.", remedy)
    if count < _ENOUGH or abs(coverage - 0.9) > 0.1:
        return Finding("coverage", "note", f"{sentence}, but the data are too few to judge by.", _MORE_DATA)
    return Finding("coverage", "good", f"{sentence}.")


def _extrapolation(model: LearnedSDE, score: Score) -> Finding:
    timeless = not (model.drift_field.inputs[:, TIME].any() or model.diffusion_field.inputs[:, TIME].any())
    notes = [
        note
        for row in score.experiments
        for note in row.notes
        if not (timeless and note.startswith(f"{row.label}: {leaving(model.names.time)}"))
    ]
    if not notes:
        return Finding("extrapolation", "good", "The forecasts stay within the range of the training data.")
    more = f"; and {len(notes) - 2} more like these" if len(notes) > 2 else ""
    return Finding(
        "extrapolation",
        "caution",
        "Some forecasts go outside the data, where the model only guesses. "
        f"In {'; in '.join(notes[:2])}{more}.",
        "Add training data that covers this range.",
    )
