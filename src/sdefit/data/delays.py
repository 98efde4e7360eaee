"""Controls as they act: each channel after its own delay."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import Constant, Control, Feedback, OpenLoop, Sampled, snap
from sdefit.data.experiment import Experiment
from sdefit.data.readings import Readings, at_each_time


@dataclass(frozen=True, eq=False)
class Delayed(OpenLoop):
    """Channel j at `t − delays[j]`: of `control` from `start` on, and of `past` back to `since`."""

    control: OpenLoop
    delays: Array
    past: OpenLoop
    since: float
    start: float

    @property
    def n_paths(self) -> int | None:
        return self.control.n_paths or self.past.n_paths

    def for_paths(self, paths: Array | slice) -> "Delayed":
        return replace(self, control=self.control.for_paths(paths), past=self.past.for_paths(paths))

    def series(self, times: Array) -> Array:
        values = np.empty((self.n_paths or 1, len(times), len(self.delays)))
        for j, sent in enumerate(times - self.delays[:, None]):
            for source, rows in ((self.past, sent < self.start), (self.control, sent >= self.start)):
                if rows.any():
                    values[:, rows, j] = source.series(np.maximum(sent[rows], self.since))[:, :, j]
        return values

    def breaks(self, times: Array) -> Array:
        first, last = max(self.since, times[0] - self.delays.max()), times[-1] - self.delays.min()
        spans = (self.past, first, self.start), (self.control, max(first, self.start), last)
        sent = [np.append(a, source.breaks(np.array([a, b]))) if a < b else [a] for source, a, b in spans]
        slack = 1e-9 * float(times[-1] - times[0]) + 4 * float(np.spacing(abs(times[-1])))
        felt = snap(np.add.outer(np.concatenate(sent), self.delays).ravel(), times, slack)
        return np.asarray(felt[(felt > times[0]) & (felt < times[-1])])


@dataclass(frozen=True, eq=False)
class DelayedFeedback(Feedback):
    """A law whose values act late, and `before` until they do.

    It remembers what it answered, so it serves one batch of paths, which must ask in the order of time.
    """

    before: Delayed = field(kw_only=True)
    _times: list[float] = field(default_factory=list, init=False)
    _values: list[Array] = field(default_factory=list, init=False)

    @property
    def n_paths(self) -> int | None:
        return self.before.n_paths

    def for_paths(self, paths: Array | slice) -> "DelayedFeedback":
        return DelayedFeedback(self.function, before=self.before.for_paths(paths))

    def breaks(self, times: Array) -> Array:
        return self.before.breaks(times)

    def at(self, t: float, x: Array) -> Array:
        times, values, delays = self._times, self._values, self.before.delays
        retried = bisect_left(times, t)  # a step that was rejected is taken again
        times[retried:], values[retried:] = [t], [super().at(t, x).copy()]
        if len(times) > 2:
            old = max(bisect_left(times, times[-3] - delays.max()) - 1, 0)
            del times[:old], values[:old]
        acting = np.empty((len(x), len(delays)))
        for j, sent in enumerate((t - delays).tolist()):
            if sent < self.before.start:
                acting[:, j] = self.before.at(t, x)[:, j]
            elif (k := bisect_left(times, sent)) == 0:
                acting[:, j] = values[0][:, j]
            else:
                share = (sent - times[k - 1]) / (times[k] - times[k - 1])
                acting[:, j] = (1 - share) * values[k - 1][:, j] + share * values[k][:, j]
        return acting


def delayed(control: Control, delays: Array, times: Array, x: Array, past: Experiment | None) -> Control:
    """`control` as it acts over `times` on paths that start at `x` (P, n).

    Earlier values come from `past`, or else from a `Sampled` control's own record. The first one has held.
    """
    start = float(times[0])
    if not delays.any() or (past is None and isinstance(control, Constant)):
        return control
    if past is not None:
        earlier, since = _as_sent(past), float(past.times[0])
    elif isinstance(control, OpenLoop):
        earlier, since = control, start
    else:
        first = control.at(start, x)
        earlier, since = Sampled([start], first[:, None] if len(first) > 1 else first), start
    since = float(earlier.times[0]) if isinstance(earlier, Sampled) else since
    if isinstance(control, Feedback):
        before = Delayed(Constant(0 * delays), delays, earlier, since, start)
        return DelayedFeedback(control.function, before=before)
    assert isinstance(control, OpenLoop)
    return Delayed(control, delays, earlier, since, start)


def as_record(control: Control, times: Array) -> Control:
    """A delayed control that only ever jumps, as a record over `times`, which simulates faster."""
    if not (isinstance(control, Delayed) and len(times) > 1 and _holds(control.control, control.past)):
        return control
    edges = np.union1d(times[[0, -1]], control.breaks(times))
    values = control.series((edges[:-1] + edges[1:]) / 2)
    return Sampled(edges, values if control.n_paths else values[0])


def acting_along(run: Experiment, delays: Array) -> Control:
    """The control that acted along recorded paths."""
    return delayed(_as_sent(run), delays, run.times, run.states[:, 0], None) if delays.any() else run.control


def _as_sent(run: Experiment) -> OpenLoop:
    """A law's past values are taken to be those at the readings."""
    if isinstance(run.control, OpenLoop):
        return run.control
    readings = Readings.of(run, trimmed=False)
    values = at_each_time(run.control.at, readings.times, readings.interpolated(np.zeros(run.n_states)))
    return Sampled(run.times, values.reshape(len(run.states), len(run.times), -1), "linear")


def _holds(*controls: Control) -> bool:
    return all(isinstance(u, Constant) or (isinstance(u, Sampled) and u.hold == "previous") for u in controls)
