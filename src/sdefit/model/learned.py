"""The `SDE` that `fit` returns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.arrays import Array, namespace
from sdefit.data.experiment import Experiment, Names
from sdefit.files import PathLike
from sdefit.kernels.domain import TIME, Domain, stack_inputs
from sdefit.model import storage
from sdefit.model.field import Field
from sdefit.model.record import Record
from sdefit.model.roots import root, square
from sdefit.model.sde import SDE


@dataclass(frozen=True, eq=False, repr=False)
class LearnedSDE(SDE):
    """An `SDE` with kernel coefficients, and a record of how they were learned.

    Attributes
    ----------
    drift_field : n outputs
    diffusion_field : n outputs for a diagonal matrix, or the n(n + 1)/2 of its upper triangle
    floor : (n,)
        κ: the diffusion is at least `diag(floor)` everywhere.
    support : (D, P)
        A sample of the training inputs, which says where the data was.
    record : Record
        The method, the hyperparameters in use, and what the fit found out about the data.
    """

    names: Names = field()  # no default, unlike a handwritten SDE
    drift_field: Field
    diffusion_field: Field
    floor: Array
    support: Array
    record: Record

    @property
    def domain(self) -> Domain:
        return self.drift_field.features.domain

    @property
    def sensor_noise(self) -> Array:
        return np.array(self.record.sensor_noise or [0.0] * self.domain.n_states)

    def summary(self) -> str:
        """What was fitted and how, in a few lines."""
        return self.record.describe(self.names)

    def __repr__(self) -> str:
        return self.summary()

    def save(self, path: PathLike) -> None:
        storage.save(self, path)

    def draw(self, rng: np.random.Generator) -> "LearnedSDE":
        """Another model that fits the data about as well: a draw from the posterior."""
        noise = rng.standard_normal(self.drift_field.spread.shape[2:])
        drift, diffusion = self.drift_field.perturbed(noise), self.diffusion_field.perturbed(noise)
        return replace(self, drift_field=drift, diffusion_field=diffusion)

    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        self._check_channels(u.shape[0])
        z = stack_inputs(t, x, u)
        return self.drift_field(z), self.diffusion_at(z)

    def diffusion_at(self, z: Any) -> Any:
        """`a` at inputs (D, P): (n, P) if diagonal, else (n, n, P). If constant, P is one."""
        if self._constant_diffusion is not None:
            return namespace(z).asarray(self._constant_diffusion)
        return self._bounded_below(self.diffusion_field(z))

    @cached_property
    def _constant_diffusion(self) -> Array | None:
        if self.diffusion_field.inputs.any():
            return None
        return np.asarray(self._bounded_below(self.diffusion_field(self.support[:, :1])))

    @cached_property
    def entry_of(self) -> Array:
        """For each element of the matrix, its place in the upper triangle."""
        n = self.domain.n_states
        table = np.zeros((n, n), int)
        table[np.triu_indices(n)] = np.arange(n * (n + 1) // 2)
        return np.maximum(table, table.T)

    @cached_property
    def noise_scale(self) -> Array:
        variances = self.diffusion_field(self.support)[np.diagonal(self.entry_of)]
        return np.asarray(np.sqrt(np.abs(variances).mean(1) + self.floor + 1e-300))

    def _bounded_below(self, entries: Any) -> Any:
        xp, n = namespace(entries), self.domain.n_states
        floor = xp.asarray(self.floor)
        if entries.shape[0] == n:
            return xp.maximum(entries, floor[:, None])
        matrices = xp.reshape(xp.take(entries, xp.asarray(self.entry_of.ravel()), axis=0), (n, n, -1))
        least = (xp.eye(n) * floor)[:, :, None]
        return square(root(matrices - least, xp.asarray(self.noise_scale))) + least

    def _drift(self, t: Any, x: Array, u: Array) -> Array:
        return np.asarray(self.drift_field(stack_inputs(t, x.T, u.T)).T)

    def _diffusion(self, t: Any, x: Array, u: Array) -> Array:
        a, n = self.diffusion_at(stack_inputs(t, x.T, u.T)), x.shape[1]
        matrices = a.T[:, :, None] * np.eye(n) if a.ndim == 2 else a.transpose(2, 0, 1)
        return np.broadcast_to(matrices, (len(x), n, n))

    def outside_data(self, run: Experiment) -> list[str]:
        """In plain words, each way in which simulated paths leave the range of the training data."""
        z = visited_inputs(run)
        low, high = self.domain.low, self.domain.high
        slack = (0.05 * (high - low) + 1e-9 * self.domain.scale)[:, None]
        share = ((z < low[:, None] - slack) | (z > high[:, None] + slack)).mean(2).max(0)
        return [
            f"{name} leaves the range of the training data ({low[i]:.4g} to {high[i]:.4g})"
            + ("" if i == TIME else f" on {share[i]:.0%} of the paths")
            for i, name in enumerate(self.names.inputs)
            if share[i] > 0.05
        ]


def visited_inputs(run: Experiment) -> Array:
    """Inputs (times, D, paths) along a sample of simulated paths."""
    paths = np.arange(0, len(run.states), -(-len(run.states) // 200))
    columns = np.unique(np.linspace(0, len(run.times) - 1, 25).astype(int))
    control, states = run.control.for_paths(paths), run.states[np.ix_(paths, columns)].swapaxes(0, 1)
    times = run.times[columns].tolist()
    return np.stack([stack_inputs(t, x.T, control.at(t, x).T) for t, x in zip(times, states, strict=True)])


def load(path: PathLike) -> LearnedSDE:
    """Read a model that `model.save` wrote. No code in the file is run.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or comes from a newer version of sdefit.
    """
    return LearnedSDE(**storage.load_parts(path))
