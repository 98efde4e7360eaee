"""What a forecast starts from: `--x0` or `--history`, `--times` and `--control`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sdefit.cli.arguments import NO_LAYOUT, Start
from sdefit.cli.outputs import TABLE_SUFFIXES, check_output
from sdefit.cli.terminal import say
from sdefit.cli.values import numbers, parse_times
from sdefit.compute.arrays import Array, as_floats
from sdefit.data.controls import Constant, Control, as_control
from sdefit.data.domain import TIME
from sdefit.data.experiment import Experiment, check_same_system
from sdefit.model.learned import LearnedSDE

_DEFAULT_TIMES = 101


@dataclass(frozen=True, eq=False)
class Scenario:
    """The options as they were typed. Those for tables apply to each table."""

    model: LearnedSDE
    start: Start
    times: str | None
    control: str | None = None

    def __post_init__(self) -> None:
        if (self.start.x0 is None) == (self.start.history is None):
            raise ValueError(
                "give either --x0, a state or a table of them, or --history, a log to go on from"
            )

    def describe(self) -> None:
        """Say what the model has that the tables do not show."""
        for line in (lines := self.model.record.unseen(self.model.names)):
            say(line)
        if lines and self.start.history is None:
            say("What came before the start is assumed; give a log with --history to use the real past.")

    def check_files(self, model_file: Path, output: Path | None) -> None:
        """Refuse a bad output, or options for tables where there is no table."""
        named = [Path(text) for text in (self.start.x0, self.control) if text and numbers(text) is None]
        named += [self.start.history] if self.start.history else []
        if output:
            check_output(output, [model_file, *filter(os.path.exists, named)], TABLE_SUFFIXES)
        if not named and (self.start.select or self.start.layout != NO_LAYOUT):
            raise ValueError("the options for columns and files need a table, as for --x0; leave them out")

    def without_control(self) -> tuple[Array | Experiment, Array]:
        """The initial states (Q, n) or the history, and the times, for a command that chooses the control."""
        states, times, _ = self._start(None, read_control=False)
        return states, times

    def with_control(self) -> tuple[Array | Experiment, Array, Control]:
        """The start, the times, and `--control` or else the control of the start's table."""
        control, logged = self._given_control()
        states, times, runs = self._start(logged, read_control=control is None)
        return states, times, control or self._control_of(runs, times)

    def _start(
        self, logged: Array | None, *, read_control: bool
    ) -> tuple[Array | Experiment, Array, list[Experiment]]:
        """Times are `--times`, or else those `logged` with the control, of `--x0`, or of the training."""
        names, domain = self.model.names, self.model.domain
        times = logged if self.times is None else parse_times(self.times, names)
        if self.start.x0 is None:
            return self._from_history(times)
        whole = self.model.full.names.state
        given = whole if len(numbers(self.start.x0) or ()) == len(whole) else names.state
        if (state := _one_each(self.start.x0, "--x0", given)) is not None:
            states, runs, begin = state[None], [], domain.low[TIME] if times is None else times[0]
        else:
            table = self._read(Path(self.start.x0), "--x0", read_control)
            runs = _from_observation(table, -np.inf if times is None else times[0])
            states = np.vstack([run.states[:, 0] if run.tracked else run.samples[0] for run in runs])
            begin = runs[0].times[0]
        if times is None:
            times = max((run.times for run in runs), key=len, default=np.empty(0))
            if len(times) < 2:
                times = np.linspace(begin, begin + domain.high[TIME] - domain.low[TIME], _DEFAULT_TIMES)
        elif self.times is None and times[0] < begin < times[-1]:
            times = np.union1d(begin, times[times > begin])  # the log takes over at the first observation
        return states, times, runs

    def _from_history(self, times: Array | None) -> tuple[Experiment, Array, list[Experiment]]:
        """The log up to the first of `--times`, or else the whole of it."""
        assert self.start.history
        log, *others = self._read(self.start.history, "--history", True)
        if others or not log.tracked:
            raise ValueError("--history must be one record, or tracked paths that share their times")
        first, end = log.times[[0, -1]]
        if times is None:
            times = np.linspace(end, end + (end - first), _DEFAULT_TIMES)
        elif self.times is None and times[0] < end < times[-1]:
            times = np.union1d(end, times[times > end])
        rounding = 1e-9 * (times[-1] - first)
        if not first - rounding <= times[0] <= end + rounding:
            raise ValueError(
                f"--history runs from {first:.10g} to {end:.10g}, so --times must start in that span, "
                f"not at {times[0]:.10g}"
            )
        rows = int(np.searchsorted(log.times, times[0] - rounding))
        last = log.states[:, rows : rows + 1] * (1 if log.times[rows] <= times[0] + rounding else np.nan)
        readings = np.concatenate([log.states[:, :rows], last], axis=1)
        return replace(log, times=np.append(log.times[:rows], times[0]), observations=readings), times, [log]

    def _read(self, table: Path, flag: str, read_control: bool) -> list[Experiment]:
        names = self.model.names if read_control else replace(self.model.names, control=())
        runs = self.start.layout.read(table, like=names)
        check_same_system(names, runs[0].names, f"{flag} {table}")
        label = _chosen((run.label for run in runs), self.start.select, flag)
        return [run for run in runs if run.label == label]

    def _given_control(self) -> tuple[Control | None, Array | None]:
        """`--control`, and the times of its table if that has several."""
        names = self.model.names.control
        if self.control is None:
            return (None if names else as_control(None)), None
        if not names:
            raise ValueError("the model has no control; leave out --control")
        if (values := _one_each(self.control, "--control", names, broadcast=True)) is not None:
            return Constant(values), None
        from sdefit.data.tables.loading import read_controls

        controls = read_controls(Path(self.control), like=self.model, **self.start.layout.keywords())
        control, times = controls[_chosen(controls, self.start.select, "--control")]
        return control, times if len(times) > 1 else None

    def _control_of(self, runs: list[Experiment], times: Array) -> Control:
        if not runs or (self.start.history and times[-1] - runs[0].times[-1] > 1e-9 * np.ptp(times)):
            names = ", ".join(self.model.names.control)
            raise ValueError(f"give --control: a value for each of {names}, or a table of them")
        values = {tuple(run.control.value) if isinstance(run.control, Constant) else run for run in runs}
        if len(values) > 1:
            raise ValueError(
                "the paths in the --x0 table have times and controls of their own; give --control"
            )
        return runs[0].control


