"""The law of the hidden states given what is known: a Gaussian, from the states along the training record."""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array, scale_of
from sdefit.model.filtering import Gaussian
from sdefit.model.roots import positive_power, root

_NODES = 32
_CONTROL_RIDGE = 1e-3  # in a closed loop the control repeats the state, and says nothing of its own


@dataclass(frozen=True, eq=False)
class Conditional:
    """`hidden = offset + [x, u] @ gain + factor @ ξ`, with ξ standard normal."""

    offset: Array
    gain: Array
    factor: Array

    @classmethod
    def of(cls, states: Array, controls: Array, n_hidden: int) -> "Conditional":
        """From a sample of `states` (P, n + n_hidden), and of the `controls` (P, d) that are to be given."""
        n = states.shape[1] - n_hidden
        given, hidden = np.hstack([states[:, :n], controls]), states[:, n:]
        scale, centred = scale_of(given), hidden - hidden.mean(0)
        y = (given - given.mean(0)) / scale
        ridge = np.diag(np.repeat([1e-9, _CONTROL_RIDGE], [n, controls.shape[1]]))
        gain = np.linalg.solve(y.T @ y / len(y) + ridge, y.T @ centred / len(y))
        left, gain = centred - y @ gain, gain / scale[:, None]
        factor = root((left.T @ left / len(y))[:, :, None])[:, :, 0]
        return cls(hidden.mean(0) - given.mean(0) @ gain, gain, factor)

    def completed(self, x: Array, u: Array, noise: Array) -> Array:
        """Every state (P, n + n_hidden), from the measured ones `x` (P, n), `u` (P or 1, d) and ξ."""
        n = x.shape[1]
        return np.hstack([x, self.offset + x @ self.gain[:n] + u @ self.gain[n:] + noise @ self.factor.T])

    def drawn(self, x: Array, u: Array, rng: np.random.Generator) -> Array:
        return self.completed(x, u, rng.standard_normal((len(x), len(self.offset))))

    def nodes(self, x: Array, u: Array) -> list[Array]:
        """Completions of `x` whose mean of any cubic is the law's."""
        noise = np.random.default_rng(0).standard_normal((_NODES // 2, len(self.offset)))
        noise = noise @ positive_power(noise.T @ noise / len(noise), -0.5)
        return [self.completed(x, u, node) for node in (*noise, *-noise)]

    def joint(self, measured: Gaussian) -> Gaussian:
        """The law of every state, where the measured ones have this law and no control is given."""
        n = len(measured.mean)
        loading = np.hstack([np.eye(n), self.gain])
        covariance = loading.T @ measured.covariance @ loading
        covariance[n:, n:] += self.factor @ self.factor.T
        return Gaussian(np.append(measured.mean, self.offset + measured.mean @ self.gain), covariance)
