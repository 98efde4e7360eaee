import os
import subprocess
import sys
import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import relaxation_model

import sdefit
from sdefit.cli import main
from sdefit.cli.values import parse_times

NAMES = sdefit.Names("sec", ("level",), ("valve",))
COLUMNS = "--time sec --state level --control valve --path path"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds `model.npz`, and return stdout, or stderr if it is to fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sdefit.cli.terminal._QUIET_SECONDS", np.inf)  # or a slow machine prints progress
    relaxation_model(NAMES).save("model.npz")

    def run_command(line, status=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == status, printed.err
        run_command.stderr = printed.err
        return printed.err if status else printed.out

    return run_command


def write_training_data(name):
    times = np.arange(101) / 10
    control = sdefit.Sampled(times, np.sign(np.sin(2 * times)))
    paths = relaxation_model(NAMES).simulate([0.0], times, control=control, n_paths=200, rng=0)
    table = {
        "path": np.repeat(np.arange(200), 101),
        "sec": np.tile(times, 200),
        "level": paths.states.ravel(),
    }
    pl.DataFrame(table | {"valve": np.tile(control.values[:, 0], 200)}).write_parquet(name)


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.parquet"])
def test_simulate_writes_the_librarys_paths_in_a_form_that_reads_back(run, monkeypatch, output):
    monkeypatch.setattr("sdefit.cli.outputs._CHUNK_ROWS", 100)
    printed = run(f"simulate model.npz --x0 -2 --times 0:1:0.1 --control -1 --paths 50 --seed 3 -o {output}")
    model = sdefit.load("model.npz")
    expected = model.simulate([-2], np.arange(11) / 10, control=-1, n_paths=50, rng=3)
    (written,) = sdefit.read(output, like=model, path="path")
    assert_array_equal(written.states, expected.states)
    assert_array_equal(written.times, expected.times)
    assert written.control.value == -1
    assert f"{expected.states[:, -1].mean():.5g}" in printed


def test_a_control_table_gives_the_times_too(run):
    Path("u.csv").write_text("sec,valve\n0,0\n1,4\n2,4\n")
    run("simulate model.npz --x0 0 --control u.csv --paths 4000 -o out.parquet")
    means = pl.read_parquet("out.parquet").group_by("sec").mean().sort("sec")
    assert_allclose(means["level"], [0, 0, 4 * (1 - np.exp(-1))], atol=0.03)


def test_x0_from_one_experiment_of_a_table(run):
    Path("log.csv").write_text("sec,level,valve\n3,1,0.5\n3,2,0.5\n4,0,0.5\n3,9,2\n4,9,2\n")
    command = "simulate model.npz --x0 log.csv --snapshots --experiment valve -o out.csv"
    assert "--select: 0.5, 2" in run(command, 1)
    run(f"{command} --select 0.50")
    table = pl.read_csv("out.csv")
    assert table.filter(sec=3)["level"].value_counts().sort("level").rows() == [(1, 500), (2, 500)]
    assert table.select("sec", "valve").unique().sort("sec").rows() == [(3, 0.5), (4, 0.5)]


@pytest.mark.parametrize(
    ("options", "time", "levels"),
    [
        ("", 1, [1, 5]),
        ("--times 0,4 --control 0", 0, [1, 5]),
        ("--times 2,4", 2, [2, 6]),
        ("--times 3.5,4", 3.5, [3]),
        ("--times 9,10 --control 0", 9, [4, 8]),
        ("--control u.csv", 2, [2, 6]),
    ],
)
def test_a_forecast_starts_from_what_was_observed_at_its_first_time(run, options, time, levels):
    table = {"id": [0] * 4 + [1] * 4, "sec": [1, 2, 3, 4] * 2, "level": [1, 2, 3, 4, 5, 6, None, 8]}
    pl.DataFrame(table).with_columns(valve="sec").write_csv("log.csv")
    Path("u.csv").write_text("sec,valve\n2,0\n3,0\n")
    run(f"simulate model.npz --x0 log.csv --path id --paths 4 -o out.csv {options}")
    first = pl.read_csv("out.csv").group_by("path").first()
    assert (set(first["sec"]), set(first["level"])) == ({time}, set(levels))


def test_timestamps_and_awkward_names_travel_to_the_output(run):
    names = sdefit.Names("path", ("=[red]x\x1b",), ("u",), "hours", "2024-03-01T00:00:00+00:00")
    relaxation_model(names).save("model.npz")
    printed = run("simulate model.npz --x0 0 --control 0 --times 2024-03-01T03:00+01:00..3..0.5 -o out.csv")
    assert "=[red]x\\x1b" in printed
    table = pl.read_csv("out.csv", try_parse_dates=True)
    assert table.columns == ["path_id", "path", "'=[red]x\x1b", "u"]
    assert table["path"][1] == datetime(2024, 3, 1, 2, 30, tzinfo=UTC)
    assert_array_equal(sdefit.read("out.csv", like=names, path="path_id")[0].times, [2, 2.5, 3])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0:0.3:0.1", [0, 0.1, 0.2, 0.3]), ("-1:0:0.75", [-1, -0.25, 0]), ("0,2,5", [0, 2, 5])],
)
def test_times_include_the_stop(text, expected):
    assert parse_times(text, NAMES).tolist() == expected


def test_a_warning_is_one_plain_line(run):
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        run("simulate model.npz --x0 0 --control 0 --times 0,20 --paths 10")
    assert run.stderr.startswith("warning: the forecast extrapolates: sec")
    assert run.stderr.count("\n") == 1


