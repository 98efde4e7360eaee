import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdefit import Experiment, Sampled, reference, systems
from sdefit.estimators.strong.density import estimate_density

PINNED = {"bandwidth": 0.5, "time_bandwidth": 0.8, "time_ridge": 0.01}
TIMES = np.array([0, 0.3, 0.5, 1.1, 1.5, 2.0])


def skewed(sizes=(60,) * 6, scale=1.0, offset=0.0):
    rng = np.random.default_rng(0)
    clouds = [
        rng.gamma(4, 0.5, (size, 2)) @ np.array([[1, t / 2], [0, 1 + t / 3]]) + np.sin(2 * t)
        for t, size in zip(TIMES, sizes, strict=True)
    ]
    return Experiment.from_snapshots(TIMES, [cloud * scale + offset for cloud in clouds])


def probes():
    rng = np.random.default_rng(1)
    return rng.uniform(0.55, 1.05, 20), rng.normal([3, 4], 1, (20, 2))


def test_the_fixed_frame_is_eq_289():
    found = estimate_density(skewed(), frame="fixed", **PINNED).derivatives(*probes())
    expected = reference.density(skewed(), *probes(), mu=2, nu=0.5 / 0.8**2, ridge=0.01)
    for name in ("value", "time_derivative", "gradient", "hessian"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-11)


@pytest.mark.parametrize("frame", ["moving", "fixed"])
def test_derivatives_match_finite_differences(frame):
    p, (t, x), h = estimate_density(skewed((60, 90, 40, 70, 30, 50)), frame=frame, **PINNED), probes(), 1e-5
    np.testing.assert_allclose(p.time_derivative(t, x), (p(t + h, x) - p(t - h, x)) / (2 * h), atol=1e-7)
    for i, e in enumerate(h * np.eye(2)):
        np.testing.assert_allclose(p.gradient(t, x)[:, i], (p(t, x + e) - p(t, x - e)) / (2 * h), atol=1e-7)
        change = (p.gradient(t, x + e) - p.gradient(t, x - e)) / (2 * h)
        np.testing.assert_allclose(p.hessian(t, x)[:, i], change, atol=1e-7)


@pytest.mark.parametrize("bandwidth", [0.2, 0.6, 1])
def test_smoothing_keeps_the_mass_the_mean_and_the_variance(bandwidth):
    cloud = np.random.default_rng(0).gamma(3, size=200)
    run = Experiment.from_snapshots([0, 1, 2, 3], [cloud + 5 * t for t in range(4)])
    x = np.linspace(-10, 40, 2001)
    mass = estimate_density(run, bandwidth=bandwidth)(1.5, x) * (x[1] - x[0])
    moments = mass.sum(), mass @ x, mass @ (x - mass @ x) ** 2
    np.testing.assert_allclose(moments, [1, cloud.mean() + 7.5, cloud.var()], rtol=1e-6)


@pytest.mark.parametrize(("frame", "tolerance"), [("moving", 0.03), ("fixed", 0.1)])
def test_the_chosen_estimate_is_near_the_ou_density(frame, tolerance):
    p = estimate_density(systems.OU.experiment(n_paths=2000, n_times=25, fresh=True, rng=0), frame=frame)
    t, x = (axis.ravel() for axis in np.meshgrid(np.linspace(1, 9, 9), np.linspace(0, 4, 41)))
    exact = np.exp(-((x - 2.5 + 2 * np.exp(-t / 2)) ** 2) / 0.25) / np.sqrt(0.25 * np.pi)
    assert np.linalg.norm(p(t, x) - exact) < tolerance * np.linalg.norm(exact)


def test_two_modes_stay_apart():
    rng = np.random.default_rng(0)
    clouds = rng.choice([-2, 2], (5, 500)) + rng.normal(0, 0.5, (5, 500))
    valley, peak = estimate_density(Experiment.from_snapshots(np.arange(5), clouds))(2, [0, 2])
    assert valley < 0.02
    assert peak == pytest.approx(0.4, rel=0.25)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-1e4, 1e4))
def test_units_and_offsets_do_not_matter(first, second, shift):
    scale, (t, x) = 10.0 ** np.array([first, second]), probes()
    converted = estimate_density(skewed(scale=scale, offset=shift * scale))(t, (x + shift) * scale)
    np.testing.assert_allclose(converted * scale.prod(), estimate_density(skewed())(t, x), atol=1e-7)


CLOUDS = np.random.default_rng(0).normal(size=(40, 4, 2))


@pytest.mark.parametrize(
    ("states", "control", "message"),
    [
        (CLOUDS[:3], None, "15 or more individuals"),
        (CLOUDS * [1, 0] + 0.1, None, "have no density"),
        (CLOUDS[:, :, [0, 0]] * [1, 3], None, "have no density"),
        (CLOUDS, Sampled(np.arange(4), CLOUDS), "different control on each path"),
    ],
)
def test_data_with_no_density_is_refused(states, control, message):
    with pytest.raises(ValueError, match=message):
        estimate_density(Experiment.from_paths(np.arange(4), states, control=control))


def test_bad_arguments_are_named():
    p = estimate_density(skewed(), **PINNED)
    with pytest.raises(ValueError, match="t must lie between 0 and 2"):
        p(2.5, [1, 1])
    with pytest.raises(ValueError, match=r"x must have shape \(P, 2\)"):
        p(1, np.zeros((2, 3)))
    with pytest.raises(ValueError, match="at most 1"):
        estimate_density(skewed(), bandwidth=2)
    with pytest.raises(ValueError, match="one Experiment"):
        estimate_density([skewed()])


def test_sampling_noise_does_not_swamp_the_time_derivative():
    rng, times = np.random.default_rng(0), np.linspace(0, 4, 81)
    p = estimate_density(Experiment.from_snapshots(times, [rng.normal(t, 1, 300) for t in times]))
    t = np.linspace(0.5, 3.5, 30)
    np.testing.assert_allclose(p.time_derivative(t, t + 1), np.exp(-0.5) / np.sqrt(2 * np.pi), rtol=0.15)
