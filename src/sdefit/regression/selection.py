"""Which terms to keep: those whose gain in log marginal likelihood outweighs their log prior.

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
from sdefit.regression.library import Library
from sdefit.terms.kernels import has_length_scales, is_joint
from sdefit.terms.protocol import Term, is_affine

_MOST_TERMS = 14  # for each output


@dataclass(frozen=True, eq=False)
class Choice:
    """The priors of the terms that one output keeps."""

    library: Library
    priors: dict[Term, Prior]

    @property
    def inputs(self) -> set[int]:
        return {i for term in self.priors for i in self.inputs_of(term)}

    def inputs_of(self, term: Term) -> tuple[int, ...]:
        rates = self.priors[term].rates
        return term.inputs if rates is None else tuple(np.flatnonzero(rates).tolist())

    @property
    def factors(self) -> list[Array]:
        """One prior factor for each term in the library; a term that was not kept has no columns."""
        return [
            self.priors[t].factor if t in self.priors else np.empty((t.size, 0)) for t in self.library.terms
        ]


def log_prior(term: Term, library: Library, *, alone: bool) -> float:
    """The log prior odds that the output has this term. Its gain in log evidence must outweigh them."""
    if term in library.required:
        return 0.0
    value = term.log_prior(len(library.pattern)) - 4.0 * (TIME in term.inputs)
    if library.is_drift:
        return value
    # An output `alone` in its system is fitted to squared noise, whose long tails can pass for signal.
    return value - ((3.0 if term.kind.is_polynomial else 8.0) if alone and term.inputs else 2.0)


def select(
    equations: NormalEquations,
    libraries: Sequence[Library],
    sizes: Sequence[float],
    ridge: float | None,
    earlier: Sequence[Choice],
) -> tuple[list[Choice], float]:
    """Choose terms for the outputs that share `equations`, and return the log evidence plus their log priors.

    `sizes` are the outputs' typical magnitudes. `ridge` pins λ for the required kernel terms.
    """
    slots, start = [], 0
    for output, (library, size) in enumerate(zip(libraries, sizes, strict=True)):
        before = next((c.priors for c in earlier if np.array_equal(c.library.pattern, library.pattern)), {})
        for term in library.terms:
            span, start = slice(start, start + term.size), start + term.size
            hint = next((prior for old, prior in before.items() if _alike(old, term)), None)
            odds = log_prior(term, library, alone=len(libraries) == 1)
            slots.append(Slot(output, term, span, odds, size, term in library.required, hint))
    best = _best_search(equations, libraries, slots, ridge)
    kept = [slot for slot in slots if slot in best.priors]
    choices = [
        Choice(library, {slot.term: best.priors[slot] for slot in kept if slot.output == output})
        for output, library in enumerate(libraries)
    ]
    return choices, best.evidence


def _best_search(
    equations: NormalEquations, libraries: Sequence[Library], slots: list[Slot], ridge: float | None
) -> GreedySearch:
    required = [slot for slot in slots if slot.required]
    optional = [slot for slot in slots if not slot.required]
    simple = [slot for slot in optional if not is_joint(slot.term)]

    # A greedy search keeps what it meets first, so it sets out from several places.
    resumed, fresh = (GreedySearch(equations, required, ridge) for _ in range(2))
    resumed.start_with({slot: carried_over(slot.term, slot.hint) for slot in optional if slot.hint})
    resumed.grow(simple)
    # A long sum of simple terms stands in for something else, and is slow to build.
    most = len(resumed.priors) + 4 if resumed.joint else _MOST_TERMS * len(libraries)
    fresh.grow([slot for slot in simple if slot.term.kind.is_polynomial], most)
    if len(fresh.priors) >= most:
        fresh = GreedySearch(equations, required, ridge)
    fresh.grow(simple, most)
    if resumed.joint and len(fresh.priors) < most:
        fresh.try_kernels(simple, simple)
    searches = [fresh, resumed]
    # A state that follows its control explains nothing alone, nor does the control.
    linear = [slot for slot in simple if is_affine(slot.term) and libraries[slot.output].is_drift]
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
    if has_length_scales(old) and has_length_scales(new):
        return old.inputs == new.inputs or (is_joint(old) and is_joint(new))
    return old == new
