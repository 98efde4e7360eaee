"""Rows for readings that are exact and complete.

The filter's gain is then one, and it forgets all but the last reading. So each step stands alone, its
innovation is its residual, and each output has its own regression.
"""

from functools import lru_cache, reduce
from operator import add

import numpy as np
from scipy.special import log_ndtr

from sdefit.compute.arrays import Array, Device
from sdefit.compute.parallel import map_blocks, slices
from sdefit.data.readings import Readings
from sdefit.data.steps import Steps, cut_into_steps
from sdefit.estimators.paths.accumulate import Accumulator
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.rows import GLANCE_STEPS, LEAST_NOISE, SAMPLE_WORK, PathRows, variance_inflation
from sdefit.estimators.paths.survey import Survey
from sdefit.estimators.paths.targets import Weighting
from sdefit.estimators.rows import Effort
from sdefit.model.field import Field
from sdefit.model.filtering import response_rates
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_NOISE_STEPS = 12_000
_LONG = 0.8  # the step, in response times, up to which Simpson's rule is good to a percent
_LOST = 0.05  # the share of the record that these rows may fail to represent
_STRAY_ROWS = 0.001  # the share of rows that may lack a reading, and then count as missing
_UNIT_GAIN = 0.01  # how far below one a gain may be expected, and still count as one


class ExactRows(PathRows):
    couples_outputs = False

    def __init__(self, survey: Survey, device: Device) -> None:
        in_order = Steps.join([cut_into_steps(piece)[0] for piece in survey.excerpt])
        super().__init__(survey, survey.sample, in_order, device)
        self._noise = lru_cache(1)(self._measure_noise)  # a round that learns the diffusion keeps the drift

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        steps = self.sample[:GLANCE_STEPS] if effort.is_glance else self.sample
        if effort is Effort.SAMPLE:  # many features are wanted only where the signal is strong
            work = layout.drift_features.size * 200 + max(len(o.columns) for o in layout.outputs) ** 2
            steps = steps[: max(SAMPLE_WORK // work, GLANCE_STEPS)]
        diffusion, inflation = self._noise(pilot.drift_field)
        weighting = Weighting(pilot, diffusion, inflation**effort.tempers, self.typical_step, self.gap)
        job = Accumulator(layout, weighting, self.device)
        if effort is Effort.ALL and len(steps) < self.count:
            return job.equations(reduce(add, self.survey.over_all(job.of_paths)))
        blocks = slices(len(steps), max(-(-len(steps) // 4), GLANCE_STEPS // 4))
        return job.equations(reduce(add, map_blocks(job, (steps[block] for block in blocks))))

    def _innovations(self, model: LearnedSDE) -> tuple[Array, Array]:
        def of_block(block: slice) -> tuple[Array, Array]:
            residuals = Residuals(self.in_order[block], model.drift_field, self.gap)
            noise = diagonal_of(model.diffusion_at(residuals.expected_middle)) / mean + LEAST_NOISE
            return residuals.expected_middle, residuals.standardised(diffusion * noise)

        mean = diagonal_of(model.diffusion_at(model.support)).mean(1, keepdims=True) + 1e-300
        diffusion = self._noise(model.drift_field)[0][:, None]
        z, innovations = zip(*map_blocks(of_block, slices(len(self.in_order), _NOISE_STEPS)), strict=True)
        return np.hstack(z), np.hstack(innovations)

    def frequencies(self, model: LearnedSDE) -> list[float]:
        residuals = Residuals(self.sample[: 2 * GLANCE_STEPS], model.drift_field, self.gap)
        return self._frequencies(
            model, residuals.expected_middle, residuals.standardised(residuals.diffusion[:, None])
        )

    def sensor_variances(self, model: LearnedSDE) -> tuple[Array, Array, Array]:
        """Each sensor's variance and its standard error, as shares of a step's; and a step's variance.

        A reading's error enters one step with a plus and the next with a minus. So near zero, the score of
        its variance is the regression of each innovation on the one before, beside the drift's terms.
        """
        z, innovations = self.innovations(model)
        later = np.flatnonzero(self.in_order.places)
        affine = model.domain.affine_design(z).take(later, axis=1)
        pairs = np.vstack([innovations.take(later, axis=1), innovations.take(later - 1, axis=1)])
        pairs -= np.linalg.lstsq(affine @ affine.T, affine @ pairs.T, rcond=1e-10)[0].T @ affine
        now, before = np.split(pairs, 2)
        squares = (before**2).sum(1) + 0.01 * len(later) + 1e-300  # far smaller innovations are rounding
        shares = -(now * before).sum(1) / squares
        errors = np.linalg.norm((now + shares[:, None] * before) * before, axis=1) / squares
        errors += not later.size  # unknown
        return shares, errors, self._noise(model.drift_field)[0] * self.typical_step

    def why_not(self, model: LearnedSDE, *, known_exact: bool, is_final: bool) -> str | None:
        """Why the filter is needed after all, given a `model` from these rows.

        The misfit of a model that is not final can pass for a little sensor noise.
        """
        shares, errors, _ = self.sensor_variances(model)
        noisy = _expected_share(shares, errors + 1e-300) > (_UNIT_GAIN if is_final else _UNIT_GAIN**0.5)
        if noisy.any() and not known_exact and self.in_order.places.any():  # lone steps cannot tell
            return "the readings may be noisy"
        steps, drift = self.sample[:GLANCE_STEPS].durations, model.as_filter(model.domain).drift
        rate = np.median(response_rates(drift, model.support[:, -200:], model.domain))
        worth = steps / (1 + rate * steps)  # what a step says of the drift
        long = (rate * steps > _LONG) | (steps > self.gap)
        return "many steps are long" if worth @ long > _LOST * worth.sum() else None

    def _measure_noise(self, drift: Field) -> tuple[Array, Array]:
        """Each state's mean diffusion, with the drift's misfit, and its variance inflation."""
        at_random, in_order = (
            Residuals(s[:_NOISE_STEPS], drift, self.gap) for s in (self.sample, self.in_order)
        )
        return at_random.diffusion, variance_inflation(in_order.standardised(1.0))


def why_not_exact(survey: Survey) -> str | None:
    """Why the filter is needed, as far as the times of the readings tell."""
    if survey.incomplete > _STRAY_ROWS * survey.count:
        return "some rows have only some of the readings"
    readings = Readings.join([Readings.of(piece) for piece in survey.excerpt[:8]])
    unread = np.isnan(readings.values[:-1, 0])
    changes = (np.diff(readings.controls, axis=0) != 0).any(1)
    return (
        "the control changes between readings" if np.sum(unread & changes) > _LOST * np.sum(~unread) else None
    )


def _expected_share(estimate: Array, error: Array) -> Array:
    """The posterior mean of a share that is as likely to be zero as to be of order one, a priori."""
    z = np.clip(estimate / error, -30, 30)
    mills = np.exp(log_ndtr(z) + z**2 / 2) * (2 * np.pi) ** 0.5
    return np.asarray((np.maximum(estimate, error * z) + error / mills) / (1 + 1 / (error * mills)))
