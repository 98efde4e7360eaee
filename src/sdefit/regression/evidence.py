"""The prior on one term's weights that maximises the marginal likelihood.

`gram` and `moment` are the normal equations of this term's weights, given the other terms. A Gaussian
prior with covariance Σ then raises the log marginal likelihood by
`½ momentᵀ (Σ⁻¹ + gram)⁻¹ moment − ½ log |I + Σ gram|`.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpstrf
from scipy.optimize import minimize

from sdefit.compute.arrays import Array
from sdefit.regression.solve import inverse_factor
from sdefit.terms.kernels import NystromFeatures, has_length_scales, is_joint
from sdefit.terms.protocol import Term
from sdefit.terms.radial import exponents

VARIANCES = np.geomspace(1e-10, 1, 31)  # as fractions of the largest allowed
_INPUT_LOG_PRIOR = -2.0  # of each input of a joint kernel


@dataclass(frozen=True, eq=False)
class Prior:
    """Weights `factor @ v` with `v` standard normal; `gain` is what that adds to the evidence."""

    factor: Array
    variance: float
    gain: float
    rates: Array | None = None

    @classmethod
    def of_size(cls, size: float) -> "Prior":
        """For one weight that is kept before its gain is known."""
        return cls(np.full((1, 1), size), size**2, np.inf)


def scalar_gains(gram: Array, moment: Array, largest: Array | float) -> tuple[Array, Array]:
    """The best variance and its gain, for many single features at once."""
    variance = np.clip((moment**2 - gram) / np.maximum(gram, 1e-150) ** 2, 0, largest)
    return variance, _gain(variance * gram, variance * moment**2)


def _gain(information: Array, signal: Array) -> Array:
    return np.asarray(0.5 * (signal / (1 + information) - np.log1p(information)))


def best_prior(term: Term, gram: Array, moment: Array, largest: float, start: Prior | None) -> Prior:
    """The best variance up to `largest`, and for a kernel the best length scales too."""
    if term.size == 1 and not has_length_scales(term):
        variances, gains = scalar_gains(np.abs(gram[0]), moment, largest)
        return Prior(np.sqrt(variances)[None], float(variances[0]), float(gains[0]))
    if not has_length_scales(term):
        return fixed_shape(gram, moment, largest * VARIANCES)
    if is_joint(term):
        return _JointKernel(term, gram, moment).best(largest, start)
    rates, factors = term.ladder
    rung, variance, gain = _best_of(factors, gram, moment, largest * VARIANCES)
    return Prior(_without_zeros(factors[rung]) * variance**0.5, variance, gain, rates[rung])


def carried_over(term: Term, prior: Prior) -> Prior:
    """A prior of an earlier round, for the term that has taken its term's place."""
    if not has_length_scales(term) or prior.rates is None:
        return prior
    rates = np.minimum(prior.rates, term.rates)
    return Prior(
        _without_zeros(term.prior_factor(rates)) * prior.variance**0.5, prior.variance, prior.gain, rates
    )


def gain_of(factor: Array, gram: Array, moment: Array) -> float:
    inverse, log_determinant = inverse_factor(factor.T @ gram @ factor)
    return float(np.sum((inverse @ (moment @ factor)) ** 2) - log_determinant) / 2


def fixed_shape(gram: Array, moment: Array, variances: Array) -> Prior:
    """The best of `variances` for independent whitened weights."""
    size = len(gram)
    _, variance, gain = _best_of(np.eye(size)[None], gram, moment, variances)
    return Prior(np.eye(size) * variance**0.5, variance, gain)


def _best_of(factors: Array, gram: Array, moment: Array, variances: Array) -> tuple[int, float, float]:
    values, vectors = np.linalg.eigh(factors.mT @ gram @ factors)
    known = values > 1e-13 * np.abs(values).max(1, keepdims=True)
    signal = known * ((moment @ factors)[:, None, :] @ vectors)[:, 0] ** 2
    scaled = variances[:, None, None]
    gains = _gain(scaled * (known * values), scaled * signal).sum(2)
    best, shape = np.unravel_index(np.argmax(gains), gains.shape)
    return int(shape), float(variances[best]), float(gains[best, shape])


