"""The systems that the benchmarks of speed learn, beside those of the paper."""

from functools import partial

import numpy as np

import sdefit
from sdefit.systems import System


def _pushes(limit, rng):
    return sdefit.Sampled(np.linspace(0, 10, 12), rng.uniform(-limit, limit, 11))


def _two_wells(t, x, u):
    return x - x**3 + u


def _wider_far_out(t, x, u):
    return 0.1 + 0.05 * x[:, :, None] ** 2


def _swing(t, x, u):
    return np.column_stack([x[:, 1], -2 * np.sin(x[:, 0]) - 0.5 * x[:, 1] + u[:, 0] * np.cos(x[:, 0] / 2)])


def _steady(variances, t, x, u):
    return np.diag(variances)


def _relay(t, x, u):
    return 1.5 * np.tanh(np.hstack([u, x[:, :-1]])) - x


def cascade(n):
    """`n` states in a row, each driven through a saturation by the one before, or by the control."""
    sde = sdefit.SDE(_relay, partial(_steady, [0.2] * n))
    return System(f"cascade-{n}d", sde, (0,) * n, 0.5, 10, 1000, 10, partial(_pushes, 2))


DOUBLE_WELL = System(
    "double-well", sdefit.SDE(_two_wells, _wider_far_out), (0,), 0.7, 10, 500, 8, partial(_pushes, 1)
)
PENDULUM = System(
    "pendulum",
    sdefit.SDE(_swing, partial(_steady, [0.02, 0.1])),
    (0, 0),
    0.9,
    10,
    500,
    8,
    partial(_pushes, 2),
)
