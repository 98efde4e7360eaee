"""Default fits to records that hide a state or a delay, and to some that hide none."""

import numpy as np
import pytest
from records import fine_paths, linear_paths, ou_record
from scipy import signal

import sdefit
from sdefit import Experiment, Sampled

pytestmark = pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")
TIMES = 0.1 * np.arange(600)


def held(seed, every=15, rows=600):
    return np.repeat(np.random.default_rng([seed, 3]).uniform(-1, 1, rows // every), every)


def response(system, u, tenths=0):
    """The exact answer to a held input that acts some tenths of a step late."""
    fine = np.append(np.zeros(tenths), np.repeat(u, 10))[: 10 * len(u)]
    return signal.lsim(system, fine, 0.01 * np.arange(len(fine)), interp=False)[1][::10]


def logged(y, u, noise=0.01):
    readings = y + np.random.default_rng(4).normal(0, noise, y.shape)
    return Experiment.from_paths(TIMES, readings, control=Sampled(TIMES, u))


def forecast(model, run, **options):
    history = run.piece(rows=slice(30))
    return model.simulate(history, run.times[29:], control=run.control, n_paths=64, rng=0, **options).states


def error(model, y, u):
    return np.sqrt(np.mean((np.median(forecast(model, logged(y, u)), axis=0)[:, 0] - y[29:]) ** 2)) / y.std()


LAGS = [1], [0.5, 1.5, 1]


def test_a_repeated_test_signal_is_not_learned_as_a_function_of_time():
    u = np.tile(held(0, 10, 100), 6)
    model = sdefit.fit(logged(response(LAGS, u), u))
    assert model.n_hidden == 1
    assert not model.drift_field.inputs[:, 0].any()
    assert error(model, response(LAGS, held(1)), held(1)) < 0.03


def test_a_delay_between_steps_needs_no_hidden_state():
    model = sdefit.fit(logged(response(([2], [1, 1]), held(0), tenths=74), held(0)))
    assert model.n_hidden == 0
    assert model.delays == pytest.approx([0.74], abs=0.02)


def test_each_control_has_its_own_delay():
    u = np.column_stack([held(0), held(1, 10)])
    y = response(([1], [1, 1]), u[:, 0]) - response(([1], [1, 1]), u[:, 1], tenths=45)
    assert sdefit.fit(logged(y, u)).delays == pytest.approx([0, 0.45], abs=0.03)


def test_second_order_motion_that_is_seen_only_in_position():
    matrix, times = np.array([[0, 1], [-4, -0.6]]), 0.1 * np.arange(4000)
    paths = linear_paths(matrix, np.diag([0, 1.0]), np.zeros((1, 2)), times)
    model = sdefit.fit(Experiment.from_paths(times, paths[:, :, :1]))
    assert model.n_hidden == 1
    poles = np.linalg.eigvals(model.drift_field.slope[:, 1:])
    assert np.sort_complex(poles) == pytest.approx(np.sort_complex(np.linalg.eigvals(matrix)), abs=0.15)
    states = model.smooth(Experiment.from_paths(times, paths[:, :, :1])).mean[0]
    design, velocity = np.column_stack([np.ones(4000), states]), paths[0, :, 1]
    assert np.std(velocity - design @ np.linalg.lstsq(design, velocity)[0]) < 0.3 * velocity.std()


def test_noise_that_grows_with_a_hidden_velocity():
    def drift(t, x, u):
        return np.column_stack([x[:, 1], -2 * x[:, 0] - 1.5 * x[:, 1]])

    def sigma(t, x, u):
        return np.column_stack([0 * x[:, 0], np.sqrt(0.2 + x[:, 1] ** 2)])

    times = 0.05 * np.arange(3000)
    run = Experiment.from_paths(times, fine_paths(drift, sigma, np.zeros((1, 2)), times)[:, :, :1])
    model = sdefit.fit(run, hidden=1)
    states = model.smooth(run).mean[0, 100:]
    speeds = model.drift(0.0, states)[:, 0]
    unit = (model.drift(0.0, states + np.array([0, 1e-3]))[:, 0] - speeds) / 1e-3
    noise = unit**2 * model.diffusion(0.0, states)[:, 1, 1]
    assert np.median(noise / (0.2 + speeds**2)) == pytest.approx(1, abs=0.2)
    assert np.corrcoef(speeds**2, noise)[0, 1] > 0.8
    assert not sdefit.fit(run, hidden=1, diffusion="constant").diffusion_field.inputs.any()


def test_a_constant_that_differs_between_individuals():
    levels = np.random.default_rng(0).normal(size=(60, 1, 1))
    times, paths = 0.1 * np.arange(80), ou_record(79, 0.1, theta=2, paths=60) + levels
    model = sdefit.fit(Experiment.from_paths(times, paths))
    assert model.n_hidden == 1
    ahead = model.simulate(Experiment.from_paths(times[:40], paths[:, :40]), times[[39, 79]], rng=0).states
    assert np.std(ahead[:, 1] - levels[:, 0]) < 0.5  # without its own level, a path strays by about one


def test_a_saturating_sensor_is_fitted_with_bands_that_cover():
    def plant(u):
        return np.tanh(2 * response(LAGS, u))

    model, new = sdefit.fit(logged(plant(held(0)), held(0))), logged(plant(0.8 * held(1)), 0.8 * held(1))
    assert error(model, plant(0.8 * held(1)), 0.8 * held(1)) < 0.08
    paths = forecast(model, new, uncertainty=True)[..., 0]
    low, high = np.quantile(
        paths + np.random.default_rng(0).normal(0, model.sensor_noise, paths.shape), [0.05, 0.95], axis=0
    )
    assert np.mean((low < new.states[0, 29:, 0]) & (new.states[0, 29:, 0] < high)) > 0.7


def test_an_unstable_plant_in_a_noisy_loop_stays_unstable():
    rng, x, states, controls = np.random.default_rng(0), np.zeros(2), [], []
    for reference in np.repeat(rng.uniform(-1, 1, 100), 15):
        states.append(x[0] + rng.normal(0, 0.005))
        controls.append(4 * (reference - states[-1]) - 25 * (states[-1] - states[max(len(states) - 2, 0)]))
        for _ in range(10):
            x = x + 0.01 * np.array([x[1], x[0] + controls[-1]]) + [0, rng.normal(0, 0.02)]
    times = 0.1 * np.arange(1500)
    model = sdefit.fit(Experiment.from_paths(times, states, control=Sampled(times, controls)))
    assert np.linalg.eigvals(model.drift_field.slope[:, 1:-1]).real.max() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_fully_measured_system_gets_no_hidden_state(noise):
    u = held(0)
    paths = fine_paths(
        lambda t, x, u: u + x - x**3, lambda *_: 0.4, np.zeros((3, 1)), TIMES, lambda t, x: u[int(t / 0.1)]
    )
    model = sdefit.fit(logged(paths, u, noise))
    assert (model.n_hidden, *model.delays) == (0, 0)


def test_a_tie_in_free_runs_keeps_the_model_of_the_measured_states():
    """Forcing in time starts the search, and the noise leaves every model's free runs equally wrong."""
    u = held(0)

    def drift(t, x, u):
        return 2 * u + np.sin(1.3 * t) - 2 * x

    paths = fine_paths(drift, lambda *_: 0.4, np.zeros((3, 1)), TIMES, lambda t, x: u[int(t / 0.1)])
    model = sdefit.fit(logged(paths, u, noise=0))
    assert "in vain" in model.record.decisions["search for hidden states"]
    assert model.diffusion(0.0, [0.0], 0.0)[0, 0] == pytest.approx(0.16, rel=0.2)


def test_seasonal_forcing_is_found_beside_a_hidden_lag():
    def plant(u):
        return response(LAGS, u + 0.5 * np.sin(1.3 * (TIMES + 0.05)))

    assert error(sdefit.fit(logged(plant(held(0)), held(0))), plant(held(1)), held(1)) < 0.06


def test_a_constant_column_beside_a_hidden_state():
    def both(u):
        return np.column_stack([np.full(600, 7.0), logged(response(LAGS, u), u).states[0]])

    train, test = (
        Experiment.from_paths(TIMES, both(u), control=Sampled(TIMES, u)) for u in (held(0), held(1))
    )
    paths = forecast(sdefit.fit(train), test)
    assert np.median(paths, axis=0) == pytest.approx(test.states[0, 29:], abs=0.06)


def test_the_options_say_how_many_states_and_whether_time_is_an_input():
    run = logged(response(LAGS, held(0)), held(0))
    assert (sdefit.fit(run, hidden=0).n_hidden, sdefit.fit(run, hidden=2).n_hidden) == (0, 2)
    forced = Experiment.from_paths(TIMES, ou_record(599, 0.1, paths=20) + np.sin(TIMES)[:, None])
    models = [sdefit.fit(forced, hidden=0, time_dependent=choice) for choice in ("auto", False)]
    assert [model.drift_field.inputs[0, 0] for model in models] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 9}, "from 0 to 8"),
        ({"hidden": "some"}, "from 0 to 8"),
        ({"time_dependent": "no"}, "True or False"),
        ({"hidden": 1, "ridge": 1e-3}, "leave out"),
        ({"hidden": 1, "method": "weak"}, "tracked paths"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        sdefit.fit(logged(held(0), held(0)), **options)
