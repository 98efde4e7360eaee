"""Forecasting an experiment from its first observations, as its sensors would have read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdefit.compute.arrays import Array, Seed
from sdefit.compute.progress import silence
from sdefit.data.controls import Control
from sdefit.data.experiment import Experiment, check_same_system
from sdefit.model.starts import Origin

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

CLOUD = 20  # individuals that are enough to stand for a distribution
WARM_UP = 50  # the most rows that serve only to find the hidden states


@dataclass(frozen=True, eq=False)
class Launch:
    """Forecasts (copies, paths, rows, n) of those `paths` of an experiment that start at the same row."""

    paths: Array
    rows: slice
    readings: Array
    forecast: Experiment


def forecast_from_start(
    model: "SDE", run: Experiment, *, n_paths: int = 1000, rng: Seed = 0, uncertainty: bool = False
) -> Experiment:
    """At least `n_paths` forecasts of `run`, at its times, under its control, with measurement noise.

    Snapshots are forecast from the first one. Each of Q tracked paths is forecast from its first complete
    row, equally often: `states.reshape(-1, Q, M, n)[:, q]` belongs to path q, and is NaN before that
    row and after the path's last observation. With hidden states, that row is the last of a warm-up.
    """
    generator = np.random.default_rng(rng)
    if model.names:
        check_same_system(model.names, run.names, "run")
    if not run.tracked:
        first = run.samples[0]
        starts = np.tile(first, (-(-n_paths // len(first)), 1))
        readings, _ = simulate_readings(model, starts, run.times, run.control, generator, uncertainty)
        return Experiment(run.times, readings, run.control, run.names, run.label)
    count = len(run.states)
    states = np.full((-(-n_paths // count), *run.states.shape), np.nan)
    for launch in launches(model, run, len(states), generator, uncertainty):
        states[:, launch.paths, launch.rows] = launch.readings
    control = run.control.for_paths(np.tile(np.arange(count), len(states)))
    return Experiment(run.times, states.reshape(-1, *states.shape[2:]), control, run.names, run.label)


def launches(
    model: "SDE", run: Experiment, copies: int, rng: np.random.Generator, uncertainty: bool = False
) -> Iterator[Launch]:
    """`copies` forecasts of each tracked path that has a complete row to start from."""
    seen = ~np.isnan(run.states)
    complete = np.asarray(seen.all(2))
    first = np.where(complete.any(1), complete.argmax(1), -1)
    starts, counts = first, complete.sum(1)
    if model.n_hidden:
        warm_up = np.clip(np.minimum(1 + counts // 5, counts - 1), 1, WARM_UP)
        starts = np.where(counts > 0, (complete.cumsum(1) >= warm_up[:, None]).argmax(1), -1)
    ends = len(run.times) - np.asarray(seen.any(2))[:, ::-1].argmax(1)
    for row in np.unique(starts[starts >= 0]).tolist():
        paths = np.flatnonzero(starts == row)
        rows, repeated = slice(row, int(ends[paths].max())), np.tile(paths, copies)
        if model.n_hidden:
            before, control = slice(int(first[paths].min()), row + 1), run.control.for_paths(paths)
            history = Experiment(run.times[before], run.states[paths, before], control, run.names)
            readings, forecast = _read(
                model, history, len(repeated), run.times[rows], control, rng, uncertainty
            )
        else:
            origin, control, many = (
                run.states[repeated, row],
                run.control.for_paths(repeated),
                len(paths) >= CLOUD,
            )
            readings, forecast = simulate_readings(
                model, origin, run.times[rows], control, rng, uncertainty, population=many
            )
        yield Launch(paths, rows, readings.reshape(copies, len(paths), *readings.shape[1:]), forecast)


def simulate_readings(
    model: "SDE",
    starts: Array,
    times: Array,
    control: Control,
    rng: np.random.Generator,
    uncertainty: bool = False,
    *,
    population: bool = True,
) -> tuple[Array, Experiment]:
    """Sensor readings (P, M, n) of one path from each measured start (P, n), and the paths behind them."""
    noise = model.sensor_noise
    if noise.any():
        # Measurement has widened a population, so its true starts lie nearer to their mean.
        variance = np.maximum(starts.var(0), noise**2) + 1e-300
        trust = 1 - noise**2 / variance if population else np.ones_like(noise)
        starts = starts + (1 - trust) * (starts.mean(0) - starts)
        starts = starts + np.sqrt(trust) * noise * rng.standard_normal(starts.shape)
    return _read(model, starts, len(starts), times, control, rng, uncertainty)


def _read(
    model: "SDE",
    x0: Origin,
    count: int,
    times: Array,
    control: Control,
    rng: np.random.Generator,
    uncertainty: bool,
) -> tuple[Array, Experiment]:
    noise = model.sensor_noise
    with silence():
        paths = model.simulate(
            x0, times, control=control, n_paths=count, rng=rng, uncertainty=uncertainty, warn=False
        )
    errors = noise * rng.standard_normal(paths.states.shape) if noise.any() else 0.0
    return paths.states + errors, paths
