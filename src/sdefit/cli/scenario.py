"""What a forecast starts from: `--x0`, `--times` and `--control`, as numbers or from files."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdefit.arrays import Array, as_floats, as_times
from sdefit.cli.arguments import NO_LAYOUT, Layout, numbers
from sdefit.cli.outputs import TABLE_SUFFIXES, check_output
from sdefit.data.controls import Constant, Control, as_control
from sdefit.data.experiment import Experiment, Names
from sdefit.limits import MAX_SIMULATED_VALUES
from sdefit.model.learned import LearnedSDE

_DEFAULT_TIMES = 101


@dataclass(frozen=True, eq=False)
class Start:
    """Initial states (Q, n), and the paths or snapshots that they come from, if any."""

    states: Array
    runs: list[Experiment]


def files_among(*values: str | None) -> list[Path]:
    """The arguments that name a file, to be kept safe from the output."""
    return [Path(value) for value in values if value is not None and numbers(value) is None]


def read_start(
    text: str, model: LearnedSDE, layout: Layout, select: str | None, *, with_control: bool
) -> Start:
    """`--x0`: one state, or the states at the first time of a table's experiment."""
    if (values := _one_each(text, "--x0", model.names.state)) is not None:
        return Start(values[None], [])
    runs = layout.read(Path(text), like=model, **({} if with_control else {"control": []}))
    label = _chosen((run.label for run in runs), select, "--x0")
    runs = [part for run in runs if run.label == label and (part := _from_first_observation(run))]
    if not runs:
        raise ValueError(f"--x0 {text} has no row with a value for every state; give the state as numbers")
    earliest = min(run.times[0] for run in runs)
    runs = [run for run in runs if run.times[0] == earliest]
    return Start(np.vstack([run.states[:, 0] if run.tracked else run.samples[0] for run in runs]), runs)


def _from_first_observation(run: Experiment) -> Experiment | None:
    """From the first time at which a path has every state, those paths that do."""
    if not run.tracked:
        return run
    complete = np.asarray(~np.isnan(run.states).any(2))
    if not complete.any():
        return None
    first = int(complete.any(0).argmax())
    paths = np.flatnonzero(complete[:, first])
    return Experiment(run.times[first:], run.states[paths, first:], run.control.for_paths(paths), run.names)


def read_control(
    text: str | None, model: LearnedSDE, layout: Layout, select: str | None, start: Start
) -> tuple[Control, Array | None]:
    """`--control`, or else the control of the table behind `--x0`; and the times of a control's own table."""
    names = model.names
    if text is None:
        return _control_of(start, names), None
    if not names.control:
        raise ValueError("the model has no control; leave out --control")
    if (values := _one_each(text, "--control", names.control, broadcast=True)) is not None:
        return Constant(values), None
    from sdefit.data.tables.loading import read_controls
    from sdefit.data.tables.options import Options

    controls = read_controls(Path(text), Options.checked(**layout.keywords(), like=model))
    return controls[_chosen(controls, select, "--control")]


def _control_of(start: Start, names: Names) -> Control:
    if not names.control:
        return as_control(None)
    if not start.runs:
        raise ValueError(
            f"give --control: a value for each of {', '.join(names.control)}, or a table of them"
        )
    first, *others = (run.control for run in start.runs)
    for other in others:
        if not (
            isinstance(first, Constant) and isinstance(other, Constant) and (first.value == other.value).all()
        ):
            raise ValueError(
                "the paths in the --x0 table have times and controls of their own; give --control"
            )
    return first


def read_times(text: str | None, model: LearnedSDE, start: Start, logged: Array | None = None) -> Array:
    """`--times`, or else the times of the control's table, of `--x0`'s, or across the training data."""
    if text is not None:
        return parse_times(text, model.names)
    if logged is not None and len(logged) > 1:
        begin = start.runs[0].times[0] if start.runs else logged[0]
        # A control that was logged from before the first observation takes over at that observation.
        return np.union1d(begin, logged[logged > begin]) if logged[0] < begin < logged[-1] else logged
    if start.runs and len(longest := max((run.times for run in start.runs), key=len)) > 1:
        return longest
    first, last = float(model.domain.low[0]), float(model.domain.high[0])
    begin = start.runs[0].times[0] if start.runs else first
    return np.linspace(begin, begin + last - first, _DEFAULT_TIMES)


def parse_times(text: str, names: Names) -> Array:
    """`START:STOP:STEP`, which includes STOP, or a list. With `..` for `:`, the ends may be timestamps."""
    parts = text.split("..") if ".." in text else text.split(":")
    if len(parts) != 3 or (".." not in text and numbers(",".join(parts)) is None):
        times = as_times([_time(item, text, names) for item in text.split(",")], "--times")
        if len(times) < 2:
            raise ValueError("--times needs a start and at least one later time, as in 0,10 or 0:10:0.1")
        return times
    begin, end, step = as_floats([_time(part, text, names) for part in parts], "--times").tolist()
    if not (step > 0 and end > begin):
        raise ValueError(f"--times {text} must be START:STOP:STEP, with STOP after START and a positive STEP")
    if (end - begin) / step > MAX_SIMULATED_VALUES / 10:
        raise ValueError(f"--times {text} asks for too many times; a longer STEP is just as accurate")
    inner = begin + step * np.arange(1, math.ceil((end - begin) / step - 1e-6))
    return as_times([begin, *np.round(inner, 12 - math.floor(math.log10(step))), end], "--times")


def _time(item: str, text: str, names: Names) -> float:
    if values := numbers(item):
        return values[0]
    import polars as pl

    from sdefit.data.tables.timestamps import Clock, parse_timestamps

    clock, stamp = Clock.of(names), parse_timestamps(pl.Series([item]), None)
    if clock is None or stamp.null_count():
        stamps = f"; times are {names.time_unit} from {names.time_origin}, or ISO timestamps" if clock else ""
        raise ValueError(f"--times must be START:STOP:STEP or a list such as 0,1,5, not {text!r}{stamps}")
    if bool(stamp[0].tzinfo) != clock.zoned:
        raise ValueError(f"--times must give its time zone, or none, as the model's {names.time_origin} does")
    return float(clock.times(stamp.to_physical().to_numpy())[0])


def _one_each(text: str, flag: str, names: tuple[str, ...], *, broadcast: bool = False) -> Array | None:
    """A number for each of `names`, or None where `text` names a file."""
    values = numbers(text)
    if values is None and text and Path(text).exists():
        return None
    if values is None or len(values) not in (len(names), 1 if broadcast else len(names)):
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


def check_files(model: Path, x0: str, output: Path | None, select: str | None, layout: Layout) -> None:
    """For the commands that choose a control: refuse a bad output, or table options with no table."""
    tables = files_among(x0)
    if output:
        check_output(output, [model, *tables], TABLE_SUFFIXES)
    if not tables and (select or layout != NO_LAYOUT):
        raise ValueError("the options for columns and files need a table for --x0")
