"""Whether the logged controls answer to the readings, and so carry noise that an instrument must not."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.steps import Steps

_SIGNIFICANT = 4.0  # standard errors
_LASTING = 0.4  # the share of a control that must last a step, for its earlier value to stand in


@dataclass(frozen=True, eq=False)
class Loop:
    """How each control depends on the past.

    Attributes
    ----------
    gains : (d, n), its mean response to the latest readings; zero where chance could explain it
    lasts : (d, 1), whether its value in one step can stand in for that in the next
    acts_within_steps : (d, 1), whether it goes on responding between two readings
    """

    gains: Array
    lasts: Array
    acts_within_steps: Array

    @classmethod
    def of(cls, steps: Steps, n_states: int, rough: Array) -> "Loop":
        """The states also foretell a smooth control, so only a `rough` one is ever replaced."""
        states, controls, d = slice(1, 1 + n_states), slice(1 + n_states, None), len(steps.opening)
        if not (d and steps.has_previous.any()):
            return cls(np.zeros((d, n_states)), np.zeros((d, 1), bool), np.zeros((d, 1), bool))
        steps = steps[np.flatnonzero(steps.has_previous)]
        past, mean = steps.before[states.start :], steps.start[controls]
        news = _unexplained(steps.start[states], past)
        earlier = _unexplained(steps.before[controls], steps.before[states])
        is_closed = _gains(_unexplained(mean, past), news).any(1, keepdims=True)
        return cls(
            _gains(_unexplained(steps.opening, past), news),
            rough & ((earlier * mean).sum(1, keepdims=True) > _LASTING * (earlier**2).sum(1, keepdims=True)),
            rough & is_closed & (steps.opening != mean).any(1, keepdims=True),
        )

    def before_step(self, mean: Any, opening: Any) -> Any:
        """Controls (d, P) that are free of the step's own noise."""
        xp = namespace(mean)
        return xp.where(xp.asarray(self.acts_within_steps), opening, mean)

    def before_readings(self, noisy: Array, now: Any, earlier: Any, innovation: Any) -> Any:
        """Controls (d, P) that are free of the errors in the latest readings of the `noisy` states.

        The `earlier` step's are so under any law. Where those say too little, a linear law is undone.
        """
        xp, gains = namespace(now), self.gains * noisy
        stand_in = xp.asarray(gains.any(1, keepdims=True) & self.lasts)
        return xp.where(stand_in, earlier, now - xp.asarray(gains) @ innovation)


def rough_controls(excerpt: Steps) -> Array:
    """Whether each control (d, 1) bends about as much as it moves, as one does that passes on noise."""
    last = np.flatnonzero(excerpt.places >= 2)
    now, one_back, two_back = (excerpt.opening[:, last - lag] for lag in range(3))
    bends, moves = np.abs(now - 2 * one_back + two_back), np.abs(now - one_back)
    return np.asarray(bends.sum(1, keepdims=True) >= 0.5 * moves.sum(1, keepdims=True))


def _unexplained(values: Array, by: Array) -> Array:
    """What a linear fit on the rows of `by` leaves of `values`."""
    # Without the shift, rounding would leave a constant row a direction of its own.
    values, by = (rows - rows[:, :1] for rows in (values, by))
    values, by = (rows - rows.mean(1, keepdims=True) for rows in (values, by))
    return np.asarray(values - _slopes(values, by) @ by)


def _slopes(values: Array, by: Array) -> Array:
    lengths = np.linalg.norm(by, axis=1) + 1e-300
    return np.asarray(np.linalg.lstsq(by.T / lengths, values.T, rcond=1e-9)[0].T / lengths)


def _gains(controls: Array, news: Array) -> Array:
    # The error is taken step by step, so that a few large switches prove nothing.
    chance = np.sqrt(controls**2 @ (news**2).T)
    return np.asarray(_slopes(controls, news) * (np.abs(controls @ news.T) > _SIGNIFICANT * chance))
