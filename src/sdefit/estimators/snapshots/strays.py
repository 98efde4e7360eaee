"""Individuals in a snapshot that no diffusion could have produced, such as a logger's −999."""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.model.observation import warn_of_glitches

_STRAY = 20.0  # times the width of the central 98% of a population
_SAMPLE = 2048


def without_strays(times: Array, clouds: list[Array]) -> list[Array]:
    """The snapshots without individuals that are absurdly far from all the others of any time."""
    pooled = np.vstack([cloud[:: 1 + len(cloud) * len(clouds) // (4 * _SAMPLE)] for cloud in clouds])
    if len(pooled) < 300:
        return clouds
    low, high = np.quantile(pooled, [0.01, 0.99], axis=0)
    middle, reach = (low + high) / 2, np.where(high > low, _STRAY * (high - low), np.inf)
    kept, found = [], []
    for t, cloud in zip(times.tolist(), clouds, strict=True):
        near = cloud.min() > (middle - reach).max() and cloud.max() < (middle + reach).min()
        stray = np.zeros(0, bool) if near else (np.abs(cloud - middle) > reach).any(1)
        is_glitch = 0 < stray.sum() <= max(0.01 * len(cloud), 1)  # many would be the population itself
        found += [t] * int(stray.sum() * is_glitch)
        kept.append(cloud[~stray] if is_glitch else cloud)
    warn_of_glitches(found)
    return kept
