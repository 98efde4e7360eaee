"""A model's coefficients where the data was, and the time scales that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import Domain
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.survey import survey
from sdefit.model.filtering import Filter, response_rates
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE, check_model
from sdefit.reporting.pieces import sample_steps

_POINTS = 2000


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A model, with a sample `inputs` (D, P) of its training data, or of the runs if it is handwritten.

    `names` and `inputs` include the hidden states, and have the controls as they act.
    """

    model: SDE
    names: Names
    inputs: Array

    @classmethod
    def of(cls, model: SDE, runs: Sequence[Experiment]) -> "Dynamics":
        check_model(model)
        if runs:
            check_same_system(model.names or runs[0].names, runs[0].names, "runs")
        if isinstance(model, LearnedSDE):
            return cls(model, model.full.names, model.support)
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

    @property
    def measured(self) -> Names:
        return self.model.names or self.names

    @cached_property
    def domain(self) -> Domain:
        return Domain.around(self.inputs, len(self.names.state))

    def drift(self, z: Array) -> Array:
        """`b` (n, P) at inputs (D, P)."""
        return self._model.drift(z).T

    def diffusion(self, z: Array) -> Array:
        """`a` (n, n, P) at inputs (D, P)."""
        return np.moveaxis(self._model.diffusion(z), 0, -1)

    @cached_property
    def _model(self) -> Filter:
        return self.model.full.as_filter(self.domain)

    @cached_property
    def fastest_rate(self) -> float:
        """The largest eigenvalue of the drift's local slope, at a typical point."""
        return float(np.median(response_rates(self._model.drift, self.inputs[:, -200:], self.domain)))

    @cached_property
    def memory(self) -> float:
        """The time over which a path forgets its start.

        It is the slowest decay of the drift's linear trend, unless noise alone crosses the data sooner.
        """
        design = self.domain.affine_design(self.inputs)
        slopes = np.linalg.lstsq(design.T, self.drift(self.inputs).T, rcond=1e-6)[0]
        states = self.domain.states
        decay = -float(np.linalg.eigvals(slopes[states].T / self.domain.scale[states]).real.max())
        noise = np.diagonal(self.diffusion(self.inputs)).mean(0)
        rate = max(decay, float((noise / (2 * self.domain.scale[states] ** 2)).min()))
        return 1 / rate if rate > 0 else np.inf
