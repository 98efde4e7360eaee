import numpy as np
import pytest
from records import fine_paths, linear_paths, ou_parameters, ou_record, relative_error

import sdefit
from sdefit import Experiment, Sampled
from sdefit.data.steps import Steps, cut_into_steps
from sdefit.estimators.paths.parts import grouped

X = np.linspace(-1, 1, 21)[:, None]


def record(states, dt, **options):
    return Experiment.from_paths(dt * np.arange(states.shape[1]), states, **options)


@pytest.mark.parametrize("dt", [0.01, 0.1])
def test_diffusion_is_sigma_squared_at_any_step(dt):
    model = sdefit.fit(record(ou_record(40_000, dt), dt))
    assert ou_parameters(model)[1] == pytest.approx(0.25, rel=0.02)
    assert (model.record.method, model.record.diffusion) == ("transition", "constant")
    assert not model.sensor_noise.any()


def test_coarse_sampling_is_not_biased():
    model = sdefit.fit(record(ou_record(1_000_000, 0.5), 0.5))
    assert ou_parameters(model) == pytest.approx((1, 0.25), rel=0.01)


def test_sensor_noise_is_kept_out_of_drift_and_diffusion():
    clean = ou_record(1_000_000, 0.05)
    model = sdefit.fit(record(clean + np.random.default_rng(1).normal(0, 0.1, clean.shape), 0.05))
    assert ou_parameters(model) == pytest.approx((1, 0.25), rel=0.03)
    assert model.sensor_noise == pytest.approx([0.1], rel=0.03)


def test_quantisation_is_kept_out_too():
    model = sdefit.fit(record(np.round(ou_record(400_000, 0.05) / 0.15) * 0.15, 0.05))
    assert ou_parameters(model) == pytest.approx((1, 0.25), rel=0.04)
    assert model.sensor_noise == pytest.approx([0.15 / 12**0.5], rel=0.06)


def test_noise_in_proportion_to_the_reading_is_still_a_sensors():
    clean = 1 + ou_record(400_000, 0.05)
    model = sdefit.fit(record(clean * np.random.default_rng(1).normal(1, 0.08, clean.shape), 0.05))
    assert model.diffusion(1.0, X / 2 + 1).mean() == pytest.approx(0.25, rel=0.08)


def test_sensor_noise_can_be_pinned_or_turned_off():
    clean = ou_record(200_000, 0.05)
    run = record(clean + np.random.default_rng(1).normal(0, 0.1, clean.shape), 0.05)
    assert ou_parameters(sdefit.fit(run, sensor_noise=0.1))[1] == pytest.approx(0.25, rel=0.04)
    assert ou_parameters(sdefit.fit(run, sensor_noise=0))[1] > 0.55


def test_a_noisy_closed_loop_log_gives_the_open_loop_system():
    rng, dt, decay = np.random.default_rng(0), 0.05, np.exp(-0.05)
    x, readings, controls = np.zeros((2000, 1)), [], []
    for k in range(200):
        if k % 10 == 0:
            reference = rng.normal(size=x.shape)
        readings.append(x + rng.normal(0, 0.1, x.shape))
        controls.append(reference - 2 * readings[-1])
        x = decay * x + (1 - decay) * controls[-1] + rng.normal(0, (0.125 * (1 - decay**2)) ** 0.5, x.shape)
    log = Sampled(dt * np.arange(200), np.stack(controls, 1))
    model = sdefit.fit(record(np.stack(readings, 1), dt, control=log))
    assert relative_error(model.drift(1.0, X / 2, X[::-1]), X[::-1] - X / 2) < 0.04


def test_the_drift_is_at_least_second_order_in_the_step():
    def error(dt):
        times, start = dt * np.arange(6), np.linspace(-1.5, 1.5, 400)[:, None]
        paths = fine_paths(lambda t, x, u: x - x**3, lambda t, x, u: 0, start, times, substeps=100)
        return relative_error(sdefit.fit(Experiment.from_paths(times, paths)).drift(0.0, X), X - X**3)

    assert error(0.1) < error(0.4) / 16
    assert max(error(0.8), error(0.4), error(0.025)) < 1e-3


