import numpy as np
import pytest
from records import fine_paths, linear_paths, ou_record, relative_error, snapshots

import sdefit
from sdefit import Experiment, Sampled
from sdefit.data.controls import as_control
from sdefit.estimators.snapshots import test_functions
from sdefit.estimators.snapshots.noise import RowNoise
from sdefit.estimators.snapshots.quadrature import Quadrature
from sdefit.estimators.snapshots.scales import Scales
from sdefit.estimators.snapshots.windows import Window
from sdefit.model.distance import law_distance

pytestmark = pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")
X = np.linspace(-1, 1, 21)[:, None]


def forecast_error(model, paths, times, control=None):
    forecast = model.simulate(paths[:, 0], times, control=control, rng=1)
    return law_distance(list(paths.swapaxes(0, 1)[1:]), forecast.samples[1:])


@pytest.mark.parametrize("n", [1, 2, 5])
def test_the_test_functions_derivatives_match_finite_differences(n):
    rng = np.random.default_rng(0)
    tests, x = (
        test_functions.TestFunctions.for_clouds(
            np.atleast_2d(np.cov(rng.normal(size=(n, 30)))), np.zeros(n), 99
        ),
        rng.normal(size=(n, 7)),
    )
    shift = 1e-4 * rng.normal(size=(n, 1))
    (ahead, _), (here, slopes), (behind, _) = (tests.values_and_slopes(x + k * shift) for k in (1, 0, -1))
    first, second = (recipe @ tests.ingredients(x) for recipe in tests.recipes())
    along = tests.directions @ shift
    np.testing.assert_allclose(first, slopes, atol=1e-12)
    np.testing.assert_allclose((ahead - behind) / 2, first * along, atol=1e-10)
    np.testing.assert_allclose(ahead - 2 * here + behind, second * along**2, atol=1e-12)


def test_the_time_rule_is_of_fourth_order_on_uneven_times():
    def error(count):
        times = np.linspace(0, 1, count) + 0.1 * np.linspace(0, 1, count) ** 2
        rule = Quadrature.between(times, as_control(None), np.zeros(1))
        return np.abs(rule.weights @ np.cos(3 * times[rule.snapshots]) - np.diff(np.sin(3 * times)) / 3).sum()

    assert error(41) < error(21) / 14


@pytest.mark.parametrize("control", [Sampled([0, 1.25, 3], [2.0, -1.0]), lambda t: 2.0 if t < 1.25 else -1.0])
def test_the_time_rule_splits_at_a_jump(control):
    rule = Quadrature.between(np.arange(4.0), as_control(control), np.zeros(1))
    assert rule.weights @ rule.controls[:, 0] == pytest.approx([2, -0.25, -1])


@pytest.mark.parametrize("fresh", [False, True])
def test_the_mix_of_noises_is_found_and_whitened(fresh):
    times = 0.1 * np.arange(30)
    start = np.random.default_rng(0).normal(size=(9000 if fresh else 1000, 1))
    windows = []
    for seed in range(8):
        paths = linear_paths(
            np.zeros((1, 1)),
            np.array([[0.04 * (not fresh)]]),
            np.random.default_rng(seed).permutation(start),
            times,
            seed,
        )
        run = snapshots(times, paths, fresh=fresh)
        windows.append(Window.of(times, run.samples, run.control, Scales(*np.zeros((3, 1)))))
    residuals = [window.changes for window in windows]
    noise = RowNoise.estimate(windows, residuals, np.zeros(1), rough=False)
    assert noise.fresh == pytest.approx(float(fresh), abs=0.15)
    white = [noise.whiten(window, window.changes[:, :, None])[:, 0] for window in windows]
    assert np.std(white) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_controlled_linear_system_from_uneven_snapshots(fresh):
    rng, runs = np.random.default_rng(0), []
    for seed in range(6):
        times = np.append(0, np.cumsum(rng.uniform(0.1, 0.4, 14)))
        control = Sampled([0, rng.uniform(1, 2), 9], rng.uniform(-2, 2, 2))
        start = rng.normal(0, 0.8, (6000 + 1500 * seed if fresh else 800, 1))
        paths = fine_paths(lambda t, x, u: u - x, lambda t, x, u: 0.5, start, times, control.at, seed, 30)
        runs.append(snapshots(times, paths, fresh=fresh, control=control))
    model = sdefit.fit(runs)
    assert model.record.method == "weak"
    assert relative_error(model.drift(1.0, X, -X), -2 * X) < 0.04
    assert model.diffusion(1.0, [0], 0).item() == pytest.approx(0.25, rel=0.08)


