"""`SDE.filter` and `SDE.smooth` against laws that are worked out without any recursion."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from records import fine_paths, linear_paths, ou_record
from scipy.linalg import block_diag, expm
from scipy.stats import norm

import sdefit
from sdefit import SDE, Experiment, Feedback, Sampled

SEED = 0
SPRING, SHAKING = np.array([[0.0, 1], [-1, -0.4]]), np.diag([0.01, 0.25])


def linear_model(matrix, noise, sensors):
    return SDE(
        lambda t, x, u: x @ matrix.T + (u if u.size else 0), lambda t, x, u: noise, sensor_noise=sensors
    )


def relaxation(sensor=0.1):
    return linear_model(-np.eye(1), 0.25 * np.eye(1), sensor)


def joint_law(matrix, noise, times, start, forcing):
    """The mean (M·n,) and covariance of the states at all `times`, with a `forcing` held on each step."""
    n, zero = len(matrix), 0 * matrix
    mean, kicks = [start.mean(0)], [np.cov(start.T, bias=True).reshape(n, n)]
    loadings = [np.eye(n, n * len(times))]
    for k, dt in enumerate(np.diff(times)):
        flow, reach = np.hsplit(expm(np.block([[matrix, np.eye(n)], [zero, zero]]) * dt)[:n], 2)
        kicks.append(flow @ expm(np.block([[-matrix, noise], [zero, matrix.T]]) * dt)[:n, n:])
        mean.append(flow @ mean[-1] + reach @ forcing[k])
        loadings.append(flow @ loadings[-1] + np.eye(n, n * len(times), n * (k + 1)))
    return np.concatenate(mean), np.vstack(loadings) @ block_diag(*kicks) @ np.vstack(loadings).T


def conditioned(law, readings, sensors, method):
    """Each row's mean (M, n) and covariance (M, n, n), given the `readings` that `method` may use."""
    (mean, covariance), (count, n), y = law, readings.shape, readings.ravel()
    total = covariance + np.diag(np.resize(np.square(sensors), count * n))
    means, covariances = [], []
    for k in range(count):
        own = slice(k * n, (k + 1) * n)
        seen = np.flatnonzero(~np.isnan(y[: own.stop if method == "filter" else None]))
        gain = np.linalg.solve(total[np.ix_(seen, seen)], covariance[seen, own]).T
        means.append(mean[own] + gain @ (y - mean)[seen])
        covariances.append(covariance[own, own] - gain @ covariance[seen, own])
    return np.array(means), np.array(covariances)


def assert_is_exact(model, matrix, noise, run, start, method, forcing=None, tolerance=1e-6):
    forcing = np.zeros(run.states.shape[1:]) if forcing is None else forcing
    law, found = joint_law(matrix, noise, run.times, start, forcing), getattr(model, method)(run, x0=start)
    for path, readings in enumerate(run.states):
        mean, covariance = conditioned(law, readings, model.sensor_noise, method)
        assert_allclose(found.mean[path], mean, atol=tolerance)
        assert_allclose(found.covariance[path], covariance, atol=tolerance)


def noisy(states, sensor):
    return states + np.random.default_rng([SEED, 7]).normal(0, sensor, states.shape)


def spring_record(count=30, paths=1):
    times, start = 0.2 * np.arange(count), np.random.default_rng(SEED).normal(0, 0.5, (max(paths, 8), 2))
    return times, linear_paths(SPRING, SHAKING, start[:paths], times, SEED), start


def squared_errors(found, states):
    """Each estimate's squared error (Q, M, n), as a multiple of the variance that it claims."""
    return (found.mean - states) ** 2 / np.einsum("qmii->qmi", found.covariance)


either = pytest.mark.parametrize("method", ["filter", "smooth"])


