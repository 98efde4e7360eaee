from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import array_api_strict
import numpy as np
import pytest
from handmade import random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.polynomial.hermite_e import hermegauss
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.signal import lsim

import sdefit
from sdefit.model import stepping
from sdefit.model.roots import root, square


def linear(matrix, noise, gain=None):
    matrix, noise = np.atleast_2d(matrix), np.atleast_2d(noise)
    return sdefit.SDE(
        lambda t, x, u: x @ matrix.T + (0 if gain is None else u * gain), lambda t, x, u: noise.astype(float)
    )


def covariance(matrix, noise, t):
    """Van Loan's formula for a linear system that starts at a point."""
    n = len(matrix)
    block = expm(np.block([[-matrix, noise], [np.zeros((n, n)), matrix.T]]) * t)
    return block[n:, n:].T @ block[:n, n:]


INTEGRATOR = linear(0.0, 0.0, gain=1.0)
COUPLING, SPREAD = np.array([[-1.0, 0.5], [-0.3, -0.6]]), np.array([[0.3, 0.2], [-0.2, 0.25]])
BASE = np.array([[0.5, 0.2], [0.2, 0.4]])
FULL = sdefit.SDE(
    lambda t, x, u: x @ COUPLING.T, lambda t, x, u: BASE + np.einsum("pi,pj->pij", x @ SPREAD.T, x @ SPREAD.T)
)


def second_moments_by_quadrature(model, x0, steps, refined):
    """E[X Xᵀ] at t = 1 without sampling error. The models' moments close, so 2n points carry the law."""
    n, scheme, kicks = len(x0), stepping.Scheme(model), 2 + refined
    nodes, weights = hermegauss(3)
    noise = np.array(np.meshgrid(*[nodes] * kicks * n)).reshape(kicks, n, -1)
    mass = np.prod(np.meshgrid(*[weights / weights.sum()] * kicks * n), axis=0).ravel()
    mean, cov = np.array(x0), np.zeros((n, n))
    for i in range(steps):
        spokes = root(n * cov[:, :, None])[:, :, 0]
        x = np.repeat(mean[:, None] + np.hstack([spokes, -spokes]), len(mass), axis=1)
        trial, draws = (i / steps, 1 / steps, x, lambda t, x: np.empty((0, 1))), np.tile(noise, 2 * n)
        step = scheme.step(*trial, draws[:2])
        x = scheme.refined(*trial, step, draws[2])[0] if refined else step.x
        share = np.tile(mass, 2 * n) / (2 * n)
        mean, cov = x @ share, np.atleast_2d(np.cov(x, aweights=share, bias=True))
    return cov + np.outer(mean, mean)


def full_moments(x0):
    flow = np.kron(COUPLING, np.eye(2)) + np.kron(np.eye(2), COUPLING) + np.kron(SPREAD, SPREAD)
    rest = -np.linalg.solve(flow, BASE.ravel())
    return (rest + expm(flow) @ (np.outer(x0, x0).ravel() - rest)).reshape(2, 2)


@pytest.mark.parametrize(
    ("model", "x0", "exact"),
    [
        (linear(-1.0, 0.5), [1.0], np.exp(-2) + 0.25 * (1 - np.exp(-2))),
        (sdefit.SDE(lambda t, x, u: 0.5 * x, lambda t, x, u: 0.2 * x[:, :, None] ** 2), [1.0], np.exp(1.2)),
        (FULL, [1.0, -1.0], full_moments([1.0, -1.0])),
    ],
    ids=["ou", "geometric", "full"],
)
@pytest.mark.parametrize("refined", [False, True])
def test_weak_order_is_two(model, x0, exact, refined):
    moments = [second_moments_by_quadrature(model, x0, steps, refined) for steps in (16, 32, 64)]
    orders = -np.diff(np.log2([np.abs(found - exact).max() for found in moments]))
    assert (orders > 1.85).all() if refined else np.allclose(orders, 2, atol=0.15)


