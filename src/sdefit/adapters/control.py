"""A model's drift as a python-control system, and its linearisation."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import control
import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares

from sdefit.compute.arrays import Array, as_floats, check_count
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


def to_control(model: SDE, *, names: Names | None = None, pade: int = 3) -> Any:
    """The noiseless `control.NonlinearIOSystem` from the controls to the measured states.

    Hidden states follow the measured ones. After them come `pade` states for each delay: its Padé
    approximant. A handwritten model needs `names`, such as `sdefit.Names.default(n, d)`, for its dimensions.
    """
    names = names or model.names
    if names is None:
        raise ValueError("a handwritten model has no dimensions; pass names=sdefit.Names.default(n, d)")
    lags = _Lags.of(model, names, pade)
    update, output = partial(_update, model.full, lags), partial(_output, len(names.state))
    return control.nlsys(update, output, dt=0, **_signals(model, names, lags))


def linearize(
    model: SDE, x: ArrayLike, u: ArrayLike | None = None, *, t: float = 0.0, pade: int = 3
) -> Linearization:
    """The model near the state `x` (n,) and the control `u` (d,), at time `t`, with `to_control`'s states.

    Hidden states that `x` leaves out are put where the model is nearest to rest.
    """
    state = np.atleast_1d(as_floats(x, "x"))
    if state.ndim != 1:
        raise ValueError(f"x must be one state, with shape (n,), not {state.shape}")
    model.drift(t, state, u)  # checks the shapes
    given, full = np.empty(0) if u is None else as_floats(u, "u"), model.full
    names = model.names or Names.default(len(state), given.size)
    held, n = np.full(len(names.control), given.ravel()), len(names.state) + model.n_hidden
    if isinstance(model, LearnedSDE) and len(state) < n:
        state = _at_rest(model, t, state, held)
    point = np.concatenate([state, held])
    # python-control's own differences have a fixed size, which suits some units and not others.
    sizes = np.delete(model.domain.scale, TIME) if isinstance(model, LearnedSDE) else 1 + np.abs(point)
    nudges = 1e-5 * sizes
    above, below = (
        full.drift(t, z[:, :n], z[:, n:]) for z in (point + np.diag(nudges), point - np.diag(nudges))
    )
    slopes, lags = (above - below).T / (2 * nudges), _Lags.of(model, names, pade)
    extra = len(lags.a)
    a = np.block([[slopes[:, :n], slopes[:, n:] @ lags.c], [np.zeros((extra, n)), lags.a]])
    b, c = np.vstack([slopes[:, n:] @ lags.d, lags.b]), np.eye(len(names.state), n + extra)
    if not b.size and len(c) == 1:  # python-control takes the shape (1, 0) for (0, 0), and then refuses it
        b, names = np.zeros((n, 1)), replace(names, control=("unused",))
    system = control.ss(a, b, c, np.zeros((len(c), b.shape[1])), dt=0, **_signals(model, names, lags))
    return Linearization(
        system, np.pad(full.drift(t, state, u), (0, extra)), np.pad(full.diffusion(t, state, u), (0, extra))
    )


class _Lags(NamedTuple):
    """The linear system from the controls as they are sent to the controls as they act."""

    a: Array
    b: Array
    c: Array
    d: Array
    states: list[str]

    @classmethod
    def of(cls, model: SDE, names: Names, order: int) -> "_Lags":
        check_count("pade", order)
        delays = np.resize(model.delays, len(names.control))
        late = np.flatnonzero(delays)
        unit, picks = control.tf2ss(*control.pade(1.0, order)), np.eye(len(delays))[late]
        rates = np.diag(1 / delays[late])
        return cls(
            np.kron(rates, unit.A),
            np.kron(rates @ picks, unit.B),
            np.kron(picks.T, unit.C),
            np.diag(np.where(delays, unit.D.item(), 1.0)),
            [f"{names.control[j]}_delay{k + 1}" for j in late for k in range(order)],
        )


def _at_rest(model: LearnedSDE, t: float, x: Array, u: Array) -> Array:
    """Every state, with the hidden ones where the drift is least."""
    scale, n = model.domain.scale[model.domain.states], len(x)
    usual = model.hidden_law(True).completed(x[None], u[None], np.zeros((1, model.n_hidden)))[0]

    def moved(shift: Array) -> Array:
        return np.asarray(usual + scale * np.pad(shift, (n, 0)))

    def speeds(shift: Any) -> Any:
        return model.drift(t, moved(shift), u) / scale

    return moved(least_squares(speeds, np.zeros(model.n_hidden), gtol=1e-14).x)


def _update(full: SDE, lags: _Lags, t: float, x: Array, u: Array, params: Any) -> Array:
    state, lagged = np.split(x, [len(x) - len(lags.a)])
    return np.append(full.drift(t, state, lags.c @ lagged + lags.d @ u), lags.a @ lagged + lags.b @ u)


def _output(n: int, t: float, x: Array, u: Array, params: Any) -> Array:
    return x[:n]


def _signals(model: SDE, names: Names, lags: _Lags) -> dict[str, list[str]]:
    """python-control keeps the dot for `system.signal`."""
    hidden = model.record.hidden_states if isinstance(model, LearnedSDE) else []
    groups = {
        "states": (*names.state, *hidden, *lags.states),
        "inputs": names.control,
        "outputs": names.state,
    }
    return {kind: [name.replace(".", "_") for name in group] for kind, group in groups.items()}
