"""Shortening the libraries where all outputs share one system, whose cost is quadratic in its size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdefit.data.domain import state_input
from sdefit.regression.library import Library
from sdefit.regression.selection import Choice
from sdefit.terms.protocol import Term, is_affine


def within_budget(libraries: Sequence[Library], earlier: Sequence[Choice], budget: int) -> list[Library]:
    """The libraries without their least promising kinds of term, until they fit a `budget` of unknowns."""
    ranks = [_ranks(library, earlier) for library in libraries]
    worst = 4
    while worst and sum(t.size for each in ranks for t, rank in each.items() if rank <= worst) > budget:
        worst -= 1
    return [
        replace(library, terms=tuple(term for term in library.terms if each[term] <= worst))
        for library, each in zip(libraries, ranks, strict=True)
    ]


def _ranks(library: Library, earlier: Sequence[Choice]) -> dict[Term, int]:
    kept = [term for c in earlier if np.array_equal(c.library.pattern, library.pattern) for term in c.priors]
    bent = {i for term in kept if not is_affine(term) for i in term.inputs}
    own = set(state_input(np.nonzero(library.pattern)[0]).tolist())

    def rank(term: Term) -> int:
        inputs = set(term.inputs)
        if term in (*library.required, *kept) or inputs <= bent or (library.is_drift and is_affine(term)):
            return 0
        if not library.is_drift and not inputs <= own:
            return 4
        # A power is the cheapest sign that an input acts nonlinearly; its curve follows a round later.
        return 3 if len(inputs) > 1 else 1 if term.kind.is_polynomial else 2

    return {term: rank(term) for term in library.terms}
