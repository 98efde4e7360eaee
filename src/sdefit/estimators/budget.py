"""Shortening the menus where all outputs share one system, whose cost grows with the square of its size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdefit.regression.library import Menu, Monomial, Term, is_affine
from sdefit.regression.selection import Choice

_BUDGET = 2500  # unknowns


def affordable(menus: Sequence[Menu], earlier: Sequence[Choice]) -> list[Menu]:
    """The menus without their least promising kinds of term, until they fit the budget."""
    ranks = [_ranks(menu, earlier) for menu in menus]
    worst = 4
    while worst and sum(t.size for each in ranks for t, rank in each.items() if rank <= worst) > _BUDGET:
        worst -= 1
    return [
        replace(menu, terms=tuple(term for term in menu.terms if each[term] <= worst))
        for menu, each in zip(menus, ranks, strict=True)
    ]


def _ranks(menu: Menu, earlier: Sequence[Choice]) -> dict[Term, int]:
    kept = [term for c in earlier if np.array_equal(c.menu.pattern, menu.pattern) for term in c.priors]
    bent = {i for term in kept if not is_affine(term) for i in term.inputs}
    own = set((1 + np.nonzero(menu.pattern)[0]).tolist())

    def rank(term: Term) -> int:
        inputs = set(term.inputs)
        if term in menu.required or inputs <= bent or term in kept or (menu.is_drift and is_affine(term)):
            return 0
        if not menu.is_drift and not inputs <= own:
            return 4
        # A power is the cheapest sign that an input acts nonlinearly; its curve follows a round later.
        return 3 if len(inputs) > 1 else 1 if isinstance(term, Monomial) else 2

    return {term: rank(term) for term in menu.terms}
