"""The normal equations of some weights, after the other terms' weights are marginalised out."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.regression.equations import NormalEquations
from sdefit.regression.solve import inverse_factor


class Conditioning:
    """Normal equations given the `kept` terms, each a span of unknowns and its prior factor."""

    def __init__(self, equations: NormalEquations, kept: Mapping[Hashable, tuple[slice, Array]]) -> None:
        self._equations = equations
        gram, moment, terms = equations.gram, equations.moment, kept.values()
        self._couplings = np.vstack([gram[:0], *(factor.T @ gram[span] for span, factor in terms)])
        own = np.hstack(
            [self._couplings[:, :0], *(self._couplings[:, span] @ factor for span, factor in terms)]
        )
        self._inverse, self._log_determinant = inverse_factor(own)
        self._signal = self._inverse @ np.concatenate([moment[:0], *(moment[span] @ f for span, f in terms)])
        edges = np.cumsum([0, *(factor.shape[1] for _, factor in terms)]).tolist()
        self._places = dict(zip(kept, map(slice, edges, edges[1:]), strict=False))

    @cached_property
    def evidence(self) -> float:
        """The log marginal likelihood, less that of no terms at all."""
        return float(self._signal @ self._signal - self._log_determinant) / 2

    def of_span(self, span: slice, ignoring: Hashable) -> tuple[Array, Array]:
        """The Gram matrix and moment of `span`, given every kept term but `ignoring`."""
        explained = self._inverse @ self._couplings[:, span]
        if ignoring in self._places:
            own = self._inverse[:, self._places[ignoring]]
            own = np.linalg.qr(own)[0] if own.shape[1] > 1 else own / np.linalg.norm(own)
            explained -= own @ (own.T @ explained)
        gram = self._equations.gram[span, span] - explained.T @ explained
        return gram, self._equations.moment[span] - self._signal @ explained

    @cached_property
    def remaining(self) -> NormalEquations:
        """The equations of all the unknowns, given the kept terms."""
        if not self._signal.size:
            return self._equations
        return NormalEquations(*self.of_span(slice(None), ignoring=None), self._equations.count)

    def of_each(self, columns: Array) -> tuple[Array, Array]:
        """The same for single unknowns, each on its own; zero where rounding is all that is left."""
        explained, own = self._inverse @ self._couplings[:, columns], self._equations.gram[columns, columns]
        gram, moment = own - (explained**2).sum(0), self._equations.moment[columns] - self._signal @ explained
        known = gram > 1e-11 * own
        return gram * known, moment * known
