from dataclasses import replace

import array_api_strict
import numpy as np
import pytest
from handmade import random_model
from numpy.testing import assert_allclose

import sdefit
from sdefit.model import stepping
from sdefit.model.draws import Cohort
from sdefit.model.roots import diagonal_of


def model_with(diffusion, **options):
    model = random_model(diffusion=diffusion, **options)
    if diffusion == "constant":
        model.diffusion_field.covariance_factor[:, 1:] = 0
    return model


@pytest.mark.parametrize("diffusion", ["constant", "diagonal", "full", "products"])
@pytest.mark.parametrize("run", [1, 200])
def test_a_cohort_has_its_models_coefficients_on_and_off_the_data(diffusion, run):
    rng = np.random.default_rng(0)
    ensemble, x, u = model_with(diffusion).ensemble(rng), rng.normal(0, 4, (2, 32 * run)), np.ones((1, 1))
    b, a = ensemble.coefficients(2.0, x, u)
    order, cohort = np.arange(32 * run).reshape(run, 32).T.ravel(), Cohort(ensemble, 32 * run, np)
    gain = cohort.depart(2.0, x[:, order], u)
    our_b, our_a = cohort.coefficients(2.0, x[:, order], u)
    variances = diagonal_of(our_a) if gain is None else np.repeat(diagonal_of(our_a), run, axis=1) * gain**2
    assert_allclose(our_b, b[:, order], atol=1e-3)
    assert_allclose(variances, diagonal_of(a)[:, order], rtol=2e-3, atol=1e-5)


def relaxations(monkeypatch, rates):
    """A model whose k-th draw is `dx = rates[k] (u − x) dt`, without noise."""
    model = random_model(n=1, diffusion="diagonal", centres=0, waves=0)
    model = replace(model, floor=np.zeros(1), drift_field=replace(model.drift_field, slope=np.zeros((1, 3))))
    ensemble, mean, scale = model.ensemble(np.random.default_rng(0)), model.domain.mean, model.domain.scale
    for weights in (*ensemble.weights, ensemble.departure.weights):
        weights[:] = 0
    ensemble.weights[0][:, 0, :3] = np.outer(rates, [mean[2] - mean[1], -scale[1], scale[2]])
    monkeypatch.setattr(sdefit.LearnedSDE, "ensemble", lambda self, rng: ensemble)
    return model


@pytest.mark.parametrize("count", [1, 5, 32, 45, 8192 + 3])
def test_path_i_follows_model_i_mod_32_under_its_own_control(monkeypatch, count):
    rates, (starts, u) = np.linspace(1, 2, 32), np.random.default_rng(0).uniform(-2, 2, (2, count, 1))
    options = {"control": sdefit.Sampled([1, 2], u[:, None]), "n_paths": count, "uncertainty": True}
    x = relaxations(monkeypatch, rates).simulate(starts, [1, 2], **options).states[:, 1]
    assert_allclose(x, u + (starts - u) * np.exp(-np.resize(rates, (count, 1))), atol=1e-3)


def test_a_stiff_draw_steps_apart_and_spoils_no_path(monkeypatch):
    rates, times, sizes = np.where(np.arange(32) == 7, 2000.0, 1.0), np.linspace(1, 3, 21), []
    model, step = relaxations(monkeypatch, rates), stepping.Scheme.step
    monkeypatch.setattr(stepping.Scheme, "step", lambda *args: sizes.append(args[3].size) or step(*args))
    x = model.simulate([0.0], times, control=1.0, n_paths=64, uncertainty=True).states[:, :, 0]
    assert_allclose(x, -np.expm1(-np.outer(np.tile(rates, 2), times - 1)), atol=1e-3)
    assert sum(sizes) < 64 * len(sizes) / 3


@pytest.mark.parametrize("diffusion", ["constant", "full"])
def test_an_ensemble_runs_on_another_array_library(monkeypatch, diffusion):
    def paths():
        options = {"n_paths": 70, "rng": 0, "step": 0.25, "uncertainty": True, "warn": False}
        return model_with(diffusion).simulate([4, 0], [1, 2], control=0.5, **options).states

    expected = paths()
    monkeypatch.setattr(stepping, "device_namespace", lambda device: array_api_strict)
    assert_allclose(paths(), expected, atol=1e-4)
