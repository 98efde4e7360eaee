from dataclasses import replace

import numpy as np
import pytest
from handmade import random_model
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.stats import norm

import sdefit
from sdefit.data.controls import as_control
from sdefit.decisions.rollout import Problem, Rollout
from sdefit.model.starts import Start
from sdefit.systems import CONTROLLED_DUBINS

A, B, NOISE = np.array([[0, 1], [-1, -0.4]]), np.array([[0.0], [1.0]]), np.diag([0.01, 0.04])
SPRING = sdefit.SDE(lambda t, x, u: x @ A.T + u @ B.T, lambda t, x, u: NOISE)
WALK = sdefit.SDE(lambda t, x, u: u, lambda t, x, u: 0.04 * np.eye(x.shape[1]))


def squares(x):
    return (x**2).sum(1)


def effort(t, x, u):
    return squares(x) + 0.5 * squares(u)


def training(truth, times, n, limit, rng, count=16):
    rng, knots = np.random.default_rng(rng), times[:: (len(times) - 1) // 5]
    controls = [sdefit.Sampled(knots, rng.uniform(-limit, limit, 5)) for _ in range(count)]
    return [truth.simulate(rng.normal(0, 1, (100, n)), times, control=u, rng=rng) for u in controls]


def open_loop_optimum(x0, horizon):
    """Riccati's cost of the mean, plus the cost of the covariance, which no open-loop control changes."""

    def backward(t, y):
        p, s = y[:8].reshape(2, 2, 2)
        riccati = A.T @ p + p @ A - 2 * p @ B @ B.T @ p + np.eye(2)
        return [*riccati.ravel(), *(A.T @ s + s @ A + np.eye(2)).ravel(), np.trace(s @ NOISE)]

    y = solve_ivp(backward, (0, horizon), [1, 0, 0, 1, 1, 0, 0, 1, 0], rtol=1e-8).y[:, -1]
    return x0 @ y[:4].reshape(2, 2) @ x0 + y[8]


@pytest.mark.parametrize(("learned", "margin"), [(False, 0.01), (True, 0.03)])
def test_linear_quadratic_optimum(learned, margin):
    times, x0, costs = np.linspace(0, 4, 41), np.array([1.5, 0]), {"loss": squares, "running_cost": effort}
    model = sdefit.fit(training(SPRING, times, 2, 2, rng=0)) if learned else SPRING
    best = sdefit.plan(model, x0, times, bounds=(-2, 2), risk_weight=0, rng=0, **costs)
    true = sdefit.assess(SPRING, x0, times, control=best.control, rng=1, **costs).mean.value
    assert true == pytest.approx(open_loop_optimum(x0, 4), rel=margin)
    assert best.objective.value == pytest.approx(true, rel=0.03)
    assert not best.outside_data


def test_more_weight_on_risk_lowers_the_true_cvar_past_an_obstacle():
    truth, times = CONTROLLED_DUBINS.sde, np.linspace(0, 5, 21)
    model = sdefit.fit(training(truth, np.linspace(0, 5, 51), 2, 1.5, rng=0, count=24))
    costs = {
        "loss": lambda x: np.hypot(x[:, 0] - 10, x[:, 1]),
        "running_cost": lambda t, x, u: 10 * np.exp(-squares(x - [5, 0]) / 0.5),
    }
    plans = [
        sdefit.plan(model, [0, 0], times, bounds=(-1.4, 1.4), risk_weight=weight, rng=0, **costs)
        for weight in (0, 5)
    ]
    bold, wary = (sdefit.assess(truth, [0, 0], times, control=p.control, rng=1, **costs) for p in plans)
    assert wary.cvar.value < bold.cvar.value - 5 * bold.cvar.error
    assert wary.mean.value > bold.mean.value


@pytest.mark.parametrize(
    ("risk", "factor"), [("cvar", norm.pdf(norm.ppf(0.95)) / 0.05), ("value_at_risk", norm.ppf(0.95))]
)
def test_tail_risks_find_the_closed_form(risk, factor):
    """The cost is N(−u, u⁴/16), so the objective is −2u + factor·u²/4."""
    model = sdefit.SDE(lambda t, x, u: -u, lambda t, x, u: u[:, :, None] ** 4 / 16)
    best = sdefit.plan(model, [0], [0, 1], loss=lambda x: x[:, 0], bounds=(0, 5), risk=risk, rng=0)
    assert best.control.values[0, 0] == pytest.approx(4 / factor, rel=0.08)
    assert best.objective.value == pytest.approx(-4 / factor, rel=0.04)


def test_variance_finds_the_closed_form():
    model = sdefit.SDE(lambda t, x, u: -u, lambda t, x, u: u[:, :, None] ** 2)
    best = sdefit.plan(model, [0], [0, 1], loss=lambda x: x[:, 0], bounds=(0, 5), risk="variance", rng=0)
    assert best.control.values[0, 0] == pytest.approx(0.5, rel=0.12)


@pytest.mark.parametrize("risk", ["cvar", "value_at_risk", "variance"])
def test_the_adjoint_matches_finite_differences(risk):
    problem = Problem(random_model(d=2), squares, effort, np.full(2, -2.0), np.full(2, 2.0), risk, 0.7, 0.2)
    rng = np.random.default_rng(0)
    rollout = Rollout(
        problem,
        Start(problem.model, rng.normal(size=(500, 2)), as_control(None), None),
        np.array([1, 1.2, 2]),
        0.2,
        rng,
    )
    controls = rng.uniform(-1, 1, (2, 2))
    nudges = 1e-5 * np.eye(4).reshape(4, 2, 2)
    expected = [(rollout.run(controls + h).value - rollout.run(controls - h).value) / 2e-5 for h in nudges]
    assert_allclose(rollout.gradient(rollout.run(controls)).ravel(), expected, atol=0.015)


def test_a_sample_of_the_paths_gives_nearly_the_same_gradient(monkeypatch):
    problem = Problem(random_model(), squares, effort, np.full(1, -2.0), np.full(1, 2.0), "cvar", 1, 0.05)
    rng, controls = np.random.default_rng(0), np.array([[1.0], [-1.5]])
    rollout = Rollout(
        problem,
        Start(problem.model, np.zeros((1000, 2)), as_control(None), None),
        np.array([1, 1.5, 2]),
        0.2,
        rng,
    )
    expected = rollout.gradient(rollout.run(controls))
    monkeypatch.setattr("sdefit.decisions.rollout._GRADIENT_WORK", 1000)
    assert_allclose(rollout.gradient(rollout.run(controls)), expected, rtol=0.05)


def test_a_loss_that_jumps():
    def missed(x):
        return np.abs(x[:, 0] - 0.7) > 0.3

    best = sdefit.plan(WALK, [0], [0, 1], loss=missed, bounds=(-2, 2), risk_weight=0, rng=0)
    assert best.objective.value == pytest.approx(2 * norm.cdf(-1.5), abs=0.015)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_bounds_hold_in_any_units_and_without_noise(unit):
    model = sdefit.SDE(lambda t, x, u: u, lambda t, x, u: np.zeros((3, 3)))
    bounds = unit * np.array([[-1, -1, 0.25], [1, 1, 0.25]])
    goal = unit * np.array([5, 0.3, 0])
    options = {"bounds": bounds, "n_paths": 2, "rng": 0}
    best = sdefit.plan(model, [0, 0, 0], [0, 1], loss=lambda x: squares(x - goal), **options)
    assert_allclose(best.control.values / unit, [[1, 0.3, 0.25]], atol=0.01)


def test_controls_that_blow_up_are_avoided():
    model = sdefit.SDE(lambda t, x, u: x**3 + u, lambda t, x, u: [[1e-4]])
    best = sdefit.plan(model, [1], np.linspace(0, 1, 5), loss=squares, bounds=(-3, 3), n_paths=200, rng=0)
    assert best.assessment.mean.value < 0.01


def test_a_tail_too_thin_for_the_paths_has_no_error_bar():
    best = sdefit.plan(WALK, [1], [0, 1], loss=squares, bounds=(-1, 1), tail=1e-5, n_paths=20, rng=0)
    assert best.objective.error == best.assessment.cvar.error == best.assessment.value_at_risk.error == np.inf
    assert best.assessment.mean.error < 0.01
    assert sdefit.assess(WALK, [1], [0, 1], loss=squares, control=0, n_paths=1, rng=0).mean.error == np.inf


def test_a_file_name_is_not_a_model():
    bounded = {"bounds": (0, 1)}
    for decide, options in [
        (sdefit.assess, {"loss": squares}),
        (sdefit.plan, {"loss": squares, **bounded}),
        (sdefit.suggest, bounded),
    ]:
        with pytest.raises(ValueError, match="model is a str, not an SDE"):
            decide("model.npz", [0], [0, 1], **options)


def test_one_seed_gives_one_plan():
    first, second = (
        sdefit.plan(WALK, [1], [0, 1, 2], loss=squares, bounds=(-1, 1), n_paths=100, rng=3) for _ in range(2)
    )
    assert_array_equal(first.control.values, second.control.values)


def test_a_plan_says_when_it_leaves_the_data():
    model, options = random_model(diffusion="constant"), {"loss": squares, "n_paths": 50, "rng": 0}
    with pytest.warns(sdefit.ExtrapolationWarning, match="u leaves the range"):
        assert "outside the data" in repr(sdefit.plan(model, [0, 0], [1, 2], bounds=(5, 6), **options))
    along_a_line = np.tile(np.linspace(-3, 3, 300), (4, 1))
    with pytest.warns(sdefit.ExtrapolationWarning, match="combinations"):
        sdefit.plan(replace(model, support=along_a_line), [0, 0], [1, 2], bounds=(-3, -2), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": (1, -1)}, "is above"),
        ({"bounds": (0, np.inf)}, r"bounds\[1\]"),
        ({"bounds": ([0, 0], [1, 1, 1])}, "one for each control"),
        ({"bounds": 1}, "pair"),
        ({"risk": "var"}, "risk must be"),
        ({"risk_weight": -1}, "risk_weight"),
        ({"loss": None}, "no cost"),
        ({"running_cost": lambda x, u: x}, r"running_cost must be a function of \(t, x, u\)"),
        ({"loss": lambda x: x[:, 0] * np.nan}, "loss.* is nan"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        sdefit.plan(WALK, [0], [0, 1], **{"loss": squares, "bounds": (-1, 1), "n_paths": 10, **change})
