"""Integrating a batch of paths with the weak trapezoidal scheme of Anderson and Mattingly (2011).

Each step takes two half steps, and the second uses coefficients extrapolated from the first two
evaluations. That is of weak order two for any diffusion matrix, with no derivatives.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sdefit.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.data.controls import Control, Feedback
from sdefit.kernels.parallel import check_cancelled
from sdefit.limits import MAX_INNER_STEPS
from sdefit.model.roots import root, times_noise

_DRIFT_CHANGE = 0.07  # of a step's own move; for a relaxation rate θ this keeps θh near 0.1
_DIFFUSION_CHANGE = 0.3
_REJECT_ABOVE = 4.0  # rejection looks at the noise, so it is kept for gross misjudgements
_FEWEST_STEPS = 50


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


def integrate(batch: Batch, *, times: Array, stops: Array, step: float | None, device: Device) -> Array:
    """States (P, M, n) at `times`. No step crosses one of `stops`, which include `times`."""
    stepper = _Stepper(batch, device_namespace(device), step, float(times[-1] - times[0]))
    states = np.empty((len(times), *batch.start.T.shape))
    states[0], filled = batch.start.T, 1
    with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported, once
        for begin, end in zip(stops[:-1].tolist(), stops[1:].tolist(), strict=True):
            stepper.advance(begin, end)
            if end == times[filled]:
                states[filled] = to_numpy(stepper.x)
                filled += 1
    return states.transpose(2, 0, 1)


class _Stepper:
    def __init__(self, batch: Batch, xp: Any, step: float | None, span: float) -> None:
        self.model, self.control, self.xp = batch.model, batch.control, xp
        self.rng = np.random.Generator(np.random.SFC64(batch.seed))
        self.x = xp.asarray(np.ascontiguousarray(batch.start.T))
        self.adaptive, self.span = step is None, span
        self.longest = span / _FEWEST_STEPS if step is None else step
        self.step = self.longest
        self.largest_move = np.zeros(self.x.shape[0])

    def advance(self, t: float, end: float) -> None:
        for _ in range(MAX_INNER_STEPS):
            check_cancelled()
            remaining = int(np.ceil((end - t) / self.step * (1 - 1e-9)))
            h = self._take_step(t, (end - t) / remaining)
            if remaining == 1 and h == end - t:
                return
            t += h
        raise DivergenceError(
            f"the simulation is diverging or too stiff near t = {t:g}: it took {MAX_INNER_STEPS:,} steps "
            "between two output times; check the control and the initial state, or ask for closer times"
        )

    def _take_step(self, t: float, h: float) -> float:
        """Move by at most `h`, and return the step that was taken."""
        noise = self.xp.asarray(self.rng.standard_normal((2, *self.x.shape)))
        b, a = self._evaluate(t, self.x)
        kick = times_noise(root(a), noise[0, ...])
        while True:
            move = b * (h / 2) + kick * (h / 2) ** 0.5
            middle = self.x + move
            b_middle, a_middle = self._evaluate(t + h / 2, middle)
            a, a_middle = _same_form(a, a_middle)
            b_change, a_change = b_middle - b, a_middle - a
            excess = self._excess(h, move, b_change, a, a_change) if self.adaptive else 0.0
            if excess <= _REJECT_ABOVE:
                break
            h /= min(excess, 10.0) if np.isfinite(excess) else 10.0
            if h < 1e-12 * self.span:
                raise _diverged(t)
        second_kick = times_noise(root(a_middle + a_change), noise[1, ...])
        self.x = middle + (b_middle + b_change) * (h / 2) + second_kick * (h / 2) ** 0.5
        if not float(self.xp.max(self.xp.abs(self.x))) < 1e100:
            raise _diverged(t)
        if self.adaptive:
            self.step = max(min(h / max(excess, 1e-9), 2 * self.step, self.longest), 1e-12 * self.span)
        return h

    def _evaluate(self, t: float, x: Any) -> tuple[Any, Any]:
        states = to_numpy(x).T if isinstance(self.control, Feedback) else np.empty((0, 0))
        return self.model.coefficients(t, x, self.xp.asarray(self.control.at(t, states).T))

    def _excess(self, h: float, move: Any, b_change: Any, a: Any, a_change: Any) -> float:
        """How many times too long the step was, judged by how much the coefficients changed."""
        travel = _size(move)
        # A state that starts from rest has hardly moved yet, so its drift is judged over a longer time.
        reach = np.maximum(travel, self.largest_move) + _size(b_change) * self.span * 1e-5 + 1e-300
        excess = float(np.max(h * _size(b_change) / reach)) / (2 * _DRIFT_CHANGE)
        if a_change.shape[-1] > 1 or self.xp.any(a_change != 0):
            level = _size(_variances(a)) + reach**2 / self.longest * 0.1 + 1e-300
            excess = max(
                excess, (float(np.max(_size(_variances(a_change)) / level)) / _DIFFUSION_CHANGE) ** 2
            )
        if excess <= _REJECT_ABOVE:
            self.largest_move = np.maximum(0.98 * self.largest_move, 0.5 * travel)
        return excess


def _size(values: Any) -> Array:
    """The root mean square of each row."""
    xp = namespace(values)
    return np.sqrt(to_numpy(xp.vecdot(values, values)) / values.shape[1])


def _variances(a: Any) -> Any:
    return a if a.ndim == 2 else namespace(a).stack([a[i, i, :] for i in range(a.shape[0])])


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
