"""From a state-space model in standard units to an SDE in the data's."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, Domain, split_inputs, stack_inputs
from sdefit.estimators.account import terms_in_words
from sdefit.estimators.hidden.derivatives import Parameters
from sdefit.estimators.hidden.noise import Noise
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.hidden.one_step import runs_away
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.estimators.rows import extremes_first
from sdefit.model.field import Field
from sdefit.model.hidden import with_hidden_states
from sdefit.model.learned import LearnedSDE
from sdefit.regression.evidence import Prior
from sdefit.regression.layout import entry_patterns
from sdefit.regression.library import Library, lay_out
from sdefit.regression.selection import Choice
from sdefit.regression.solve import inverse_factor
from sdefit.terms.polynomials import CONSTANT, Monomial
from sdefit.terms.protocol import Term
from sdefit.terms.radial import KERNELS

_SMALL = 0.01  # of a state's speed: the largest change of a weight for which a draw is still linear in it


def as_sde(objective: OneStep, fit: Fit, noise: Noise, plain: LearnedSDE) -> LearnedSDE:
    """The standard units, the names and the rest of the record are those of the `plain` model."""
    model, log, (factor, sensors, errors, scatter) = fit.model, objective.log, noise
    n, order = len(sensors), model.order
    names = replace(plain.names, state=(*plain.names.state, *_hidden_names(order - n, plain.names.inputs)))
    mean, scale = (
        stack_inputs(t, np.vstack([x, np.full((order - n, 1), value)]), u)[:, 0]
        for part, value in ((plain.domain.mean, 0.0), (plain.domain.scale, 1.0))
        for t, x, u in [split_inputs(part[:, None], n)]
    )
    z = (
        mean[:, None]
        + scale[:, None] * model.inputs(log, fit.filtered.means[0] + scatter)[:, log.durations > 0]
    )
    domain = replace(Domain.around(z, order), mean=mean, scale=scale)
    domain.low[TIME], domain.high[TIME] = plain.domain.low[TIME], plain.domain.high[TIME]
    support = extremes_first(np.random.default_rng(0).permutation(z, axis=1))[:, : plain.support.shape[1]]

    sizes, patterns = scale[domain.states], entry_patterns(order, full=True)
    level = _level_in_monomials(model)
    libraries = [Library(pattern, model.terms, ()) for pattern in np.eye(order)]
    libraries += [Library(pattern, tuple(level), ()) for pattern in patterns]
    layout = lay_out(libraries, domain, KERNELS["gaussian"])[0]
    diffusion = np.outer(sizes, sizes) * (factor @ factor.T) / log.step
    noise_weights = np.outer([diffusion[pattern > 0][0] for pattern in patterns], [*level.values()]).ravel()
    units = np.repeat(sizes / log.step, model.weights.shape[1])
    weights = np.append(units * model.weights.ravel(), noise_weights)
    # The noise's overall level is known as well as any variance from this many readings.
    level_error = noise_weights[:, None] * (2 / objective.independent) ** 0.5
    posterior = block_diag(units[:, None] * _covariance_factor(objective, fit), level_error)
    drift = layout.drift_field(weights, posterior, support)
    if not (model.is_linear or runs_away(fit, log)):
        drift = _leading_back(drift)
    fields = drift, layout.diffusion_field(weights, posterior)
    unread = np.zeros(order - n)
    full = LearnedSDE(
        names, *fields, np.append(plain.floor, unread), support, plain.record, readings=plain.support
    )
    choices = [Choice(each, dict.fromkeys(each.terms, Prior.of_size(1))) for each in libraries[: 2 * order]]
    no_kernel = {"length_scales": [np.inf] * plain.domain.size, "ridge": None, "centres": None}
    record = replace(
        plain.record,
        diffusion="full" if model.modulation.size else "constant",
        terms=terms_in_words(choices, full),
        settings=plain.record.settings | no_kernel,
        sensor_noise=np.append(sensors * sizes[:n], unread).tolist(),
        sensor_variance_error=np.append(errors * sizes[:n] ** 2, unread).tolist(),
        observation={},
    )
    return with_hidden_states(replace(full, record=record), order - n, model.delays * log.step)


def _leading_back(drift: Field) -> Field:
    """With no unstable mode outside the data, as the linear fit to states that move together can have."""
    slope, domain = drift.slope.copy(), drift.features.domain
    poles, modes = np.linalg.eig(slope[:, domain.states] + 0j)
    slope[:, domain.states] -= (modes * (2 * poles.real.clip(0)) @ np.linalg.pinv(modes)).real
    return replace(drift, slope=slope)


def _level_in_monomials(model: StateSpace) -> dict[Term, float]:
    level: dict[Term, float] = {CONSTANT: 1.0}
    factors = [term.inputs for term in model.terms[: model.n_affine]]
    for (i, j), weight in np.ndenumerate(model.modulation.T @ model.modulation):
        if weight:
            term = Monomial(tuple(sorted(factors[i] + factors[j])))
            level[term] = level.get(term, 0) + weight
    return level


def _covariance_factor(objective: OneStep, fit: Fit) -> Array:
    """That of the weights, given the other parameters.

    A change of the hidden states' coordinates costs nothing, but only to first order. So no draw goes far.
    """
    own = Parameters(fit.model).each(weights=1) > 0
    limits = _SMALL * np.repeat(objective.speeds, fit.model.weights.shape[1])
    curvature = objective.equations(fit)[0][np.ix_(own, own)]
    return np.asarray(limits[:, None] * inverse_factor(curvature * np.outer(limits, limits))[0].T)


def _hidden_names(count: int, taken: tuple[str, ...]) -> list[str]:
    names = (f"hidden{k}" for k in range(1, 1 + count + len(taken)))
    return [name for name in names if name not in taken][:count]
