import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sdefit
from sdefit import SDE, Experiment, Feedback, systems
from sdefit.model.distance import law_distance

pytestmark = pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")
LINEAR = {"length_scales": np.inf, "ridge": 1e-6, "bandwidth": 1.0, "points": 2000}


def fit(runs, executor=None, **keywords):
    return sdefit.fit(runs, method="strong", executor=executor, **keywords)


def law_error(model, truth, start, times, control=None):
    paths = [m.simulate(start, times, control=control, step=times[-1] / 100, rng=0) for m in (truth, model)]
    return law_distance(paths[0].samples[1:], paths[1].samples[1:])


def at_support(model):
    n, z = model.domain.n_states, model.support.T[:200]
    return z[:, 0], z[:, 1 : 1 + n], z[:, 1 + n :]


@pytest.fixture(scope="module")
def runs():
    """Experiments that differ in their sizes and their uneven times."""
    system, rng = systems.CONTROLLED_OU, np.random.default_rng(0)
    return [
        system.sde.simulate(
            system.initial(300 + 50 * k, rng=rng),
            np.r_[0, np.sort(rng.uniform(0, 10 - k / 2, 30 + 4 * k))],
            control=system.draw_control(rng=rng),
            rng=rng,
        )
        for k in range(6)
    ]


@pytest.fixture(scope="module")
def model(runs):
    return fit(runs, points=3000)


def test_an_unseen_control_is_forecast(model):
    system = systems.CONTROLLED_OU
    start, control = system.initial(500, rng=1), systems.two_step(1, -1, 5)
    assert law_error(model, system.sde, start, system.times(21), control) < 0.1


def test_the_record_reproduces_the_model_without_a_search(runs, model, monkeypatch, tmp_path):
    for searcher in ("fit.Trials", "bandwidths._choose_in_space", "bandwidths._left_out_scores"):
        monkeypatch.setattr(f"sdefit.estimators.strong.{searcher}", None)
    model.save(tmp_path / "model.npz")
    with ThreadPoolExecutor(3) as pool:
        again = fit(runs, pool, **json.loads(json.dumps(sdefit.load(tmp_path / "model.npz").record.settings)))
    assert again.record == model.record
    np.testing.assert_array_equal(again.drift(*at_support(model)), model.drift(*at_support(model)))
    np.testing.assert_array_equal(again.diffusion(*at_support(model)), model.diffusion(*at_support(model)))


def test_a_fast_cloud_is_followed():
    system = systems.DUBINS
    model = fit(system.experiments(n_paths=500, n_times=50, snapshots=True, rng=0), points=2000)
    assert law_error(model, system.sde, system.initial(500, rng=1), system.times(21)) < 0.15


@pytest.mark.parametrize("kernel", ["gaussian", "matern"])
def test_feedback_experiments_reveal_the_open_loop_system(kernel):
    truth = SDE(lambda t, x, u: u - x, lambda t, x, u: 0.2 * np.eye(1))
    rng, times = np.random.default_rng(0), np.linspace(0, 4, 41)
    laws = [
        Feedback(lambda t, x, gain=gain, rate=rate: np.sin(rate * t) - gain * np.tanh(x))
        for gain, rate in rng.uniform([0, -2], [2, 2], (6, 2))
    ]
    runs = [truth.simulate(rng.normal(0, 0.6, (800, 1)), times, control=u, rng=rng) for u in laws]
    model = fit(runs, kernel=kernel, length_scales=[np.inf, 3, 3], points=3000)
    assert law_error(model, truth, rng.normal(0, 0.6, (500, 1)), times, 0.5) < 0.1


