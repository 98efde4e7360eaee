"""The inputs `(t, x, u)`: the one place that orders them, and the box that the data spans."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, Item, namespace, scale_of, varies

TIME = 0
# Nonlinear terms are trusted this far past the data, as a share of its range. A state's range ends in
# thin tails, but a control's ends abruptly, and the next control that is tried often goes a little beyond.
_STATE_MARGIN, _CONTROL_MARGIN = 0.15, 0.5


def stack_inputs(t: Any, x: Any, u: Any) -> Any:
    """Inputs (1 + n + d, P) from `t` (scalar or (P,)), `x` (n, P) and `u` (d, P) or (d, 1)."""
    n, count = x.shape
    z = namespace(x).empty((1 + n + u.shape[0], count), dtype=x.dtype)
    z[TIME, :], z[1 : 1 + n, :], z[1 + n :, :] = t, x, u
    return z


def split_inputs(z: Any, n_states: int) -> tuple[Any, Any, Any]:
    """The `t`, `x` (n, P) and `u` (d, P) that `stack_inputs` took."""
    return z[TIME, :], z[1 : 1 + n_states, :], z[1 + n_states :, :]


def in_input_order(t: Item, x: Iterable[Item], u: Iterable[Item]) -> tuple[Item, ...]:
    """One item for each input, such as its name."""
    return (t, *x, *u)


def state_input(state: Any) -> Any:
    """The place among the inputs of a state, or of an array of them."""
    return 1 + state


def is_control(index: int, n_states: int) -> bool:
    return index > n_states


@dataclass(frozen=True, eq=False)
class Domain:
    """Mean, standard deviation and range of each input, in the data's units."""

    n_states: int
    mean: Array
    scale: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, z: Array, n_states: int) -> "Domain":
        """The domain of a sample of inputs (D, P)."""
        low = z.min(1)
        return cls(n_states, z.mean(1), scale_of(z.T), low, np.where(varies(z.T), z.max(1), low))

    @property
    def size(self) -> int:
        return len(self.mean)

    @property
    def n_controls(self) -> int:
        return self.size - 1 - self.n_states

    @property
    def states(self) -> slice:
        return slice(1, 1 + self.n_states)

    @property
    def controls(self) -> slice:
        return slice(1 + self.n_states, self.size)

    def split(self, z: Array) -> tuple[Array, Array, Array]:
        """The `t` (P,), `x` (P, n) and `u` (P, d) of inputs (D, P), as a model's methods take them."""
        t, x, u = split_inputs(z, self.n_states)
        return t, x.T, u.T

    @property
    def varies(self) -> Array:
        return self.high > self.low

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """Corners (D, 1) of the box outside which nonlinear features keep their edge values."""
        margin = np.zeros(self.size)
        margin[self.states], margin[self.controls] = _STATE_MARGIN, _CONTROL_MARGIN
        margin *= self.high - self.low
        return (self.low - margin)[:, None], (self.high + margin)[:, None]

    def clip(self, z: Any, xp: Any = None) -> Any:
        if isinstance(z, np.ndarray):  # the method skips the function's dispatch, which a single state feels
            return z.clip(*self.box)
        xp, (low, high) = xp or namespace(z), self.box
        return xp.minimum(xp.maximum(z, xp.asarray(low)), xp.asarray(high))

    def standardise(self, z: Any, xp: Any = None) -> Any:
        xp = xp or namespace(z)
        y = z - xp.asarray(self.mean[:, None])
        y /= xp.asarray(self.scale[:, None])
        return y

    def affine_design(self, z: Array) -> Array:
        """The regressors (D, P) of a fit that is affine in states and controls: ones stand in time's row."""
        design: Array = self.standardise(z)
        design[TIME] = 1
        return design
