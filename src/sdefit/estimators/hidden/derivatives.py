"""The Gauss-Newton equations of a state-space model's parameters, from the filter's tangent recursion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import block_slices
from sdefit.data.domain import TIME
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.model.filtering import Pass
from sdefit.model.recursions import DIFFUSION, DRIFT, SENSOR, tangent
from sdefit.terms.protocol import Term
from sdefit.terms.ridges import Ridge, Ridges

_NUDGE = 0.05  # of a step, for the derivative in a delay


@dataclass(frozen=True, eq=False)
class Parameters:
    """A model's parameters as one vector: delays, ridges' coefficients, weights, noise factor, sensors."""

    model: StateSpace

    @property
    def ridges(self) -> Array:
        """(r, 1 + D). They come last among the terms, and never take time as an input."""
        (group,) = (group for group in self.model.basis.groups if type(group) is Ridges)
        return group.ridges

    @property
    def parts(self) -> list[Array]:
        model = self.model
        ridges = np.delete(self.ridges, 1 + TIME, axis=1)
        return [model.delays, ridges, model.weights, model.noise[np.tril_indices(model.order)], model.sensors]

    @property
    def vector(self) -> Array:
        return np.concatenate([part.ravel() for part in self.parts])

    def each(self, *values: Array | float) -> Array:
        """A vector with one of `values` broadcast over each part."""
        return np.concatenate(
            [np.broadcast_to(v, p.shape).ravel() for v, p in zip(values, self.parts, strict=True)]
        )

    def at(self, vector: Array) -> StateSpace:
        pieces = np.split(vector, np.cumsum([part.size for part in self.parts])[:-1])
        delays, ridges, weights, lower, sensors = (
            v.reshape(p.shape) for v, p in zip(pieces, self.parts, strict=True)
        )
        noise, others = (
            np.zeros_like(self.model.noise),
            self.model.terms[: len(self.model.terms) - len(ridges)],
        )
        noise[np.tril_indices(len(noise))] = lower
        terms = (*others, *map(Ridge, np.insert(ridges, 1 + TIME, 0, axis=1)))
        return replace(
            self.model,
            terms=terms,
            weights=weights,
            noise=noise,
            sensors=np.abs(sensors),
            delays=np.maximum(delays, 0),
        )


def products(
    model: StateSpace, log: Log, filtered: Pass, *, variances: bool, candidates: Sequence[Term] = ()
) -> Array:
    """The products of the rows' columns: the candidates' weights, the parameters, and the innovations.

    The noise has columns for the entries of its covariance, and not of its factor. Without `variances`, the
    filter's gain is held fixed, and those columns are zero.
    """
    order, n, parameters = model.order, len(model.sensors), Parameters(model)
    z, size = model.inputs(log, filtered.means[0]), model.weights.shape[1]
    own = model.basis.derivatives(z)
    slopes = [own.first(j) for j in range(model.n_affine - 1)]
    later = log.controls(model.delays + _NUDGE) - log.controls(np.maximum(model.delays - _NUDGE, 0))
    later /= (_NUDGE + np.minimum(model.delays, _NUDGE))[:, None]
    first_ridge, affine = size - len(parameters.ridges), own.values[: model.n_affine]
    turns = (1 - own.values[first_ridge:, None] ** 2) * affine
    blocks: list[Array] = []
    places: list[tuple[int, ...]] = []

    def add(block: Array, *entries: tuple[int, int, int, int]) -> None:
        places.extend((*entry, sum(map(len, blocks)), len(block)) for entry in entries)
        blocks.append(block)

    offered = model.basis_of(candidates).values(z) if candidates else np.empty((0, len(log)))
    add(offered, *((DRIFT, i, i, i * len(offered)) for i in range(order)))
    start = order * len(offered)
    for i, weights in enumerate(model.weights):
        through_delays = np.reshape([weights @ slope for slope in slopes[order:]], later.shape) * later
        through_ridges = (weights[first_ridge:, None, None] * turns).reshape(-1, len(log))
        add(np.vstack([through_delays, through_ridges]), (DRIFT, i, i, start))
    fixed = start + len(blocks[-1])
    add(own.values, *((DRIFT, i, i, fixed + i * size) for i in range(order)))
    lower, first_noise = list(zip(*np.tril_indices(order), strict=True)), fixed + order * size
    width = first_noise + len(lower) + n
    if variances:
        # A weight also changes the drift's slope, and with it how the state's covariance grows.
        for q in range(order):
            carried = sum(slopes[j] * filtered.covariances[0, :, j, q] for j in range(order))
            add(
                carried,
                *((DIFFUSION, *pair, fixed + i * size) for i in range(order) for pair in ((i, q), (q, i))),
            )
        entries = [
            (DIFFUSION, *pair, first_noise + k) for k, (i, j) in enumerate(lower) for pair in {(i, j), (j, i)}
        ]
        add(np.ones((1, len(log))), *entries, *((SENSOR, i, i, width - n + i) for i in range(n)))
    else:
        fixed = width
    features, table = np.vstack(blocks).T.copy(), np.array(places, np.int64)
    d_mean, d_joint = np.zeros((2 * order, width)), np.zeros((2 * order, 2 * order, width - fixed))
    total, (innovations, spreads, _) = np.zeros((width + 1, width + 1)), filtered.innovations
    for block in block_slices(len(log), order * width):
        rows = [np.empty((order, block.stop - block.start, count + 1)) for count in (width, width - fixed)]
        steps = log.durations[block], (*filtered.flows[:, block],), filtered.gains[block]
        tangent(
            *steps,
            (innovations[block], spreads[block]),
            features[block],
            table,
            np.ones(len(table)),
            d_mean,
            d_joint,
            *rows,
        )
        read = ~np.isnan(log.values[block].T)
        v, s = (part[block, :n].T[read] for part in (innovations, spreads))
        for first, each, target, unit in (0, rows[0], v, s**0.5), (fixed, rows[1], v**2 - s, 2**0.5 * s):
            design = each[:n][read]
            design[:, -1] = target
            design /= unit[:, None]
            total[first:, first:] += design.T @ design
    return total


def through_factors(model: StateSpace, total: Array) -> tuple[Array, Array]:
    """The curvature and the score in the `Parameters`, from the `products` without candidates.

    Where a variance tends to zero, the rows lose all curvature in its factor. The second derivative of the
    square makes up for that.
    """
    order, n = model.order, len(model.sensors)
    rows, columns = np.tril_indices(order)
    noise = slice(len(total) - 1 - n - len(rows), len(total) - 1 - n)
    sensors, chain = slice(noise.stop, noise.stop + n), np.eye(len(total) - 1)
    chain[noise, noise] = (rows[:, None] == rows) * model.noise[columns[:, None], columns] + (
        columns[:, None] == rows
    ) * model.noise[rows[:, None], columns]
    chain[sensors, sensors] = np.diag(2 * model.sensors)
    curvature, pull = chain.T @ total[:-1, :-1] @ chain, np.zeros((order, order))
    pull[rows, columns] = total[noise, -1]
    sizes, directions = np.linalg.eigh(pull + pull.T)
    curvature[noise, noise] += (directions * np.abs(sizes) @ directions.T)[np.ix_(rows, rows)] * (
        columns[:, None] == columns
    )
    curvature[sensors, sensors] += np.diag(2 * np.abs(total[sensors, -1]))
    return curvature, chain.T @ total[:-1, -1]
