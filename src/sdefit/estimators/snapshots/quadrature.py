"""Integrating over the time between snapshots, when expectations are known only at the snapshots."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import Control, OpenLoop

_MOST_POINTS = 6
_MOST_AMPLIFICATION = 1.5  # of the snapshots' sampling noise, by a rule's negative weights
_CONTROL_ERROR = 0.02  # of a control's range
_LEVELS, _PIECES = 8, 200  # of a control in one interval, and that the whole span is cut into
RESOLVED = 1.5  # settling times, up to which a polynomial rule holds


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Each interval's integral is `weights` (intervals, nodes) times the expectations at the nodes.

    A node is one of the `snapshots` under one value of the control. For a feedback control, `controls`
    is None and the value follows from each individual's state.
    """

    snapshots: Array
    controls: Array | None
    weights: Array
    is_long: Array  # the intervals that outlast the clouds' settling

    @property
    def is_trapezoid(self) -> Array:
        """Which intervals take the integrand to be linear between their own two snapshots."""
        spans = [np.ptp(self.snapshots[row]) for row in self.weights != 0]
        return np.asarray(np.equal(spans, 1) & ~self.is_long)

    @classmethod
    def between(cls, times: Array, control: Control, rates: Array) -> "Quadrature":
        """`rates` say how fast each state settles, where that is known."""
        weights, steps = np.zeros((len(times) - 1, len(times))), np.diff(times)
        breaks, settlings = control.breaks(times), steps * min(rates[rates > 0], default=0.0)
        is_long = settlings > RESOLVED
        # A rule of high order needs a smooth integrand, so it stays between the control's jumps.
        after, before = np.searchsorted(breaks, times, "right"), np.searchsorted(breaks, times, "left")
        for i, row in enumerate(weights):
            smooth = np.flatnonzero((after >= after[i]) & (before <= after[i]))
            if i + 1 in smooth and is_long[i]:
                row[i : i + 2] = steps[i] * _end_weights(np.array([0.0, 1.0]), settlings[i])[:, 0]
            elif i + 1 in smooth:
                first, rule = _best_rule(times, i, smooth[0], smooth[-1])
                row[first : first + len(rule)] = rule
        if not isinstance(control, OpenLoop):
            return cls(np.arange(len(times)), None, weights, is_long)

        fine = np.linspace(times[:-1], times[1:], max(_PIECES // len(steps), 6), endpoint=False)
        edges = np.union1d(fine, np.append(breaks, times[-1]))
        values, pieces = control.series(times)[0], control.series((edges[:-1] + edges[1:]) / 2)[0]
        firsts = np.searchsorted(edges, times)
        areas = np.add.reduceat(pieces * np.diff(edges)[:, None], firsts[:-1])
        tolerance = _CONTROL_ERROR * np.ptp(areas / steps[:, None], axis=0) + 1e-9 * np.abs(pieces).max(0)
        jumps_at_node = (weights != 0) @ (after != before)
        rough = (np.abs(weights @ values - areas) > np.outer(steps, tolerance)).any(1)
        rough |= ~weights.any(1) | jumps_at_node
        weights[rough] = 0
        nodes = {(k, values[k].tobytes()): column for k, column in enumerate(weights.T) if column.any()}
        for i in np.flatnonzero(rough).tolist():  # level by level, mixing the two snapshots
            own = pieces[firsts[i] : firsts[i + 1]]
            ends = _end_weights((edges[firsts[i] : firsts[i + 1] + 1] - times[i]) / steps[i], settlings[i])
            for level in _levels(own):
                for k, parts in enumerate(ends[:, level], i):
                    value = own[level[0]] + parts @ (own[level] - own[level[0]]) / parts.sum()
                    nodes.setdefault((k, value.tobytes()), np.zeros(len(steps)))[i] += parts.sum() * steps[i]
        controls = np.array([np.frombuffer(value) for _, value in nodes])
        return cls(np.array([k for k, _ in nodes]), controls, np.column_stack(list(nodes.values())), is_long)


def _end_weights(edges: Array, settlings: float) -> Array:
    """The weights (2, pieces) of an interval's two ends in the pieces between `edges`, which span [0, 1].

    The cloud passes from one to the other evenly or, over many `settlings`, exponentially.
    """
    if settlings > RESOLVED:
        later = (edges + np.exp(-settlings * edges) / settlings) / -np.expm1(-settlings)
    else:
        later = edges**2 / 2
    return np.maximum([np.diff(edges - later), np.diff(later)], 1e-300)


def _levels(values: Array) -> list[Array]:
    """A few groups of like `values` (pieces, d), as indices: the drift may be far from linear in them."""
    scaled = values / (np.ptp(values, axis=0) + 1e-300)
    groups = [np.arange(len(values))]
    while len(groups) < _LEVELS:
        widths = np.array([np.ptp(scaled[group], axis=0) for group in groups])
        if not widths.any():
            break
        widest, channel = np.unravel_index(widths.argmax(), widths.shape)
        group = groups.pop(widest)
        is_low = scaled[group, channel] - scaled[group, channel].min() < widths.max() / 2
        groups += [group[is_low], group[~is_low]]
    return groups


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
