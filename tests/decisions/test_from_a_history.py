"""Decisions on models with hidden states and delays."""

from dataclasses import replace

import numpy as np
import pytest
from lags import linear, step_response, two_lags
from numpy.testing import assert_allclose

import sdefit
from sdefit import Experiment, Sampled
from sdefit.decisions.rollout import Problem, Rollout
from sdefit.model.hidden import with_hidden_states
from sdefit.model.starts import begin

BEFORE, AFTER = np.linspace(0, 1, 11), np.linspace(1, 3, 11)
HISTORY = Experiment.from_paths(BEFORE, step_response(BEFORE - 0.65), control=Sampled([0, 0.2, 1], [0, 1]))


def miss(x):
    assert x.shape[1] == 1
    return (x[:, 0] - 0.5) ** 2


def effort(t, x, u):
    assert x.shape[1] == 1
    return 0.1 * (u**2).sum(1)


def test_costs_are_on_the_measured_states_and_the_control_as_it_is_sent():
    found = sdefit.assess(
        two_lags(0.45, sensor=1e-5), HISTORY, AFTER, loss=miss, running_cost=effort, control=-1, n_paths=100
    )
    end = step_response(3 - 0.65) - 2 * step_response(3 - 1.45)
    assert found.mean.value == pytest.approx((end - 0.5) ** 2 + 0.2, abs=2e-3)


def test_a_plan_is_the_least_squares_one():
    effects = -np.diff(step_response(3 - 0.45 - AFTER))
    left = 0.5 - step_response(3 - 0.65) + step_response(3 - 1.45)
    best = effects * left / (effects @ effects + 0.1 * 0.2)
    model, costs = two_lags(0.45, sensor=1e-5), {"loss": miss, "running_cost": effort, "risk_weight": 0}
    found = sdefit.plan(model, HISTORY, AFTER, bounds=(-2, 2), n_paths=20, **costs)
    assert_allclose(found.control.values[:, 0], best, atol=0.02)
    assert found.assessment.forecast.n_states == 1


@pytest.mark.filterwarnings("ignore:the plan extrapolates")
def test_a_plan_cannot_choose_the_hidden_states():
    full = two_lags().full
    support = full.support.copy()
    support[3] = support[2]  # in the data, the control told the hidden state
    model = with_hidden_states(replace(full, support=support), 1, [0])
    found = sdefit.plan(
        model, [0.0], [0, 0.01], loss=lambda x: -x[:, 0], bounds=(0, 1), risk_weight=0, n_paths=20
    )
    assert abs(found.objective.value) < 1e-3


@pytest.mark.parametrize("paths", [0, 1, 3])
def test_the_gradient_follows_each_delay(paths):
    model = linear([[-1, 1], [0, -2]], [[0.5, 0], [0, 2]], [0.1, 0.1], n_hidden=1, delays=[0.25, 0.7])
    rng, knots = np.random.default_rng(0), np.array([1, 1.4, 2, 3])
    x0 = [0.0]
    if paths:
        control = Sampled(BEFORE, rng.normal(size=(paths, 11, 2)))
        x0 = Experiment.from_paths(BEFORE, np.zeros((paths, 11, 1)), control=control)
    problem = Problem(model, miss, effort, np.full(2, -2.0), np.full(2, 2.0), "variance", 0.0, 0.05)
    rollout = Rollout(problem, begin(model, x0, knots, None, 30, rng), knots, 0.2, rng)
    controls, nudges = rng.uniform(-1, 1, (3, 2)), 1e-5 * np.eye(6).reshape(6, 3, 2)
    slopes = [(rollout.run(controls + e).value - rollout.run(controls - e).value) / 2e-5 for e in nudges]
    assert_allclose(rollout.gradient(rollout.run(controls)).ravel(), slopes, atol=1e-5)


def test_a_suggestion_keeps_the_measured_state_in_its_box():
    model = two_lags(0.45, noise=(0.001, 0.01), sensor=0.01, doubt=0.01)
    found = sdefit.suggest(model, HISTORY, AFTER, bounds=(-2, 2), safe_box=(-0.5, 0.5), rng=0)
    paths = model.simulate(HISTORY, np.linspace(1, 3, 101), control=found.control, rng=0, warn=False)
    assert (np.abs(paths.states) > 0.5).any(1).mean() < 0.1
    assert found.information > 0
