"""Cutting tracked paths into steps, a bounded part at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import check_can_read_files, slices
from sdefit.data.controls import Control, OpenLoop, Sampled, TimeFunction
from sdefit.data.domain import TIME, stack_inputs
from sdefit.data.experiment import Experiment
from sdefit.data.shards import Shard
from sdefit.estimators.glitches import spikes

PART_ROWS = 1 << 17
INTERLEAVED = 8
_PAUSES = 0.01  # the share of long steps from which they are a plan, and no accident


@dataclass(frozen=True, eq=False)
class Steps:
    """Inputs (D, P) at both ends of steps, with the control that acted during each.

    `before` is the start of the previous step on the same path, or a copy of `start` on a first step.
    `opening` (d, P) is the control as the step began. `is_last` (1, P) marks the steps that no other follows.
    """

    before: Any
    start: Any
    end: Any
    opening: Any
    is_last: Any

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.before, self.start, self.end, self.opening, self.is_last

    def __len__(self) -> int:
        return int(self.start.shape[1])

    def __getitem__(self, which: Array | slice) -> "Steps":
        # Indexing by an array gives columns that are contiguous, and every later pass runs along rows.
        chosen = (z[:, which] for z in self._arrays)
        return Steps(*(chosen if isinstance(which, slice) else map(np.ascontiguousarray, chosen)))

    def on(self, xp: Any) -> "Steps":
        return Steps(*map(xp.asarray, self._arrays))

    @property
    def durations(self) -> Any:
        return self.end[TIME, :] - self.start[TIME, :]

    @property
    def has_previous(self) -> Any:
        return self.before[TIME, :] < self.start[TIME, :]

    @cached_property
    def places(self) -> Array:
        """For steps in path order, how many steps of the same path come directly before each."""
        follows = self.has_previous & np.append(False, self.start[TIME, 1:] == self.end[TIME, :-1])
        order = np.arange(len(self))
        return np.asarray(order - np.maximum.accumulate(np.where(follows, 0, order)))

    @classmethod
    def join(cls, many: Sequence["Steps"]) -> "Steps":
        if len(many) == 1:
            return many[0]
        return cls(*map(np.hstack, zip(*(steps._arrays for steps in many), strict=True)))


@dataclass(frozen=True)
class Pace:
    """The usual duration of a step, and the duration from which a step is rather a gap in the record."""

    typical: float
    gap: float

    @classmethod
    def of(cls, steps: Steps, n_states: int, slowest: float) -> "Pace":
        """`slowest` is the usual step of the experiment that was sampled least often."""
        typical, long = np.quantile(steps.durations, [0.5, 0.8]).tolist()
        gap = 4 * max(long, slowest)
        pauses, states = steps[np.flatnonzero(steps.durations > gap)], slice(1, 1 + n_states)
        # Between bursts of readings, the pauses hold most of what there is to learn about the drift.
        if (
            len(pauses) > max(_PAUSES * len(steps), 30)
            and pauses.durations.sum() > 0.8 * steps.durations.sum()
        ):
            moves = np.mean((pauses.end - pauses.start)[states] ** 2, axis=1)
            if (moves <= 0.6 * steps.start[states].var(1)).all():
                gap = 4 * float(np.median(pauses.durations))
        return cls(typical, gap)

    def trust(self, durations: Any) -> Any:
        """A weight that fades on gaps, where the time rule fails."""
        square = (durations / self.gap) * (durations / self.gap)
        return 1 / (1 + square * square * square * square)


@dataclass(frozen=True, eq=False)
class Stretch:
    """Some paths over some times. If `continues`, its first step belongs to the stretch before."""

    run: Experiment
    continues: bool

    @property
    def rows(self) -> int:
        return int(self.run.states.shape[0] * self.run.states.shape[1])

    @cached_property
    def glitches(self) -> tuple[Array, Array]:
        return spikes(self.run.states)

    def thinned(self, stride: int) -> list["Stretch"]:
        """Several interleaved records, each of every `stride`-th reading."""
        if stride == 1:
            return [self]
        rows = (slice(first, None, stride) for first in range(0, stride, stride // min(stride, INTERLEAVED)))
        runs = (replace(self.run, times=self.run.times[r], observations=self.run.states[:, r]) for r in rows)
        return [Stretch(run, continues=False) for run in runs if len(run.times) > 1]

    def steps(self, pick: Callable[[int], Array] | None = None) -> tuple[Steps, int]:
        """Steps between consecutive complete observations (those that `pick(count)` lists), and the count."""
        times, states = self.run.times, self.run.states
        flat = states.reshape(-1, states.shape[2])
        usable = ~np.isnan(flat @ np.ones(states.shape[2]))
        usable.reshape(states.shape[:2])[self.glitches] = False
        seen = np.flatnonzero(usable)
        path = seen // len(times)
        column = seen - path * len(times)
        follows = np.append(False, path[1:] == path[:-1])
        last = np.flatnonzero(follows & (column > self.continues))
        count = len(last)
        last = last[pick(count)] if pick else last
        nothing = (np.empty((self.run.n_controls, 0)),) * 3
        starts, ends, openings = self._controls(path, column, follows) if count else nothing
        previous = last - follows[last - 1]

        def inputs(observation: Array, controls: Array, step: Array) -> Array:
            x = flat.take(seen[observation], axis=0).T
            return np.asarray(stack_inputs(times[column[observation]], x, controls.take(step, axis=1)))

        before, start = inputs(previous - 1, starts, previous), inputs(last - 1, starts, last)
        is_last = ~np.append(follows, False)[None, last + 1]
        return Steps(before, start, inputs(last, ends, last), openings.take(last, axis=1), is_last), count

    def _controls(self, path: Array, column: Array, follows: Array) -> tuple[Array, ...]:
        """The control (d, observations) at the start, end and opening of the step to each observation."""
        control, times = self.run.control, self.run.times
        if not self.run.n_controls:
            return (np.empty((0, len(path))),) * 3
        record = path * len(times) if control.n_paths or not isinstance(control, OpenLoop) else 0
        here = record + column
        there = np.where(follows, np.roll(here, 1), here)
        # A value that may answer to the state is taken at each end: a mean would carry the step's noise.
        if not isinstance(control, OpenLoop):
            values = np.zeros((*self.run.states.shape[:2], self.run.n_controls))
            for i, (t, x) in enumerate(zip(times.tolist(), self.run.states.swapaxes(0, 1), strict=True)):
                if (complete := ~np.isnan(x).any(1)).any():
                    values[complete, i] = control.at(t, x[complete])
        elif (
            isinstance(control, Sampled)
            and control.hold == "linear"
            and np.isin(control.breaks(times), times).all()
        ):
            values = control.series(times)
        else:
            means = control.step_means(times)
            held = (
                np.concatenate([means[:, :1], means], axis=1).reshape(-1, means.shape[2]).take(here, axis=0)
            )
            if (gaps := np.flatnonzero(here - there > 1)).size:
                areas = np.cumulative_sum(means * np.diff(times)[:, None], axis=1, include_initial=True)
                areas, spans = (
                    areas.reshape(-1, means.shape[2]),
                    times[column[gaps]] - times[column[gaps - 1]],
                )
                held[gaps] = (areas[here[gaps]] - areas[there[gaps]]) / spans[:, None]
            # One record that steers several paths cannot be answering to any of them.
            if not (isinstance(control, Sampled) and (control.n_paths or 1) == len(self.run.states)):
                return held.T, held.T, held.T
            return held.T, held.T, control.series(times).reshape(-1, means.shape[2]).take(there, axis=0).T
        values = values.reshape(-1, values.shape[2])
        return (first := values[there].T), values[here].T, first


Part: TypeAlias = Shard | list[Stretch]


def cut_into_parts(sources: Sequence[Experiment | Shard]) -> list[Part]:
    """Units of work of a similar size: long records are cut, and small experiments go together."""
    parts: list[Part] = [source for source in sources if isinstance(source, Shard)]
    group: list[Stretch] = []
    rows = 0
    for run in sources:
        for stretch in () if isinstance(run, Shard) else _stretches(run):
            if not group or rows + stretch.rows > PART_ROWS:
                group, rows = [], 0
                parts.append(group)
            group.append(stretch)
            rows += stretch.rows
    return parts


def groups_in(part: Part, stride: int) -> list[list[Stretch]]:
    """The part's stretches, in groups that are small enough to expand into steps at once."""
    if isinstance(part, Shard):
        check_can_read_files()
    groups = cut_into_parts(part.load()) if isinstance(part, Shard) else [part]
    thinned = (
        [t for stretch in g for t in stretch.thinned(stride)] for g in groups if not isinstance(g, Shard)
    )
    return [group for group in thinned if group]


