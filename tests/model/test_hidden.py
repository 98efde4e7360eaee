"""Hidden states, delays and histories against closed forms."""

import pickle

import numpy as np
import pytest
from handmade import random_model
from lags import INLET, SERIES, linear, logged, step_response, two_lags
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm, solve_continuous_lyapunov

import sdefit
from sdefit import SDE, Experiment, ExtrapolationWarning, Feedback, LearnedSDE, Sampled
from sdefit.model.hidden import with_hidden_states

TIMES = np.linspace(0, 4, 41)
NOISY = {"delay": 0.33, "noise": (0.01, 0.2), "sensor": 0.05}


def path(model, x0, times, control):
    return model.simulate(x0, times, control=control, n_paths=2, rng=0, step=0.01).states[0, :, 0]


def test_only_the_measured_states_show():
    model = two_lags(**NOISY)
    assert isinstance(model, LearnedSDE)
    assert (model.n_hidden, model.delays.tolist(), model.names.state) == (1, [0.33], ("x",))
    assert model.sensor_noise.shape == model.floor.shape == model.sensor_noise_interval().low.shape == (1,)
    assert "hidden states: h1\ndelays: u by 0.33" in model.summary()
    assert (model.full.n_hidden, model.full.delays.tolist(), model.full.names.state) == (0, [0], ("x", "h1"))
    forecast = model.simulate([0.0], TIMES, control=0.5, n_paths=64, rng=0, uncertainty=True)
    assert forecast.states.shape == (64, 41, 1)
    assert model.draw(np.random.default_rng(0)).delays == [0.33]


@pytest.mark.parametrize("delay", [0.0, 0.37, 0.5, 9.0])
@pytest.mark.parametrize(
    "control",
    [lambda t: float(t >= 1), Sampled([0, 1, 4], [0, 1]), Feedback(lambda t, x: 0 * x + (t >= 1))],
    ids=["function", "sampled", "feedback"],
)
def test_a_step_through_two_lags_and_a_delay(control, delay):
    found = path(two_lags(delay), [0, 0], TIMES, control)
    assert_allclose(found, step_response(TIMES - 1 - delay), atol=3e-3)


def test_each_control_has_its_own_delay():
    model = linear([[-1]], [[1, 2]], [0], delays=[0.25, 1.13])
    ramps = Sampled([0, 4], [[0, 0], [2, 1]], hold="linear")
    late = np.maximum(TIMES[:, None] - model.delays, 0)
    assert_allclose(path(model, [0], TIMES, ramps), (late - 1 + np.exp(-late)).sum(1) / 2, atol=1e-4)


def test_without_a_history_the_first_value_has_held():
    assert_allclose(
        path(two_lags(0.7), [0, 0], TIMES, lambda t: float(t >= 0)), step_response(TIMES), atol=1e-4
    )


def test_delayed_feedback_solves_the_delay_equation():
    """`x' = −x − x(t − 0.7)`, from a constant past, by the method of steps."""
    times = np.linspace(0, 1.4, 15)
    late = np.maximum(times - 0.7, 0)
    exact = np.where(late > 0, 1 + (2 * np.exp(-0.7) - 2 - 2 * late) * np.exp(-late), 2 * np.exp(-times) - 1)
    model, law = linear([[-1]], [[1]], [0], delays=[0.7]), Feedback(lambda t, x: -x)
    found = model.simulate([[1.0], [-0.5]], times, control=law).states[..., 0]
    assert_allclose(found, np.outer([1, -0.5], exact), atol=2e-3)


@pytest.mark.parametrize("after", [0.0, lambda t: 0.0, Feedback(lambda t, x: 0 * x)])
@pytest.mark.parametrize("before", [lambda t: float(t >= 0.2), Sampled([0, 0.2, 1], [0, 1])])
def test_a_history_gives_the_hidden_state_and_the_past_control(before, after):
    exact = step_response(TIMES - 0.65) - step_response(TIMES - 1.45)
    history = Experiment.from_paths(TIMES[:11], exact[:11], control=before)
    assert_allclose(path(two_lags(0.45, sensor=1e-5), history, TIMES[10:], after), exact[10:], atol=1e-3)


