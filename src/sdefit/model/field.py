"""A learned vector-valued function of `(t, x, u)`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.compute.parallel import block_slices, map_blocks
from sdefit.terms.basis import Features

# The posterior takes a kernel's size and length scales as known, though the same data chose them. Without
# this factor, 90% intervals on kernel terms held the truth about 84% of the time.
_KERNEL_ALLOWANCE = 1.15


@dataclass(frozen=True, eq=False)
class Field:
    """`f(z) = weights @ features(c) + slope @ (z − c)`, where `c` is `z` clipped to the domain's box.

    Attributes
    ----------
    weights : (k, features)
    slope : (k, D)
        How each output continues outside the box. It is zero for a diffusion, which stays bounded.
    covariance_factor : (k, features, r)
        The weights' posterior is that of `weights + covariance_factor @ ξ`, with ξ standard normal.
    """

    features: Features
    weights: Array
    slope: Array
    covariance_factor: Array

    @cached_property
    def inputs(self) -> Array:
        """Which inputs each output depends on: (k, D) booleans."""
        return np.asarray((self.weights != 0) @ self.features.inputs | (self.slope != 0))

    @cached_property
    def trends_in_time(self) -> bool:
        """Whether it depends on time in a way that does not repeat."""
        return bool(self.weights[:, self.features.trending].any())

    @cached_property
    def widened_factor(self) -> Array:
        """`covariance_factor`, widened for the outputs that have a kernel. Intervals and draws use this."""
        has_kernel = self.weights[:, self.features.where(lambda group: group.has_length_scales)].any(1)
        return np.asarray(self.covariance_factor * np.where(has_kernel, _KERNEL_ALLOWANCE, 1)[:, None, None])

    @cached_property
    def mean_rate(self) -> float:
        """For a drift, the largest eigenvalue of its mean slope over the data."""
        return float(np.abs(np.linalg.eigvals(self.slope[:, self.features.domain.states])).max())

    @cached_property
    def _continues(self) -> bool:
        return bool(self.slope.any())

    def __call__(self, z: Any) -> Any:
        """Outputs (k, P) at inputs `z` (D, P)."""
        if z.shape[1] <= 256 or not isinstance(z, np.ndarray):
            return self.evaluate(z, namespace(z))
        blocks = block_slices(z.shape[1], self.features.size)
        if len(blocks) == 1:
            return self.evaluate(z, np)
        if len(blocks) < 16:  # too little work to pay for threads
            return np.hstack([self.evaluate(z[:, block], np) for block in blocks])
        groups = [slice(block.start, block.start + 8 * blocks[0].stop) for block in blocks[::8]]
        return np.hstack(list(map_blocks(lambda group: self(z[:, group]), groups)))

    def evaluate(self, z: Any, xp: Any) -> Any:
        """The outputs in one block, by the functions of `xp`: an array library, or one of expressions."""
        clipped, weights = self.features.domain.clip(z, xp), xp.asarray(self.weights)
        total, used = xp.asarray(self.slope) @ (z - clipped) if self._continues else 0.0, 0
        for piece in self.features.pieces(z, clipped, xp):
            total = total + weights[:, used : used + piece.shape[0]] @ piece
            used += piece.shape[0]
        return total

    def perturbed(self, noise: Array) -> "Field":
        """The field whose weights are moved by `widened_factor @ noise`."""
        weights = self.weights + self.widened_factor @ noise
        return replace(self, weights=weights, covariance_factor=self.covariance_factor[:, :, :0])
