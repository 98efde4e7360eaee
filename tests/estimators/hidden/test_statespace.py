"""The parts of the fit with hidden states, against finite differences and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from sdefit import Experiment, Sampled
from sdefit.data.domain import Domain
from sdefit.estimators.hidden.derivatives import Parameters
from sdefit.estimators.hidden.growth import standardised
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import FreeRun, OneStep
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.estimators.hidden.subspace import Grid
from sdefit.terms.polynomials import Monomial
from sdefit.terms.ridges import Ridge

UNIT = Domain(1, np.zeros(3), np.ones(3), -np.ones(3), np.ones(3))
WEIGHTS = np.array([[0.01, -0.05, 0.05, 0.01], [0.0, -0.03, -0.08, 0.1]])
MODEL = StateSpace.linear(WEIGHTS, np.array([[0.03, 0], [0.01, 0.05]]), np.array([0.1]), np.array([1.4]))


def log_of(y, u, hold="previous"):
    times = np.arange(len(y), dtype=float)
    return Log.of([Experiment.from_paths(times, y, control=Sampled(times, u, hold))], UNIT, 1.0)


def random_log(seed, rows=300):
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.normal(size=rows // 10), 10)
    return log_of(lfilter([0, 0.01], [1, -1.8, 0.81], u) + rng.normal(0, 0.1, rows), u)


def slopes_of(objective, model):
    parameters = Parameters(model)
    steps = 1e-5 * np.eye(len(parameters.vector))
    losses = [[objective.fit(parameters.at(parameters.vector + s * h)).loss for s in (-1, 1)] for h in steps]
    return -np.diff(losses)[:, 0] / 2e-5


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_the_score_of_a_linear_model_is_the_likelihoods_gradient(seed):
    objective = OneStep(random_log(seed), np.ones(2))
    curvature, score = objective.equations(objective.fit(MODEL))
    assert np.abs((score - slopes_of(objective, MODEL)) / np.sqrt(curvature.diagonal())).max() < 0.1


def test_the_score_of_a_nonlinear_free_run_is_its_gradient(monkeypatch):
    monkeypatch.setattr("sdefit.estimators.hidden.statespace._TOLERANCE", 1e-8)
    model = MODEL.with_term(Ridge(np.array([0.2, 0, 1.0, -0.5, 0.3]))).with_term(Monomial((1, 2)))
    weights = np.column_stack([WEIGHTS, [0.005, -0.005], [-0.02, 0.01]])
    model = replace(model, weights=weights, noise=np.zeros((2, 2)), sensors=np.array([100.0]))
    objective = FreeRun(random_log(0), np.ones(2), count=300)
    curvature, score = objective.equations(objective.fit(model))
    free = Parameters(model).each(delays=1, ridges=1, weights=1) > 0
    assert (
        np.abs((score - slopes_of(objective, model))[free] / np.sqrt(curvature.diagonal()[free])).max() < 0.05
    )


@pytest.mark.parametrize("delay", [0.0, 0.25, 3.6])
def test_a_delayed_control_is_its_mean_over_each_step(delay):
    u = np.arange(20.0)
    ramp, stairs = (log_of(u, u, hold).controls(np.array([delay]))[0] for hold in ("linear", "previous"))
    assert ramp[5:] == pytest.approx(u[5:] - 0.5 - delay, abs=1e-9)
    assert stairs[5:] == pytest.approx(u[5:] - 1 - delay)
    assert stairs[: 1 + int(delay)] == pytest.approx(0)  # the first value is taken to have held


def test_a_switch_late_in_a_step_tilts_it():
    u = np.where(np.arange(20) >= 5, 2.0, 0.0)
    tilts = log_of(u, u).tilts(np.array([0.25]))[0]
    assert tilts == pytest.approx((np.arange(20) == 6) * 2 * 0.25 * 0.75 / 2, abs=1e-9)


def test_other_coordinates_for_the_hidden_states_keep_the_poles_and_the_gain():
    def gain(model):
        return np.linalg.solve(model.weights[:, 1:3], model.weights[:, [0, 3]])[0]

    other = standardised(OneStep(random_log(0), np.ones(2)).fit(MODEL))
    assert np.sort_complex(other.poles) == pytest.approx(np.sort_complex(MODEL.poles))
    assert gain(other) == pytest.approx(gain(MODEL))


@pytest.mark.parametrize("seed", range(3))
def test_the_subspace_guess_has_the_poles_and_the_delay_of_a_quiet_system(seed):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=2000)
    y = lfilter([0] * 8 + [0.1, 0.08], np.poly([0.9, 0.6]), u) + rng.normal(0, 1e-3, 2000)
    grid = Grid(log_of(y, u), 1.0)
    assert grid.delays() == [7]
    model = grid.model(2, np.array([7.0]), *grid.states(np.array([7.0])))
    assert np.sort(model.poles) == pytest.approx(np.log([0.6, 0.9]), rel=0.02)
