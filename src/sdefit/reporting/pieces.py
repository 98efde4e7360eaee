"""Taking parts of experiments: to hold some out, and to bound the work on the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from sdefit.compute.arrays import evenly
from sdefit.data.experiment import Experiment, as_experiments
from sdefit.data.steps import Steps, cut_into_steps
from sdefit.model.forecast import CLOUD
from sdefit.model.observation import without_glitches
from sdefit.model.score import after_start

_STEPS = 60_000
_MOST_RUNS = 300
_SHORTEST_STRETCH = 3000  # rows, where a record has them: memory shows only along a path


def hold_out(
    runs: Experiment | Iterable[Experiment], *, share: float = 0.2
) -> tuple[list[Experiment], list[Experiment]]:
    """Split data into a part to fit and a part to test on.

    With three experiments or more, whole ones are held out, evenly spaced in their order. With fewer, each
    gives up some of its individuals or, if it has fewer than five, the end of its record.

    Parameters
    ----------
    share : float
        About how much to hold out, up to a half.
    """
    if not 0 < share <= 0.5:
        raise ValueError(f"share must be above 0 and at most 0.5, not {share}")
    experiments = as_experiments(runs)
    groups = grouped(experiments)
    if len(groups) < 3 <= len(experiments):  # paths with times of their own
        groups = [[run] for run in experiments]
    if len(groups) < 3:
        halves = [_split(run, share) for run in experiments]
        return [kept for kept, _ in halves], [held for _, held in halves]
    held = evenly(range(len(groups)), max(round(share * len(groups)), 1))
    return (
        [run for i, group in enumerate(groups) if i not in held for run in group],
        [run for i in held for run in groups[i]],
    )


def _split(run: Experiment, share: float) -> tuple[Experiment, Experiment]:
    if individuals(run) >= 5 and run.tracked:
        held = np.array(evenly(range(individuals(run)), max(round(share * individuals(run)), 1)))
        kept, test = (
            replace(run, observations=run.states[paths], control=run.control.for_paths(paths))
            for paths in (np.setdiff1d(np.arange(individuals(run)), held), held)
        )
        return kept, test
    if individuals(run) >= 5:
        rng = np.random.default_rng(0)
        parts = [
            np.split(rng.permutation(cloud), [max(round(share * len(cloud)), 1)]) for cloud in run.samples
        ]
        few, most = zip(*parts, strict=True)
        return replace(run, observations=most), replace(run, observations=few)
    cut = round((1 - share) * len(run.times))
    if min(cut, len(run.times) - cut) < 2:
        raise ValueError(
            f"{run} is too short to hold out a share of {share}; record more, or raise the share"
        )
    return run.piece(rows=slice(cut)), run.piece(rows=slice(cut, None))


def grouped(runs: Sequence[Experiment]) -> list[list[Experiment]]:
    """The runs that share a label, together."""
    groups: dict[str | int, list[Experiment]] = {}
    for i, run in enumerate(runs):
        groups.setdefault(run.label or i, []).append(run)
    return list(groups.values())


def individuals(run: Experiment) -> int:
    """How many paths there are, or how many individuals in the smallest snapshot."""
    return len(run.states) if run.tracked else min(map(len, run.samples))


def size(run: Experiment) -> int:
    """How many rows have every state."""
    return int((~np.isnan(run.states).any(2)).sum()) if run.tracked else sum(map(len, run.samples))


def is_record(run: Experiment) -> bool:
    """Whether each path is forecast by itself, there being too few to stand for a distribution."""
    return run.tracked and len(run.states) < CLOUD


def can_forecast(run: Experiment) -> bool:
    """Whether something was observed after a complete start."""
    return bool(after_start(run.states).any()) if run.tracked else len(run.times) > 1


def thinned(run: Experiment, count: int) -> Experiment:
    """At most `count` individuals, taken at regular intervals."""
    if run.tracked:
        return run.piece(paths=slice(None, None, -(-len(run.states) // count)))
    return replace(run, observations=tuple(cloud[:: -(-len(cloud) // count)] for cloud in run.samples))


def sample_steps(runs: Sequence[Experiment]) -> Steps | None:
    """A bounded number of steps, in order along each path; None if no path has one."""
    return steps_of(sample_paths(runs))


def steps_of(parts: Sequence[Experiment]) -> Steps | None:
    steps = [cut_into_steps(part)[0] for part in parts]
    return Steps.join(steps) if sum(map(len, steps)) else None


def sample_paths(runs: Sequence[Experiment]) -> list[Experiment]:
    """Stretches of tracked paths with a bounded number of rows, without their glitches."""
    tracked = evenly([run for run in runs if run.tracked], _MOST_RUNS)
    longest = max((len(run.times) for run in tracked), default=1)
    chosen, parts = evenly(tracked, max(_STEPS // min(longest, _SHORTEST_STRETCH), 1)), []
    for run in chosen:
        quota = _STEPS // len(chosen)
        some = thinned(run, max(quota // len(run.times), 1))
        # The first rows of a path that was padded to share its times may all be empty.
        first = int((~np.isnan(some.states).any(2)).any(0).argmax())
        parts.append(some.piece(rows=slice(first, first + quota)))
    return without_glitches(parts)[0] if parts else []


def typical_step(runs: Sequence[Experiment]) -> float:
    """The median time between observations."""
    return float(np.median(np.concatenate([np.diff(run.times[:10_000]) for run in evenly(runs, _MOST_RUNS)])))
