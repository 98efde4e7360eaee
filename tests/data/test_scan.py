import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sdefit


def transitions(runs):
    """A row for each step between observations: both times, both states, and the control at mid-step."""
    steps = []
    for run in runs:
        for q, states in enumerate(run.states[:, :, 0]):
            times, seen = run.times[~np.isnan(states)], states[~np.isnan(states)]
            for i in range(len(seen) - 1):
                control = run.control.for_paths([q])((times[i] + times[i + 1]) / 2).ravel()
                steps.append([*seen[i : i + 2], *times[i : i + 2], *control])
    return np.array(sorted(steps))


def loaded(shards):
    return [run for shard in shards for run in pickle.loads(pickle.dumps(shard)).load()]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    shard_rows=st.integers(1, 9),
    clock=st.sampled_from([{"time": "t"}, {"time": "when"}, {"dt": 0.1}]),
    hold=st.sampled_from(["previous", "linear"]),
)
def test_shards_hold_each_transition_once(tmp_path_factory, lengths, shard_rows, clock, hold):
    rng, count = np.random.default_rng(0), sum(lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    ids = np.repeat(rng.permutation(len(lengths)), lengths)
    gap = (step > 0) & (rng.random(count) < 0.3)
    table = pl.DataFrame(
        {
            "id": [f"cell {i}" for i in ids],
            "t": step + rng.random(count) / 2,
            "when": [datetime(2024, 1, 1) + timedelta(hours=int(hours)) for hours in step + 7 * ids],
            "x": np.where(gap, np.nan, rng.normal(size=count)),
            "u": np.where(gap, np.nan, rng.normal(size=count)),
        }
    )
    file = tmp_path_factory.mktemp("shards") / "log.parquet"
    table.write_parquet(file)
    options = {"state": "x", "control": "u", "path": "id", "hold": hold, **clock}
    options |= {"time_unit": "hours"} if clock.get("time") == "when" else {}
    whole, pieces = sdefit.read(file, **options), loaded(sdefit.scan(file, shard_rows=shard_rows, **options))
    assert_allclose(transitions(pieces), transitions(whole))
    assert {run.names for run in pieces} == {whole[0].names}


def test_one_long_record_is_cut_into_small_objects(tmp_path):
    pl.DataFrame({"x": np.arange(10_000.0)}).write_parquet(tmp_path / "log.parquet")
    shards = sdefit.scan(tmp_path / "log.parquet", state="x", dt=0.5, shard_rows=2000)
    assert [len(run.times) for run in loaded(shards)] == [2001] * 4 + [2000]
    assert max(len(pickle.dumps(shard)) for shard in shards) < 2000
    for run in loaded(shards):
        assert_allclose(run.times, run.states.ravel() / 2)


def test_text_files_share_the_earliest_origin_and_load_from_any_folder(tmp_path, monkeypatch):
    for name, day in (("a.csv", 5), ("b.csv", 2)):
        (tmp_path / name).write_text(f"when,x\n2024-01-0{day + 1},2\n2024-01-0{day},1\n")
    monkeypatch.chdir(tmp_path)
    shards = sdefit.scan(["a.csv", "b.csv"], state="x")
    monkeypatch.chdir(tmp_path.parent)
    assert [run.times.tolist() for run in loaded(shards)] == [[3, 4], [0, 1]]


@pytest.mark.parametrize(("ids", "times"), [([0, 1] * 10, np.arange(20) // 2), ([0] * 20, -np.arange(20))])
def test_rows_out_of_order_are_refused(tmp_path, ids, times):
    pl.DataFrame({"id": ids, "t": times, "x": np.ones(20)}).write_parquet(tmp_path / "log.parquet")
    shards = sdefit.scan(tmp_path / "log.parquet", time="t", state="x", path="id", shard_rows=5)
    with pytest.raises(ValueError, match=r"row [78], .*out of order.*--no-stream"):
        shards[1].load()


def test_what_cannot_be_streamed_is_refused_at_once(tmp_path):
    (tmp_path / "log.csv").write_text("t,x\n0,1\n")
    with pytest.raises(ValueError, match="only tracked paths"):
        sdefit.scan(tmp_path, time="t", state="x", snapshots=True)
    with pytest.raises(ValueError, match="no column 'y'"):
        sdefit.scan(tmp_path, time="t", state="y")
    with pytest.raises(ValueError, match="scan takes files"):
        sdefit.scan(pl.DataFrame({"x": [1]}), dt=1, state="x")


def test_a_file_cut_into_shards_is_one_experiment(tmp_path):
    pl.DataFrame({"x": np.random.default_rng(0).normal(size=900).cumsum()}).write_parquet(
        tmp_path / "a.parquet"
    )
    model = sdefit.fit(sdefit.scan(tmp_path / "a.parquet", state="x", dt=1, shard_rows=300))
    assert (model.record.n_experiments, model.record.n_observations) == (1, 899)
