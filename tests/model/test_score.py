from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

import sdefit
from sdefit.model.distance import law_distance
from sdefit.model.forecast import forecast_from_start

TIMES = np.linspace(0, 4, 21)


def relaxing(shift=0.0, variance=0.5):
    return sdefit.SDE(lambda t, x, u: u + shift - x, lambda t, x, u: variance * np.eye(x.shape[1]))


class NoisySensor(sdefit.SDE):
    sensor_noise = np.array([0.5])


def paths(count, control=1.0, times=TIMES, n=1, rng=1):
    start = np.random.default_rng(rng).normal(0, 0.5, (count, n))
    return relaxing().simulate(start, times, control=control, n_paths=count, rng=rng)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(5, 60), st.integers(1, 60), st.integers(0, 100))
def test_distance_is_wasserstein_for_any_sizes(p, q, seed):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(p, 1)), rng.exponential(size=(q, 1))
    expected = wasserstein_distance(first[:, 0], second[:, 0]) / first.std()
    assert law_distance([first], [second]) == pytest.approx(expected)


def test_distance_ignores_units():
    first, second = np.random.default_rng(0).normal(size=(2, 3, 50, 2))
    units = np.array([1e-6, 1e4])
    assert law_distance(first * units + 3, second * units + 3) == pytest.approx(law_distance(first, second))


@pytest.mark.parametrize("snapshots", [False, True])
def test_the_truth_scores_its_floor_and_a_shifted_model_its_shift(snapshots):
    runs = [paths(500, rng=seed) for seed in range(4)]
    if snapshots:
        clouds = [[cloud[: 500 - 10 * i] for i, cloud in enumerate(run.samples)] for run in runs]
        runs = [sdefit.Experiment.from_snapshots(TIMES, samples, control=1.0) for samples in clouds]
    right, wrong = relaxing().score(runs), relaxing(shift=0.5).score(runs)
    assert right.law_distance == pytest.approx(right.law_floor, rel=0.25)
    assert right.coverage == pytest.approx(0.9, abs=0.015)
    assert wrong.law_distance == pytest.approx(np.mean(1 - np.exp(-TIMES[1:])), rel=0.08)
    assert wrong.coverage < 0.82
    assert len(right.experiments) == 4
    assert not right.rmse


def test_a_single_record_has_the_stationary_error():
    result = relaxing().score(paths(1, times=np.arange(0, 300, 0.5)))
    assert result.rmse["x"] == pytest.approx(0.5, rel=0.1)
    assert result.rmse_floor["x"] == pytest.approx(0.5, rel=0.02)
    assert result.coverage == pytest.approx(0.9, abs=0.04)
    assert "RMSE of x" in str(result)


def test_gaps_late_starts_and_a_control_for_each_path():
    rng = np.random.default_rng(0)
    control = sdefit.Sampled(TIMES, rng.normal(0, 3, (12, 21, 1)))
    states = paths(12, control, n=2).states.copy()
    states[rng.random(states.shape) < 0.2] = np.nan
    states[3, :7] = states[4, 15:] = states[5] = np.nan
    run = sdefit.Experiment.from_paths(TIMES, states, control=control)
    result = relaxing().score(run)
    assert result.rmse["x2"] == pytest.approx(result.rmse_floor["x2"], rel=0.3)
    forecast = forecast_from_start(relaxing(), run, n_paths=120).states.reshape(10, 12, 21, 2)
    row = np.isfinite(states[3]).all(1).argmax()
    assert np.isnan(forecast[:, 3, :row]).all()
    assert np.isnan(forecast[:, 5]).all()
    assert (forecast[:, 3, row] == states[3, row]).all()


def test_feedback_acts_on_the_forecast():
    run = paths(300, sdefit.Feedback(lambda t, x: 2 - 3 * x))
    result = relaxing().score(run)
    assert result.law_distance < 1.5 * result.law_floor


def test_small_experiments_with_one_label_are_pooled():
    together = [replace(paths(1, times=TIMES[:6], rng=seed), label="cells") for seed in range(40)]
    apart = [replace(paths(1, times=TIMES[:6] + seed / 97, rng=seed), label="odd") for seed in range(30)]
    cells, odd = relaxing().score(together + apart).experiments
    assert (cells.label, odd.label) == ("cells", "odd")
    assert not cells.rmse
    assert cells.law_distance < 2 * cells.law_floor
    assert odd.rmse["x"] == pytest.approx(odd.rmse_floor["x"], rel=0.25)


def test_sensor_noise_widens_the_forecast():
    states = paths(2000).states
    run = sdefit.Experiment.from_paths(
        TIMES, states + np.random.default_rng(5).normal(0, 0.5, states.shape), control=1.0
    )
    result = NoisySensor(lambda t, x, u: u - x, lambda t, x, u: [[0.5]]).score(run)
    assert result.coverage == pytest.approx(0.9, abs=0.01)
    assert result.law_distance < 0.05
    assert relaxing().score(run).coverage < 0.8


def test_a_divergence_is_reported_in_its_row():
    result = sdefit.SDE(lambda t, x, u: 5 + x**2, lambda t, x, u: [[0.1]]).score(paths(30))
    assert result.law_distance == np.inf
    assert "diverg" in str(result)


def test_bad_runs_are_named():
    model = relaxing()
    with pytest.raises(ValueError, match="nothing to forecast"):
        model.score(sdefit.Experiment.from_paths([0, 1], [[1, np.nan], [np.nan, 2]], control=1.0))
    model.names = sdefit.Names("t", ("a", "b"), ("u",))
    with pytest.raises(ValueError, match=r"runs\[0\] has states"):
        model.score(replace(paths(3, n=2), names=sdefit.Names("t", ("b", "a"), ("u",))))


@pytest.mark.parametrize("count", [10, 400])
def test_a_constant_state_does_not_flatter_the_coverage(count):
    def system(variance):
        return sdefit.SDE(lambda t, x, u: -x * [1, 0], lambda t, x, u: np.diag([variance, 0]))

    run = system(1).simulate([0, 3], np.arange(200 * 10 // count + 20), n_paths=count, rng=0)
    assert system(0.25).score(run, rng=0).coverage == pytest.approx(0.59, abs=0.04)  # P(|Z| < 1.645 / 2)
