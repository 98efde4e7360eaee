"""How often 90% intervals hold the truth, over repeated fits to small data sets.

python benchmarks/intervals.py paths|snapshots|sparse-snapshots [FITS]
"""

import sys
import warnings
from functools import partial

import numpy as np
from trial_systems import DOUBLE_WELL, LINEAR, PENDULUM, inputs_along

import sdefit

EXPERIMENTS = 6


def covered(interval, truth):
    return (interval.low <= truth) & (truth <= interval.high)


def points_along(system, rng, reach=1.0):
    """Times, states and controls along fresh paths, under fresh controls times `reach`."""
    return inputs_along([system.experiment(system.random_control(rng, reach), 4, rng) for _ in range(8)])


def from_paths(system, seed, n_paths=10):
    rng = np.random.default_rng(seed)
    model = sdefit.fit(
        [system.experiment(system.random_control(rng), n_paths, rng) for _ in range(EXPERIMENTS)]
    )
    near, far = points_along(system, rng), points_along(system, rng, reach=2.0)
    variances = covered(model.diffusion_interval(*near), system.sde.diffusion(*near))
    return {
        "drift": covered(model.drift_interval(*near), system.sde.drift(*near)).mean(),
        "diffusion": np.diagonal(variances, axis1=1, axis2=2).mean(),
        "drift, controls doubled": covered(model.drift_interval(*far), system.sde.drift(*far)).mean(),
    }


def from_snapshots(system, seed, stride):
    """Snapshots at every `stride`th time, with about as many individuals in all whatever the stride."""
    rng, times = np.random.default_rng(seed), system.knots
    controls = [system.random_control(rng) for _ in range(EXPERIMENTS + 1)]
    model = sdefit.fit([system.snapshots(u, system.times[::stride], 40 * stride, rng) for u in controls[1:]])
    starts, options = system.initial(20_000, rng), {"control": controls[0], "rng": rng}
    truth = system.sde.simulate(starts, times, step=0.05, **options).states[:, 1:]
    one = model.forecast_interval(starts, times, n_paths=2000, **options)
    mean = model.forecast_interval(starts, times, of="mean", **options)
    return {
        "an individual": covered(sdefit.Interval(*(end[1:] for end in one)), truth).mean(),
        "the mean": covered(sdefit.Interval(*(end[1:] for end in mean)), truth.mean(0)).mean(),
    }


def main(kind="paths", fits=40):
    warnings.simplefilter("ignore", sdefit.ExtrapolationWarning)
    trial = {
        "paths": from_paths,
        "snapshots": partial(from_snapshots, stride=1),
        "sparse-snapshots": partial(from_snapshots, stride=5),
    }[kind]
    for system in (LINEAR, DOUBLE_WELL, PENDULUM):
        results = [trial(system, seed) for seed in range(int(fits))]
        for name in results[0]:
            shares = np.array([result[name] for result in results])
            error = shares.std(ddof=1) / len(shares) ** 0.5
            print(f"{system.name:12} {name:24} {shares.mean():.1%} ± {error:.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
