"""The order of a fit's rounds: linear terms, then which inputs, then length scales, then all the data."""

from dataclasses import replace
from functools import cached_property
from itertools import filterfalse, islice

import numpy as np

from sdefit.compute.arrays import Array, varies
from sdefit.compute.parallel import map_blocks
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME
from sdefit.estimators.libraries import Libraries, wants_detail
from sdefit.estimators.paths.free_runs import FreeRuns
from sdefit.estimators.rounds import Outcome, Rounds
from sdefit.estimators.rows import Effort
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.forecasts import Forecast
from sdefit.estimators.sources import Rows
from sdefit.model.field import Field
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.regression.library import Library
from sdefit.terms.kernels import is_joint
from sdefit.terms.polynomials import CONSTANT

_MOST_LINEAR_ROUNDS = 15
_MOST_REFINEMENTS, _MOST_COUPLED_REFINEMENTS = 3, 6
_STEPS_PER_TERM, _MOST_PILOT_TERMS = 5, 35
_NEAR_FLOOR = 1.2  # of the error that sampling alone gives
_ALIKE = 0.5  # the correlation from which two states' variances may be one function
_FEW_STEPS, _FEW_INDIVIDUALS = 30_000, 400_000  # below these, a more thorough search is cheap


class Search:
    def __init__(self, rows: Rows, settings: Settings) -> None:
        self.rows, self.settings, self.rounds = rows, settings, Rounds(rows, settings)
        self.domain, self.n = self.rounds.domain, self.rounds.domain.n_states
        self.libraries = Libraries(self.domain, self.rounds.support, settings)
        self._waves: list[float] = []
        self._errors: dict[Outcome, float] = {}

    def run(self) -> Outcome:
        outcome, snapshots = self._search(), self.rows.snapshots
        if not snapshots or self.rows.count >= _FEW_INDIVIDUALS:
            return outcome
        # With few rows, the first pilots' misfit can pass for noise, and then no term seems to be needed.
        if self._error(outcome) < _NEAR_FLOOR * self._floor:
            return outcome
        strict = replace(self.rows, snapshots=snapshots.with_sampling_noise_only())
        other = Search(strict, self.settings)._search()
        return other if self._error(other) < 0.85 * self._error(outcome) else outcome

    def _search(self) -> Outcome:
        linear = self._linear(self.libraries.affine())
        if (scales := self.settings.scales_for(self.rows.names)) is not None:
            return self._one_kernel(linear, self.domain.varies * self.domain.scale / scales)
        history = self._choose_scales(self._choose_inputs(self._generous_if_quieter(linear)))
        announce("fitting all the data")
        last = self._scalar_if_better(history[-1]) if self.settings.diffusion == "auto" else history[-1]
        outcome = self.rounds.both(last, self.libraries.settled(last.choices, self._waves), Effort.ALL)
        if self.settings.ridge is not None:
            return self._one_kernel(outcome, outcome.finest_rates)
        if self.rows.snapshots and not outcome.is_affine:
            outcome = self._best_forecaster(outcome, history)
        if self.rows.paths and (runs := self.rows.paths.free_runs_if_in_doubt(outcome.model)):
            outcome = self._linear_if_safer(outcome, runs)
        return outcome

    def _linear(self, libraries: list[Library]) -> Outcome:
        """Repeat a linear fit until it agrees with its pilot. Coarse or noisy steps take longest."""
        announce("measuring the noise")
        outcome = self.rounds.nothing(libraries)
        together = self.rows.couples_outputs
        for done in range(5 if together else _MOST_LINEAR_ROUNDS):
            before = outcome.model.drift_field.slope * self.domain.scale
            outcome = self.rounds.refit(
                outcome, libraries if together else libraries[: self.n], Effort.GLANCE
            )
            after = outcome.model.drift_field.slope * self.domain.scale
            if done and (np.abs(after - before).sum(1) <= 0.01 * np.abs(after).sum(1)).all():
                break
        return outcome if together else self.rounds.refit(outcome, libraries[self.n :], Effort.GLANCE)

    def _generous_if_quieter(self, linear: Outcome) -> Outcome:
        """In a short record a linear pilot's misfit passes for noise, and drowns the terms that it lacks."""
        paths = self.rows.paths
        if not paths or self.rows.snapshots or paths.count >= _FEW_STEPS:
            return linear
        pilot, noise = linear.model, paths.lasting_noise(linear.model)
        for libraries in map(self.libraries.polynomial, (1, 2, 3)):
            if len(libraries[0].terms) > min(paths.count // _STEPS_PER_TERM, _MOST_PILOT_TERMS):
                break
            model = self._linear([*libraries, *self.libraries.affine()[self.n :]]).model
            if ((left := paths.lasting_noise(model)) < 0.5 * noise).any() and not paths.errors_persist(model):
                pilot, noise = model, left
        return replace(linear, model=pilot)

    def _linear_with_every_input(self) -> Outcome:
        libraries = [
            *self.libraries.fixed(np.zeros(self.domain.size))[: self.n],
            *self.libraries.affine()[self.n :],
        ]
        return self.rounds.both(self._linear(libraries), libraries, Effort.ALL)

    def _one_kernel(self, outcome: Outcome, rates: Array) -> Outcome:
        for effort in (Effort.GLANCE, Effort.SAMPLE, Effort.SAMPLE, Effort.ALL):
            outcome = self.rounds.both(outcome, self.libraries.fixed(rates), effort)
        return outcome

    def _with_varying_noise(self, outcome: Outcome) -> Outcome:
        """Under a constant diffusion, flexible terms would fit the noisiest places, or stand in for it."""
        drift = self.libraries.affine()[: self.n] if self.rows.couples_outputs else []
        for _ in range(2 if drift else 3):
            libraries = [*drift, *self.libraries.parabolic(outcome.choices[self.n :])]
            outcome = self.rounds.refit(outcome, libraries, Effort.GLANCE)
            if not outcome.model.diffusion_field.inputs.any():
                break
        return outcome

    def _choose_inputs(self, outcome: Outcome) -> Outcome:
        announce("choosing the inputs")
        if not self.rows.couples_outputs or self.rows.count < _FEW_INDIVIDUALS:
            outcome = self._with_varying_noise(outcome)
        if paths := self.rows.paths:
            self._waves = [w * float(self.domain.scale[TIME]) for w in paths.frequencies(outcome.model)]
        for effort in (Effort.GLANCE, Effort.SAMPLE):
            outcome = self.rounds.both(outcome, self.libraries.wide(outcome.choices, self._waves), effort)
        if paths and paths.withdraw_false_sensor(outcome.model):
            return self._choose_inputs(self._linear(self.libraries.affine()))
        if paths and TIME in self.libraries.inputs and paths.time_is_a_proxy(outcome.model):
            self.libraries.inputs.remove(TIME)
            return self.rounds.both(outcome, self.libraries.wide(outcome.choices, self._waves), Effort.SAMPLE)
        return outcome

    def _choose_scales(self, outcome: Outcome) -> list[Outcome]:
        """Every outcome on the way to the last."""
        announce("choosing the length scales")
        history, together = [outcome], self.rows.couples_outputs
        # While the noise is overstated one input can pass for another, so all stay on offer if that is cheap.
        every_input = len(self.libraries.inputs) <= 4 and (together or self.rows.count < _FEW_STEPS)
        most = _MOST_COUPLED_REFINEMENTS if together else _MOST_REFINEMENTS
        for _ in range(0 if outcome.is_affine else most):
            libraries = self.libraries.finer(outcome.choices, self._waves, every_input=every_input)
            before, outcome = outcome, self.rounds.both(outcome, libraries, Effort.SAMPLE)
            history.append(outcome)
            # Coupled rows have unit noise only once the pilot's misfit has stopped shrinking.
            steady = abs(outcome.evidence - before.evidence) < 0.1 * abs(before.evidence)
            if steady if together else not wants_detail(outcome.choices):
                break
        return history

    def _scalar_if_better(self, outcome: Outcome) -> Outcome:
        """Try one function in place of the diagonal's separate ones, where all of them vary together."""
        n = self.n
        variances = diagonal_of(outcome.model.diffusion_at(self.rounds.support))
        if n == 1 or not varies(variances.T).all() or np.corrcoef(variances).min() < _ALIKE:
            return outcome
        libraries, levels = self.libraries.settled(outcome.choices, self._waves), variances.mean(1)
        varying = list(dict.fromkeys(term for library in libraries[n : 2 * n] for term in library.terms))
        terms = (*filterfalse(is_joint, varying), *islice(filter(is_joint, varying), 1))
        drift = libraries[:n] if self.rows.couples_outputs else []
        # With the same terms both trials get the same rows, without which evidence cannot be compared.
        separate, scalar = (
            self.rounds.refit(outcome, [*drift, *diagonal, *libraries[2 * n :]], Effort.SAMPLE)
            for diagonal in (
                [replace(library, terms=terms) for library in libraries[n : 2 * n]],
                [Library(np.diag(levels), terms, (CONSTANT,))],
            )
        )
        return scalar if scalar.evidence > separate.evidence else outcome

    def _linear_if_safer(self, outcome: Outcome, runs: FreeRuns) -> Outcome:
        """Where a state seems hidden, keep a nonlinear drift only if its free runs are clearly better."""
        announce("checking by forecasts")
        linear = self._linear_with_every_input()
        tuned = runs.tuned(linear.model.drift_field)
        if runs.prefers(outcome.model.drift_field, tuned):
            return outcome
        if self.rows.couples_outputs:  # the snapshots' rows have fixed the drift together with the diffusion
            return linear
        linear = self.rounds.refit(linear, self.libraries.wide(linear.choices, [])[self.n :], Effort.SAMPLE)
        linear = self.rounds.refit(linear, self.libraries.settled(linear.choices, [])[self.n :], Effort.ALL)
        return replace(linear, model=_with_drift(linear.model, tuned))

    def _best_forecaster(self, outcome: Outcome, earlier: list[Outcome]) -> Outcome:
        """Rows hold only where the data is, so a model can fit them and still send paths astray."""
        own, small = self._error(outcome), self.rows.count < _FEW_INDIVIDUALS
        if small and outcome.model.drift_field.inputs[:, TIME].any():  # time may stand in for an input
            earlier = [*earlier, self._linear_with_every_input()]
        elif own < self._floor * (0.7 if small else 1):
            return outcome
        # A linear model is worth a slightly larger error, since it holds under other controls too.
        errors = [self._error(candidate) * (0.8 if candidate.is_affine else 1) for candidate in earlier]
        return earlier[int(np.argmin(errors))] if min(errors) < 0.9 * own else outcome

    @cached_property
    def _forecasts(self) -> list[Forecast]:
        return self.rows.snapshots.forecasts() if self.rows.snapshots else []

    @property
    def _floor(self) -> float:
        return float(np.mean([trial.floor for trial in self._forecasts]))

    def _error(self, outcome: Outcome) -> float:
        """How far its forecasts are from the snapshots. Each outcome is simulated once."""
        if outcome not in self._errors:
            errors = map_blocks(lambda trial: trial.error(outcome.model), self._forecasts)
            self._errors[outcome] = float(np.mean(list(errors)))
        return self._errors[outcome]


def _with_drift(model: LearnedSDE, drift: Field) -> LearnedSDE:
    """The model with this drift, whose uncertainty is independent of the diffusion's."""
    noise = model.diffusion_field
    before, after = drift.covariance_factor.shape[2], noise.covariance_factor.shape[2]
    return replace(
        model,
        drift_field=replace(
            drift, covariance_factor=np.pad(drift.covariance_factor, ((0, 0), (0, 0), (0, after)))
        ),
        diffusion_field=replace(
            noise, covariance_factor=np.pad(noise.covariance_factor, ((0, 0), (0, 0), (before, 0)))
        ),
    )
