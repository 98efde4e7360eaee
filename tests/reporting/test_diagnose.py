from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_records import OSCILLATOR, RELAXATION, driven, fit_linear, follower, record, snapshots, stationary
from numpy.testing import assert_allclose

import sdefit
from sdefit.reporting.diagnosis import alarms
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.pieces import size
from sdefit.reporting.residuals import Residuals


def alarms_after_fit(states, step):
    run = record(states, step)
    return {finding.check for finding in alarms(fit_linear(run), [run])}


def blurred(states, noise):
    return states + noise * np.random.default_rng(9).normal(size=states.shape)


def rounded(states, spacing):
    return np.round(states / spacing) * spacing


def with_gaps(states):
    return np.where(np.arange(states.shape[1])[:, None] % 300 < 60, np.nan, states)


@pytest.fixture(scope="module")
def training():
    return driven([-1.0, -0.5, 0.5, 1.0])


@pytest.fixture(scope="module")
def model(training):
    return fit_linear(training)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("system", "step", "rows", "paths", "sensor"),
    [
        (RELAXATION, 0.05, 5000, 1, np.asarray),
        (RELAXATION, 0.05, 150, 1, np.asarray),
        (RELAXATION, 0.05, 8, 500, np.asarray),
        (RELAXATION, 0.5, 5000, 1, np.asarray),
        (RELAXATION, 0.05, 5000, 1, with_gaps),
        (RELAXATION, 0.05, 10_000, 1, lambda x: blurred(x, 0.1)),
        (RELAXATION, 0.05, 20_000, 1, lambda x: blurred(x, 0.5)),
        (RELAXATION, 0.01, 20_000, 1, lambda x: rounded(x, 0.2)),
        (OSCILLATOR, 0.1, 5000, 1, np.asarray),
    ],
)
def test_markov_data_raises_no_alarm_whatever_the_sensor(system, step, rows, paths, sensor, seed):
    assert not alarms_after_fit(sensor(stationary(system, step, rows, paths=paths, seed=seed)), step)


@pytest.mark.parametrize(("seen", "noise"), [(0, 0), (0, 0.06), (1, 0)])
def test_an_oscillator_seen_through_one_state_hides_the_other(seen, noise):
    states = blurred(stationary(OSCILLATOR, 0.1, 10_000)[..., [seen]], noise)
    assert "hidden state" in alarms_after_fit(states, 0.1)


def test_memory_is_found_where_rounding_hides_it_at_lag_one():
    run = record(rounded(stationary(OSCILLATOR, 0.02, 8000)[..., :1], 0.08), 0.02)
    model = fit_linear(run)
    assert not Residuals.of(Dynamics.of(model, [run]), [run]).lag_one.clear[0]
    assert "hidden state" in {finding.check for finding in alarms(model, [run])}


def test_window_correlations_match_an_autoregression():
    velocity = stationary(RELAXATION, 0.2, 50_000)
    run = record(np.cumsum(velocity, 1), 1.0)
    still = fit_linear(record(np.cumsum(stationary(RELAXATION, 50, 50_000), 1), 1.0))
    for echo in Residuals.of(Dynamics.of(still, [run]), [run]).echoes[:4]:
        lags = np.subtract.outer(np.arange(echo.length), np.arange(echo.length))
        expected = np.exp(-0.2 * (lags + echo.length + 1)).sum() / np.exp(-0.2 * np.abs(lags)).sum()
        assert_allclose(echo.correlation, expected, atol=0.04)


@pytest.mark.parametrize("step", [2.0, 8.0])
def test_coarse_sampling_is_not_taken_for_a_hidden_state(step):
    assert alarms_after_fit(stationary(RELAXATION, step, 2000), step) == {"sampling"}


@pytest.mark.parametrize(("stride", "level"), [(3, "good"), (15, "caution")])
def test_the_sampling_of_snapshots(model, stride, level):
    run = snapshots(driven([0.2])[0].piece(rows=slice(None, None, stride)))
    assert sdefit.diagnose(model, run)["sampling"].level == level


def test_the_response_time_leaves_out_where_a_handwritten_drift_is_undefined():
    positive = sdefit.SDE(lambda t, x, u: 0 * np.sqrt(x) - 2 * x, lambda t, x, u: [[0.25]])
    run = record(np.exp(2 * np.random.default_rng(0).normal(size=(1, 100, 1))), 0.1)
    assert Dynamics.of(positive, [run]).fastest_rate == pytest.approx(2)


