import numpy as np
import pytest

from sdefit import Experiment, Feedback
from sdefit.data.domain import stack_inputs
from sdefit.data.survey import survey
from sdefit.estimators.strong.density import DensityEstimate
from sdefit.estimators.strong.frame import Clouds
from sdefit.estimators.strong.points import Points, Sites
from sdefit.estimators.strong.rows import design, strong_equations
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.regression.layout import Layout, Output, entry_patterns
from sdefit.terms.basis import Basis, Products
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomials
from sdefit.terms.radial import KERNELS

GAIN = np.array([0.8, -0.5])


def law(t, x):
    return np.sin(x @ GAIN + t)[:, None]


def jacobian(t, x):
    return np.cos(x @ GAIN + t)[:, None, None] * GAIN


def hessian(t, x):
    return -law(t, x)[:, :, None, None] * np.outer(GAIN, GAIN)


CONTROLS = {
    "constant": 0.4,
    "feedback": Feedback(law),
    "jacobian": Feedback(law, jacobian),
    "both": Feedback(law, jacobian, hessian),
}


def problem(control, kernel="gaussian", count=12, products=False):
    rng = np.random.default_rng(0)
    run = Experiment.from_paths(np.arange(4), rng.normal(size=(50, 4, 2)).cumsum(1), control=control)
    clouds, domain = Clouds.of(run, moving=True), survey([run])[0]
    sites, density = (
        Sites.draw(clouds, count, "near", domain, 0),
        DensityEstimate(clouds, Bandwidths(0.6, 1, 0.1)),
    )
    points = Points(sites.z, density.derivatives(sites.z[0], sites.z[1:3].T), sites.response)
    kernels = Kernels(KERNELS[kernel], rng.normal(size=(4, 4)), np.full((4, 4), 0.6))
    basis = Basis(domain, (Monomials(np.array([[0, 0, 0], [2, 0, 0], [4, 0, 0]])), kernels))
    noise = Products(basis, rng.normal(size=(2, basis.size))) if products else basis
    outputs = [Output(pattern, np.arange(basis.size)) for pattern in np.eye(2)]
    outputs += [
        Output(pattern, np.arange(1, noise.size)) for pattern in [np.eye(2), *entry_patterns(2, full=True)]
    ]
    return run, density, points, Layout(basis, noise, tuple(outputs))


@pytest.mark.parametrize("control", CONTROLS.values(), ids=CONTROLS)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("products", [False, True])
def test_rows_are_the_fokker_planck_operator(control, kernel, products):
    run, density, points, layout = problem(control, kernel, products=products)
    weights, t, h = np.random.default_rng(1).normal(size=layout.size), points.z[0], 1e-4

    def flux(shift, *, drift):
        x = points.z[1:3].T + h * shift
        z = stack_inputs(t, x.T, run.control.at(t, x).T)
        return density(t, x) * sum(
            np.multiply.outer(
                output.pattern, weights[span] @ layout.features_of(output).values(z)[output.columns]
            )
            for output, span in zip(layout.outputs, layout.spans, strict=True)
            if output.is_drift == drift
        )

    expected = np.zeros(len(points))
    for i, e in enumerate(np.eye(2)):
        expected -= (flux(e, drift=True) - flux(-e, drift=True))[i] / (2 * h)
        for j, f in enumerate(np.eye(2)):
            corners = sum(a * b * flux(a * e + b * f, drift=False) for a in (1, -1) for b in (1, -1))
            expected += corners[i, j] / (8 * h * h)
    np.testing.assert_allclose(weights @ design(layout, points), expected, rtol=1e-4, atol=1e-6)


def test_blocks_add_up_to_the_whole(monkeypatch):
    monkeypatch.setattr("sdefit.estimators.strong.rows.BLOCK_VALUES", 1)
    *_, points, layout = problem(Feedback(law), count=3000)
    rows, found = design(layout, points), strong_equations(layout, [points[:100], points[:0], points[100:]])
    np.testing.assert_allclose(found.gram, rows @ rows.T, atol=1e-10)
    np.testing.assert_allclose(found.moment, rows @ points.density.time_derivative, atol=1e-10)
    assert found.count == 3000


def test_a_jacobian_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"jacobian must return shape \(P, d, n\)"):
        problem(Feedback(law, lambda t, x: jacobian(t, x)[:, 0]))