def test_a_refined_step_feels_the_drifts_curvature_as_ito_says():
    model = sdefit.SDE(lambda t, x, u: x[:, :1] ** 2 * [0, 1], lambda t, x, u: np.diag([1.0, 0]))
    nodes, _ = hermegauss(2)
    noise = np.repeat(np.array(np.meshgrid(*[nodes] * 3)).reshape(3, 1, -1), 2, axis=1)
    scheme, trial = stepping.Scheme(model), (0.0, 1.0, np.zeros((2, 8)), lambda t, x: np.empty((0, 1)))
    end, _ = scheme.refined(*trial, scheme.step(*trial, noise[:2]), noise[2])
    assert end[1].mean() == pytest.approx(0.5)  # E ∫ W² dt


@pytest.mark.parametrize("hold", ["previous", "linear"])
@pytest.mark.parametrize("frequency", [0.08, 0.7])
@pytest.mark.parametrize("beside", [0.0, 1.0], ids=["alone", "beside a noisy state"])
def test_a_quiet_resonance_follows_the_exact_response(hold, frequency, beside):
    matrix = np.array([[0, 1, 0], [-(frequency**2), -0.1 * frequency, 0], [0, 0, -0.05]])
    times, u = np.arange(300.0), np.random.default_rng(0).normal(size=300)
    exact = lsim((matrix, [[0], [1], [0]], [[1, 0, 0]], [[0]]), u, times, interp=hold == "linear")[1]
    model = linear(matrix, np.diag([0, 1e-8, beside]), gain=np.array([0, 1, 0]))
    x = model.simulate([0, 0, 0], times, control=sdefit.Sampled(times, u, hold), n_paths=10, rng=0).states
    assert np.std(x[:, :, 0].mean(0) - exact) < 1e-3 * exact.std()


def test_steep_friction_follows_the_ordinary_equation():
    def drift(t, x, u):
        return np.stack([x[..., 1], np.cos(t) - 0.5 * x[..., 1] - 0.6 * np.tanh(100 * x[..., 1])], axis=-1)

    times = np.linspace(0, 12, 121)
    exact = solve_ivp(drift, (0, 12), [0, 0], "LSODA", times, args=(0,), rtol=1e-9, atol=1e-11).y.T
    x = (
        sdefit.SDE(drift, lambda t, x, u: np.diag([0, 1e-10]))
        .simulate([0, 0], times, n_paths=4, rng=0)
        .states
    )
    assert (np.abs(x.mean(0) - exact).max(0) < 1e-3 * np.ptp(exact, axis=0)).all()


def test_long_steps_keep_the_noise_of_a_position():
    matrix, noise = np.array([[0, 1], [-0.25, -0.05]]), np.diag([0, 1e-4])
    x = linear(matrix, noise).simulate([10.0, 0], np.arange(101.0), n_paths=1000, rng=0).states
    innovations = (x[:, 1:] - x[:, :-1] @ expm(matrix).T).reshape(-1, 2)
    assert_allclose(np.cov(innovations.T), covariance(matrix, noise, 1), rtol=0.03)


def test_a_fixed_step_is_the_step_taken():
    for steps in (2, 4):
        end = linear(-1.0, 0.0).simulate([1.0], [0, 1], n_paths=1, step=1 / steps).states[0, -1, 0]
        assert end == pytest.approx((1 - 1 / steps + 0.5 / steps**2) ** steps)


@pytest.mark.parametrize("step", [None, 0.1])
def test_moments_of_a_full_state_dependent_matrix(step):
    x = FULL.simulate([1.0, -1.0], [0, 1], n_paths=16000, rng=0, step=step).states[:, -1]
    assert_allclose(x.T @ x / len(x), full_moments([1.0, -1.0]), atol=0.015)


def test_sparse_output_times_stay_accurate():
    x = linear(-2.0, 1.0).simulate([5.0], [0, 0.5, 40], n_paths=8000, rng=0).states[:, 1:, 0]
    assert_allclose(x.mean(0), [5 * np.exp(-1), 0], atol=0.025)
    assert_allclose(x.var(0), [0.25 * (1 - np.exp(-2)), 0.25], rtol=0.04)


