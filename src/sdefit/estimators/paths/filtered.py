"""Rows for readings that are noisy, partly missing or far apart: innovations on filtered features."""

from functools import cache, reduce
from operator import add

import numpy as np

from sdefit.compute.arrays import Array, Device
from sdefit.compute.parallel import map_blocks
from sdefit.data.domain import TIME
from sdefit.data.readings import Readings, resolution_of
from sdefit.data.steps import Steps
from sdefit.estimators.paths.parts import grouped, rows_in
from sdefit.estimators.paths.rows import GLANCE_STEPS, SAMPLE_WORK, PathRows, variance_inflation
from sdefit.estimators.paths.sensitivities import (
    Sensitivities,
    Sums,
    block_rows,
    filter_with,
    standardised_innovations,
)
from sdefit.estimators.paths.sensors import Scoring
from sdefit.estimators.paths.survey import FEWEST_STEPS, Survey
from sdefit.estimators.rows import Effort
from sdefit.model.filtering import diagonals
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import gross_errors
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout


class FilteredRows(PathRows):
    """The filter carries a change in any coefficient into every innovation, so all are solved together."""

    couples_outputs = True

    def __init__(self, survey: Survey, sensor_noise: Array | None, device: Device) -> None:
        self.sensor_noise = sensor_noise
        self._groups = grouped(survey.excerpt, block_rows(len(survey.names.state)))
        self._rows = np.cumsum([sum(map(rows_in, group)) for group in self._groups])
        self._readings = cache(self._prepare)
        readings = Readings.join([self._readings(k, np.inf) for k in range(len(self._groups))])
        if (counts := np.sum(~np.isnan(readings.values), axis=0)).min() <= FEWEST_STEPS:
            raise ValueError(
                f"{survey.names.state[counts.argmin()]} has too few readings to learn from: {counts.min()}, "
                f"where at least {FEWEST_STEPS + 1} are needed; leave it out of the states"
            )
        self.readings = _unsuspected(readings)
        steps = _interpolated_steps(self.readings)
        super().__init__(survey, steps[np.random.default_rng(0).permutation(len(steps))], steps, device)

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        sums = self.sums(layout, pilot, self.blocks_for(layout, effort), self.row_noise(pilot, effort))
        return [self.scoring(sums, pilot).equations]

    def blocks_for(self, layout: Layout, effort: Effort) -> int | None:
        """How many blocks of the excerpt a round can afford; None for all the data beyond it."""
        if effort is Effort.ALL:
            return len(self._groups) if self.survey.is_whole else None
        # Rival forms of the diffusion must get the same rows, so the count of their outputs is left aside.
        widest = (max(len(o.columns) for o in layout.outputs if o.is_drift == kind) for kind in (True, False))
        rows = SAMPLE_WORK // (len(self.names.state) ** 3 * sum(widest) ** 2)
        affordable = np.sum(self._rows <= (min(rows, GLANCE_STEPS) if effort.is_glance else rows))
        return min(max(int(affordable), 2), len(self._groups))

    def sums(self, layout: Layout, pilot: LearnedSDE, blocks: int | None, row_noise: Array) -> Sums:
        job = Sensitivities(layout, pilot, self._longest_step(pilot), row_noise, self.device)
        if blocks is None:
            return reduce(add, self.survey.over_all(job.of_paths))
        return reduce(add, map_blocks(job, [self._readings(k, job.longest_step) for k in range(blocks)]))

    def row_noise(self, pilot: LearnedSDE, effort: Effort) -> Array:
        """Rows count for less where the innovations are correlated, or have longer tails than a Gaussian."""
        innovations = self.innovations(pilot)[1]
        squares, count = np.nan_to_num(innovations) ** 2, np.isfinite(innovations).sum(1)
        kurtosis = count * (squares**2).sum(1) / (squares.sum(1) ** 2 + 1e-300)
        return np.array(
            [variance_inflation(innovations) ** effort.tempers, np.maximum((kurtosis - 1) / 2, 1)]
        )

    def scoring(self, sums: Sums, pilot: LearnedSDE) -> Scoring:
        return Scoring(sums.products, sums.count, pilot.observation, self.sensor_noise is not None)

    def _innovations(self, model: LearnedSDE) -> tuple[Array, Array]:
        def of_block(k: int) -> tuple[Array, Array]:
            filtered = filter_with(model, self._readings(k, longest))
            return filtered.readings.inputs(filtered.means[0]), standardised_innovations(filtered)

        longest, blocks = self._longest_step(model), 1 + np.sum(self._rows[1:] <= GLANCE_STEPS)
        z, innovations = zip(*map_blocks(of_block, range(blocks)), strict=True)
        return np.hstack(z), np.hstack(innovations)

    def blur(self, model: LearnedSDE) -> Array:
        filtered = filter_with(model, self._readings(0, self._longest_step(model)))
        return np.asarray(np.median(diagonals(filtered.covariances[0]), axis=0) ** 0.5)

    def _longest_step(self, model: LearnedSDE) -> float:
        """A power of two of typical steps, so that most rounds share their nodes."""
        steps = min(model.as_filter(model.domain).longest_step(model.support[:, -100:]), self.gap)
        return float(1.01 * self.typical_step * 2 ** np.round(np.log2(steps / self.typical_step)))

    def _prepare(self, block: int, longest: float) -> Readings:
        return Readings.join([Readings.of(run, longest) for run in self._groups[block]])


def _unsuspected(readings: Readings) -> Readings:
    """Without all that may be glitches, for the domain and the first pilot. The filter judges them later."""
    moves = np.diff(readings.interpolated(np.zeros(readings.values.shape[1])), axis=0)
    least = np.maximum(resolution_of(moves.T), np.abs(moves).mean(0))[None]
    return readings.without(
        gross_errors(readings.values, readings.paths, np.ones(1), least, controls=readings.controls)
    )


def _interpolated_steps(readings: Readings) -> Steps:
    """The steps between nodes, with the states where straight lines through the readings put them."""
    states = readings.interpolated(np.zeros(readings.values.shape[1]))
    start, end = readings.inputs(np.roll(states, 1, axis=0)), readings.inputs(states)
    start[TIME], end[TIME] = np.roll(readings.times, 1), readings.times
    return Steps(start, end)[np.flatnonzero(readings.durations)]
