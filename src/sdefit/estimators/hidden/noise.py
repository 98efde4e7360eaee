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
_LEAST_SENSOR = 0.15  # of the held-out error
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
    """`held_out` (n,) are the errors of a fit to free runs. A fit to one step has its noise already."""
    log, n = objective.log, len(fit.model.sensors)
    kicks = np.random.default_rng(0).standard_normal((_RUNS, len(log), fit.model.order))
    if held_out is None:
        scatter = times_noise(root(fit.filtered.covariances[0].T), kicks[0].T).T
        return Noise(
            fit.model.noise, fit.model.sensors.round(9), _errors(fit, log) * (known is None), scatter
        )
    objective = OneStep(log, objective.speeds, learns_drift=False, learns_sensors=known is None)
    guess = np.diag(objective.speeds * held_out.mean() * np.median(log.durations) ** 0.5)
    model = replace(fit.model, noise=guess, sensors=held_out / 2 if known is None else known)
    found = objective.fit(model, fit.filtered.means[0])
    likeliest = objective.improve(found, STEPS) if found else replace(fit, model=model)
    noise, sensors = likeliest.model.noise, likeliest.model.sensors
    if known is None:  # a filter that took the misfit for news would infer wild hidden states
        sensors = np.maximum(sensors, _LEAST_SENSOR * held_out)
    wanted = np.sqrt(np.maximum((_NEW_INPUTS * held_out) ** 2 - sensors**2, held_out**2 / 10))
    kicks /= np.sqrt(np.where(log.durations > 0, log.durations, np.inf))[:, None]
    factor, spread, scatter = _calibrated(fit, log, kicks @ noise.T, wanted, largest=1)
    noise, missing = factor * noise, np.sqrt(np.maximum(wanted**2 - spread**2, held_out**2 / 100))
    if (spread < 0.9 * wanted).any():
        # What is left goes to the measured states. In hidden ones it could bias the nonlinear terms.
        extra = np.eye(len(noise), n) * missing * np.mean(objective.speeds) ** 0.5
        factor, _, more = _calibrated(fit, log, kicks[::-1, :, :n] @ extra.T, missing, largest=np.inf)
        noise, scatter = np.hstack([noise, factor * extra]), scatter + more
    return Noise(
        noise,
        sensors,
        np.hypot(_errors(likeliest, log), sensors**2 - likeliest.model.sensors**2) * (known is None),
        scatter,
    )


def _errors(fit: Fit, log: Log) -> Array:
    """The standard errors (n,) of the sensors' variances, given the drift."""
    order, n = fit.model.order, len(fit.model.sensors)
    own = slice(-1 - n - order * (order + 1) // 2, -1)
    information = products(fit.model, log, fit.filtered, variances=True)[own, own]
    units = np.sqrt(information.diagonal()) + 1e-150
    inverse = np.linalg.pinv(information / np.outer(units, units), 1e-8, hermitian=True)
    return np.asarray(np.sqrt(np.abs(inverse.diagonal())) / units)[-n:]


def _calibrated(
    fit: Fit, log: Log, pushes: Array, wanted: Array, largest: float
) -> tuple[float, Array, Array]:
    """The multiple of these draws of noise that spreads free runs as far as `wanted`, up to the `largest`.

    Also gives that spread (n,), and one run's scatter. Runs are simulated, since a covariance that is carried
    through steep terms is far off.
    """
    restarted, later = log.restarted
    unread = restarted.without(later)
    centre = (fit.model.filter(unread, fit.filtered.means[0]) or fit.filtered).means[0]
    factor, found = 1.0, (0.0, 0 * wanted, 0 * centre)
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):
            runs = [fit.model.filter(unread, centre, factor * push * later) for push in pushes]
        if not (offsets := [run.means[0] - centre for run in runs if run]):
            factor /= 4
            continue
        # The median, since a few runs that stray would leave the usual band too narrow.
        spread = np.median(np.abs(offsets)[:, later[:, 0], : len(wanted)], axis=(0, 1)) / 0.6745 + 1e-300
        change = min(float(np.exp(np.log(wanted / spread).mean())), 10, largest / factor)
        factor, found = factor * change, (factor * change, change * spread, change * offsets[0])
        if abs(np.log(change)) < 0.2:
            break
    return found
