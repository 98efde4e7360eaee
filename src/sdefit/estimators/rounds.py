"""One round of a fit: gather rows for some libraries, select terms, and solve."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import map_blocks
from sdefit.data.domain import TIME, Domain
from sdefit.estimators.budget import within_budget
from sdefit.estimators.rows import Effort
from sdefit.estimators.settings import Settings
from sdefit.estimators.sources import Rows
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Record
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import Prior
from sdefit.regression.layout import Layout
from sdefit.regression.library import Library, block_diagonal, lay_out, whitening_of
from sdefit.regression.selection import Choice, select
from sdefit.regression.solve import Posterior, constrain_softly, solve_ridge
from sdefit.terms.kernels import NystromFeatures, has_length_scales
from sdefit.terms.polynomials import CONSTANT
from sdefit.terms.protocol import is_affine
from sdefit.terms.radial import KERNELS

_SUPPORT = 2000
_COUPLED_UNKNOWNS = 2500
_MOST_LINEAR_ROUNDS = 15
_FLOOR = 1e-9  # κ, in units of a state's variance over the time span


@dataclass(frozen=True, eq=False)
class Outcome:
    """A round's model, and the choices behind it: the drift's first, then the diffusion's."""

    model: LearnedSDE
    choices: list[Choice]
    evidence: float = 0.0
    n_rows: int = 0
    decisions: dict[str, str] = field(default_factory=dict)
    glitches: Sequence[float] = ()  # the times of the readings that its filter left out

    def recording(self, **entries: Any) -> "Outcome":
        """The same, with these entries in its model's record."""
        return replace(self, model=replace(self.model, record=replace(self.model.record, **entries)))

    def noting(self, subject: str, decision: str) -> "Outcome":
        return replace(self, decisions=self.decisions | {subject: decision})

    @property
    def kernels(self) -> list[tuple[Library, NystromFeatures, Prior]]:
        return [
            (c.library, t, prior)
            for c in self.choices
            for t, prior in c.priors.items()
            if has_length_scales(t)
        ]

    @property
    def finest_rates(self) -> Array:
        """Each input's largest inverse length scale in any kernel."""
        rates = [term.rates if prior.rates is None else prior.rates for _, term, prior in self.kernels]
        return np.asarray(np.max([np.zeros(self.model.domain.size), *rates], axis=0))

    @property
    def is_affine(self) -> bool:
        return all(is_affine(term) for choice in self.choices for term in choice.priors)


@dataclass(frozen=True, eq=False)
class Solution:
    """The terms that one pass chose for the outputs of `layout`, and the posterior of their weights."""

    layout: Layout
    choices: list[Choice]
    posterior: Posterior
    evidence: float
    n_rows: int


