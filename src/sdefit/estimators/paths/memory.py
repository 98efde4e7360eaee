"""Correlation between the residuals of steps along a path. A right Markov model leaves none."""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.steps import Steps

_WINDOWS = (4, 16, 64)
_SIGNIFICANT = 4.0  # standard errors


def memory_factor(steps: Steps, residuals: Array, diffusion: Array, sensor: Array) -> Array:
    """By how much sums of consecutive `residuals` (n, P) surely exceed what independent ones would give."""
    sums = np.cumulative_sum(residuals, axis=1, include_initial=True)
    elapsed = np.cumulative_sum(steps.durations, include_initial=True)
    factor = np.ones(len(residuals))
    for length in _WINDOWS:
        last = np.flatnonzero(steps.places >= length - 1) + 1
        if len(last) < 4 * length:
            break
        squares = (sums[:, last] - sums[:, last - length]) ** 2
        expected = diffusion * (elapsed[last] - elapsed[last - length]).mean()
        error = squares.std(1) * (length / len(last)) ** 0.5
        factor = np.maximum(factor, (squares.mean(1) - 2 * sensor - error) / expected)
    return factor


def contradicts_a_sensor(steps: Steps, residuals: Array) -> bool:
    """Whether anticorrelated residuals are not a sensor's after all.

    A sensor's noise is white, and mostly of one level. Fluctuations that follow the state and also last
    longer than a step belong to the system, and taking them out would leave too little diffusion.
    """
    last = np.flatnonzero(steps.places >= 2)
    now, one_back, two_back = (residuals[:, last - lag] for lag in range(3))
    lasting = (now * two_back).sum(1) > _SIGNIFICANT * np.linalg.norm(now * two_back, axis=1)
    states = steps.before[1 : 1 + len(residuals), last - 1]
    for level in -(now * one_back)[lasting]:
        for state in states:
            groups = np.array_split(level[np.argsort(state)], 6)
            means = np.array([group.mean() for group in groups])
            errors = np.array([group.std() / len(group) ** 0.5 for group in groups])
            if (means - 2 * errors).max() > 3 * max((means + 2 * errors).min(), 0):
                return True
    return False
