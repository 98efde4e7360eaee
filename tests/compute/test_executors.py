"""Work on other processes gives the local result."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster
from linear_records import RELAXATION, driven, record, snapshots, stationary
from numpy.testing import assert_allclose, assert_array_equal

import sdefit
from sdefit import systems
from sdefit.compute import parallel


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_port=0, dashboard_address=None
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def paths():
    """More steps than the search samples, so that the last pass reads them all."""
    return systems.CONTROLLED_OU.experiments(n_controls=3, n_paths=700, rng=0)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    file, states = (
        tmp_path_factory.mktemp("shards") / "x.parquet",
        stationary(RELAXATION, 0.1, 100, paths=2000),
    )
    pl.DataFrame({"id": np.arange(states.size) // 100, "x": states.ravel()}).write_parquet(file)
    return sdefit.scan(file, state="x", path="id", dt=0.1, shard_rows=40_000)


def assert_same_model(found, expected):
    assert found.record.n_observations == expected.record.n_observations
    assert_allclose(found.drift_field(expected.support), expected.drift_field(expected.support), atol=1e-10)
    assert_allclose(found.diffusion_at(expected.support), expected.diffusion_at(expected.support), rtol=1e-10)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds


class Counting:
    def __init__(self, executor):
        self.executor, self.tasks = executor, []

    def submit(self, *task):
        self.tasks.append(task)
        return self.executor.submit(*task)


@pytest.mark.parametrize("kind", ["paths", "snapshots", "shards"])
def test_a_cluster_gives_the_local_fit_and_keeps_nothing(kind, client, paths, shards):
    clouds = [snapshots(run) for run in driven([-1, 1, lambda t: np.sin(t)])]
    runs = {"paths": paths, "snapshots": clouds, "shards": shards}[kind]
    scheduler = client.cluster.scheduler
    before = scheduler.n_tasks
    assert_same_model(sdefit.fit(runs, executor=client), sdefit.fit(runs))
    assert scheduler.n_tasks >= before + 3
    assert eventually(lambda: not scheduler.tasks and not client.futures)
    assert eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))


def test_a_worker_that_dies_in_the_last_pass_changes_nothing(client, shards, tmp_path):
    reads, reader = tmp_path / "reads", shards[2].reader

    def dying():
        with reads.open("a") as log:
            log.write(".")
        if reads.read_text() == "..":
            os._exit(1)
        return reader()

    found = sdefit.fit([*shards[:2], replace(shards[2], reader=dying), *shards[3:]], executor=client)
    assert len(reads.read_text()) >= 3
    assert_same_model(found, sdefit.fit(shards))


def test_paths_do_not_depend_on_threads_or_workers(client, paths, monkeypatch):
    model = sdefit.fit(paths)

    def simulate(executor):
        return model.simulate([0.5], [0, 1], control=0.5, n_paths=20_000, rng=0, executor=executor).states

    expected = simulate(None)
    assert_array_equal(simulate(client), expected)
    with ThreadPoolExecutor(5) as pool:
        assert_array_equal(simulate(pool), expected)
    monkeypatch.setattr(parallel, "thread_count", lambda: 1)
    assert_array_equal(simulate(None), expected)


def test_a_process_pool_works_or_says_what_it_cannot_send(paths, shards):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_model(sdefit.fit(paths, executor=pool), sdefit.fit(paths))
        assert_same_model(sdefit.fit(shards, executor=pool), sdefit.fit(shards))
        with pytest.raises(ValueError, match=r"executor.*top level of a module"):
            sdefit.fit(driven([sdefit.Feedback(lambda t, x: np.sin(x))]), executor=pool)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_pool_refuses_to_read_files_where_it_would_hang(shards):
    with warnings.catch_warnings(), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        warnings.filterwarnings("ignore", ".*fork")
        with pytest.raises(ValueError, match="spawn"):
            sdefit.fit(shards, executor=pool)


def test_something_that_is_no_executor_is_refused(paths):
    with pytest.raises(ValueError, match="executor must be"):
        sdefit.fit(paths, executor=4)


def test_few_results_wait_at_a_time():
    with ThreadPoolExecutor(2) as pool:
        executor = Counting(pool)
        ahead = [len(executor.tasks) - k for k in parallel.map_blocks(partial(max, 0), range(1000), executor)]
    assert max(ahead) <= 64


def test_a_task_carries_only_its_own_stretch_of_a_long_control():
    rng, times = np.random.default_rng(0), np.arange(600_000) / 10
    u = rng.normal(size=len(times))
    states = np.append(0, np.cumsum(0.1 * u + rng.normal(0, 0.1, len(u)))[:-1])
    run = record(states[None, :, None], 0.1, control=sdefit.Sampled(times, u))
    with ThreadPoolExecutor(2) as pool:
        executor = Counting(pool)
        model = sdefit.fit(run, length_scales=np.inf, diffusion="constant", executor=executor)
    sent = sum(len(multiprocessing.reduction.ForkingPickler.dumps(task)) for task in executor.tasks)
    assert sent < 2.2 * 4 * u.nbytes  # two passes over times, states, and the control's times and values
    assert_allclose(model.drift(0.0, [0.0], 1.0) - model.drift(0.0, [0.0], 0.0), 1, atol=0.01)


ENDLESS_FIT = """
import sys, time, sdefit, sdefit.cli
from sdefit.estimators.paths.accumulate import Accumulator
once = Accumulator.__call__
def endless(self, steps):
    time.sleep(0.5)  # by now the main thread is waiting, which is the hard case
    print("working", flush=True)
    while True:
        once(self, steps)
Accumulator.__call__ = endless
sys.exit(sdefit.cli.main())
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_ends_a_fit_whose_threads_are_busy(tmp_path):
    states = stationary(RELAXATION, 0.1, 100, paths=200)
    pl.DataFrame({"id": np.arange(states.size) // 100, "x": states.ravel()}).write_parquet(
        tmp_path / "x.parquet"
    )
    arguments = ["fit", "x.parquet", "--state=x", "--path=id", "--dt=0.1", "-o", "model.npz"]
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_FIT, *arguments],
        cwd=tmp_path,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        try:
            assert "working" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert [file.name for file in tmp_path.iterdir()] == ["x.parquet"]