def test_one_long_path_has_the_stationary_variance():
    x = linear(-1.0, 2.0).simulate([0.0], np.arange(0, 1500, 1.5), n_paths=1, rng=0).states
    assert x.var() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("fast_noise", [0.0, 600.0])
def test_stiff_system(fast_noise):
    matrix, noise = np.array([[-1.0, 0], [300, -300]]), np.diag([2, fast_noise])
    x = linear(matrix, noise).simulate([0.0, 3.0], [0, 0.5], n_paths=2000, rng=0).states[:, -1]
    slow = 1 - np.exp(-1)
    assert_allclose(x.var(0), [slow, slow + fast_noise / 600], rtol=0.1)


def test_oscillator_from_rest_with_a_noiseless_position():
    matrix, noise = np.array([[0, 1], [-25, -0.1]]), np.diag([0, 1.0])
    x = linear(matrix, noise).simulate([0.0, 0.0], [0, 0.2, 20], n_paths=4000, rng=0).states
    for column, t in ((1, 0.2), (2, 20)):
        assert_allclose(x[:, column].var(0), np.diag(covariance(matrix, noise, t)), rtol=0.06)


def test_zero_diffusion_solves_the_ordinary_equation():
    times = np.linspace(0, 10, 5)
    x = linear([[0, 1], [-1, 0]], np.zeros((2, 2))).simulate([1.0, 0.0], times, n_paths=2).states
    assert_allclose(x[:, :, 0], [np.cos(times)] * 2, atol=0.01)


def test_a_noiseless_state_may_chatter_on_a_switch():
    relay = sdefit.Feedback(lambda t, x: -np.sign(x))
    x = INTEGRATOR.simulate([1.0], [0, 0.5, 3], control=relay, n_paths=1).states
    assert_allclose(x[0, :, 0], [1, 0.5, 0], atol=0.005)


@pytest.mark.parametrize(
    ("control", "area"),
    [
        (sdefit.Sampled([0, 0.333, 0.334, 1], [1, 100, -2]), 0.333 + 0.1 - 1.332),
        (sdefit.Sampled([0, 0.333, 1], [1, -2, 1e9]), 0.333 - 1.334),
        (sdefit.Sampled([0, 0.333, 1], [0, 2, 0], hold="linear"), 1),
        (lambda t: 1.0 if t < 0.333 else -2.0, 0.333 - 1.334),
        (lambda t: 1.0 if t <= 0.5 else -2.0, -0.5),
    ],
)
@pytest.mark.parametrize("step", [None, 0.4])
def test_jumps_are_stepped_onto_and_the_last_value_never_acts(control, area, step):
    x = INTEGRATOR.simulate([0.0], [0, 0.5, 1], control=control, n_paths=1, step=step).states
    assert x[0, -1, 0] == pytest.approx(area, abs=1e-8)


def test_a_control_that_ends_early_is_refused():
    with pytest.raises(ValueError, match="extend the control"):
        INTEGRATOR.simulate([0.0], [0, 2], control=sdefit.Sampled([0, 1], [1.0]))


def test_feedback_equals_the_closed_loop():
    gain = sdefit.Feedback(lambda t, x: -2 * x)
    steered = linear(0.5, 1.0, gain=1.0).simulate([1.0], [0, 1, 2], control=gain, rng=0)
    assert_allclose(steered.states, linear(-1.5, 1.0).simulate([1.0], [0, 1, 2], rng=0).states, atol=1e-9)


def test_a_huge_time_offset_changes_nothing():
    times, model = np.array([0, 0.25, 0.5, 1]), linear(-30.0, 1.0, gain=1.0)
    near, far = (
        model.simulate([1.0], times + t0, control=sdefit.Sampled(times + t0, [5, -5, 9]), rng=0).states
        for t0 in (0, 2.0**40)
    )
    assert_allclose(near, far, atol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(-40, 40), st.integers(-40, 40), st.integers(-20, 20))
