"""A model's drift as a python-control system, and its linearisation."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import control
import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.data.domain import TIME
from sdefit.data.experiment import Names
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE


class Linearization(NamedTuple):
    """`dδx = (drift + A δx + B δu) dt + σ dW` about a point, with `diffusion = σσᵀ`.

    `system` is the `control.StateSpace` of A and B. `drift` (n,) is zero at an equilibrium.
    """

    system: Any
    drift: Array
    diffusion: Array


def to_control(model: SDE, *, names: Names | None = None) -> Any:
    """The noiseless `control.NonlinearIOSystem` whose inputs are the controls and outputs the states.

    A handwritten model needs `names`, such as `sdefit.Names.default(n, d)`, for its dimensions.
    """
    names = names or model.names
    if names is None:
        raise ValueError("a handwritten model has no dimensions; pass names=sdefit.Names.default(n, d)")
    return control.nlsys(partial(_update, model), None, dt=0, **_signals(names))


def linearize(model: SDE, x: ArrayLike, u: ArrayLike | None = None, *, t: float = 0.0) -> Linearization:
    """The model near the state `x` (n,) and the control `u` (d,), at time `t`."""
    state = np.atleast_1d(as_floats(x, "x"))
    if state.ndim != 1:
        raise ValueError(f"x must be one state, with shape (n,), not {state.shape}")
    given, drift, n = np.empty(0) if u is None else as_floats(u, "u"), model.drift(t, state, u), len(state)
    names = model.names or Names.default(n, given.size)
    point = np.concatenate([state, np.full(len(names.control), given.ravel())])
    # python-control's own differences have a fixed size, which suits some units and not others.
    sizes = np.delete(model.domain.scale, TIME) if isinstance(model, LearnedSDE) else 1 + np.abs(point)
    nudges = 1e-5 * sizes
    above, below = (
        model.drift(t, z[:, :n], z[:, n:]) for z in (point + np.diag(nudges), point - np.diag(nudges))
    )
    slopes = (above - below).T / (2 * nudges)
    a, b = slopes[:, :n], slopes[:, n:]
    if b.shape == (1, 0):  # python-control takes this shape for (0, 0), and then refuses it
        b, names = np.zeros((1, 1)), replace(names, control=("unused",))
    system = control.ss(a, b, np.eye(n), np.zeros_like(b), dt=0, **_signals(names))
    return Linearization(system, drift, model.diffusion(t, state, u))


def _update(model: SDE, t: float, x: Array, u: Array, params: Any) -> Array:
    return model.drift(t, x, u)


def _signals(names: Names) -> dict[str, list[str]]:
    """python-control keeps the dot for `system.signal`."""
    states, inputs = ([name.replace(".", "_") for name in group] for group in (names.state, names.control))
    return {"states": states, "inputs": inputs, "outputs": states}
