"""The noise of a fitted state-space model. After a fit to free runs, it must hold the drift's misfit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.estimators.hidden.derivatives import products
from sdefit.estimators.hidden.growth import STEPS
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.model.roots import root, times_noise

_RUNS, _ROUNDS = 5, 6
_NEW_INPUTS = 1.3  # held-out errors understate those under new inputs


class Noise(NamedTuple):
    """The diffusion's `factor`, the `sensors`' deviations, and the standard `errors` of their variances.

    `scatter` (K, N) is a draw of how far the states may have been from the fit's trajectory.
    """

    factor: Array
    sensors: Array
    errors: Array
    scatter: Array


def noise_of(objective: OneStep, fit: Fit, held_out: Array | None, known: Array | None) -> Noise:
    """With the `held_out` errors (n,) of free runs, the likelihood gives its shape and they give its size."""
    model, log, n = fit.model, objective.log, len(fit.model.sensors)
    likeliest, kicks = fit, np.random.default_rng(0).standard_normal((_RUNS, len(log), model.order))
    scatter = times_noise(root(fit.filtered.covariances[0].T), kicks[0].T).T
    if held_out is not None:
        objective = OneStep(log, objective.speeds, learns_drift=False, learns_sensors=known is None)
        guess = np.diag(objective.speeds * held_out.mean() * np.median(log.durations) ** 0.5)
        model = replace(model, noise=guess, sensors=held_out / 2 if known is None else known)
        if found := objective.fit(model, fit.filtered.means[0]):
            likeliest = objective.improve(found, STEPS)
            model = likeliest.model
        wanted = np.sqrt(np.maximum((_NEW_INPUTS * held_out) ** 2 - model.sensors**2, held_out**2 / 10))
        pushes = kicks @ model.noise.T / np.sqrt(np.where(log.durations > 0, log.durations, np.inf))[:, None]
        factor, scatter = _calibrated(fit, log, pushes, wanted)
        model = replace(model, noise=factor * model.noise)
    own = slice(-1 - n - model.order * (model.order + 1) // 2, -1)
    information = products(likeliest.model, log, likeliest.filtered, variances=True)[own, own]
    units = np.sqrt(information.diagonal()) + 1e-150
    inverse = np.linalg.pinv(information / np.outer(units, units), 1e-8, hermitian=True)
    errors = (np.sqrt(np.abs(inverse.diagonal())) / units)[-n:] * (known is None)
    return Noise(model.noise, model.sensors, errors, scatter)


def _calibrated(fit: Fit, log: Log, pushes: Array, wanted: Array) -> tuple[float, Array]:
    """The multiple of these draws of noise that spreads free runs as far as `wanted`, and one run's scatter.

    Runs are simulated, since a covariance carried through steep terms is far off.
    """
    restarted, later = log.restarted
    unread, guess = restarted.without(later), fit.filtered.means[0]
    centre = (fit.model.filter(unread, guess) or fit.filtered).means[0]
    factor, found = 1.0, (1.0, 0 * centre)
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):
            runs = [fit.model.filter(unread, centre, factor * push * later) for push in pushes]
        if not (offsets := [run.means[0] - centre for run in runs if run]):
            factor /= 4
            continue
        spread = np.median(
            np.sqrt(np.mean(np.square(offsets)[:, later[:, 0], : len(wanted)], axis=1)), axis=0
        )
        change = float(np.exp(np.log(wanted / (spread + 1e-300)).mean()).clip(0.1, 10))
        factor, found = factor * change, (factor * change, change * offsets[0])
        if abs(np.log(change)) < 0.2:
            break
    return found
