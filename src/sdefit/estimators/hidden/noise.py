"""The noise of a fitted state-space model. After a fit to free runs, it must hold the drift's misfit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.estimators.hidden.derivatives import products
from sdefit.estimators.hidden.growth import STEPS
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.model.filtering import diagonals

_NEW_INPUTS = 1.3  # held-out errors understate those under new inputs


class Noise(NamedTuple):
    """The diffusion's `factor`, the `sensors`' deviations, and the standard `errors` of their variances.

    `covariances` (K, N, N) say how far the states may have been from the fit's trajectory.
    """

    factor: Array
    sensors: Array
    errors: Array
    covariances: Array


def noise_of(objective: OneStep, fit: Fit, held_out: Array | None, known: Array | None) -> Noise:
    """With the `held_out` errors (n,) of free runs, the likelihood gives its shape and they give its size."""
    model, log, n = fit.model, objective.log, len(fit.model.sensors)
    likeliest, covariances = fit, fit.filtered.covariances[0]
    if held_out is not None:
        objective = OneStep(log, objective.speeds, learns_drift=False, learns_sensors=known is None)
        guess = np.diag(objective.speeds * held_out.mean() * np.median(log.durations) ** 0.5)
        model = replace(model, noise=guess, sensors=held_out / 2 if known is None else known)
        if found := objective.fit(model, fit.filtered.means[0]):
            likeliest = objective.improve(found, STEPS)
            model = likeliest.model
        unread = log.without(np.ones((1, 1), bool))
        covariances = model.along(unread, fit.filtered.linear, start=0).covariances[0]
        wanted = np.maximum((_NEW_INPUTS * held_out) ** 2 - model.sensors**2, held_out**2 / 10)
        spread = np.sqrt(diagonals(covariances)[:, :n].clip(1e-300)).mean(0)
        factor = np.exp(np.log(wanted**0.5 / spread).mean())
        model, covariances = replace(model, noise=factor * model.noise), factor**2 * covariances
    own = slice(-1 - n - model.order * (model.order + 1) // 2, -1)
    information = products(likeliest.model, log, likeliest.filtered, variances=True)[own, own]
    units = np.sqrt(information.diagonal()) + 1e-150
    inverse = np.linalg.pinv(information / np.outer(units, units), 1e-8, hermitian=True)
    errors = (np.sqrt(np.abs(inverse.diagonal())) / units)[-n:] * (known is None)
    return Noise(model.noise, model.sensors, errors, covariances)
