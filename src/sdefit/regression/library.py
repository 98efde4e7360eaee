"""Terms: groups of features that selection takes or leaves as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, Domain
from sdefit.data.experiment import Names
from sdefit.regression.layout import Layout, Output
from sdefit.terms.basis import Basis
from sdefit.terms.nystrom import choose_centres
from sdefit.terms.radial import Kernel, exponents

_TOLERANCE = 1e-6
_LADDER = 0.68 ** np.arange(7)


@dataclass(frozen=True)
class Monomial:
    """A product of up to three standardised inputs; of none, the constant."""

    inputs: tuple[int, ...]
    size = 1

    @property
    def whitening(self) -> Array:
        return np.eye(1)


@dataclass(frozen=True)
class Wave:
    """A cosine and a sine of standardised time."""

    frequency: float
    inputs = (TIME,)
    size = 2

    @property
    def whitening(self) -> Array:
        return np.eye(2)


@dataclass(frozen=True, eq=False)
class Bumps:
    """Nyström features of a kernel on some of the inputs.

    They span the kernel with these `rates` (inverse length scales), and so every smoother one too:
    selection can change length scales without another pass over the data.
    """

    kernel: Kernel
    centres: Array
    rates: Array
    whitening: Array

    @classmethod
    def covering(cls, kernel: Kernel, points: Array, rates: Array, limit: int) -> "Bumps":
        centres, whitening = choose_centres(kernel, points * (rates > 0), rates, limit, _TOLERANCE)
        return cls(kernel, centres, rates, whitening)

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.rates).tolist())

    @property
    def size(self) -> int:
        return len(self.centres)

    def prior_factor(self, rates: Array) -> Array:
        """`F`, where `F Fᵀ` is the covariance of the whitened weights under the kernel with `rates`."""
        values, vectors = np.linalg.eigh(self.kernel(exponents(self.centres, rates, self.centres)))
        roots = np.sqrt(np.where(values > 1e-13 * values[-1], values, 0))
        return np.asarray(self.whitening.T @ (vectors * roots))

    @cached_property
    def ladder(self) -> tuple[Array, Array]:
        """Ever smoother rates, and the prior factor of each."""
        rates = _LADDER[:, None] * self.rates
        return rates, np.stack([self.prior_factor(row) for row in rates])


Term: TypeAlias = Monomial | Wave | Bumps
CONSTANT = Monomial(())


def is_joint(term: Term) -> bool:
    return isinstance(term, Bumps) and len(term.inputs) > 1


def is_affine(term: Term) -> bool:
    return isinstance(term, Monomial) and len(term.inputs) <= 1


def describe(term: Term, rates: Array | None, domain: Domain, names: Names) -> str:
    """The term in words, with lengths in the data's units."""
    if isinstance(term, Monomial):
        return "·".join(names.inputs[i] for i in term.inputs) or "constant"
    if isinstance(term, Wave):
        return f"wave(period {2 * np.pi * domain.scale[TIME] / term.frequency:.4g})"
    rates = term.rates if rates is None else rates
    scales = (f"{names.inputs[i]} / {domain.scale[i] / rates[i]:.3g}" for i in np.flatnonzero(rates))
    return f"kernel({', '.join(scales)})"


@dataclass(frozen=True, eq=False)
class Menu:
    """The terms on offer for one output (see `Output` for its pattern), and those it must take."""

    pattern: Array
    terms: tuple[Term, ...]
    required: tuple[Term, ...]

    @property
    def is_drift(self) -> bool:
        return self.pattern.ndim == 1


def lay_out(menus: Sequence[Menu], domain: Domain, kernel: Kernel) -> tuple[Layout, sparse.csr_array]:
    """The unknowns of `menus`, in their order, and the map from whitened weights to those unknowns."""
    terms = list(dict.fromkeys([CONSTANT, *(term for menu in menus for term in menu.terms)]))
    monomials = [term for term in terms if isinstance(term, Monomial)]
    bumps = [term for term in terms if isinstance(term, Bumps)]
    waves = [term for term in terms if isinstance(term, Wave)]
    none = np.empty((0, domain.size))
    basis = Basis(
        domain,
        kernel,
        np.array([[*(1 + i for i in term.inputs), 0, 0, 0][:3] for term in monomials]),
        np.vstack([none, *(term.centres for term in bumps)]),
        np.vstack([none, *(np.tile(term.rates, (term.size, 1)) for term in bumps)]),
        np.array([[term.frequency, phase] for term in waves for phase in (0, np.pi / 2)]).reshape(-1, 2),
    )
    ordered: list[Term] = [*monomials, *bumps, *waves]
    edges = np.cumsum([term.size for term in ordered])[:-1]
    columns = dict(zip(ordered, np.split(np.arange(basis.size), edges), strict=True))
    outputs = tuple(Output(m.pattern, np.concatenate([columns[term] for term in m.terms])) for m in menus)
    return Layout(basis, basis, outputs), block_diagonal([t.whitening for menu in menus for t in menu.terms])


def block_diagonal(blocks: Sequence[Array]) -> sparse.csr_array:
    """As SciPy's `block_diag`, which is slow for hundreds of small blocks."""
    heights, widths = np.array([block.shape for block in blocks]).T
    row_widths, row_starts = np.repeat(widths, heights), np.repeat(np.cumsum(widths) - widths, heights)
    pointers = np.concatenate([[0], np.cumsum(row_widths)])
    columns = np.arange(pointers[-1]) + np.repeat(row_starts - pointers[:-1], row_widths)
    values = np.concatenate([block.ravel() for block in blocks])
    return sparse.csr_array((values, columns, pointers), shape=(heights.sum(), widths.sum()))