def _without_zeros(factor: Array) -> Array:
    return factor[:, factor.any(0)]


class _JointKernel:
    """The gain as a smooth function of the log variance and the log rate of each input."""

    def __init__(self, term: NystromFeatures, gram: Array, moment: Array) -> None:
        self.term = term
        packed, pivots, rank, _ = dpstrf(gram, tol=1e-12 * max(gram.diagonal().max(), 1e-300))
        upper, order = np.triu(packed)[:rank], pivots - 1
        # Equivalent observations, with unit noise, of the function's values at the centres.
        self.design = upper @ term.whitening.T[order]
        self.observed = solve_triangular(upper[:, :rank], moment[order[:rank]], trans="T")

    def best(self, largest: float, start: Prior | None) -> Prior:
        term = self.term
        if not self.observed.size:
            return Prior(np.empty((term.size, 0)), 0.0, 0.0, term.rates)
        if start is not None and start.rates is not None:
            variance, rates = start.variance, np.minimum(start.rates, term.rates)
            rates = np.where(rates > 0, rates, term.rates / 3)
        else:
            rates = term.rates / 1.4
            gain, variance = max((self._gain(v, rates), v) for v in largest * VARIANCES[6::6])
            if gain < 1:  # no sign of an interaction, so no climb
                return Prior(np.empty((term.size, 0)), 0.0, 0.0, rates)
        variance, rates, gain = self._climb(variance, rates, largest)
        for i in np.argsort(rates):
            fewer = np.where(np.arange(len(rates)) == i, 0, rates)
            needed = gain + _INPUT_LOG_PRIOR
            if rates[i] and fewer.any() and (smaller := self._gain(variance, fewer)) > needed:
                rates, gain = fewer, smaller
        factor = _without_zeros(term.prior_factor(rates)) * variance**0.5
        return Prior(factor, variance, gain + _INPUT_LOG_PRIOR * np.count_nonzero(rates), rates)

    def _climb(self, variance: float, rates: Array, largest: float) -> tuple[float, Array, float]:
        used = np.flatnonzero(rates)
        centres = self.term.centres[:, used]

        def unpack(logs: Array) -> tuple[float, Array]:
            full = np.zeros(len(rates))
            full[used] = np.exp(logs[1:])
            return float(np.exp(2 * logs[0])), full

        def loss(logs: Array) -> tuple[float, Array]:
            variance, trial = unpack(logs)
            covariance, slope, _ = self.term.kernel.derivatives(exponents(centres, trial[used], centres))
            inverse, gain = self._factor(variance * covariance)
            seen = inverse @ self.design
            pull = (inverse @ self.observed) @ seen
            sensitivity = variance * (np.outer(pull, pull) - seen.T @ seen)
            weighted = sensitivity * slope
            distances = weighted.sum(1) @ centres**2 - ((weighted @ centres) * centres).sum(0)
            return -gain, np.append(-(sensitivity * covariance).sum(), distances * trial[used] ** 2)

        top = np.log(np.append(largest**0.5, self.term.rates[used]))
        logs = np.log(np.append(variance**0.5, rates[used]))
        options = {"maxfun": 12, "ftol": 0.3 / max(float(self.observed @ self.observed) / 2, 1), "gtol": 0.01}
        bounds = list(zip(top - np.append(12, np.full(len(used), 5)), top, strict=True))
        found = minimize(loss, logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options)  # type: ignore[call-overload]
        return *unpack(found.x), -float(found.fun)

    def _gain(self, variance: float, rates: Array) -> float:
        centres = self.term.centres
        return self._factor(variance * self.term.kernel(exponents(centres, rates, centres)))[1]

    def _factor(self, covariance: Array) -> tuple[Array, float]:
        inverse, log_determinant = inverse_factor(self.design @ covariance @ self.design.T)
        left = inverse @ self.observed
        return inverse, float(self.observed @ self.observed - left @ left - log_determinant) / 2
