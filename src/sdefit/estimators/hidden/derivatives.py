"""The Gauss-Newton equations of a state-space model's parameters, from the filter's tangent recursion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import block_slices
from sdefit.data.domain import TIME
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.model.filtering import Pass
from sdefit.model.recursions import DIFFUSION, DRIFT, SENSOR, tangent
from sdefit.terms.basis import KINDS
from sdefit.terms.protocol import Term
from sdefit.terms.ridges import Ridge, Ridges

_NUDGE = 0.05  # of a step, for the derivative in a delay


@dataclass(frozen=True, eq=False)
class Parameters:
    """A model's parameters as one vector."""

    model: StateSpace

    @cached_property
    def parts(self) -> dict[str, Array]:
        """In the vector's order. Ridges come last among the terms, and never take time as an input."""
        model = self.model
        return {
            "delays": model.delays,
            "ridges": np.delete(model.basis.groups[KINDS.index(Ridges)].arrays["ridges"], 1 + TIME, axis=1),
            "weights": model.weights,
            "modulation": model.modulation,
            "noise": model.noise[np.tril_indices(model.order)],
            "sensors": model.sensors,
        }

    @property
    def vector(self) -> Array:
        return np.concatenate([part.ravel() for part in self.parts.values()])

    def each(self, **values: Array | float) -> Array:
        """A vector with these `values` spread over the parts that they name, and zeros elsewhere."""
        return np.concatenate([(0 * part + values.get(name, 0)).ravel() for name, part in self.parts.items()])

    def at(self, vector: Array) -> StateSpace:
        pieces = np.split(vector, np.cumsum([part.size for part in self.parts.values()])[:-1])
        delays, ridges, weights, modulation, lower, sensors = (
            piece.reshape(part.shape) for piece, part in zip(pieces, self.parts.values(), strict=True)
        )
        others = self.model.terms[: len(self.model.terms) - len(ridges)]
        terms, noise = (*others, *map(Ridge, np.insert(ridges, 1 + TIME, 0, axis=1))), 0 * self.model.noise
        noise[np.tril_indices(len(noise))] = lower
        return StateSpace(terms, weights, noise, np.abs(sensors), np.maximum(delays, 0), modulation)


def products(
    model: StateSpace, log: Log, filtered: Pass, *, variances: bool, candidates: Sequence[Term] = ()
) -> Array:
    """The products of the rows' columns: the candidates' weights, the parameters, and the innovations.

    The noise has columns for the entries of its covariance, and not of its factor. Without `variances`, the
    filter's gain is held fixed, and those columns are zero.
    """
    order, n = model.order, len(model.sensors)
    features, places, shares, fixed, width = _forcing(model, log, filtered, variances, candidates)
    d_mean, d_joint = np.zeros((2 * order, width)), np.zeros((2 * order, 2 * order, width - fixed))
    total, (innovations, spreads, _) = np.zeros((width + 1, width + 1)), filtered.innovations
    for block in block_slices(len(log), order * width):
        rows = [np.empty((order, block.stop - block.start, count + 1)) for count in (width, width - fixed)]
        steps = log.durations[block], (*filtered.flows[:, block],), filtered.gains[block]
        news = innovations[block], spreads[block]
        tangent(*steps, news, features[block], places, shares, d_mean, d_joint, rows[0], rows[1])
        read = ~np.isnan(log.values[block].T)
        v, s = (part[:, :n].T[read] for part in news)
        for first, each, target, unit in (0, rows[0], v, s**0.5), (fixed, rows[1], v**2 - s, 2**0.5 * s):
            design = each[:n][read]
            design[:, -1] = target
            design /= unit[:, None]
            total[first:, first:] += design.T @ design
    return total


def _forcing(
    model: StateSpace, log: Log, filtered: Pass, variances: bool, candidates: Sequence[Term]
) -> tuple[Array, Array, Array, int, int]:
    """The features, places and shares for `tangent`; how many columns move no variance, and all of them."""
    order, n, size = model.order, len(model.sensors), model.weights.shape[1]
    z, states = model.inputs(log, filtered.means[0]), range(order)
    blocks: list[Array] = []
    places: list[tuple[int, ...]] = []
    shares: list[float] = []

    def add(block: Array, entries: Sequence[tuple[int, int, int, int]], share: Array | float = 1.0) -> None:
        places.extend((*entry, sum(map(len, blocks)), len(block)) for entry in entries)
        shares.extend(np.full(len(entries), share))
        blocks.append(block)

    offered = model.basis_of(candidates).values(z) if candidates else np.empty((0, len(log)))
    add(offered, [(DRIFT, i, i, i * len(offered)) for i in states])
    own = model.basis.derivatives(z)
    slopes = [own.first(j) for j in range(model.n_affine - 1)]
    later = log.controls(model.delays + _NUDGE) - log.controls(np.maximum(model.delays - _NUDGE, 0))
    later /= (_NUDGE + np.minimum(model.delays, _NUDGE))[:, None]
    first_ridge = size - len(Parameters(model).parts["ridges"])
    turns = (1 - own.values[first_ridge:, None] ** 2) * own.values[: model.n_affine]
    for i, weights in enumerate(model.weights):
        through_delays = np.reshape([weights @ slope for slope in slopes[order:]], later.shape) * later
        through_ridges = (weights[first_ridge:, None, None] * turns).reshape(-1, len(log))
        add(np.vstack([through_delays, through_ridges]), [(DRIFT, i, i, order * len(offered))])
    fixed = order * len(offered) + len(blocks[-1])
    add(own.values, [(DRIFT, i, i, fixed + i * size) for i in states])
    lower, first_noise = np.transpose(np.tril_indices(order)), fixed + order * size + model.modulation.size
    width = first_noise + len(lower) + n
    if variances:
        for q in states:  # a weight also changes the drift's slope, and so how the state's covariance grows
            carried = np.einsum("jfk,kj->fk", np.array(slopes[:order]), filtered.covariances[0, :, q])
            add(carried, [(DIFFUSION, *pair, fixed + i * size) for i in states for pair in ((i, q), (q, i))])
        level, rises = model.level(z, filtered.covariances[0])
        entries = [(DIFFUSION, i, j, fixed + order * size) for i in states for j in states]
        add(rises.reshape(-1, len(log)), entries, (model.noise @ model.noise.T).ravel())
        add(
            level[None],
            [(DIFFUSION, *p, first_noise + k) for k, (i, j) in enumerate(lower) for p in {(i, j), (j, i)}],
        )
        add(np.ones((1, len(log))), [(SENSOR, i, i, width - n + i) for i in range(n)])
    return (
        np.vstack(blocks).T.copy(),
        np.array(places, np.int64),
        np.array(shares),
        fixed if variances else width,
        width,
    )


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
