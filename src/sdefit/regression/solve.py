"""The ridge solve, and the soft constraint `a ⪰ κ` at points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from scipy.optimize import nnls

from sdefit.compute.arrays import Array
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_BATCH = 40
_MOST_BATCHES = 60


@dataclass(frozen=True, eq=False)
class Posterior:
    """The objective is `‖ξ‖²` plus a constant, where the weights are `mean + covariance_factor @ ξ`."""

    mean: Array
    covariance_factor: Array


def solve_ridge(equations: NormalEquations, prior: Any) -> Posterior:
    """Minimise `‖A w − y‖² + ‖v‖²` over `w = prior @ v`. The prior factor may be sparse."""
    reduced = equations.in_terms_of(prior)
    inverse, _ = inverse_factor(reduced.gram)
    factor = prior @ inverse.T
    return Posterior(factor @ (inverse @ reduced.moment), factor)


def inverse_factor(gram: Array) -> tuple[Array, float]:
    """`L⁻¹` and `log |L Lᵀ|`, where `L Lᵀ = I + gram`."""
    if not gram.size:
        return gram, 0.0
    lower, failed = dpotrf(gram + np.eye(len(gram)), lower=True, overwrite_a=True)
    if failed:  # rounding in a huge Gram matrix outweighs the identity
        values, vectors = np.linalg.eigh(gram)
        return vectors.T / np.sqrt(1 + np.abs(values))[:, None], float(np.log1p(np.abs(values)).sum())
    return dtrtri(lower, lower=True)[0], 2 * float(np.log(lower.diagonal()).sum())


def constrain_softly(posterior: Posterior, layout: Layout, points: Array, floor: Array) -> Array:
    """The best weights for which `a(z) ⪰ diag(floor)` at each of `points` (D, P).

    A matrix constraint is the linear ones `vᵀ a v ≥ vᵀ κ v` for every direction `v`. The most violated
    are added a batch at a time, and the dual of each round is a non-negative least-squares problem.
    """
    features = layout.diffusion_features.values(points)
    parts = [(o, span) for o, span in zip(layout.outputs, layout.spans, strict=True) if not o.is_drift]
    patterns = np.stack([output.pattern for output, _ in parts])

    def matrices(weights: Array) -> Array:
        values = np.stack([weights[span] @ features[output.columns] for output, span in parts])
        return np.tensordot(values.T, patterns, 1)

    weights = posterior.mean
    scale = np.sqrt(np.abs(np.einsum("pii->pi", matrices(weights))).mean(0) + floor + 1e-300)
    normals, needs = np.empty((0, posterior.covariance_factor.shape[1])), np.empty(0)
    for _ in range(_MOST_BATCHES):
        values, vectors = np.linalg.eigh((matrices(weights) - np.diag(floor)) / np.outer(scale, scale))
        point, which = np.nonzero(values < -1e-6)
        if not point.size:
            break
        # The worst points tend to be neighbours, so a sample of the others goes in with them.
        ranks = np.unique(np.geomspace(1, point.size, _BATCH).astype(int) - 1)
        picked = np.argsort(values[point, which], kind="stable")[ranks]
        point, directions = point[picked], vectors[point[picked], :, which[picked]] / scale
        rows = np.zeros((len(point), layout.size))
        for output, span in parts:
            along = np.einsum("pi,ij,pj->p", directions, output.pattern, directions)
            rows[:, span] = along[:, None] * features[np.ix_(output.columns, point)].T
        normals = np.vstack([normals, rows @ posterior.covariance_factor])
        needs = np.concatenate([needs, directions**2 @ floor - rows @ posterior.mean])
        move, active = _least_distance(normals, needs)
        weights = posterior.mean + posterior.covariance_factor @ move
        normals, needs = normals[active], needs[active]
    return weights


def _least_distance(normals: Array, needs: Array) -> tuple[Array, Array]:
    """The shortest ξ with `normals @ ξ ≥ needs` (Lawson and Hanson), and the constraints that bind."""
    lengths = np.linalg.norm(normals, axis=1) + 1e-300
    unit = max(float((needs / lengths).max()), 1e-300)
    system = np.vstack([normals.T / lengths, needs / lengths / unit])
    target = np.zeros(len(system))
    target[-1] = 1
    multipliers = nnls(system, target, maxiter=50 * len(needs))[0]
    residual = system @ multipliers - target
    return unit * residual[:-1] / max(-residual[-1], 1e-14), multipliers > 0
