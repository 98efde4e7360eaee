"""The law distance: sliced 1-Wasserstein distance, in standard deviations of the observed samples."""

from collections.abc import Sequence

import numpy as np

from sdefit.compute.arrays import Array, scale_of

_OBLIQUE_DIRECTIONS = 6
_LEAST_SPREAD = 0.01  # of the spread over all times, for a time at which all individuals agree


def law_distance(observed: Sequence[Array], forecast: Sequence[Array]) -> float:
    """The mean distance between pairs of samples (Q_l, n) and (P_l, n), whose sizes may differ.

    It is averaged over each state's axis and, with several states, six fixed oblique directions.
    """
    n, scale = observed[0].shape[1], scale_of(np.concatenate(observed))
    oblique = np.random.default_rng(0).normal(size=(n, _OBLIQUE_DIRECTIONS if n > 1 else 0))
    directions = np.hstack([np.eye(n), oblique]).T / scale
    distances = []
    for seen, predicted in zip(observed, forecast, strict=True):
        first, second = np.sort(directions @ seen.T), np.sort(directions @ predicted.T)
        distances.append(_wasserstein(first, second) / np.maximum(first.std(1), _LEAST_SPREAD))
    return float(np.mean(distances))


def _wasserstein(first: Array, second: Array) -> Array:
    """The area between the quantile functions of sorted rows (k, P) and (k, Q)."""
    p, q = first.shape[1], second.shape[1]
    edges = np.sort(np.concatenate([np.arange(p) * q, np.arange(q) * p]))  # levels, in units of 1 / (p q)
    gaps = np.abs(first[:, edges // q] - second[:, edges // p])
    return np.asarray(gaps @ np.diff(edges, append=p * q) / (p * q))