def test_units_do_not_matter(first, second, clock):
    unit, second_length = 2.0 ** np.array([first, second]), 4.0**clock
    scaled = sdefit.SDE(
        lambda t, x, u: FULL.drift(t, x / unit) * unit / second_length,
        lambda t, x, u: FULL.diffusion(t, x / unit) * np.outer(unit, unit) / second_length,
    )
    expected = FULL.simulate([4.0, -1.0], [0, 10], n_paths=20, rng=0).states
    found = scaled.simulate([4.0, -1.0] * unit, [0, 10 * second_length], n_paths=20, rng=0).states
    assert_allclose(found / unit, expected, atol=1e-8)


@pytest.mark.parametrize("step", [None, 0.05])
@pytest.mark.parametrize("drift", [lambda t, x, u: 1 + x**2, lambda t, x, u: x * np.nan])
def test_divergence_is_reported(drift, step):
    model = sdefit.SDE(drift, lambda t, x, u: FULL.diffusion(t, x))
    with pytest.raises(sdefit.DivergenceError, match="near t ="):
        model.simulate([1.0, 1.0], [0, 5], n_paths=10, rng=0, step=step)


@pytest.mark.parametrize("uncertainty", [False, True])
def test_any_executor_gives_the_same_paths(uncertainty):
    def paths(executor):
        options = {"n_paths": 9000, "rng": 0, "step": 0.25, "uncertainty": uncertainty}
        return random_model().simulate([0, 0], [1, 2], control=0.5, executor=executor, **options).states

    with ThreadPoolExecutor(3) if uncertainty else ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert_array_equal(paths(pool), paths(None))


def test_every_start_is_used_once_and_in_order_under_uncertainty():
    starts = np.random.default_rng(0).normal(size=(45, 2))
    run = random_model().simulate(starts, [1, 1.1], control=0, uncertainty=True, step=0.1, rng=0)
    assert_array_equal(run.states[:, 0], starts)


def test_a_factor_given_for_the_diffusion_is_refused():
    with pytest.raises(ValueError, match="not σ itself"):
        linear(COUPLING, [[1, 0], [0.5, 1]]).simulate([0, 0], [0, 1])


def test_leaving_the_data_warns():
    with pytest.warns(sdefit.ExtrapolationWarning, match="u leaves the range"):
        random_model().simulate([0, 0], [1, 2], control=9.0, n_paths=10)


@pytest.mark.parametrize("diffusion", ["constant", "diagonal", "full", "products"])
@pytest.mark.parametrize("kernel", ["gaussian", "matern"])
def test_the_same_code_runs_on_another_array_library(monkeypatch, diffusion, kernel):
    model = random_model(diffusion=diffusion, kernel=kernel)

    def paths():
        control = sdefit.Feedback(lambda t, x: np.tanh(x[:, :1]))
        return model.simulate(
            [4, 0], [1, 2], control=control, n_paths=20, rng=0, step=step, warn=False
        ).states

    step = None if diffusion == "full" else 0.25
    expected = paths()
    monkeypatch.setattr(stepping, "device_namespace", lambda device: array_api_strict)
    assert_allclose(paths(), expected, atol=1e-7)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 5), st.integers(0, 5), st.booleans(), st.integers(0, 1000))
def test_the_root_is_of_the_nearest_semidefinite_matrix(n, rank, indefinite, seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(7, n, rank))
    a = (factors * (rng.choice([-1, 1], (7, 1, rank)) if indefinite else 1)) @ factors.transpose(0, 2, 1)
    values, vectors = np.linalg.eigh(a)
    nearest = (vectors * values.clip(0)[:, None]) @ vectors.transpose(0, 2, 1)
    found = square(root(a.transpose(1, 2, 0), np.ones(n))).transpose(2, 0, 1)
    assert_allclose(found, nearest, atol=1e-5)
