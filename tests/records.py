"""Data with a known answer, made without sdefit's own simulator."""

import numpy as np
from scipy.linalg import expm
from scipy.signal import lfilter

import sdefit


def ou_record(steps, dt, *, theta=1.0, sigma=0.5, paths=1, seed=0, forcing=0.0):
    """Exact samples (paths, steps + 1, 1) of dX = (forcing − θX) dt + σ dW, forcing held per step."""
    rng, decay = np.random.default_rng([seed, 1]), np.exp(-theta * dt)
    spread = sigma / np.sqrt(2 * theta)
    kicks = spread * rng.standard_normal((paths, steps + 1))
    kicks[:, 1:] = kicks[:, 1:] * np.sqrt(1 - decay**2) + np.asarray(forcing) * (1 - decay) / theta
    return lfilter([1], [1, -decay], kicks)[:, :, None]


def linear_paths(matrix, noise, start, times, seed=0):
    """Exact samples of dX = matrix X dt + √noise dW, by Van Loan's formula."""
    rng, n, states = np.random.default_rng([seed, 1]), len(matrix), [start]
    for dt in np.diff(times):
        blocks = expm(np.block([[-matrix, noise], [np.zeros((n, n)), matrix.T]]) * dt)
        flow = blocks[n:, n:].T
        kicks = rng.multivariate_normal(np.zeros(n), flow @ blocks[:n, n:], len(start), method="eigh")
        states.append(states[-1] @ flow.T + kicks)
    return np.stack(states, 1)


def fine_paths(drift, sigma, start, times, control=lambda t, x: 0.0, seed=0, substeps=10):
    """Heun steps, for a drift and a diagonal σ that take (t, x, u)."""
    rng, x, states = np.random.default_rng([seed, 1]), start, [start]
    for begin, span in zip(times, np.diff(times), strict=False):
        h = span / substeps
        for t in begin + h * np.arange(substeps):
            u = control(t + h / 2, x)
            slope = drift(t, x, u)
            guess = x + h * slope + sigma(t, x, u) * np.sqrt(h) * rng.standard_normal(x.shape)
            x = guess + h / 2 * (drift(t + h, guess, control(t + h / 2, guess)) - slope)
        states.append(x)
    return np.stack(states, 1)


def snapshots(times, paths, *, fresh=False, control=None, seed=0):
    """The paths with their pairing destroyed, or with other individuals at each time."""
    rng = np.random.default_rng(seed)
    groups = np.array_split(paths, len(times)) if fresh else [paths] * len(times)
    clouds = [rng.permutation(group[:, k]) for k, group in enumerate(groups)]
    return sdefit.Experiment.from_snapshots(times, clouds, control=control)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected + 0 * found)


def ou_parameters(model, u=None):
    """θ and the diffusion of a one-state model, over the bulk of a stationary cloud."""
    x = np.linspace(-0.5, 0.5, 11)[:, None]
    return -np.polyfit(x[:, 0], model.drift(1.0, x, u)[:, 0], 1)[0], model.diffusion(1.0, x, u).mean()
