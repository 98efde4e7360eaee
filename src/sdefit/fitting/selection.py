"""Which terms to keep: a forward and backward search on the marginal likelihood.

It sees only normal equations whose rows have unit noise, so it serves every kind of row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.arrays import Array
from sdefit.fitting.conditioning import Conditioning
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.evidence import (
    VARIANCES,
    Prior,
    best_prior,
    carried_over,
    fixed_shape,
    gain_of,
    scalar_gains,
)
from sdefit.fitting.terms import Bumps, Menu, Monomial, Term, Wave, is_affine, is_joint
from sdefit.kernels.domain import TIME

_LARGEST_SIZE = 20.0  # of a term's weights, relative to the output's typical size
_MOST_MOVES = 60
_MOST_TERMS = 14  # for each output
_WORTH_RETUNING = 0.5


@dataclass(frozen=True, eq=False)
class Choice:
    """The priors of the terms that one output keeps."""

    menu: Menu
    priors: dict[Term, Prior]

    @property
    def inputs(self) -> set[int]:
        return {i for term in self.priors for i in self.inputs_of(term)}

    def inputs_of(self, term: Term) -> tuple[int, ...]:
        rates = self.priors[term].rates
        return term.inputs if rates is None else tuple(np.flatnonzero(rates).tolist())

    @property
    def factors(self) -> list[Array]:
        """One prior factor for each term on the menu; a term that was left has no columns."""
        return [self.priors[t].factor if t in self.priors else np.empty((t.size, 0)) for t in self.menu.terms]


def price(term: Term, menu: Menu, *, alone: bool) -> float:
    """The log-likelihood that a term must earn, which keeps chance from choosing it."""
    if term in menu.required:
        return 0.0
    if isinstance(term, Monomial):
        # There are few powers of one input to choose from, and many products of several.
        base = 1.0 + len(term.inputs) if len(set(term.inputs)) > 1 else 1.5 + len(term.inputs) / 2
        if sum(i > len(menu.pattern) for i in term.inputs) > 1:
            base += 4.0  # new controls often pass the old ones' range, where a chance power goes far wrong
    else:
        base = 11.0 if isinstance(term, Wave) else 7.0  # the data picked its frequency or its scales too
    if not menu.is_drift:
        # An output `alone` in its system is fitted to squared noise, whose long tails can pass for signal.
        base += (3.0 if isinstance(term, Monomial) else 8.0) if alone and term.inputs else 2.0
    return base + 4.0 * (TIME in term.inputs)


def select(
    equations: NormalEquations,
    menus: Sequence[Menu],
    sizes: Sequence[float],
    ridge: float | None,
    earlier: Sequence[Choice],
) -> tuple[list[Choice], float]:
    """Choose terms for the outputs that share `equations`, and return the evidence after prices.

    `sizes` are the outputs' typical magnitudes. `ridge` pins λ for the required kernel terms.
    """
    slots, start = [], 0
    for output, (menu, size) in enumerate(zip(menus, sizes, strict=True)):
        before = next((c.priors for c in earlier if np.array_equal(c.menu.pattern, menu.pattern)), {})
        for term in menu.terms:
            span, start = slice(start, start + term.size), start + term.size
            hint = next((prior for old, prior in before.items() if _alike(old, term)), None)
            slots.append(
                _Slot(
                    output,
                    term,
                    span,
                    price(term, menu, alone=len(menus) == 1),
                    size,
                    term in menu.required,
                    hint,
                )
            )
    required = [slot for slot in slots if slot.required]
    optional = [slot for slot in slots if not slot.required]
    simple = [slot for slot in optional if not is_joint(slot.term)]

    # A greedy search keeps what it meets first, so it sets out from several places.
    resumed, fresh = (_Search(equations, required, ridge) for _ in range(2))
    resumed.start_with({slot: carried_over(slot.term, slot.hint) for slot in optional if slot.hint})
    resumed.grow(simple)
    # A long sum of simple terms stands in for something else, and is slow to build.
    most = len(resumed.priors) + 4 if resumed.joint else _MOST_TERMS * len(menus)
    fresh.grow([slot for slot in simple if isinstance(slot.term, Monomial)], most)
    if len(fresh.priors) >= most:
        fresh = _Search(equations, required, ridge)
    fresh.grow(simple, most)
    if resumed.joint and len(fresh.priors) < most:
        fresh.try_kernels(simple, simple)
    searches = [fresh, resumed]
    # A state that follows its control explains nothing alone, nor does the control.
    linear = [slot for slot in simple if is_affine(slot.term) and menus[slot.output].is_drift]
    if linear and not (resumed.joint and len(resumed.priors) > len(linear) + len(required)):
        searches.append(_Search(equations, required, ridge))
        searches[-1].start_with({s: Prior(np.full((1, 1), s.size), s.size**2, np.inf) for s in linear})
        searches[-1].grow(simple, most)
    top = max(search.evidence for search in searches)
    best = next(search for search in searches if search.evidence > top - 1e-3)
    best.try_kernels(optional, simple)
    kept = [slot for slot in slots if slot in best.priors]
    choices = [
        Choice(menu, {slot.term: best.priors[slot] for slot in kept if slot.output == output})
        for output, menu in enumerate(menus)
    ]
    return choices, best.evidence


def _alike(old: Term, new: Term) -> bool:
    """Whether `new` is `old`, or a finer kernel that takes its place."""
    if isinstance(old, Bumps) and isinstance(new, Bumps):
        return old.inputs == new.inputs or (is_joint(old) and is_joint(new))
    return old == new


@dataclass(frozen=True, eq=False)
class _Slot:
    """One term of one output. `hint` is its prior in the round before, if it was kept."""

    output: int
    term: Term
    span: slice
    price: float
    size: float
    required: bool
    hint: Prior | None

    @property
    def largest(self) -> float:
        return (_LARGEST_SIZE * self.size) ** 2


class _Search:
    def __init__(self, equations: NormalEquations, required: list[_Slot], ridge: float | None) -> None:
        self.equations, self.ridge = equations, ridge
        self.joint: dict[_Slot, Prior] = {}
        self._set(
            {
                s: Prior(np.full((1, 1), s.largest**0.5), s.largest, np.inf)
                for s in required
                if s.term.size == 1
            }
        )
        for slot in required:
            if isinstance(slot.term, Bumps):
                self._reconsider(slot)

    @property
    def evidence(self) -> float:
        return self._given_joint.evidence + self._given.evidence - sum(slot.price for slot in self.priors)

    def start_with(self, priors: dict[_Slot, Prior]) -> None:
        self._set(self.priors | priors)
        for slot in sorted(priors, key=lambda slot: not is_joint(slot.term)):
            self._reconsider(slot)

    def grow(self, offered: Sequence[_Slot], most: float = np.inf) -> None:
        """Add the best of `offered`, and retune or drop the rest, until nothing pays its price."""
        promising = offered
        for _ in range(_MOST_MOVES):
            profits = self._profits([slot for slot in promising if slot not in self.priors])
            if (not profits and promising is offered) or len(self.priors) >= most:
                break
            leaders = {slot.output: slot for slot in reversed(profits)}
            top = max(profits.values(), default=0)
            leaders = {k: slot for k, slot in leaders.items() if profits[slot] > 0.2 * top}
            for slot in sorted(leaders.values(), key=lambda slot: -profits[slot]):
                self._reconsider(slot)
            for slot in [s for s in self.priors if not is_joint(s.term) and s not in leaders.values()]:
                if slot.output in leaders or not profits:
                    self._reconsider(slot)
            # Kernels are slow to score, so those that did not pay wait until nothing else does.
            promising = (
                [slot for slot in offered if slot.term.size == 1 or slot in profits] if profits else offered
            )

    def try_kernels(self, offered: Sequence[_Slot], simple: Sequence[_Slot]) -> None:
        for slot in offered:
            if isinstance(slot.term, Bumps):
                self._try_instead(slot, simple)

    def _try_instead(self, slot: _Slot, simple: Sequence[_Slot]) -> None:
        """Offer a kernel in place of the terms that it could stand for, then in place of all the others."""
        inputs, joint = set(slot.term.inputs), is_joint(slot.term)
        others = [s for s in self.priors if s.output == slot.output and s is not slot and not s.required]
        bent = [s for s in others if not is_affine(s.term)]
        alike = [s for s in bent if inputs.issuperset(s.term.inputs)]
        if joint and slot not in self.priors:
            self._swap(slot, [], simple)
            alike = [s for s in alike if s in self.priors] if slot in self.priors or len(alike) > 1 else []
        elif joint and len(alike) < 3:
            alike = []
        if alike:
            self._swap(slot, alike, simple)
        # Along one path, time and each state can mimic one another.
        if not joint and len(bent) > len(alike) and not any(s in self.joint for s in bent):
            self._swap(slot, others, simple)

    def _swap(self, slot: _Slot, rivals: list[_Slot], simple: Sequence[_Slot]) -> None:
        before, evidence = self.priors, self.evidence
        self._set({s: prior for s, prior in before.items() if s not in rivals})
        self._reconsider(slot)
        if slot in self.priors and self.evidence > evidence - 0.1 * self.priors[slot].gain - 10:
            for other in [s for s in self.priors if s.output == slot.output and not is_joint(s.term)]:
                self._reconsider(other)
            self.grow([s for s in simple if s.output == slot.output])
        if self.evidence < evidence + 1e-3:
            self._set(before)

    def _profits(self, offered: Sequence[_Slot]) -> dict[_Slot, float]:
        """The terms whose gain is above their price, with the best first."""
        gains = {slot: self._best(slot)[0].gain for slot in offered if slot.term.size > 1}
        if singles := [slot for slot in offered if slot.term.size == 1]:
            gram, moment = self._given.of_each(np.array([slot.span.start for slot in singles]))
            _, each = scalar_gains(gram, moment, np.array([slot.largest for slot in singles]))
            gains.update(zip(singles, each.tolist(), strict=True))
        profits = {slot: float(f"{gains[slot] - slot.price:.7g}") for slot in offered}  # ties stay ties
        return {
            slot: profits[slot] for slot in sorted(offered, key=lambda s: -profits[s]) if profits[slot] > 0
        }

    def _reconsider(self, slot: _Slot) -> None:
        if slot.required and not isinstance(slot.term, Bumps):
            return
        prior, present_gain = self._best(slot)
        if not slot.required and prior.gain <= slot.price:
            if slot in self.priors:
                self._set({s: kept for s, kept in self.priors.items() if s is not slot})
        elif prior.gain > present_gain + _WORTH_RETUNING or is_joint(slot.term):
            self._set(self.priors | {slot: prior})

    def _best(self, slot: _Slot) -> tuple[Prior, float]:
        """The best prior given the other kept terms, and the gain of the present one."""
        others = {other: prior for other, prior in self.priors.items() if other is not slot}
        given = _conditioning(self.equations, others) if slot in self.joint else self._given
        gram, moment = given.of_span(slot.span, ignoring=slot)
        present = self.priors.get(slot)
        if slot.required and self.ridge is not None:
            prior = fixed_shape(gram, moment, np.array([slot.size**2 / (self.ridge * self.equations.count)]))
        elif slot.required:
            prior = fixed_shape(gram, moment, slot.largest * VARIANCES)
        else:
            prior = best_prior(slot.term, gram, moment, slot.largest, present or slot.hint)
        if present is None or is_joint(slot.term):
            return prior, -np.inf
        return prior, gain_of(present.factor, gram, moment)

    def _set(self, priors: dict[_Slot, Prior]) -> None:
        joint = {slot: prior for slot, prior in priors.items() if is_joint(slot.term)}
        if joint != self.joint:
            self.__dict__.pop("_given_joint", None)
        self.priors, self.joint = priors, joint
        self.__dict__.pop("_given", None)

    @cached_property
    def _given_joint(self) -> Conditioning:
        """Joint kernels are large and seldom change, so they are taken out first."""
        return _conditioning(self.equations, self.joint)

    @cached_property
    def _given(self) -> Conditioning:
        simple = {slot: prior for slot, prior in self.priors.items() if slot not in self.joint}
        return _conditioning(self._given_joint.remaining, simple)


def _conditioning(equations: NormalEquations, priors: dict[_Slot, Prior]) -> Conditioning:
    return Conditioning(equations, {slot: (slot.span, prior.factor) for slot, prior in priors.items()})
