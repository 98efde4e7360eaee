"""Integrating a batch of paths with the weak trapezoidal scheme of Anderson and Mattingly (2011).

Each step takes two half steps, and the second uses coefficients extrapolated from the first two
evaluations. That is of weak order two for any diffusion matrix, with no derivatives.

Where the noise is too small to hide that step's error, the drift is integrated again along the same noise,
by the fifth-order formula of Cash and Karp (1990). The weak order is still two.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.compute.limits import MAX_INNER_STEPS
from sdefit.compute.parallel import check_cancelled
from sdefit.compute.progress import announce
from sdefit.data.controls import Constant, Control, Feedback, OpenLoop, Sampled
from sdefit.data.delays import Delayed
from sdefit.model.draws import Cohort, Ensemble
from sdefit.model.pace import Pace, Step
from sdefit.model.roots import root, times_noise

Steering: TypeAlias = Callable[[float, Any], Any]

_FEWEST_STEPS = 50
_SHORTEST_STEP = 1e-12  # of the whole span
_STIFFER = 4.0  # than the median drawn model, for one that had better step apart
_REVIEW_EVERY = 200  # steps

# Each row weighs the six slopes: five stages, the fifth-order end, and its lead over the fourth-order one.
_TABLEAU = np.array(
    [
        [1 / 5, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0],
        [3 / 10, -9 / 10, 6 / 5, 0, 0, 0],
        [-11 / 54, 5 / 2, -70 / 27, 35 / 27, 0, 0],
        [1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096, 0],
        [37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771],
        [-277 / 64512, 0, 6925 / 370944, -6925 / 202752, -277 / 14336, 277 / 7084],
    ]
)
_NODES = (1 / 5, 3 / 10, 3 / 5, 1.0, 7 / 8)


def _along_noise() -> Array:
    """How the same rows weigh the start, the two kicks, and a third that is gone by the end of the step.

    The noise follows a cubic. Its end and its area are a Brownian motion's, which keeps a linear system's
    variances right on long steps. So is its mean square, as weak order two needs.
    """
    c = np.array([*_NODES, 1])
    bow, wave = 3**0.5 * c * (1 - c), c * (1 - c) * (1 - 2 * c)
    wave /= np.sqrt(7.5 * _TABLEAU[5, 1:] @ wave[:-1] ** 2)
    return np.vstack([np.column_stack([np.ones(6), c + bow, c - bow, wave]), np.zeros(4)])


_FIXED, _PER_STEP = np.pad(_along_noise(), ((0, 0), (0, 6))), np.pad(_TABLEAU, ((0, 0), (4, 0)))


class DivergenceError(ValueError):
    """A simulation left the range of floating-point numbers, or needs steps too small to take."""


class _UnevenError(Exception):
    """Some drawn models, in the mask `args[0]`, need far shorter steps than the rest."""


class Coefficients(Protocol):
    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        """`b` (n, P) and `a` ((n, n, P), or (n, P) if diagonal) at `x` (n, P) and `u` (d, P).

        The last axis of `u` and of `a` may have length one, where all paths share the value.
        """


@dataclass(frozen=True, eq=False)
class Batch:
    """Paths that share their steps and one stream of random numbers.

    Under an `Ensemble` they form equal runs, one for each of its models.
    """

    model: Coefficients
    start: Array
    control: Control
    seed: np.random.SeedSequence


class Scheme:
    """The step itself. It remembers the last square root, which a constant diffusion never changes."""

    def __init__(self, model: Coefficients) -> None:
        self.model = model
        self._a: Any = None
        self._factor: Any = None
        self.gain: Any = None  # (n, P), on the noise

    def step(self, t: float, h: float, x: Any, control: Steering, noise: Any) -> Step:
        """From `x` (n, P), with `control(t, x)` (d, P) and standard normal `noise` (2, n, P)."""
        half, scale = h / 2, math.sqrt(h / 2)
        # The control is read just inside the step, which puts a jump at t behind it.
        b, a = self.model.coefficients(t, x, control(t + 1e-6 * h, x))
        if not _unchanged(self._a, a):
            self._a, self._factor = a, root(a)
        a, a_change, factor = self._a, None, self._factor * scale
        first = self._kick(factor, noise[0, ...])
        move = b * half + first
        middle = x + move
        b_middle, a_middle = self.model.coefficients(t + half, middle, control(t + half, middle))
        if not _unchanged(a, a_middle):
            a, a_middle = _same_form(a, a_middle)
            a_change = a_middle - a
            factor = root(a_middle + a_change) * scale
        b_change, second = b_middle - b, self._kick(factor, noise[1, ...])
        end = middle + (b_middle + b_change) * half + second
        return Step(end, move, b, b_change, a, a_change, (first, second))

    def refined(
        self, t: float, h: float, x: Any, control: Steering, step: Step, noise: Any
    ) -> tuple[Any, Any]:
        """A better end for `step`, and an estimate of its error. It takes more `noise` (n, P)."""
        xp = namespace(x)
        weights, flat = xp.asarray(_FIXED + h * _PER_STEP), xp.empty((10, x.size), dtype=x.dtype)
        reshape = np.ndarray.reshape if xp is np else xp.reshape
        for row, known in enumerate(
            (x, *step.kicks, self._kick(self._factor * math.sqrt(h / 2), noise), step.b)
        ):
            flat[row, :] = reshape(known, (-1,))
        for i, node in enumerate(_NODES):
            stage = reshape(weights[i, : 5 + i] @ flat[: 5 + i, :], x.shape)
            u = control(t + min(node, 1 - 1e-6) * h, stage)
            flat[5 + i, :] = reshape(self.model.coefficients(t + node * h, stage, u)[0], (-1,))
        ends = reshape(weights[5:, :] @ flat, (2, *x.shape))
        return ends[0, ...], ends[1, ...]

    def noise_in_drift(self, t: float, h: float, x: Any, control: Steering, step: Step) -> Any:
        """What the first kick of `step` did to the drift."""
        calm = x + step.b * (h / 2)
        return step.b + step.b_change - self.model.coefficients(t + h / 2, calm, control(t + h / 2, calm))[0]

    def _kick(self, factor: Any, noise: Any) -> Any:
        kick = times_noise(factor, noise)
        return kick if self.gain is None else kick * self.gain


def integrate(
    batch: Batch, *, times: Array, stops: Array, step: float | None, device: Device, announces: bool = False
) -> Array:
    """States (P, M, n) at `times`. No step crosses one of `stops`, which include `times`."""
    stepper = Stepper(batch, device_namespace(device), step, float(times[-1] - times[0]))
    states = np.empty((len(times), *batch.start.T.shape))
    states[0], filled, paths = batch.start.T, 1, states.transpose(2, 0, 1)
    try:
        for done, t in enumerate(stepper.through(stops)):
            if announces and done % (1 + len(stops) // 100) == 0:
                announce("simulating", (done + 1) / len(stops))
            if t == times[filled]:
                states[filled] = to_numpy(stepper.x)
                filled += 1
    except _UnevenError as uneven:
        assert isinstance(batch.model, Ensemble)
        stiff = uneven.args[0]
        for models, seed in zip((stiff, ~stiff), batch.seed.spawn(2), strict=True):
            rows = np.flatnonzero(np.repeat(models, len(paths) // len(models)))
            part = Batch(batch.model[models], batch.start[rows], batch.control.for_paths(rows), seed)
            paths[rows] = integrate(part, times=times, stops=stops, step=step, device=device)
    return paths


def natural_step(batch: Batch, stops: Array) -> float:
    """The second-order step that the dynamics ask for in the hardest quarter of the intervals of `stops`."""
    stepper = Stepper(batch, np, None, float(stops[-1] - stops[0]), refines=False)
    return float(np.quantile([stepper.step for _ in stepper.through(stops)], 0.25))


class Stepper:
    """Carries the paths `x` (n, P) forward, with steps that adapt unless `step` is given."""

    def __init__(self, batch: Batch, xp: Any, step: float | None, span: float, refines: bool = True) -> None:
        model, self.control = batch.model, batch.control
        self.cohort = Cohort(model, len(batch.start), xp) if isinstance(model, Ensemble) else None
        self.scheme, self.rng = Scheme(self.cohort or model), np.random.Generator(np.random.SFC64(batch.seed))
        self.x = xp.asarray(np.ascontiguousarray(batch.start.T))
        self.adaptive, self.refines, self.span = step is None, refines, span
        self.step = self.longest = span / _FEWEST_STEPS if step is None else step
        self.pace = Pace(self.x, model.count if isinstance(model, Ensemble) else 1, span, self.longest)
        self.strains: list[Array] = []

    @property
    def xp(self) -> Any:
        return namespace(self.x)  # a stored module could not be copied or pickled

    def through(self, stops: Array) -> Iterator[float]:
        """Move to each of `stops` after the first, and yield it."""
        for (begin, end), control in zip(
            itertools.pairwise(stops.tolist()), self._controls(stops), strict=True
        ):
            self.pace.enter(end - begin)
            with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported, once
                self._advance(begin, end - begin, control)
            yield end

    def _controls(self, stops: Array) -> Iterator[Steering]:
        """The control in each interval. A record is read many intervals at a time, which is far faster."""
        control, xp = self.control, self.xp
        if not (isinstance(control, OpenLoop) and _straight_between_breaks(control)):
            yield from itertools.repeat(self._ask_control, len(stops) - 1)
            return
        for first in range(0, len(stops) - 1, 100):
            edges = stops[first : first + 101]
            early, late = edges[:-1] + np.diff(edges) / 4, edges[1:] - np.diff(edges) / 4
            values = control.series(early).transpose(1, 2, 0)
            slopes = (control.series(late).transpose(1, 2, 0) - values) / (late - early + 1e-300)[
                :, None, None
            ]
            for t, value, slope, moves in zip(
                early.tolist(), values, slopes, slopes.any((1, 2)), strict=True
            ):
                held = xp.asarray(value)
                yield partial(_ramp, t, held, xp.asarray(slope)) if moves else partial(_held, held)

    def _ask_control(self, t: float, x: Any) -> Any:
        states = to_numpy(x).T if isinstance(self.control, Feedback) else np.empty((0, 0))
        return self.xp.asarray(self.control.at(t, states).T)

    def _advance(self, begin: float, length: float, control: Steering) -> None:
        done = 0.0  # counted from `begin`, whose rounding may be coarser than a step
        for _ in range(MAX_INNER_STEPS):
            check_cancelled()
            left = length - done
            h = self._take_step(
                begin + done, left / max(math.ceil(left / self.step * (1 - 1e-9)), 1), control
            )
            if h == left:
                return
            done += h
        raise DivergenceError(
            f"the simulation is diverging or too stiff near t = {begin + done:g}: it took "
            f"{MAX_INNER_STEPS:,} steps between two output times; check the control and the initial state, "
            "ask for closer times, or fix the step with step="
        )

    def _take_step(self, t: float, h: float, control: Steering) -> float:
        """Move by at most `h`, and return the step that was taken."""
        noise = self.xp.asarray(self.rng.standard_normal((2, *self.x.shape)))
        if self.cohort:
            self.scheme.gain = self.cohort.depart(t, self.x, control(t + 1e-6 * h, self.x))
        if self.adaptive:
            h = self._adapt(t, h, control, noise)
        else:
            self.x = self.scheme.step(t, h, self.x, control, noise).x
        if not sum(to_numpy(self.xp.vecdot(self.x, self.x)).tolist()) < 1e200:
            raise _diverged(t)
        return h

    def _adapt(self, t: float, h: float, control: Steering, noise: Any) -> float:
        scheme, pace = self.scheme, self.pace
        while True:
            step = scheme.step(t, h, self.x, control, noise)
            pace.measure(h, step)
            trial = t, h, self.x, control, step
            refined = self.refines and pace.wants_refining(partial(scheme.noise_in_drift, *trial))
            if refined:
                end, error = scheme.refined(*trial, self.xp.asarray(self.rng.standard_normal(self.x.shape)))
                excess, passes = pace.judge_refined(end, error)
            else:
                end, (excess, passes) = step.x, pace.judge(self.x)
            if passes:
                break
            h /= excess if excess < 10 else 10.0
            if h < _SHORTEST_STEP * self.span:
                raise _diverged(t)
        # Steps grow slowly: with few paths, a calm step is as often luck as calm dynamics.
        wanted = min(h / max(excess, 1e-100), (1.5 if refined else 1.2) * self.step, self.longest)
        self.x, self.step = end, max(wanted, _SHORTEST_STEP * self.span)
        if pace.runs > 1:
            self._review(pace.strain)
        return h

    def _review(self, strain: Array) -> None:
        """Stop if a few drawn models have long held all the others back."""
        self.strains.append(strain)
        if len(self.strains) == _REVIEW_EVERY:
            loads, self.strains = np.mean(self.strains, axis=0), []
            if (stiff := loads > max(_STIFFER * float(np.median(loads)), 0.5)).any():
                raise _UnevenError(stiff)


def _straight_between_breaks(control: Control) -> bool:
    if isinstance(control, Delayed):
        return _straight_between_breaks(control.control) and _straight_between_breaks(control.past)
    return isinstance(control, Constant | Sampled)


def _held(value: Any, t: float, x: Any) -> Any:
    return value


def _ramp(begin: float, value: Any, slope: Any, t: float, x: Any) -> Any:
    return value + (t - begin) * slope


def _unchanged(old: Any, new: Any) -> bool:
    if old is new or old is None:
        return old is new
    return old.shape == new.shape and not namespace(new).count_nonzero(old != new)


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
