"""Time and peak memory of the strong form at 10,000 points, and the speed of simulating its models.

python benchmarks/strong.py               the paper's two controlled systems, at the paper's size
python benchmarks/strong.py --reference   also the dense solution, on the same points (1.5 GB)
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf

import numpy as np

from sdefit import reference, systems
from sdefit.estimators.settings import Settings
from sdefit.estimators.strong.bandwidths import choose_bandwidths
from sdefit.estimators.strong.density import DensityDerivatives
from sdefit.estimators.strong.fit import fit_strong
from sdefit.estimators.strong.matching import Matching
from sdefit.estimators.strong.options import StrongOptions

MOVING = StrongOptions(bandwidth=0.5, time_bandwidth=2.0, time_ridge=0.1, points=10_000)
PINNED = {
    "controlled-ou": Settings(diffusion="scalar", length_scales=[inf, 3, 3], ridge=1e-3),
    "controlled-dubins": Settings(diffusion="scalar", length_scales=[inf, 30, 10, 1.5], ridge=1e-5),
}
GAMMA, RIDGE = 0.1, 1e-5  # with PUBLISHED, the authors' values for controlled-ou
PUBLISHED = StrongOptions(
    frame="fixed", bandwidth=0.1, time_bandwidth=0.5**0.5, time_ridge=1e-3, sampling="uniform"
)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(name):
    system = systems.SYSTEMS[name]
    runs = system.experiments(snapshots=True, rng=0)
    model, pinned = timed(fit_strong, runs, PINNED[name], MOVING)
    memory = peak_megabytes()
    _, chosen = timed(fit_strong, runs, Settings(), StrongOptions())
    start, times, step = system.initial(16_384, rng=1), system.times(11), system.horizon / 100
    _, simulation = timed(model.simulate, start, times, control=0.1, step=step, rng=1)
    return (
        f"{name}: pinned fit {pinned:.2f} s, peak {memory:.0f} MB with the data; "
        f"fit with selection {chosen:.1f} s; simulation {simulation / len(start) / 100 * 1e6:.2f} µs per "
        "path and step"
    )


def compare(points):
    """The whole fast fit against the dense matching step alone, which is given its densities for free."""
    runs = systems.CONTROLLED_OU.experiments(snapshots=True, rng=0)
    settings = Settings(
        diffusion="scalar", length_scales=(2 * GAMMA) ** -0.5, ridge=RIDGE, centres=300, floor=0
    )
    options = replace(PUBLISHED, points=points)
    model, fast = timed(fit_strong, runs, settings, options)
    matching = Matching(runs, settings, options, None)
    parts = matching.points(choose_bandwidths(matching.clouds, options))
    z, density = np.hstack([part.z for part in parts]).T, DensityDerivatives.join([p.density for p in parts])
    exact, dense = timed(reference.match, z, density, gamma=GAMMA, ridge=RIDGE, constrained=matching.sample.T)
    at = model.support.T[:500]
    truth = exact.drift(at)
    gap = np.linalg.norm(model.drift(at[:, 0], at[:, 1:2], at[:, 2:]) - truth) / np.linalg.norm(truth)
    return (
        f"controlled-ou as published, {len(z):,} points: fit {fast:.2f} s, reference {dense:.1f} s and "
        f"{peak_megabytes():.0f} MB, ratio {dense / fast:.0f}; the drifts differ by {gap:.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reference", type=int, nargs="?", const=10_000, metavar="POINTS")
    points = parser.parse_args().reference
    for job in [*((measure, name) for name in PINNED), *([(compare, points)] if points else [])]:
        # A new process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(*job).result(), flush=True)


if __name__ == "__main__":
    main()