def test_a_right_model_passes_on_held_out_data(model):
    diagnosis = sdefit.diagnose(model, driven([0.0, 0.7], seed=1))
    assert (diagnosis.basis, diagnosis.level) == ("held-out", "good")
    assert {finding.level for finding in diagnosis} == {"good"}
    assert not {"measurement noise", "snapshots"} & {finding.check for finding in diagnosis}


@pytest.mark.parametrize("paths", [1, 200])
@pytest.mark.parametrize(
    ("guess", "check", "words"),
    [
        (follower(variance=0.04), "coverage", "too narrow"),
        (follower(variance=4.0), "coverage", "wider"),
        (sdefit.SDE(lambda t, x, u: u / 3 - x, lambda t, x, u: [[0.25]]), "forecast error", "miss"),
        (follower(rate=0.1), "hidden state", "drift that the model misses"),
    ],
)
def test_wrong_models_are_caught_and_right_ones_are_not(guess, check, words, paths):
    runs = driven([lambda t: 2 * np.sin(t)], paths=paths, rows=1400 if paths == 1 else 31)
    finding = sdefit.diagnose(guess, runs)[check]
    assert finding.alarming
    assert words in finding.sentence
    assert sdefit.diagnose(follower(), runs)[check].level == "good"


def test_one_bad_experiment_is_not_averaged_away(model):
    runs = driven([0.2] * 7, seed=1)
    odd = replace(runs[0], observations=runs[0].states + 0.4 * (runs[0].times > 0)[:, None], label="odd")
    finding = sdefit.diagnose(model, [*runs, odd])["forecast error"]
    assert finding.alarming
    assert "on odd" in finding.sentence


def test_one_short_record_confirms_nothing():
    diagnosis = sdefit.diagnose(follower(), driven([0.3], paths=1, rows=20, seed=2))
    assert (diagnosis.level, diagnosis["forecast error"].level) == ("note", "note")


def test_a_long_record_is_forecast_in_windows_of_two_relaxation_times():
    model = fit_linear(record(stationary(RELAXATION, 0.05, 20_000), 0.05))
    diagnosis = sdefit.diagnose(model, record(stationary(RELAXATION, 0.05, 20_000, seed=1), 0.05))
    assert diagnosis.level == "good"
    # Over two relaxation times, the mean variance is 0.125 (1 − (1 − e⁻⁴) / 4).
    assert_allclose(diagnosis.score.rmse["x"], 0.307, rtol=0.15)


def test_a_noiseless_system_is_not_blamed_for_rounding():
    times, quiet = np.arange(300) / 10, follower(variance=0.0)
    controls = [sdefit.Sampled(times, np.sin(rate * times)) for rate in (0.5, 1, 2, 1.3)]
    *training, test = (quiet.simulate([0.0], times, control=u, n_paths=1) for u in controls)
    assert sdefit.diagnose(fit_linear(training), test).level == "good"


def test_a_divergence_is_a_problem():
    explosive = sdefit.SDE(lambda t, x, u: 50 + x**3, lambda t, x, u: [[0.25]])
    diagnosis = sdefit.diagnose(explosive, driven([0.0], paths=30))
    assert diagnosis.level == "problem"
    assert "diverged" in diagnosis["forecast error"].sentence


def test_extrapolation_names_the_input_and_ignores_a_time_that_does_not_matter(model):
    assert "u leaves" in sdefit.diagnose(model, driven([1.3], seed=1))["extrapolation"].sentence
    assert sdefit.diagnose(model, driven([0.2], rows=61, seed=1))["extrapolation"].level == "good"


@pytest.mark.parametrize(
    ("controls", "words"),
    [
        ([[-1, 3], [1, 3], [0, 3]], "u2 (always 3) never varied"),
        ([[-1, -2], [1, 2], [0, 0]], "u1 and u2 only moved in step"),
        ([[-1, 0], [1, 0], [0, 1]], "Every control varied"),
    ],
)
def test_controls_that_teach_nothing(controls, words):
    runs = [record(run.states, 0.1, control=u) for u, run in zip(controls, driven([-1, 1, 0]), strict=True)]
    finding = sdefit.diagnose(fit_linear(runs))["controls"]
    assert words in finding.sentence
    assert finding.alarming != words.startswith("Every")


