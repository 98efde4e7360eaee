"""sdefit, jax-sysid, N4SID and ARX on logs of inputs and outputs, each in a process of its own.

A tool sees the first readings of each test record, and then runs free on its inputs. The RMSE is over the
rest, for each output. Time is that of the fit, with its search and compilation but not imports. Ratios are
to sdefit's figure: above 1, sdefit is ahead. docs/benchmarks.md gives the layout of a folder of logs.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from harness import Unfinished, duration, each_in_own_process, print_header, print_row
from plant_peers import TOOLS

import sdefit

ROWS, SUBSTEPS, SENSOR_NOISE, PATHS = 1000, 20, 0.02, 400


@dataclass(frozen=True)
class Plant:
    """`dx/dt = slope(x, u)`, read every time unit. The outputs are the first states. `u` is `delay` late."""

    slope: object
    states: int
    outputs: int = 1
    inputs: int = 1
    delay: float = 0.0
    dwell: int = 10

    def record(self, rows, rng):
        """Times, inputs and noisy readings, by a Runge-Kutta rule that owes nothing to any of the tools."""
        levels = rng.uniform(-1, 1, (rows, self.inputs))
        u = np.column_stack([v[np.cumsum(rng.random(rows) < 1 / self.dwell) % rows] for v in levels.T])
        x, h, path = np.zeros(self.states), 1 / SUBSTEPS, []
        for k in range(rows * SUBSTEPS):
            path.append(x)
            acting = u[max(k - round(self.delay * SUBSTEPS), 0) // SUBSTEPS]
            slopes = [np.array(self.slope(x, acting))]
            for share in (h / 2, h / 2, h):
                slopes.append(np.array(self.slope(x + share * slopes[-1], acting)))
            x = x + h / 6 * np.dot([1, 2, 2, 1], slopes)
        y = np.array(path)[::SUBSTEPS, : self.outputs]
        return np.arange(float(rows)), u, rng.normal(y, SENSOR_NOISE * y.std(0))

    def logs(self, rows):
        rng = np.random.default_rng(0)
        return [self.record(rows, rng)], [self.record(rows, rng)]


PLANTS = {
    "lags": Plant(lambda x, u: [(x[1] - x[0]) / 12, (x[2] - x[1]) / 6, (u[0] - x[2]) / 3], 3, dwell=20),
    "dead-time": Plant(lambda x, u: [(u[0] - x[0]) / 8], 1, delay=6.4),
    "resonance": Plant(lambda x, u: [x[1], 0.49 * (u[0] - x[0]) - 0.07 * x[1]], 2, dwell=2),
    "friction": Plant(lambda x, u: [0.1 * (x[1] - x[0] - 0.3 * np.tanh(20 * x[0])), (u[0] - x[1]) / 2], 2),
    "two-outputs": Plant(
        lambda x, u: [
            (x[2] - x[0] + 0.5 * x[1]) / 10,
            (u[1] - x[1] - 0.4 * x[0]) / 5,
            (np.tanh(2 * u[0]) - x[2]) / 4,
        ],
        states=3,
        outputs=2,
        inputs=2,
    ),
}


def read_logs(path):
    """The training records and the test records of one file, each as times, inputs and readings."""
    table = pl.read_csv(path, infer_schema_length=None)
    inputs, outputs = ([c for c in table.columns if re.fullmatch(rf"{kind}(\d*|_.+)", c)] for kind in "uy")
    if not ("record" in table.columns and inputs and outputs):
        raise ValueError(f"it needs the columns record, u and y, but has {', '.join(table.columns)}")
    logs = {"train": [], "test": []}
    for (name,), part in table.partition_by("record", as_dict=True).items():
        if not (kind := re.match("train|test", str(name))):
            raise ValueError(f"the record {name!r} must have a name that begins with train or test")
        u, y = (part.select(columns).to_numpy().astype(float) for columns in (inputs, outputs))
        if not (np.isfinite(u).all() and np.isfinite(y).all()):
            raise ValueError(f"the record {name!r} has missing values, which the peers cannot take")
        logs[kind[0]].append((np.arange(float(len(y))), u, y))
    if not all(logs.values()):
        raise ValueError("it needs at least one record named train* and one named test*")
    return logs["train"], logs["test"]


def ours(train, test, window, hold):
    def experiment(t, u, y):
        return sdefit.Experiment.from_paths(t[: len(y)], y, control=sdefit.Sampled(t, u, hold=hold))

    warnings.simplefilter("ignore")  # they would land inside the table
    start = time.perf_counter()
    model = sdefit.fit([experiment(*record) for record in train])
    took, runs = time.perf_counter() - start, []
    for t, u, first in test:
        history = experiment(t, u, first)
        paths = model.simulate(history, t[window - 1 :], control=history.control, n_paths=PATHS, rng=0)
        runs.append(np.median(paths.states[:, 1:], axis=0))
    yield f"{model.n_hidden} hidden", took, runs


def contend(tool, train, test, window, options):
    """The chosen model in words, the fit's seconds, and a free run of each test record after `window`."""
    test = [(t, u, y[:window]) for t, u, y in test]  # no tool is given the rest
    if tool == "sdefit":
        (result,) = each_in_own_process(ours, train, test, window, options.hold, limit=options.limit)
        return result
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "question.json"), Path(folder, "answer.json")
        train, test = ([(u.tolist(), y.tolist()) for _, u, y in records] for records in (train, test))
        question.write_text(json.dumps({"train": train, "test": test, "window": window}))
        command = [options.peers, Path(__file__).with_name("plant_peers.py"), tool, question, answer]
        try:
            subprocess.run(command, check=True, timeout=options.limit, capture_output=True, text=True)
        except subprocess.TimeoutExpired:
            raise Unfinished(f"none in {options.limit:g} s") from None
        except subprocess.CalledProcessError as error:
            print(error.stderr[-2000:], file=sys.stderr)
            raise Unfinished("failed") from None
        return json.loads(answer.read_text())


