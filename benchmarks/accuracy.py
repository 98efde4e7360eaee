"""The accuracy of fits on known systems, as two Markdown tables.

The first has means over large data sets: tracked paths, the same individuals unpaired, fresh individuals in
each snapshot, and the strong form on the unpaired ones. The second has medians over records of the sizes that
users have. Errors are taken on paths that were not trained on. A fit that raises, or a forecast that
diverges, has an infinite error; the reason goes to standard error.
"""

import argparse
import sys
import time
import warnings

import known_systems
import numpy as np
from harness import print_header, print_row
from known_systems import RECORDS, SYSTEMS, applied
from paper.measures import Judge, law_distance

import sdefit

COLUMNS = ("paths", "same", "fresh", "strong")
SYSTEM_SEEDS, RECORD_SEEDS = 3, 10
TEST_CONTROLS, TEST_PATHS, TEST_TIMES = 4, 1000, 21


def attempt(label, work, *arguments, otherwise=None, **options):
    try:
        return work(*arguments, **options)
    except Exception as error:
        print(f"{label}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return otherwise


def timed_fit(label, runs, method="auto"):
    """The model, or None if the fit raised, and the seconds taken."""
    start = time.perf_counter()
    return attempt(label, sdefit.fit, runs, method=method), time.perf_counter() - start


def coefficient_errors(model, truth, points):
    """The relative errors of the drift and of the diffusion, over `points`, a list of `(t, x, u)`."""
    if model is None:
        return np.inf, np.inf

    def error(ours, true):
        ours, true = (np.concatenate([function(*at) for at in points]) for function in (ours, true))
        return np.nan_to_num(np.linalg.norm(ours - true) / np.linalg.norm(true), nan=np.inf, posinf=np.inf)

    return error(model.drift, truth.drift), error(model.diffusion, truth.diffusion)


class Examiner(Judge):
    """A judge under controls that no seed trains on. It leaves out the densities, which cost the most."""

    def __init__(self, system):
        count = TEST_CONTROLS if system.family else 1
        controls = [system.draw_control(rng=1000 + i) for i in range(count)]
        super().__init__(system, controls, n_paths=TEST_PATHS, n_times=TEST_TIMES)
        self.clouds = [truth.forecast.samples for truth in self.truths]
        self.points = [
            (t, x, applied(control, t, x))
            for control, clouds in zip(controls, self.clouds, strict=True)
            for t, x in zip(self.times, clouds, strict=True)
        ]

    def law_error(self, model):
        if model is None:
            return np.inf
        pairs = zip(self.clouds, self.forecasts(model), strict=True)
        return np.mean([law_distance(true[1:], run.samples[1:]) for true, run in pairs])


def training_sets(system, seed, columns):
    paths = known_systems.tracked(system, seed) if set(columns) != {"fresh"} else None
    for column in columns:
        if column == "fresh":
            yield column, known_systems.fresh(system, seed)
        else:
            yield column, paths if column == "paths" else known_systems.unpaired(paths, seed)


def system_row(system, seeds, columns):
    examiner, coefficients = Examiner(system), []
    laws, seconds = ({column: [] for column in columns} for _ in range(2))
    for seed in range(seeds):
        for column, runs in training_sets(system, seed, columns):
            label = f"{system.name}, {column}, seed {seed}"
            model, took = timed_fit(label, runs, "strong" if column == "strong" else "auto")
            laws[column].append(attempt(label, examiner.law_error, model, otherwise=np.inf))
            seconds[column].append(took)
            if column == "paths":
                coefficients.append(coefficient_errors(model, system.sde, examiner.points))
    errors = [*map(np.mean, laws.values()), *(np.mean(coefficients, 0) if coefficients else ())]
    return [f"{error:.4f}" for error in errors] + [f"{np.mean(took):.1f}" for took in seconds.values()]


def record_row(name, seeds):
    record, errors, found, seconds = RECORDS[name], [], [], []
    for seed in range(seeds):
        run, points = record.draw(seed)
        model, took = timed_fit(f"{name}, seed {seed}", run)
        errors.append(coefficient_errors(model, record.system.sde, [points]))
        seconds.append(took)
        if model is not None:
            found.append(model.sensor_noise)
    noise = ", ".join(f"{level:.3f}" for level in np.median(found, 0)) if found else "no fit"
    return [
        record.system.name,
        f"{record.n_paths} × {record.rows:,}",
        *(f"{error:.3f}" for error in np.median(errors, 0)),
        f"{noise} / {record.sensor_noise:.3f}",
        f"{np.median(seconds):.1f}",
        seeds - len(found),
    ]


def headed(heading, columns):
    return [f"{heading}: {columns[0]}", *columns[1:]]


def print_systems(names, seeds, columns):
    print(f"\n## Known systems\n\nMeans. Seeds: {seeds}.")
    coefficients = headed("from paths", ["drift", "diffusion"]) if "paths" in columns else []
    print_header("system", *headed("law error", columns), *coefficients, *headed("seconds", columns))
    for name in names:
        print_row(name, *system_row(SYSTEMS[name], seeds, columns))


def print_records(names, seeds):
    print(f"\n## Records at users' sizes\n\nMedians. Seeds: {seeds}.")
    measures = ["drift error", "diffusion error", "sensor noise: found / true", "seconds", "failed fits"]
    print_header("record", "system", "paths × rows", *measures)
    for name in names:
        print_row(name, *record_row(name, seeds))


def main():
    groups = {"systems": SYSTEMS, "records": RECORDS}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=" ".join(f"The {k} are {', '.join(v)}." for k, v in groups.items())
    )
    parser.add_argument(
        "names", nargs="*", help='rows, or "systems" or "records" for a table; by default all'
    )
    parser.add_argument(
        "--seeds", type=int, help=f"by default {SYSTEM_SEEDS} for a system and {RECORD_SEEDS} for a record"
    )
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS, help="of the first table")
    options = parser.parse_args()
    names = {name for given in options.names or groups for name in groups.get(given, [given])}
    if unknown := names - {*SYSTEMS, *RECORDS}:
        parser.error(f"no system or record is called {', '.join(sorted(unknown))}; --help lists them")
    if options.seeds is not None and options.seeds < 1:
        parser.error("--seeds must be at least 1")

    warnings.simplefilter("ignore")  # they would land inside the tables
    timed_fit("warm-up", RECORDS["short"].draw(0)[0])  # the solvers load on first use
    if chosen := [name for name in SYSTEMS if name in names]:
        print_systems(chosen, options.seeds or SYSTEM_SEEDS, [c for c in COLUMNS if c in options.columns])
    if chosen := [name for name in RECORDS if name in names]:
        print_records(chosen, options.seeds or RECORD_SEEDS)


if __name__ == "__main__":
    main()
