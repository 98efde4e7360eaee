"""A model's coefficients where the data was, and the time scales that follow from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sdefit.arrays import Array
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.fitting.transition.steps import Steps, Stretch
from sdefit.kernels.domain import TIME, Domain
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE
from sdefit.reporting.pieces import evenly, piece, thinned

_STEPS = 60_000
_MOST_RUNS = 300
_SHORTEST_STRETCH = 3000  # rows, where a record has them: memory shows only along a path
_POINTS = 2000


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A model, with a sample `inputs` (D, P) of its training data, or of the runs if it is handwritten."""

    model: SDE
    names: Names
    inputs: Array

    @classmethod
    def of(cls, model: SDE, runs: Sequence[Experiment]) -> "Dynamics":
        if runs:
            check_same_system(model.names or runs[0].names, runs[0].names, "runs")
        if isinstance(model, LearnedSDE):
            return cls(model, model.names, model.support)
        if not runs:
            raise ValueError("a handwritten SDE has no data of its own; pass runs to say where to look")
        steps = sample_steps(runs)
        if steps is not None:
            inputs = np.random.default_rng(0).permutation(steps.start, axis=1)[:, :_POINTS]
        else:
            from sdefit.fitting.strong.points import survey

            inputs = survey(list(runs))[1]
        return cls(model, model.names or runs[0].names, inputs)

    @cached_property
    def domain(self) -> Domain:
        return Domain.around(self.inputs, len(self.names.state))

    def drift(self, z: Array) -> Array:
        """`b` (n, P) at inputs (D, P)."""
        return self._evaluate(self.model.drift, z)

    def diffusion(self, z: Array) -> Array:
        """`a` (n, n, P) at inputs (D, P)."""
        return self._evaluate(self.model.diffusion, z)

    def _evaluate(self, function: Callable[[ArrayLike, Array, Array], Array], z: Array) -> Array:
        x, u = z[self.domain.states].T, z[self.domain.controls].T
        if isinstance(self.model, LearnedSDE):
            return np.moveaxis(function(z[TIME], x, u), 0, -1)
        # A handwritten function may rely on what the simulator gives it: one time in each call.
        order = np.argsort(z[TIME])
        groups = np.split(order, 1 + np.flatnonzero(np.diff(z[TIME, order])))
        values = np.concatenate([function(float(z[TIME, rows[0]]), x[rows], u[rows]) for rows in groups])
        return np.moveaxis(values[np.argsort(order)], 0, -1)

    @cached_property
    def fastest_rate(self) -> float:
        """The largest eigenvalue of the drift's local slope, at a typical point."""
        z, slopes = self.inputs[:, -200:], []
        for i in range(self.domain.size)[self.domain.states]:
            nudge = 0.25 * self.domain.scale[i] * np.eye(len(z))[:, [i]]
            slopes.append((self.drift(z + nudge) - self.drift(z - nudge)) / (2 * nudge[i]))
        jacobians = np.nan_to_num(np.transpose(slopes, (2, 1, 0)))
        return float(np.median(np.abs(np.linalg.eigvals(jacobians)).max(1)))

    @cached_property
    def memory(self) -> float:
        """The time over which a path forgets its start.

        It is the slowest decay of the drift's linear trend, unless noise alone crosses the data sooner.
        """
        design = self.domain.standardise(self.inputs)
        design[TIME] = 1
        slopes = np.linalg.lstsq(design.T, self.drift(self.inputs).T, rcond=1e-6)[0]
        states = self.domain.states
        decay = -float(np.linalg.eigvals(slopes[states].T / self.domain.scale[states]).real.max())
        noise = np.diagonal(self.diffusion(self.inputs)).mean(0)
        rate = max(decay, float((noise / (2 * self.domain.scale[states] ** 2)).min()))
        return 1 / rate if rate > 0 else np.inf


def sample_steps(runs: Sequence[Experiment]) -> Steps | None:
    """A bounded number of steps, in order along each path; None if no path has one."""
    tracked = evenly([run for run in runs if run.tracked], _MOST_RUNS)
    longest = max((len(run.times) for run in tracked), default=1)
    chosen, parts = evenly(tracked, max(_STEPS // min(longest, _SHORTEST_STRETCH), 1)), []
    for run in chosen:
        quota = _STEPS // len(chosen)
        some = thinned(run, max(quota // len(run.times), 1))
        # The first rows of a path that was padded to share its times may all be empty.
        first = int((~np.isnan(some.states).any(2)).any(0).argmax())
        parts.append(Stretch(piece(some, rows=slice(first, first + quota)), continues=False).steps()[0])
    return Steps.join(parts) if sum(map(len, parts)) else None


def typical_step(runs: Sequence[Experiment]) -> float:
    """The median time between observations."""
    return float(np.median(np.concatenate([np.diff(run.times[:10_000]) for run in evenly(runs, _MOST_RUNS)])))


def rounded(value: float) -> str:
    """Three digits, as 1460 rather than 1.46e+03."""
    return f"{float(f'{value:.3g}'):g}"


def duration(value: float, names: Names) -> str:
    """A length of time in words."""
    number, unit = rounded(value), names.time_unit or ""
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}".strip()
