from copy import deepcopy
from dataclasses import replace

import casadi
import control
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from handmade import random_model
from numpy.testing import assert_allclose

import sdefit
from sdefit.adapters.casadi import to_casadi
from sdefit.adapters.control import linearize, to_control
from sdefit.adapters.gymnasium import SDEEnv

OU = sdefit.SDE(lambda t, x, u: u - x, lambda t, x, u: [[0.5]])


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_the_environment_passes_the_checker():
    starts, times = [[0, 0], [1, 1]], np.linspace(0, 1, 11)
    env = SDEEnv(random_model(), starts, times, bounds=(-1, 1), running_cost=lambda t, x, u: x[:, 0] ** 2)
    check_env(env, skip_render_check=True)


def test_episodes_follow_the_law_and_pay_the_cost():
    costs = {"loss": lambda x: x[:, 0], "running_cost": lambda t, x, u: u[:, 0] ** 2}
    env, ends = SDEEnv(OU, [0.0], [0, 0.5, 1], bounds=(-2, 2), **costs), []
    for seed in range(300):
        env.reset(seed=seed)
        assert env.step([7.0])[1:4] == (-2, False, False)
        x, reward, terminated, truncated, info = env.step([2.0])
        assert (reward, terminated, truncated, info["t"]) == (-2 - x[0], False, True, 1)
        ends.append(x[0])
    assert np.mean(ends) == pytest.approx(2 * (1 - np.exp(-1)), abs=0.08)
    assert np.var(ends) == pytest.approx(0.25 * (1 - np.exp(-2)), rel=0.25)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0.0])


@pytest.mark.parametrize(
    "options",
    [
        {"diffusion": "constant", "centres": 0, "waves": 0},
        {"diffusion": "diagonal", "kernel": "matern"},
        {"diffusion": "full", "n": 3, "d": 2},
        {"diffusion": "products"},
        {"n": 1, "d": 0},
    ],
)
def test_casadi_agrees_inside_and_outside_the_data(options):
    model = random_model(**options)
    model.diffusion_field.weights[:, 1:] *= 5  # so that some eigenvalues need clipping
    functions, n = to_casadi(model), model.domain.n_states
    assert functions.drift.is_a("SXFunction")
    for z in np.random.default_rng(0).normal(0, 4, (40, model.domain.size)):
        at = z[0], z[1 : 1 + n], z[1 + n :]
        assert_allclose(functions.drift(*at).full()[:, 0], model.drift(*at), atol=1e-10)
        assert_allclose(functions.diffusion(*at).full(), model.diffusion(*at), atol=1e-6)


@pytest.mark.parametrize("kernel", ["gaussian", "matern"])
def test_linearisation_is_casadis_exact_jacobian(kernel):
    model, z = random_model(kernel=kernel), casadi.SX.sym("z", 3)
    jacobian = casadi.Function("jacobian", [z], [casadi.jacobian(to_casadi(model).drift(2, z[:2], z[2]), z)])
    system, drift, diffusion = linearize(model, [0.5, -1], 0.3, t=2)
    assert_allclose(np.hstack([system.A, system.B]), jacobian([0.5, -1, 0.3]).full(), atol=1e-7)
    assert_allclose(drift, model.drift(2, [0.5, -1], 0.3))
    assert_allclose(diffusion, model.diffusion(2, [0.5, -1], 0.3))


def test_casadi_refuses_python_code():
    with pytest.raises(ValueError, match="model from fit"):
        to_casadi(OU)


def test_python_control_gives_the_step_response():
    times = np.linspace(0, 3, 31)
    response = control.input_output_response(to_control(OU, names=sdefit.Names.default(1, 1)), times, 2, [0])
    assert_allclose(response.outputs, 2 * (1 - np.exp(-times)), atol=0.005)
    assert control.dcgain(linearize(OU, [0], 0).system) == pytest.approx(1)


def test_python_control_keeps_the_names():
    system = to_control(replace(random_model(), names=sdefit.Names("t", ("T.in", "T out"), ("heat",))))
    assert (system.state_labels, system.input_labels) == (["T_in", "T out"], ["heat"])


def test_a_model_with_no_control():
    model = random_model(d=0)
    assert linearize(model, [0, 0]).system.B.shape == (2, 0)
    assert_allclose(to_control(model).dynamics(1.0, [1.0, 0], []), model.drift(1.0, [1, 0]))


def test_one_state_with_no_control_has_its_pole():
    decay = sdefit.SDE(lambda t, x, u: -2 * x, lambda t, x, u: [[1.0]])
    assert_allclose(linearize(decay, [1.0]).system.poles(), [-2])


def test_a_copy_of_a_running_environment_goes_on_alike():
    env = SDEEnv(OU, [0.0], [0, 0.5, 1], bounds=(-2, 2), loss=lambda x: x[:, 0])
    env.reset(seed=0)
    env.step([1.0])
    assert_allclose(deepcopy(env).step([0.5])[0], env.step([0.5])[0])