def test_two_modes_are_forecast_under_a_new_control():
    times = 0.2 * np.arange(25)

    def paths(u, seed):
        start = np.random.default_rng(seed).normal(0, 0.3, (2000, 1))
        return fine_paths(lambda t, x, _: x - x**3 + u, lambda t, x, u: 0.45, start, times, seed=seed)

    model = sdefit.fit(
        [snapshots(times, paths(u, k), control=u) for k, u in enumerate([-0.3, -0.1, 0.15, 0.3])]
    )
    assert forecast_error(model, paths(0.03, 9), times, 0.03) < 0.07


def test_a_feedback_control_needs_no_derivatives():
    times = 0.2 * np.arange(25)

    def paths(law, seed):
        start = np.random.default_rng(seed).normal(1, 0.5, (2000, 1))
        return fine_paths(lambda t, x, u: u - x, lambda t, x, u: 0.5, start, times, law.at, seed)

    laws = [
        sdefit.Feedback(lambda t, x, g=g: np.sin(t + g) - g * np.sign(x) * np.abs(x) ** 0.7)
        for g in (0, 1, 2, 1.5)
    ]
    model = sdefit.fit([snapshots(times, paths(law, k), control=law) for k, law in enumerate(laws[:3])])
    assert forecast_error(model, paths(laws[3], 9), times, laws[3]) < 0.07


def test_small_snapshots_from_one_starting_point():
    times, rng = 0.25 * np.arange(13), np.random.default_rng(0)
    make = [
        linear_paths(-np.eye(1), np.eye(1) / 4, np.full((13 * 8, 1), rng.uniform(-3, 3)), times, k)
        for k in range(40)
    ]
    model = sdefit.fit([snapshots(times, paths, fresh=True) for paths in make])
    assert relative_error(model.drift(1.0, X), -X) < 0.1
    assert model.diffusion(1.0, [0]).item() == pytest.approx(0.25, rel=0.15)


def test_paths_and_snapshots_mix():
    times = 0.1 * np.arange(40)
    tracked = Experiment.from_paths(times, ou_record(39, 0.1, paths=500), control=0.0)
    pushed = snapshots(times, ou_record(39, 0.1, paths=1000, seed=1, forcing=1.0), control=1.0)
    model = sdefit.fit([tracked, pushed])
    assert model.record.method == "transition+weak"
    assert relative_error(model.drift(1.0, X, 1.0), 1 - X) < 0.05


def test_what_the_weak_form_cannot_use_is_refused():
    times = np.arange(9.0)
    with pytest.raises(ValueError, match="two individuals"):
        sdefit.fit(Experiment.from_paths(times, ou_record(8, 1)), method="weak")
    run = Experiment.from_paths(times, ou_record(8, 1, paths=5), control=Sampled(times, np.ones((5, 9, 1))))
    with pytest.raises(ValueError, match="each have their own"):
        sdefit.fit(run, method="weak")
    with pytest.raises(ValueError, match="needs tracked paths"):
        sdefit.fit(snapshots(times, ou_record(8, 1, paths=5)), method="transition")


def test_a_control_that_jumps_at_every_sparse_snapshot():
    rng, times, runs = np.random.default_rng(0), 0.5 * np.arange(13), []
    matrix = np.array([[0, 1], [-2, -0.5]])
    for seed in range(6):
        control = Sampled(times, rng.uniform(-2, 2, 12))
        start = rng.normal(0, 0.5, (1500, 2))
        paths = fine_paths(
            lambda t, x, u: x @ matrix.T + u * [0, 1], lambda *_: 0.3, start, times, control.at, seed
        )
        runs.append(snapshots(times, paths, control=control))
    x = rng.normal(size=(50, 2))
    assert relative_error(sdefit.fit(runs).drift(1.0, x, 0.0), x @ matrix.T) < 0.015
