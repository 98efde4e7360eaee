"""Learned models with chosen or random weights, for tests that need no fit."""

import numpy as np

from sdefit import LearnedSDE, Names
from sdefit.data.domain import Domain
from sdefit.model.field import Field
from sdefit.model.record import Record
from sdefit.terms.basis import Basis, Products
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomials
from sdefit.terms.radial import KERNELS
from sdefit.terms.waves import Waves


def random_model(*, diffusion="full", kernel="gaussian", centres=12, n=2, d=1, waves=1, seed=0):
    """A stable model with every kind of feature. `diffusion`: constant, diagonal, full or products."""
    rng, size = np.random.default_rng(seed), 1 + n + d
    support = rng.uniform(-3, 3, (size, 300))
    support[0] = rng.uniform(0, 10, 300)
    domain = Domain.around(support, n)
    monomials = np.array([[0, 0, 0], *([i, 0, 0] for i in range(2, size + 1)), [2, size, 0], [2, 2, 2]])
    kernels = Kernels(KERNELS[kernel], rng.normal(size=(centres, size)), rng.uniform(0.3, 1, (centres, size)))
    basis = Basis(domain, (Monomials(monomials), kernels, Waves(rng.uniform(1, 3, (waves, 2)))))

    def field(features, weights, slope):
        return Field(features, weights, slope, 0.02 * rng.normal(size=(*weights.shape, 3)))

    weights, slope = 0.1 * rng.normal(size=(n, basis.size)), np.zeros((n, size))
    weights[:, 1 : 1 + n] -= 2 * np.eye(n)
    slope[:, 1 : 1 + n] = -np.eye(n)
    drift = field(basis, weights, slope)

    features = Products(basis, 0.3 * rng.normal(size=(3, basis.size))) if diffusion == "products" else basis
    level = np.ones(n) if diffusion == "diagonal" else (0.3 + 0.7 * np.eye(n))[np.triu_indices(n)]
    weights = 0.02 * rng.normal(size=(len(level), features.size)) * (diffusion != "constant")
    weights[:, 0] = 0.2 * level
    noise = field(features, weights, np.zeros((len(level), size)))
    record = Record("transition", "full", "soft", 1, 300)
    return LearnedSDE(Names.default(n, d), drift, noise, np.full(n, 1e-6), support, record)
