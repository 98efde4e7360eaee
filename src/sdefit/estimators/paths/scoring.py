"""Rounds on filtered rows. The filter depends on the model, so each round iterates to its fixed point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import state_input
from sdefit.data.readings import resolution_of
from sdefit.estimators.budget import within_budget
from sdefit.estimators.paths.filtered import FilteredRows
from sdefit.estimators.paths.sensitivities import Sums
from sdefit.estimators.paths.sensors import Scoring
from sdefit.estimators.rounds import Outcome, Rounds, Solution
from sdefit.estimators.rows import Effort
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.estimators.sources import Rows
from sdefit.model.observation import Observation
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout
from sdefit.regression.library import Library
from sdefit.regression.selection import Choice
from sdefit.terms.polynomials import Monomial

_UNKNOWNS = 1000  # in one round; the work on a reading grows with their square
_MOST_PASSES, _SHORTEST = 20, 0.1
_SETTLED = 0.03  # the mean square of a step, in standard errors
_SLACK, _FIRST_LOSS, _LATER_LOSS = 5.0, 0.05, 0.001  # log likelihood: in all, and on each reading


@dataclass(frozen=True, eq=False)
class _Step:
    """The way from `pilot` to the `solution` of its rows."""

    pilot: Outcome
    sums: Sums
    scoring: Scoring
    solution: Solution


class FilteredRounds(Rounds):
    def __init__(self, paths: FilteredRows, snapshots: WeakRows | None, settings: Settings) -> None:
        super().__init__(Rows(paths, snapshots), settings)
        self.paths = paths

    def linear(self, libraries: Sequence[Library]) -> Outcome:
        """Every linear term, from a random walk whose moves are half its own and half its sensors'."""
        readings, n, known = self.paths.readings, self.domain.n_states, self.paths.sensor_noise
        squares, rates, resolution = np.empty((3, n))
        for i, values in enumerate(readings.values.T):
            read = np.flatnonzero(~np.isnan(values))
            joined = np.diff(readings.paths[read]) == 0
            moves, durations = np.diff(values[read])[joined], np.diff(readings.times[read])[joined]
            squares[i] = np.mean(moves**2) if moves.any() else self.domain.scale[self.domain.states][i] ** 2
            rates[i] = squares[i] / (np.median(durations) if len(moves) else self.paths.typical_step)
            resolution[i] = resolution_of(moves[None])[0]
        sensors = Observation(np.diag(squares / 4), np.zeros(n), resolution)
        start = self.random_walk(libraries, rates / 2)
        start = start.recording(
            observation=(sensors if known is None else Observation.independent(known)).as_lists()
        )
        drift = [replace(library, required=library.terms) for library in libraries[:n]]
        # From so far off, whole steps overshoot into drifts that are too fast for the readings to show.
        outcome = self.refit(start, [*drift, *libraries[n:]], Effort.FIRST_GLANCE, longest=0.5)
        # Rows hold the gain fixed, and so understate the evidence for a state's pull on itself. It stays.
        choices = [
            Choice(replace(library, required=(*library.required, Monomial((state_input(i),)))), choice.priors)
            for i, (library, choice) in enumerate(zip(libraries[:n], outcome.choices, strict=False))
        ]
        return replace(outcome, choices=[*choices, *outcome.choices[n:]])

    def refit(
        self, pilot: Outcome, libraries: Sequence[Library], effort: Effort, longest: float = 1.0
    ) -> Outcome:
        """Choose terms about the pilot, then take damped steps of Fisher scoring with those terms."""
        libraries = within_budget(libraries, pilot.choices, _UNKNOWNS)
        blocks = self.paths.blocks_for(layout := self.lay_out(libraries), effort)
        noise = self.paths.row_noise(pilot.model, effort)
        sums = self.paths.sums(layout, pilot.model, blocks, noise)
        step = first = self._step(sums, layout, effort, pilot, libraries, choose=True)
        # Dropping and shrinking terms loses likelihood. Later steps lose it only by not being exact.
        slack, length, last_size = _SLACK / first.sums.count, longest, np.inf
        least = first.sums.mean_log_likelihood - slack - _FIRST_LOSS
        for _ in range(_MOST_PASSES if blocks else 1):  # on all of a large record, two steps are enough
            trial, weights = self._taken(step, length)
            kept = [replace(c.library, terms=tuple(c.priors)) for c in trial.choices if c.priors]
            sums = self.paths.sums(layout := self.lay_out(kept), trial.model, blocks, noise)
            if sums.mean_log_likelihood <= least:
                length /= 2
            else:
                following = self._step(sums, layout, effort, trial, kept, choose=False)
                least = max(least, sums.mean_log_likelihood - slack - _LATER_LOSS)
                move = self._taken(following, 1.0)[1] - (
                    weights[_is_kept(trial)] if step is first else weights
                )
                step, size = following, float(move @ following.scoring.equations.gram @ move)
                if size < _SETTLED * len(move):
                    break
                length, last_size = (min(2 * length, longest) if size <= last_size else length / 2), size
            if length < _SHORTEST:
                return replace(step.pilot, glitches=step.sums.glitch_times)
        outcome = self._taken(step, length)[0]
        return replace(outcome, evidence=first.solution.evidence, glitches=step.sums.glitch_times)

    def _step(
        self,
        sums: Sums,
        layout: Layout,
        effort: Effort,
        pilot: Outcome,
        libraries: Sequence[Library],
        *,
        choose: bool,
    ) -> _Step:
        scoring = self.paths.scoring(sums, pilot.model)
        system = scoring.equations + self._modest_drift(layout)
        if self.rows.snapshots:
            system += self.rows.snapshots.equations(layout, pilot.model, effort)
        return _Step(pilot, sums, scoring, self.solve(pilot, libraries, layout, [system], choose=choose))

    def _modest_drift(self, layout: Layout) -> NormalEquations:
        """A prior worth one step: the drift is about as large as the readings' moves, or smaller.

        The likelihood alone cannot rule out a drift that is too fast to show between readings.
        """
        features, gram = layout.drift_features.values(self.support[:, -200:]), np.zeros((layout.size,) * 2)
        for output, span in zip(layout.outputs, layout.spans, strict=True):
            if output.is_drift and (size := self.paths.typical_size(output.pattern)):
                rows = features[output.columns] / size
                gram[span, span] = rows @ rows.T / rows.shape[1]
        return NormalEquations(gram, np.zeros(layout.size), 0)

    def _taken(self, step: _Step, length: float) -> tuple[Outcome, Array]:
        """The outcome and the weights after this share of a step."""
        posterior, score = step.solution.posterior, step.scoring.score
        factor = posterior.covariance_factor
        shift = length * self._off_zero(step.solution) - (1 - length) * score @ factor
        shorter = replace(posterior, mean=posterior.mean + factor @ shift)
        outcome, weights = self.outcome(step.pilot, replace(step.solution, posterior=shorter), final=True)
        sensors = step.scoring.observation(weights, length)
        squares = np.mean(self.support[self.domain.states] ** 2, axis=1)
        outcome = outcome.recording(
            sensor_noise=np.sqrt(sensors.variances(squares)).tolist(),
            sensor_variance_error=step.scoring.errors(factor, squares).tolist(),
            observation=sensors.as_lists(),
        )
        return outcome, weights

    def _off_zero(self, solution: Solution) -> Array:
        """The whitened move to the posterior's mode, where each state's mean variance `a` has the prior √a.

        The likelihood often peaks at zero when it cannot tell. This prior (Chung and others, 2013) keeps the
        variance about a standard error above that, and leaves one that is well known as it is.
        """
        layout, posterior = solution.layout, solution.posterior
        features = layout.diffusion_features.values(self.support).mean(1)
        loadings = np.zeros((self.domain.n_states, layout.size))
        for output, span in zip(layout.outputs, layout.spans, strict=True):
            if not output.is_drift:
                loadings[:, span] = np.outer(output.pattern.diagonal(), features[output.columns])
        spread = loadings @ posterior.covariance_factor
        errors = np.linalg.norm(spread, axis=1) + 1e-300
        z = loadings @ posterior.mean / errors
        rises = (np.hypot(z, 2**0.5) - z) / 2
        return np.asarray(np.linalg.lstsq(spread / errors[:, None], rises, rcond=1e-6)[0])


def _is_kept(outcome: Outcome) -> Array:
    """Which of its libraries' unknowns belong to the terms that were chosen."""
    return np.concatenate(
        [np.full(term.size, term in c.priors) for c in outcome.choices for term in c.library.terms]
    )
