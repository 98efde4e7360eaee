"""Finding periodic forcing, which no kernel in time could follow over many periods or past the record."""

import numpy as np
from scipy.optimize import minimize_scalar

from sdefit.compute.arrays import Array

_FEWEST_PERIODS = 2.5
_LEAST_POWER = 20.0  # a periodogram of pure noise has mean one
_MOST_WAVES = 3
_MOST_BINS = 1 << 17


def find_frequencies(times: Array, residuals: Array, regressors: Array, step: float) -> list[float]:
    """Angular frequencies of the peaks in `residuals` (n, P) that `regressors` (k, P) cannot explain."""
    times = times - times.min()
    span = float(times.max())
    bins = min(round(span / step) + 1, _MOST_BINS)
    if bins < 8:
        return []
    slot = np.rint(times / span * (bins - 1)).astype(int)
    padded = 1 << (4 * bins).bit_length()
    frequencies = 2 * np.pi * np.fft.rfftfreq(padded, span / (bins - 1))
    allowed = (frequencies * span > 2 * np.pi * _FEWEST_PERIODS) & (frequencies < frequencies[-1] / 2)
    found: list[float] = []
    while len(found) < _MOST_WAVES:
        unit = residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-300)
        power = np.abs(np.fft.rfft([np.bincount(slot, row, bins) for row in unit], padded)) ** 2
        peaks = allowed[1:-1] & (power[:, 1:-1] > np.maximum(power[:, :-2], power[:, 2:]))
        state, peak = np.unravel_index(np.argmax(power[:, 1:-1] * peaks), peaks.shape)
        if not peaks[state, peak] or power[state, peak + 1] < _LEAST_POWER:
            break
        found.append(_sharpen(times, unit[state], regressors, frequencies[peak + 1], np.pi / span))
        regressors = _with_wave(regressors, times, found[-1])
        residuals = _unexplained(regressors, residuals)
    return found


def _sharpen(times: Array, residual: Array, regressors: Array, guess: float, width: float) -> float:
    # Paths mostly share their times, so the sums over steps that involve the wave are over few values.
    distinct, slot, counts = np.unique(times, return_inverse=True, return_counts=True)
    known = np.vstack([regressors, residual])
    totals, products = np.array([np.bincount(slot, row) for row in known]), known @ known.T

    def misfit(shift: float) -> float:
        wave = _with_wave(totals[:0], distinct, guess + shift * width)
        cross = wave @ totals.T
        gram = np.block([[(wave * counts) @ wave.T, cross], [cross.T, products]])
        return -float(gram[-1, :-1] @ np.linalg.lstsq(gram[:-1, :-1], gram[-1, :-1], rcond=1e-10)[0])

    return guess + width * float(minimize_scalar(misfit, bounds=(-1, 1), options={"xatol": 1e-4}).x)


def _with_wave(regressors: Array, times: Array, frequency: float) -> Array:
    return np.vstack([regressors, np.cos(frequency * times), np.sin(frequency * times)])


def _unexplained(regressors: Array, values: Array) -> Array:
    weights = np.linalg.lstsq(regressors @ regressors.T, regressors @ values.T, rcond=1e-10)[0]
    return np.asarray(values - weights.T @ regressors)
