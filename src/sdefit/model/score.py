"""How well a model forecasts experiments, beside how well it would if it were the truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sdefit.compute.arrays import Array, Seed
from sdefit.compute.progress import announce
from sdefit.compute.text import aligned
from sdefit.data.experiment import Experiment, as_experiments, check_same_system
from sdefit.model.distance import law_distance
from sdefit.model.forecast import CLOUD, launches, simulate_readings
from sdefit.model.stepping import DivergenceError

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

_FORECAST_PATHS = 2000
_FORECAST_ROWS = 200_000  # long records get fewer forecasts, down to the next figure
_FEWEST_COPIES = 59
_MOST_REPLICAS = 16
_PRINTED_ROWS = 30


@dataclass(frozen=True, repr=False)
class Score:
    """Errors of forecasts made from the first observations alone.

    Each `_floor` is what the same measure would give on average if the model were exactly right.

    Attributes
    ----------
    law_distance, law_floor
        Sliced 1-Wasserstein distance in observed standard deviations. It is averaged over times where
        there are 20 individuals or more; with fewer, it compares the values visited at any time.
    rmse, rmse_floor : dict of state name to error
        Of each path's own mean forecast. Empty where there are 20 individuals or more.
    coverage
        The share of observations inside the forecast's central 90% interval.
    notes
        Where a forecast extrapolated or diverged. A divergence scores an infinite distance.
    experiments
        The score of each experiment, which this one averages. Those with one label count as one.
    """

    label: str
    law_distance: float
    law_floor: float
    coverage: float
    rmse: dict[str, float] = field(default_factory=dict)
    rmse_floor: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    experiments: tuple["Score", ...] = ()

    def table(self) -> list[list[str]]:
        """A header, then one row of text for each experiment and one for their mean."""
        rows = [["experiment", "law distance", *(f"RMSE of {name}" for name in self.rmse), "90% coverage"]]
        for row in (*self.experiments, self) if len(self.experiments) != 1 else self.experiments:
            errors = [
                f"{row.rmse[name]:.3g} ({row.rmse_floor[name]:.3g})" if row.rmse else "" for name in self.rmse
            ]
            distance = f"{row.law_distance:.3f} ({row.law_floor:.3f})"
            rows.append([row.label, distance, *errors, f"{row.coverage:.0%}"])
        return rows

    def __repr__(self) -> str:
        rows = self.table()
        if len(rows) > _PRINTED_ROWS + 3:
            rows[_PRINTED_ROWS + 1 : -1] = [["..."] + [""] * (len(rows[0]) - 1)]
        legend = "In brackets: what sampling and noise alone would give if the model were exact."
        return "\n".join([aligned(rows), legend, *self.notes[:5], *["..."] * (len(self.notes) > 5)])


@dataclass(frozen=True, eq=False)
class _Cloud:
    """Observations (Q, n), their forecast (P, n), and replicas (k, Q, n) of them drawn from the model."""

    observed: Array
    forecast: Array
    replicas: Array


def score(model: "SDE", runs: Experiment | Iterable[Experiment], rng: Seed, uncertainty: bool) -> Score:
    experiments, generator = as_experiments(runs), np.random.default_rng(rng)
    groups: dict[tuple[str, bool], list[Experiment]] = {}
    for i, run in enumerate(experiments):
        check_same_system(model.names or run.names, run.names, f"runs[{i}]")
        groups.setdefault((run.label or f"#{i + 1}", run.tracked), []).append(run)
    scores = []
    for i, ((label, tracked), members) in enumerate(groups.items()):
        announce("forecasting", i / len(groups))
        try:
            scores.append(
                (_score_paths if tracked else _score_snapshots)(model, members, label, generator, uncertainty)
            )
        except DivergenceError as error:
            scores.append(Score(label, np.inf, np.nan, 0.0, notes=(f"{label}: {error}",)))
    records = [row for row in scores if row.rmse]
    states = records[0].rmse if records else ()
    return Score(
        "overall",
        _mean([row.law_distance for row in scores]),
        _mean([row.law_floor for row in scores]),
        _mean([row.coverage for row in scores]),
        {name: _mean([row.rmse[name] for row in records]) for name in states},
        {name: _mean([row.rmse_floor[name] for row in records]) for name in states},
        tuple(note for row in scores for note in row.notes),
        tuple(scores),
    )


def _score_snapshots(
    model: "SDE", runs: list[Experiment], label: str, rng: np.random.Generator, uncertainty: bool
) -> Score:
    clouds = []
    for run in runs:
        if len(run.times) < 2:
            raise _nothing_to_forecast(label)
        first, size = run.samples[0], max(map(len, run.samples[1:]))
        copied, replicas = np.tile(first, (-(-_FORECAST_PATHS // len(first)), 1)), _replicas(size)
        starts = np.vstack([copied, rng.choice(first, replicas * size)])
        readings, paths = simulate_readings(model, starts, run.times, run.control, rng, uncertainty)
        for seen, at_time in zip(run.samples[1:], readings.swapaxes(0, 1)[1:], strict=True):
            drawn = at_time[len(copied) :].reshape(replicas, size, -1)[:, : len(seen)]
            clouds.append(_Cloud(seen, at_time[: len(copied)], drawn))
    return Score(label, *_distances(clouds), _cloud_coverage(clouds), notes=_notes(model, label, paths))


def _score_paths(
    model: "SDE", runs: list[Experiment], label: str, rng: np.random.Generator, uncertainty: bool
) -> Score:
    times = np.concatenate([run.times[np.nonzero(after_start(run.states, complete=True))[1]] for run in runs])
    if not any(after_start(run.states).any() for run in runs):
        raise _nothing_to_forecast(label)
    counts = np.unique(times, return_counts=True)[1]
    many = 2 * counts[counts >= CLOUD].sum() > len(times)
    n_paths = sum(len(run.states) for run in runs)
    copies = -(-_FORECAST_PATHS // n_paths)
    if not many:
        copies = max(min(copies, _FORECAST_ROWS // max(len(times), 1)), _FEWEST_COPIES)
    replicas = min(_replicas(n_paths), copies) if many else _MOST_REPLICAS

    parts, largest = [], None
    for run in runs:
        for launch in launches(model, run, copies + replicas, rng, uncertainty):
            states = run.states[launch.paths, launch.rows]
            later = after_start(states)
            parts.append(
                (run.times[launch.rows][np.nonzero(later)[1]], states[later], launch.readings[:, later])
            )
            if largest is None or launch.readings.size > largest.readings.size:
                largest = launch
    assert largest is not None
    times, observed = (np.concatenate([part[i] for part in parts]) for i in range(2))
    drawn = np.concatenate([part[2] for part in parts], axis=1)
    notes = _notes(model, label, largest.forecast)

    def cloud(rows: Array) -> _Cloud:
        return _Cloud(observed[rows], drawn[:copies, rows].reshape(-1, drawn.shape[2]), drawn[copies:, rows])

    complete = np.flatnonzero(~np.isnan(observed).any(1))
    counts = np.unique(times[complete], return_counts=True)[1]  # now without any warm-up
    if many and (counts >= CLOUD).any():
        ordered = complete[np.argsort(times[complete], kind="stable")]
        clouds = [cloud(rows) for rows in np.split(ordered, np.cumsum(counts)[:-1]) if len(rows) >= CLOUD]
        return Score(label, *_distances(clouds), _cloud_coverage(clouds), notes=notes)
    distances = (np.nan, np.nan)
    if len(complete):
        visited = cloud(complete)
        thinned = rng.choice(visited.forecast, min(len(visited.forecast), 100_000), replace=False)
        distances = _distances([_Cloud(visited.observed, thinned, visited.replicas)])
    names = (model.names or runs[0].names).state
    seen = ~np.isnan(observed)
    errors, floors = (
        {name: _mean(squares[seen[:, i], i]) ** 0.5 for i, name in enumerate(names)}
        for squares in ((observed - drawn.mean(0)) ** 2, drawn.var(0, ddof=1))
    )
    return Score(label, *distances, _mean(_inside(observed, drawn)), errors, floors, notes)


def after_start(states: Array, *, complete: bool = False) -> Array:
    """Which rows (Q, M) follow their path's first complete row, and hold some state, or all."""
    seen = ~np.isnan(states)
    whole = seen.all(2)
    return np.asarray((np.cumsum(whole, 1) > whole) & (whole if complete else seen.any(2)))


