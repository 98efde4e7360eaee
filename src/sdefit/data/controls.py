"""Controls: constants, functions of time, recorded values, and state feedback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, accepts, as_floats, as_times, check_choice

Hold: TypeAlias = Literal["previous", "linear"]


class Control:
    """What the simulator and the estimators ask of any control."""

    def at(self, t: float, x: Array) -> Array:
        """Values (P, d) for states `x` (P, n), or (1, d) where all paths share them."""
        raise NotImplementedError

    def breaks(self, times: Array) -> Array:
        """The times strictly inside the span of `times` at which the control jumps or bends."""
        return np.empty(0)

    def check_covers(self, times: Array) -> None:
        """Raise unless the control is defined throughout `times`."""

    @property
    def n_paths(self) -> int | None:
        """How many paths have a record of their own, or None where one control serves all."""
        return None

    def for_paths(self, paths: Array | slice) -> Self:
        """The control of some of the paths."""
        return self


class OpenLoop(Control):
    """A control that does not look at the state."""

    def __call__(self, t: ArrayLike) -> Array:
        """The value (d,) at one time or (M, d) at several; per-path records add a first axis."""
        values = self.series(np.atleast_1d(as_floats(t, "t")))
        values = values if np.ndim(t) else values[:, 0]
        return values if self.n_paths else values[0]

    def series(self, times: Array) -> Array:
        """Values (1 or Q, M, d)."""
        raise NotImplementedError

    def at(self, t: float, x: Array) -> Array:
        return self.series(np.array([t]))[:, 0]

    def step_means(self, times: Array) -> Array:
        """The mean (1 or Q, M − 1, d) over each interval between `times`."""
        edges = np.union1d(times, self.breaks(times))
        middles = self.series((edges[:-1] + edges[1:]) / 2)
        if len(edges) == len(times):
            return middles
        areas = np.add.reduceat(middles * np.diff(edges)[:, None], np.searchsorted(edges, times[:-1]), axis=1)
        return np.asarray(areas / np.diff(times)[:, None])


@dataclass(frozen=True, eq=False)
class Constant(OpenLoop):
    """The same value throughout; with no channels, the absence of a control."""

    value: Array

    def series(self, times: Array) -> Array:
        return np.broadcast_to(self.value, (1, len(times), len(self.value)))

    def at(self, t: float, x: Array) -> Array:
        return self.value[None]


@dataclass(frozen=True, eq=False)
class TimeFunction(OpenLoop):
    """A user's function `u(t) -> (d,)`."""

    function: Callable[[float], ArrayLike]

    def series(self, times: Array) -> Array:
        values = as_floats([self.function(t) for t in times.tolist()], "control(t)", allow_nan=True)  # type: ignore[arg-type]
        if values.ndim > 2:
            raise ValueError(f"control(t) must return a number or shape (d,), not shape {values.shape[1:]}")
        values = values.reshape(1, len(times), values.shape[1] if values.ndim == 2 else 1)
        if np.isnan(values).any():
            t = times[np.isnan(values[0]).any(1)][0]
            raise ValueError(f"control(t) is NaN at t = {t:g}; it must be finite at every time")
        return values

    def breaks(self, times: Array) -> Array:
        return _find_jumps(self.series, times)


class Sampled(OpenLoop):
    """A control recorded at given times.

    Parameters
    ----------
    times : (M,)
    values : (M,), (M, d), or (Q, M, d) for one record per path
        With `hold="previous"`, M − 1 values are enough: the last time only ends the record.
    hold : "previous" or "linear"
        Whether each value acts until the next time, or is interpolated toward the next value.
    """

    def __init__(self, times: ArrayLike, values: ArrayLike, hold: Hold = "previous") -> None:
        check_choice("hold", hold, get_args(Hold))
        self.times, self.hold = as_times(times, "control times"), hold
        array = as_floats(values, "control values")
        self.values = array[:, None] if array.ndim == 1 else array
        count = len(self.times)
        lengths = (count, count - 1) if hold == "previous" and count > 1 else (count,)
        if self.values.ndim not in (2, 3) or self.values.shape[-2] not in lengths:
            raise ValueError(
                f"control values must have one row per time, shape ({' or '.join(map(str, lengths))}, d) "
                f"for hold={hold!r}, but have shape {array.shape}; transpose them if time is the last axis"
            )

    def __repr__(self) -> str:
        span = f"{self.times[0]:g} to {self.times[-1]:g}"
        return f"Sampled(times {span}, values {self.values.shape}, hold={self.hold!r})"

    @property
    def _records(self) -> Array:
        return self.values if self.values.ndim == 3 else self.values[None]

    @property
    def _slack(self) -> float:
        """Times closer than this differ only by rounding."""
        return 1e-12 * float(self.times[-1] - self.times[0]) + 4 * float(np.spacing(abs(self.times[-1])))

    @property
    def n_paths(self) -> int | None:
        return len(self.values) if self.values.ndim == 3 else None

    def for_paths(self, paths: Array | slice) -> Self:
        return type(self)(self.times, self.values[paths], self.hold) if self.n_paths else self

    def series(self, times: Array) -> Array:
        self.check_covers(times)
        records = self._records
        row = np.maximum(np.searchsorted(self.times, times + self._slack, side="right") - 1, 0)
        if self.hold == "previous" or len(self.times) == 1:
            return np.asarray(records[:, np.minimum(row, records.shape[1] - 1)])
        row = np.minimum(row, len(self.times) - 2)
        share = ((times - self.times[row]) / (self.times[row + 1] - self.times[row]))[:, None]
        return np.asarray(records[:, row] * (1 - share) + records[:, row + 1] * share)

    def breaks(self, times: Array) -> Array:
        first, last = np.searchsorted(self.times, [times[0] + self._slack, times[-1] - self._slack])
        rows = np.arange(max(first, 1), min(last, self._records.shape[1]))
        if self.hold == "previous":
            rows = rows[(self._records[:, rows] != self._records[:, rows - 1]).any((0, 2))]
        return snap(self.times[rows], times, self._slack)

    def check_covers(self, times: Array) -> None:
        first, last, slack = times.min(), times.max(), self._slack
        if first < self.times[0] - slack or last > self.times[-1] + slack:
            raise ValueError(
                f"the control is recorded from t = {self.times[0]:.10g} to {self.times[-1]:.10g}, but is "
                f"needed from {first:.10g} to {last:.10g}; extend the control or shorten the times"
            )


