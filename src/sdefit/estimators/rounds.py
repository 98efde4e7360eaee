"""One round of a fit: gather rows for some libraries, select terms, and solve."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from sdefit.regression.library import Library, block_diagonal, lay_out, whitening_of
from sdefit.regression.selection import Choice, select
from sdefit.regression.solve import Posterior, constrain_softly, solve_ridge
from sdefit.terms.kernels import NystromFeatures, has_length_scales
from sdefit.terms.protocol import is_affine
from sdefit.terms.radial import KERNELS

_SUPPORT = 2000
_FLOOR = 1e-9  # κ, in units of a state's variance over the time span


@dataclass(frozen=True, eq=False)
class Outcome:
    """A round's model, and the choices behind it: the drift's first, then the diffusion's."""

    model: LearnedSDE
    choices: list[Choice]
    evidence: float = 0.0
    n_rows: int = 0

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


class Rounds:
    """Each round takes the outcome of the one before as the pilot that weights and corrects its rows."""

    def __init__(self, rows: Rows, settings: Settings) -> None:
        self.rows, self._ridge, self._kernel = rows, settings.ridge, KERNELS[settings.kernel]
        inputs = rows.inputs
        self.domain = domain = Domain.around(inputs, len(rows.names.state))
        self.support = inputs[:, :_SUPPORT].copy()
        floor = settings.per_state("floor", rows.names)
        tiny = _FLOOR * (domain.varies * domain.scale**2)[domain.states] / domain.scale[TIME]
        self._floor = tiny if floor is None else floor

    def nothing(self, libraries: Sequence[Library]) -> Outcome:
        """The first pilot: no drift and no noise."""
        layout, _ = lay_out(libraries, self.domain, self._kernel)
        weights, factor = np.zeros(layout.size), np.zeros((layout.size, 0))
        fields = layout.drift_field(weights, factor, self.support), layout.diffusion_field(weights, factor)
        model = LearnedSDE(self.rows.names, *fields, self._floor, self.support, Record("", "", "", 0, 0))
        return Outcome(model, [Choice(library, {}) for library in libraries])

    def both(self, pilot: Outcome, libraries: Sequence[Library], effort: Effort) -> Outcome:
        """Learn the drift and the diffusion anew."""
        if self.rows.couples_outputs or effort is Effort.ALL:
            return self.refit(pilot, libraries, effort)
        n = self.domain.n_states  # the diffusion is read from residuals, so the drift goes first
        return self.refit(self.refit(pilot, libraries[:n], effort), libraries[n:], effort)

    def refit(self, pilot: Outcome, libraries: Sequence[Library], effort: Effort) -> Outcome:
        """Learn the drift, the diffusion or both from one pass: whichever `libraries` are for."""
        libraries = within_budget(libraries, pilot.choices) if self.rows.couples_outputs else libraries
        layout, whitening = lay_out(libraries, self.domain, self._kernel)
        systems = self.rows.equations(layout, pilot.model, effort)
        groups = [libraries] if len(systems) == 1 else [[library] for library in libraries]
        solved = map_blocks(partial(self._solve, pilot), zip(systems, groups, strict=True))
        chosen, posteriors, evidences = zip(*solved, strict=True)
        weights = whitening @ np.concatenate([posterior.mean for posterior in posteriors])
        factor = whitening @ block_diagonal([p.covariance_factor for p in posteriors]).toarray()
        model, new_drift, new_diffusion = pilot.model, libraries[0].is_drift, not libraries[-1].is_drift
        could_be_final = effort is Effort.ALL or self.rows.couples_outputs
        kept = factor if could_be_final else factor[:, :0]
        if new_diffusion:
            weights = constrain_softly(Posterior(weights, factor), layout, self.support, self._floor)
            model = replace(model, diffusion_field=layout.diffusion_field(weights, kept))
        if new_drift:
            model = replace(model, drift_field=layout.drift_field(weights, kept, self.support))
        choices = [choice for group in chosen for choice in group]
        choices += [c for c in pilot.choices if not (new_drift if c.library.is_drift else new_diffusion)]
        choices.sort(key=lambda choice: not choice.library.is_drift)
        return Outcome(model, choices, sum(evidences), systems[0].count)

    def _solve(
        self, pilot: Outcome, task: tuple[NormalEquations, Sequence[Library]]
    ) -> tuple[list[Choice], Posterior, float]:
        """Select and solve one system, in whitened weights."""
        system, libraries = task
        system = system.in_terms_of(whitening_of(libraries))
        sizes = [self.rows.typical_size(library.pattern) for library in libraries]
        choices, evidence = select(system, libraries, sizes, self._ridge, pilot.choices)
        prior = block_diagonal([factor for choice in choices for factor in choice.factors])
        return choices, solve_ridge(system, prior), evidence
