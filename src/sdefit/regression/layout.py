"""Which unknown is the weight of which feature in which coefficient."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.model.field import Field
from sdefit.terms.basis import Features


@dataclass(frozen=True, eq=False)
class Output:
    """One unknown scalar function `f`, a weighted sum of the features at `columns`.

    It adds `f · pattern` to the drift if the pattern is a vector (n,), and to the diffusion if it is a
    symmetric matrix (n, n).
    """

    pattern: Array
    columns: Array

    @property
    def is_drift(self) -> bool:
        return self.pattern.ndim == 1


def entry_patterns(n: int, *, full: bool) -> list[Array]:
    """One pattern per diagonal entry, followed by those above the diagonal if `full`."""
    unit = np.eye(n)
    patterns = [np.diag(row) for row in unit]
    if full:
        pairs = zip(*np.triu_indices(n, 1), strict=True)
        patterns += [np.outer(unit[i], unit[j]) + np.outer(unit[j], unit[i]) for i, j in pairs]
    return patterns


@dataclass(frozen=True, eq=False)
class Layout:
    """The unknowns: each output's weights in turn. The two sets of features may be one object."""

    drift_features: Features
    diffusion_features: Features
    outputs: tuple[Output, ...]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each output's weights are among the unknowns."""
        edges = np.cumsum([0, *(len(output.columns) for output in self.outputs)]).tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def size(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def features_of(self, output: Output) -> Features:
        return self.drift_features if output.is_drift else self.diffusion_features

    def drift_field(self, weights: Array, factor: Array, support: Array) -> Field:
        """The drift for `weights` (unknowns,) and their posterior's covariance `factor` (unknowns, r).

        Outside the data it continues with its best linear fit over the inputs `support` (D, P). That
        is exact for a linear drift, and pulls inward for any system that stayed in place.
        """
        domain = self.drift_features.domain
        field = self._field(self.drift_features, weights, factor, np.eye(domain.n_states))
        y, values = domain.standardise(support), field(support)
        slope = np.zeros_like(field.slope)
        for row, used, value in zip(slope, field.inputs, values, strict=True):
            design = np.vstack([y[used], np.ones(y.shape[1])]).T
            row[used] = np.linalg.lstsq(design, value, rcond=1e-6)[0][:-1] / domain.scale[used]
        slope[:, TIME] = 0
        return Field(field.features, field.weights, slope, field.covariance_factor)

    def diffusion_field(self, weights: Array, factor: Array) -> Field:
        """The diffusion's upper triangle, or its diagonal alone if the rest is zero."""
        n = self.diffusion_features.domain.n_states
        coupled = any(
            not output.is_drift and np.triu(output.pattern, 1).any() and weights[span].any()
            for output, span in zip(self.outputs, self.spans, strict=True)
        )
        rows, columns = np.triu_indices(n) if coupled else np.diag_indices(n)
        readers = np.eye(n)[rows][:, :, None] * np.eye(n)[columns][:, None, :]
        return self._field(self.diffusion_features, weights, factor, readers)

    def _field(self, features: Features, weights: Array, factor: Array, readers: Array) -> Field:
        """Collect the outputs whose pattern has the shape of a reader, without unused features."""
        both = np.column_stack([weights, factor])
        mine = [
            (output, both[span])
            for output, span in zip(self.outputs, self.spans, strict=True)
            if output.pattern.shape == readers.shape[1:]
        ]
        keep = np.zeros(features.size, bool)
        keep[0] = True
        for output, block in mine:
            keep[output.columns] |= block.any(1)
        features, keep = features.without_unused(keep)
        table = np.zeros((len(readers), features.size, both.shape[1]))
        for output, block in mine:
            shares = np.tensordot(readers, output.pattern, output.pattern.ndim)
            kept = keep[output.columns]
            for k in np.flatnonzero(shares):
                table[k, np.cumsum(keep)[output.columns[kept]] - 1] += shares[k] * block[kept]
        slope = np.zeros((len(readers), features.domain.size))
        return Field(features, table[:, :, 0].copy(), slope, table[:, :, 1:].copy())
