"""The rows of paths and of snapshots, as one regression."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Names
from sdefit.estimators.paths.rows import PathRows
from sdefit.estimators.rows import Effort
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.model.learned import LearnedSDE
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout


@dataclass(frozen=True)
class Rows:
    """Paths, snapshots or both, as rows of a regression whose noise has been scaled to one."""

    paths: PathRows | None
    snapshots: WeakRows | None

    @property
    def _kinds(self) -> list[PathRows | WeakRows]:
        return [kind for kind in (self.paths, self.snapshots) if kind]

    @property
    def method(self) -> str:
        return "+".join(kind.method for kind in self._kinds)

    @property
    def names(self) -> Names:
        return self._kinds[0].names

    @property
    def count(self) -> int:
        """How many steps and individuals there are."""
        return sum(kind.count for kind in self._kinds)

    @property
    def couples_outputs(self) -> bool:
        """Whether one row involves several outputs, so that they must be solved together."""
        return any(kind.couples_outputs for kind in self._kinds)

    @property
    def inputs(self) -> Array:
        """A sample of the inputs (D, P) in random order; the first few span their whole range."""
        samples = [kind.inputs for kind in self._kinds]
        in_turn = np.argsort(np.concatenate([np.arange(z.shape[1]) for z in samples]), kind="stable")
        return np.hstack(samples).take(in_turn, axis=1)

    def typical_size(self, pattern: Array) -> float:
        """An order of magnitude for the output with this pattern."""
        return max(kind.typical_size(pattern) for kind in self._kinds)

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        """One system for all outputs if they are coupled, else one for each.

        `pilot` is the best model so far. It sets the rows' weights and their higher-order corrections.
        """
        separate = self.paths.equations(layout, pilot, effort) if self.paths else []
        if not self.snapshots:
            return separate
        coupled = self.snapshots.equations(layout, pilot, effort)
        return [joined(separate) + coupled if separate else coupled]


def joined(systems: list[NormalEquations]) -> NormalEquations:
    """Independent systems as one."""
    moment = np.concatenate([system.moment for system in systems])
    return NormalEquations(block_diag(*(system.gram for system in systems)), moment, systems[0].count)