def test_two_paths_of_unequal_length_each_with_its_own_control():
    runs = []
    for seed, count in enumerate((100, 101)):
        u = np.random.default_rng(10 + seed).uniform(-3, 3, count - 1)
        states = ou_record(count - 1, 0.1, sigma=0.05, seed=seed, forcing=u)
        runs.append(record(states, 0.1, control=Sampled(0.1 * np.arange(count), u)))
    assert relative_error(sdefit.fit(runs).drift(1.0, X / 2, X[::-1]), X[::-1] - X / 2) < 0.05


def test_many_short_paths_with_missing_coordinates():
    rng, matrix, times = np.random.default_rng(0), np.array([[-1, 1], [-1, -1.0]]), 0.1 * np.arange(10)
    paths = linear_paths(matrix, 0.25 * np.eye(2), rng.normal(0, 2, (500, 2)), times)
    paths[rng.random(paths.shape) < 0.08] = np.nan
    lengths = rng.integers(5, 11, 500)
    model = sdefit.fit([Experiment.from_paths(times[:m], p[:m]) for p, m in zip(paths, lengths, strict=True)])
    x = rng.normal(size=(50, 2))
    assert relative_error(model.drift(0.3, x), x @ matrix.T) < 0.08
    assert relative_error(model.diffusion(0.3, x), 0.25 * np.eye(2)) < 0.08


def test_no_step_spans_two_paths():
    times, start = 0.1 * np.arange(5), np.resize([10.0, -10.0], (1000, 1))
    paths = linear_paths(np.zeros((1, 1)), np.array([[0.25]]), start, times)
    model = sdefit.fit(Experiment.from_paths(times, paths))
    assert model.diffusion(0.1, [[10], [-10]]).ravel() == pytest.approx(0.25, rel=0.06)


def test_a_gap_in_the_record_does_no_harm():
    states, times = ou_record(60_000, 0.05), 0.05 * np.arange(60_001)
    states[:, (times % 100 > 50) & (times % 100 < 80)] = np.nan
    assert ou_parameters(sdefit.fit(Experiment.from_paths(times, states))) == pytest.approx(
        (1, 0.25), rel=0.06
    )


def test_cutting_a_record_into_parts_loses_and_repeats_no_step():
    states = ou_record(99, 0.1, paths=3)
    states[:, 3::5] = np.nan
    run = record(
        states, 0.1, control=Sampled(0.1 * np.arange(100), np.random.default_rng(0).random((3, 99, 1)))
    )
    whole, count = cut_into_steps(run)
    cut = Steps.join([cut_into_steps(piece)[0] for group in grouped([run], 16) for piece in group])
    assert count == np.isfinite(states).sum() - 3
    np.testing.assert_allclose(np.sort(cut.end), np.sort(whole.end))


def test_one_state_with_three_controls():
    u = np.random.default_rng(0).normal(size=(20_000, 3))
    states = ou_record(20_000, 0.1, forcing=u @ [1, -2, 0])
    model = sdefit.fit(record(states, 0.1, control=Sampled(0.1 * np.arange(20_001), u)))
    assert model.drift(1.0, np.zeros((3, 1)), np.eye(3)).ravel() == pytest.approx([1, -2, 0], abs=0.04)


def test_as_many_times_as_controls():
    rng, runs = np.random.default_rng(0), []
    for seed in range(40):
        u = rng.normal(size=(3, 3))
        states = ou_record(2, 0.1, paths=200, seed=seed, forcing=u[:2] @ [1, -2, 0.5])
        runs.append(record(states, 0.1, control=Sampled(0.1 * np.arange(3), u)))
    assert sdefit.fit(runs).drift(0.1, np.zeros((3, 1)), np.eye(3)).ravel() == pytest.approx(
        [1, -2, 0.5], abs=0.06
    )