def test_measurement_noise_is_reported_whether_or_not_the_model_has_it():
    run = record(blurred(stationary(RELAXATION, 0.05, 50, paths=400), 0.1), 0.05)
    model = fit_linear(run)
    finding = sdefit.diagnose(model)["measurement noise"]
    assert finding.level == "note"
    assert f"{model.sensor_noise[0]:.3g}" in finding.sentence
    (missed,) = alarms(follower(), [record(run.states, 0.05, control=0.0)])
    assert "noise of about ± 0.1." in missed.sentence


def test_a_snapshot_fit_says_what_it_cannot_know(training):
    runs = [snapshots(run) for run in training]
    diagnosis = sdefit.diagnose(fit_linear(runs), runs)
    assert "individual" in diagnosis["snapshots"].sentence
    assert diagnosis.basis == "training"
    assert "hidden state" not in diagnosis


def test_training_data_is_recognised_and_never_passes(model, training):
    diagnosis = sdefit.diagnose(model, training)
    assert (diagnosis.basis, diagnosis.level) == ("training", "note")
    mixed = sdefit.diagnose(model, [*training, *driven([0.5], seed=1)])
    assert (mixed.basis, [row.label for row in mixed.score.experiments]) == ("held-out", ["#5"])
    assert sdefit.diagnose(model).basis == "none"


def test_rounded_repeats_of_an_experiment_are_told_apart():
    first, second = (record(rounded(stationary(RELAXATION, 0.1, 600, seed=i), 0.1), 0.1) for i in range(2))
    model = fit_linear(first)
    assert [sdefit.diagnose(model, run).basis for run in (first, second)] == ["training", "held-out"]


def test_a_record_that_was_partly_trained_on_is_not_held_out():
    whole = record(stationary(RELAXATION, 0.1, 600), 0.1)
    start, end = sdefit.hold_out(whole, share=0.5)
    model = fit_linear(start)
    assert [sdefit.diagnose(model, runs).basis for runs in (whole, end)] == ["training", "held-out"]


def test_a_sliver_of_a_large_training_set_is_not_called_held_out():
    states = stationary(RELAXATION, 0.1, 6, paths=20_000)
    model = fit_linear(record(states, 0.1))
    assert {sdefit.diagnose(model, record(states[[i]], 0.1)).basis for i in range(4)} <= {
        "training",
        "unknown",
    }


def test_refit_gives_a_held_out_verdict(model, training):
    diagnosis = sdefit.diagnose(model, training, refit=True)
    assert (diagnosis.basis, diagnosis.level) == ("held-out", "good")
    assert [row.label for row in diagnosis.score.experiments] == ["#3"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 7), st.integers(1, 12), st.floats(0.1, 0.5), st.booleans())
def test_hold_out_puts_each_observation_on_one_side(count, paths, share, tracked):
    states = np.arange(count * paths * 20.0).reshape(count, paths, 20, 1)
    runs = [record(x, 1.0) if tracked else snapshots(record(x, 1.0)) for x in states]
    kept, held = sdefit.hold_out(runs, share=share)
    assert 0 < sum(map(size, held)) <= 0.67 * states.size
    values = np.concatenate([cloud for run in kept + held for cloud in run.samples])
    assert np.array_equal(np.sort(values, None), states.ravel())


def test_bad_arguments(model, training):
    for call, words in [
        (lambda: sdefit.diagnose(training, model), "not an SDE"),
        (lambda: sdefit.diagnose(follower()), "pass runs"),
        (lambda: sdefit.diagnose(model, refit=True), "training data"),
        (lambda: sdefit.diagnose(model, record(np.zeros((1, 9, 2)), 1.0)), "were expected"),
        (lambda: sdefit.diagnose(model, training[0].piece(rows=slice(1))), "nothing to forecast"),
        (lambda: sdefit.hold_out(training, share=0.9), "share"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_glitches_do_not_pass_for_coarse_sampling():
    model = sdefit.SDE(lambda t, x, u: -x, lambda t, x, u: np.eye(1))
    run = model.simulate([0], np.arange(4000) * 0.05, n_paths=1, rng=0)
    run.states[0, [700, 2500]] = -999
    assert sdefit.diagnose(model, run)["sampling"].level == "good"
