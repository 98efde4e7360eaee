"""Forecasting an experiment from its first observations, as its sensors would have read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdefit.compute.arrays import Array, Seed
from sdefit.compute.progress import silence
from sdefit.data.controls import Control
from sdefit.data.experiment import Experiment, check_same_system

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

CLOUD = 20  # individuals that are enough to stand for a distribution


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
    row and after the path's last observation.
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
    ends = len(run.times) - np.asarray(seen.any(2))[:, ::-1].argmax(1)
    for row in np.unique(first[first >= 0]).tolist():
        paths = np.flatnonzero(first == row)
        rows, repeated = slice(row, int(ends[paths].max())), np.tile(paths, copies)
        readings, forecast = simulate_readings(
            model,
            run.states[repeated, row],
            run.times[rows],
            run.control.for_paths(repeated),
            rng,
            uncertainty,
            population=len(paths) >= CLOUD,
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
    with silence():
        paths = model.simulate(
            starts, times, control=control, n_paths=len(starts), rng=rng, uncertainty=uncertainty, warn=False
        )
    errors = noise * rng.standard_normal(paths.states.shape) if noise.any() else 0.0
    return paths.states + errors, paths
