"""One pass over the paths that counts their steps and keeps a bounded number for the search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import Array, spaced
from sdefit.compute.parallel import Executor, map_blocks
from sdefit.compute.progress import announce
from sdefit.data.experiment import Names, check_same_system
from sdefit.data.shards import Shard
from sdefit.data.steps import Steps
from sdefit.estimators.paths.steps import Part, groups_in
from sdefit.estimators.rows import TooLittleData

_SAMPLE_STEPS = 120_000
_EXCERPT_STEPS = 12_000
_MOST_EXCERPTS = 12
_SHARD_ROWS = 1_000_000  # a guess: a shard's size is unknown until it is read
_FEWEST_STEPS = 5


@dataclass(frozen=True, eq=False)
class Survey:
    """A random `sample` of the `count` steps, and an `excerpt` of consecutive ones."""

    sample: Steps
    excerpt: Steps
    count: int
    names: Names
    slowest: float  # the usual step of the stretch with the longest ones
    glitches: list[float]  # their times
    labels: set[str]  # of the experiments in shards


@dataclass(frozen=True, eq=False)
class _Task:
    part: Part
    seed: int
    sample_steps: float
    excerpt_steps: int
    stride: int


def survey(parts: Sequence[Part], executor: Executor | None, stride: int = 1) -> Survey:
    sizes = np.array([_SHARD_ROWS if isinstance(p, Shard) else sum(s.rows for s in p) for p in parts])
    excerpts = set(spaced(len(parts), _MOST_EXCERPTS).tolist())
    tasks = [
        _Task(
            part,
            k,
            _SAMPLE_STEPS * sizes[k] / sizes.sum(),
            (k in excerpts) * _EXCERPT_STEPS // len(excerpts),
            stride,
        )
        for k, part in enumerate(parts)
    ]
    found: list[Survey] = []
    for done, surveys in enumerate(map_blocks(_survey_part, tasks, executor)):
        announce("reading the steps", done / len(tasks))
        found += surveys
    count = sum(part.count for part in found)
    if count < _FEWEST_STEPS:
        raise TooLittleData(
            f"the paths hold {count} steps between complete observations, and at least {_FEWEST_STEPS} are "
            "needed; if each individual was seen once, the data are snapshots"
        )
    whole = _merged(found)
    shuffled = whole.sample[np.random.default_rng(0).permutation(len(whole.sample))]
    return replace(whole, sample=shuffled)


def _survey_part(task: _Task) -> list[Survey]:
    stretches = [stretch for group in groups_in(task.part, task.stride) for stretch in group]
    # Every observation but a path's first ends a step.
    share = task.sample_steps / max(sum(stretch.rows - len(stretch.run.states) for stretch in stretches), 1)
    rng, wanted, surveys = np.random.default_rng(task.seed), task.excerpt_steps, []

    def pick(count: int) -> Array:
        return np.append(np.arange(min(count, wanted)), np.flatnonzero(rng.random(count) < share))

    for stretch in stretches:
        steps, count = stretch.steps(pick)
        taken = min(count, wanted)
        times = stretch.run.times
        usual = float(np.median(np.diff(times))) if len(times) > 5 else 0.0
        glitches = times[stretch.glitches[1]].tolist()
        labels = {stretch.run.label} if isinstance(task.part, Shard) else set()
        surveys.append(
            Survey(steps[taken:], steps[:taken], count, stretch.run.names, usual, glitches, labels)
        )
        wanted -= taken
    return [_merged(surveys)] if surveys else []


def _merged(surveys: list[Survey]) -> Survey:
    for names in {part.names for part in surveys}:
        check_same_system(surveys[0].names, names, "one of the files")
    sample, excerpt = Steps.join([s.sample for s in surveys]), Steps.join([s.excerpt for s in surveys])
    count, slowest = sum(s.count for s in surveys), max(s.slowest for s in surveys)
    glitches, labels = [t for s in surveys for t in s.glitches], {name for s in surveys for name in s.labels}
    return Survey(sample, excerpt, count, surveys[0].names, slowest, glitches, labels)
