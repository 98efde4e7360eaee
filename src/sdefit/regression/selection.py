"""Which terms to keep: those whose gain in marginal likelihood is above their price.

It sees only normal equations whose rows have unit noise, so it serves every kind of row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import Prior, carried_over
from sdefit.regression.greedy import GreedySearch, Slot
from sdefit.regression.library import Bumps, Menu, Monomial, Term, Wave, is_affine, is_joint

_MOST_TERMS = 14  # for each output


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
            cost = price(term, menu, alone=len(menus) == 1)
            slots.append(Slot(output, term, span, cost, size, term in menu.required, hint))
    best = _best_search(equations, menus, slots, ridge)
    kept = [slot for slot in slots if slot in best.priors]
    choices = [
        Choice(menu, {slot.term: best.priors[slot] for slot in kept if slot.output == output})
        for output, menu in enumerate(menus)
    ]
    return choices, best.evidence


def _best_search(
    equations: NormalEquations, menus: Sequence[Menu], slots: list[Slot], ridge: float | None
) -> GreedySearch:
    required = [slot for slot in slots if slot.required]
    optional = [slot for slot in slots if not slot.required]
    simple = [slot for slot in optional if not is_joint(slot.term)]

    # A greedy search keeps what it meets first, so it sets out from several places.
    resumed, fresh = (GreedySearch(equations, required, ridge) for _ in range(2))
    resumed.start_with({slot: carried_over(slot.term, slot.hint) for slot in optional if slot.hint})
    resumed.grow(simple)
    # A long sum of simple terms stands in for something else, and is slow to build.
    most = len(resumed.priors) + 4 if resumed.joint else _MOST_TERMS * len(menus)
    fresh.grow([slot for slot in simple if isinstance(slot.term, Monomial)], most)
    if len(fresh.priors) >= most:
        fresh = GreedySearch(equations, required, ridge)
    fresh.grow(simple, most)
    if resumed.joint and len(fresh.priors) < most:
        fresh.try_kernels(simple, simple)
    searches = [fresh, resumed]
    # A state that follows its control explains nothing alone, nor does the control.
    linear = [slot for slot in simple if is_affine(slot.term) and menus[slot.output].is_drift]
    if linear and not (resumed.joint and len(resumed.priors) > len(linear) + len(required)):
        searches.append(GreedySearch(equations, required, ridge))
        searches[-1].start_with({s: Prior.of_size(s.size) for s in linear})
        searches[-1].grow(simple, most)
    top = max(search.evidence for search in searches)
    best = next(search for search in searches if search.evidence >= top - 1e-3)
    best.try_kernels(optional, simple)
    return best


def _alike(old: Term, new: Term) -> bool:
    """Whether `new` is `old`, or a finer kernel that takes its place."""
    if isinstance(old, Bumps) and isinstance(new, Bumps):
        return old.inputs == new.inputs or (is_joint(old) and is_joint(new))
    return old == new