def test_each_path_of_a_history_goes_on_under_its_own_past():
    sizes = np.array([1.0, -0.5, 0.2])[:, None, None]
    exact = sizes * (step_response(TIMES - 0.65) - step_response(TIMES - 1.45))[:, None]
    history = Experiment.from_paths(
        TIMES[:11], exact[:, :11], control=Sampled([0, 0.2, 1], sizes * [[0], [1]])
    )
    found = two_lags(0.45, sensor=1e-5).simulate(history, TIMES[10:], control=0, n_paths=6, rng=0)
    assert_allclose(found.states, np.tile(exact[:, 10:], (2, 1, 1)), atol=3e-3)


def test_any_model_goes_on_from_the_filtered_law():
    model = SDE(lambda t, x, u: -x, lambda t, x, u: [[0.25]], sensor_noise=0.3)
    history = Experiment.from_paths([0, 0.1, 0.2], [1.0, 0.6, 1.2])
    law, starts = model.filter(history), model.simulate(history, [0.2, 1], n_paths=20_000).states[:, 0]
    assert starts.mean() == pytest.approx(law.mean[0, -1, 0], abs=0.01)
    assert starts.var() == pytest.approx(law.covariance[0, -1, 0, 0], rel=0.06)


def test_measured_states_give_the_hidden_law():
    model = two_lags(noise=(0.1, 0.2))
    spread = solve_continuous_lyapunov(SERIES, -np.diag([0.1, 0.2]) - INLET @ INLET.T)
    gain = spread[0, 1] / spread[0, 0]
    assert model.drift(0, [0.5], 0.0) == pytest.approx([0.5 * gain - 0.5])
    assert model.drift(0, [0.5, 2], 1.0) == pytest.approx([1.5, -2])
    assert_allclose(model.diffusion(0, [[0.5], [0]], 0.0), np.full((2, 1, 1), 0.1))
    assert model.diffusion_interval(0, [0.5, 2], 0.0).low.shape == (2, 2)
    low, high = model.drift_interval(0, [[0.5]], 0.0)
    assert low < 0.5 * gain - 0.5 < high
    flow, ends = expm(SERIES)[0], two_lags().simulate([0.5], [0, 1], control=0, n_paths=20_000).states[:, 1]
    spread = solve_continuous_lyapunov(SERIES, -INLET @ INLET.T)
    gain = spread[0, 1] / spread[0, 0]
    assert ends.mean() == pytest.approx(0.5 * flow @ [1, gain], abs=0.01)
    assert ends.var() == pytest.approx(flow[1] ** 2 * (spread[1, 1] - gain * spread[0, 1]), rel=0.06)


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_the_filter_is_calibrated_from_its_first_rows(method):
    model = two_lags(**NOISY)
    run, truth = logged(model, rows=10, paths=2000)
    found = getattr(model, method)(run)
    assert found.covariance.shape == (2000, 10, 2, 2)
    errors = (found.mean - truth) ** 2 / np.einsum("qmii->qmi", found.covariance)
    assert_allclose(errors.mean(0), 1, atol=0.2)


def test_the_filter_is_that_of_the_full_equations_under_the_delayed_control():
    model = two_lags(**NOISY)
    run, start = logged(model, rows=30)[0], np.random.default_rng(0).normal(size=(9, 2))
    late = Sampled(np.append(0, run.times[1:] + 0.33), run.control.values)
    same = SDE(
        lambda t, x, u: x @ SERIES.T + u @ INLET.T, lambda t, x, u: np.diag([0.01, 0.2]), sensor_noise=0.05
    )
    expected = same.filter(Experiment.from_paths(run.times, run.states * [1, np.nan], control=late), x0=start)
    assert_allclose(model.filter(run, x0=start).mean, expected.mean, atol=1e-6)


