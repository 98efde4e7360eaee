"""Φ for the hard constraint: a constant and a few kernel functions for each state.

A cone's cost grows with the sixth power of its order, so Φ cannot hold a whole Nyström basis. It holds
the combinations that matter: those in the square root of a pilot's diffusion, then the smoothest others.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.sparse.csgraph import connected_components

from sdefit.compute.arrays import Array
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import positive_power
from sdefit.terms.basis import Basis, Products
from sdefit.terms.kernels import NystromFeatures
from sdefit.terms.polynomials import CONSTANT
from sdefit.terms.radial import KERNELS

_LARGEST_CONE, _MOST_FACTORS, _FACTORS_PER_STATE = 32, 48, 10
_CENTRES = 120
_FREEDOM = 0.2  # the size of the other functions, as a share of how much the pilot's root varies
_NEGLIGIBLE = 1e-3  # of the root's size
_RIDGE = 1e-7
_STRETCH, _STRETCHED_WEIGHT = 1.5, 0.03


@dataclass(frozen=True, eq=False)
class Cone:
    """One block of `W`, for noise that some channels share. A channel is a state, or all of them alike.

    Attributes
    ----------
    channels : (k, n)
        What each channel's unit of noise amplitude is in each state's units.
    owners, factors : (order,) integers
        For each row of the block, its channel and its row of `Products.mixing`. Row 0 is the constant.
    pilot : (order, order)
        The block that gives about the pilot's diffusion. Its entries are at most of order one.
    """

    channels: Array
    owners: Array
    factors: Array
    pilot: Array


def choose_features(pilot: LearnedSDE, centres: int | None) -> tuple[Products, list[Cone]]:
    """The products of Φ's entries, and the blocks of `W`, for a diffusion of the same form as `pilot`'s."""
    groups = _groups(pilot)
    basis = _dictionary(pilot, [inputs for _, inputs in groups], centres or _CENTRES)
    z, weights = _sample(pilot)
    values, excess = basis.values(z), pilot.diffusion(*pilot.domain.split(z)) - np.diag(pilot.floor)
    n_varying = max(sum(len(channels) for channels, inputs in groups if inputs.any()), 1)
    mixing, cones = [np.eye(basis.size)[0]], []
    for channels, inputs in groups:
        states = channels.argmax(1)
        scaled = excess[:, states][:, :, states] / np.outer(channels.max(1), channels.max(1))
        usable = (basis.inputs @ inputs) & ~(basis.inputs @ ~inputs)
        count = max(min(_FACTORS_PER_STATE, _LARGEST_CONE // len(states), _MOST_FACTORS // n_varying) - 1, 1)
        factors, loadings = [], []
        for row in positive_power(scaled, 0.5).transpose(1, 2, 0):
            functions, loading = _leading_functions(row, values, usable, weights, count)
            factors.append([0, *range(len(mixing), len(mixing) + len(functions))])
            mixing.extend(functions)
            loadings.append(loading)
        owners, stacked = np.repeat(np.arange(len(states)), [len(f) for f in factors]), np.hstack(loadings)
        cones.append(Cone(channels, owners, np.concatenate(factors), stacked.T @ stacked))
    table = np.array(mixing)
    basis, kept = basis.without_unused(np.asarray(table.any(0)))
    return Products(basis, table[:, kept]), cones


def _groups(pilot: LearnedSDE) -> list[tuple[Array, Array]]:
    """The channels that share their noise, and the mask of the inputs on which it depends."""
    field, n = pilot.diffusion_field, pilot.domain.n_states
    matrices = pilot.diffusion(*pilot.domain.split(pilot.support))
    levels = np.einsum("pii->i", matrices) / len(matrices) + 1e-100
    if pilot.record.diffusion == "scalar":
        sizes = np.abs(field.weights).max(1) + 1e-300
        return [(np.sqrt(sizes / sizes.max() * levels.max())[None], np.asarray(field.inputs.any(0)))]
    if len(field.weights) == n:
        return [(np.sqrt(levels) * np.eye(n)[[i]], field.inputs[i]) for i in range(n)]
    count, labels = connected_components(np.abs(field.weights).max(1)[pilot.entry_of] > 0)
    return [
        (np.sqrt(levels) * np.eye(n)[members], field.inputs[pilot.entry_of[members].ravel()].sum(0) > 0)
        for members in (labels == label for label in range(count))
    ]


def _dictionary(pilot: LearnedSDE, masks: list[Array], limit: int) -> Basis:
    """The constant and the pilot's bounded features, with a smooth kernel on each set of inputs."""
    own, kernel = cast(Basis, pilot.diffusion_field.features), KERNELS[pilot.record.settings["kernel"]]
    points = pilot.domain.standardise(pilot.support).T
    covered = own.inputs[own.where(lambda group: group.has_length_scales)]
    added = [
        NystromFeatures.covering(kernel, points, mask / np.sqrt(mask.sum()), limit)
        for mask in np.unique(masks, axis=0)
        if mask.any() and not (covered == mask).all(1).any()
    ]
    bounded, _ = own.without_unused(own.where(lambda group: not group.is_polynomial))
    return bounded + Basis.of([CONSTANT, *added], pilot.domain, kernel)


def _sample(pilot: LearnedSDE) -> tuple[Array, Array]:
    """The data's inputs, and with little weight some further out, which keep Φ tame there."""
    inner, centre = pilot.support, pilot.domain.mean[:, None]
    outer = pilot.domain.clip(centre + _STRETCH * (inner[:, ::2] - centre))
    weights = np.repeat([1, _STRETCHED_WEIGHT**2], [inner.shape[1], outer.shape[1]])
    return np.hstack([inner, outer]), weights / weights.sum()


def _leading_functions(
    targets: Array, values: Array, usable: Array, weights: Array, count: int
) -> tuple[Array, Array]:
    """Up to `count` functions, as weights on the basis, and the loadings of `targets` on 1 and on them.

    The functions have mean zero, and each is as large as its part in the targets.
    """
    levels = targets @ weights
    if not usable.any():
        return np.empty((0, len(values))), levels[:, None]
    means, roots = values[usable] @ weights, np.sqrt(weights)
    left, sizes, modes = np.linalg.svd((values[usable] - means[:, None]) * roots, full_matrices=False)
    shrunk = sizes / (sizes**2 + _RIDGE)
    fitted = ((targets - levels[:, None]) * roots) @ modes.T * (sizes * shrunk)
    others = np.diag(_FREEDOM * np.linalg.norm(fitted) * sizes / sizes[0])
    loadings, amplitudes, directions = np.linalg.svd(np.vstack([fitted, others]), full_matrices=False)
    keep = np.flatnonzero(amplitudes[:count] > _NEGLIGIBLE)
    functions = np.zeros((len(keep), len(values)))
    functions[:, usable] = (amplitudes[:, None] * directions)[keep] / np.maximum(sizes, 1e-12) @ left.T
    functions[:, 0] = -functions[:, usable] @ means
    return functions, np.column_stack([levels, loadings[: len(targets), keep]])
