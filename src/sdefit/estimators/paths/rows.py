"""What the rows of exact readings and those of filtered ones share."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, Device
from sdefit.data.domain import TIME, split_inputs
from sdefit.data.steps import Steps
from sdefit.estimators.paths.periods import find_frequencies
from sdefit.estimators.paths.survey import Survey
from sdefit.estimators.rows import Effort, extremes_first
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

GLANCE_STEPS = 24_000
SAMPLE_WORK = 4 * 10**9  # multiplications in one round of the search
LEAST_NOISE = 0.05  # of the mean diffusion: a dip in the pilot's must not decide the next fit
_BATCHES = (4, 16, 64)
MEMORY = 1.5  # the variance inflation from which a state seems hidden


class PathRows(ABC):
    """Innovations regressed on features. `sample` holds steps in random order, and `in_order` along paths."""

    method = "transition"
    couples_outputs: bool

    def __init__(self, survey: Survey, sample: Steps, in_order: Steps, device: Device) -> None:
        self.survey, self.sample, self.in_order, self.device = survey, sample, in_order, device
        self.names, self.count = survey.names, survey.count
        self.innovations = lru_cache(1)(self._innovations)  # several questions are asked of one model
        glance = sample[:GLANCE_STEPS]
        self.typical_step, long = np.quantile(glance.durations, [0.5, 0.8]).tolist()
        self.gap = 4 * max(long, survey.slowest)  # a longer step is rather a gap in the record
        moves = split_inputs(glance.end - glance.start, len(self.names.state))[1]
        weights = gap_weight(glance.durations, self.gap)
        self._roughness = moves**2 @ weights / (glance.durations @ weights)

    @abstractmethod
    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        """One system for all outputs if they are coupled, else one for each."""

    @abstractmethod
    def _innovations(self, model: LearnedSDE) -> tuple[Array, Array]:
        """Inputs (D, P) along some paths, and there each state's standardised innovation (n, P) or NaN."""

    @property
    def inputs(self) -> Array:
        ends = extremes_first(self.sample.end)[:, : 2 * len(self.sample.end)]
        return np.hstack([ends, extremes_first(self.sample.start)])

    def typical_size(self, pattern: Array) -> float:
        if pattern.ndim == 1:
            return float(np.sqrt(pattern @ self._roughness / self.typical_step))
        sizes = np.sqrt(np.outer(self._roughness, self._roughness))[pattern != 0] / pattern[pattern != 0]
        return float(sizes.max())

    def frequencies(self, model: LearnedSDE) -> list[float]:
        """Angular frequencies at which something may force the system periodically."""
        return self._frequencies(model, *self.innovations(model))

    def _frequencies(self, model: LearnedSDE, z: Array, innovations: Array) -> list[float]:
        affine = model.domain.affine_design(z)
        return find_frequencies(z[TIME], np.nan_to_num(innovations), affine, self.typical_step)

    def blur(self, model: LearnedSDE) -> Array:
        """How far (n,) the filter's estimate of each state is typically off."""
        return np.zeros(len(self.names.state))

    def has_memory(self, model: LearnedSDE) -> bool:
        """Whether the innovations add up along the paths, as with a missing term or a hidden state."""
        return bool(variance_inflation(self.innovations(model)[1]).max() >= MEMORY)

    def time_is_a_proxy(self, model: LearnedSDE) -> bool:
        """Whether a weak dependence on time would be a hidden state's trace, which will not recur."""
        elsewhen = model.support.copy()
        elsewhen[TIME] = np.roll(elsewhen[TIME], 1)
        effect = np.mean((model.drift_field(model.support) - model.drift_field(elsewhen)) ** 2, axis=1) / 2
        noise = diagonal_of(model.diffusion_at(model.support)).mean(1)
        return bool((effect * self.typical_step < 0.3 * noise).all()) and self.has_memory(model)


def gap_weight(durations: Any, gap: float) -> Any:
    """One on ordinary steps, fading to zero on gaps."""
    square = (durations / gap) * (durations / gap)
    return 1 / (1 + square * square * square * square)


def variance_inflation(innovations: Array) -> Array:
    """By how much sums of consecutive `innovations` (n, P) surely vary more than independent ones would.

    This is the method of batch means. The right model gives one. Any other makes each row say less.
    """
    factors = np.ones(len(innovations))
    for i, row in enumerate(innovations):
        row = row[~np.isnan(row)]
        sums = np.cumulative_sum(row, include_initial=True)
        for length in (length for length in _BATCHES if 5 * length <= len(row)):
            squares = (sums[length:] - sums[:-length]) ** 2
            sure = squares.mean() - squares.std() * (length / len(squares)) ** 0.5
            factors[i] = max(factors[i], sure / (length * np.mean(row**2) + 1e-300))
    return factors