@either
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    sensors=st.lists(st.sampled_from([0.0, 0.05, 0.5]), min_size=1, max_size=4),
    paths=st.integers(1, 3),
    missing=st.sampled_from([0.0, 0.3, 0.7]),
    switches=st.integers(0, 5),
    seed=st.integers(0, 10**6),
)
def test_a_linear_model_gives_the_exact_gaussian_law(method, sensors, paths, missing, switches, seed):
    rng, n = np.random.default_rng([SEED, seed]), len(sensors)
    matrix, sigma = rng.normal(0, 0.5, (n, n)) - np.eye(n), rng.normal(0, 0.3, (n, n))
    noise, start = sigma @ sigma.T + 0.05 * np.eye(n), rng.normal(size=(20, n))
    grid = np.cumsum(rng.uniform(0.02, 0.8, 8 + switches))
    rows = np.delete(np.arange(len(grid)), 1 + rng.choice(len(grid) - 2, switches, replace=False))
    forcing = rng.normal(size=(len(grid) - 1, n)) * (switches > 0)
    law = joint_law(matrix, noise, grid, start, forcing)
    states = rng.multivariate_normal(*law, paths, method="eigh").reshape(paths, -1, n)
    readings = np.full(states.shape, np.nan)
    readings[:, rows] = rng.normal(states, sensors)[:, rows]
    readings[:, 1:][rng.random(readings[:, 1:].shape) < missing] = np.nan
    control = Sampled(grid, forcing) if switches else None
    run = Experiment.from_paths(grid[rows], readings[:, rows], control=control)
    found = getattr(linear_model(matrix, noise, sensors), method)(run, x0=start)
    assert_allclose(found.times, grid[rows])
    for path in range(paths):
        mean, covariance = conditioned(law, readings[path], sensors, method)
        assert_allclose(found.mean[path], mean[rows], atol=1e-6)
        assert_allclose(found.covariance[path], covariance[rows], atol=1e-6)


@either
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("paths", [1, 3])
def test_a_start_that_is_known_exactly(method, paths):
    times, start = 0.2 * np.arange(10), np.array([[1.0, 0.0]])
    states = linear_paths(SPRING, SHAKING, start.repeat(paths, 0), times, SEED)
    run = Experiment.from_paths(times, noisy(states, 0.1))
    assert_is_exact(linear_model(SPRING, SHAKING, 0.1), SPRING, SHAKING, run, start, method)


@either
def test_with_no_start_nothing_is_assumed_of_it(method):
    times, states, _ = spring_record()
    readings, wide = noisy(states, 0.1), 300 * np.vstack([np.eye(2), -np.eye(2)])
    found = getattr(linear_model(SPRING, SHAKING, 0.1), method)(Experiment.from_paths(times, readings))
    law = joint_law(SPRING, SHAKING, times, wide, np.zeros((30, 2)))
    mean, covariance = conditioned(law, readings[0], 0.1, method)
    assert_allclose(found.mean[0], mean, atol=1e-5)
    assert_allclose(found.covariance[0], covariance, atol=1e-5)


@either
@pytest.mark.parametrize("unit", [1.0, 1e-8, 1e7])
def test_a_state_that_is_never_read_in_any_units(method, unit):
    times, states, start = spring_record()
    readings = noisy(states, 0.1) * [1, np.nan]
    model = linear_model(SPRING, SHAKING * unit**2, 0.1 * unit)
    found = getattr(model, method)(Experiment.from_paths(times, readings * unit), x0=start * unit)
    law = joint_law(SPRING, SHAKING, times, start, np.zeros((30, 2)))
    mean, covariance = conditioned(law, readings[0], 0.1, method)
    assert_allclose(found.mean[0] / unit, mean, atol=1e-6)
    assert_allclose(found.covariance[0] / unit**2, covariance, atol=1e-6)


@either
@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_a_hidden_state_with_no_start_is_found_in_any_units(method, unit):
    times, states, _ = spring_record(200)
    readings = noisy(states, 0.1) * [1, np.nan]
    expected, found = (
        getattr(linear_model(SPRING, SHAKING * c**2, 0.1 * c), method)(
            Experiment.from_paths(times, c * readings)
        )
        for c in (1, unit)
    )
    assert_allclose(found.mean[:, 10:] / unit, expected.mean[:, 10:], atol=1e-3)
    assert_allclose(found.covariance[:, 10:] / unit**2, expected.covariance[:, 10:], atol=1e-3)


def test_a_sensor_that_is_far_finer_than_the_range_of_its_readings():
    times = np.arange(1000.0)
    model = SDE(lambda t, x, u: 10 + 0 * x, lambda t, x, u: [[0.0]], sensor_noise=0.01)
    found = model.filter(Experiment.from_paths(times, noisy(10 * times, 0.01)))
    assert_allclose(found.covariance.ravel()[:5], 0.01**2 / np.arange(1, 6), rtol=0.05)


