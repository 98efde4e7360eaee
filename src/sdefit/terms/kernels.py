"""Nyström features of a radial kernel, with centres that are chosen by pivoted Cholesky."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeGuard

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays
from sdefit.data.domain import Domain
from sdefit.terms.protocol import Derivatives, Group, Inputs, Term
from sdefit.terms.radial import KERNELS, Kernel, exponent_matrix, exponents

_LADDER = 0.68 ** np.arange(7)


@dataclass(frozen=True, eq=False)
class Kernels(Group):
    """The kernel at each of `centres` (m, D), with inverse length scales `rates`. Zero ignores an input."""

    kernel: Kernel
    centres: Array
    rates: Array
    keys = ("centres", "rates")
    has_length_scales = needs_squares = True

    @classmethod
    def of(cls, terms: Sequence["NystromFeatures"], domain: Domain, kernel: Kernel) -> Self:
        none = cls(kernel, *np.empty((2, 0, domain.size)))
        return sum((cls(kernel, t.centres, np.tile(t.rates, (t.size, 1))) for t in terms), none)

    @classmethod
    def load(cls, header: dict[str, Any], stored: StoredArrays, n_inputs: int) -> Self:
        if header["kernel"] not in KERNELS:
            raise ValueError(f"its kernel {header['kernel']!r} is not one of {list(KERNELS)}")
        centres = stored.take("centres", None, n_inputs)
        return cls(KERNELS[header["kernel"]], centres, stored.take("rates", *centres.shape))

    @property
    def header(self) -> dict[str, Any]:
        return {"kernel": self.kernel.name}

    @cached_property
    def exponent_matrix(self) -> Array:
        return exponent_matrix(self.centres, self.rates)

    def values(self, at: Inputs) -> Any:
        return self.kernel(at.xp.asarray(self.exponent_matrix) @ at.powers, at.xp)

    def derivatives(self, at: Inputs, powers: Derivatives) -> Derivatives:
        matrix = self.exponent_matrix  # the exponents are linear in the powers, and so are their derivatives
        values, slope, curvature = self.kernel.derivatives(matrix @ powers.values)
        rises = [matrix @ powers.first(i) for i in range(at.domain.n_states)]

        def second(i: int, j: int) -> Any:
            return curvature * rises[i] * rises[j] + slope * (matrix @ powers.second(i, j))

        return Derivatives(values, lambda i: slope * rises[i], second)

    def inputs(self, n_inputs: int) -> Array:
        return self.rates > 0

    def embedded(self, places: Array, n_inputs: int) -> Self:
        widen = np.eye(n_inputs)[places]
        return replace(self, centres=self.centres @ widen, rates=self.rates @ widen)


@dataclass(frozen=True, eq=False)
class NystromFeatures(Term):
    """Functions `k(·, centres) @ whitening`, which are orthonormal in the kernel's Hilbert space.

    They span the kernel with these `rates` (inverse length scales), and so every smoother one too:
    selection can change length scales without another pass over the data.
    """

    kernel: Kernel
    centres: Array
    rates: Array
    whitening: Array
    kind = Kernels

    @classmethod
    def covering(
        cls, kernel: Kernel, points: Array, rates: Array, limit: int, tolerance: float = 1e-6
    ) -> Self:
        """Add the worst-represented of the standardised `points` (P, D) until all are within `tolerance`."""
        from scipy.linalg import solve_triangular  # slow to import, and a saved model does not need it

        points = points * (rates > 0)
        powers = np.vstack([np.ones(len(points)), points.T, points.T**2])
        to_exponent = exponent_matrix(points, rates)
        factor = np.empty((min(limit, len(points)), len(points)))
        unexplained = np.ones(len(points))
        chosen = [int(np.argmin(np.square(points * rates).sum(1)))]
        for rank, row in enumerate(factor):
            pivot = chosen[-1]
            row[:] = kernel(to_exponent[pivot] @ powers, np) - factor[:rank, pivot] @ factor[:rank]
            row /= np.sqrt(unexplained[pivot])
            unexplained -= row * row
            worst = unexplained.max()
            if worst <= tolerance or rank + 1 == len(factor):
                break
            # Ties go to the first point, so that rounding, and with it the data's units, cannot decide.
            chosen.append(int(np.argmax(unexplained >= worst * (1 - 1e-4))))
        whitening = solve_triangular(factor[: len(chosen), chosen], np.eye(len(chosen)))
        return cls(kernel, points[chosen], rates, whitening)

    @cached_property
    def inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(np.flatnonzero(self.rates).tolist())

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

    def log_prior(self, n_states: int) -> float:
        return -7.0  # the data picked its length scales too

    def describe(self, rates: Array | None, domain: Domain, names: Sequence[str]) -> str:
        rates = self.rates if rates is None else rates
        scales = (f"{names[i]} / {domain.scale[i] / r:.3g}" for i, r in enumerate(rates) if r)
        return f"kernel({', '.join(scales)})"


def has_length_scales(term: Term) -> TypeGuard[NystromFeatures]:
    return term.kind.has_length_scales


def is_joint(term: Term) -> bool:
    """Whether it is a kernel of several inputs."""
    return has_length_scales(term) and len(term.inputs) > 1
