"""The order of a fit's rounds: linear terms, then which inputs, then length scales, then all the data."""

from dataclasses import replace
from itertools import filterfalse, islice

import numpy as np

from sdefit.compute.arrays import Array, varies
from sdefit.compute.progress import announce
from sdefit.data.domain import TIME
from sdefit.estimators.libraries import Libraries, wants_detail
from sdefit.estimators.rounds import Outcome, Rounds
from sdefit.estimators.rows import Effort
from sdefit.model.roots import diagonal_of
from sdefit.regression.library import Library
from sdefit.terms.kernels import is_joint
from sdefit.terms.polynomials import CONSTANT

_MOST_REFINEMENTS = 3  # and twice as many with snapshots
_ALIKE = 0.5  # the correlation from which two states' variances may be one function
FEW_STEPS, FEW_INDIVIDUALS = 30_000, 400_000  # below these, a more thorough search is cheap


class Search:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds, self.rows, self.settings = rounds, rounds.rows, rounds.settings
        self.domain, self.n = rounds.domain, rounds.domain.n_states
        self.libraries = Libraries(self.domain, rounds.support, self.settings)

    def linear(self) -> Outcome:
        announce("measuring the noise")
        return self.rounds.linear(self.libraries.affine())

    def from_linear(self, linear: Outcome) -> list[Outcome]:
        """The outcomes on the way from a linear model to the last, which has seen all the data."""
        if (scales := self.settings.scales_for(self.rows.names)) is not None:
            return [linear, self._one_kernel(linear, self.domain.varies * self.domain.scale / scales)]
        announce("choosing the inputs")
        outcome, libraries = self._choose_inputs(linear)
        announce("choosing the length scales")
        history = self._choose_scales(outcome, libraries)
        announce("fitting all the data")
        last = self._scalar_if_better(history[-1], libraries)
        last = self.rounds.both(last, libraries.settled(last.choices), Effort.ALL)
        return [linear, *history, self._one_kernel(last, last.finest_rates) if self.settings.ridge else last]

    def linear_with_every_input(self, linear: Outcome) -> Outcome:
        drift = self.libraries.fixed(np.zeros(self.domain.size))[: self.n]
        libraries = [*drift, *self.libraries.affine()[self.n :]]
        outcome = replace(self.rounds.linear(libraries), decisions=linear.decisions)
        return self.rounds.both(outcome, libraries, Effort.ALL)

    def _one_kernel(self, outcome: Outcome, rates: Array) -> Outcome:
        for effort in (Effort.GLANCE, Effort.SAMPLE, Effort.SAMPLE, Effort.ALL):
            outcome = self.rounds.both(outcome, self.libraries.fixed(rates), effort)
        return outcome.noting("terms", "the linear ones and one kernel, as the settings ask")

    def _with_varying_noise(self, outcome: Outcome) -> Outcome:
        """Under a constant diffusion, flexible terms would fit the noisiest places, or stand in for it."""
        drift = [choice.library for choice in outcome.choices[: self.n]] if self.rows.couples_outputs else []
        for _ in range(2 if drift else 3):
            libraries = [*drift, *self.libraries.parabolic(outcome.choices[self.n :])]
            outcome = self.rounds.refit(outcome, libraries, Effort.GLANCE)
            if not outcome.model.diffusion_field.inputs.any():
                break
        return outcome

    def _choose_inputs(self, outcome: Outcome) -> tuple[Outcome, Libraries]:
        """Also gives the libraries for the later rounds, which know what time may do."""
        libraries, paths = self.libraries, self.rows.paths
        if not self.rows.snapshots and (self.rows.count < FEW_STEPS or self.rows.couples_outputs):
            # In a short record a linear pilot's misfit passes for noise, and drowns the terms that it lacks.
            outcome = self.rounds.both(outcome, libraries.polynomial(outcome.choices), Effort.FIRST_GLANCE)
        if not self.rows.snapshots or self.rows.count < FEW_INDIVIDUALS:
            outcome = self._with_varying_noise(outcome)
        if paths:
            libraries = libraries.for_paths(paths.frequencies(outcome.model), paths.blur(outcome.model))
        for effort in (Effort.GLANCE, Effort.SAMPLE):
            outcome = self.rounds.both(outcome, libraries.wide(outcome.choices), effort)
        if paths and self.settings.time_dependent == "auto" and paths.time_is_a_proxy(outcome.model):
            libraries = libraries.without(TIME)
            outcome = self.rounds.both(outcome, libraries.wide(outcome.choices), Effort.SAMPLE)
            outcome = outcome.noting("time", "not an input, since a hidden state could give its weak effect")
        return outcome, libraries

    def _choose_scales(self, outcome: Outcome, libraries: Libraries) -> list[Outcome]:
        history, snapshots = [outcome], bool(self.rows.snapshots)
        # While the noise is overstated one input can pass for another, so all stay on offer if that is cheap.
        every_input = len(libraries.inputs) <= 4 and (snapshots or self.rows.count < FEW_STEPS)
        for _ in range(0 if outcome.is_affine else _MOST_REFINEMENTS * (1 + snapshots)):
            finer = libraries.finer(outcome.choices, every_input=every_input)
            before, outcome = outcome, self.rounds.both(outcome, finer, Effort.SAMPLE)
            history.append(outcome)
            # Weak rows have unit noise only once the pilot's misfit has stopped shrinking.
            steady = abs(outcome.evidence - before.evidence) < 0.1 * abs(before.evidence)
            if steady if snapshots else not wants_detail(outcome.choices):
                break
        return history

    def _scalar_if_better(self, outcome: Outcome, offer: Libraries) -> Outcome:
        """Try one function in place of the diagonal's separate ones, where all of them vary together."""
        n, variances = self.n, diagonal_of(outcome.model.diffusion_at(self.rounds.support))
        open_question = self.settings.diffusion == "auto" and n > 1 and varies(variances.T).all()
        if not open_question or np.corrcoef(variances).min() < _ALIKE:
            return outcome
        libraries, levels = offer.settled(outcome.choices), variances.mean(1)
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