@pytest.mark.parametrize("gap", [5, 14, 20])
def test_after_a_long_gap_an_unstable_state_is_where_it_is_read(gap):
    run = Experiment.from_paths([0, 1, 1 + gap], [1.0, 2.5, 7.0])
    found = linear_model(np.eye(1), 0.25 * np.eye(1), 0.1).filter(run, x0=[1.0])
    assert (found.mean[0, -1, 0], found.covariance[0, -1, 0, 0]) == pytest.approx((7, 0.01), rel=0.01)


@either
def test_functions_that_need_one_time_in_each_call(method):
    def drift(t, x, u):
        return (2.0 if t < 2 else math.copysign(1, t - 4)) - x

    times = 0.25 * np.arange(25)
    forcing = np.select([times < 2, times < 4], [2.0, -1], 1)[:, None]
    states = ou_record(24, 0.25, paths=2, seed=SEED, forcing=forcing[:-1, 0])
    model = SDE(drift, lambda t, x, u: [[0.25 + 0 * math.sin(t)]], sensor_noise=0.1)
    run, start = Experiment.from_paths(times, noisy(states, 0.1)), np.array([[-0.4], [0.4]])
    assert_is_exact(model, -np.eye(1), 0.25 * np.eye(1), run, start, method, forcing)


def test_a_diffusion_that_grows_with_time():
    times, readings = np.linspace(0, 2, 9), np.append(0, np.full(8, np.nan))
    model = SDE(lambda t, x, u: 0 * x, lambda t, x, u: [[2 * float(t)]], sensor_noise=0.1)
    found = model.filter(Experiment.from_paths(times, readings), x0=[0.0])
    assert_allclose(found.covariance.ravel(), times**2, atol=1e-8)


def test_a_smooth_control_that_turns_between_readings():
    times = 2.0 * np.arange(20)
    states = np.sin(2 * times) / 2
    run = Experiment.from_paths(times, noisy(states, 0.1), control=lambda t: math.cos(2 * t))
    found = linear_model(np.zeros((1, 1)), 1e-4 * np.eye(1), 0.1).filter(run, x0=[0.0])
    assert_allclose(found.mean.ravel(), states, atol=0.12)


@either
def test_feedback_acts_on_the_true_state(method):
    gain, (times, _, start) = np.array([[0.0, 0], [-2, -1]]), spring_record()
    readings = noisy(linear_paths(SPRING + gain, SHAKING, start[:2], times, SEED), 0.1)
    run = Experiment.from_paths(times, readings, control=Feedback(lambda t, x: x @ gain.T + 0 * float(t)))
    assert_is_exact(linear_model(SPRING, SHAKING, 0.1), SPRING + gain, SHAKING, run, start, method)


@either
def test_a_learned_model(method):
    times, states = 0.1 * np.arange(4001), ou_record(4000, 0.1, seed=SEED)
    readings = noisy(states, 0.15)
    model = sdefit.fit(Experiment.from_paths(times, readings), length_scales=np.inf, diffusion="constant")
    level, ahead = model.drift(1.0, [[0.0], [0.1]])
    matrix, noise = (ahead - level)[None] / 0.1, model.diffusion(1.0, [0.0])
    run, start = Experiment.from_paths(times[:40], readings[:, :40]), np.array([[-0.4], [0.4]])
    assert_is_exact(model, matrix, noise, run, start, method, np.tile(level, (40, 1)), tolerance=1e-3)
    found = getattr(model, method)(Experiment.from_paths(times, readings))
    assert squared_errors(found, states).mean() == pytest.approx(1, abs=0.25)


def test_the_first_reading_of_a_sensor_whose_error_grows_with_it():
    rng, times = np.random.default_rng([SEED, 7]), 0.05 * np.arange(51)
    states = 1 + ou_record(50, 0.05, paths=400, seed=SEED)
    run = Experiment.from_paths(times, states * rng.normal(1, 0.08, states.shape))
    found = sdefit.fit(run).filter(run)
    assert np.std((found.mean - states)[:, 0]) < 0.1
    assert np.mean(found.covariance[:, 0]) ** 0.5 == pytest.approx(0.085, rel=0.25)


