"""The hard constraint: `a(z) = Φ(z)ᵀ W Φ(z) + κ` with `W ⪰ 0`.

A soft fit chooses the drift's terms and Φ. Then `a` is linear in `W`, so the same rows give a ridge
regression over a cone, which is convex.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from sdefit.compute.arrays import Array
from sdefit.compute.progress import announce
from sdefit.estimators.hard.features import Cone, choose_features
from sdefit.estimators.rows import Effort
from sdefit.estimators.sources import Rows, joined
from sdefit.model.learned import LearnedSDE
from sdefit.regression.cones import constrain_to_cones, pack
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout, Output
from sdefit.regression.library import block_diagonal, lay_out
from sdefit.regression.selection import Choice
from sdefit.regression.solve import solve_ridge
from sdefit.terms.basis import Products
from sdefit.terms.radial import KERNELS


def harden_search(soft: LearnedSDE, choices: list[Choice], rows: Rows, centres: int | None) -> LearnedSDE:
    """`harden`, for the drift's terms and priors that a search chose."""
    if rows.couples_outputs:
        kept = [choice for choice in choices if choice.library.is_drift]
        libraries = [replace(choice.library, terms=tuple(choice.priors)) for choice in kept]
        drift, whitening = lay_out(libraries, soft.domain, KERNELS[soft.record.settings["kernel"]])
        prior = whitening @ block_diagonal([p.factor for choice in kept for p in choice.priors.values()])
    else:  # no row holds both coefficients, so the drift is final
        drift = Layout(soft.drift_field.features, soft.diffusion_field.features, ())
        prior = sparse.csr_array((0, 0))

    def equations_for(layout: Layout) -> NormalEquations:
        return joined(rows.equations(layout, soft, Effort.ALL))

    return harden(soft, drift, prior, equations_for, centres)


def harden(
    soft: LearnedSDE,
    drift: Layout,
    drift_prior: Any,
    equations_for: Callable[[Layout], NormalEquations],
    centres: int | None,
    *,
    uncertain: bool = True,
) -> LearnedSDE:
    """Fit again, with a diffusion of the same form as that of `soft` and positive by construction.

    The objective is the rows' squared residual, plus `‖v‖²` where the weights of the outputs of `drift`
    are `drift_prior @ v`, plus the squared Frobenius distance of `W` from the pilot's. The drift keeps
    its posterior covariance if `uncertain`, and is left as it is if `drift` has no outputs.
    """
    announce("solving with the hard constraint")
    products, cones = choose_features(soft, centres)
    blocks = [_unknowns(cone, products, soft.floor) for cone in cones]
    outputs = (*drift.outputs, *(output for own, _, _ in blocks for output in own))
    layout = Layout(drift.drift_features, products, outputs)
    # The weights are `offset + transform @ (v, packed W)`.
    transform = sparse.block_diag([drift_prior, *(matrix for _, matrix, _ in blocks)], format="csr")
    offset = np.concatenate([np.zeros(drift.size), *(floor for _, _, floor in blocks)])
    start = np.concatenate([np.zeros(drift_prior.shape[1]), *(pack(cone.pilot) for cone in cones)])

    whole = equations_for(layout)
    left = replace(whole, moment=whole.moment - whole.gram @ (offset + transform @ start))
    change = solve_ridge(left.in_terms_of(transform), sparse.eye_array(len(start), format="csr"))
    solved = constrain_to_cones(replace(change, mean=start + change.mean), [len(c.pilot) for c in cones])

    weights, n_free = offset + transform @ solved, drift_prior.shape[1]
    drift_field = soft.drift_field
    if drift.outputs:
        factor = drift_prior @ np.linalg.qr(change.covariance_factor[:n_free].T).R.T
        factor = factor if uncertain else factor[:, :0]
        drift_field = drift.drift_field(weights[: drift.size], factor, soft.support)
    # W is taken as known, since a draw of it could leave the cone.
    certain = np.zeros((layout.size, drift_field.covariance_factor.shape[2]))
    model = replace(soft, drift_field=drift_field, diffusion_field=layout.diffusion_field(weights, certain))
    return replace(model, record=replace(soft.record, terms=_terms(model, products)))


def _unknowns(cone: Cone, products: Products, floor: Array) -> tuple[list[Output], Any, Array]:
    """A cone's outputs, the map from its packed block to their weights, and the weights of κ."""
    column_of = np.zeros((len(products.mixing),) * 2, int)
    column_of[products.pairs] = column_of[products.pairs[::-1]] = np.arange(products.size)
    later, earlier = np.tril_indices(len(cone.owners))
    sizes = cone.channels.max(1)
    outputs, places, gains, floors = [], [], [], []
    for i, j in zip(*np.tril_indices(len(sizes)), strict=True):
        mine = np.flatnonzero((cone.owners[later] == i) & (cone.owners[earlier] == j))
        first, second = cone.channels[i] / sizes[i], cone.channels[j] / sizes[j]
        pattern = np.diag(first**2) if i == j else np.outer(first, second) + np.outer(second, first)
        columns = column_of[cone.factors[later[mine]], cone.factors[earlier[mine]]]
        outputs.append(Output(pattern, columns))
        places.append(mine)
        # An entry off W's diagonal is packed with √2, and counts twice in a variance.
        copies = np.where(later[mine] == earlier[mine], 1, np.sqrt(2 if i == j else 0.5))
        gains.append(sizes[i] * sizes[j] * copies)
        floors.append((columns == 0) * (i == j) * np.max(floor[first > 0] / first[first > 0] ** 2))
    matrix = sparse.csr_array((np.concatenate(gains), (np.arange(len(later)), np.concatenate(places))))
    return outputs, matrix, np.concatenate(floors)


def _terms(model: LearnedSDE, products: Products) -> dict[str, list[str]]:
    """The record's terms, with Φ in place of those of the soft diffusion."""
    terms = model.record.terms
    used = [name for name, uses in zip(model.names.inputs, products.inputs[0], strict=True) if uses]
    if not used:
        return terms
    form = (
        f"quadratic form in a constant and {len(products.mixing) - 1} kernel functions of ({', '.join(used)})"
    )
    return {name: words for name, words in terms.items() if name.startswith("drift")} | {"diffusion": [form]}