def compare(name, train, test, options):
    window = max(min(options.window, *(len(t) // 4 for t, _, _ in train + test)), 1)
    about, first = [name, f"{sum(len(t) for t, _, _ in train):,}"], None
    for tool in (tool for tool in ("sdefit", *TOOLS) if tool in options.tools):
        try:
            chosen, took, runs = contend(tool, train, test, window, options)
        except Unfinished as why:
            print_row(*about, tool, why, *[""] * 4)
        else:
            with np.errstate(over="ignore"):
                rmse = np.sqrt(np.mean((np.vstack(runs) - np.vstack([y[window:] for *_, y in test])) ** 2, 0))
            figures = np.array([np.exp(np.log(rmse).mean()), took])
            ratios = [""] * 2 if first is None else [f"{ratio:.3g}×" for ratio in figures / first]
            first = figures if tool == "sdefit" else first
            print_row(*about, tool, chosen, ", ".join(f"{e:.3g}" for e in rmse), duration(took), *ratios)
        about = [""] * 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="*", choices=PLANTS, help="by default all, or none with --logs")
    parser.add_argument("--logs", type=Path, help="a folder with one .csv or .csv.gz file for each plant")
    parser.add_argument("--tools", nargs="+", choices=["sdefit", *TOOLS], default=["sdefit", *TOOLS])
    parser.add_argument("--peers", default=".venv/peers/bin/python", help="a Python with plant_peers.txt")
    parser.add_argument("--rows", type=int, default=ROWS, help="in each simulated record")
    parser.add_argument("--window", type=int, default=50, help="readings seen of each test record")
    parser.add_argument("--hold", choices=["previous", "linear"], default="previous", help="for sdefit")
    parser.add_argument("--limit", type=float, default=900, help="seconds for one tool on one plant")
    options = parser.parse_args()
    if options.tools != ["sdefit"] and not Path(options.peers).is_file():
        parser.error(f"there is no Python at {options.peers}; run make bench-plants, or give --peers")
    files = (
        sorted(f for end in ("csv", "csv.gz") for f in options.logs.glob(f"*.{end}")) if options.logs else []
    )
    if options.logs and not files:
        parser.error(f"{options.logs} holds no .csv or .csv.gz file")
    logs = []
    for file in files:
        try:
            logs.append((file.name.split(".csv")[0], *read_logs(file)))
        except (ValueError, pl.exceptions.PolarsError) as error:
            parser.error(f"{file}: {error}")
    print_header("plant", "training rows", "tool", "chosen", "test RMSE", "time", "RMSE ratio", "time ratio")
    for name in options.plants or ([] if files else PLANTS):
        compare(name, *PLANTS[name].logs(options.rows), options)
    for log in logs:
        compare(*log, options)


if __name__ == "__main__":
    main()
