from dataclasses import replace
from functools import cache
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest
from handmade import random_model

import sdefit
from sdefit.cli import main

TIMES, KNOTS = np.linspace(0, 4, 41), np.linspace(0, 4, 5)
RELAXING = sdefit.SDE(lambda t, x, u: u - x, lambda t, x, u: [[0.05]])


@cache
def timid_runs():
    """Experiments that never pushed upward."""
    return [RELAXING.simulate([0], TIMES, control=u, n_paths=20, rng=i) for i, u in enumerate([-1, -0.5, 0])]


@cache
def timid_model():
    return sdefit.fit(timid_runs())


def test_it_goes_where_the_data_has_not_and_teaches_more_there():
    best = sdefit.suggest(timid_model(), [0], KNOTS, bounds=(-1, 1), n_paths=20, rng=0)
    assert best.exit_chance is None
    assert best.information > 1.3 * best.random_information
    assert np.abs(best.control.values).max() <= 1
    assert best.control.values.max() == 1
    after = sdefit.fit(
        [*timid_runs(), RELAXING.simulate([0], TIMES, control=best.control, n_paths=20, rng=9)]
    )
    old, new = (np.ptp(model.drift_interval(1, [0.7], 1)) for model in (timid_model(), after))
    assert new < old / 5


def test_the_limit_on_leaving_holds_and_costs_information():
    options = {"bounds": (-1, 1), "safe_box": (-np.inf, 0.6), "rng": 0}
    free, safe = (sdefit.suggest(timid_model(), [0], KNOTS, max_exit_chance=p, **options) for p in (1, 0.05))
    assert safe.exit_chance.value <= 0.05 < 0.3 < free.exit_chance.value
    assert safe.information < free.information
    paths = RELAXING.simulate([0], np.linspace(0, 4, 401), control=safe.control, rng=0).states
    assert (paths.max(1) > 0.6).mean() < 0.05


def test_information_and_exit_chance_of_a_random_walk_with_an_uncertain_drift():
    model = random_model(diffusion="constant", centres=0, waves=0)
    spread = np.zeros_like(model.drift_field.covariance_factor)
    spread[1, 0, 0] = 0.3
    drift = replace(model.drift_field, weights=0 * model.drift_field.weights, covariance_factor=spread)
    noise = replace(model.diffusion_field, covariance_factor=0 * model.diffusion_field.covariance_factor)
    walk, box = replace(model, drift_field=drift, diffusion_field=noise), (-np.inf, [0.5, np.inf])
    best = sdefit.suggest(
        walk, [0, 0], [1, 2], bounds=(0, 0), safe_box=box, max_exit_chance=1, n_paths=7, rng=0
    )
    assert best.information == pytest.approx(np.log1p(7 * 0.3**2 / 0.2) / 2, rel=0.01)
    reflected = 2 * NormalDist(0, 0.2**0.5).cdf(-0.5)
    assert best.exit_chance.value == pytest.approx(reflected, abs=3 * best.exit_chance.error)


def test_snapshots_get_a_suggestion_too():
    model = sdefit.fit(timid_runs(), method="weak")
    best = sdefit.suggest(model, [0], KNOTS, bounds=(-1, 1), n_paths=20, rng=0)
    assert best.information > best.random_information > 0
    assert best.control.values.max() == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"safe_box": (1, -1)}, "not below"),
        ({"safe_box": (0, [1, 2])}, "safe_box must be a pair"),
        ({"safe_box": (-0.01, 0.01)}, "safest control"),
        ({"safe_box": (-1, 1), "max_exit_chance": 0}, "max_exit_chance"),
        ({"n_paths": 0}, "n_paths"),
    ],
)
def test_bad_requests_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        sdefit.suggest(timid_model(), [0], KNOTS, bounds=(-1, 1), rng=0, **options)


def test_a_handwritten_model_has_nothing_to_learn():
    with pytest.raises(ValueError, match="handwritten"):
        sdefit.suggest(RELAXING, [0], KNOTS, bounds=(-1, 1))


def test_the_command_saves_a_control_that_simulate_reads(tmp_path, capsys):
    model, control = str(tmp_path / "model.npz"), str(tmp_path / "control.csv")
    timid_model().save(model)
    command = ["suggest", model, "--x0", "0", "--times", "0:4:1", "--bounds", "-1:1"]
    assert main([*command, "--safe-box", "-1.5:_", "-o", control]) == 0
    assert "leaves the safe box" in capsys.readouterr().out
    assert pl.read_csv(control)["u"].max() == 1
    assert main(["simulate", model, "--x0", "0", "--control", control]) == 0
    for option in (["--safe-box", "1"], ["--safe-box", "0:1,0:1"], ["--max-exit-chance", "0.1"]):
        assert main([*command, *option]) == 1
        assert option[0] in capsys.readouterr().err
