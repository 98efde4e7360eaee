"""Records on which a plain regression fails: coarse, short, fast, or read by noisy sensors."""

import numpy as np
import pytest
from records import fine_paths, ou_parameters, ou_record, relative_error

import sdefit
from sdefit import Experiment, Sampled


def read_with(noise, states, seed=0):
    return states + np.random.default_rng([seed, 7]).normal(0, noise, states.shape)


def duffing(t, x, u):
    return np.column_stack([x[:, 1], x[:, 0] - x[:, 0] ** 3 - 0.4 * x[:, 1]])


def duffing_paths(dt, count, steps):
    times, start = dt * np.arange(steps), np.random.default_rng(0).normal(size=(count, 2))
    return times, fine_paths(duffing, lambda t, x, u: np.array([0.1, 0.5]), start, times, substeps=20)


def test_a_nonlinear_drift_from_coarse_steps():
    times, paths = duffing_paths(0.4, 2000, 25)
    model, x = sdefit.fit(Experiment.from_paths(times, paths)), paths[:, 5]
    assert relative_error(model.drift(1.0, x), duffing(0, x, 0)) < 0.02
    assert relative_error(model.diffusion(1.0, x), np.diag([0.01, 0.25])) < 0.05


def test_a_fast_nonlinear_system_with_noisy_sensors():
    times, paths = duffing_paths(0.1, 600, 100)
    model, x = sdefit.fit(Experiment.from_paths(times, read_with(0.1, paths))), paths[:, 20]
    assert relative_error(model.drift(1.0, x), duffing(0, x, 0)) < 0.03
    assert relative_error(model.diffusion(1.0, x), np.diag([0.01, 0.25])) < 0.08
    assert model.sensor_noise == pytest.approx([0.1, 0.1], rel=0.05)


@pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-3), (0.003, 0.05), (0.01, 0.1)])
def test_one_growth_curve(noise, tolerance, seed):
    times = np.linspace(0, 10, 80)
    curve = 1 / (1 + 19 * np.exp(-times))
    model = sdefit.fit(Experiment.from_paths(times, read_with(noise, curve, seed)))
    x = np.linspace(0.1, 0.9, 9)[:, None]
    assert relative_error(model.drift(5.0, x), x * (1 - x)) < tolerance


@pytest.mark.parametrize("seed", range(3))
def test_step_responses_with_no_noise_but_the_sensors(seed):
    times, u = 0.05 * np.arange(601), np.repeat([1.0, -1, 2, 0, 1.5, -0.5], 100)
    readings = read_with(0.03, ou_record(600, 0.05, sigma=0, forcing=u), seed)
    model = sdefit.fit(Experiment.from_paths(times, readings, control=Sampled(times, u)))
    x = np.linspace(-0.5, 1.5, 9)[:, None]
    assert relative_error(model.drift(9.0, x, x[::-1]), x[::-1] - x) < 0.03
    assert model.diffusion(9.0, x, x).max() < 0.02 * 2 * 0.03**2 / 0.05
    assert model.sensor_noise == pytest.approx([0.03], rel=0.12)


def test_rare_jumps_do_not_pass_for_a_varying_diffusion():
    rng = np.random.default_rng(0)
    kicks = rng.normal(0, 10, (100, 300)) * (rng.random((100, 300)) < 0.01)
    states = ou_record(300, 0.05, paths=100, forcing=kicks)
    assert sdefit.fit(Experiment.from_paths(0.05 * np.arange(301), states)).record.diffusion == "constant"


def relaxing(times, count, seed=0):
    """Exact paths of dX = −X dt + dW, from its stationary law."""
    rng = np.random.default_rng(seed)
    paths = rng.normal(0, 0.5**0.5, (count, len(times), 1))
    for k, decay in enumerate(np.exp(-np.diff(times))):
        paths[:, k + 1] = decay * paths[:, k] + (1 - decay**2) ** 0.5 * paths[:, k + 1]
    return paths


def assert_relaxes(times, readings, tolerance=0.06):
    model, x = sdefit.fit(Experiment.from_paths(times, readings)), np.linspace(-1.2, 1.2, 9)[:, None]
    assert relative_error(model.drift(1.0, x), -x) < tolerance
    assert relative_error(model.diffusion(1.0, x), np.ones((9, 1, 1))) < tolerance


def test_sensors_whose_errors_are_correlated():
    times = 0.05 * np.arange(1000)
    paths = np.concatenate([relaxing(times, 100, seed) for seed in (0, 1)], axis=2)
    errors = read_with(0.2, np.zeros_like(paths)) @ [[1, 0.8], [0, 0.6]]
    model = sdefit.fit(Experiment.from_paths(times, paths + errors))
    assert model.diffusion(1.0, [0.0, 0.0]) == pytest.approx(np.eye(2), abs=0.05)


def test_a_sensor_whose_error_grows_with_the_reading():
    times = 0.05 * np.arange(1000)
    paths = relaxing(times, 200)
    assert_relaxes(times, paths * read_with(0.3, np.ones_like(paths)))


def test_paths_that_were_read_by_different_sensors():
    times = 0.05 * np.arange(1000)
    assert_relaxes(times, read_with(np.repeat([0.05, 0.4], 50)[:, None, None], relaxing(times, 100)))


@pytest.mark.parametrize("noise", [0, 0.1])
def test_readings_that_come_in_bursts(noise):
    times = np.cumsum(np.tile([0.001] * 9 + [0.2], 300))
    assert_relaxes(times, read_with(noise, relaxing(times, 100)))


def test_fast_readings_that_are_mostly_noise():
    times = 0.01 * np.arange(3000)
    assert_relaxes(times, read_with(0.5, relaxing(times, 200)), 0.08)


def test_uneven_steps_that_reach_past_the_relaxation_time():
    times = np.cumsum(np.random.default_rng(3).exponential(1.0, 200))
    assert_relaxes(times, relaxing(times, 200))


def test_a_known_sensor_noise_is_taken_out_of_paths_of_two_readings():
    times = np.array([0, 0.2])
    run = Experiment.from_paths(times, read_with(0.3, relaxing(times, 50_000)))
    assert ou_parameters(sdefit.fit(run, sensor_noise=0.3)) == pytest.approx((1, 1), rel=0.08)


def test_a_first_experiment_whose_steps_all_count_as_gaps():
    coarse, fine = 0.5 * np.arange(4), 0.01 * np.arange(1000)
    runs = [
        Experiment.from_paths(t, read_with(0.1, relaxing(t, q))) for t, q in ((coarse, 5000), (fine, 100))
    ]
    assert sdefit.fit(runs).diffusion(1.0, [0.0]).item() == pytest.approx(1, rel=0.06)