def on_a_grid(drift, diffusion, dt, readings, sensor, start):
    """The filter's and the smoother's densities (M, G), by a Markov chain on a fine grid (G,)."""
    x = np.linspace(-2.5, 2.5, 401)
    spread, carried = diffusion(x) / (2 * (x[1] - x[0]) ** 2), drift(x) / (2 * (x[1] - x[0]))
    rates = np.diag((spread + carried)[:-1], 1) + np.diag((spread - carried)[1:], -1)
    chain, chances = expm((rates - np.diag(rates.sum(1))) * dt), norm.pdf(readings[:, None], x, sensor)
    forward, backward = [norm.pdf(x, start.mean(), start.std()) * chances[0]], [np.ones(len(x))]
    for k in range(1, len(readings)):
        forward.append(forward[-1] @ chain * chances[k])
        backward.insert(0, chain @ (backward[0] * chances[-k]))
    return x, {"filter": np.array(forward), "smooth": np.array(forward) * backward}


def test_a_double_well_against_a_grid():
    def drift(x):
        return x - x**3

    def diffusion(x):
        return 0.3 + 0.1 * x**2

    times, start = 0.2 * np.arange(100), np.array([[0.2], [0.8]])
    sigma, first = (lambda t, x, u: diffusion(x) ** 0.5), np.array([[0.5]])
    readings = noisy(fine_paths(lambda t, x, u: drift(x), sigma, first, times, seed=SEED), 0.2)
    model = SDE(lambda t, x, u: drift(x), lambda t, x, u: diffusion(x)[:, :, None], sensor_noise=0.2)
    x, densities = on_a_grid(drift, diffusion, 0.2, readings.ravel(), 0.2, start)
    for method, density in densities.items():
        mean = density @ x / density.sum(1)
        variance = density @ x**2 / density.sum(1) - mean**2
        found = getattr(model, method)(Experiment.from_paths(times, readings), x0=start)
        assert np.mean((found.mean.ravel() - mean) ** 2 / variance) < 0.1**2
        assert np.abs(found.covariance.ravel() / variance - 1).mean() < 0.08


def test_a_nonlinear_state_is_followed_beyond_the_range_of_its_readings():
    times = np.linspace(0, 12, 121)
    curve = 1 / (1 + 19 * np.exp(-times))
    model = SDE(lambda t, x, u: x * (1 - x), lambda t, x, u: [[1e-6]], sensor_noise=0.001)
    found = model.filter(Experiment.from_paths(times, np.where(times < 1, curve, np.nan)))
    assert_allclose(found.mean.ravel(), curve, atol=0.01)


@either
@pytest.mark.parametrize("velocity", [1, np.nan], ids=["read", "hidden"])
def test_the_covariances_of_a_nonlinear_model_are_calibrated(method, velocity):
    def duffing(t, x, u):
        return np.column_stack([x[:, 1], x[:, 0] - x[:, 0] ** 3 - 0.4 * x[:, 1]])

    times, start = 0.2 * np.arange(100), np.random.default_rng(SEED).normal(0, 0.7, (100, 2))
    states = fine_paths(duffing, lambda t, x, u: np.array([0.1, 0.5]), start, times, seed=SEED)
    run = Experiment.from_paths(times, noisy(states, 0.1) * [1, velocity])
    found = getattr(SDE(duffing, lambda t, x, u: SHAKING, sensor_noise=0.1), method)(run, x0=start)
    errors = squared_errors(found, states)
    assert errors.mean((0, 1)) == pytest.approx([1, 1], abs=0.1)
    assert (errors < 1.645**2).mean((0, 1)) == pytest.approx([0.9, 0.9], abs=0.02)


@either
@pytest.mark.parametrize("size", [6.0, -9999.0])
@pytest.mark.parametrize("rows", [[0], [199], [80], [80, 81, 82], [0, 50, 51, 120, 199]], ids=str)
def test_glitches_count_as_missing_readings(method, rows, size):
    times, readings = 0.02 * np.arange(200), noisy(ou_record(199, 0.02, seed=SEED), 0.05).ravel()
    estimate, hit = getattr(relaxation(0.05), method), np.isin(np.arange(200), rows)
    with pytest.warns(UserWarning, match=rf"left out {len(rows)} obs.* t = {times[rows[0]]:g};"):
        found = estimate(Experiment.from_paths(times, readings + size * hit), x0=[[-0.4], [0.4]])
    expected = estimate(Experiment.from_paths(times, np.where(hit, np.nan, readings)), x0=[[-0.4], [0.4]])
    assert_allclose(found.mean, expected.mean, atol=1e-6)
    assert_allclose(found.covariance, expected.covariance, atol=1e-6)


