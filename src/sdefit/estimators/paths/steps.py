"""Cutting tracked paths into steps, a bounded part at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import check_can_read_files, slices
from sdefit.data.controls import Control, Sampled, TimeFunction
from sdefit.data.experiment import Experiment
from sdefit.data.shards import Shard
from sdefit.data.steps import Steps, cut_into_steps, spikes

PART_ROWS = 1 << 17
INTERLEAVED = 8
_PAUSES = 0.01  # the share of long steps from which they are a plan, and no accident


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
        return cut_into_steps(self.run, pick, continues=self.continues, skip=self.glitches)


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
