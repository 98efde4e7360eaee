"""The strong form's rows: `∂p/∂t = −∇·(b p) + ½ ∇²:(a p)` at each point, for any layout of the unknowns."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import BLOCK_VALUES, Executor, map_blocks, slices
from sdefit.data.domain import TIME
from sdefit.estimators.strong.points import Points
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_BLOCKS_PER_TASK = 8


def strong_equations(
    layout: Layout, points: Sequence[Points], executor: Executor | None = None
) -> NormalEquations:
    """The normal equations of all the points' rows."""
    total = NormalEquations(np.zeros((layout.size, layout.size)), np.zeros(layout.size), 0)
    tasks = [part[s] for part in points for s in slices(len(part), _BLOCKS_PER_TASK * _block(layout))]
    return sum(map_blocks(partial(_equations, layout), tasks, executor), total)


def design(layout: Layout, points: Points) -> Array:
    """What each unknown adds to `∂p/∂t` at each point: (unknowns, P)."""
    density = points.density
    p, gradient, hessian = density.value, density.gradient.T.copy(), density.hessian.T.copy()
    drift = diffusion = layout.drift_features.derivatives(points.z, points.response)
    if layout.diffusion_features is not layout.drift_features:
        diffusion = layout.diffusion_features.derivatives(points.z, points.response)
    slope = cache(diffusion.first)
    flat = not np.delete(layout.diffusion_features.inputs, TIME, axis=1).any()

    @cache
    def term(i: int, j: int | None = None) -> Array:
        """`−∂ᵢ(φ p)`, or `½ ∂ᵢ∂ⱼ(φ p)`."""
        if j is None:
            return np.asarray(drift.values * -gradient[i] - drift.first(i) * p)
        if flat:  # the same as below, without differentiating for every pair of states
            return np.asarray(diffusion.values * (hessian[i, j] / 2))
        cross = slope(i) * (gradient[j] / 2) + slope(j) * (gradient[i] / 2)
        return np.asarray(diffusion.values * (hessian[i, j] / 2) + cross + diffusion.second(i, j) * (p / 2))

    rows = np.zeros((layout.size, len(points)))
    for output, span in zip(layout.outputs, layout.spans, strict=True):
        for entry in np.argwhere(output.pattern).tolist():
            rows[span] += output.pattern[tuple(entry)] * term(*sorted(entry))[output.columns]
    return rows


def _block(layout: Layout) -> int:
    return max(BLOCK_VALUES // (2 * max(layout.drift_features.size, layout.diffusion_features.size)), 256)


def _equations(layout: Layout, points: Points) -> NormalEquations:
    rows = np.hstack([design(layout, points[block]) for block in slices(len(points), _block(layout))])
    return NormalEquations.from_rows(rows, points.density.time_derivative)
