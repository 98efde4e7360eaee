"""Transition rows: a bounded sample of steps for the search, and one last pass over all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np

from sdefit.arrays import Array, Device
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.shards import Shard
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout
from sdefit.fitting.rows import Effort, extremes_first
from sdefit.fitting.settings import Settings
from sdefit.fitting.transition.accumulate import Accumulator, Sums, trust_in
from sdefit.fitting.transition.noise import Residuals, StepNoise
from sdefit.fitting.transition.periods import find_frequencies
from sdefit.fitting.transition.steps import Part, Steps, cut_into_parts, groups_in
from sdefit.kernels.domain import TIME
from sdefit.kernels.parallel import Executor, map_blocks, slices
from sdefit.model.learned import LearnedSDE
from sdefit.progress import announce

_SAMPLE_STEPS = 120_000
_GLANCE_STEPS = 24_000
_SAMPLE_WORK = 6 * 10**9
_FEWEST_STEPS = 5


@dataclass(frozen=True, eq=False)
class _Survey:
    sample: Steps
    count: int
    names: Names


class TransitionRows:
    method = "transition"
    couples_outputs = False

    def __init__(
        self,
        sources: Sequence[Experiment | Shard],
        settings: Settings,
        executor: Executor | None,
        device: Device,
    ) -> None:
        self._parts, self._executor, self._device = cut_into_parts(sources), executor, device
        # A shard's size is unknown until it is read, so it counts as a full one.
        sizes = np.array([1e6 if isinstance(p, Shard) else sum(s.rows for s in p) for p in self._parts])
        quotas = _SAMPLE_STEPS * sizes / sizes.sum()
        surveys = []
        for done, survey in enumerate(
            map_blocks(_survey, enumerate(zip(self._parts, quotas, strict=True)), executor)
        ):
            announce("reading the steps", done / len(quotas))
            surveys += survey
        self.count = sum(survey.count for survey in surveys)
        if self.count < _FEWEST_STEPS:
            raise ValueError(
                f"the paths hold {self.count} steps between complete observations, and at least "
                f"{_FEWEST_STEPS} are needed; if each individual was seen once, the data are snapshots"
            )
        self.names = surveys[0].names
        for names in {survey.names for survey in surveys}:
            check_same_system(self.names, names, "one of the files")
        sample = Steps.join([survey.sample for survey in surveys])
        self._sample = sample[np.random.default_rng(0).permutation(len(sample))]
        self._glance = self._sample[:_GLANCE_STEPS]
        self._typical_step = float(np.median(self._glance.durations))
        self._long_step = 4 * float(np.quantile(self._glance.durations, 0.8))
        self._pinned_sensor = settings.per_state("sensor_noise", self.names)
        trust = trust_in(self._glance.durations, self._long_step)
        moves = (self._glance.end - self._glance.start)[1 : 1 + len(self.names.state)]
        self._roughness = moves**2 @ trust / (self._glance.durations @ trust)

    @property
    def inputs(self) -> Array:
        ends = extremes_first(self._sample.end)[:, : 2 * len(self._sample.end)]
        return np.hstack([ends, extremes_first(self._sample.start)])

    def typical_size(self, pattern: Array) -> float:
        if pattern.ndim == 1:
            return float(np.sqrt(pattern @ self._roughness / self._typical_step))
        sizes = np.sqrt(np.outer(self._roughness, self._roughness))[pattern != 0] / pattern[pattern != 0]
        return float(sizes.max())

    def frequencies(self, pilot: LearnedSDE) -> list[float]:
        steps = self._sample[: 2 * _GLANCE_STEPS]
        errors = Residuals(steps, pilot, self._typical_step).current * trust_in(
            steps.durations, self._long_step
        )
        affine = pilot.domain.standardise(steps.start)
        affine[TIME] = 1
        return find_frequencies(steps.start[TIME] + steps.durations / 2, errors, affine, self._typical_step)

    @property
    def sensor_noise(self) -> Array:
        return np.sqrt(self._last_sensor)

    def _noise(self, pilot: LearnedSDE, steps: Steps) -> StepNoise:
        residuals = Residuals(steps, pilot, self._typical_step)
        noise = StepNoise.measure(residuals, trust_in(steps.durations, self._long_step), self._pinned_sensor)
        self._last_sensor = noise.sensor
        return noise

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        steps = self._glance if effort is Effort.GLANCE else self._sample
        if effort is Effort.SAMPLE:  # many features are wanted only where the signal is strong
            work = layout.drift_features.size * 200 + max(len(o.columns) for o in layout.outputs) ** 2
            steps = steps[: max(_SAMPLE_WORK // work, _GLANCE_STEPS)]
        noise = self._noise(pilot, self._sample if effort is Effort.ALL else self._glance)
        known = self._pinned_sensor is not None
        job = Accumulator(layout, pilot, noise, self._long_step, self._typical_step, known, self._device)
        if effort is not Effort.ALL or len(steps) == self.count:
            size = -(-len(steps) // 4) if len(steps) > 8000 else len(steps)
            return job.equations(reduce(add, map_blocks(job, (steps[s] for s in slices(len(steps), size)))))
        total = job(steps[:0])
        for done, sums in enumerate(map_blocks(partial(_accumulate, job), self._parts, self._executor)):
            announce("fitting all the steps", done / len(self._parts))
            total += sums
        return job.equations(total)


def _survey(task: tuple[int, tuple[Part, float]]) -> list[_Survey]:
    """Count one part's steps, and sample about `quota` of them."""
    seed, (part, quota) = task
    stretches, rng = [stretch for group in groups_in(part) for stretch in group], np.random.default_rng(seed)
    share = quota / max(sum(stretch.rows for stretch in stretches), 1)
    surveys = []
    for names in dict.fromkeys(stretch.run.names for stretch in stretches):
        samples, counts = zip(*(s.steps(share, rng) for s in stretches if s.run.names == names), strict=True)
        surveys.append(_Survey(Steps.join(samples), sum(counts), names))
    return surveys


def _accumulate(job: Accumulator, part: Part) -> Sums:
    total = Sums({}, [], {}, 0)
    for group in groups_in(part):
        total += job(Steps.join([stretch.steps()[0] for stretch in group]))
    return total
