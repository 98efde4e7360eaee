"""Which rows each experiment gives, and all of them as one regression."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array, Device
from sdefit.compute.parallel import Executor
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.shards import Shard
from sdefit.estimators.paths.rows import TransitionRows
from sdefit.estimators.rows import Effort, TooLittleData
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Method
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

Kind = TypeVar("Kind", TransitionRows, WeakRows)


@dataclass(frozen=True)
class Rows:
    """Paths, snapshots or both, as rows of a regression whose noise has been scaled to one."""

    paths: TransitionRows | None
    snapshots: WeakRows | None

    @property
    def _kinds(self) -> list[TransitionRows | WeakRows]:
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
        return self.snapshots is not None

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


def rows_from(
    experiments: list[Experiment],
    shards: list[Shard],
    method: Method,
    settings: Settings,
    executor: Executor | None,
    device: Device,
) -> Rows:
    tracked = [run for run in experiments if run.tracked and method != "weak"]
    paths: list[Experiment | Shard] = [*tracked, *shards]
    snapshots = [run for run in experiments if not run.tracked or method == "weak"]
    if snapshots and method == "transition":
        raise ValueError('method="transition" needs tracked paths, and some runs are snapshots; use "auto"')
    if not snapshots:
        return Rows(TransitionRows(paths, settings, executor, device), None)
    if paths and (steps := _if_usable(lambda: TransitionRows(paths, settings, executor, device))):
        check_same_system(steps.names, snapshots[0].names, "the snapshots' experiment")
        return Rows(steps, _if_usable(lambda: WeakRows(snapshots, executor, device)))
    if np.any(settings.sensor_noise):
        raise ValueError("sensor_noise can be separated only on tracked paths; leave it out for snapshots")
    return Rows(None, WeakRows(snapshots, executor, device))


def _if_usable(build: Callable[[], Kind]) -> Kind | None:
    try:
        return build()
    except TooLittleData as reason:
        warnings.warn(f"some runs are left out: {reason}", stacklevel=2)
        return None


def joined(systems: list[NormalEquations]) -> NormalEquations:
    """Independent systems as one."""
    moment = np.concatenate([system.moment for system in systems])
    return NormalEquations(block_diag(*(system.gram for system in systems)), moment, systems[0].count)
