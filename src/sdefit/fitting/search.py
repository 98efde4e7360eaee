"""The rounds of a fit: offer terms, gather rows, select, solve, and let the result weight the next rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdefit.arrays import Array
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.evidence import Prior
from sdefit.fitting.forecasts import Forecast
from sdefit.fitting.menus import Menus, wants_detail
from sdefit.fitting.rows import Effort, Rows
from sdefit.fitting.selection import Choice, select
from sdefit.fitting.settings import Settings
from sdefit.fitting.solve import Posterior, constrain_softly, solve_ridge
from sdefit.fitting.terms import CONSTANT, Bumps, Menu, block_diagonal, is_affine, is_joint, lay_out
from sdefit.fitting.transition.rows import TransitionRows
from sdefit.fitting.weak.rows import WeakRows
from sdefit.kernels.domain import TIME, Domain
from sdefit.kernels.parallel import map_blocks
from sdefit.model.field import Field
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Record
from sdefit.progress import announce

_SUPPORT = 2000
_MOST_REFINEMENTS = {False: 3, True: 6}
_FLOOR = 1e-9  # κ, in units of a state's variance over the time span


@dataclass(frozen=True, eq=False)
class Estimate:
    """The outcome of a round."""

    model: LearnedSDE
    choices: list[Choice]
    evidence: float = 0.0
    n_rows: int = 0

    @property
    def menus(self) -> list[Menu]:
        return [choice.menu for choice in self.choices]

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


class Search:
    def __init__(self, rows: Rows, settings: Settings) -> None:
        self.rows, self.settings = rows, settings
        inputs, names = rows.inputs, rows.names
        self.domain, self.support = Domain.around(inputs, len(names.state)), inputs[:, :_SUPPORT].copy()
        self.menus = Menus(self.domain, self.support, settings)
        floor = settings.per_state("floor", names)
        tiny = (
            _FLOOR * (self.domain.varies * self.domain.scale**2)[self.domain.states] / self.domain.scale[TIME]
        )
        self.floor = tiny if floor is None else floor

    def run(self) -> Estimate:
        scales = self.settings.scales_for(self.rows.names)
        if scales is not None:
            return self._one_kernel(self._linear(), self.domain.varies * self.domain.scale / scales)
        estimate = self._choose_terms()
        if self.settings.ridge is not None:
            return self._one_kernel(estimate, estimate.finest_rates)
        if isinstance(self.rows, WeakRows):
            return self._checked_by_simulation(estimate, self.rows.forecasts())
        return self._checked_by_forecasts(estimate)

    def _checked_by_simulation(self, estimate: Estimate, forecasts: list[Forecast]) -> Estimate:
        """Rows hold only where the data is, so a model can fit them and still send paths astray."""

        def error(candidate: Estimate) -> float:
            return float(
                np.mean(list(map_blocks(lambda forecast: forecast.error(candidate.model), forecasts)))
            )

        if estimate.is_affine or (own := error(estimate)) < 1.0 * np.mean([f.floor for f in forecasts]):
            return estimate
        errors = [error(candidate) for candidate in self._runners_up]
        return self._runners_up[int(np.argmin(errors))] if min(errors) < 0.85 * own else estimate

    def _linear(self) -> Estimate:
        announce("measuring the noise")
        estimate = self._nothing()
        for _ in range(3):
            estimate = self._round(estimate, estimate.menus, Effort.GLANCE)
        return estimate

    def _one_kernel(self, estimate: Estimate, rates: Array) -> Estimate:
        for effort in (Effort.GLANCE, Effort.SAMPLE, Effort.SAMPLE, Effort.ALL):
            estimate = self._round(estimate, self.menus.fixed(rates), effort)
        return estimate

    def _choose_terms(self) -> Estimate:
        estimate = self._linear()
        announce("choosing the inputs")
        waves = [w * float(self.domain.scale[TIME]) for w in self.rows.frequencies(estimate.model)]
        for effort in (Effort.GLANCE, Effort.SAMPLE):
            estimate = self._round(estimate, self.menus.wide(estimate.choices, waves), effort)
        if isinstance(self.rows, TransitionRows):
            if self.rows.withdraw_false_sensor(estimate.model):
                return self._choose_terms()
            if TIME in self.menus.inputs and self.rows.time_is_a_proxy(estimate.model):
                self.menus.inputs.remove(TIME)
                estimate = self._round(estimate, self.menus.wide(estimate.choices, waves), Effort.SAMPLE)

        announce("choosing the length scales")
        # While the noise is overstated, one input can pass for another, so all stay on offer if that is cheap.
        cheap = len(self.menus.inputs) <= 4 and (self.rows.couples_outputs or self.rows.count < 30_000)
        self._runners_up = [estimate]
        for _ in range(0 if estimate.is_affine else _MOST_REFINEMENTS[self.rows.couples_outputs]):
            before = estimate.evidence
            menus = self.menus.narrow(estimate.choices, waves, last=False, every_input=cheap)
            estimate = self._round(estimate, menus, Effort.SAMPLE)
            self._runners_up.append(estimate)
            # Coupled rows have unit noise only once the pilot's misfit has stopped shrinking.
            if (
                estimate.evidence < 1.1 * before
                if self.rows.couples_outputs
                else not wants_detail(estimate.choices)
            ):
                break
        if self.settings.diffusion == "auto":
            estimate = self._scalar_if_better(estimate, waves)

        announce("fitting all the data")
        return self._round(estimate, self.menus.narrow(estimate.choices, waves, last=True), Effort.ALL)

    def _checked_by_forecasts(self, estimate: Estimate) -> Estimate:
        """Where a state seems hidden, keep a nonlinear drift only if its free runs are clearly better."""
        runs = (
            self.rows.free_runs_if_in_doubt(estimate.model) if isinstance(self.rows, TransitionRows) else None
        )
        if runs is None:
            return estimate
        announce("checking by forecasts")
        n, linear = self.domain.n_states, self._linear()
        drift = self.menus.fixed(np.zeros(self.domain.size))[:n]
        for _ in range(3):
            linear = self._refit(linear, drift, Effort.GLANCE)
        linear = self._refit(linear, drift, Effort.ALL)
        tuned = runs.tuned(linear.model.drift_field)
        if runs.prefers(estimate.model.drift_field, tuned):
            return estimate
        linear = self._refit(linear, self.menus.wide(linear.choices, [])[n:], Effort.SAMPLE)
        linear = self._refit(linear, self.menus.narrow(linear.choices, [], last=True)[n:], Effort.ALL)
        return replace(linear, model=_independently(tuned, linear.model))

    def _nothing(self) -> Estimate:
        """The model with no drift and no noise."""
        menus = self.menus.affine()
        layout, _ = lay_out(menus, self.domain, self.menus.kernel)
        weights, spread = np.zeros(layout.size), np.zeros((layout.size, 0))
        fields = layout.drift_field(weights, spread, self.support), layout.diffusion_field(weights, spread)
        model = LearnedSDE(self.rows.names, *fields, self.floor, self.support, Record("", "", "", 0, 0))
        return Estimate(model, [Choice(menu, {}) for menu in menus])

    def _round(self, pilot: Estimate, menus: Sequence[Menu], effort: Effort) -> Estimate:
        if self.rows.couples_outputs or effort is Effort.ALL:
            return self._refit(pilot, menus, effort)
        n = self.domain.n_states  # the diffusion is read from residuals, so the drift goes first
        return self._refit(self._refit(pilot, menus[:n], effort), menus[n:], effort)

    def _refit(self, pilot: Estimate, menus: Sequence[Menu], effort: Effort) -> Estimate:
        """Learn anew the drift, the diffusion or both: whichever `menus` are for."""
        layout, whitening = lay_out(menus, self.domain, self.menus.kernel)
        systems = self.rows.equations(layout, pilot.model, effort)
        groups = [menus] if len(systems) == 1 else [[menu] for menu in menus]
        solved = list(map_blocks(partial(self._solve, pilot), zip(systems, groups, strict=True)))
        choices = [choice for chosen, _, _ in solved for choice in chosen]
        mean = whitening @ np.concatenate([posterior.mean for _, posterior, _ in solved])
        spread = whitening @ block_diagonal([posterior.spread for _, posterior, _ in solved]).toarray()
        model, weights = pilot.model, mean
        if not menus[-1].is_drift:
            weights = constrain_softly(Posterior(mean, spread), layout, self.support, self.floor)
        spread = spread if effort is Effort.ALL or self.rows.couples_outputs else spread[:, :0]
        if not menus[-1].is_drift:
            model = replace(model, diffusion_field=layout.diffusion_field(weights, spread))
        if menus[0].is_drift:
            model = replace(model, drift_field=layout.drift_field(weights, spread, self.support))
        kinds = {menu.is_drift for menu in menus}
        choices += [choice for choice in pilot.choices if choice.menu.is_drift not in kinds]
        choices.sort(key=lambda choice: not choice.menu.is_drift)
        return Estimate(model, choices, sum(evidence for _, _, evidence in solved), systems[0].count)

    def _solve(
        self, pilot: Estimate, task: tuple[NormalEquations, Sequence[Menu]]
    ) -> tuple[list[Choice], Posterior, float]:
        """Select and solve one system, in whitened weights."""
        system, menus = task
        system = system.in_terms_of(block_diagonal([t.whitening for menu in menus for t in menu.terms]))
        sizes = [self.rows.typical_size(menu.pattern) for menu in menus]
        choices, evidence = select(system, menus, sizes, self.settings.ridge, pilot.choices)
        prior = block_diagonal([factor for choice in choices for factor in choice.factors])
        return choices, solve_ridge(system, prior), evidence

    def _scalar_if_better(self, estimate: Estimate, waves: list[float]) -> Estimate:
        """Try one function in place of the diagonal's separate ones, where several of them vary."""
        n = self.domain.n_states
        menus = self.menus.narrow(estimate.choices, waves, last=True)
        if n == 1 or not all(choice.inputs for choice in estimate.choices[n : 2 * n]):
            return estimate
        a = estimate.model.diffusion_at(self.support).mean(-1)
        varying = [term for menu in menus[n : 2 * n] for term in menu.terms]
        terms = [term for term in varying if not is_joint(term)] + [
            term for term in varying if is_joint(term)
        ][:1]
        shared = Menu(np.diag(a if a.ndim == 1 else a.diagonal()), tuple(dict.fromkeys(terms)), (CONSTANT,))
        drift = menus[:n] if self.rows.couples_outputs else []
        separate, scalar = (
            self._refit(estimate, [*drift, *diagonal, *menus[2 * n :]], Effort.SAMPLE)
            for diagonal in (menus[n : 2 * n], [shared])
        )
        return scalar if scalar.evidence > separate.evidence else separate


def _independently(drift: Field, model: LearnedSDE) -> LearnedSDE:
    """The model with this drift, whose uncertainty is independent of the diffusion's."""
    noise = model.diffusion_field
    before, after = drift.spread.shape[2], noise.spread.shape[2]
    return replace(
        model,
        drift_field=replace(drift, spread=np.pad(drift.spread, ((0, 0), (0, 0), (0, after)))),
        diffusion_field=replace(noise, spread=np.pad(noise.spread, ((0, 0), (0, 0), (before, 0)))),
    )
