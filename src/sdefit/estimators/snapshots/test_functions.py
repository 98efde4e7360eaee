"""Test functions: profiles `g(v·(x − m))` along a few directions `v`, about each snapshot's mean `m`.

Means and covariances pin down a Gaussian cloud. Bumps see the rest of its shape, such as several modes,
and unlike high moments they are bounded, so one stray individual cannot dominate a row.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, namespace

_FEWEST_FOR_SHAPE = 60  # individuals; in smaller clouds the bumps see only noise, and bias the fit


@dataclass(frozen=True, eq=False)
class TestFunctions:
    """`n` linear profiles, then squares, then bumps at `offsets`, along `directions` (T, n)."""

    directions: Array
    offsets: Array
    width: float

    @classmethod
    def for_clouds(cls, covariance: Array, grain: Array, count: float) -> "TestFunctions":
        """Test functions suited to clouds of `count` individuals, whose values lie `grain` apart."""
        n = len(covariance)
        spread = np.sqrt(covariance.diagonal())
        values, vectors = np.linalg.eigh(covariance / np.outer(spread, spread))
        whitening = (vectors / np.sqrt(np.maximum(values, 0.01))) @ vectors.T / spread
        axes = np.eye(n)
        pairs = [(axes[i] + axes[j]) / 2**0.5 for i, j in combinations(range(n), 2)]
        if count < _FEWEST_FOR_SHAPE:
            lines, offsets, width = axes, np.empty(0), 1.0
        elif n == 1:
            lines, offsets, width = axes, np.linspace(-2.2, 2.2, 14), 0.3
        elif n <= 3:
            crossed = [(axes[i] - axes[j]) / 2**0.5 for i, j in combinations(range(n), 2)]
            lines, offsets, width = np.vstack([axes, *pairs, *crossed]), np.array([-0.9, 0.9]), 0.8
        else:
            lines, offsets, width = axes, np.array([-0.9, 0.9]), 0.8
        directions = np.vstack([axes, axes, *pairs, np.repeat(lines, len(offsets), axis=0)])
        # Narrower bumps would see that counts stay whole, and take that for a lack of diffusion.
        width = max(width, 0.7 * float((grain / spread).max()))
        return cls(directions @ whitening, np.tile(offsets, len(lines)), width)

    @property
    def size(self) -> int:
        return len(self.directions)

    @property
    def n_states(self) -> int:
        return int(self.directions.shape[1])

    @property
    def first_bump(self) -> int:
        return self.size - len(self.offsets)

    def values_and_slopes(self, deviations: Array) -> tuple[Array, Array]:
        """`g` and `g′` (T, P), at `deviations` (n, P) from the mean."""
        n, first = self.n_states, self.first_bump
        along = self.directions[:first] @ deviations
        shifted, bumps = self._bumps(deviations)
        values = np.vstack([along[:n], along[n:] ** 2 / 2, bumps])
        return values, np.vstack([np.ones_like(deviations), along[n:], bumps * shifted / -self.width])

    def ingredients(self, deviations: Any) -> Any:
        """The few functions (K, P) that every `g′` and `g″` is a combination of; see `recipes`."""
        xp = namespace(deviations)
        shifted, bumps = self._bumps(deviations)
        first = bumps * shifted
        return xp.concat([xp.ones_like(deviations[:1, :]), deviations, first, first * shifted - bumps])

    def recipes(self) -> tuple[Array, Array]:
        """The matrices (T, K) that turn `ingredients` into `g′` and into `g″`."""
        n, first, count = self.n_states, self.first_bump, len(self.offsets)
        slopes, curvatures = np.zeros((2, self.size, 1 + n + 2 * count))
        slopes[:n, 0] = curvatures[n:first, 0] = 1
        slopes[n:first, 1 : 1 + n] = self.directions[n:first]
        slopes[first:, 1 + n : 1 + n + count] = np.eye(count) / -self.width
        curvatures[first:, 1 + n + count :] = np.eye(count) / self.width**2
        return slopes, curvatures

    def _bumps(self, deviations: Any) -> tuple[Any, Any]:
        xp = namespace(deviations)
        shifted = xp.asarray(self.directions[self.first_bump :] / self.width) @ deviations
        shifted -= xp.asarray(self.offsets[:, None] / self.width)
        exponent = shifted * shifted
        exponent *= -0.5
        return shifted, xp.exp(exponent)
