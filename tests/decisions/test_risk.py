import numpy as np
import pytest
from handmade import random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import sdefit

WALK = sdefit.SDE(lambda t, x, u: u, lambda t, x, u: [[1.0]])


def position(x):
    return x[:, 0]


@pytest.mark.parametrize(
    ("losses", "tail", "cvar", "threshold"),
    [
        (range(1, 101), 0.05, 98, 95),
        (range(1, 101), 0.29, 86, 71),
        ([1, 2, 3, 4], 0.375, (4 + 3 / 2) / 1.5, 3),
        ([0, 5, 5, 5], 0.5, 5, 5),
        ([1, 2, 6], 1, 3, 1),
        ([1, 2, 6], 1e-9, 6, 6),
    ],
)
def test_known_values(losses, tail, cvar, threshold):
    assert sdefit.cvar(losses, tail=tail) == pytest.approx(cvar)
    assert sdefit.value_at_risk(losses, tail=tail) == threshold


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-5, 5), min_size=1, max_size=30), st.floats(0.001, 1))
def test_cvar_is_the_infimum_of_its_definition(losses, tail):
    least = min(t + np.maximum(np.array(losses) - t, 0).mean() / tail for t in losses)
    assert sdefit.cvar(losses, tail=tail) == pytest.approx(least, abs=1e-9)


@pytest.mark.parametrize(
    ("losses", "tail", "message"),
    [([], 0.1, "shape"), ([[1, 2]], 0.1, "shape"), ([1, np.nan], 0.1, r"losses\[1\]"), ([1], 5, "tail")],
)
def test_bad_input(losses, tail, message):
    with pytest.raises(ValueError, match=message):
        sdefit.cvar(losses, tail=tail)


def test_estimates_and_error_bars_match_the_gaussian():
    edge = norm.ppf(0.9)
    exact = {"mean": 2, "variance": 1, "value_at_risk": 2 + edge, "cvar": 2 + norm.pdf(edge) / 0.1}
    results = [
        sdefit.assess(WALK, [0], [0, 1], control=2, loss=position, tail=0.1, n_paths=1000, rng=seed)
        for seed in range(60)
    ]
    for name, value in exact.items():
        scores = [(getattr(r, name).value - value) / getattr(r, name).error for r in results]
        assert abs(np.mean(scores)) < 0.5
        assert np.std(scores) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        (sdefit.Sampled([0, 0.123, 2], [10, 0]), 12.3 + 2 + 100 * 0.123**3 / 3 + 1.23**2 * 1.877),
        (sdefit.Feedback(lambda t, x: -x), 2 - (1 - np.exp(-4)) / 2),
    ],
)
def test_running_cost_between_sparse_times(control, expected):
    def cost(t, x, u):
        return x[:, 0] ** 2 + u[:, 0] ** 2

    mean = sdefit.assess(WALK, [0], [0, 2], control=control, running_cost=cost, rng=0).mean
    assert mean.value == pytest.approx(expected, abs=3 * mean.error)


def test_error_bars_count_the_models_and_not_only_the_paths():
    model = random_model(diffusion="constant")
    model.drift_field.covariance_factor[:] *= 10

    def assess(uncertainty):
        options = {"loss": position, "control": 0, "n_paths": 3200, "rng": 0, "warn": False}
        return sdefit.assess(model, [0, 0], [1, 2], uncertainty=uncertainty, **options)

    sure, unsure = assess(False), assess(True)
    between = unsure.variance.value - sure.variance.value
    assert between > sure.variance.value
    assert unsure.mean.error == pytest.approx((between / 32) ** 0.5, rel=0.25)


def test_a_loss_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match="one number for each"):
        sdefit.assess(WALK, [0], [0, 1], control=0, loss=np.sum, n_paths=10)


def test_a_running_cost_follows_a_fast_transient():
    fast = sdefit.SDE(lambda t, x, u: -60 * x, lambda t, x, u: [[0.0]])
    found = sdefit.assess(fast, [1], [0, 1], running_cost=lambda t, x, u: x[:, 0] ** 2, n_paths=2, rng=0)
    assert found.mean.value == pytest.approx(1 / 120, rel=0.005)
