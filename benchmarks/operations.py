"""The time of every public operation, from Python and from the command line, and of the inner loops.

The system is a cascade of saturating states. Each number of states and size has a process of its own.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import Unfinished, duration, each_in_own_process, print_header, print_row, seconds
from problems import cascade

import sdefit
from sdefit.compute.parallel import block_slices, serial_blas, thread_count
from sdefit.data.domain import Domain
from sdefit.model.field import Field
from sdefit.terms.basis import Basis
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomials
from sdefit.terms.radial import KERNELS
from sdefit.terms.waves import Waves

CONTROLS, TIMES = 4, 34
SIZES = {"small": (100, 1000), "large": (1000, 20_000)}  # paths under each control, and paths to simulate


def write_table(runs, file):
    import polars as pl

    def table(k, run):
        path, row = np.divmod(np.arange(run.states[..., 0].size), len(run.times))
        states = dict(zip(run.names.state, np.concatenate(run.states).T, strict=True))
        t = run.times[row]
        return pl.DataFrame({"run": k, "path": path, "t": t, "u": run.control(t)[:, 0], **states})

    pl.concat(table(k, run) for k, run in enumerate(runs)).write_csv(file)


def operations(n, size, folder, limit):
    """Each operation by name. The model and the files that they need are made first."""
    system, (n_paths, n_forecasts) = cascade(n), SIZES[size]
    runs = system.experiments(n_controls=CONTROLS, n_paths=n_paths, n_times=TIMES, rng=0)
    clouds = [sdefit.Experiment.from_snapshots(run.times, run.samples, control=run.control) for run in runs]
    model, x0, times, state = sdefit.fit(runs), np.zeros(n), runs[0].times, runs[0].names.state
    write_table(runs, folder / "data.csv")
    write_table(runs[:1], folder / "one.csv")
    model.save(folder / "model.npz")
    columns = {"time": "t", "state": state, "control": "u", "path": "path", "experiment": "run"}
    forecast = {"control": 0.5, "n_paths": n_forecasts, "rng": 0}
    choice = {"bounds": (-2, 2), "n_paths": n_forecasts // 10, "rng": 0}
    origin, target = ",".join("0" * n), ",".join("1" + "_" * (n - 1))
    reading = f"--time t --state {','.join(state)} --control u --path path --experiment run"

    def command(line):
        arguments = [sys.executable, "-m", "sdefit", *line.split()]
        return lambda: subprocess.run(arguments, cwd=folder, check=True, capture_output=True, timeout=limit)

    return {
        "read": lambda: sdefit.read(folder / "data.csv", **columns),
        "fit, transition": lambda: sdefit.fit(runs),
        "fit, transition, hard": lambda: sdefit.fit(runs, constraint="hard"),
        "save": lambda: model.save(folder / "copy.npz"),
        "load": lambda: sdefit.load(folder / "model.npz"),
        "simulate": lambda: model.simulate(x0, times, **forecast),
        "density": lambda: model.density(x0, times, **forecast)(times[-1], runs[0].samples[-1]),
        "score": lambda: model.score(runs[0]),
        "plan": lambda: sdefit.plan(model, x0, times[:11], loss=lambda x: (x[:, 0] - 1) ** 2, **choice),
        "report": lambda: model.report(runs[0], folder / "report.html"),
        "`sdefit fit`": command(f"fit data.csv {reading} -o fitted.npz"),
        "`sdefit simulate`": command(
            f"simulate model.npz --x0 {origin} --control 0.5 --times 0:10:0.3 --paths {n_forecasts}"
        ),
        "`sdefit score`": command("score model.npz one.csv --path path"),
        "`sdefit plan`": command(
            f"plan model.npz --x0 {origin} --target {target} --times 0:3:0.3 --paths {n_forecasts // 10}"
        ),
        "`sdefit report`": command("report model.npz one.csv --path path"),
        "estimate_density": lambda: sdefit.estimate_density(clouds[0]),
        "fit, weak": lambda: sdefit.fit(clouds),
        "fit, weak, hard": lambda: sdefit.fit(clouds, constraint="hard"),
        "fit, strong": lambda: sdefit.fit(clouds, method="strong"),
        "fit, strong, hard": lambda: sdefit.fit(clouds, method="strong", constraint="hard"),
    }


def time_each(n, size, folder, done, limit):
    """Yield the names of all the operations, then the time of each that is not among the `done` first."""
    warnings.simplefilter("ignore")
    every = operations(n, size, folder, limit)
    yield list(every)
    for work in list(every.values())[done:]:
        try:
            first = seconds(work, repeat=1)
            yield duration(min(first, seconds(work, repeat=1)) if first < 0.2 else first)
        except subprocess.TimeoutExpired:
            yield f"none in {limit:.0f} s"
        except ValueError as refusal:
            print(refusal, file=sys.stderr)
            yield "refused"


def column(n, size, limit):
    """The time of each operation. After one that overruns, a new process goes on with the rest."""
    cells, names = [], None
    with tempfile.TemporaryDirectory() as folder:
        while names is None or len(cells) < len(names):
            # A command is stopped first by its own parent, or it would outlive it.
            values = each_in_own_process(
                time_each, n, size, Path(folder), len(cells), limit - 0.5, limit=limit
            )
            names = next(values)
            try:
                for cell in values:
                    cells.append(cell)
            except Unfinished as why:
                cells.append(str(why))
                if f"{names[len(cells) - 1]}, hard" in names:  # it comes next, and starts with the same fit
                    cells.append("not tried")
    return dict(zip(names, cells, strict=True))


def kernel_loop(centres=250, inputs=4, count=400_000):
    """Seconds per kernel value: at the bound, on one thread, and on all of them."""
    rng = np.random.default_rng(0)
    z, none = rng.normal(size=(inputs, count)), np.empty((0, 2))
    points = rng.normal(size=(centres, inputs))
    kernels = Kernels(KERNELS["gaussian"], points, 0.5 + 0 * points)
    basis = Basis(Domain.around(z, 2), (Monomials(np.zeros((1, 3), int)), kernels, Waves(none)))
    field = Field(
        basis, rng.normal(size=(2, basis.size)), np.zeros((2, inputs)), np.empty((2, basis.size, 0))
    )
    blocks = block_slices(count, centres)
    powers, exponent = np.ones((1 + 2 * inputs, blocks[0].stop)), np.empty((centres, blocks[0].stop))
    values = np.empty_like(exponent)
    steps = (  # the two products and the exponential, each alone, in cache, and with nothing to allocate
        lambda: np.matmul(kernels.exponent_matrix, powers, out=exponent),
        lambda: np.exp(exponent, out=values),
        lambda: field.weights[:, 1:] @ values,
    )
    with serial_blas():
        bound = sum(seconds(step, repeat=300) for step in steps) / exponent.size
        serial = seconds(lambda: [field(z[:, block]) for block in blocks], repeat=7)
    return bound, serial / (centres * count), seconds(lambda: field(z), repeat=7) / (centres * count)


def inner_loops():
    print_header("measure", "figure", "target")
    bound, one, every = kernel_loop()
    print_row("kernel loop, one thread", f"{one * 1e9:.2f} ns a value, {bound / one:.0%} of the bound", "70%")
    print_row(f"kernel loop, {thread_count()} threads", f"{one / every:.2f}× one thread", "1.7× on two")
    script = "import time; start = time.perf_counter(); import sdefit; print(time.perf_counter() - start)"
    imports = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
    print_row("`import sdefit`", duration(min(imports)), "500 ms")

    model = sdefit.fit(sdefit.systems.CONTROLLED_DUBINS.experiments(n_paths=300, rng=0))
    x0, u, times, dense = np.zeros(2), np.zeros(1), np.linspace(0, 10, 101), np.linspace(0, 10, 5001)
    print_row(
        "`drift` at one state", duration(seconds(lambda: model.drift(0.0, x0, u), repeat=2000)), "30 µs"
    )
    many = seconds(
        lambda: model.simulate(x0, times, control=0.2, n_paths=20_000, step=0.1, rng=0, warn=False)
    )
    print_row("simulate 20,000 paths", f"{many / 20_000 / 100 * 1e9:.0f} ns a path and step", "")
    one = seconds(lambda: model.simulate(x0, dense, control=0.2, n_paths=1, rng=0, warn=False))
    print_row("simulate one path", f"{duration(one / 5000)} a step", "")
    costs = {
        "loss": lambda x: np.hypot(x[:, 0] - 19, x[:, 1]),
        "running_cost": lambda t, x, u: 10 * np.exp(-((x[:, 0] - 10) ** 2) - x[:, 1] ** 2),
    }
    planning = seconds(lambda: sdefit.plan(model, x0, times, bounds=(-1, 1), rng=0, **costs), repeat=1)
    print_row("plan past an obstacle, 100 pieces", duration(planning), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["loops", "operations"], default=["loops", "operations"]
    )
    parser.add_argument("--states", nargs="+", type=int, default=[1, 2, 6, 12])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--limit", type=float, default=10, help="seconds for one operation")
    options, start = parser.parse_args(), time.perf_counter()
    if "loops" in options.parts:
        inner_loops()
    if "operations" in options.parts:
        cases = [(n, size) for n in options.states for size in options.sizes]
        columns = [column(n, size, options.limit) for n, size in cases]
        print_header("operation", *(f"{n}-D {size}" for n, size in cases))
        for name in columns[0]:
            print_row(name, *(cells[name] for cells in columns))
        print()
        for size in options.sizes:
            rows, paths = CONTROLS * TIMES * SIZES[size][0], SIZES[size][1]
            print(f"{size}: {rows:,} rows; {paths:,} paths simulated, and {paths // 10:,} in a plan.")
    print(f"\nAll this took {duration(time.perf_counter() - start)}.")


if __name__ == "__main__":
    main()
