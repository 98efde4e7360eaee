"""The candidate terms of each output, and the unknowns that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sdefit.compute.arrays import Array
from sdefit.data.domain import Domain
from sdefit.regression.layout import Layout, Output
from sdefit.terms.basis import KINDS, Basis
from sdefit.terms.polynomials import CONSTANT
from sdefit.terms.protocol import Term
from sdefit.terms.radial import Kernel


@dataclass(frozen=True, eq=False)
class Library:
    """The candidate terms for one output (see `Output` for its pattern), and those it must take."""

    pattern: Array
    terms: tuple[Term, ...]
    required: tuple[Term, ...]

    @property
    def is_drift(self) -> bool:
        return self.pattern.ndim == 1


def lay_out(libraries: Sequence[Library], domain: Domain, kernel: Kernel) -> tuple[Layout, sparse.csr_array]:
    """The unknowns of `libraries`, in their order, and the map to them from whitened weights."""
    terms = list(dict.fromkeys([CONSTANT, *(term for library in libraries for term in library.terms)]))
    basis = Basis.of(terms, domain, kernel)
    ordered = sorted(terms, key=lambda term: KINDS.index(term.kind))
    edges = np.cumsum([term.size for term in ordered])[:-1]
    columns = dict(zip(ordered, np.split(np.arange(basis.size), edges), strict=True))
    outputs = tuple(Output(m.pattern, np.concatenate([columns[term] for term in m.terms])) for m in libraries)
    return Layout(basis, basis, outputs), whitening_of(libraries)


def whitening_of(libraries: Sequence[Library]) -> sparse.csr_array:
    return block_diagonal([term.whitening for library in libraries for term in library.terms])


def block_diagonal(blocks: Sequence[Array]) -> sparse.csr_array:
    """As SciPy's `block_diag`, which is slow for hundreds of small blocks."""
    heights, widths = np.array([block.shape for block in blocks]).T
    row_widths, row_starts = np.repeat(widths, heights), np.repeat(np.cumsum(widths) - widths, heights)
    pointers = np.concatenate([[0], np.cumsum(row_widths)])
    columns = np.arange(pointers[-1]) + np.repeat(row_starts - pointers[:-1], row_widths)
    values = np.concatenate([block.ravel() for block in blocks])
    return sparse.csr_array((values, columns, pointers), shape=(heights.sum(), widths.sum()))