def test_a_linear_control_is_right_beyond_its_range():
    runs = [
        record(ou_record(100, 0.1, paths=200, seed=k, forcing=u), 0.1, control=u)
        for k, u in enumerate(X[::4, 0])
    ]
    assert relative_error(sdefit.fit(runs).drift(1.0, X + 1, 2.0), 2 - (X + 1)) < 0.04


@pytest.mark.parametrize(("paths", "span"), [(300, 10), (1, 1500)])
def test_forcing_in_time_on_a_record_that_starts_late(paths, span):
    times = np.arange(5, 5 + span, 0.05)
    forced = (np.sin(times) - np.cos(times)) / 2
    model = sdefit.fit(
        Experiment.from_paths(times, ou_record(len(times) - 1, 0.05, paths=paths) + forced[:, None])
    )
    t, x = times[::7], forced[::7, None] + 0.2
    assert relative_error(model.drift(t, x), np.sin(t)[:, None] - x) < 0.08


def test_simulated_paths_are_as_rough_as_the_observed_ones():
    run = record(ou_record(200, 0.05, paths=200), 0.05)
    forecast = sdefit.fit(run).simulate(run.states[:, 0], run.times, rng=0)
    variations = [np.sum(np.diff(paths.states, axis=1) ** 2) for paths in (forecast, run)]
    assert variations[0] == pytest.approx(variations[1], rel=0.03)


def test_a_state_with_no_noise_of_its_own():
    matrix, noise = np.array([[0, 1], [-2, -0.5]]), np.diag([0, 0.09])
    times, start = 0.1 * np.arange(80), np.random.default_rng(0).normal(size=(1500, 2))
    model = sdefit.fit(Experiment.from_paths(times, linear_paths(matrix, noise, start, times)))
    assert relative_error(model.drift(1.0, start), start @ matrix.T) < 0.01
    assert model.diffusion(1.0, [0, 0]) == pytest.approx(noise, abs=2e-3)
    assert model.diffusion(1.0, [0, 0])[0, 0] < 1e-5


@pytest.mark.parametrize(
    ("sigma", "structure"),
    [
        (lambda x: np.array([0.3, 0.6]) + 0 * x, "constant"),
        (lambda x: (0.5 + 0.3 * np.tanh(x[:, :1])) * [1, 2], "scalar"),
        (lambda x: 0.5 + 0.3 * np.tanh(x * [1, -1]), "diagonal"),
    ],
)
def test_auto_takes_the_simplest_diffusion_that_fits(sigma, structure):
    times, start = 0.05 * np.arange(100), np.random.default_rng(0).normal(size=(600, 2))
    paths = fine_paths(lambda t, x, u: -x, lambda t, x, u: sigma(x), start, times)
    model, x = sdefit.fit(Experiment.from_paths(times, paths)), paths[:200, 20]
    assert model.record.diffusion == structure
    assert relative_error(model.diffusion(1.0, x), sigma(x)[:, :, None] ** 2 * np.eye(2)) < 0.04


def test_feedback_controls():
    times, runs = 0.05 * np.arange(100), []
    for seed, (gain, level) in enumerate([(0, 1), (1, -1), (2, 0.5), (0.5, 0)]):

        def law(t, x, gain=gain, level=level):
            return level - gain * np.tanh(x)

        start = np.random.default_rng(seed).normal(size=(300, 1))
        paths = fine_paths(lambda t, x, u: u - x, lambda t, x, u: 0.5, start, times, law, seed)
        runs.append(Experiment.from_paths(times, paths, control=sdefit.Feedback(law)))
    assert relative_error(sdefit.fit(runs).drift(1.0, X, -X), -2 * X) < 0.04


def test_too_few_steps_is_an_error():
    with pytest.raises(ValueError, match="2 steps"):
        sdefit.fit(Experiment.from_paths([0, 1, 2], [0.0, 1.0, 0.5]))
