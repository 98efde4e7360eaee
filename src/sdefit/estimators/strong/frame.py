"""Coordinates `y = L(t)⁻¹ (x − m(t))` that travel and stretch with a cloud.

A fast or narrow cloud hardly changes in them, so smoothing over time does not smear it.
"""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_DENSITY_TIMES
from sdefit.data.experiment import Experiment


@dataclass(frozen=True, eq=False)
class Frame:
    """The mean `m` and covariance `L Lᵀ` at `times`, each interpolated linearly between them.

    That is exact for a cloud that only drifts and diffuses, however quickly it grows.
    """

    times: Array
    mean: Array
    covariance: Array

    def origin(self, t: Array) -> tuple[Array, Array]:
        """`m` (P, n) and its rate of change."""
        return self._interpolate(self.mean, t)

    def axes(self, t: Array) -> tuple[Array, Array]:
        """`L` (P, n, n) and its rate of change."""
        covariance, rate = self._interpolate(self.covariance, t)
        root = np.linalg.cholesky(covariance)
        inverse = np.linalg.inv(root)
        lower_half = np.tri(root.shape[1]) - np.eye(root.shape[1]) / 2
        return root, root @ (lower_half * (inverse @ rate @ inverse.swapaxes(1, 2)))

    def to_states(self, t: Array, y: Array) -> Array:
        return np.asarray(self.origin(t)[0] + np.einsum("pij,pj->pi", self.axes(t)[0], y))

    def from_states(self, t: Array, x: Array) -> Array:
        return np.linalg.solve(self.axes(t)[0], (x - self.origin(t)[0])[:, :, None])[:, :, 0]

    def _interpolate(self, values: Array, t: Array) -> tuple[Array, Array]:
        row = np.clip(np.searchsorted(self.times, t, side="right") - 1, 0, len(self.times) - 2)
        rate = (values[row + 1] - values[row]).T / np.diff(self.times)[row]
        return values[row] + (rate * (t - self.times[row])).T, rate.T


@dataclass(frozen=True, eq=False)
class Clouds:
    """The snapshots of one experiment that have a density.

    Attributes
    ----------
    states, shapes : M arrays (Q_l, n)
        The individuals as observed, and in the frame. If it moves, shapes have mean 0 and covariance I.
    widths : (M, n)
        The standard deviation of each state.
    """

    run: Experiment
    moving: bool
    frame: Frame
    states: list[Array]
    shapes: list[Array]
    widths: Array

    @classmethod
    def of(cls, run: Experiment, *, moving: bool, name: str = "run") -> "Clouds":
        times, states, roots = _with_density(run, name)
        n, widths = run.n_states, np.linalg.norm(roots, axis=2)
        if not moving:
            frame = Frame(times, np.zeros_like(widths), np.tile(np.eye(n), (len(times), 1, 1)))
            return cls(run, moving, frame, states, states, widths)
        means = np.array([np.ones(len(cloud)) @ cloud / len(cloud) for cloud in states])
        whiteners = np.linalg.inv(roots)
        shapes = [(cloud - m) @ w.T for cloud, m, w in zip(states, means, whiteners, strict=True)]
        frame = Frame(times, means, roots @ roots.swapaxes(1, 2))
        return cls(run, moving, frame, states, shapes, widths)

    @property
    def times(self) -> Array:
        return self.frame.times

    @property
    def sizes(self) -> Array:
        return np.array([len(cloud) for cloud in self.states])


def _with_density(run: Experiment, name: str) -> tuple[Array, list[Array], Array]:
    """The times, individuals and covariance factors of the snapshots that fill the state space."""
    if run.control.n_paths not in (None, 1):
        raise ValueError(
            f"{name} has a different control on each path, so its individuals share no density; "
            'make one experiment for each control, or use method="transition"'
        )
    if len(run.times) > MAX_DENSITY_TIMES:
        raise ValueError(
            f"{name} has {len(run.times):,} times, and a density estimate takes {MAX_DENSITY_TIMES:,} at "
            'most; split it into shorter experiments, or use method="auto"'
        )
    fewest = 5 * (run.n_states + 1)
    roots = {i: _root(cloud) for i, cloud in enumerate(run.samples) if len(cloud) >= fewest}
    usable = {i: root for i, root in roots.items() if root is not None}
    if len(roots) < 3:
        raise ValueError(
            f"a density estimate needs {fewest} or more individuals at 3 or more times, and {name} has "
            f'them at {len(roots)}; for a few paths or times, use method="auto"'
        )
    if len(usable) < 3:
        raise ValueError(
            f"the individuals of {name} have no density, because one of {list(run.names.state)} is the same "
            'for all of them or follows from the others; leave that state out, or use method="auto"'
        )
    return run.times[list(usable)], [run.samples[i] for i in usable], np.array(list(usable.values()))


def _root(cloud: Array) -> Array | None:
    """The Cholesky factor of the covariance, or None if the cloud is flat."""
    centred = cloud - cloud[0]  # exactly zero for a state that all share
    centred -= np.ones(len(cloud)) @ centred / len(cloud)
    covariance = centred.T @ centred / len(cloud)
    try:
        root = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        return None
    return root if (np.diag(root) ** 2 > 1e-10 * np.diag(covariance)).all() else None
