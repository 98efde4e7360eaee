"""Learned models with known parts, built without a fit."""

import numpy as np

from sdefit import LearnedSDE, Names
from sdefit.data.domain import Domain
from sdefit.model.field import Field
from sdefit.model.record import Record
from sdefit.terms.basis import Basis, Products
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomial, Monomials
from sdefit.terms.radial import KERNELS
from sdefit.terms.ridges import Ridges
from sdefit.terms.waves import Waves


def random_model(*, products=False, kernel="gaussian"):
    """Two states and a control, with every kind of feature."""
    rng = np.random.default_rng(0)
    support = rng.normal(size=(4, 50))
    monomials = np.array([[0, 0, 0], [2, 0, 0], [3, 4, 0]])
    kernels = Kernels(KERNELS[kernel], rng.normal(size=(5, 4)), rng.random((5, 4)))
    groups = Monomials(monomials), kernels, Waves(rng.random((1, 2))), Ridges(rng.normal(size=(2, 5)))
    basis = Basis(Domain.around(support, 2), groups)

    def field(features, outputs):
        weights = 0.1 * rng.normal(size=(outputs, features.size))
        return Field(
            features, weights, rng.normal(size=(outputs, 4)), rng.normal(size=(*weights.shape, 3)) / 99
        )

    settings = {"length_scales": {"t": np.inf, "θ": 0.5}, "ridge": np.float64(1e-6), "floor": np.ones(2)}
    return LearnedSDE(
        names=Names("t", ("θ", "<b>"), ("u",), "hours", "2024-03-01T00:00:00+00:00"),
        drift_field=field(basis, 2),
        diffusion_field=field(Products(basis, rng.normal(size=(2, basis.size))) if products else basis, 3),
        floor=np.array([1e-3, 2e-3]),
        support=support,
        record=Record("transition", "full", "soft", 2, 100, settings, {"drift of θ": ["inf"]}, [0.0, 0.1]),
    )


def relaxation_model(names):
    """dx = (u − x) dt + 0.5 dW, for t in [0, 10] and x and u in [−10, 10]."""
    domain = Domain(1, np.zeros(3), np.ones(3), np.array([0.0, -10, -10]), np.full(3, 10.0))
    basis = Basis.of(map(Monomial, [(), (1,), (2,)]), domain, KERNELS["gaussian"])
    drift, diffusion = (
        Field(basis, np.array([weights]), np.zeros((1, 3)), np.zeros((1, 3, 0)))
        for weights in ([0.0, -1, 1], [0.25, 0, 0])
    )
    return LearnedSDE(
        names=names,
        drift_field=drift,
        diffusion_field=diffusion,
        floor=np.zeros(1),
        support=np.zeros((3, 1)),
        record=Record("transition", "constant", "soft", 1, 100),
    )
