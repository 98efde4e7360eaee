"""Section 4: the error against the number of controls K, of points N for each control, and of paths Q.

The theorems assume that the densities are accurate. Both controlled systems have Gaussian laws, so that
case can be measured too: with a bandwidth of one, snapshots with the true moments give the true density.
"""

from dataclasses import dataclass

import numpy as np
from measures import TAILS, Errors, Judge, slope, table

import sdefit

SIZES = {"K": (1, 2, 4, 8, 16, 32), "N": (12, 25, 50, 100, 200, 400), "Q": (30, 100, 300, 1000, 3000)}
HELD = {"K": 16, "N": 400, "Q": 1000}
VARIANCES = {"controlled-ou": lambda t: 0.125, "controlled-dubins": lambda t: 0.25 + 0.09 * t}


@dataclass(frozen=True)
class Sweep:
    """`errors[i][r]` is for `sizes[i]` in repeat r."""

    system: str
    densities: str
    varied: str
    sizes: tuple[int, ...]
    errors: list[list[Errors]]

    def values(self, measure):
        return np.array([[getattr(one, measure) for one in repeats] for repeats in self.errors])

    def slope(self, measure):
        """The mean of the repeats' slopes, and its standard error."""
        slopes = [slope(self.sizes, values)[0] for values in self.values(measure).T]
        return np.mean(slopes), np.std(slopes, ddof=1) / np.sqrt(len(slopes))


def with_true_moments(system, run):
    n = run.n_states
    noiseless = sdefit.SDE(system.sde.drift, lambda t, x, u: np.zeros((n, n)))
    means = noiseless.simulate(system.initial_mean, run.times, control=run.control, n_paths=1).states[0]
    star = np.tile(np.vstack([np.eye(n), -np.eye(n)]) * np.sqrt(n), (10, 1))
    clouds = [
        mean + np.sqrt(VARIANCES[system.name](t)) * star for t, mean in zip(run.times, means, strict=True)
    ]
    return sdefit.Experiment.from_snapshots(run.times, clouds, control=run.control)


def first_paths(run, count):
    return sdefit.Experiment.from_snapshots(run.times, [x[:count] for x in run.samples], control=run.control)


def measure(outcome, *, quick):
    """Vary one size at a time, with the hard constraint and the other hyperparameters of section 5's fit."""
    system, pinned = outcome.system, outcome.models["moving"].record.settings | {"constraint": "hard"}
    sizes = {name: values[:3] for name, values in SIZES.items()} if quick else SIZES
    held = {name: values[-1] for name, values in sizes.items()} if quick else HELD
    controls = [system.draw_control(rng=seed) for seed in range(300, 301 if quick else 304)]
    judge = Judge(system, controls, n_paths=200 if quick else 1000, n_times=6)

    def errors(runs, densities, size):
        options = (
            pinned | {"points": size["K"] * size["N"]} | ({"bandwidth": 1.0} if densities == "exact" else {})
        )
        used = [first_paths(run, size["Q"]) for run in runs[: size["K"]]]
        return judge.errors(sdefit.fit(used, method="strong", **options))

    plans = [("estimated", "K"), ("estimated", "N"), ("estimated", "Q"), ("exact", "K"), ("exact", "N")]
    sweeps = [Sweep(system.name, *plan, sizes[plan[1]], [[] for _ in sizes[plan[1]]]) for plan in plans]
    for seed in range(1, 3 if quick else 5):
        runs = system.experiments(n_controls=sizes["K"][-1], n_paths=sizes["Q"][-1], rng=seed)
        data = {"estimated": runs, "exact": [with_true_moments(system, run) for run in runs]}
        for sweep in sweeps:
            for value, repeats in zip(sweep.sizes, sweep.errors, strict=True):
                repeats.append(errors(data[sweep.densities], sweep.densities, held | {sweep.varied: value}))
    return sweeps


def report(sweeps):
    rows = [
        [
            sweep.system,
            sweep.densities,
            f"{sweep.varied}: {sweep.sizes[0]} to {sweep.sizes[-1]}",
            "{:.2g} to {:.2g}".format(*np.exp(np.log(sweep.values("l2")).mean(1))[[0, -1]]),
            *("{:.2f} ± {:.2f}".format(*sweep.slope(measure)) for measure in ("l2", "sup")),
        ]
        for sweep in sweeps
    ]
    return table(["system", "densities", "varied", "L² error", "slope of L²", "slope of sup"], rows)


def risk_errors(sweeps):
    """For each system, every forecast's L² error at the last time (F,) and CVaR errors (F, tails)."""
    return {
        name: (
            np.concatenate([s.values("final_l2").ravel() for s in sweeps if s.system == name]),
            np.vstack([s.values("cvar").reshape(-1, len(TAILS)) for s in sweeps if s.system == name]),
        )
        for name in dict.fromkeys(sweep.system for sweep in sweeps)
    }


def report_risk(sweeps):
    rows = []
    for name, (density, cvar) in risk_errors(sweeps).items():
        ratios, usual = cvar / density[:, None], TAILS.index(0.05)
        rows.append(
            [
                name,
                str(len(density)),
                f"{slope(density, cvar[:, usual])[0]:.2f}",
                f"{np.median(ratios[:, usual]):.2f}",
                f"{ratios[:, usual].max():.2f}",
                f"{slope(TAILS, np.median(ratios, 0))[0]:.2f}",
            ]
        )
    return table(["system", "forecasts", "slope in L²", "median ratio", "largest ratio", "slope in α"], rows)
