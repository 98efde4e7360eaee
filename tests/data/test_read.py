"""From rows to experiments: paths, snapshots, controls and clocks."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sdefit
from sdefit.data.controls import Constant

NAN = np.nan
COLUMNS = {"time": "t", "state": "x", "control": "u", "path": "id"}


def paths_table(grids, rng):
    ids = np.repeat(np.arange(len(grids)), [len(grid) for grid in grids])
    times = np.concatenate(grids).astype(float)
    return pl.DataFrame(
        {"id": ids, "t": times, "x": rng.normal(size=len(ids)), "u": rng.normal(size=len(ids))}
    )


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.lists(st.sets(st.integers(0, 12), min_size=1), min_size=1, max_size=8),
    st.sampled_from(["previous", "linear"]),
    st.booleans(),
)
def test_every_path_comes_back_with_its_own_times_states_and_control(grids, hold, shared):
    table = paths_table([sorted(grid) for grid in grids], np.random.default_rng(0))
    table = table.with_columns(run=pl.col("id") % 2, u=pl.col("t") ** 2 if shared else "u")
    runs = sdefit.read(table.sample(fraction=1, shuffle=True, seed=0), **COLUMNS, experiment="run", hold=hold)
    found = {}
    for run in runs:
        for q, states in enumerate(run.states[:, :, 0]):
            seen = ~np.isnan(states)
            found[states[seen][0]] = run.label, run.times[seen], states[seen], run.control.for_paths([q])
    assert len(found) == len(grids)
    for path in table.partition_by("id"):
        label, times, states, control = found[path["x"][0]]
        assert label == f"run={path['run'][0]}"
        assert_array_equal(times, path["t"])
        assert_array_equal(states, path["x"])
        probes = times if shared else np.linspace(times[0], times[-1], 37)
        assert_allclose(control(probes).ravel(), sdefit.Sampled(times, path["u"], hold)(probes).ravel())


def test_paths_of_100_and_101_samples_share_an_array_and_keep_their_controls():
    table = paths_table([range(100), range(101)], np.random.default_rng(0))
    (run,) = sdefit.read(table, **COLUMNS)
    assert run.control.values.shape == run.states.shape == (2, 101, 1)
    assert_array_equal(run.states.ravel(), np.insert(table["x"].to_numpy(), 100, NAN))


@pytest.mark.parametrize("kind", ["jittered", "staggered", "one long"])
def test_memory_stays_in_proportion_to_the_rows(kind):
    rng = np.random.default_rng(0)
    grids = {
        "jittered": [np.arange(5) + rng.random(5) / 2 for _ in range(2000)],
        "staggered": [np.arange(5) + start for start in rng.integers(0, 3000, 2000)],
        "one long": [np.arange(5)] * 2000 + [np.arange(5000)],
    }[kind]
    table = paths_table(grids, rng)
    runs = sdefit.read(table, **COLUMNS)
    assert sum(run.states.size for run in runs) == len(table)
    assert len(runs) == len({tuple(grid) for grid in grids})
    assert {run.label for run in runs} == {""}


def test_a_control_is_as_simple_as_the_rows_allow():
    table = {"id": [1, 1, 2, 2], "t": [0, 1, 0, 1], "x": [1, 2, 3, 4]}
    constant, shared, own = (
        sdefit.read(table | {"u": u}, **COLUMNS)[0].control for u in ([7] * 4, [1, 2, 1, 2], [1, 1, 2, 2])
    )
    assert isinstance(constant, Constant)
    assert constant.value == 7
    assert shared.values.tolist() == [[1], [2]]
    assert own.values.tolist() == [[[1], [1]], [[2], [2]]]


@pytest.mark.parametrize(("hold", "expected"), [("previous", [0, 0, 8, 8]), ("linear", [0, 2, 8, 8])])
def test_empty_control_cells_follow_the_hold(hold, expected):
    table = {"t": [-1, 0, 1, 4, 5], "x": [None, 1, None, 3, 4], "u": [None, 0, None, 8, None]}
    (run,) = sdefit.read(table, time="t", state="x", control="u", hold=hold)
    assert_array_equal(run.control([0, 1, 4, 5]).ravel(), expected)
    assert_array_equal(run.states.ravel(), [1, NAN, 3, 4])


def test_dt_counts_each_paths_own_rows():
    (run,) = sdefit.read({"id": list("ababa"), "x": [1, 10, 2, None, 3]}, dt=0.5, state="x", path="id")
    assert_array_equal(run.times, [0, 0.5, 1])
    assert_array_equal(run.states[:, :, 0], [[1, 2, 3], [10, NAN, NAN]])


def test_snapshots_by_dose_in_numerical_order():
    table = {"dose": ["10", "2", "2", "2", "10", "2"], "t": [0, 5, 0, 5, 5, 0], "x": [1, 2, 3, 4, 5, None]}
    runs = sdefit.read(table, time="t", state="x", control="dose", experiment="dose", snapshots=True)
    assert [(run.label, run.control.value[0]) for run in runs] == [("dose=2", 2), ("dose=10", 10)]
    assert [cloud.ravel().tolist() for cloud in runs[0].samples] == [[3], [2, 4]]


def test_like_lines_up_held_out_timestamps():
    def log(start, step):
        return {
            "when": [datetime(2024, 1, start) + i * step for i in range(3)],
            "x": [1, 2, 3],
            "u": [0, 1, 2],
        }

    late, early = sdefit.read(
        [log(2, timedelta(hours=1)), log(1, timedelta(hours=1))], state="x", control="u"
    )
    assert early.names == sdefit.Names("when", ("x",), ("u",), "hours", "2024-01-01T00:00:00")
    assert_array_equal(late.times, [24, 25, 26])
    (held_out,) = sdefit.read(log(3, timedelta(minutes=15)), like=early)
    assert held_out.names == early.names
    assert_array_equal(held_out.times, [48, 48.25, 48.5])
    with pytest.raises(ValueError, match="numbers for its times, but the model has timestamps"):
        sdefit.read({"when": [0], "x": [1], "u": [0]}, like=early)


def test_pandas_with_a_zoned_index_nullable_cells_and_categories():
    index = pd.date_range("2024-03-31 01:00", periods=3, freq="h", tz="Europe/Paris")  # the clocks change
    frame = pd.DataFrame({"x": pd.array([1, None, 3], "Int64"), "id": pd.Categorical(["a"] * 3)}, index=index)
    (run,) = sdefit.read(frame, state="x", path="id", time_unit="minutes")
    assert (run.names.time, run.names.time_origin) == ("time", "2024-03-31T00:00:00+00:00")
    assert_array_equal(run.times, [0, 60, 120])
    assert_array_equal(run.states.ravel(), [1, NAN, 3])


def test_durations_are_seconds_and_columns_may_be_numbered():
    columns = {0: np.array([0, 1500], "m8[ns]"), 1: [True, False]}
    for table in (columns, pd.DataFrame(columns)):
        (run,) = sdefit.read(table, time=0, state=1)
        assert_allclose([run.times, run.states.ravel()], [[0, 1.5e-6], [1, 0]])


def test_a_position_never_picks_another_column_than_was_meant():
    with pytest.raises(ValueError, match="called 1 and another at position 1"):
        sdefit.read({1: [0, 1], 2: [7, 8], 3: [3, 4]}, time=1, state=2)
    with pytest.raises(ValueError, match=r"dataframe 2 has states \['y', 'x'\]"):
        sdefit.read([{"x": [1], "y": [2]}, {"y": [2], "x": [1]}], dt=1, state=[0, 1])


def test_identifiers_stay_apart_and_a_missing_one_is_not_a_path():
    table, options = {"t": [0, 1, 2], "x": [1, 2, None]}, {"time": "t", "state": "x", "path": "id"}
    for ids in (pd.array([2**60, 2**60 + 1, None], "Int64"), ["EU", "NA", "NA"]):
        assert sum(len(run.states) for run in sdefit.read(pd.DataFrame(table | {"id": ids}), **options)) == 2
    with pytest.raises(ValueError, match=r"row 1 .*'id': the cell is empty"):
        sdefit.read(table | {"id": ["1", "NA", "NA"]}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"row 1 .*repeated.*path= \(--path\).*snapshots=True \(--snapshots\)"),
        ({"state": "z"}, "no column 'z'.*its columns are 't', 'x', 'u', 'id', 'late'"),
        ({"state": None}, "--state"),
        ({"state": ["x", "t"]}, "one role"),
        ({"time": None}, "--time.*--dt"),
        ({"dt": 1}, "not both"),
        ({"time": None, "dt": 0}, "positive"),
        ({"path": "late"}, "row 0 .*'late': the cell is empty"),
        ({"path": "id", "control": "late"}, "row 0 .*no earlier row"),
        ({"path": "id", "snapshots": True}, "no paths"),
        ({"snapshots": True, "control": "u"}, "both 1 and 2 at t = 0.*--experiment"),
        ({"path": "id", "time_unit": "hours"}, "for timestamps"),
        ({"hold": "next"}, "'previous', 'linear'"),
        ({"like": "model.npz"}, "learned model"),
    ],
)
def test_errors_name_the_cause_and_the_option(options, message):
    table = {"t": [0, 0, 1], "x": [1, 2, 3], "u": [1, 2, 1], "id": [1, 2, 1], "late": [None, 1, 1]}
    with pytest.raises(ValueError, match=message):
        sdefit.read(table, **{"time": "t", "state": "x"} | options)
