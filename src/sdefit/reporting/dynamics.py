"""A model's coefficients where the data was, and the time scales that follow from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, Domain
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.survey import survey
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE, check_model
from sdefit.reporting.pieces import sample_steps

_POINTS = 2000


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A model, with a sample `inputs` (D, P) of its training data, or of the runs if it is handwritten."""

    model: SDE
    names: Names
    inputs: Array

    @classmethod
    def of(cls, model: SDE, runs: Sequence[Experiment]) -> "Dynamics":
        check_model(model)
        if runs:
            check_same_system(model.names or runs[0].names, runs[0].names, "runs")
        if isinstance(model, LearnedSDE):
            return cls(model, model.names, model.support)
        if not runs:
            raise ValueError("a handwritten SDE has no data of its own; pass runs to say where to look")
        steps, rng = sample_steps(runs), np.random.default_rng(0)
        z = survey(runs)[1] if steps is None else rng.permutation(steps.start, axis=1)[:, :_POINTS]
        dynamics = cls(model, model.names or runs[0].names, z)
        defined = np.isfinite(dynamics.drift(z)).all(0) & np.isfinite(dynamics.diffusion(z)).all((0, 1))
        if not defined.all():
            point = zip(dynamics.names.inputs, z[:, defined.argmin()], strict=True)
            raise ValueError(
                f"the drift or the diffusion is not finite at {', '.join(f'{k} = {v:g}' for k, v in point)}, "
                "which is in the data; define them wherever the data goes"
            )
        return dynamics

    @cached_property
    def domain(self) -> Domain:
        return Domain.around(self.inputs, len(self.names.state))

    def drift(self, z: Array) -> Array:
        """`b` (n, P) at inputs (D, P)."""
        return self._evaluate(self.model.drift, z)

    def diffusion(self, z: Array) -> Array:
        """`a` (n, n, P) at inputs (D, P)."""
        return self._evaluate(self.model.diffusion, z)

    def _evaluate(self, function: Callable[[ArrayLike, Array, Array], Array], z: Array) -> Array:
        t, x, u = self.domain.split(z)
        if isinstance(self.model, LearnedSDE):
            return np.moveaxis(function(t, x, u), 0, -1)
        # A handwritten function may rely on what the simulator gives it: one time in each call.
        order = np.argsort(t)
        groups = np.split(order, 1 + np.flatnonzero(np.diff(t[order])))
        with np.errstate(all="ignore"):  # it may be undefined just beside the data
            values = np.concatenate([function(float(t[rows[0]]), x[rows], u[rows]) for rows in groups])
        return np.moveaxis(values[np.argsort(order)], 0, -1)

    @cached_property
    def fastest_rate(self) -> float:
        """The largest eigenvalue of the drift's local slope, at a typical point."""
        z, slopes = self.inputs[:, -200:], []
        for i in range(self.domain.size)[self.domain.states]:
            nudge = 0.25 * self.domain.scale[i] * np.eye(len(z))[:, [i]]
            slopes.append((self.drift(z + nudge) - self.drift(z - nudge)) / (2 * nudge[i]))
        jacobians = np.transpose(slopes, (2, 1, 0))
        rates = np.abs(np.linalg.eigvals(jacobians[np.isfinite(jacobians).all((1, 2))])).max(1)
        return float(np.median(rates)) if len(rates) else 0.0

    @cached_property
    def memory(self) -> float:
        """The time over which a path forgets its start.

        It is the slowest decay of the drift's linear trend, unless noise alone crosses the data sooner.
        """
        design = self.domain.standardise(self.inputs)
        design[TIME] = 1
        slopes = np.linalg.lstsq(design.T, self.drift(self.inputs).T, rcond=1e-6)[0]
        states = self.domain.states
        decay = -float(np.linalg.eigvals(slopes[states].T / self.domain.scale[states]).real.max())
        noise = np.diagonal(self.diffusion(self.inputs)).mean(0)
        rate = max(decay, float((noise / (2 * self.domain.scale[states] ** 2)).min()))
        return 1 / rate if rate > 0 else np.inf
