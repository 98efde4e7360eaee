"""The normal equations of a set of steps."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from sdefit.compute.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.compute.parallel import block_slices, check_cancelled, slices
from sdefit.data.experiment import Experiment
from sdefit.data.steps import Steps, cut_into_steps
from sdefit.estimators.paths.targets import Entry, Targets, Weighting
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout, Output
from sdefit.terms.basis import Features

_CHUNK = {"cpu": 32768, "cuda": 1 << 18}
_WIDEST = 100  # past this many features, short blocks cost the matrix product more than the cache gains


class _Group(NamedTuple):
    """Entries whose rows have the same relative weights, and so share one Gram matrix."""

    features: Features
    columns: Array
    entries: list[Entry]


class _Totals(NamedTuple):
    """A group's sums."""

    gram: Any
    moments: Any  # a column for each entry
    scatters: Any  # of each entry's targets about the pilot


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over steps, before each entry's noise level scales them."""

    groups: list[_Totals]
    weight: float
    count: int

    @classmethod
    def none(cls) -> "Sums":
        return cls([], 0.0, 0)

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.count and other.count):
            return self if self.count else other
        groups = [_Totals(*map(add, *pair)) for pair in zip(self.groups, other.groups, strict=True)]
        return Sums(groups, self.weight + other.weight, self.count + other.count)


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

    def of_paths(self, runs: list[Experiment]) -> Sums:
        return self(Steps.join([cut_into_steps(run)[0] for run in runs]))

    def equations(self, sums: Sums) -> list[NormalEquations]:
        """One system for each output: the sum of those of the entries that it sets."""
        found = {
            entry: (group.columns, totals, k)
            for group, totals in zip(self._groups, sums.groups, strict=True)
            for k, entry in enumerate(group.entries)
        }

        def part(output: Output, entry: Entry) -> NormalEquations:
            columns, totals, k = found[entry]
            own, share = np.searchsorted(columns, output.columns), float(output.pattern[entry])
            gram, moment = totals.gram[np.ix_(own, own)], totals.moments[own, k]
            gain = share * self.weighting.precision(entry, totals.scatters[k] / (sums.weight + 1e-300))
            return NormalEquations(gain * share * gram, gain * moment, sums.count)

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
        tallies = [_Tally(group, targets) for group in self._groups]
        sources = {group.features for group in self._groups}
        widest = min(max(features.size for features in sources), _WIDEST)
        for block in block_slices(count, widest) if self.device == "cpu" else [slice(0, count)]:
            values = {features: features.values(z[:, block]) for features in sources}
            for tally in tallies:
                tally.add(block, values[tally.group.features])
        return Sums([tally.totals() for tally in tallies], float(xp.sum(targets.residuals.weight)), count)


class _Tally:
    """Adds up one group's rows for one chunk of steps, a block at a time."""

    def __init__(self, group: _Group, targets: Targets) -> None:
        weights, fitted, misses = zip(*map(targets.of, group.entries), strict=True)
        self.group, self.xp = group, (xp := namespace(targets.instruments))
        self.columns, self.root, miss = xp.asarray(group.columns), xp.sqrt(weights[0]), xp.stack(misses)
        self.targets, self.scatters = ((xp.stack(fitted) + miss) * self.root).T, (miss * miss) @ weights[0]
        self.gram = self.moments = xp.zeros(())

    def add(self, block: slice, values: Any) -> None:
        design = self.xp.take(values, self.columns, axis=0)
        design *= self.root[block]
        self.gram, self.moments = (
            self.gram + design @ design.T,
            self.moments + design @ self.targets[block, :],
        )

    def totals(self) -> _Totals:
        return _Totals(*map(to_numpy, (self.gram, self.moments, self.scatters)))


def _entries(pattern: Array) -> list[Entry]:
    return [tuple(index) for index in np.argwhere(pattern).tolist() if index[0] <= index[-1]]
