"""From a state-space model in standard units to an SDE in the data's."""

from dataclasses import replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, Domain, split_inputs, stack_inputs
from sdefit.estimators.account import terms_in_words
from sdefit.estimators.hidden.derivatives import Parameters
from sdefit.estimators.hidden.noise import Noise
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.rows import extremes_first
from sdefit.model.hidden import with_hidden_states
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import root, times_noise
from sdefit.regression.evidence import Prior
from sdefit.regression.layout import entry_patterns
from sdefit.regression.library import Library, lay_out
from sdefit.regression.selection import Choice
from sdefit.regression.solve import inverse_factor
from sdefit.terms.polynomials import CONSTANT
from sdefit.terms.radial import KERNELS

_SMALL = 0.03  # of a state's speed: the largest change of a weight for which a draw is still linear in it


def as_sde(objective: OneStep, fit: Fit, noise: Noise, plain: LearnedSDE) -> LearnedSDE:
    """The standard units, the names and the rest of the record are those of the `plain` model."""
    model, log, (factor, sensors, errors, covariances) = fit.model, objective.log, noise
    n, order = len(sensors), model.order
    names = replace(plain.names, state=(*plain.names.state, *_hidden_names(order - n, plain.names.inputs)))
    mean, scale = (
        stack_inputs(t, np.vstack([x, np.full((order - n, 1), value)]), u)[:, 0]
        for part, value in ((plain.domain.mean, 0.0), (plain.domain.scale, 1.0))
        for t, x, u in [split_inputs(part[:, None], n)]
    )
    rng = np.random.default_rng(0)
    states = (
        fit.filtered.means[0] + times_noise(root(covariances.T), rng.standard_normal((order, len(log)))).T
    )
    z = mean[:, None] + scale[:, None] * model.inputs(log, states)[:, log.durations > 0]
    domain = replace(Domain.around(z, order), mean=mean, scale=scale)
    domain.low[TIME], domain.high[TIME] = plain.domain.low[TIME], plain.domain.high[TIME]
    support = extremes_first(rng.permutation(z, axis=1))[:, : plain.support.shape[1]]

    sizes, patterns = scale[domain.states], entry_patterns(order, full=True)
    diffusion = np.outer(sizes, sizes) * (factor @ factor.T) / log.step
    drift = [Library(pattern, model.terms, ()) for pattern in np.eye(order)]
    libraries = [*drift, *(Library(pattern, (CONSTANT,), ()) for pattern in patterns)]
    layout, units = (
        lay_out(libraries, domain, KERNELS["gaussian"])[0],
        np.repeat(sizes / log.step, model.weights.shape[1]),
    )
    weights = np.append(units * model.weights.ravel(), [diffusion[pattern > 0][0] for pattern in patterns])
    posterior = units[:, None] * _covariance_factor(objective, fit)
    # The noise's overall level is known as well as any variance from this many readings.
    spread = np.zeros((layout.size, posterior.shape[1] + 1))
    spread[: len(units), :-1], spread[len(units) :, -1] = (
        posterior,
        weights[len(units) :] * (2 / objective.independent) ** 0.5,
    )
    full = LearnedSDE(
        names,
        layout.drift_field(weights, spread, support),
        layout.diffusion_field(weights, spread),
        np.append(plain.floor, np.zeros(order - n)),
        support,
        plain.record,
    )
    choices = [
        Choice(library, dict.fromkeys(library.terms, Prior.of_size(1))) for library in libraries[: 2 * order]
    ]
    record = replace(
        plain.record,
        diffusion="constant",
        terms=terms_in_words(choices, full),
        settings=plain.record.settings
        | {"length_scales": [np.inf] * plain.domain.size, "ridge": None, "centres": None},
        sensor_noise=np.append(sensors * sizes[:n], np.zeros(order - n)).tolist(),
        sensor_variance_error=np.append(errors * sizes[:n] ** 2, np.zeros(order - n)).tolist(),
        observation={},
    )
    full = replace(full, record=record)
    return (
        with_hidden_states(full, order - n, model.delays * log.step)
        if order > n or model.delays.any()
        else full
    )


def _covariance_factor(objective: OneStep, fit: Fit) -> Array:
    """That of the weights, given the other parameters.

    A change of the hidden states' coordinates costs nothing, but only to first order. So no draw goes far.
    """
    own = Parameters(fit.model).each(0, 0, 1, 0, 0) > 0
    limits = _SMALL * np.repeat(objective.speeds, fit.model.weights.shape[1])
    curvature = objective.equations(fit)[0][np.ix_(own, own)]
    return np.asarray(limits[:, None] * inverse_factor(curvature * np.outer(limits, limits))[0].T)


def _hidden_names(count: int, taken: tuple[str, ...]) -> list[str]:
    names = (f"hidden{k}" for k in range(1, 1 + count + len(taken)))
    return [name for name in names if name not in taken][:count]
