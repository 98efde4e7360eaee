"""Exact samples of linear systems, and quick fits to them."""

import numpy as np
from scipy.linalg import expm, solve_continuous_lyapunov

import sdefit

RELAXATION = [[-1.0]], [0.25]
OSCILLATOR = [[0.0, 1.0], [-1.0, -0.5]], [0.0, 0.25]


def stationary(system, step, rows, *, paths=1, seed=0):
    """States (paths, rows, n) of dx = A x dt + noise with the given variances."""
    slope, rng = np.array(system[0]), np.random.default_rng(seed)
    spread, move = solve_continuous_lyapunov(slope, -np.diag(system[1])), expm(slope * step)
    states = rng.normal(size=(paths, rows, len(slope)))
    states[:, 0] = states[:, 0] @ np.linalg.cholesky(spread).T
    states[:, 1:] = states[:, 1:] @ np.linalg.cholesky(spread - move @ spread @ move.T).T
    for row in range(1, rows):
        states[:, row] += states[:, row - 1] @ move.T
    return states


def record(states, step, **options):
    return sdefit.Experiment.from_paths(step * np.arange(states.shape[1]), states, **options)


def fit_linear(runs, **options):
    return sdefit.fit(runs, length_scales=np.inf, diffusion="constant", **options)


def follower(rate=1.0, variance=0.25):
    """dx = rate (u − x) dt + noise."""
    return sdefit.SDE(lambda t, x, u: rate * (u - x), lambda t, x, u: variance * np.eye(x.shape[1]))


def driven(controls, *, paths=100, rows=31, seed=0):
    """An experiment on `follower()` for each control, all from the same state."""
    rng, times = np.random.default_rng(seed), np.arange(rows) / 10
    return [follower().simulate([0.0], times, control=u, n_paths=paths, rng=rng) for u in controls]


def snapshots(run):
    return sdefit.Experiment.from_snapshots(run.times, run.samples, control=run.control)
