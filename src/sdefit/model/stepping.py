"""Integrating a batch of paths with the weak trapezoidal scheme of Anderson and Mattingly (2011).

Each step takes two half steps, and the second uses coefficients extrapolated from the first two
evaluations. That is of weak order two for any diffusion matrix, with no derivatives.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdefit.compute.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.compute.limits import MAX_INNER_STEPS
from sdefit.compute.parallel import check_cancelled
from sdefit.compute.progress import announce
from sdefit.data.controls import Constant, Control, Feedback, Sampled
from sdefit.model.roots import diagonal_of, root, times_noise

_DRIFT_CHANGE = 0.1  # of a half step's move; for a relaxation rate θ this is θh
_DIFFUSION_CHANGE = 0.3
_REJECT_ABOVE = 4.0  # rejection looks at the noise, so it is kept for gross misjudgements
_FEWEST_STEPS = 50
_SHORTEST_STEP = 1e-12  # of the whole span


class DivergenceError(ValueError):
    """A simulation left the range of floating-point numbers, or needs steps too small to take."""


class Coefficients(Protocol):
    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        """`b` (n, P) and `a` ((n, n, P), or (n, P) if diagonal) at `x` (n, P) and `u` (d, P).

        The last axis of `u` and of `a` may have length one, where all paths share the value.
        """


@dataclass(frozen=True, eq=False)
class Batch:
    """Paths that share their steps and one stream of random numbers."""

    model: Coefficients
    start: Array
    control: Control
    seed: np.random.SeedSequence


class Step(NamedTuple):
    """Where a step ends, and what its first half met. `a_change` is None if the diffusion stayed put."""

    x: Any
    move: Any
    b_change: Any
    a: Any
    a_change: Any


class Scheme:
    """The step itself. It remembers the last square root, which a constant diffusion never changes."""

    def __init__(self, model: Coefficients) -> None:
        self.model = model
        self._a: Any = None
        self._factor: Any = None

    def step(self, t: float, h: float, x: Any, control: Callable[[float, Any], Any], noise: Any) -> Step:
        """From `x` (n, P), with `control(t, x)` (d, P) and standard normal `noise` (2, n, P)."""
        half, kick = h / 2, math.sqrt(h / 2)
        # The control is read just inside the step, which puts a jump at t behind it.
        b, a = self.model.coefficients(t, x, control(t + 1e-6 * h, x))
        if not _unchanged(self._a, a):
            self._a, self._factor = a, root(a)
        move = b * half + times_noise(self._factor * kick, noise[0, ...])
        middle = x + move
        b_middle, a_middle = self.model.coefficients(t + half, middle, control(t + half, middle))
        b_change, a_change, factor = b_middle - b, None, self._factor
        if not _unchanged(a, a_middle):
            a, a_middle = _same_form(a, a_middle)
            a_change = a_middle - a
            factor = root(a_middle + a_change)
        end = middle + (b_middle + b_change) * half + times_noise(factor * kick, noise[1, ...])
        return Step(end, move, b_change, a, a_change)


def integrate(
    batch: Batch, *, times: Array, stops: Array, step: float | None, device: Device, announces: bool = False
) -> Array:
    """States (P, M, n) at `times`. No step crosses one of `stops`, which include `times`."""
    stepper = Stepper(batch, device_namespace(device), step, float(times[-1] - times[0]))
    states = np.empty((len(times), *batch.start.T.shape))
    states[0], filled = batch.start.T, 1
    for done, t in enumerate(stepper.through(stops)):
        if announces and done % (1 + len(stops) // 100) == 0:
            announce("simulating", (done + 1) / len(stops))
        if t == times[filled]:
            states[filled] = to_numpy(stepper.x)
            filled += 1
    return states.transpose(2, 0, 1)


def natural_step(batch: Batch, stops: Array) -> float:
    """The step that the dynamics ask for in the hardest quarter of the intervals between `stops`."""
    stepper = Stepper(batch, np, None, float(stops[-1] - stops[0]))
    return float(np.quantile([stepper.step for _ in stepper.through(stops)], 0.25))


class Stepper:
    """Carries the paths `x` (n, P) forward, with steps that adapt unless `step` is given."""

    def __init__(self, batch: Batch, xp: Any, step: float | None, span: float) -> None:
        self.scheme, self.control = Scheme(batch.model), batch.control
        self.rng = np.random.Generator(np.random.SFC64(batch.seed))
        self.start = self.x = xp.asarray(np.ascontiguousarray(batch.start.T))
        self.adaptive, self.span = step is None, span
        self.longest = span / _FEWEST_STEPS if step is None else step
        self.step = self.longest
        self.recent_move = np.zeros(self.x.shape[0])
        self.held: Any = None

    @property
    def xp(self) -> Any:
        return namespace(self.x)

    def through(self, stops: Array) -> Iterator[float]:
        """Move to each of `stops` after the first, and yield it."""
        control = self.control
        holds = isinstance(control, Constant) or (isinstance(control, Sampled) and control.hold == "previous")
        for begin, end in itertools.pairwise(stops.tolist()):
            self.held = None
            if holds:
                self.held = self._control((begin + end) / 2, self.x)
            with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported, once
                self._advance(begin, end - begin)
            yield end

    def _advance(self, begin: float, length: float) -> None:
        done = 0.0  # counted from `begin`, whose rounding may be coarser than a step
        for _ in range(MAX_INNER_STEPS):
            check_cancelled()
            left = length - done
            h = self._take_step(begin + done, left / max(math.ceil(left / self.step * (1 - 1e-9)), 1))
            if h == left:
                return
            done += h
        raise DivergenceError(
            f"the simulation is diverging or too stiff near t = {begin + done:g}: it took "
            f"{MAX_INNER_STEPS:,} steps between two output times; check the control and the initial state, "
            "ask for closer times, or fix the step with step="
        )

    def _take_step(self, t: float, h: float) -> float:
        """Move by at most `h`, and return the step that was taken."""
        noise = self.xp.asarray(self.rng.standard_normal((2, *self.x.shape)))
        while True:
            step = self.scheme.step(t, h, self.x, self._control, noise)
            excess = self._excess(h, step) if self.adaptive else 0.0
            if excess <= _REJECT_ABOVE:
                break
            h /= excess if excess < 10 else 10.0
            if h < _SHORTEST_STEP * self.span:
                raise _diverged(t)
        self.x = step.x
        if not self.xp.all(self.xp.abs(self.x) < 1e100):
            raise _diverged(t)
        if self.adaptive:
            # Steps grow slowly: with few paths, a calm step is as often luck as calm dynamics.
            wanted = min(h / max(excess, 1e-100), 1.2 * self.step, self.longest)
            self.step = max(wanted, _SHORTEST_STEP * self.span)
        return h

    def _control(self, t: float, x: Any) -> Any:
        if self.held is not None:
            return self.held
        states = to_numpy(x).T if isinstance(self.control, Feedback) else np.empty((0, 0))
        return self.xp.asarray(self.control.at(t, states).T)

    def _excess(self, h: float, step: Step) -> float:
        """How many times too long the step was, judged by how much the coefficients changed."""
        travel, change = _size(step.move), _size(step.b_change)
        # A state that starts from rest has hardly moved yet, so its drift is judged over a longer time.
        reach = np.maximum(travel, self.recent_move) + change * (self.span * 1e-5) + 1e-300
        if h < 1e-3 * self.span:  # a noiseless state can chatter on a switch, however short the step
            reach += 0.02 * _size(self.x - self.start) * (_size(diagonal_of(step.a)) == 0)
        excess = h * float((change / reach).max()) / _DRIFT_CHANGE
        if step.a_change is not None:
            level = _size(diagonal_of(step.a)) + reach**2 * (0.1 / self.longest) + 1e-300
            ratio = float((_size(diagonal_of(step.a_change)) / level).max()) / _DIFFUSION_CHANGE
            excess = float(np.maximum(excess, ratio * ratio))
        if excess <= _REJECT_ABOVE:
            self.recent_move = np.maximum(0.98 * self.recent_move, 0.5 * travel)
        return excess


def _size(values: Any) -> Array:
    """The root mean square of each row."""
    squares: Array = to_numpy(namespace(values).vecdot(values, values))
    return np.sqrt(squares / int(values.shape[1]))


def _unchanged(old: Any, new: Any) -> bool:
    if old is new or old is None:
        return old is new
    return old.shape == new.shape and bool(namespace(new).all(old == new))


def _same_form(first: Any, second: Any) -> tuple[Any, Any]:
    """A handwritten diffusion can be diagonal at one point and full at the next."""
    if first.ndim == second.ndim:
        return first, second
    identity = namespace(first).eye(first.shape[0])[:, :, None]
    return (identity * first, second) if first.ndim == 2 else (first, identity * second)


def _diverged(t: float) -> DivergenceError:
    return DivergenceError(
        f"the simulation diverged near t = {t:g}: the state or the coefficients are no longer finite; "
        "check the control and the initial state, or simulate a shorter time"
    )
