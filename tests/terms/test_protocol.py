"""A new kind of term needs one `Term`, one `Group`, and a place in `KINDS`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import relaxation_model

import sdefit
from sdefit.adapters.casadi import to_casadi
from sdefit.model.field import Field
from sdefit.terms import basis
from sdefit.terms.polynomials import CONSTANT
from sdefit.terms.protocol import Derivatives, Group, Term
from sdefit.terms.radial import KERNELS


@dataclass(frozen=True, eq=False)
class Sines(Group):
    directions: np.ndarray
    keys = ("directions",)

    @classmethod
    def of(cls, terms, domain, kernel):
        return cls(np.eye(domain.size)[[term.inputs[0] for term in terms]])

    @classmethod
    def load(cls, header, stored, n_inputs):
        return cls(stored.take("directions", None, n_inputs))

    def values(self, at):
        return at.xp.sin(at.xp.asarray(self.directions) @ at.powers[1 : 1 + at.domain.size, :])

    def derivatives(self, at, powers):
        return Derivatives(self.values(at), None, None)

    def inputs(self, n_inputs):
        return self.directions != 0

    def embedded(self, places, n_inputs):
        return Sines(self.directions @ np.eye(n_inputs)[places])


@dataclass(frozen=True)
class Sine(Term):
    inputs: tuple[int]
    kind = Sines
    whitening = np.eye(1)

    def log_prior(self, n_states):
        return -3.0

    def describe(self, rates, domain, names):
        return f"sin({names[self.inputs[0]]})"


def test_a_new_kind_is_evaluated_saved_and_converted(monkeypatch, tmp_path):
    monkeypatch.setattr(basis, "KINDS", (*basis.KINDS, Sines))
    model = relaxation_model(sdefit.Names.default(1, 1))
    features = basis.Basis.of([Sine((1,)), CONSTANT], model.domain, KERNELS["gaussian"])
    drift, noise = (Field(features, w[None], np.zeros((1, 3)), np.zeros((1, 2, 0))) for w in np.eye(2)[::-1])
    model = replace(model, drift_field=drift, diffusion_field=noise)
    assert_allclose(model.drift(0.0, [0.7], [0]), np.sin(0.7))
    assert_allclose(to_casadi(model).drift(0, 0.7, 0), np.sin(0.7))
    model.save(tmp_path / "model.npz")
    assert_array_equal(
        sdefit.load(tmp_path / "model.npz").drift(0.0, [0.7], [0]), model.drift(0.0, [0.7], [0])
    )
