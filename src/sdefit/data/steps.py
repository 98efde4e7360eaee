"""Tracked paths as steps between consecutive complete readings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import OpenLoop, Sampled
from sdefit.data.domain import TIME, stack_inputs
from sdefit.data.experiment import Experiment
from sdefit.data.readings import at_each_time


@dataclass(frozen=True, eq=False)
class Steps:
    """Inputs (D, P) at both ends of steps, with the control that acted during each."""

    start: Any
    end: Any

    def __len__(self) -> int:
        return int(self.start.shape[1])

    def __getitem__(self, which: Array | slice) -> "Steps":
        # Indexing by an array gives columns that are contiguous, and every later pass runs along rows.
        chosen = (z[:, which] for z in (self.start, self.end))
        return Steps(*(chosen if isinstance(which, slice) else map(np.ascontiguousarray, chosen)))

    def on(self, xp: Any) -> "Steps":
        return Steps(xp.asarray(self.start), xp.asarray(self.end))

    @cached_property
    def durations(self) -> Any:
        return self.end[TIME, :] - self.start[TIME, :]

    @cached_property
    def places(self) -> Array:
        """For steps in path order, how many steps of the same path come directly before each."""
        follows, order = self.start[TIME] == np.roll(self.end[TIME], 1), np.arange(len(self))
        return np.asarray(order - np.maximum.accumulate(np.where(follows, 0, order)))

    @classmethod
    def join(cls, many: Sequence["Steps"]) -> "Steps":
        if len(many) == 1:
            return many[0]
        return cls(np.hstack([steps.start for steps in many]), np.hstack([steps.end for steps in many]))


def cut_into_steps(run: Experiment, pick: Callable[[int], Array] | None = None) -> tuple[Steps, int]:
    """Steps between consecutive complete observations (those that `pick(count)` lists), and the count."""
    flat = run.states.reshape(-1, run.n_states)
    seen = np.flatnonzero(~np.isnan(flat @ np.ones(run.n_states)))
    later = np.flatnonzero(np.diff(seen // len(run.times)) == 0)
    count, later = len(later), later[pick(len(later))] if pick else later
    ends = seen[later], seen[later + 1]
    (path, first), (_, last) = (np.divmod(end, len(run.times)) for end in ends)
    times, states = (run.times[first], run.times[last]), [flat.take(end, axis=0) for end in ends]
    control, record = run.control, path if run.control.n_paths else 0
    if not (len(later) and run.n_controls):
        controls = [np.empty((len(later), run.n_controls))] * 2
    # A value that may answer to the state is taken at each end: a mean would carry the step's noise.
    elif not isinstance(control, OpenLoop):
        controls = [at_each_time(control.at, t, x) for t, x in zip(times, states, strict=True)]
    elif (
        isinstance(control, Sampled)
        and control.hold == "linear"
        and np.isin(control.breaks(run.times), run.times).all()
    ):
        values = control.series(run.times)
        controls = [values[record, first], values[record, last]]
    else:
        means = control.step_means(run.times)
        controls = [means[record, first]] * 2
        if (gaps := last - first > 1).any():
            areas = np.cumulative_sum(means * np.diff(run.times)[:, None], axis=1, include_initial=True)
            across = (areas[record, last] - areas[record, first]) / (times[1] - times[0])[:, None]
            controls[0][gaps] = across[gaps]
    return Steps(*(stack_inputs(t, x.T, u.T) for t, x, u in zip(times, states, controls, strict=True))), count
