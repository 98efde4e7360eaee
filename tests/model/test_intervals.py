from dataclasses import replace
from functools import cache

import array_api_strict as xp
import numpy as np
import pytest
from handmade import random_model

import sdefit
from sdefit.compute.progress import listening
from sdefit.model.draws import Departure, Ensemble

TIMES = np.linspace(0, 10, 101)
RELAXING = sdefit.SDE(lambda t, x, u: u - x, lambda t, x, u: [[0.2]])
NEAR, FAR = [0.5, -1.0], [7.0, 2.0]


def relaxing_runs(seed, controls=(-1, 0, 1), n_paths=10):
    rng = np.random.default_rng(seed)
    return [RELAXING.simulate([0], TIMES, control=u, n_paths=n_paths, rng=rng, step=0.05) for u in controls]


@cache
def fitted(**options):
    return sdefit.fit(relaxing_runs(0), **options)


def width(interval):
    return interval.high - interval.low


def test_intervals_cover_nine_times_in_ten_over_repeated_fits():
    fresh, hits = relaxing_runs(99), []
    x, u = np.concatenate([run.states[:, 5::10, 0].ravel() for run in fresh]), np.repeat([-1, 0, 1], 100)
    point = 1.0, x[:, None], u[:, None]
    for seed in range(30):
        low, high = sdefit.fit(relaxing_runs(seed, n_paths=4)).drift_interval(*point)
        hits.append((low <= RELAXING.drift(*point)) & (RELAXING.drift(*point) <= high))
    assert np.mean(hits) == pytest.approx(0.9, abs=0.07)  # two standard errors of 30 fits


def test_widths_on_the_data_are_those_of_least_squares_and_of_a_variance():
    runs, model = relaxing_runs(0), fitted()
    centre = np.mean([run.states.mean() for run in runs])
    assert width(model.drift_interval(1, [centre], 0))[0] == pytest.approx(
        3.29 * (0.2 / 300) ** 0.5, rel=0.15
    )
    assert width(model.diffusion_interval(1, [0], 0))[0, 0] == pytest.approx(
        3.29 * 0.2 * (2 / 3000) ** 0.5, rel=0.15
    )


def test_intervals_widen_away_from_the_data_far_more_than_a_line_would():
    model, x = fitted(), np.array([[1.0], [3], [5], [20]])
    for interval in (model.drift_interval, model.diffusion_interval):
        widths = width(interval(1, x, 1)).ravel()
        assert (np.diff(widths) > 0).all()
        assert widths[1] > 5 * widths[0]
    assert width(model.drift_interval(1, [-1.5], 1)) > 3 * width(model.drift_interval(1, [1.0], 1))
    assert width(model.drift_interval(1000, [0], 0)) == width(model.drift_interval(1, [0], 0))
    assert model.discrepancy.growth(model.support).max() == 0


def test_a_control_that_never_varied_has_an_unknown_effect():
    model = sdefit.fit(relaxing_runs(0, controls=(0,)))
    assert width(model.drift_interval(1, [0], 1)) > 3 * width(model.drift_interval(1, [0], 0))


@pytest.mark.parametrize("diffusion", ["constant", "diagonal", "full"])
def test_intervals_hold_their_share_of_the_drawn_models(diffusion):
    model, rng, point = random_model(diffusion=diffusion), np.random.default_rng(0), (2.0, [NEAR, FAR], 0.5)
    model.diffusion_field.covariance_factor[:] /= 10
    draws = [model.draw(rng) for _ in range(1000)]
    low, high = model.drift_interval(*point, level=0.8)
    drifts = np.array([draw.drift(*point) for draw in draws])
    np.testing.assert_allclose(((low <= drifts) & (drifts <= high)).mean(0), 0.8, atol=0.04)
    if diffusion != "constant":
        low, high = model.diffusion_interval(*point, level=0.8)
        noises = np.array([draw.diffusion(*point) for draw in draws])
        inside = ((low <= noises) & (noises <= high)).mean(0)
        np.testing.assert_allclose(np.diagonal(inside, axis1=1, axis2=2), 0.8, atol=0.05)
        assert np.linalg.eigvalsh(noises).min() > 0


def test_an_ensemble_is_its_models_side_by_side():
    model = random_model(diffusion="diagonal")
    x, u = np.array([NEAR, FAR, FAR, FAR, NEAR, FAR]).T, np.zeros((1, 1))
    ensemble = Ensemble(model, 3, np.random.default_rng(0))
    b, a = ensemble.coefficients(2.0, x, u)
    for k, noise in enumerate(np.random.default_rng(0).standard_normal((3, 3)).T):
        one = replace(
            model,
            drift_field=model.drift_field.perturbed(noise),
            diffusion_field=model.diffusion_field.perturbed(noise),
            departure=Departure(model.discrepancy, ensemble.departure.weights[k : k + 1]),
        )
        np.testing.assert_allclose(b[:, k::3].T, one.drift(2.0, x.T[k::3], 0))
        np.testing.assert_allclose(a[:, k::3].T, one.diffusion(2.0, x.T[k::3], 0).diagonal(0, 1, 2))


