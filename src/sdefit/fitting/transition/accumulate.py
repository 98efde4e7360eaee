"""The normal equations of a set of steps."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from sdefit.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout, Output
from sdefit.fitting.transition.steps import Steps
from sdefit.fitting.transition.targets import Entry, Targets, Weighting
from sdefit.kernels.basis import Features
from sdefit.kernels.parallel import block_slices, check_cancelled, slices

_CHUNK = {"cpu": 16384, "cuda": 1 << 18}
_WIDEST = 100  # past this many features, short blocks cost the matrix product more than the cache gains


class _Group(NamedTuple):
    """Entries whose rows have the same relative weights, and so share one Gram matrix."""

    features: Features
    columns: Array
    entries: list[Entry]


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over steps, before each entry's noise level scales them.

    For each group there is a Gram matrix, a column of moments for each entry, and each entry's scatter
    about the pilot.
    """

    groups: list[tuple[Array, Array, Array]]
    trusted: float
    count: int

    @classmethod
    def none(cls) -> "Sums":
        return cls([], 0.0, 0)

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.count and other.count):
            return self if self.count else other
        pairs = zip(self.groups, other.groups, strict=True)
        groups = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
        return Sums(groups, self.trusted + other.trusted, self.count + other.count)


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Everything that a worker needs to turn steps into normal equations."""

    layout: Layout
    weighting: Weighting
    device: Device

    def __call__(self, steps: Steps) -> Sums:
        xp, total = device_namespace(self.device), Sums.none()
        for chunk in slices(len(steps), _CHUNK[self.device]):
            check_cancelled()
            total += self._sums(Targets(self.weighting, steps[chunk].on(xp)))
        return total

    def equations(self, sums: Sums) -> list[NormalEquations]:
        """One system for each output: the sum of those of the entries that it sets."""
        found = {
            entry: (group.columns, gram, moments[:, k], scatters[k] / (sums.trusted + 1e-300))
            for group, (gram, moments, scatters) in zip(self._groups, sums.groups, strict=True)
            for k, entry in enumerate(group.entries)
        }

        def part(output: Output, entry: Entry) -> NormalEquations:
            columns, gram, moment, scatter = found[entry]
            own, share = np.searchsorted(columns, output.columns), float(output.pattern[entry])
            gain = share * self.weighting.precision(entry, scatter)
            return NormalEquations(gain * share * gram[np.ix_(own, own)], gain * moment[own], sums.count)

        parts = (
            [part(output, entry) for entry in _entries(output.pattern)] for output in self.layout.outputs
        )
        return [replace(reduce(add, each), count=sums.count) for each in parts]

    @cached_property
    def _groups(self) -> list[_Group]:
        groups = []
        for features, is_drift in (self.layout.drift_features, True), (self.layout.diffusion_features, False):
            used: dict[Entry, set[int]] = defaultdict(set)
            for output in self.layout.outputs:
                for entry in _entries(output.pattern) if output.is_drift == is_drift else ():
                    used[entry].update(output.columns.tolist())
            every, apart = set().union(*used.values()), sum(len(c) * (len(c) + 50) for c in used.values())
            if self.weighting.shared and 0 < len(every) ** 2 <= apart:
                groups.append(_Group(features, np.array(sorted(every)), list(used)))
            else:
                groups += [_Group(features, np.array(sorted(own)), [entry]) for entry, own in used.items()]
        return groups

    def _sums(self, targets: Targets) -> Sums:
        z = targets.instruments
        xp, count = namespace(z), z.shape[1]
        roots, scaled, scatters = [], [], []
        for group in self._groups:
            weights, fitted, misses = zip(*map(targets.of, group.entries), strict=True)
            root, miss = xp.sqrt(weights[0]), xp.stack(misses)
            roots.append(root)
            scaled.append(((xp.stack(fitted) + miss) * root).T)
            scatters.append((miss * miss) @ weights[0])
        grams: list[Any] = [0.0] * len(roots)
        moments: list[Any] = [0.0] * len(roots)
        sources = {group.features for group in self._groups}
        widest = min(max(features.size for features in sources), _WIDEST)
        for block in block_slices(count, widest) if self.device == "cpu" else [slice(0, count)]:
            values = {features: features.values(z[:, block]) for features in sources}
            for k, group in enumerate(self._groups):
                design = xp.take(values[group.features], xp.asarray(group.columns), axis=0)
                design *= roots[k][block]
                grams[k] += design @ design.T
                moments[k] += design @ scaled[k][block, :]
        each = zip(grams, moments, scatters, strict=True)
        groups = [(to_numpy(gram), to_numpy(moment), to_numpy(scatter)) for gram, moment, scatter in each]
        return Sums(groups, float(xp.sum(targets.trust)), count)


def _entries(pattern: Array) -> list[Entry]:
    return [tuple(index) for index in np.argwhere(pattern).tolist() if index[0] <= index[-1]]
