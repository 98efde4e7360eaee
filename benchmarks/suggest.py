"""The error of the drift against the number of experiments, for suggested controls and random ones.

python benchmarks/suggest.py [SEEDS]
"""

import sys

import numpy as np
from trial_systems import DOUBLE_WELL, PENDULUM, inputs_along

import sdefit

PATHS = 3  # in each experiment
FIRST = 2  # random experiments that every design begins with


def suggested(system, model, rng):
    bounds, starts = (-system.limit, system.limit), system.initial(100, rng)
    return sdefit.suggest(model, starts, system.knots, bounds=bounds, n_paths=PATHS, rng=rng).control


def uniform(system, model, rng):
    return system.random_control(rng)


def at_the_bounds(system, model, rng):
    """The random binary signal of system identification."""
    return sdefit.Sampled(system.knots, system.limit * rng.choice([-1, 1], len(system.knots) - 1))


DESIGNS = {suggested: (3, 4, 5, 6), uniform: (4, 6, 8, 12), at_the_bounds: (4, 6, 8, 12)}


def held_out_points(system):
    """Along true paths, under controls with every hold time, and under those that `uniform` draws."""
    rng = np.random.default_rng(10_000)
    holds = [system.knots[::stride] for stride in (1, 2, 4, 5, 10, 20) for _ in range(20)]
    varied = [sdefit.Sampled(knots, rng.uniform(-1, 1, len(knots) - 1) * system.limit) for knots in holds]
    like_uniform = [system.random_control(rng) for _ in holds]
    return [inputs_along([system.experiment(u, 1, rng) for u in some]) for some in (varied, like_uniform)]


def drift_error(model, system, points):
    truth = system.sde.drift(*points)
    return np.sqrt(np.mean((model.drift(*points) - truth) ** 2) / np.mean(truth**2))


def errors_of(design, system, seed, tests):
    """Errors (sizes, tests) of one sequence of experiments."""
    rng, sizes, errors = np.random.default_rng(seed), DESIGNS[design], []
    runs = [system.experiment(system.random_control(rng), PATHS, rng) for _ in range(FIRST)]
    model = sdefit.fit(runs) if design is suggested else None
    while len(runs) < sizes[-1]:
        runs.append(system.experiment(design(system, model, rng), PATHS, rng))
        if len(runs) in sizes:
            model = sdefit.fit(runs)
            errors.append([drift_error(model, system, points) for points in tests])
    return errors


def main(seeds=10):
    print("relative drift error: geometric mean over the seeds ×/÷ its standard error")
    print(f"{'':27}{'experiments':>12}{'all hold times':>18}{'as uniform':>18}")
    for system in (DOUBLE_WELL, PENDULUM):
        tests = held_out_points(system)
        for design, sizes in DESIGNS.items():
            logs = np.log([errors_of(design, system, seed, tests) for seed in range(int(seeds))])
            means, doubts = np.exp(logs.mean(0)), np.exp(logs.std(0, ddof=1) / len(logs) ** 0.5)
            for size, mean, doubt in zip(sizes, means, doubts, strict=True):
                cells = "".join(f"{m:>9.3f} ×/÷ {d:.2f}" for m, d in zip(mean, doubt, strict=True))
                print(f"{system.name:13}{design.__name__:14}{size:>12}{cells}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