@pytest.mark.parametrize("drawn", [False, True])
def test_the_file_keeps_hidden_states_and_delays(tmp_path, drawn):
    model = two_lags(**NOISY).draw(np.random.default_rng(0)) if drawn else two_lags(**NOISY)
    model.save(tmp_path / "model")
    for again in (sdefit.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert again.summary() == model.summary()
        assert_array_equal(path(again, [0.1], TIMES, np.sin), path(model, [0.1], TIMES, np.sin))


def test_a_hidden_state_that_leaves_the_data_is_named():
    with pytest.warns(ExtrapolationWarning, match="the hidden state h1 leaves"):
        two_lags().simulate([0, 8], TIMES, control=0)


@pytest.mark.parametrize(
    ("x0", "control", "message"),
    [
        ([0, 0, 0], 0, "or 2 columns"),
        ([0], None, "1 control channels"),
        ([0], Sampled([0, 4], [[1, 2]]), "1 control channels"),
        (Experiment.from_paths([-2, -1], [0, 0], control=0), 0, "ends at t = -1"),
        (Experiment.from_paths([-1, 0], [0, 0]), 0, "were expected"),
        (Experiment.from_paths([-1, 0], [np.nan, np.nan], control=0), 0, "no readings"),
        (Experiment.from_snapshots([0], [[1, 2]], control=0), 0, "tracked paths"),
    ],
)
def test_bad_starts_are_named(x0, control, message):
    with pytest.raises(ValueError, match=message):
        two_lags(0.3).simulate(x0, TIMES, control=control)


def followed(model, run, **options):
    live, controls = model.live_filter(**options), run.control(run.times)
    laws = [live.update(*row) for row in zip(run.times, run.states[0], controls, strict=True)]
    return [np.array(part) for part in zip(*laws, strict=True)]


@pytest.mark.parametrize("hold", ["previous", "linear"])
@pytest.mark.parametrize("delay", [0.0, 0.04, 0.3, 0.33])
def test_the_live_filter_agrees_with_the_whole_one(delay, hold):
    model = two_lags(**NOISY | {"delay": delay})
    run = logged(model, rows=60)[0]
    readings = np.where(np.isin(np.arange(60), [0, 5, 6, 30])[:, None], np.nan, run.states)
    rows = np.delete(np.arange(60), range(40, 50))
    control = Sampled(run.times[rows], run.control.values[rows], hold)
    run = Experiment.from_paths(run.times[rows], readings[:, rows], control=control)
    (mean, covariance), expected = followed(model, run, hold=hold), model.filter(run)
    assert_allclose(mean[1:], expected.mean[0, 1:], atol=1e-4)
    assert_allclose(covariance[1:], expected.covariance[0, 1:], atol=1e-5)


def test_the_live_filter_agrees_on_a_nonlinear_model():
    model = with_hidden_states(random_model(n=3), 1, [0.13])
    run = logged(model, rows=100)[0]
    (mean, covariance), expected = followed(model, run), model.filter(run)
    assert_allclose(mean, expected.mean[0], atol=0.02)
    assert_allclose(covariance, expected.covariance[0], rtol=0.1, atol=2e-3)


def test_a_live_control_may_be_set_after_the_estimate():
    live = SDE(lambda t, x, u: u - x, lambda t, x, u: [[0.0]]).live_filter(x0=[0.0])
    live.update(0, np.nan, 0)
    live.set_control(2)
    assert live.update(1, np.nan).mean == pytest.approx([2 - 2 / np.e])
    for row, message in [((1, 0), "later"), ((2, [0, 0]), "reading"), ((2, 0, np.nan), "control")]:
        with pytest.raises(ValueError, match=message):
            live.update(*row)
    assert live.update(2, np.nan).mean == pytest.approx([2 - 2 / np.e**2])


def test_a_score_lets_the_first_rows_find_the_hidden_states():
    model, control = two_lags(0.33, sensor=1e-3), Sampled([0, 2, 4], [0, 1])
    states = model.simulate([0, 1.5], TIMES, control=control, n_paths=1).states
    readings = np.random.default_rng(0).normal(states, 1e-3)
    assert model.score(Experiment.from_paths(TIMES, readings, control=control)).rmse["x"] < 3e-3


def test_the_true_model_scores_its_floor_on_a_population():
    model = two_lags(**NOISY)
    score = model.score(logged(model, rows=30, paths=400)[0])
    assert score.coverage == pytest.approx(0.9, abs=0.04)
    assert score.law_distance < 2.5 * score.law_floor


@pytest.mark.parametrize("of", ["individual", "mean"])
@pytest.mark.parametrize("after", [0.0, Feedback(lambda t, x: 0 * x)])
def test_intervals_from_a_history(of, after):
    exact = step_response(TIMES - 0.65) - step_response(TIMES - 1.45)
    history = Experiment.from_paths(TIMES[:11], exact[:11], control=Sampled([0, 0.2, 1], [0, 1]))
    model = two_lags(0.45, sensor=1e-3)
    low, high = model.forecast_interval(history, TIMES[10::10], control=after, of=of, n_paths=320)
    assert_allclose([low[:, 0], high[:, 0]], [exact[10::10]] * 2, atol=0.015)
    assert (high > low)[1:].all()
