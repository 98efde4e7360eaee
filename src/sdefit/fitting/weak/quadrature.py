"""Integrating over the time between snapshots, when expectations are known only at the snapshots."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sdefit.arrays import Array
from sdefit.data.controls import Control, OpenLoop

_MOST_POINTS = 6
_MOST_AMPLIFICATION = 1.5  # of the snapshots' sampling noise, by a rule's negative weights
_CONTROL_ERROR = 0.02  # of a control's range
_PIECES = 6


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Each interval's integral is `weights` (intervals, nodes) times the expectations at the nodes.

    A node is one of the `snapshots` under one value of the control. For a feedback control, `controls`
    is None and the value follows from each individual's state.
    """

    snapshots: Array
    controls: Array | None
    weights: Array

    @property
    def is_trapezoid(self) -> Array:
        """Which intervals use their own two snapshots alone."""
        used = self.weights != 0
        spans = [np.ptp(self.snapshots[row]) for row in used]
        return np.asarray(np.equal(spans, 1))

    @classmethod
    def between(cls, times: Array, control: Control) -> "Quadrature":
        weights = np.zeros((len(times) - 1, len(times)))
        breaks = control.breaks(times)
        # A rule of high order needs a smooth integrand, so it stays between the control's jumps.
        after, before = np.searchsorted(breaks, times, "right"), np.searchsorted(breaks, times, "left")
        for i, row in enumerate(weights):
            smooth = np.flatnonzero((after >= after[i]) & (before <= after[i]))
            if i + 1 in smooth:
                first, rule = _best_rule(times, i, smooth[0], smooth[-1])
                row[first : first + len(rule)] = rule
        if not isinstance(control, OpenLoop):
            return cls(np.arange(len(times)), None, weights)

        values = control.series(times)[0]
        fine = np.linspace(times[:-1], times[1:], _PIECES, endpoint=False).T
        means = control.step_means(np.append(fine.ravel(), times[-1]))[0].reshape(*fine.shape, -1)
        error = np.abs(weights @ values / np.diff(times)[:, None] - means.mean(1))
        tolerance = _CONTROL_ERROR * np.ptp(means, axis=(0, 1)) + 1e-9 * np.abs(means).max((0, 1))
        jumps_at_node = (weights != 0) @ (after != before)
        rough = (error > tolerance).any(1) | ~weights.any(1) | jumps_at_node
        weights[rough] = 0
        nodes = {(k, values[k].tobytes()): column for k, column in enumerate(weights.T) if column.any()}
        shares = (np.arange(_PIECES) + 0.5) / _PIECES
        for i in np.flatnonzero(rough).tolist():  # piece by piece, mixing the two snapshots linearly
            for value, share in zip(means[i], shares, strict=True):
                for k, part in ((i, 1 - share), (i + 1, share)):
                    column = nodes.setdefault((k, value.tobytes()), np.zeros(len(weights)))
                    column[i] += part * (times[i + 1] - times[i]) / _PIECES
        controls = np.array([np.frombuffer(value) for _, value in nodes])
        return cls(np.array([k for k, _ in nodes]), controls, np.column_stack(list(nodes.values())))


def _best_rule(times: Array, i: int, lowest: int, highest: int) -> tuple[int, Array]:
    """The first snapshot and the weights of the most accurate stable rule for interval `i`."""
    step = times[i + 1] - times[i]
    for count in range(min(_MOST_POINTS, highest - lowest + 1), 2, -1):
        first = int(np.clip(i + 1 - count // 2, lowest, highest + 1 - count))
        rule = _unit_rule(tuple(((times[first : first + count] - times[i]) / step).round(9).tolist()))
        if np.abs(rule).sum() <= _MOST_AMPLIFICATION:
            return first, rule * step
    return i, np.full(2, step / 2)


@lru_cache(maxsize=1024)
def _unit_rule(nodes: tuple[float, ...]) -> Array:
    """Weights that integrate the polynomial through `nodes` over [0, 1]."""
    return np.linalg.solve(np.vander(nodes, increasing=True).T, 1 / np.arange(1, len(nodes) + 1))
