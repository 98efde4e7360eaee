"""What all the snapshots together say about each state: how wide its clouds are, and how fast they settle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, scale_of
from sdefit.data.controls import Control, OpenLoop

Series: TypeAlias = tuple[Array, list[Array], Control]

_INDIVIDUALS = 1000  # from each cloud
_NARROWEST = 0.1  # of the usual cloud's variance
_MOST_SHARE = 0.75  # so that the interval which sets a rate is never too long for it
_SIGNIFICANT = 3.0  # standard errors


@dataclass(frozen=True, eq=False)
class Scales:
    """Scales of the states, each of shape (n,).

    Attributes
    ----------
    least_variance : a cloud counts as this wide at least, or one that has no spread would decide the fit
    grain : the usual distance between possible values, as of counts; next to none for continuous ones
    rates : one over the time in which the clouds settle under a steady control; zero where that is unknown
    """

    least_variance: Array
    grain: Array
    rates: Array

    @classmethod
    def of(cls, many: Sequence[Series]) -> "Scales":
        variances, changes, ranges = zip(*(_summary(*series) for series in many), strict=True)
        sample = np.vstack([cloud[:20] for _, clouds, _ in many for cloud in clouds])
        least = _NARROWEST * np.mean(variances, axis=0) + (1e-4 * scale_of(sample)) ** 2
        # Had the clouds relaxed exponentially, each interval would show this rate or less.
        shares = np.minimum(np.vstack(changes) / (np.max(ranges, axis=0) + 1e-300), _MOST_SHARE)
        rates = -np.log1p(-shares) / np.concatenate([np.diff(times) for times, _, _ in many])[:, None]
        return cls(least, np.array([_grain(values) for values in sample.T]), rates.max(0))


def _grain(values: Array) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    gaps = np.diff(distinct)
    return float(np.median(np.repeat(gaps, np.minimum(counts[1:], counts[:-1])))) if gaps.size else 0.0


def _summary(times: Array, clouds: list[Array], control: Control) -> tuple[Array, Array, Array]:
    """The clouds' mean variance; and of their means and widths, each interval's sure change and the range."""
    moments = np.array([_moments(cloud[:: 1 + len(cloud) // _INDIVIDUALS]) for cloud in clouds])
    levels, errors = moments[:, :2], moments[:, 2:]
    changes = np.abs(np.diff(levels, axis=0)) - _SIGNIFICANT * np.hypot(errors[1:], errors[:-1])
    changes = np.maximum(changes, 0).max(1)
    if isinstance(control, OpenLoop):
        steady = np.isclose(control.step_means(times), control.series(times[:-1]), atol=0)[0]
        changes *= steady.all(1, keepdims=True)
    return (levels[:, 1] ** 2).mean(0), changes, np.ptp(levels, axis=0).max(0)


def _moments(cloud: Array) -> tuple[Array, Array, Array]:
    states = np.ascontiguousarray(cloud.T)
    width = states.std(1)
    return states.mean(1), width, width / len(cloud) ** 0.5
