"""Which rows each experiment gives, and the sum of two kinds."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from sdefit.arrays import Array, Device
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.shards import Shard
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout
from sdefit.fitting.rows import Effort, Rows, TooLittleData
from sdefit.fitting.settings import Method, Settings
from sdefit.fitting.transition.rows import TransitionRows
from sdefit.fitting.weak.rows import WeakRows
from sdefit.kernels.parallel import Executor
from sdefit.model.learned import LearnedSDE


def rows_from(
    experiments: list[Experiment],
    shards: list[Shard],
    method: Method,
    settings: Settings,
    executor: Executor | None,
    device: Device,
) -> Rows:
    paths: list[Experiment | Shard] = [
        *(run for run in experiments if run.tracked and method != "weak"),
        *shards,
    ]
    snapshots = [run for run in experiments if not run.tracked or method == "weak"]
    if snapshots and method == "transition":
        raise ValueError('method="transition" needs tracked paths, and some runs are snapshots; use "auto"')
    if not snapshots:
        return TransitionRows(paths, settings, executor, device)
    if paths:
        tracked = _if_usable(lambda: TransitionRows(paths, settings, executor, device))
        if tracked is not None:
            clouds = _if_usable(lambda: WeakRows(snapshots, executor, device))
            return tracked if clouds is None else MixedRows(tracked, clouds)
    if np.any(settings.sensor_noise):
        raise ValueError("sensor_noise can be separated only on tracked paths; leave it out for snapshots")
    return WeakRows(snapshots, executor, device)


def _if_usable(build: Callable[[], Rows]) -> Rows | None:
    try:
        return build()
    except TooLittleData as reason:
        warnings.warn(f"some runs are left out: {reason}", stacklevel=2)
        return None


@dataclass(frozen=True)
class MixedRows:
    """Paths and snapshots of one system."""

    paths: Rows
    snapshots: Rows
    method = "transition+weak"
    couples_outputs = True

    def __post_init__(self) -> None:
        check_same_system(self.paths.names, self.snapshots.names, "the snapshots' experiment")

    @property
    def names(self) -> Names:
        return self.paths.names

    @property
    def count(self) -> int:
        return self.paths.count + self.snapshots.count

    @property
    def inputs(self) -> Array:
        first, second = self.paths.inputs, self.snapshots.inputs
        order = np.argsort(np.concatenate([np.arange(z.shape[1]) for z in (first, second)]), kind="stable")
        return np.hstack([first, second])[:, order]

    def typical_size(self, pattern: Array) -> float:
        return max(self.paths.typical_size(pattern), self.snapshots.typical_size(pattern))

    def frequencies(self, pilot: LearnedSDE) -> list[float]:
        return self.paths.frequencies(pilot)

    @property
    def sensor_noise(self) -> Array:
        return self.paths.sensor_noise

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        (coupled,) = self.snapshots.equations(layout, pilot, effort)
        return [joined(self.paths.equations(layout, pilot, effort)) + coupled]


def joined(systems: list[NormalEquations]) -> NormalEquations:
    """Independent systems as one."""
    moment = np.concatenate([system.moment for system in systems])
    return NormalEquations(block_diag(*(system.gram for system in systems)), moment, systems[0].count)
