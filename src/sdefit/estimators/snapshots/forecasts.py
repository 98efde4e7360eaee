"""Checking a fit to snapshots by simulating it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array, spaced
from sdefit.data.controls import Control
from sdefit.model.distance import law_distance
from sdefit.model.learned import LearnedSDE
from sdefit.model.stepping import Batch, DivergenceError, integrate

_COMPARED_TIMES, _COMPARED_INDIVIDUALS, _FEWEST_STEPS, _MOST_STEPS = 12, 1000, 50, 400


@dataclass(frozen=True, eq=False)
class Forecast:
    """One experiment, as a test of any model: always with the same start and the same noise."""

    control: Control
    step: float
    start: Array
    times: Array
    stops: Array
    observed: list[Array]

    @classmethod
    def of(cls, all_times: Array, clouds: Sequence[Array], control: Control, n_paths: int) -> "Forecast":
        rng = np.random.default_rng(0)
        rows = spaced(len(all_times), 1 + _COMPARED_TIMES)
        first, *observed = (rng.permutation(clouds[row])[:_COMPARED_INDIVIDUALS] for row in rows)
        times = all_times[rows]
        stops = np.union1d(times, control.breaks(all_times))
        gaps = np.diff(all_times)  # where some are short, the system may be fast
        count = min(_FEWEST_STEPS * gaps.mean() / gaps.min(), _MOST_STEPS)
        step = 1.001 * min(np.median(gaps), np.ptp(times) / count)
        return cls(control, float(step), first[np.arange(n_paths) % len(first)], times, stops, observed)

    def error(self, model: LearnedSDE) -> float:
        """The law distance from the snapshots, or infinity if the model diverges."""
        batch = Batch(model, self.start, self.control, np.random.SeedSequence(0))
        try:
            paths = integrate(batch, times=self.times, stops=self.stops, step=self.step, device="cpu")
        except DivergenceError:
            return np.inf
        return law_distance(self.observed, list(paths.swapaxes(0, 1)[1:]))

    @property
    def floor(self) -> float:
        """About the error of a perfect model: two samples of a Gaussian are `1.3 √(1/P + 1/Q)` apart."""
        return float(
            np.mean([1.3 * (1 / len(self.start) + 1 / len(cloud)) ** 0.5 for cloud in self.observed])
        )
