"""The points at which the Fokker-Planck equation is matched, with the density and the control there."""

from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import Array, as_floats
from sdefit.data.controls import Control, Feedback, OpenLoop
from sdefit.data.domain import TIME, Domain, stack_inputs
from sdefit.estimators.strong.density import DensityDerivatives, DensityEstimate
from sdefit.estimators.strong.frame import Clouds
from sdefit.estimators.strong.options import Sampling
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.terms.basis import Response

_SHARED_PER_STATE = 48
_DIFFERENCE_STEP = 1e-4  # of a state's scale


@dataclass(frozen=True, eq=False)
class Points:
    """Inputs `z` (D, P). The equation is linear in the density, so `density` carries each row's weight."""

    z: Array
    density: DensityDerivatives
    response: Response | None = None

    def __len__(self) -> int:
        return int(self.z.shape[1])

    def __getitem__(self, which: Array | slice) -> "Points":
        whole = self.response
        response = whole and Response(whole.jacobian[..., which], whole.hessian[..., which])
        return Points(self.z[:, which], self.density[which], response)

    def weighted(self, factor: float) -> "Points":
        return replace(self, density=self.density.scaled(np.full(len(self), factor)))


@dataclass(frozen=True, eq=False)
class Sites:
    """Where one experiment's points are: at `positions[which]` in its frame, midway through `interval`.

    Every interval between snapshots takes its turn, so their noise cancels in the sum over time.
    """

    clouds: Clouds
    interval: Array
    positions: Array
    which: Array
    z: Array
    response: Response | None

    @classmethod
    def draw(cls, clouds: Clouds, count: int, sampling: Sampling, domain: Domain, seed: int) -> "Sites":
        middles = (clouds.times[:-1] + clouds.times[1:]) / 2
        interval = (2 * np.arange(count) + 1) * len(middles) // (2 * count)
        positions = _positions(clouds, interval, sampling, np.random.default_rng(seed))
        which, t = np.arange(count) % len(positions), middles[interval]
        x = clouds.frame.to_states(t, positions[which])
        control, response = clouds.run.control, None
        if isinstance(control, OpenLoop):
            u = control.step_means(clouds.times)[0, interval].T
        else:
            groups = np.split(np.arange(count), np.flatnonzero(np.diff(interval)) + 1)
            parts = [_respond(control, float(t[g[0]]), x[g], domain.scale[domain.states]) for g in groups]
            u, jacobian, hessian = (np.moveaxis(np.concatenate(p), 0, -1) for p in zip(*parts, strict=True))
            response = Response(jacobian, hessian)
        return cls(clouds, interval, positions, which, stack_inputs(t, x.T, u), response)

    def points(self, bandwidths: Bandwidths) -> Points:
        clouds, t = self.clouds, self.z[TIME]
        density = DensityEstimate(clouds, bandwidths).at_shared(t, self.positions, self.which)
        if clouds.moving:  # a narrow cloud's density is higher, but it says no more
            evidence = np.diff(clouds.times) * np.minimum(clouds.sizes[:-1], clouds.sizes[1:])
            weights = np.linalg.det(clouds.frame.axes(t)[0]) * np.sqrt(evidence[self.interval])
            density = density.scaled(weights * _tempering(self.positions)[self.which])
        return Points(self.z, density, self.response)


def _positions(clouds: Clouds, interval: Array, sampling: Sampling, rng: np.random.Generator) -> Array:
    """Positions in the frame. Sharing a few between the times is what makes the density cheap."""
    n = clouds.run.n_states
    shared = min(len(interval), max(_SHARED_PER_STATE * n, int(np.bincount(interval).max())))
    if sampling == "uniform":
        corners = np.array([[shape.min(0), shape.max(0)] for shape in clouds.shapes])
        return rng.uniform(corners[:, 0].min(0), corners[:, 1].max(0), (shared, n))
    rows = rng.integers(len(clouds.times), size=shared) if clouds.moving else interval
    individuals = np.array([clouds.shapes[row][rng.integers(len(clouds.shapes[row]))] for row in rows])
    widths = 1.0 if clouds.moving else clouds.widths[rows]
    # Moved by a cloud's width: the equation must also hold where a forecast may stray.
    return np.asarray(individuals + widths * rng.standard_normal(individuals.shape))


def _tempering(positions: Array) -> Array:
    """Weights (J,) under which a Gaussian density varies over the positions as little as with two states.

    With many states it spans orders of magnitude, and the few innermost positions would decide the fit.
    """
    n = positions.shape[1]
    depth = np.minimum(np.square(positions).sum(1) / 2, n)  # n is its mean: a stray position gains no more
    return np.asarray(np.exp(max(1 - 2 / n, 0) * depth))


def _respond(control: Control, t: float, x: Array, scale: Array) -> tuple[Array, Array, Array]:
    """A feedback's value (P, d), Jacobian and Hessian: its own, or central differences."""
    steps = _DIFFERENCE_STEP * scale

    def value(states: Array) -> Array:
        u = control.at(t, states)
        return np.broadcast_to(u, (len(states), u.shape[1]))

    def derivative(states: Array, order: int) -> Array:
        if not order:
            return value(states)
        name = ("jacobian", "hessian")[order - 1]
        given = getattr(control, name) if isinstance(control, Feedback) else None
        if given is None:
            moved = np.concatenate([states + shift for shift in np.vstack([np.diag(steps), -np.diag(steps)])])
            values = derivative(moved, order - 1)
            ahead, behind = values.reshape(2, len(steps), len(states), *values.shape[1:])
            return np.asarray(np.moveaxis(ahead - behind, 0, -1) / (2 * steps))
        result = as_floats(given(t, states), f"the feedback control's {name}")
        shape = (len(states), u.shape[1], *[len(steps)] * order)
        if result.shape != shape:
            raise ValueError(
                f"a Feedback's {name} must return shape (P, d{', n' * order}) = {shape}, not {result.shape}; "
                "leave it out to use finite differences"
            )
        return result

    u = value(x)
    return u, derivative(x, 1), derivative(x, 2)
