"""One round of a fit: gather rows for some menus, select terms, and solve."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import map_blocks
from sdefit.data.domain import TIME, Domain
from sdefit.estimators.budget import affordable
from sdefit.estimators.rows import Effort
from sdefit.estimators.settings import Settings
from sdefit.estimators.sources import Rows
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Record
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import Prior
from sdefit.regression.library import Bumps, Menu, block_diagonal, is_affine, lay_out
from sdefit.regression.selection import Choice, select
from sdefit.regression.solve import Posterior, constrain_softly, solve_ridge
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
    def kernels(self) -> list[tuple[Menu, Bumps, Prior]]:
        return [
            (c.menu, t, prior) for c in self.choices for t, prior in c.priors.items() if isinstance(t, Bumps)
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

    def nothing(self, menus: Sequence[Menu]) -> Outcome:
        """The first pilot: no drift and no noise."""
        layout, _ = lay_out(menus, self.domain, self._kernel)
        weights, spread = np.zeros(layout.size), np.zeros((layout.size, 0))
        fields = layout.drift_field(weights, spread, self.support), layout.diffusion_field(weights, spread)
        model = LearnedSDE(self.rows.names, *fields, self._floor, self.support, Record("", "", "", 0, 0))
        return Outcome(model, [Choice(menu, {}) for menu in menus])

    def both(self, pilot: Outcome, menus: Sequence[Menu], effort: Effort) -> Outcome:
        """Learn the drift and the diffusion anew."""
        if self.rows.couples_outputs or effort is Effort.ALL:
            return self.refit(pilot, menus, effort)
        n = self.domain.n_states  # the diffusion is read from residuals, so the drift goes first
        return self.refit(self.refit(pilot, menus[:n], effort), menus[n:], effort)

    def refit(self, pilot: Outcome, menus: Sequence[Menu], effort: Effort) -> Outcome:
        """Learn the drift, the diffusion or both from one pass: whichever `menus` are for."""
        menus = affordable(menus, pilot.choices) if self.rows.couples_outputs else menus
        layout, whitening = lay_out(menus, self.domain, self._kernel)
        systems = self.rows.equations(layout, pilot.model, effort)
        groups = [menus] if len(systems) == 1 else [[menu] for menu in menus]
        solved = map_blocks(partial(self._solve, pilot), zip(systems, groups, strict=True))
        chosen, posteriors, evidences = zip(*solved, strict=True)
        weights = whitening @ np.concatenate([posterior.mean for posterior in posteriors])
        spread = whitening @ block_diagonal([posterior.spread for posterior in posteriors]).toarray()
        model, new_drift, new_diffusion = pilot.model, menus[0].is_drift, not menus[-1].is_drift
        could_be_final = effort is Effort.ALL or self.rows.couples_outputs
        kept = spread if could_be_final else spread[:, :0]
        if new_diffusion:
            weights = constrain_softly(Posterior(weights, spread), layout, self.support, self._floor)
            model = replace(model, diffusion_field=layout.diffusion_field(weights, kept))
        if new_drift:
            model = replace(model, drift_field=layout.drift_field(weights, kept, self.support))
        choices = [choice for group in chosen for choice in group]
        choices += [c for c in pilot.choices if not (new_drift if c.menu.is_drift else new_diffusion)]
        choices.sort(key=lambda choice: not choice.menu.is_drift)
        return Outcome(model, choices, sum(evidences), systems[0].count)

    def _solve(
        self, pilot: Outcome, task: tuple[NormalEquations, Sequence[Menu]]
    ) -> tuple[list[Choice], Posterior, float]:
        """Select and solve one system, in whitened weights."""
        system, menus = task
        system = system.in_terms_of(block_diagonal([term.whitening for menu in menus for term in menu.terms]))
        sizes = [self.rows.typical_size(menu.pattern) for menu in menus]
        choices, evidence = select(system, menus, sizes, self._ridge, pilot.choices)
        prior = block_diagonal([factor for choice in choices for factor in choice.factors])
        return choices, solve_ridge(system, prior), evidence
