"""A learned model as CasADi functions of native expressions, which it can differentiate and compile."""

import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple

import casadi
import numpy as np

from sdefit.data.domain import in_input_order
from sdefit.model.learned import LearnedSDE

_SIGN_ITERATIONS = 45  # enough for eigenvalues down to 1e-7 of the largest
# The part of the array API that features use, for CasADi's expressions. Integer arrays are indices.
_SYMBOLIC = SimpleNamespace(
    asarray=lambda a: a.tolist() if a.dtype.kind in "iu" else casadi.sparsify(casadi.DM(a)),
    empty=lambda shape, dtype: casadi.SX(*shape),
    take=lambda a, rows, axis: a[rows, :],
    concat=casadi.vcat,
    minimum=casadi.fmin,
    maximum=casadi.fmax,
    float64=None,
    **{name: getattr(casadi, name) for name in ("exp", "log", "sqrt", "cos", "sin", "tanh")},
)


class Functions(NamedTuple):
    """`casadi.Function`s of `(t, x, u)`: the drift (n, 1) and the diffusion `a = σσᵀ` (n, n)."""

    drift: Any
    diffusion: Any


def to_casadi(model: LearnedSDE) -> Functions:
    """The model's coefficients, equal to its own inside and outside the training data.

    Hidden states follow the measured ones in `x`. A function has no memory, so `u` is the control as it
    acts; a model with delays warns of that.
    """
    if not isinstance(model, LearnedSDE):
        raise ValueError("only a model from fit can be converted; write a handwritten one in CasADi itself")
    if model.departure:
        raise ValueError("a drawn model cannot be converted; pass the model that it was drawn from")
    if model.delays.any():
        warnings.warn(
            f"these functions take the control as it acts, so delay it yourself by {model.delays.tolist()}; "
            "pass model.full to say that you do",
            stacklevel=2,
        )
    model = model.full
    sizes = {"t": 1, "x": model.domain.n_states, "u": model.domain.n_controls}
    t, x, u = inputs = [casadi.SX.sym(name, size) for name, size in sizes.items()]
    z = casadi.vcat(in_input_order(t, [x], [u]))
    drift = model.drift_field.evaluate(z, _SYMBOLIC)
    return Functions(
        casadi.Function("drift", inputs, [casadi.densify(drift)], list(sizes), ["b"]),
        casadi.Function("diffusion", inputs, [casadi.densify(_diffusion(model, z))], list(sizes), ["a"]),
    )


def _diffusion(model: LearnedSDE, z: Any) -> Any:
    n = model.domain.n_states
    if not model.diffusion_field.inputs.any():
        return casadi.SX(model.diffusion(0.0, np.zeros(n), np.zeros(model.domain.n_controls)))
    entries = model.diffusion_field.evaluate(z, _SYMBOLIC)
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