def test_drawn_models_stay_stable_far_from_the_data():
    paths = fitted().simulate([0], [0, 10], control=50, n_paths=64, uncertainty=True, rng=0, warn=False)
    assert np.abs(paths.states[:, 1] - 50).max() < 15
    assert paths.states[:, 1].std() > 1


def test_a_drawn_model_runs_on_another_array_library():
    drawn, x, u = random_model().draw(np.random.default_rng(0)), np.array([NEAR, FAR]).T, np.zeros((1, 1))
    theirs = drawn.coefficients(2.0, xp.asarray(x), xp.asarray(u))
    for ours, other in zip(drawn.coefficients(2.0, x, u), theirs, strict=True):
        np.testing.assert_allclose(np.asarray(other), ours)


def test_intervals_and_drawn_models_survive_saving(tmp_path):
    def reloaded(model):
        model.save(tmp_path / "model.npz")
        return sdefit.load(tmp_path / "model.npz")

    model, point = random_model(), (2.0, [NEAR, FAR], 0.5)
    np.testing.assert_array_equal(reloaded(model).drift_interval(*point), model.drift_interval(*point))
    drawn = model.draw(np.random.default_rng(0))
    for same in (reloaded(drawn), reloaded(model).draw(np.random.default_rng(0))):
        np.testing.assert_array_equal(same.drift(*point), drawn.drift(*point))
        np.testing.assert_array_equal(same.diffusion(*point), drawn.diffusion(*point))


def test_units_do_not_matter():
    runs = [
        sdefit.Experiment.from_paths(1e3 * r.times, 1e-4 * r.states, control=r.control)
        for r in relaxing_runs(0)
    ]
    ours = sdefit.fit(runs).drift_interval(1, [[0], [3e-4]], 1)
    np.testing.assert_allclose(1e7 * np.array(ours), fitted().drift_interval(1, [[0], [3]], 1), rtol=1e-3)


def test_what_has_no_interval_says_so():
    with pytest.raises(ValueError, match="forecast_interval"):
        fitted(method="weak").drift_interval(1, [0], 0)
    with pytest.raises(ValueError, match='constraint="soft"'):
        fitted(constraint="hard").diffusion_interval(1, [0], 0)
    with pytest.raises(ValueError, match="drawn from"):
        fitted().draw(np.random.default_rng(0)).drift_interval(1, [0], 0)
    with pytest.raises(ValueError, match="level"):
        fitted().drift_interval(1, [0], 0, level=90)
    with pytest.raises(ValueError, match="of must be"):
        fitted().forecast_interval([0], [0, 1], control=0, of="median")


def test_the_strong_form_admits_that_it_has_no_uncertainty():
    model = random_model()
    drift, noise = (field.perturbed(np.zeros(3)) for field in (model.drift_field, model.diffusion_field))
    model = replace(model, drift_field=drift, diffusion_field=noise)
    with pytest.raises(ValueError, match="strong form"):
        model.drift_interval(1, NEAR, 0)
    with pytest.raises(ValueError, match="strong form"):
        model.forecast_interval(NEAR, [1, 2], control=0)
    with pytest.warns(UserWarning, match="strong form"):
        model.simulate(NEAR, [1, 2], control=0, n_paths=1, uncertainty=True)


def test_forecast_intervals_of_a_random_walk_with_an_uncertain_drift():
    model = random_model(diffusion="constant", centres=0, waves=0)
    spread = np.zeros_like(model.drift_field.covariance_factor)
    spread[0, 0, 0] = 0.3
    drift = replace(model.drift_field, weights=0 * model.drift_field.weights, covariance_factor=spread)
    noise = replace(model.diffusion_field, covariance_factor=0 * model.diffusion_field.covariance_factor)
    walk, options = replace(model, drift_field=drift, diffusion_field=noise), {"control": 0, "n_paths": 4000}
    one, mean, share = (
        walk.forecast_interval([0, 0], [1, 2], of=of, **options)
        for of in ("individual", "mean", lambda x: np.mean(x[:, 0] > 1))
    )
    np.testing.assert_allclose(width(one)[1], 3.29 * np.sqrt([0.2 + 0.3**2, 0.2]), rtol=0.1)
    np.testing.assert_allclose(width(mean)[1], 3.29 * np.array([0.3, (0.2 / 4000) ** 0.5]), rtol=0.4)
    assert share.low.shape == (2,)
    assert 0 <= share.low[1] < 0.0127 < share.high[1] < 0.3


def test_the_warning_about_time_says_whether_time_matters():
    for model, words in (
        (random_model(centres=0, waves=0), "does not depend on time"),
        (random_model(centres=0), "periodic forcing"),
        (random_model(), "dependence on time is unknown"),
    ):
        with pytest.warns(sdefit.ExtrapolationWarning, match=words):
            model.simulate(NEAR, [10, 12], control=0, n_paths=5, rng=0)


@pytest.mark.parametrize("uncertainty", [False, True])
def test_simulate_announces_a_rising_fraction(uncertainty):
    model, fractions = fitted(), []
    with listening(lambda stage, fraction: fractions.append(fraction)):
        model.simulate([0], TIMES[:11], control=0, n_paths=32, uncertainty=uncertainty, rng=0)
    assert len(fractions) >= 10
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
