"""Linear models with hidden states and delays, whose every forecast has a closed form."""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from sdefit import Experiment, LearnedSDE, Names, Sampled
from sdefit.data.domain import Domain
from sdefit.model.field import Field
from sdefit.model.hidden import with_hidden_states
from sdefit.model.record import Record
from sdefit.terms.basis import Basis
from sdefit.terms.polynomials import Monomial
from sdefit.terms.radial import KERNELS

SERIES, INLET = np.array([[-1.0, 1], [0, -2]]), np.array([[0.0], [2]])


def linear(matrix, inlet, noise, *, n_hidden=0, delays=None, sensor=0.0, doubt=1e-3):
    """`dX = (matrix X + inlet u) dt + √diag(noise) dW`, seen where white noise in u would take it."""
    matrix, inlet, rng = np.array(matrix, float), np.array(inlet, float), np.random.default_rng(0)
    (size, d), noise = inlet.shape, np.array(noise, float)
    n, inputs = size - n_hidden, 1 + size + d
    white = rng.standard_normal((4000, size + d))
    white = (white - white.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov(white.T)))).T
    spread = solve_continuous_lyapunov(matrix, -np.diag(noise) - inlet @ inlet.T)
    states = white[:, :size] @ np.linalg.cholesky(spread).T
    support = np.vstack([np.linspace(0, 1000, 4000), states.T, white[:, size:].T])
    domain = Domain.around(support, size)
    basis = Basis.of(map(Monomial, [(), *((i,) for i in range(1, inputs))]), domain, KERNELS["gaussian"])
    slope = np.hstack([np.zeros((size, 1)), matrix, inlet])
    weights = np.column_stack([slope @ domain.mean, (slope * domain.scale)[:, 1:]])
    factor = doubt * np.eye(weights.size).reshape(*weights.shape, -1)
    levels = np.outer(noise, np.eye(inputs)[0])
    noisy = Field(basis, levels, 0 * slope, factor * levels[:, :, None])
    measured, sensors = Names.default(n, d), [sensor] * n + [0.0] * n_hidden
    names = Names("t", (*measured.state, *(f"h{i + 1}" for i in range(n_hidden))), measured.control)
    errors = [0.01 * sensor**2 for sensor in sensors]
    record = Record("transition", "constant", "soft", 1, 4000, {"diffusion": "constant"}, {}, sensors, errors)
    full = LearnedSDE(names, Field(basis, weights, slope, factor), noisy, np.zeros(size), support, record)
    full = replace(full, readings=np.delete(support, range(1 + n, 1 + size), axis=0))
    return with_hidden_states(full, n_hidden, np.zeros(d) if delays is None else delays)


def two_lags(delay=0.0, noise=(0.0, 0.0), **options):
    """u drives a hidden lag of rate 2, and that a measured one of rate 1."""
    return linear(SERIES, INLET, noise, n_hidden=1, delays=[delay], **options)


def step_response(t):
    return (1 - np.exp(-np.maximum(t, 0))) ** 2


def logged(model, rows=200, dt=0.1, paths=1, seed=0):
    """A record of `model` under random steps, as its sensors read it, and every true state."""
    rng, times = np.random.default_rng(seed), dt * np.arange(rows)
    control = Sampled(times, rng.normal(size=(rows // 8 + 1, len(model.delays))).repeat(8, 0)[:rows])
    start = np.zeros(len(model.names.state))
    run = model.simulate(start, times, control=control, n_paths=paths, rng=rng, warn=False)
    readings = rng.normal(run.states, model.sensor_noise)
    return Experiment.from_paths(times, readings, control=control), getattr(run, "whole", run).states
