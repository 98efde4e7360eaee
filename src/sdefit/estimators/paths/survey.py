"""One pass over the paths that counts their steps and keeps a bounded sample for the search."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from sdefit.compute.parallel import Executor, map_blocks
from sdefit.compute.progress import announce
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.shards import Shard
from sdefit.data.steps import Steps, cut_into_steps
from sdefit.estimators.paths.parts import Part, cut, cut_into_parts, load, rows_in, windows
from sdefit.estimators.rows import TooLittleData

Result = TypeVar("Result")

_SAMPLE_STEPS = 120_000  # and half as many in the excerpt
_PIECE_ROWS = 2048
_SHARD_ROWS = 1_000_000  # a guess: a shard's size is unknown until it is read
FEWEST_STEPS = 5


@dataclass(frozen=True, eq=False)
class Survey:
    """What the search knows of the paths.

    Attributes
    ----------
    sample : random steps between complete readings
    excerpt : random pieces of the paths
    count : all the steps from one row with a reading to the next
    incomplete : the rows that have only some of the readings
    is_whole : whether the excerpt is all the data
    slowest : the usual step of the experiment that was read least often
    glitches : the times of the readings that were left out
    labels : those of the experiments in shards
    """

    names: Names
    sample: Steps
    excerpt: list[Experiment]
    count: int
    incomplete: int
    is_whole: bool
    slowest: float
    glitches: list[float]
    labels: set[str]
    parts: Sequence[Part] = ()
    executor: Executor | None = None

    def over_all(self, job: Callable[[list[Experiment]], Result]) -> Iterator[Result]:
        """The results of `job` on all the paths, a group at a time."""
        for done, results in enumerate(map_blocks(partial(_run, job), self.parts, self.executor)):
            announce("fitting all the steps", done / len(self.parts))
            yield from results


def survey(sources: Sequence[Experiment | Shard], executor: Executor | None) -> Survey:
    parts, found = cut_into_parts(sources), []
    sizes = np.array([_SHARD_ROWS if isinstance(part, Shard) else sum(map(rows_in, part)) for part in parts])
    tasks = zip(parts, range(len(parts)), _SAMPLE_STEPS * sizes / sizes.sum(), strict=True)
    for done, surveys in enumerate(map_blocks(_survey_part, tasks, executor)):
        announce("reading the steps", done / len(parts))
        found += surveys
    if (count := sum(part.count for part in found)) < FEWEST_STEPS:
        raise TooLittleData(
            f"the paths hold {count} steps between observations, and at least {FEWEST_STEPS} are "
            "needed; if each individual was seen once, the data are snapshots"
        )
    whole, rng = _merged(found), np.random.default_rng(0)
    sample = whole.sample[rng.permutation(len(whole.sample))]
    excerpt = [whole.excerpt[k] for k in rng.permutation(len(whole.excerpt))]
    return replace(whole, sample=sample, excerpt=excerpt, parts=parts, executor=executor)


def _run(job: Callable[[list[Experiment]], Result], part: Part) -> list[Result]:
    return [job(runs) for runs, _ in load(part)]


def _survey_part(task: tuple[Part, int, float]) -> list[Survey]:
    part, seed, wanted = task
    groups, rng, surveys = list(load(part)), np.random.default_rng(seed), []
    runs = [run for group, _ in groups for run in group]
    share = wanted / max(sum(rows_in(run) - len(run.states) for run in runs), 1)
    turn = rng.random()  # pieces are taken at regular intervals, so that no experiment is missed by chance
    for run in runs:
        steps, count = cut_into_steps(run, lambda count: np.flatnonzero(rng.random(count) < share))
        missing, incomplete, pieces = np.isnan(run.states), 0, []
        if missing.any():
            read = np.asarray(~missing.all(2))
            count, incomplete = int(read.sum() - read.any(1).sum()), int(missing[read].any(1).sum())
        for window in windows(run, _PIECE_ROWS):
            turn += min(share / 2, 1)
            if turn >= 1:
                turn, piece = turn - 1, cut(run, *window)
                pieces.append(replace(piece, observations=piece.states.copy()))
        usual = float(np.quantile(np.diff(run.times), 0.8)) if len(run.times) > FEWEST_STEPS else 0.0
        labels = {run.label} if isinstance(part, Shard) else set()
        surveys.append(Survey(run.names, steps, pieces, count, incomplete, share >= 2, usual, [], labels))
    glitches = [t for _, times in groups for t in times]
    return [replace(_merged(surveys), glitches=glitches)] if surveys else []


def _merged(surveys: list[Survey]) -> Survey:
    for names in {part.names for part in surveys}:
        check_same_system(surveys[0].names, names, "one of the files")
    return Survey(
        surveys[0].names,
        Steps.join([s.sample for s in surveys]),
        [piece for s in surveys for piece in s.excerpt],
        sum(s.count for s in surveys),
        sum(s.incomplete for s in surveys),
        all(s.is_whole for s in surveys),
        max(s.slowest for s in surveys),
        [t for s in surveys for t in s.glitches],
        {label for s in surveys for label in s.labels},
    )