def _replicas(size: int) -> int:
    return min(max(_FORECAST_PATHS // size, 1), _MOST_REPLICAS)


def _distances(clouds: list[_Cloud]) -> tuple[float, float]:
    """The law distance of the observations, and the mean of their replicas'."""
    forecasts = [cloud.forecast for cloud in clouds]
    floors = [
        law_distance([cloud.replicas[k] for cloud in clouds], forecasts)
        for k in range(min(len(cloud.replicas) for cloud in clouds))
    ]
    return law_distance([cloud.observed for cloud in clouds], forecasts), _mean(floors)


def _cloud_coverage(clouds: list[_Cloud]) -> float:
    return _mean([_mean(_inside(cloud.observed, cloud.forecast)) for cloud in clouds])


def _inside(observed: Array, forecast: Array) -> Array:
    """1 or 0 for each observation; NaN if it is missing, or of a state that is rightly held constant."""
    # Weibull's plotting positions make the coverage exact for any number of forecasts.
    low, high = np.quantile(forecast, [0.05, 0.95], axis=0, method="weibull")
    rounding = 1e-9 * np.abs(observed)
    inside = (observed >= low - rounding) & (observed <= high + rounding)
    certain = inside & (high - low <= rounding)
    return np.where(np.isnan(observed) | (certain & ~certain.all()), np.nan, inside)


def _mean(values: Sequence[float] | Array) -> float:
    """The mean of the values that are defined."""
    defined = np.asarray(values, dtype=float)[~np.isnan(values)]
    return float(defined.mean()) if defined.size else np.nan


def _notes(model: "SDE", label: str, forecast: Experiment) -> tuple[str, ...]:
    return tuple(f"{label}: {finding}" for finding in model.outside_data(forecast))


def _nothing_to_forecast(label: str) -> ValueError:
    return ValueError(
        f"experiment {label} has nothing to forecast: it needs one row with every state observed, "
        "and an observation after it; leave it out"
    )
