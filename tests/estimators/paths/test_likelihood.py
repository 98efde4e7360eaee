"""The fit on the Kalman filter's likelihood, against dense likelihoods and known systems."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from records import fine_paths, linear_paths, ou_parameters, ou_record, relative_error
from scipy.linalg import cho_factor, cho_solve, toeplitz
from scipy.optimize import minimize

import sdefit
from sdefit import Experiment
from sdefit.data.domain import Domain
from sdefit.data.readings import Readings
from sdefit.model.filtering import Filter, Gaussian
from sdefit.model.observation import Observation
from sdefit.model.recursions import DIFFUSION, DRIFT, SENSOR, tangent

SEED = 0
LINEAR = {"length_scales": np.inf, "diffusion": "constant"}
SPRING, SHAKING = np.array([[-0.5, 1], [-1, -0.5]]), np.diag([0.16, 0.36])


def record(states, dt):
    return Experiment.from_paths(dt * np.arange(states.shape[1]), states)


def noisy_ou(steps, dt, sensor, *, paths=1, seed=0):
    states = ou_record(steps, dt, paths=paths, seed=1000 * SEED + seed)
    return states + np.random.default_rng([SEED, seed, 7]).normal(0, sensor, states.shape)


def test_the_fit_is_at_the_maximum_of_the_dense_likelihood():
    readings = noisy_ou(199, 0.1, 0.15, paths=20)

    def loss(logs):
        theta, a, sensor = np.exp(logs)
        states = a / (2 * theta) * toeplitz(np.exp(-theta * 0.1 * np.arange(200)))
        factor, y = cho_factor(states + sensor**2 * np.eye(200)), readings[:, :, 0].T
        return np.sum(y * cho_solve(factor, y)) / 2 + 20 * np.log(factor[0].diagonal()).sum()

    best = minimize(loss, np.log([1, 0.25, 0.15]))
    model = sdefit.fit(record(readings, 0.1), **LINEAR)
    found = np.log([*ou_parameters(model), *model.sensor_noise])
    assert loss(found) - best.fun < 0.5  # one standard error away
    assert_allclose(found, best.x, atol=0.08)


@pytest.mark.parametrize(
    ("part", "i", "j", "tolerance"),
    [
        (DRIFT, 0, 0, 1e-5),
        (DRIFT, 1, 1, 1e-5),
        (SENSOR, 0, 0, 1e-5),
        (SENSOR, 1, 1, 1e-5),
        (SENSOR, 1, 0, 1e-5),
        (DIFFUSION, 0, 0, 0.01),  # a step's noise is differentiated to second order in its length
        (DIFFUSION, 1, 0, 0.01),
    ],
)
def test_the_tangent_recursion_is_the_derivative_of_the_filter(part, i, j, tolerance):
    rng = np.random.default_rng(SEED)
    times = np.cumsum(rng.uniform(0.02, 0.1, 40))
    states = rng.normal(linear_paths(SPRING, SHAKING, rng.normal(size=(2, 2)), times, SEED), 0.2)
    states[rng.random(states.shape) < 0.25] = np.nan
    readings = Readings.of(Experiment.from_paths(times, states))
    domain, count = Domain.around(readings.inputs(readings.interpolated(np.zeros(2))), 2), len(readings)
    pattern, sensors = np.zeros((2, 2)), Observation.independent(np.full(2, 0.2))
    pattern[i, j] = pattern[j, i] = 1

    def filtered(weight):
        change = [weight * pattern * (part == each) for each in (DRIFT, DIFFUSION, SENSOR)]
        return Filter(
            lambda z: z[1:].T @ SPRING.T + np.cos(z[:1].T) * change[0].diagonal(),
            lambda z: SHAKING + np.cos(z[0])[:, None, None] * change[1],
            replace(sensors, additive=sensors.additive + change[2] + 0.01 * (1 - np.eye(2))),
            domain,
        ).plain(readings, Gaussian(np.zeros(2), np.eye(2)))

    feature = np.ones(count) if part == SENSOR else np.cos(readings.times - readings.durations / 2)
    entries = {(i, j), (j, i)} if part == DIFFUSION else {(i, j)}
    places, base = np.array([(part, *entry, 0, 0, 1) for entry in entries]), filtered(0.0)
    steps = readings.durations, (*base.flows,), base.gains, (*base.innovations[:2],)
    carried, rows = (np.zeros((4, 1)), np.zeros((4, 4, 1))), np.zeros((2, 2, count, 1))
    tangent(*steps, feature.reshape(-1, 1), places, np.ones(len(places)), *carried, *rows)
    differences = (filtered(1e-5).innovations - filtered(-1e-5).innovations) / 2e-5
    read = ~np.isnan(readings.values)
    for found, expected in (rows[0], -differences[0]), (rows[1], differences[1]):
        error = np.linalg.norm(found[:, :, 0].T[read] - expected[read])
        assert error < tolerance * np.linalg.norm(expected[read]) + 1e-5


def test_the_interval_for_the_sensor_noise_covers_it():
    models = [sdefit.fit(record(noisy_ou(1000, 0.1, 0.15, seed=k), 0.1), **LINEAR) for k in range(40)]
    intervals = [model.sensor_noise_interval(level=0.9) for model in models]
    low, high = np.array([(interval.low[0], interval.high[0]) for interval in intervals]).T
    assert np.mean((low < 0.15) & (high > 0.15)) >= 0.72
    spread = np.std([model.sensor_noise[0] for model in models], ddof=1)
    assert spread == pytest.approx(np.mean(high - low) / (2 * 1.645), rel=0.4)


def test_a_sensor_noise_that_was_given_is_certain():
    interval = sdefit.fit(record(noisy_ou(1000, 0.1, 0.15), 0.1), sensor_noise=0.15).sensor_noise_interval()
    assert_allclose([interval.low, interval.high], 0.15)


@pytest.mark.parametrize("schedule", ["slow beside fast", "in turns"])
def test_sensors_that_are_read_at_different_times(schedule):
    rng, times, rows = np.random.default_rng(SEED), 0.1 * np.arange(300), np.arange(300)
    states = linear_paths(SPRING, SHAKING, rng.normal(0, 0.5, (100, 2)), times, SEED)
    readings = rng.normal(states, [0.1, 0.2])
    if schedule == "in turns":
        readings[:, ::2, 0] = readings[:, 1::2, 1] = np.nan
    else:
        readings[:, rows % 5 > 0, 1] = np.nan
    model, x = sdefit.fit(Experiment.from_paths(times, readings), **LINEAR), states[:, 100]
    assert relative_error(model.drift(1.0, x), x @ SPRING.T) < 0.08
    assert relative_error(model.diffusion(1.0, x), SHAKING) < 0.12
    assert model.sensor_noise == pytest.approx([0.1, 0.2], rel=0.12)
    assert "some rows have only some of the readings" in model.record.decisions["likelihood"]


@pytest.mark.parametrize("size", [5.0, -9999.0])
@pytest.mark.parametrize("rows", [[0], [4999], [700, 701, 702], [0, 1500, 1501, 4999], [2047]], ids=str)
def test_glitches_count_as_missing_readings(rows, size):
    readings, hit = noisy_ou(4999, 0.02, 0.05), np.isin(np.arange(5000), rows)[:, None]
    with pytest.warns(UserWarning, match=f"left out {len(rows)} obs"):
        found = sdefit.fit(record(readings + size * hit, 0.02), **LINEAR)
    expected = sdefit.fit(record(np.where(hit, np.nan, readings), 0.02), **LINEAR)
    assert ou_parameters(found) == pytest.approx(ou_parameters(expected), rel=0.03)
    assert found.sensor_noise == pytest.approx(expected.sensor_noise, rel=0.02)


def test_streaming_and_executors_give_the_local_fit(tmp_path):
    readings, file = noisy_ou(199, 0.1, 0.15, paths=450), tmp_path / "paths.parquet"
    pl.DataFrame({"id": np.arange(readings.size) // 200, "x": readings.ravel()}).write_parquet(file)
    shards, run = sdefit.scan(file, state="x", path="id", dt=0.1, shard_rows=30_000), record(readings, 0.1)
    local, streamed = sdefit.fit(run, **LINEAR), sdefit.fit(shards, **LINEAR)
    assert ou_parameters(local) == pytest.approx((1, 0.25), rel=0.08)
    assert ou_parameters(streamed) == pytest.approx(ou_parameters(local), rel=0.005)
    assert streamed.sensor_noise == pytest.approx(local.sensor_noise, rel=0.005)
    assert streamed.record.n_observations == local.record.n_observations == 450 * 199
    with ThreadPoolExecutor(2) as pool:
        for source, expected in (run, local), (shards, streamed):
            found = sdefit.fit(source, executor=pool, **LINEAR)
            assert ou_parameters(found) == pytest.approx(ou_parameters(expected), rel=1e-9)
            assert found.sensor_noise == pytest.approx(expected.sensor_noise, rel=1e-9)


@pytest.mark.parametrize(
    ("dt", "sensor", "given", "decision"),
    [
        (0.05, 0.0, 0.0, "unit gain, since the readings are exact"),
        (0.05, 0.1, None, "Kalman filter, since the readings may be noisy"),
        (0.05, 0.1, 0.1, "Kalman filter, since sensor_noise was given"),
        (1.5, 0.0, 0.0, "Kalman filter, since many steps are long"),
    ],
)
def test_the_record_says_which_likelihood_was_used_and_why(dt, sensor, given, decision):
    model = sdefit.fit(record(noisy_ou(5000, dt, sensor), dt), sensor_noise=given, **LINEAR)
    assert model.record.decisions["likelihood"] == decision
    assert f"likelihood: {decision}" in model.summary()


@pytest.mark.parametrize("sensor", ["additive", "proportional", "resolution"])
def test_a_saved_model_filters_as_before(sensor, tmp_path):
    states = 1 + ou_record(5000, 0.05, seed=SEED)
    errors = np.random.default_rng([SEED, 7]).normal(0, 0.12, states.shape)
    rounded = np.round(states / 0.2) * 0.2
    readings = {"additive": states + errors, "proportional": states * (1 + errors), "resolution": rounded}
    model, run = sdefit.fit(record(readings[sensor], 0.05), **LINEAR), record(readings[sensor][:, :200], 0.05)
    assert np.any(model.record.observation[sensor])
    model.save(tmp_path / "model.sde")
    loaded = sdefit.load(tmp_path / "model.sde")
    assert loaded.record.decisions == model.record.decisions
    assert_array_equal(loaded.filter(run).mean, model.filter(run).mean)
    assert_array_equal(loaded.smooth(run).covariance, model.smooth(run).covariance)


@pytest.mark.parametrize("row", [1500, 2047])
def test_a_modest_glitch_is_found_wherever_a_long_record_is_cut(row):
    readings = noisy_ou(4999, 0.05, 0.05)
    expected = sdefit.fit(record(readings, 0.05), **LINEAR)
    readings[0, row] += 3
    with pytest.warns(UserWarning, match="left out 1 obs"):
        found = sdefit.fit(record(readings, 0.05), **LINEAR)
    assert ou_parameters(found) == pytest.approx(ou_parameters(expected), rel=0.02)


def test_empty_rows_between_the_readings_change_nothing():
    readings, padded = noisy_ou(1000, 0.2, 0.15), np.full((1, 1_000_001, 1), np.nan)
    padded[:, ::1000] = readings
    found, expected = (
        sdefit.fit(record(padded, 0.0002), **LINEAR),
        sdefit.fit(record(readings, 0.2), **LINEAR),
    )
    assert ou_parameters(found) == pytest.approx(ou_parameters(expected), rel=0.1)
    assert found.sensor_noise == pytest.approx(expected.sensor_noise, rel=0.1)


def test_modest_glitches_in_an_oscillator():
    def drift(t, x, u):
        return np.column_stack([x[:, 1], 1.5 * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]])

    rng, times, sigma = np.random.default_rng([SEED, 7]), 0.08 * np.arange(1500), np.array([0.1, 0.3])
    states = fine_paths(drift, lambda t, x, u: sigma, np.array([[2.0, 0]]), times, seed=SEED)
    readings = rng.normal(states, 0.08)
    for k, row in enumerate(rng.choice(np.arange(20, 1480, 20), 15, replace=False)):
        readings[0, row : row + (1 if k < 10 else 4), k % 2] += rng.choice([-1, 1]) * rng.uniform(2, 6)
    run = Experiment.from_paths(times, readings)
    with pytest.warns(UserWarning, match="left out 30 obs"):
        sdefit.SDE(drift, lambda t, x, u: np.diag(sigma**2), sensor_noise=0.08).filter(run)
    with pytest.warns(UserWarning, match="left out 30 obs"):
        model = sdefit.fit(run)
    assert relative_error(model.drift(1.0, states[0]), drift(0, states[0], 0)) < 0.1
    assert model.sensor_noise == pytest.approx([0.08, 0.08], rel=0.25)


def test_a_smooth_control_that_turns_between_readings():
    times, rng = 2.0 * np.arange(1000), np.random.default_rng([SEED, 7])
    response = 3 * (np.cos(2 * times) + 2 * np.sin(2 * times)) / 5
    readings = rng.normal(ou_record(999, 2.0, seed=SEED).ravel() + response, 0.05)
    run = Experiment.from_paths(times, readings, control=lambda t: np.cos(2 * t))
    model = sdefit.fit(run, sensor_noise=0.05, **LINEAR)
    level, pulled, pushed = model.drift(1.0, [[0.0], [1], [0]], [[0.0], [0], [1]]).ravel()
    assert (pulled - level, pushed - level) == pytest.approx((-1, 3), rel=0.1)


def test_paths_of_two_readings_cannot_vouch_for_their_sensor():
    interval = sdefit.fit(record(noisy_ou(1, 0.1, 0.1, paths=3000), 0.1), **LINEAR).sensor_noise_interval()
    assert interval.low < 0.1 < interval.high


def test_a_sensor_with_three_readings_is_named():
    readings = np.dstack([noisy_ou(599, 0.1, 0.1, seed=k) for k in (0, 1)])
    readings[0, np.arange(600) % 200 != 50, 1] = np.nan
    with pytest.raises(ValueError, match="x2 has too few readings to learn from: 3,"):
        sdefit.fit(record(readings, 0.1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(6))
def test_eight_rows_give_a_modest_drift_and_some_diffusion(seed):
    readings = np.dstack([noisy_ou(7, 0.15, 0.12, seed=2 * seed + k) for k in (0, 1)])
    model, x = sdefit.fit(record(readings, 0.15), hidden=0, sensor_noise=0.12), readings[0]
    assert np.std(0.15 * model.drift(0.5, x)) < 2 * np.std(np.diff(x, axis=0))
    assert np.einsum("pii->i", model.diffusion(0.5, x)).min() / 8 > 0.25 / 100


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_steps_of_a_quarter_turn_are_fitted_quietly(seed):
    matrix, times = np.array([[-0.3, 2], [-2, -0.3]]), 0.8 * np.arange(1000)
    states = linear_paths(matrix, 0.49 * np.eye(2), np.zeros((1, 2)), times, 1000 * SEED + seed)
    model = sdefit.fit(record(np.random.default_rng([SEED, seed]).normal(states, 0.3), 0.8), **LINEAR)
    assert relative_error(model.drift(1.0, states[0]), states[0] @ matrix.T) < 0.2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sensor_in_large_units_whose_variance_rests_at_zero():
    states = 1e6 * np.dstack([noisy_ou(1000, 0.1, sensor, seed=k) for k, sensor in enumerate([0, 0.2])])
    assert sdefit.fit(record(states, 0.1), **LINEAR).sensor_noise == pytest.approx([0, 2e5], abs=7e4)
