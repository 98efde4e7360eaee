"""Choosing the hyperparameters: held-out residuals make a shortlist, and held-out forecasts decide."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME, in_input_order
from sdefit.estimators.strong.matching import Candidate, density_level
from sdefit.estimators.strong.options import StrongOptions
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.estimators.strong.trials import Trials

_RIDGES = 1 / 10 ** np.arange(9)
_LADDER = np.array([np.inf, 6, 3, 1.5, 0.75, 0.375, 0.19])  # length scales, in standard deviations
_TIME_RUNGS, _STATE_RUNGS, _CONTROL_RUNGS = (0, 4, 6), (2, 3), (0, 2)  # places on the ladder to start from
_REFINEMENTS, _SHORTLIST = 10, 5
_MOST_STATES_FOR_FULL = 3
_GAIN = 0.3  # over √individuals: a smaller gain in law distance is the snapshots' own noise


class Search:
    """Varies whatever is not pinned. `ranking` then lists the candidates, best first."""

    def __init__(self, trials: Trials, options: StrongOptions, bandwidths: Bandwidths) -> None:
        self.trials, self.options, self.bandwidths = trials, options, bandwidths
        matching = trials.matching
        self.settings, self.domain = matching.settings, matching.domain
        self.structure = "constant" if self.settings.diffusion == "auto" else self.settings.diffusion
        unit = 1.0
        if not matching.moving:  # the published ridge has units
            unit = density_level(trials.points(bandwidths)) ** 2 / np.mean(
                self.domain.scale[self.domain.states] ** 2
            )
        self.ridges: list[float] = [self.settings.ridge] if self.settings.ridge else (unit * _RIDGES).tolist()
        individuals = np.median(np.concatenate([clouds.sizes for clouds in matching.clouds]))
        self.margin = _GAIN / float(np.sqrt(individuals))
        if trials.holds_out_experiments:  # their noise cannot be fitted, and it averages out
            self.margin /= len(trials.forecasts)
        self.errors: dict[Candidate, float] = {}
        self.leaders: list[Candidate] = []

    def ranking(self) -> list[Candidate]:
        pinned = self.settings.scales_for(self.trials.matching.runs[0].names)
        shortlist = self._shortlist() if pinned is None else [self._with_best_ridge(pinned)[1]]
        announce("comparing forecasts")
        for candidate in shortlist:
            self._try(candidate)
            self._try_ridges(candidate, +1, once=True)
        best = self.leaders[-1]
        if self.settings.diffusion == "auto" and np.isfinite(best.length_scales).any():
            self._try(replace(best, diffusion="diagonal"))
            if 1 < self.domain.n_states <= _MOST_STATES_FOR_FULL:
                self._try(replace(best, diffusion="full"))
        for direction in (+1, -1):
            self._try_ridges(self.leaders[-1], direction)
        if not self.options.bandwidth:
            self._try_wider()
        return self.leaders[::-1]

    def _try(self, candidate: Candidate) -> bool:
        """Whether it takes the lead."""
        if candidate in self.errors:
            return False
        to_beat = self.errors[self.leaders[-1]] - self.margin if self.leaders else np.inf
        self.errors[candidate] = self.trials.forecast_error(candidate, to_beat)
        if leads := not self.leaders or self.errors[candidate] < to_beat:
            self.leaders.append(candidate)
        return leads

    def _try_ridges(self, candidate: Candidate, direction: int, *, once: bool = False) -> None:
        """Raise or lower the ridge for as long as that helps."""
        for ridge in sorted(self.ridges, reverse=direction < 0):
            beyond = direction * (ridge - candidate.ridge) > 0
            if beyond and (not self._try(replace(candidate, ridge=ridge)) or once):
                return

    def _try_wider(self) -> None:
        """Derivatives need more smoothing than the likelihood asks for."""
        widest = 1.0 if self.trials.matching.moving else 3 * self.bandwidths.bandwidth
        while (best := self.leaders[-1]).bandwidths.bandwidth < widest:
            wider = replace(best.bandwidths, bandwidth=min(1.5 * best.bandwidths.bandwidth, widest))
            if not self._try(replace(best, bandwidths=wider)):
                return

    def _shortlist(self) -> list[Candidate]:
        """The simplest model, which is the fallback, then the best by residual."""
        found: dict[tuple[int, ...], tuple[float, Candidate]] = {}

        def visit(many: Iterable[tuple[int, ...]]) -> None:
            for rungs in many:
                if rungs not in found:
                    announce("choosing length scales")
                    found[rungs] = self._with_best_ridge(_LADDER[list(rungs)] * self.domain.scale)

        def ranked() -> list[tuple[int, ...]]:
            return sorted(found, key=lambda rungs: found[rungs][0])

        visit(self._starts([0]))
        # A kernel in all the states is by far the dearest, so it must first help the best without them.
        stateless = ranked()[0]
        visit(rungs for rungs in self._starts(_STATE_RUNGS) if self._without_states(rungs) == stateless)
        if ranked()[0] != stateless:
            visit(self._starts(_STATE_RUNGS))
        for _ in range(_REFINEMENTS):
            fresh = (near for rungs in ranked() for near in self._neighbours(rungs) if near not in found)
            visit(itertools.islice(fresh, 1))
        simplest = next(iter(found))
        # A residual hardly sees what a spurious input costs a forecast, so each set of inputs has one place.
        best_with_inputs = {tuple(map(bool, rungs)): rungs for rungs in reversed(ranked())}
        varied = [rungs for rungs in ranked() if rungs in best_with_inputs.values()]
        picks = sorted(varied[:_SHORTLIST], key=np.count_nonzero)
        return [found[rungs][1] for rungs in dict.fromkeys([simplest, *picks, *ranked()[:2]])]

    def _starts(self, state_rungs: Iterable[int]) -> Iterator[tuple[int, ...]]:
        domain = self.domain
        for t, x, u in itertools.product(_TIME_RUNGS, state_rungs, _CONTROL_RUNGS):
            rungs = in_input_order(t, [x] * domain.n_states, [u] * domain.n_controls)
            yield tuple((domain.varies * rungs).tolist())

    def _without_states(self, rungs: tuple[int, ...]) -> tuple[int, ...]:
        return in_input_order(rungs[TIME], [0] * self.domain.n_states, rungs[self.domain.controls])

    def _neighbours(self, rungs: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for move, i in itertools.product((1, -1), np.flatnonzero(self.domain.varies)):
            if 0 <= rungs[i] + move < len(_LADDER) and (rungs[i] or i != TIME):
                yield (*rungs[:i], rungs[i] + move, *rungs[i + 1 :])

    def _with_best_ridge(self, length_scales: Array) -> tuple[float, Candidate]:
        candidate = Candidate(self.bandwidths, tuple(length_scales.tolist()), self.structure, self.ridges[0])
        return self.trials.best_ridge(candidate, self.ridges)