@pytest.mark.parametrize("diffusion", ["constant", "scalar", "diagonal", "full"])
def test_each_structure_of_the_diffusion_in_three_states(diffusion):
    a = {
        "scalar": 0.5 * np.eye(3),
        "diagonal": np.diag([0.3, 0.5, 0.8]),
    }.get(diffusion, np.array([[0.5, 0.3, 0], [0.3, 0.6, -0.2], [0, -0.2, 0.4]]))
    truth, rng = SDE(lambda t, x, u: u - x, lambda t, x, u: a), np.random.default_rng(0)
    runs = [
        truth.simulate(rng.normal(0, 0.2, (3000, 3)), np.linspace(0, 2, 21), control=u, step=0.1, rng=rng)
        for u in rng.normal(size=(6, 3))
    ]
    model = fit(runs, diffusion=diffusion, **LINEAR)
    found = model.diffusion(1.0, np.zeros(3), np.zeros(3))
    np.testing.assert_allclose(found, a, atol=0.05)
    assert model.record.diffusion == diffusion
    if diffusion in ("scalar", "diagonal"):
        assert np.count_nonzero(found) == 3


def test_the_points_share_the_weight_in_ten_states():
    truth, rng = SDE(lambda t, x, u: -x, lambda t, x, u: 0.5 * np.eye(10)), np.random.default_rng(0)
    runs = [
        truth.simulate(rng.normal(start, 0.3, (300, 10)), np.linspace(0, 1.5, 11), step=0.15, rng=rng)
        for start in rng.normal(size=(12, 10))
    ]
    model = fit(runs, diffusion="constant", **LINEAR)
    t, x, _ = at_support(model)
    assert np.std(model.drift(t, x) + x) < 0.35  # 0.66 with rows weighted by the plain density


def test_the_floor_holds(runs):
    model = fit(runs, diffusion="diagonal", floor=0.3, **{**LINEAR, "length_scales": [np.inf, 2, 2]})
    assert model.diffusion_field(model.support).min() == pytest.approx(0.3, abs=0.01)


def test_units_and_offsets_do_not_matter():
    runs = systems.CONTROLLED_DUBINS.experiments(n_controls=5, n_paths=200, n_times=20, rng=0)
    scale, offset = np.array([1e4, 1e-3]), np.array([-3e6, 0.5])
    converted = [
        Experiment.from_paths(
            60 * run.times + 1000,
            run.states * scale + offset,
            control=lambda t, u=run.control: 50 * u((t - 1000) / 60) + 7,
        )
        for run in runs
    ]
    first, second = fit(runs, points=1000), fit(converted, points=1000)
    t, x, u = at_support(first)
    there = 60 * t + 1000, x * scale + offset, 50 * u + 7
    np.testing.assert_allclose(60 * second.drift(*there) / scale, first.drift(t, x, u), atol=1e-4)
    back = 60 * second.diffusion(*there) / np.outer(scale, scale)
    np.testing.assert_allclose(back, first.diffusion(t, x, u), atol=1e-4)


def test_paths_may_all_start_at_one_state():
    system = systems.OU
    run = system.sde.simulate([0.5], system.times(51), n_paths=1000, rng=0)
    assert law_error(fit([run], points=2000), system.sde, run.states[:, 0], system.times(11)) < 0.15


def test_a_fit_that_misses_its_own_data_says_so():
    runs = systems.DUBINS.experiments(n_paths=100, n_times=20, rng=0)
    with pytest.warns(UserWarning, match="misses its own training data") as caught:
        fit(runs, ridge=1e6, length_scales=np.inf, points=500)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sensor_noise": 0.1}, "sensor_noise"),
        ({"points": 2.5}, "points must be a whole number"),
        ({"sampling": "grid"}, "sampling must be one of"),
        ({"time_ridge": 0}, "time_ridge must be positive"),
    ],
)
def test_bad_options_are_named(runs, keywords, message):
    with pytest.raises(ValueError, match=message):
        fit(runs, **keywords)


def test_the_experiment_that_is_too_small_is_named(runs):
    one_path = Experiment.from_paths(runs[0].times, runs[0].states[0], control=1.0)
    with pytest.raises(ValueError, match=r"runs\[1\] has them at 0"):
        fit([runs[0], one_path])
