"""Transition rows: a bounded sample of steps for the search, and one last pass over all of them."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from sdefit.compute.arrays import Array, Device
from sdefit.compute.parallel import Executor, map_blocks, slices
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME
from sdefit.data.experiment import Experiment
from sdefit.data.shards import Shard
from sdefit.data.steps import Steps
from sdefit.estimators.glitches import warn_of_glitches
from sdefit.estimators.paths.accumulate import Accumulator, Sums
from sdefit.estimators.paths.free_runs import FreeRuns
from sdefit.estimators.paths.levels import with_spectrum
from sdefit.estimators.paths.loops import Loop, rough_controls
from sdefit.estimators.paths.memory import contradicts_a_sensor
from sdefit.estimators.paths.noise import StepNoise
from sdefit.estimators.paths.periods import find_frequencies
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.steps import INTERLEAVED, Pace, Part, cut_into_parts, groups_in
from sdefit.estimators.paths.stride import choose_stride
from sdefit.estimators.paths.survey import survey
from sdefit.estimators.paths.targets import Weighting
from sdefit.estimators.rows import Effort, extremes_first
from sdefit.estimators.settings import Settings
from sdefit.model.learned import LearnedSDE
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_GLANCE_STEPS = 24_000
_SAMPLE_WORK = 4 * 10**9
_NOISE_WORK, _FEWEST_FOR_NOISE = 4 * 10**6, 8000
_HIDDEN_STATE = 1.5  # the memory factor from which the Markov property is in doubt


class TransitionRows:
    method = "transition"

    def __init__(
        self,
        sources: Sequence[Experiment | Shard],
        settings: Settings,
        executor: Executor | None,
        device: Device,
    ) -> None:
        self._parts, self._executor, self._device = cut_into_parts(sources), executor, device
        found = survey(self._parts, executor)
        warn_of_glitches(found.glitches)
        self.names, self.count, n = found.names, found.count, len(found.names.state)
        self.streamed_experiments = len(found.labels)
        self._pinned_sensor = settings.per_state("sensor_noise", self.names)
        self._stride, self._sensor_is_known = 1, self._pinned_sensor is not None
        if self._pinned_sensor is None or self._pinned_sensor.any():
            if self._sensor_is_known and not found.sample.has_previous.any():
                raise ValueError(
                    "sensor noise cannot be told from the dynamics in paths of two readings; "
                    "give paths of three or more, or pass sensor_noise=0"
                )
            variances = found.sample.start[1 : 1 + n].var(1)
            self._stride, sensor = choose_stride(found.excerpt, found.count, n, variances)
        rough = rough_controls(found.excerpt)
        if self._stride > 1:
            self._pinned_sensor = sensor if self._pinned_sensor is None else self._pinned_sensor
            found = survey(self._parts, executor, self._stride)
        self._sample, self._excerpt = found.sample, found.excerpt
        self._is_whole, self._is_short = len(found.sample) == found.count, len(found.excerpt) == found.count
        self._glance = self._sample[:_GLANCE_STEPS]
        self._pace = Pace.of(self._glance, n, found.slowest)
        self._loop = Loop.of(self._glance, n, rough)
        # A reading's error cancels only between steps of equal weight.
        self._unbroken = self._excerpt[np.flatnonzero(self._pace.trust(self._excerpt.durations) > 0.9)]
        self._doubted = False  # whether some round has shown signs of a hidden state
        self._last_noise: dict[Hashable, StepNoise] = {}
        trust = self._pace.trust(self._glance.durations)
        moves = (self._glance.end - self._glance.start)[1 : 1 + n]
        self._roughness = moves**2 @ trust / (self._glance.durations @ trust)

    @property
    def inputs(self) -> Array:
        ends = extremes_first(self._sample.end)[:, : 2 * len(self._sample.end)]
        return np.hstack([ends, extremes_first(self._sample.start)])

    def typical_size(self, pattern: Array) -> float:
        if pattern.ndim == 1:
            return float(np.sqrt(pattern @ self._roughness / self._pace.typical))
        sizes = np.sqrt(np.outer(self._roughness, self._roughness))[pattern != 0] / pattern[pattern != 0]
        return float(sizes.max())

    def frequencies(self, pilot: LearnedSDE) -> list[float]:
        """Angular frequencies at which something may force the system periodically."""
        steps = self._sample[: 2 * _GLANCE_STEPS]
        residuals = Residuals(steps, pilot, self._pace)
        affine = pilot.domain.standardise(steps.start)
        affine[TIME] = 1
        middles = steps.start[TIME] + steps.durations / 2
        return find_frequencies(middles, residuals.current * residuals.trust, affine, self._pace.typical)

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        steps = self._glance if effort is Effort.GLANCE else self._sample
        if effort is Effort.SAMPLE:  # many features are wanted only where the signal is strong
            work = layout.drift_features.size * 200 + max(len(o.columns) for o in layout.outputs) ** 2
            steps = steps[: max(_SAMPLE_WORK // work, _GLANCE_STEPS)]
        noise = self._noise(pilot, self._sample if effort is Effort.ALL else self._glance)
        copies = min(self._stride, INTERLEAVED)
        weighting = Weighting(pilot, noise, self._pace, self._loop, copies, self._sensor_is_known)
        job = Accumulator(layout, weighting, self._device)
        if effort is Effort.ALL and not self._is_whole:
            sums = self._over_all(job)
        else:
            size = -(-len(steps) // 4) if len(steps) > 8000 else len(steps)
            sums = sum(map_blocks(job, (steps[s] for s in slices(len(steps), size))), Sums.none())
        return with_spectrum(job.equations(sums), layout, weighting, self._unbroken)

    def _over_all(self, job: Accumulator) -> Sums:
        total, work = Sums.none(), partial(_accumulate, job, self._stride)
        for done, sums in enumerate(map_blocks(work, self._parts, self._executor)):
            announce("fitting all the steps", done / len(self._parts))
            total += sums
        return total

    def sensor_noise(self, model: LearnedSDE) -> Array:
        """The standard deviation of each state's measurement noise."""
        return np.sqrt(self._noise(model, self._sample).sensor)

    def withdraw_false_sensor(self, pilot: LearnedSDE) -> bool:
        """Stop separating measurement noise if it does not behave like a sensor's, and say whether so."""
        if self._pinned_sensor is not None or not self._noise(pilot, self._glance).sensor.any():
            return False
        residuals = Residuals(self._excerpt, pilot, self._pace)
        if withdraw := contradicts_a_sensor(self._excerpt, residuals.current * residuals.trust):
            self._pinned_sensor, self._doubted = np.zeros(len(self.names.state)), True
        return withdraw

    def lasting_noise(self, pilot: LearnedSDE) -> Array:
        """The rate at which each state's residuals spread over many steps."""
        noise = self._noise(pilot, self._glance)
        return np.asarray(noise.diffusion * noise.memory)

    def errors_persist(self, pilot: LearnedSDE) -> bool:
        """Whether residuals add up along the paths, as after a missing term or with a hidden state."""
        return bool(self._noise(pilot, self._glance).memory.max() >= _HIDDEN_STATE)

    def time_is_a_proxy(self, pilot: LearnedSDE) -> bool:
        """Whether a weak dependence on time would be a hidden state's trace, which will not recur."""
        noise, elsewhen = self._noise(pilot, self._glance), pilot.support.copy()
        elsewhen[TIME] = np.roll(elsewhen[TIME], 1)
        effect = np.mean((pilot.drift_field(pilot.support) - pilot.drift_field(elsewhen)) ** 2, axis=1) / 2
        self._doubted |= self.errors_persist(pilot)
        return self._doubted and bool((effect * self._pace.typical < 0.3 * noise.diffusion).all())

    def free_runs_if_in_doubt(self, model: LearnedSDE) -> FreeRuns | None:
        """Stretches to forecast, if the residuals suggest a hidden state, or terms may have absorbed one."""
        persists = self.errors_persist(model)
        if not (persists or (self._is_short and (self._doubted or model.drift_field.inputs[:, TIME].any()))):
            return None
        trusted = self._pace.trust(self._excerpt.durations) > 0.5
        return FreeRuns.along(self._excerpt, trusted, bar=0.6 if persists else 1.25)

    def _noise(self, pilot: LearnedSDE, steps: Steps) -> StepNoise:
        most = max(_NOISE_WORK // pilot.drift_field.features.size, _FEWEST_FOR_NOISE)
        case = pilot.drift_field, min(len(steps), most), self._pinned_sensor is None
        if case not in self._last_noise:  # a round that learns the diffusion leaves it as it was
            at_random, in_order = (Residuals(s[:most], pilot, self._pace) for s in (steps, self._unbroken))
            self._last_noise = {case: StepNoise.measure(at_random, in_order, self._pinned_sensor)}
        return self._last_noise[case]


def _accumulate(job: Accumulator, stride: int, part: Part) -> Sums:
    groups = (Steps.join([stretch.steps()[0] for stretch in group]) for group in groups_in(part, stride))
    return sum(map(job, groups), Sums.none())
