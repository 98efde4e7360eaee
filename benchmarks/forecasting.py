"""Time simulation, single evaluations, scoring and planning on a learned Dubins vehicle."""

import timeit

import numpy as np

import sdefit
from sdefit.systems import CONTROLLED_DUBINS, arc


def seconds(work, repeat=3):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def main():
    runs = CONTROLLED_DUBINS.experiments(n_paths=300, rng=0)
    model, x0, times = sdefit.fit(runs), np.zeros(2), np.linspace(0, 10, 101)
    print(f"drift features: {model.drift_field.features.size}")

    many = seconds(lambda: model.simulate(x0, times, control=arc(0.5), n_paths=20_000, step=0.1, rng=0))
    print(f"20,000 paths: {many / 20_000 / 100 * 1e6:.2f} µs per path and step")
    dense = np.linspace(0, 10, 10_001)
    one = seconds(lambda: model.simulate(x0, dense, control=0.2, n_paths=1, rng=0, warn=False))
    print(f"one path: {one / 10_000 * 1e6:.0f} µs per step")
    u = np.zeros(1)
    print(f"one drift: {seconds(lambda: [model.drift(0.0, x0, u) for _ in range(1000)]) * 1e3:.0f} µs")
    print(f"score of one experiment: {seconds(lambda: model.score(runs[0])):.2f} s")

    costs = {
        "loss": lambda x: np.hypot(x[:, 0] - 19, x[:, 1]),
        "running_cost": lambda t, x, u: 10 * np.exp(-((x[:, 0] - 10) ** 2) - x[:, 1] ** 2),
    }
    planning = seconds(lambda: sdefit.plan(model, x0, times, bounds=(-1, 1), rng=0, **costs), repeat=1)
    print(f"plan past an obstacle, 100 pieces: {planning:.1f} s")


if __name__ == "__main__":
    main()
