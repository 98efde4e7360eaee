"""A learned model as CasADi functions of native expressions, which it can differentiate and compile."""

from typing import Any, NamedTuple

import casadi
import numpy as np

from sdefit.data.domain import TIME
from sdefit.model.field import Field
from sdefit.model.learned import LearnedSDE
from sdefit.terms.basis import Features, Products

_SIGN_ITERATIONS = 45  # enough for eigenvalues down to 1e-7 of the largest


class Functions(NamedTuple):
    """`casadi.Function`s of `(t, x, u)`: the drift (n, 1) and the diffusion `a = σσᵀ` (n, n)."""

    drift: Any
    diffusion: Any


def to_casadi(model: LearnedSDE) -> Functions:
    """The model's coefficients, equal to its own inside and outside the training data."""
    if not isinstance(model, LearnedSDE):
        raise ValueError("only a model from fit can be converted; write a handwritten one in CasADi itself")
    if model.departure:
        raise ValueError("a drawn model cannot be converted; pass the model that it was drawn from")
    sizes = {"t": 1, "x": model.domain.n_states, "u": model.domain.n_controls}
    inputs = [casadi.SX.sym(name, size) for name, size in sizes.items()]
    z = casadi.vertcat(*inputs)
    return Functions(
        casadi.Function("drift", inputs, [casadi.densify(_field(model.drift_field, z))], list(sizes), ["b"]),
        casadi.Function("diffusion", inputs, [casadi.densify(_diffusion(model, z))], list(sizes), ["a"]),
    )


def _sparse(matrix: Any) -> Any:
    return casadi.sparsify(casadi.DM(matrix))


def _field(field: Field, z: Any) -> Any:
    low, high = field.features.domain.box
    clipped = casadi.fmin(casadi.fmax(z, low), high)
    inside = _sparse(field.weights) @ _features(field.features, z, clipped)
    return inside + _sparse(field.slope) @ (z - clipped)


def _features(features: Features, z: Any, clipped: Any) -> Any:
    if isinstance(features, Products):
        factors = _sparse(features.mixing) @ _features(features.basis, z, clipped)
        first, second = (factors[index.tolist()] for index in features.pairs)
        return first * second
    mean, scale = features.domain.mean, features.domain.scale
    y, time = (clipped - mean) / scale, (z[TIME] - mean[TIME]) / scale[TIME]
    powers = casadi.vertcat(1, y, y * y)
    terms = [powers[i] * powers[j] * powers[k] for i, j, k in features.monomials.tolist()]
    if len(features.centres):
        terms.append(features.kernel(_sparse(features.exponent_matrix) @ powers, casadi))
    terms += [casadi.cos(rate * time + phase) for rate, phase in features.waves.tolist()]
    return casadi.vertcat(*terms)


def _diffusion(model: LearnedSDE, z: Any) -> Any:
    n = model.domain.n_states
    if not model.diffusion_field.inputs.any():
        return casadi.SX(model.diffusion(0.0, np.zeros(n), np.zeros(model.domain.n_controls)))
    entries = _field(model.diffusion_field, z)
    if entries.numel() == n:
        return casadi.diag(casadi.fmax(entries, model.floor))
    matrix = casadi.blockcat([[entries[i] for i in row] for row in model.entry_of.tolist()])
    least, units = casadi.DM(np.diag(model.floor)), casadi.DM(np.outer(model.noise_scale, model.noise_scale))
    return _positive_part((matrix - least) / units) * units + least


def _positive_part(matrix: Any) -> Any:
    """Set negative eigenvalues to zero. CasADi has no eigensolver, so Newton and Schulz find their signs."""
    sign = matrix / casadi.sqrt(casadi.sumsqr(matrix) + 1e-30)
    for _ in range(_SIGN_ITERATIONS):
        sign = casadi.triu2symm(casadi.triu(1.5 * sign - 0.5 * sign @ sign @ sign))
    return casadi.triu2symm(casadi.triu(matrix + matrix @ sign)) / 2
