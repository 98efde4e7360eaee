import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

import sdefit

OU = sdefit.SDE(lambda t, x, u: u - x, lambda t, x, u: 0.5 * np.eye(x.shape[1]))
TIMES = np.linspace(0, 2, 6)


def moments(t, u):
    return u * (1 - np.exp(-t)), 0.25 * (1 - np.exp(-2 * t))


def exact(u):
    return lambda t, x: norm.pdf(x[:, 0], moments(t, u)[0], moments(t, u)[1] ** 0.5)


def squared_gap(t, u, v):
    """∫ (p − q)² for two Gaussians of one variance."""
    (first, variance), (second, _) = moments(t, u), moments(t, v)
    return (1 - np.exp(-((first - second) ** 2) / (4 * variance))) / np.sqrt(np.pi * variance)


@pytest.fixture(scope="module")
def density():
    return OU.density([0.0], TIMES, control=1.0)


def test_density_matches_the_closed_form(density):
    x = np.linspace(-2, 4, 200)
    assert_allclose(density(2.0, x), exact(1.0)(2.0, x[:, None]), atol=0.025)
    assert np.trapezoid(density(2.0, x), x) == pytest.approx(1, abs=1e-4)
    assert sdefit.density_errors(density, exact(1.0)).sup < 0.025


def test_errors_are_the_norms_of_the_paper(density):
    squares = np.array([[0, *squared_gap(TIMES[1:], 1.0, v)] for v in (1.5, 0.0)])
    errors = sdefit.density_errors([density, density], [exact(1.5), exact(0.0)])
    assert errors.l2 == pytest.approx(np.trapezoid(squares, TIMES).mean() ** 0.5, rel=0.03)
    assert errors.sup == pytest.approx(squares.max() ** 0.5, rel=0.03)


def test_a_distant_reference_must_say_where_it_is(density):
    far = OU.density([0.0], TIMES, control=50.0, n_paths=3000)
    expected = squared_gap(TIMES[1:], 1.0, 50.0).max() ** 0.5
    assert sdefit.density_errors(density, far).sup == pytest.approx(expected, rel=0.03)
    with pytest.raises(ValueError, match="far away"):
        sdefit.density_errors(density, exact(50.0))


def test_correlated_states():
    a = np.array([[1e-4, 0.8], [0.8, 1e4]])
    p = sdefit.SDE(lambda t, x, u: 0, lambda t, x, u: a).density([5.0, 0.0], [0, 1])
    x = np.array([[5, 0], [5.01, 80], [4.99, -20]])
    assert_allclose(p(1, x), multivariate_normal([5, 0], a).pdf(x), rtol=0.12)


def test_two_narrow_modes_are_not_smoothed_away():
    p = sdefit.SDE(lambda t, x, u: 0, lambda t, x, u: [[0.01]]).density([[-2.0], [2.0]], [0, 1])
    assert_allclose(p(1, [-2, 0, 2]), [2, 0, 2], atol=0.2)


@pytest.mark.parametrize(
    ("t", "x", "message"), [(0, [0], "no density"), (0.5, [0], "not one of"), (2, [[0, 1]], "x must")]
)
def test_bad_questions_are_named(density, t, x, message):
    with pytest.raises(ValueError, match=message):
        density(t, x)
