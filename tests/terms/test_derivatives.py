import numpy as np
import pytest

from sdefit.data.domain import Domain, stack_inputs
from sdefit.terms.basis import Basis, Products, Response
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomials
from sdefit.terms.radial import KERNELS
from sdefit.terms.waves import Waves

MIXING = np.array([[0.7, -0.4], [0.3, 0.9]])


def inputs(t, x, feedback):
    return stack_inputs(t, x, np.sin(MIXING @ x) if feedback else np.array([[0.2], [-0.5]]))


def response(x):
    jacobian = np.einsum("kp,ki->kip", np.cos(MIXING @ x), MIXING)
    return Response(jacobian, np.einsum("kp,ki,kj->kijp", -np.sin(MIXING @ x), MIXING, MIXING))


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("feedback", [False, True])
def test_derivatives_match_finite_differences(kernel, products, feedback):
    rng = np.random.default_rng(0)
    domain = Domain(2, rng.normal(0, 0.3, 5), rng.uniform(0.5, 2, 5), np.full(5, -2.0), np.full(5, 2.0))
    monomials = np.array([[0, 0, 0], [2, 0, 0], [4, 0, 0], [2, 3, 0], [2, 2, 2], [1, 3, 5], [3, 4, 4]])
    rates = rng.uniform(0.3, 1, (6, 5)) * (rng.random((6, 5)) > 0.2)
    kernels = Kernels(kernel, rng.normal(size=(6, 5)), rates)
    basis = Basis(domain, (Monomials(monomials), kernels, Waves(np.array([[2.0, 0.3]]))))
    features = Products(basis, rng.normal(size=(3, basis.size)) / 5) if products else basis
    t, x = rng.uniform(-1, 1, 12), rng.uniform(-1.5, 1.5, (2, 12))
    x[0, 0] = 3  # outside the box

    def moved(shift):
        return features.values(inputs(t, x + 1e-4 * shift[:, None], feedback))

    found = features.derivatives(inputs(t, x, feedback), response(x) if feedback else None)
    np.testing.assert_allclose(found.values, moved(np.zeros(2)), atol=1e-12)
    for i, e in enumerate(np.eye(2)):
        np.testing.assert_allclose(found.first(i), (moved(e) - moved(-e)) / 2e-4, rtol=1e-5, atol=1e-6)
        for j, f in enumerate(np.eye(2)):
            expected = (moved(e + f) - moved(e - f) - moved(f - e) + moved(-e - f)) / 4e-8
            np.testing.assert_allclose(found.second(i, j), expected, rtol=1e-4, atol=1e-5)
