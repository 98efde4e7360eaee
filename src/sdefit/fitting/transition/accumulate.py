"""The normal equations of a set of steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout
from sdefit.fitting.transition.steps import Steps
from sdefit.fitting.transition.targets import Targets, Weighting
from sdefit.kernels.parallel import block_slices, check_cancelled, slices

_CHUNK = {"cpu": 16384, "cuda": 1 << 18}
_WIDEST = 100  # past this many features, short blocks cost the matrix product more than the cache gains


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Everything that a worker needs to turn steps into normal equations."""

    layout: Layout
    weighting: Weighting
    device: Device

    def __call__(self, steps: Steps) -> "Sums":
        xp, total = device_namespace(self.device), Sums.none()
        for chunk in slices(len(steps), _CHUNK[self.device]):
            check_cancelled()
            total += self._sums(Targets(self.weighting, steps[chunk].on(xp)))
        return total

    def equations(self, sums: "Sums") -> list[NormalEquations]:
        systems = []
        for k, (output, moment) in enumerate(zip(self.layout.outputs, sums.moments, strict=True)):
            leader = self._leaders[k]
            shared, own = sums.grams[leader], np.searchsorted(self._columns[leader], output.columns)
            precision = self.weighting.precision(output, sums.scatter[k] / (sums.trusted + 1e-300))
            systems.append(
                NormalEquations(precision * shared[np.ix_(own, own)], precision * moment[own], sums.count)
            )
        return systems

    @cached_property
    def _leaders(self) -> list[int]:
        """For each output, the one whose Gram matrix it is cut from."""
        outputs, leaders = self.layout.outputs, list(range(len(self.layout.outputs)))
        for is_drift in (True, False) if self.weighting.uniform else ():
            group = [k for k, output in enumerate(outputs) if output.is_drift == is_drift]
            columns = [outputs[k].columns for k in group]
            apart = sum(len(own) * (len(own) + 50) for own in columns)
            if group and len(np.unique(np.concatenate(columns))) ** 2 <= apart:
                for k in group:
                    leaders[k] = group[0]
        return leaders

    @cached_property
    def _columns(self) -> dict[int, Array]:
        groups = list(zip(self._leaders, self.layout.outputs, strict=True))
        return {k: np.unique(np.concatenate([o.columns for j, o in groups if j == k])) for k in self._leaders}

    def _sums(self, targets: Targets) -> "Sums":
        layout, z = self.layout, targets.instruments
        xp = namespace(z)
        weights, fitted, misses = zip(*map(targets.of, layout.outputs), strict=True)
        roots = {leader: xp.sqrt(weights[leader]) for leader in self._columns}
        members = {leader: [k for k, j in enumerate(self._leaders) if j == leader] for leader in roots}
        scaled = {
            j: xp.stack([(fitted[k] + misses[k]) * roots[j] for k in members[j]], axis=1) for j in roots
        }
        grams: dict[int, Any] = dict.fromkeys(roots, 0.0)
        moments: dict[int, Any] = dict.fromkeys(roots, 0.0)
        sources = {j: layout.features_of(layout.outputs[j]) for j in roots}
        widest = max(features.size for features in sources.values())
        on_cpu, count = self.device == "cpu", z.shape[1]
        for block in block_slices(count, min(widest, _WIDEST)) if on_cpu else [slice(0, count)]:
            values = {features: features.values(z[:, block]) for features in set(sources.values())}
            for j, columns in self._columns.items():
                design = xp.take(values[sources[j]], xp.asarray(columns), axis=0)
                design *= roots[j][block]
                grams[j] = grams[j] + design @ design.T
                moments[j] = moments[j] + design @ scaled[j][block, :]
        return Sums(
            {j: to_numpy(gram) for j, gram in grams.items()},
            [to_numpy(moments[j])[:, members[j].index(k)] for k, j in enumerate(self._leaders)],
            np.array([float(weight @ (miss * miss)) for weight, miss in zip(weights, misses, strict=True)]),
            float(xp.sum(targets.trust)),
            count,
        )


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over steps, before each output's noise level scales them."""

    grams: dict[int, Any]
    moments: list[Any]
    scatter: Array  # of each output's targets about the pilot
    trusted: float
    count: int

    @classmethod
    def none(cls) -> "Sums":
        return cls({}, [], np.empty(0), 0.0, 0)

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.count and other.count):
            return self if self.count else other
        return Sums(
            {k: gram + other.grams[k] for k, gram in self.grams.items()},
            [mine + theirs for mine, theirs in zip(self.moments, other.moments, strict=True)],
            self.scatter + other.scatter,
            self.trusted + other.trusted,
            self.count + other.count,
        )
