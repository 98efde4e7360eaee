"""The adapters on two lags in series, of which the first is hidden, after a delay."""

import numpy as np
import pytest
from lags import linear, step_response, two_lags
from numpy.testing import assert_allclose

from sdefit import Experiment, Sampled

TIMES = np.linspace(0, 4, 41)


def test_casadi_has_every_state_and_warns_of_the_delay():
    pytest.importorskip("casadi")
    from sdefit.adapters.casadi import to_casadi

    with pytest.warns(UserWarning, match=r"delay it yourself by \[0.45\]"):
        drift, diffusion = to_casadi(two_lags(0.45, noise=(0.1, 0.2)))
    assert_allclose(drift(0, [0.5, 2], 1).full().ravel(), [1.5, -2])
    assert_allclose(diffusion(0, [0.5, 2], 1).full(), np.diag([0.1, 0.2]))


def test_python_control_has_the_delay_as_more_states():
    control = pytest.importorskip("control")
    from sdefit.adapters.control import linearize, to_control

    system = to_control(two_lags(0.45))
    assert system.state_labels == ["x", "h1", "u_delay1", "u_delay2", "u_delay3"]
    response = control.input_output_response(system, TIMES, 1.0)
    assert_allclose(response.outputs.ravel(), step_response(TIMES - 0.45), atol=3e-3)
    found = linearize(two_lags(0.45), [0.3], 0.3, pade=4)
    assert found.system(1j) == pytest.approx(2 * np.exp(-0.45j) / (1j + 1) / (1j + 2), abs=1e-6)
    assert_allclose(found.drift, np.zeros(6), atol=1e-6)
    two = linearize(linear([[-1]], [[1, 2]], [0.1], delays=[0, 0.2]), [0], 0).system
    assert_allclose(two(1j), np.array([[1, 2 * np.exp(-0.2j)]]) / (1j + 1), atol=1e-6)
    assert linearize(linear(-np.eye(2), np.zeros((2, 0)), [1, 1], n_hidden=1), [0]).system.nstates == 2


def test_gymnasium_delays_the_actions_and_shows_only_the_readings():
    pytest.importorskip("gymnasium")
    from sdefit.adapters.gymnasium import SDEEnv

    exact = step_response(TIMES - 0.65) - step_response(TIMES - 1.45) + step_response(TIMES - 2.45) / 2
    history = Experiment.from_paths(TIMES[:11], exact[:11], control=Sampled([0, 0.2, 1], [0, 1]))
    env = SDEEnv(two_lags(0.45, sensor=1e-5), history, TIMES[10:], bounds=(0, 1), loss=lambda x: x.sum(1))
    for _ in range(2):
        assert env.reset(seed=0)[1]["state"].shape == (2,)
        steps = [env.step([0.5 * (t > 1.95)]) for t in TIMES[10:-1]]
        assert_allclose([step[0] for step in steps], exact[11:, None], atol=2e-3)
        assert steps[-1][1] == pytest.approx(-exact[-1], abs=2e-3)