@pytest.mark.filterwarnings("error:left out")
@pytest.mark.parametrize("size", [2.0, 50.0])
def test_a_jump_that_stays_is_no_glitch(size):
    kick = np.eye(399)[200] * size / 0.02
    states = ou_record(399, 0.02, seed=SEED, forcing=kick)
    found = relaxation(0.05).filter(Experiment.from_paths(0.02 * np.arange(400), noisy(states, 0.05)))
    assert_allclose(found.mean[:, 208:], states[:, 208:], atol=0.25)


@pytest.mark.filterwarnings("error:left out")
def test_a_pulse_that_the_control_explains_is_no_glitch():
    times, forcing = np.arange(300.0), 30 * np.eye(299)[100:103].sum(0)
    states = ou_record(299, 1.0, theta=3, seed=SEED, forcing=forcing)
    run = Experiment.from_paths(times, noisy(states, 0.01), control=Sampled(times, forcing))
    found = linear_model(-3 * np.eye(1), 0.25 * np.eye(1), 0.01).filter(run)
    assert_allclose(found.mean, states, atol=0.06)


PAIR = Experiment.from_paths([0, 1, 2], [[[0.1, 0.2], [0.3, -0.1], [0.2, 0.4]]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run": Experiment.from_snapshots([0, 1], [np.eye(2), np.eye(2)])}, "tracked paths"),
        ({"x0": [0.0, 0, 0]}, "x0 must have shape"),
        ({"x0": [0.0, np.nan]}, "x0"),
        ({"sensor_noise": [0.1, 0.1, 0.1]}, "one for each of the 2 states"),
        ({"sensor_noise": -0.1}, "zero or positive"),
        ({"sensor_noise": np.nan}, "sensor_noise"),
        ({"drift": lambda t, x, u: x[:, :1]}, "drift function must return shape"),
        ({"drift": lambda t, x, u: np.log(x - 5)}, "not finite near t = 0"),
        ({"diffusion": lambda t, x, u: np.ones(2)}, "diffusion function must return"),
        ({"diffusion": lambda t, x, u: [[1, 0], [0.9, 0.1]]}, "symmetric"),
        ({"diffusion": lambda t, x, u: -np.eye(2)}, "diffusion"),
    ],
)
def test_bad_input_is_named(changes, message):
    parts = {"drift": lambda t, x, u: -x, "diffusion": lambda t, x, u: np.eye(2), "sensor_noise": 0.1}
    parts |= changes
    run, x0 = parts.pop("run", PAIR), parts.pop("x0", None)
    with pytest.raises(ValueError, match=message):
        SDE(**parts).filter(run, x0=x0)


@pytest.mark.parametrize("row", [0, 199])
@pytest.mark.parametrize("size", [1.5, -1.5])
def test_a_modest_glitch_at_the_end_of_a_path(row, size):
    readings = noisy(ou_record(199, 0.02, seed=SEED), 0.05).ravel() + size * (np.arange(200) == row)
    with pytest.warns(UserWarning, match=f"left out 1 obs.* t = {0.02 * row:g};"):
        relaxation(0.05).filter(Experiment.from_paths(0.02 * np.arange(200), readings))


def test_a_drift_that_turns_between_readings():
    times = 2.0 * np.arange(20)
    model = SDE(lambda t, x, u: math.cos(2 * t) + 0 * x, lambda t, x, u: [[1e-4]], sensor_noise=0.1)
    found = model.filter(Experiment.from_paths(times, np.append(0, np.full(19, np.nan))), x0=[0.0])
    assert_allclose(found.mean.ravel(), np.sin(2 * times) / 2, atol=0.01)


@either
def test_an_exact_sensor_leaves_no_variance_and_never_less(method):
    times, states, _ = spring_record(500)
    run = Experiment.from_paths(times, noisy(states, [0, 0.1]))
    variances = getattr(linear_model(SPRING, SHAKING, [0, 0.1]), method)(run).covariance[..., 0, 0]
    assert 0 <= variances.min() <= variances.max() < 1e-12


def test_a_diffusion_that_is_negative_beside_the_states_is_zero_there():
    run = Experiment.from_paths(0.1 * np.arange(6), [0.3, 0.2, -0.1, -0.2, 0.1, 0.3])
    found, expected = (
        SDE(lambda t, x, u: 0.1 - x, diffusion, sensor_noise=0.2).filter(run)
        for diffusion in (lambda t, x, u: x[:, None], lambda t, x, u: x[:, None].clip(0))
    )
    assert_allclose(found.covariance, expected.covariance)