def test_a_long_job_tells_a_log_how_far_it_is(run, monkeypatch):
    monkeypatch.setattr("sdefit.cli.terminal._QUIET_SECONDS", -1)
    run("simulate model.npz --x0 0 --control 0 --times 0,1 --paths 10 -o out.csv")
    assert "writing: 0%\n" in run.stderr


@pytest.mark.parametrize("how", ["", "--stream"])
def test_fit_recovers_the_model_and_score_reads_its_columns(run, how):
    write_training_data("log.parquet")
    printed = run(f"fit log.parquet {COLUMNS} -o fitted.npz {how}")
    model = sdefit.load("fitted.npz")
    assert model.summary() in printed
    assert_allclose(model.drift(1.0, [[0.5], [-0.5]], 1.0).ravel(), [0.5, 1.5], atol=0.1)
    assert_allclose(model.diffusion(1.0, [0.0], 1.0), 0.25, rtol=0.05)
    expected = model.score(sdefit.read("log.parquet", like=model, path="path"))
    assert run("score fitted.npz log.parquet --path path").strip() == str(expected).strip()


def test_a_cluster_gives_the_local_results(run, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("sdefit.cli.cluster._CONNECT_SECONDS", 600)
    write_training_data("log.parquet")
    simulate = "simulate model.npz --x0 0 --control 1 --times 0,1"
    run(f"fit log.parquet {COLUMNS} --stream -o local.npz")
    local = run(simulate)
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
    ) as cluster:
        run(f"fit log.parquet {COLUMNS} -o remote.npz --scheduler {cluster.scheduler_address}")
        assert run(f"{simulate} --scheduler {cluster.scheduler_address}") == local
    drifts = [sdefit.load(name).drift(1.0, [0.5], 1.0) for name in ("local.npz", "remote.npz")]
    assert_allclose(*drifts, rtol=1e-9)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("fit log.csv --time sec --state level -o m.npz", 1, "--snapshots"),
        ("fit log.csv --time sec --state depth -o m.npz", 1, "'sec', 'level', 'valve'"),
        ("fit absent.csv --time sec --state level -o m.npz", 1, "no file absent.csv"),
        ("fit log.csv --time sec --state level -o ./log.csv", 1, "overwrite the input"),
        ("fit log.csv --time sec --state level -o link", 1, "overwrite the input"),
        ("fit . --time sec --state level -o log.csv", 1, "overwrite the input"),
        ("fit log.csv --time sec --state level -o other.csv", 1, "name of a table"),
        ("fit log.csv --time sec --state level -o absent/m.npz", 1, "folder does not exist"),
        ("fit log.csv --time sec --state level --kernel cubic -o m.npz", 1, "'matern'"),
        ("fit log.csv --time sec --state level --method magic -o m.npz", 2, "--method"),
        ("fit log.csv --time sec --state level", 2, "--output"),
        ("fit log.csv --time sec --state level valve -o m.npz", 2, "with commas"),
        ("score log.csv log.csv", 1, "not an sdefit model"),
        ("simulate model.npz --x0 log.csv --control 1 -o log.csv", 1, "overwrite the input"),
        ("simulate model.npz --x0 0 --control 1 -o model.npz", 1, "overwrite the input"),
        ("simulate model.npz --x0 0 --control 1 -o out.png", 1, "must end in"),
        ("simulate model.npz --x0 0,1 --control 1", 1, "--x0 must be a number for each of level"),
        (f"simulate model.npz --x0 {'0,' * 200}x -o out.csv", 1, "--x0 must be a number"),
        ("simulate model.npz --x0 log.csv --snapshots --state level,valve --control 0", 1, "were expected"),
        ("simulate model.npz --x0 0 --control 1 --path id", 1, "need a table"),
        ("suggest model.npz --x0 0 --safe-box 2:1", 1, "--safe-box must be LOW:HIGH"),
        ("suggest model.npz --x0 0 --bounds 0:_", 1, "--bounds must limit each control"),
        ("simulate model.npz --x0 0", 1, "give --control"),
        ("simulate model.npz --x0 0 --control 1 --times 5:1:1", 1, "STOP after START"),
        ("simulate model.npz --x0 0 --control 1 --times soon", 1, "START:STOP:STEP"),
        ("simulate model.npz --x0 0 --control 1 --paths 0", 2, "--paths"),
        ("simulate model.npz --x0 0 --control log.csv --times 0,2", 1, "recorded from t = 0 to 1"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(run, line, status, message):
    Path("log.csv").write_text("sec,level,valve\n0,1,0\n0,2,0\n1,3,1\n")
    os.link("log.csv", "link")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    printed = run(line, status)
    assert printed.startswith("error: ")
    assert message in printed
    assert printed.count("\n") == 1
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_ctrl_c_while_writing_leaves_no_file(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sdefit.cli.outputs.announce", interrupt)
    assert "interrupted" in run("simulate model.npz --x0 0 --control 1 --paths 5 -o out.csv", 130)
    assert os.listdir() == ["model.npz"]


def test_help_loads_no_table_library():
    command = [sys.executable, "-X", "importtime", "-m", "sdefit", "fit", "--help"]
    terminal = os.environ | {"COLUMNS": "120", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=terminal, check=True)
    assert "--snapshots" in result.stdout
    assert "polars" not in result.stderr
