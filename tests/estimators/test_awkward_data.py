"""Legitimate data on which a plain regression, or a greedy search, goes wrong."""

import numpy as np
import pytest
from records import linear_paths, ou_parameters, ou_record, relative_error, snapshots

import sdefit
from sdefit import Experiment, Sampled

X = np.linspace(-1, 1, 21)[:, None]


def noisy(states, std, seed=0):
    return states + np.random.default_rng(seed).normal(0, std, states.shape)


@pytest.mark.parametrize("seed", range(3))
def test_a_state_that_follows_a_slow_control_is_not_a_function_of_time(seed):
    times = 0.01 * np.arange(6001)
    u = np.sin(times[:-1] / 5)
    model = sdefit.fit(
        Experiment.from_paths(
            times, ou_record(6000, 0.01, sigma=0.1, seed=seed, forcing=u), control=Sampled(times, u)
        )
    )
    assert model.drift(1.0, [[0], [1]], [[1], [0]]).ravel() == pytest.approx([1, -1], abs=0.25)


@pytest.mark.parametrize("rows", [600, 6000])
@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_step_response_at_any_sampling_rate(rows, seed):
    times = np.linspace(0, 12, rows)
    readings = noisy(np.where(times < 2, 0, 1 - np.exp(2 - times)), 0.05, seed)
    model = sdefit.fit(Experiment.from_paths(times, readings, control=Sampled([0, 2, 12], [0, 1])))
    assert model.drift(1.0, [[0], [0.5], [1]], 1).ravel() == pytest.approx([1, 0.5, 0], abs=0.15)
    assert model.sensor_noise == pytest.approx([0.05], rel=0.15)


def test_rounding_that_is_coarser_than_a_step():
    states = np.round(ou_record(400_000, 0.01) / 0.3) * 0.3
    assert ou_parameters(
        sdefit.fit(Experiment.from_paths(0.01 * np.arange(400_001), states))
    ) == pytest.approx((1, 0.25), rel=0.1)


def test_an_experiment_that_was_sampled_more_slowly_still_counts():
    fast = Experiment.from_paths(0.01 * np.arange(8001), ou_record(8000, 0.01), control=0)
    slow = Experiment.from_paths(0.2 * np.arange(1001), ou_record(1000, 0.2, seed=1, forcing=3), control=3)
    assert sdefit.fit([fast, slow]).drift(1.0, [0], 3) == pytest.approx([3], rel=0.15)


def test_noise_in_proportion_to_a_long_tailed_state():
    times = 0.05 * np.arange(60)
    logs = linear_paths(np.zeros((1, 1)), np.array([[0.16]]), np.zeros((1000, 1)), times)
    model, x = sdefit.fit(Experiment.from_paths(times, np.exp(logs - 0.3 * times[:, None]))), X * 2 + 2.5
    assert relative_error(model.drift(1.0, x), -0.22 * x) < 0.2
    assert relative_error(model.diffusion(1.0, x)[:, 0], 0.16 * x**2) < 0.05


def test_a_glitch_in_a_log_is_left_out():
    states = ou_record(20_000, 0.05)
    states[0, 2500] = -999
    with pytest.warns(UserWarning, match="1 observation.*t = 125"):
        model = sdefit.fit(Experiment.from_paths(0.05 * np.arange(20_001), states))
    assert ou_parameters(model) == pytest.approx((1, 0.25), rel=0.1)


def test_snapshots_from_one_point_and_with_a_stray_individual():
    times = 0.5 * np.arange(6)
    paths = linear_paths(-np.eye(1), np.eye(1) / 4, np.full((5000, 1), 2.0), times)
    paths[7, 3] = -999
    with pytest.warns(UserWarning, match="1 observation.*t = 1.5"):
        model = sdefit.fit(snapshots(times, paths))
    assert ou_parameters(model) == pytest.approx((1, 0.25), rel=0.04)


@pytest.mark.parametrize("diffusion", ["auto", "scalar", "diagonal"])
def test_a_copied_and_a_constant_state_follow_the_others(diffusion):
    x = ou_record(100, 0.1, paths=200)
    model = sdefit.fit(
        Experiment.from_paths(0.1 * np.arange(101), np.dstack([x, 1.8 * x + 32, 0 * x + 7])),
        diffusion=diffusion,
    )
    final = model.simulate([0, 32, 7], [0, 5], rng=0).states[:, -1]
    assert final[:, 0].std() == pytest.approx(0.125**0.5, rel=0.08)
    np.testing.assert_allclose(
        final[:, 1:], np.column_stack([1.8 * final[:, 0] + 32, np.full(1000, 7)]), atol=1e-2
    )


def test_runs_that_give_no_rows_are_named_and_skipped():
    paths = Experiment.from_paths(0.1 * np.arange(5001), ou_record(5000, 0.1))
    with pytest.warns(UserWarning, match="left out: the weak form needs two times"):
        assert sdefit.fit([paths, Experiment.from_snapshots([0], [X])]).record.method == "transition"


def test_too_many_states_for_snapshots():
    clouds = np.random.default_rng(0).normal(size=(3, 99, 15))
    with pytest.raises(ValueError, match="15 states, and the limit is 14"):
        sdefit.fit(Experiment.from_snapshots([0, 1, 2], clouds))
