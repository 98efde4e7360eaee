"""What the chosen terms may get wrong where there was no data: a random field that is zero on the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.domain import Domain
from sdefit.terms.radial import exponent_matrix

# Lengths are in standard deviations of the inputs.
_MOST_LANDMARKS = 160
_FINEST_COVER = 0.15
_HARMLESS_GAP = 0.1
_WAVES = 32
_CORRELATION_LENGTH = 1.5
_LARGEST_LOG_FACTOR = 3.0


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """`δ(z) = weights @ features(z)`, where the features are smooth waves times `log(1 + distance²)`.

    The first n outputs add to the drift. The last scales the diffusion, through `noise_factor`. Growth is
    logarithmic, so that it never outgrows a linear pull toward the data.

    Attributes
    ----------
    rates : (D,)
        One for each input that counts in the distance, else zero.
    landmarks : (m, D)
        Standardised inputs, such that all the data is within `radius` (1,) of one.
    waves : (w, D + 1)
        The frequencies and the phase of each cosine.
    sizes : (n + 1,)
        Each output's standard deviation, as a multiple of `growth`.
    """

    domain: Domain
    rates: Array
    landmarks: Array
    radius: Array
    waves: Array
    sizes: Array

    @classmethod
    def around(cls, domain: Domain, support: Array, sizes: Array, ignored: list[int]) -> "Discrepancy":
        """The discrepancy that vanishes on the inputs `support` (D, P), whatever the `ignored` ones are."""
        rates = np.ones(domain.size)
        rates[ignored] = 0
        landmarks, cover = _farthest_points(domain.standardise(support).T * rates)
        rng = np.random.default_rng(0)
        frequencies = rng.normal(size=(_WAVES // 2, domain.size)) * rates / _CORRELATION_LENGTH
        # A sine beside each cosine makes the variance the same everywhere.
        waves = np.column_stack([np.tile(frequencies, (2, 1)), np.repeat([0, np.pi / 2], _WAVES // 2)])
        return cls(domain, rates, landmarks, np.array([cover + _HARMLESS_GAP]), waves, sizes)

    @cached_property
    def _to_exponents(self) -> Array:
        return exponent_matrix(self.landmarks, self.rates)

    def growth(self, z: Any) -> Any:
        """`log(1 + distance²)` (P,), of inputs (D, P) from the data."""
        xp, domain = namespace(z), self.domain
        y = domain.standardise(z)
        exponents = xp.asarray(self._to_exponents) @ xp.concat([xp.ones_like(y[:1, :]), y, y * y])
        gap = xp.sqrt(2 * xp.abs(xp.max(exponents, axis=0))) - float(self.radius[0])
        # With many inputs the radius is wide, and would hide a single input that leaves its range.
        low, high = xp.asarray(domain.low[:, None]), xp.asarray(domain.high[:, None])
        beyond = (z - xp.minimum(xp.maximum(z, low), high)) * xp.asarray((self.rates / domain.scale)[:, None])
        distance = xp.maximum(gap, xp.sqrt(xp.sum(beyond * beyond, axis=0)))
        return xp.log1p(distance * distance)

    def features(self, z: Any) -> Any:
        """Features (w, P), whose squares sum to that of `growth`."""
        xp, growth = namespace(z), self.growth(z)
        waves, away = xp.asarray(self.waves.T), growth > 0  # cosines are slow; most points are on the data
        angles = self.domain.standardise(z).T[away] @ waves[:-1, :] + waves[-1:, :]
        features = xp.zeros((z.shape[1], len(self.waves)), dtype=z.dtype)
        features[away] = xp.cos(angles) * (growth[away][:, None] * (2 / len(self.waves)) ** 0.5)
        return features.T

    def rough_features(self, z: Any) -> Any:
        """`features` in single precision, which is several times faster; None if all are zero."""
        xp = namespace(z)
        shift, gain, low, high, nearness, waves = (xp.asarray(part) for part in self._rough_parts)
        y = xp.ones((z.shape[0] + 1, z.shape[1]), dtype=xp.float32)
        y[:-1, :] = xp.astype((z - shift) * gain, xp.float32)
        squares = xp.sum(y * y, axis=0) - xp.max(nearness @ y, axis=0)
        beyond = y - xp.minimum(xp.maximum(y, low), high)
        gap = xp.sqrt(xp.abs(squares)) - float(self.radius[0])
        distance = xp.maximum(gap, xp.sqrt(xp.sum(beyond * beyond, axis=0)))
        if not xp.any(distance > 0):
            return None
        return xp.cos(waves @ y) * (xp.log1p(distance * distance) * (2 / len(self.waves)) ** 0.5)

    @cached_property
    def _rough_parts(self) -> list[Array]:
        """For `y = [standardised z, 1]`, the squared distance to a landmark is `|y|² − nearness @ y`."""
        domain, gain = self.domain, self.rates / self.domain.scale
        ends = [np.append((end - domain.mean) * gain, 1)[:, None] for end in (domain.low, domain.high)]
        nearness = np.column_stack([2 * self.landmarks, 1 - np.square(self.landmarks).sum(1)])
        single = [part.astype(np.float32) for part in (*ends, nearness, self.waves)]
        return [domain.mean[:, None], gain[:, None], *single]

    def draw_weights(self, rng: np.random.Generator, count: int) -> Array:
        """Weights (count, n + 1, w)."""
        return self.sizes[:, None] * rng.standard_normal((count, len(self.sizes), len(self.waves)))


def noise_factor(shift: Any) -> Any:
    """About `exp(shift)`, but bounded: noise that grew without limit would carry paths off."""
    xp = namespace(shift)
    return xp.exp(_LARGEST_LOG_FACTOR * xp.tanh(shift / _LARGEST_LOG_FACTOR))


def _farthest_points(points: Array) -> tuple[Array, float]:
    """Well-spread rows of `points` (P, D), and the farthest that any row is from all of them."""
    chosen: list[int] = []
    squares = np.full(len(points), np.inf)
    while len(chosen) < _MOST_LANDMARKS and squares.max() > _FINEST_COVER**2:
        chosen.append(int(squares.argmax()))
        squares = np.minimum(squares, np.square(points - points[chosen[-1]]).sum(1))
    return points[chosen], max(float(squares.max()) ** 0.5, _FINEST_COVER)
