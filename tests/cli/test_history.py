"""The commands on a model with a hidden state and a delay."""

import numpy as np
import polars as pl
import pytest
from lags import step_response, two_lags
from numpy.testing import assert_allclose

from sdefit.cli import main

TIMES = np.arange(41) / 10
EXACT = step_response(TIMES - 0.65) - step_response(TIMES - 1.45)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    two_lags(0.45, sensor=1e-5).save("model.npz")
    log = pl.DataFrame({"t": TIMES, "x": EXACT, "u": 1.0 * ((TIMES >= 0.2) & (TIMES < 1))})
    log.write_csv("whole.csv")
    log[:11].write_csv("log.csv")

    def run_command(line, status=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run_command


@pytest.mark.parametrize(
    "options",
    [
        "--history log.csv --times 1:4:0.1 --control 0",
        "--history log.csv --control 0",
        "--history log.csv --control whole.csv",
        "--history whole.csv --times 0.95,2,4",
    ],
)
def test_a_forecast_goes_on_from_a_log(run, options):
    assert "hidden states: h1\ndelays: u by 0.45" in run(f"simulate model.npz {options} --paths 5 -o out.csv")
    table = pl.read_csv("out.csv")
    t = table["t"].to_numpy()
    assert table.columns == ["path", "t", "x", "u"]
    assert_allclose(table["x"], step_response(t - 0.65) - step_response(t - 1.45), atol=2e-3)


@pytest.mark.parametrize("x0", ["0", "0,0", "log.csv"])
def test_a_start_without_a_history_says_so(run, x0):
    assert "--history" in run(f"simulate model.npz --x0 {x0} --times 0:1:0.1 --control 0")


def test_the_other_commands(run):
    assert "delays" in run(
        "plan model.npz --history log.csv --target 0.4 --times 1:3:0.5 --paths 20 -o u.csv"
    )
    run("simulate model.npz --history log.csv --control u.csv -o out.csv")
    assert pl.read_csv("out.csv")["x"][-1] == pytest.approx(0.4, abs=0.01)
    assert "nats" in run("suggest model.npz --history log.csv --times 1:2:0.5 --safe-box -1:1")
    assert "RMSE of x" in run("score model.npz whole.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate model.npz", "either --x0"),
        ("simulate model.npz --x0 0 --history log.csv", "either --x0"),
        ("simulate model.npz --history log.csv", "give --control"),
        ("simulate model.npz --history log.csv --times 2,3 --control 0", "runs from 0 to 1"),
        ("simulate model.npz --history log.csv --control 0 -o log.csv", "would overwrite"),
        ("fit whole.csv --time t --state x --hidden many -o new.npz", "--hidden must be"),
    ],
)
def test_mistakes_are_named(run, line, message):
    assert message in run(line, 1)