def _stretches(run: Experiment) -> Iterator[Stretch]:
    n_paths, n_times, _ = run.states.shape
    if isinstance(run.control, TimeFunction) and min(n_paths, n_times) > 1:
        # Steps need only its means, and a user's function is too slow to call for each stretch and pass.
        run = replace(run, control=Sampled(run.times, run.control.step_means(run.times)[0]))
    if n_paths * n_times <= PART_ROWS:
        yield Stretch(run, continues=False)
        return
    for span in slices(n_times - 1, PART_ROWS):
        first = max(span.start - 1, 0)
        times = run.times[first : span.stop + 1]
        control = _during(run.control, times)
        for paths in (
            slices(n_paths, PART_ROWS // len(times)) if len(times) < PART_ROWS else slices(n_paths, 1)
        ):
            states = run.states[paths, first : span.stop + 1]
            piece = replace(run, times=times, observations=states, control=control.for_paths(paths))
            yield Stretch(piece, continues=span.start > 0)


def _during(control: Control, times: Array) -> Control:
    """The control without the parts of its record that `times` do not need: a stretch may be sent away."""
    if not isinstance(control, Sampled):
        return control
    first, last = np.searchsorted(control.times, times[[0, -1]])
    rows = slice(max(first - 2, 0), last + 2)
    return Sampled(control.times[rows], control.values[..., rows, :], control.hold)
