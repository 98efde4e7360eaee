"""A record in standard units, whose controls can be delayed by any time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array, evenly
from sdefit.data.domain import TIME, Domain
from sdefit.data.experiment import Experiment
from sdefit.data.readings import Readings

_STRETCH = 1500  # rows in a piece of a record that is too long to use whole
_SMOOTH = 0.1  # how far a state may move, in standard deviations, between the rows that thinning leaves
_HELD_OUT_BLOCKS, _HISTORY = 5, 30  # and the rows from which a forecast finds its start


@dataclass(frozen=True, eq=False)
class Log:
    """Paths on one clock, which counts in `step`s and leaves room before each path for its past.

    Attributes
    ----------
    clock, durations, ages, times : (K,)
        A duration of zero starts a stretch. `ages` count from the start of the path.
        `times` are the data's own, standardised.
    values : (K, n), the standardised readings, or NaN
    knots, areas : (J,) and (d, J), the integral of each standardised control along the clock
    fold : which of two quarters of the record is held out
    """

    step: float
    clock: Array
    durations: Array
    ages: Array
    times: Array
    values: Array
    knots: Array
    areas: Array
    fold: int = 0

    @classmethod
    def of(cls, runs: Sequence[Experiment], domain: Domain, step: float) -> "Log":
        """`step` is the usual time between readings."""
        # Quarter steps follow a control that is interpolated between its values.
        readings = Readings.join([Readings.of(run, step / 3.9) for run in runs])
        z = readings.inputs(readings.interpolated(domain.mean[domain.states]))
        durations = readings.durations / step
        spans = np.where(durations > 0, durations, max(np.ptp(run.times) for run in runs) / step + 1)
        knots = np.cumulative_sum(spans, include_initial=True)
        controls = domain.standardise(z)[domain.controls]
        areas = np.cumulative_sum(controls * spans, axis=1, include_initial=True)
        values = (readings.values - domain.mean[domain.states]) / domain.scale[domain.states]
        times = (readings.times - domain.mean[TIME]) / domain.scale[TIME]
        ages = knots[1:] - knots[1:][durations == 0][readings.paths - 1]
        whole = cls(step, knots[1:], durations, ages, times, values, knots, areas)
        return whole.at(np.flatnonzero(~np.isnan(values).all(1)))

    def __len__(self) -> int:
        return len(self.clock)

    @cached_property
    def stretches(self) -> Array:
        """The number of each node's stretch."""
        return np.cumsum(self.durations == 0)

    @cached_property
    def count(self) -> int:
        return int(np.isfinite(self.values).sum())

    def controls(self, delays: Array, start: Array | None = None, end: Array | None = None) -> Array:
        """The mean (d, K) of each control as it acts, over each step or from `start` to `end`."""
        if start is None or end is None:
            start, end = self.clock - np.where(self.durations > 0, self.durations, 1), self.clock
        rises = [
            np.interp(end - delay, self.knots, area) - np.interp(start - delay, self.knots, area)
            for delay, area in zip(delays, self.areas, strict=True)
        ]
        return np.asarray(np.reshape(rises, (len(delays), len(end))) / (end - start))

    def tilts(self, delays: Array) -> Array:
        """The mean (d, K) of each control times the time from its step's middle: whether it came late."""
        lengths, spans = np.where(self.durations > 0, self.durations, 1), np.diff(self.knots)
        tilts = np.empty((len(delays), len(self)))
        for tilt, delay, area in zip(tilts, delays, self.areas, strict=True):
            ends = np.stack([self.clock - lengths, self.clock]) - delay
            knot, at_ends = np.searchsorted(self.knots, ends).clip(1) - 1, np.interp(ends, self.knots, area)
            volumes = np.cumulative_sum(spans * (area[:-1] + area[1:]) / 2, include_initial=True)[knot]
            volumes += (ends - self.knots[knot]) * (area[knot] + at_ends) / 2
            tilt[:] = at_ends.mean(0) - (volumes[1] - volumes[0]) / lengths
        return tilts

    def unlogged(self, delays: Array) -> Array:
        """The share (d, K) of each step in which a control acts that was set before the path began."""
        return np.asarray(np.clip(1 + (delays[:, None] - self.ages) / self.durations.clip(1e-9), 0, 1))

    def at(self, nodes: Array, cuts: Array | bool = False) -> "Log":
        """Some of the nodes. A new stretch starts at each of them that is among the `cuts`."""
        follows = (np.diff(self.stretches[nodes], prepend=0) == 0) & ~np.asarray(cuts)
        clock = self.clock[nodes]
        durations = np.diff(clock, prepend=0) * follows
        return replace(
            self,
            clock=clock,
            durations=durations,
            ages=self.ages[nodes],
            times=self.times[nodes],
            values=self.values[nodes],
        )

    def within(self, rows: int) -> "Log":
        """At most about `rows` nodes: every few of a smooth record, and then some stretches of those."""
        log, stride = self, -(-len(self) // rows)
        while stride > 1 and self._change(stride) - self._change(1) > _SMOOTH**2:
            stride //= 2
        if stride > 1 and not np.isnan(self.values).any():
            log = self.at(np.arange(0, len(self), stride))
        if len(log) <= rows:
            return log
        firsts = evenly(range(0, len(log), _STRETCH), max(rows // _STRETCH, 1))
        nodes = np.concatenate([np.arange(first, min(first + _STRETCH, len(log))) for first in firsts])
        return log.at(nodes, np.diff(nodes, prepend=-2) > 1)

    def refined(self, longest: float) -> "Log":
        """With more nodes, so that few steps are longer than `longest`."""
        counts = np.clip(np.ceil(self.durations / longest), 1, 8).astype(int)
        nodes = np.repeat(np.arange(len(self)), counts)
        back = (np.cumsum(counts)[nodes] - 1 - np.arange(len(nodes))) / counts[nodes]
        return replace(
            self,
            clock=self.clock[nodes] - back * self.durations[nodes],
            durations=(self.durations / counts)[nodes],
            ages=self.ages[nodes] - back * self.durations[nodes],
            times=self.times[nodes] - back * (np.diff(self.times, prepend=0) * (self.durations > 0))[nodes],
            values=np.where(back[:, None] > 0, np.nan, self.values[nodes]),
        )

    @cached_property
    def held_out(self) -> Array:
        """A mask (K, 1) of a quarter of the record, in blocks, but never at the start of a stretch."""
        first = np.flatnonzero(self.durations == 0)
        lengths = np.diff(first, append=len(self))[self.stretches - 1]
        blocks = np.ceil(_HELD_OUT_BLOCKS * lengths / len(self))
        places = (np.arange(len(self)) - first[self.stretches - 1]) / lengths
        return np.asarray((np.floor(4 * places * blocks) % 4 == 3 - 2 * self.fold)[:, None])

    @cached_property
    def restarted(self) -> tuple["Log", Array]:
        """The log, cut anew a short history before each held-out block; and a mask (K, 1) of the rest."""
        rows = np.cumsum(~np.isnan(self.values).all(1))
        begins = np.flatnonzero(np.diff(self.held_out[:, 0].astype(int), prepend=0) > 0)
        cuts = np.searchsorted(rows, rows[begins] - _HISTORY)
        cuts = cuts[self.stretches[cuts] == self.stretches[begins]]
        log = self.at(np.arange(len(self)), np.isin(np.arange(len(self)), cuts))
        since = rows - rows[log.durations == 0][log.stretches - 1]
        return log, np.asarray((since >= _HISTORY)[:, None] | self.held_out)

    def without(self, mask: Array) -> "Log":
        return replace(self, values=np.where(mask, np.nan, self.values))

    def _change(self, lag: int) -> float:
        """The largest mean square change of a reading over `lag` nodes."""
        same = self.stretches[lag:] == self.stretches[:-lag]
        squares = np.nan_to_num((self.values[lag:] - self.values[:-lag])[same] ** 2)
        return float(squares.mean(0).max()) if same.mean() > 0.9 else np.inf