class Rounds:
    """Each round takes the outcome of the one before as the pilot that weights and corrects its rows."""

    def __init__(self, rows: Rows, settings: Settings) -> None:
        self.rows, self.settings, inputs = rows, settings, rows.inputs
        self.domain = domain = Domain.around(inputs, len(rows.names.state))
        self.support = inputs[:, :_SUPPORT].copy()
        floor = settings.per_state("floor", rows.names)
        tiny = _FLOOR * (domain.varies * domain.scale**2)[domain.states] / domain.scale[TIME]
        self._floor = tiny if floor is None else floor

    def with_rows(self, rows: Rows) -> "Rounds":
        """The same rounds, on other rows from the same data."""
        other = copy(self)
        other.rows = rows
        return other

    def lay_out(self, libraries: Sequence[Library]) -> Layout:
        return lay_out(libraries, self.domain, KERNELS[self.settings.kernel])[0]

    def random_walk(self, libraries: Sequence[Library], diffusion: Array) -> Outcome:
        """The first pilot: no drift, and this `diffusion` (n,)."""
        patterns = [*np.eye(len(diffusion)), np.diag(diffusion)]
        layout = self.lay_out([Library(pattern, (CONSTANT,), ()) for pattern in patterns])
        weights, factor = np.eye(layout.size)[-1], np.zeros((layout.size, 0))
        fields = layout.drift_field(weights, factor, self.support), layout.diffusion_field(weights, factor)
        model = LearnedSDE(self.rows.names, *fields, self._floor, self.support, Record("", "", "", 0, 0))
        return Outcome(model, [Choice(library, {}) for library in libraries])

    def linear(self, libraries: Sequence[Library]) -> Outcome:
        """Repeat a linear fit until it agrees with its pilot. Coarse steps take longest."""
        n, together = self.domain.n_states, self.rows.couples_outputs
        outcome = self.random_walk(libraries, np.zeros(n))
        for done in range(5 if together else _MOST_LINEAR_ROUNDS):
            before = outcome.model.drift_field.slope * self.domain.scale
            outcome = self.refit(outcome, libraries if together else libraries[:n], Effort.GLANCE)
            after = outcome.model.drift_field.slope * self.domain.scale
            if done and (np.abs(after - before).sum(1) <= 0.01 * np.abs(after).sum(1)).all():
                break
        return outcome if together else self.refit(outcome, libraries[n:], Effort.GLANCE)

    def both(self, pilot: Outcome, libraries: Sequence[Library], effort: Effort) -> Outcome:
        """Learn the drift and the diffusion anew."""
        if self.rows.couples_outputs or effort is Effort.ALL:
            return self.refit(pilot, libraries, effort)
        n = self.domain.n_states  # the diffusion is read from residuals, so the drift goes first
        return self.refit(self.refit(pilot, libraries[:n], effort), libraries[n:], effort)

    def refit(self, pilot: Outcome, libraries: Sequence[Library], effort: Effort) -> Outcome:
        """Learn the drift, the diffusion or both from one pass: whichever `libraries` are for."""
        if self.rows.couples_outputs:
            libraries = within_budget(libraries, pilot.choices, _COUPLED_UNKNOWNS)
        layout = self.lay_out(libraries)
        solution = self.solve(pilot, libraries, layout, self.rows.equations(layout, pilot.model, effort))
        return self.outcome(pilot, solution, final=effort is Effort.ALL or self.rows.couples_outputs)[0]

    def solve(
        self,
        pilot: Outcome,
        libraries: Sequence[Library],
        layout: Layout,
        systems: list[NormalEquations],
        *,
        choose: bool = True,
    ) -> Solution:
        """From one system, or one for each output. Unless it may `choose`, it takes the pilot's priors."""

        def solve_one(
            task: tuple[NormalEquations, Sequence[Library]],
        ) -> tuple[list[Choice], Posterior, float]:
            system, own = task[0].in_terms_of(whitening_of(task[1])), task[1]
            if choose:
                sizes = [self.rows.typical_size(library.pattern) for library in own]
                choices, evidence = select(system, own, sizes, self.settings.ridge, pilot.choices)
                factors = [factor for choice in choices for factor in choice.factors]
            else:
                choices, evidence = pilot.choices, pilot.evidence
                factors = [prior.factor for choice in choices for prior in choice.priors.values()]
            return choices, solve_ridge(system, block_diagonal(factors)), evidence

        groups = [libraries] if len(systems) == 1 else [[library] for library in libraries]
        chosen, parts, evidences = zip(*map_blocks(solve_one, zip(systems, groups, strict=True)), strict=True)
        whitening = whitening_of(libraries)
        posterior = Posterior(
            whitening @ np.concatenate([part.mean for part in parts]),
            whitening @ block_diagonal([part.covariance_factor for part in parts]).toarray(),
        )
        choices = [choice for group in chosen for choice in group]
        return Solution(layout, choices, posterior, sum(evidences), systems[0].count)

    def outcome(self, pilot: Outcome, solution: Solution, *, final: bool) -> tuple[Outcome, Array]:
        """The pilot with the solution's outputs, and their weights. Only a `final` one has an uncertainty."""
        layout, weights, factor = (
            solution.layout,
            solution.posterior.mean,
            solution.posterior.covariance_factor,
        )
        model, new_drift, new_diffusion = (
            pilot.model,
            layout.outputs[0].is_drift,
            not layout.outputs[-1].is_drift,
        )
        kept = factor if final else factor[:, :0]
        if new_diffusion:
            weights = constrain_softly(solution.posterior, layout, self.support, self._floor)
            model = replace(model, diffusion_field=layout.diffusion_field(weights, kept))
        if new_drift:
            model = replace(model, drift_field=layout.drift_field(weights, kept, self.support))
        others = [c for c in pilot.choices if not (new_drift if c.library.is_drift else new_diffusion)]
        choices = sorted([*solution.choices, *others], key=lambda choice: not choice.library.is_drift)
        return Outcome(model, choices, solution.evidence, solution.n_rows, pilot.decisions), weights