def _from_observation(runs: list[Experiment], start: float) -> list[Experiment]:
    """The data from the last complete observation up to `start`, or from the first if that is later."""
    seen = np.unique(np.concatenate([run.times[_complete(run).any(0)] for run in runs]))
    if not seen.size:
        raise ValueError("the --x0 table has no row with a value for every state; give the state as numbers")
    rounding = 1e-9 * np.ptp(seen)
    begin = seen[max(np.searchsorted(seen, start + rounding, side="right") - 1, 0)]
    parts = []
    for run in runs:
        row = int(np.searchsorted(run.times, begin))
        if begin in run.times and (paths := np.flatnonzero(_complete(run)[:, row])).size:
            rest = run.states[paths, row:] if run.tracked else run.observations[row:]
            parts.append(Experiment(run.times[row:], rest, run.control.for_paths(paths), run.names))
    return parts


def _complete(run: Experiment) -> Array:
    """Whether each path has every state at each time. Snapshots count as one path that has."""
    return np.asarray(~np.isnan(run.states).any(2)) if run.tracked else np.ones((1, len(run.times)), bool)


def _one_each(text: str, flag: str, names: tuple[str, ...], *, broadcast: bool = False) -> Array | None:
    """A number for each of `names`, or None where `text` names a file."""
    values = numbers(text)
    if values is None and os.path.exists(text):
        return None
    if values is None or not (len(values) == len(names) or (broadcast and len(values) == 1)):
        raise ValueError(
            f"{flag} must be a number for each of {', '.join(names)}, with commas between, "
            f"or a file that exists; not {text!r}"
        )
    return np.full(len(names), as_floats(values, flag))


def _chosen(labels: Iterable[str], select: str | None, flag: str) -> str:
    """The label of the only experiment, or of the one whose file or value is `select`."""
    known = list(dict.fromkeys(labels))
    if len(known) == 1 and (select is None or "=" not in known[0]):
        return known[0]
    values = [label.rpartition("=")[2] for label in known]
    found = [label for label, value in zip(known, values, strict=True) if select in (label, value)]
    if not found and select and (wanted := numbers(select)):
        found = [label for label, value in zip(known, values, strict=True) if numbers(value) == wanted]
    if len(found) != 1:
        choices = values if len(set(values)) == len(values) else known
        listing = ", ".join(choices[:30]) + ", ..." * (len(choices) > 30)
        raise ValueError(f"choose one experiment of the {flag} table with --select: {listing}")
    return found[0]
