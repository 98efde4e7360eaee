"""The paper's first step: a smooth estimate of an experiment's density, with its derivatives."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.compute.parallel import map_blocks, serial_blas, slices
from sdefit.data.experiment import Experiment
from sdefit.estimators.strong.bandwidths import choose_bandwidths
from sdefit.estimators.strong.frame import Clouds
from sdefit.estimators.strong.options import FrameKind, StrongOptions
from sdefit.estimators.strong.smoothing import Bandwidths, TimeWeights, kernel_centres, smooth
from sdefit.estimators.strong.steadying import steady

_BLOCK = 2048


@dataclass(frozen=True, eq=False)
class DensityDerivatives:
    """A density's `value` (P,), `time_derivative` (P,), `gradient` (P, n) and `hessian` (P, n, n)."""

    value: Array
    time_derivative: Array
    gradient: Array
    hessian: Array

    def __getitem__(self, points: Array | slice) -> "DensityDerivatives":
        return DensityDerivatives(*(array[points] for array in vars(self).values()))

    def scaled(self, factors: Array) -> "DensityDerivatives":
        """Everything at each point multiplied by its factor (P,)."""
        return DensityDerivatives(*((array.T * factors).T for array in vars(self).values()))

    @classmethod
    def join(cls, parts: list["DensityDerivatives"]) -> "DensityDerivatives":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class DensityEstimate:
    """`p(t, x)`, for `t` scalar or (P,) and `x` (P, n). It can be slightly negative in the tails."""

    clouds: Clouds
    bandwidths: Bandwidths

    def __repr__(self) -> str:
        frame = "moving" if self.clouds.moving else "fixed"
        return f"DensityEstimate({len(self.clouds.times)} snapshots, {frame} frame, {self.bandwidths})"

    def __call__(self, t: ArrayLike, x: ArrayLike) -> Array:
        return self.derivatives(t, x).value

    def time_derivative(self, t: ArrayLike, x: ArrayLike) -> Array:
        """`∂p/∂t` (P,)."""
        return self.derivatives(t, x).time_derivative

    def gradient(self, t: ArrayLike, x: ArrayLike) -> Array:
        """`∇p` (P, n)."""
        return self.derivatives(t, x).gradient

    def hessian(self, t: ArrayLike, x: ArrayLike) -> Array:
        """`∇²p` (P, n, n)."""
        return self.derivatives(t, x).hessian

    def derivatives(self, t: ArrayLike, x: ArrayLike) -> DensityDerivatives:
        """The value and all three derivatives, for the cost of one."""
        times, states = self._arguments(t, x)

        def evaluate(block: slice) -> DensityDerivatives:
            y = self.clouds.frame.from_states(times[block], states[block])
            return self.at_shared(times[block], y, np.arange(len(y)))

        return DensityDerivatives.join(list(map_blocks(evaluate, slices(len(times), _BLOCK))))

    def at_shared(self, t: Array, positions: Array, which: Array) -> DensityDerivatives:
        """At times `t` (P,) and frame coordinates `positions[which]`. Kernels are summed once a position."""
        n, h = positions.shape[1], self.bandwidths.bandwidth
        times, row = np.unique(t, return_inverse=True)
        total, rate = np.zeros((len(t), 1 + n + n * n)), np.zeros(len(t))
        for shape, weight, change in zip(self.clouds.shapes, *self._weights.at(times), strict=True):
            centres = kernel_centres(shape, h, moving=self.clouds.moving)
            snapshot = smooth(centres, h, positions, derivatives=True)[which]
            total += weight[row, None] * snapshot
            rate += change[row] * snapshot[:, 0]
        shape_only = DensityDerivatives(
            total[:, 0], rate, total[:, 1 : 1 + n], total[:, 1 + n :].reshape(-1, n, n)
        )
        return self._out_of_frame(shape_only, t, positions[which])

    def _out_of_frame(self, q: DensityDerivatives, t: Array, y: Array) -> DensityDerivatives:
        """The chain rule for `p(t, x) = q(t, y) / det L`."""
        axes, stretch = self.clouds.frame.axes(t)
        inverse = np.linalg.inv(axes)
        velocity = self.clouds.frame.origin(t)[1] + np.einsum("pij,pj->pi", stretch, y)
        gradient = np.einsum("pi,pij->pj", q.gradient, inverse)
        rate = (
            q.time_derivative
            - (gradient * velocity).sum(1)
            - q.value * np.einsum("pij,pji->p", inverse, stretch)
        )
        hessian = inverse.swapaxes(1, 2) @ q.hessian @ inverse
        return DensityDerivatives(q.value, rate, gradient, hessian).scaled(np.linalg.det(inverse))

    @cached_property
    def _weights(self) -> TimeWeights:
        return TimeWeights(self.clouds, self.bandwidths.time_bandwidth, self.bandwidths.time_ridge)

    def _arguments(self, t: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
        times, states, n = as_floats(t, "t"), as_floats(x, "x"), self.clouds.run.n_states
        points = states.reshape(-1, 1) if n == 1 and states.ndim < 2 else np.atleast_2d(states)
        if points.shape[1:] != (n,) or not points.size:
            raise ValueError(f"x must have shape (P, {n}), one state a row, not {states.shape}")
        if times.shape not in ((), (len(points),)):
            raise ValueError(f"t must be a number or have shape ({len(points)},), not {times.shape}")
        first, last = self.clouds.times[[0, -1]]
        if np.abs(times - times.clip(first, last)).max() > 1e-9 * (last - first):
            raise ValueError(
                f"t must lie between {first:g} and {last:g}, where the snapshots have a density; "
                "for other times, fit a model and simulate it"
            )
        return np.full(len(points), times), points


def estimate_density(
    run: Experiment,
    *,
    frame: FrameKind = "moving",
    bandwidth: float | None = None,
    time_bandwidth: float | None = None,
    time_ridge: float | None = None,
) -> DensityEstimate:
    """Estimate the density `p(t, x)` of one experiment, by Eq. 289 of the paper with a ridge.

    Hyperparameters left as None are chosen by held-out log-likelihood. Snapshots with too few
    individuals, or with all of them at one state, are left out.

    Parameters
    ----------
    frame : "moving" or "fixed"
        "moving" smooths each snapshot relative to its own mean and covariance, which the estimate then
        keeps. "fixed" smooths in the data's coordinates, as published.
    bandwidth : float, optional
        A share of the cloud's width, at most 1, in the moving frame; the paper's 1/μ in the fixed one.
    time_bandwidth, time_ridge : float, optional
        The length scale `1/√(2ν)` of the time kernel, and what is added to its Gram matrix's diagonal.
    """
    if not isinstance(run, Experiment):
        raise ValueError(f"run must be one Experiment, not a {type(run).__name__}; each has its own density")
    options = StrongOptions(frame, bandwidth, time_bandwidth, time_ridge)
    with serial_blas():
        clouds = Clouds.of(run, moving=options.moving)
        if options.moving:
            clouds = replace(clouds, frame=steady(clouds.frame, clouds.sizes))
        return DensityEstimate(clouds, choose_bandwidths([clouds], options))
