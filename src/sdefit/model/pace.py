"""Judging a step: whether it was too long, and whether the noise hides its error.

The paths form K equal runs, one for each drawn model, or a single one. Each is judged by itself, so that
a wild model neither hides the others' errors nor is hidden by them. Sizes are therefore (n, K).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sdefit.compute.arrays import Array, namespace, to_numpy
from sdefit.model.roots import diagonal_of

_DRIFT_CHANGE = 0.1  # of a half step's move; for a relaxation rate θ this is θh
_DIFFUSION_CHANGE = 0.3
_NOISY = 2 / 3  # the noise's share of a move that hides a second-order error at θh = 0.1
_TOLERANCE = 1e-5  # of a state's range, for the error of one refined step
_REJECT_ABOVE = 4.0  # rejection looks at the noise, so it is kept for gross misjudgements
_REJECT_REFINED_ABOVE = 1.2  # the estimate of a refined step's error hardly does
_REFINED_COST = 3.0  # in plain steps
_THRIFT = 2.0  # this much more error is let pass where refining would cost time
_AUDIT_EVERY = 16  # steps


class Step(NamedTuple):
    """Where a step ends, and what its first half met. `a_change` is None if the diffusion stayed put."""

    x: Any
    move: Any
    b: Any
    b_change: Any
    a: Any
    a_change: Any
    kicks: tuple[Any, Any]


class Pace:
    """What the paths from `start` (n, P) have lately done, against which their next step is judged."""

    def __init__(self, start: Any, runs: int, span: float, longest: float) -> None:
        self.start, self.runs, self.span, self.longest = start, runs, span, longest
        self.recent_move = self.recent_error = self.range = self.inherited = np.zeros((start.shape[0], runs))
        self._a: Any = None
        self._until_audit = 0

    def enter(self, interval: float) -> None:
        """Begin an interval between stops. No step can be longer than `room`, or need be under `instant`."""
        self.room, self.instant = min(interval, self.longest), 1e-6 * min(self.span, 100 * interval)

    def measure(self, h: float, step: Step) -> None:
        """Take in a trial step, which the other methods then judge."""
        if step.a is not self._a:
            self._a, self.variance = step.a, self.size(diagonal_of(step.a))
            self.noise, self.some_noiseless = np.sqrt(self.variance), not self.variance.all()
        self.h, self.step = h, step
        self.travel, self.change = self.size(step.move), self.size(step.b_change)
        # A state that starts from rest has hardly moved yet, so its drift is judged over a longer time.
        floor = self.change * (self.instant / _DRIFT_CHANGE) + 1e-300
        self.reach = np.maximum(self.travel, self.recent_move) + floor

    def wants_refining(self, noise_in_drift: Callable[[], Any]) -> bool:
        """Whether the second-order error, about `(θh)² / 3` of a move, stands out of some state's noise."""
        kick = self.noise * (math.sqrt(self.h / 2) / _NOISY)
        if not np.count_nonzero(self.reach > kick):
            return False
        strain = np.square(self.change / self.reach * (self.h / _DRIFT_CHANGE))
        # A plain step is blind to a switch in its second half, so one that was met lately is remembered.
        error = self.recent_error = np.maximum(np.fmin(strain, 1), 0.99 * self.recent_error)
        error_size = error * np.maximum(self.size(self.step.b) * (self.h / 2), self.recent_move)
        dear = strain > _REFINED_COST * self.h / self.room  # plain steps would cost more than refined ones
        shows = error_size > np.where(dear, kick, _THRIFT * kick)
        if not np.count_nonzero(shows):
            return False
        # A state with no noise of its own, such as a position, may inherit enough through its drift.
        if not np.count_nonzero(shows & dear):
            if not self._until_audit:
                found = self.size(noise_in_drift()) / math.sqrt(self.h)
                self.inherited = np.maximum(0.9 * self.inherited, found)
            self._until_audit = (self._until_audit - 1) % _AUDIT_EVERY
            shows &= error * self.change > self.inherited * (math.sqrt(self.h) / _NOISY)
        return bool(4 * np.count_nonzero(shows.any(0)) > self.runs)

    def judge(self, x: Any) -> tuple[float, bool]:
        """How many times too long the step from `x` was, by the coefficients' change; and if it passes."""
        reach = self.reach
        if self.some_noiseless and self.h < 1e-3 * self.span:  # it can chatter on a switch at any step
            reach = reach + 0.02 * self.size(x - self.start) * (self.variance == 0)
        strain = np.maximum.reduce(self.change / reach) * (self.h / _DRIFT_CHANGE)
        strain = self.strain = self._with_diffusion(strain, reach)
        # The largest of many models' estimates, each from a few paths, is partly chance.
        excess = float(max(strain.mean(), strain.max() / 2) if self.runs > 1 else strain[0])
        return excess, excess <= _REJECT_ABOVE and self._accept(self.range)

    def judge_refined(self, end: Any, error: Any) -> tuple[float, bool]:
        """The same for a refined step, by its estimated `error`."""
        reached = np.maximum(self.range, self.size(end - self.start))
        ratio = np.maximum.reduce(self.size(error) / (reached + 1e-300)) / _TOLERANCE
        strain = np.minimum(ratio**0.2, self.h / self.instant)
        self.strain = self._with_diffusion(strain, self.reach)
        excess = float(self.strain.max())
        passes = excess <= _REJECT_ABOVE and strain.max() <= _REJECT_REFINED_ABOVE
        return excess, passes and self._accept(reached)

    def _accept(self, reached: Array) -> bool:
        self.recent_move, self.range = np.maximum(0.98 * self.recent_move, 0.5 * self.travel), reached
        return True

    def _with_diffusion(self, excess: Array, reach: Array) -> Array:
        if self.step.a_change is None:
            return excess
        level = self.variance + reach**2 * (0.1 / self.longest) + 1e-300
        ratio = (self.size(diagonal_of(self.step.a_change)) / level).max(0) / _DIFFUSION_CHANGE
        return np.asarray(np.maximum(excess, ratio * ratio))

    def size(self, values: Any) -> Array:
        """The root mean square of each row of `values` (n, P), in each run."""
        shape = (values.shape[0], self.runs, -1)
        if isinstance(values, np.ndarray):  # without dispatch, which costs as much as the sums
            runs = values.reshape(shape)
            squares = np.vecdot(runs, runs)
        else:
            runs = namespace(values).reshape(values, shape)
            squares = to_numpy(namespace(values).vecdot(runs, runs))
        sizes: Array = np.sqrt(squares / float(runs.shape[2]))
        return sizes
