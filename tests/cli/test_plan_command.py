from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from handmade import random_model

import sdefit
from sdefit.cli import main


@pytest.fixture
def model_file(tmp_path):
    """dx = (u − x) dt in the first state, with little noise."""
    model = random_model(diffusion="constant", centres=0, waves=0)
    mean, scale, weights = model.domain.mean, model.domain.scale, np.zeros_like(model.drift_field.weights)
    weights[0, [0, 1, 3]] = mean[3] - mean[1], -scale[1], scale[3]
    quiet = replace(model.diffusion_field, weights=model.diffusion_field.weights / 100)
    model = replace(model, drift_field=replace(model.drift_field, weights=weights), diffusion_field=quiet)
    model.save(tmp_path / "model.npz")
    return str(tmp_path / "model.npz")


def plan(model_file, *more):
    return main(["plan", model_file, "--x0", "0,0", "--times", "1:3:0.25", "--paths", "100", *more])


def test_the_saved_control_reaches_the_target(model_file, tmp_path, capsys):
    control, paths = str(tmp_path / "control.csv"), str(tmp_path / "paths.csv")
    assert plan(model_file, "--target", "-1,_", "--bounds", "-2:2", "-o", control) == 0
    assert "objective on fresh noise" in capsys.readouterr().out
    assert main(["simulate", model_file, "--x0", "0,0", "--control", control, "-o", paths]) == 0
    assert pl.read_csv(paths).filter(t=3)["x1"].mean() == pytest.approx(-1, abs=0.02)


def test_tracking_arrives_early_and_effort_holds_back(model_file, tmp_path):
    def control(*more):
        assert plan(model_file, "--target", "1,_", "--track", "-o", str(tmp_path / "u.csv"), *more) == 0
        return pl.read_csv(tmp_path / "u.csv")["u"].to_numpy()

    eager = control()
    assert eager[0] == pytest.approx(sdefit.load(model_file).domain.high[3])
    assert eager[5] == pytest.approx(1, abs=0.15)
    assert np.abs(control("--effort", "100")).max() < 0.1


@pytest.mark.parametrize(
    "option",
    [
        ("--target", "1"),
        ("--target", "_,_"),
        ("--target", "__import__('os'),0"),
        ("--bounds", "0,1", "--target", "1,1"),
        ("--scale", "0", "--target", "1,1"),
        ("--effort", "-1", "--target", "1,1"),
    ],
)
def test_bad_options_are_named(model_file, capsys, option):
    assert plan(model_file, *option) == 1
    assert option[0] in capsys.readouterr().err
