"""Telling a small diffusion from a large sensor noise, by the spectrum of the residuals along the paths.

The diffusion's part is flat. A sensor's is `R (2 − 2 cos ω)`, which vanishes at low frequencies, so those
show the diffusion far better than neighbouring steps can.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import dst
from scipy.optimize import nnls

from sdefit.compute.arrays import Array
from sdefit.data.steps import Steps

_SHARES = np.geomspace(1e-6, 1, 40)  # of the residuals' mean square, to set out from the best
_ITERATIONS = 4
_AT_REST = 0.01  # of the sensor's variance: steps that quiet do not speak for the others


class Flat(NamedTuple):
    """For each state, the variance per step of the flat part, and the inverse of its squared error."""

    variance: Array
    precision: Array


def flat_part(steps: Steps, residuals: Array, sensor: Array) -> Flat:
    """By maximum likelihood, for `residuals` (n, P) in path order. It is zero where `sensor` is."""
    found = Flat(np.zeros(len(sensor)), np.zeros(len(sensor)))
    noisy = np.flatnonzero(sensor)
    if not (noisy.size and len(steps)):
        return found
    powers, shape = _powers(steps, residuals[noisy])
    lowest, parts = np.argsort(shape)[:1000], np.column_stack([np.ones(len(shape)), shape])
    for i, power in zip(noisy, powers / sensor[noisy, None], strict=True):
        if power.mean() < _AT_REST:
            continue
        # These paths' sensors may differ from the average one, so their level is fitted too.
        level = power.mean() / shape.mean()
        trials = (power.mean() * _SHARES)[:, None] + level * shape[lowest]
        flat = power.mean() * _SHARES[np.argmin((np.log(trials) + power[lowest] / trials).sum(1))]
        for _ in range(_ITERATIONS):  # Fisher's scoring
            flat, level = nnls(parts / (expected := flat + level * shape)[:, None], power / expected)[0]
        by_flat, by_sensor = parts.T / (flat + level * shape)
        information = (by_flat @ by_flat - (by_flat @ by_sensor) ** 2 / (by_sensor @ by_sensor)) / 2
        found.variance[i], found.precision[i] = flat * sensor[i], information / sensor[i] ** 2
    return found


def _powers(steps: Steps, residuals: Array) -> tuple[Array, Array]:
    """The residuals' squares along each path's sine waves, which are independent, and a sensor's in each."""
    starts = np.flatnonzero(steps.places == 0)
    lengths, powers, shapes = np.diff(starts, append=len(steps)), [], []
    for length in np.unique(lengths).tolist():
        rows = starts[lengths == length, None] + np.arange(length)
        powers.append(dst(residuals[:, rows], type=1, norm="ortho").reshape(len(residuals), -1) ** 2)
        shapes.append(np.tile(2 - 2 * np.cos(np.pi * np.arange(1, length + 1) / (length + 1)), len(rows)))
    return np.hstack(powers), np.concatenate(shapes)