@dataclass(frozen=True, eq=False)
class Feedback(Control):
    """A control that depends on the state.

    Parameters
    ----------
    function : `(t, x (P, n)) -> (P, d)`
    jacobian, hessian : optional, `(t, x) -> (P, d, n)` and `(P, d, n, n)`
        Derivatives in `x`. Only the strong form uses them; it takes finite differences otherwise.
    """

    function: Callable[[float, Array], ArrayLike]
    jacobian: Callable[[float, Array], ArrayLike] | None = None
    hessian: Callable[[float, Array], ArrayLike] | None = None

    def at(self, t: float, x: Array) -> Array:
        values = as_floats(self.function(t, x), "the feedback control's value")
        values = values[:, None] if values.shape == (len(x),) else values
        if values.ndim != 2 or len(values) not in (1, len(x)):
            raise ValueError(
                f"a Feedback function must return shape ({len(x)}, d) for {len(x)} states, not {values.shape}"
            )
        return values


ControlLike: TypeAlias = Control | Callable[[float], ArrayLike] | ArrayLike | None


def as_control(control: Any) -> Control:
    """Turn whatever a user passed as `control=` into a `Control`."""
    if isinstance(control, Control):
        return control
    if control is None:
        return Constant(np.empty(0))
    if callable(control):
        if not accepts(control, 1):
            raise ValueError(
                "a control function takes the time alone, u(t); wrap a function u(t, x) in sdefit.Feedback"
            )
        return TimeFunction(control)
    value = np.atleast_1d(as_floats(control, "control"))
    if value.ndim > 1:
        raise ValueError(
            f"a constant control has shape (d,), not {value.shape}; "
            "for values that change in time, pass sdefit.Sampled(times, values)"
        )
    return Constant(value)


def snap(points: Array, times: Array, slack: float) -> Array:
    """Move each point that is within `slack` of one of `times` onto it."""
    nearest = times[np.minimum(np.searchsorted(times, points - slack), len(times) - 1)]
    return np.unique(np.where(np.abs(nearest - points) <= slack, nearest, points))


def _find_jumps(series: Callable[[Array], Array], times: Array) -> Array:
    """Locate a function's jumps: a change that halving the interval does not shrink is one."""
    if len(times) < 2:
        return np.empty(0)
    grid = np.union1d(times, np.linspace(times[0], times[-1], 257))
    values = series(grid)[0]
    spread = np.ptp(values, axis=0)
    scale = np.where(spread > 0, spread, 1)
    left, right, before, after = grid[:-1], grid[1:], values[:-1] / scale, values[1:] / scale
    for _ in range(45):
        change = np.abs(after - before).sum(1)
        suspect = change > 1e-3
        left, right, before, after, change = (a[suspect] for a in (left, right, before, after, change))
        if not left.size:
            break
        middle = (left + right) / 2
        centre = series(middle)[0] / scale
        early, late = np.abs(centre - before).sum(1), np.abs(after - centre).sum(1)
        in_first = early > late
        left, right = np.where(in_first, left, middle), np.where(in_first, middle, right)
        before, after = (
            np.where(in_first[:, None], before, centre),
            np.where(in_first[:, None], centre, after),
        )
        smooth = np.maximum(early, late) < 0.6 * change
        after = np.where(smooth[:, None], before, after)
    jumps = snap(right, times, 1e-9 * float(times[-1] - times[0]))
    return np.asarray(jumps[(jumps > times[0]) & (jumps < times[-1])])
