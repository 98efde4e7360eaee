"""Radial kernels, as functions of `e = -½‖(z − c) / ℓ‖²`. To add one, write a class and list it."""

from typing import Any, Protocol

import numpy as np

from sdefit.compute.arrays import Array, namespace


class Kernel(Protocol):
    name: str

    def __call__(self, exponent: Any, xp: Any = None) -> Any:
        """The kernel's value, 1 at zero. `xp` supplies the elementary functions."""

    def derivatives(self, exponent: Array) -> tuple[Array, Array, Array]:
        """The value, and its first and second derivatives with respect to `exponent`."""


class Gaussian:
    name = "gaussian"

    def __call__(self, exponent: Any, xp: Any = None) -> Any:
        return (xp or namespace(exponent)).exp(exponent)

    def derivatives(self, exponent: Array) -> tuple[Array, Array, Array]:
        value = np.exp(exponent)
        return value, value, value


class Matern:
    """Smoothness 9/2: its functions have the four derivatives that the paper's theory asks for."""

    name = "matern"

    def __call__(self, exponent: Any, xp: Any = None) -> Any:
        xp = xp or namespace(exponent)
        r = (324 * exponent * exponent + 1e-200) ** 0.25  # rounding can leave the exponent above zero
        return (1 + r * (1 + r * (3 / 7 + r * (2 / 21 + r / 105)))) * xp.exp(-r)

    def derivatives(self, exponent: Array) -> tuple[Array, Array, Array]:
        r = np.sqrt(18 * np.abs(exponent))
        decay = np.exp(-r) / 105
        return self(exponent), 9 * (15 + r * (15 + r * (6 + r))) * decay, 81 * (3 + r * (3 + r)) * decay


KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (Gaussian(), Matern())}


def exponent_matrix(centres: Array, rates: Array) -> Array:
    """The matrix that turns `[1, z, z²]` into each centre's exponent. A rate is 1/ℓ."""
    precision = np.broadcast_to(rates**2, centres.shape)
    constant = -0.5 * (precision * centres**2).sum(1, keepdims=True)
    return np.hstack([constant, precision * centres, -0.5 * precision])


def exponents(centres: Array, rates: Array, points: Array) -> Array:
    """Exponents (centres, points), for standardised `centres` (m, D) and `points` (P, D)."""
    powers = np.hstack([np.ones((len(points), 1)), points, points**2])
    return np.asarray(exponent_matrix(centres, rates) @ powers.T)
