"""How time and memory grow with the rows and the states, and a fit streamed from Parquet files.

Each fit has a process of its own. "Beyond the input" is its peak memory less what it held before the fit.
"""

import argparse
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Unfinished, duration, each_in_own_process, megabytes, print_header, print_row
from problems import cascade

import sdefit
from sdefit import systems

LIMIT = 300  # seconds
FILE_PATHS, FILE_STEPS = 10_000, 1000


def measure(load, source):
    sdefit.fit(systems.OU.experiment(n_paths=5, n_times=5, rng=0))  # its solvers load on first use
    runs = load(source)
    before, start = megabytes("VmRSS"), time.perf_counter()
    model = sdefit.fit(runs)
    yield model, time.perf_counter() - start, megabytes(), megabytes() - before


def unpickle(file):
    with file.open("rb") as stream:
        return pickle.load(stream)


def scan(folder):
    return sdefit.scan(folder, time="t", state="x", control="u", path="path")


def drift_error(model, system):
    t, x, u = model.support[0], model.support[model.domain.states].T, model.support[model.domain.controls].T
    truth = system.sde.drift(t, x, u)
    return np.linalg.norm(model.drift(t, x, u) - truth) / np.linalg.norm(truth)


def report(system, kind, load, source):
    try:
        ((model, took, peak, extra),) = each_in_own_process(measure, load, source, limit=LIMIT)
    except Unfinished as why:
        print_row(system.name, kind, "", why, *[""] * 4)
        return
    rows = model.record.n_observations
    timing = duration(took), f"{took / rows * 1e9:,.0f} ns"
    memory = f"{peak:,.0f} MB", f"{extra:,.0f} MB"
    error = "not identified" if kind == "snapshots" else f"{drift_error(model, system):.4f}"
    print_row(system.name, kind, f"{rows:,}", *timing, *memory, error)


def in_memory(system, kind, folder, **sizes):
    # A file is read straight into its arrays, where a pipe would hold a second copy and raise the peak.
    with (folder / "runs.pickle").open("wb") as stream:
        pickle.dump(system.experiments(snapshots=kind == "snapshots", rng=0, **sizes), stream, protocol=5)
    report(system, kind, unpickle, folder / "runs.pickle")


def write_files(folder, transitions):
    """Exact steps of the controlled Ornstein-Uhlenbeck process, with each path under a control of its own."""
    import polars as pl

    rng, step = np.random.default_rng(0), 0.1
    decay, total = np.exp(-step / 2), -(-transitions // FILE_STEPS)
    for first in range(0, total, FILE_PATHS):
        count = min(FILE_PATHS, total - first)
        u = np.repeat(rng.uniform(-2, 2, (FILE_STEPS // 50 + 1, count)), 50, axis=0)[: FILE_STEPS + 1]
        x = rng.normal(0, (0.125 * (1 - decay**2)) ** 0.5, u.shape)
        for k in range(FILE_STEPS):
            x[k + 1] += u[k] + decay * (x[k] - u[k])
        path, row = np.divmod(np.arange(x.size), len(x))
        table = pl.DataFrame({"path": path, "t": row * step, "x": x.T.ravel(), "u": u.T.ravel()})
        table.write_parquet(folder / f"{first}.parquet")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["rows", "states", "streamed"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--kinds", nargs="+", choices=["paths", "snapshots"], default=["paths", "snapshots"])
    parser.add_argument("--systems", nargs="+", choices=systems.SYSTEMS, default=["controlled-ou", "dubins"])
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10], help="on the paper's sizes")
    parser.add_argument("--states", nargs="+", type=int, default=[6, 12])
    parser.add_argument("--transitions", type=int, default=100_000_000, help="11 bytes each, in TMPDIR")
    options = parser.parse_args()
    print_header(
        "system", "data", "rows", "time", "per row", "peak memory", "beyond the input", "drift error"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in options.kinds:
            for system in map(systems.SYSTEMS.get, options.systems if "rows" in options.parts else ()):
                for factor in options.factors:
                    in_memory(system, kind, folder, n_paths=factor * system.n_paths)
            for n in options.states if "states" in options.parts else ():
                in_memory(cascade(n), kind, folder, n_paths=300)
        if "streamed" in options.parts:
            (folder / "files").mkdir()
            write_files(folder / "files", options.transitions)
            report(systems.CONTROLLED_OU, "Parquet, streamed", scan, folder / "files")


if __name__ == "__main__":
    main()
