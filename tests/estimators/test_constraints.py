"""Both shape constraints: the solvers against slow oracles, and the hard one through `fit`."""

from functools import cache

import clarabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import sdefit
from sdefit.estimators.paths.exact import ExactRows
from sdefit.estimators.paths.survey import survey
from sdefit.estimators.rows import Effort
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.estimators.sources import Rows, joined
from sdefit.estimators.strong.matching import Matching
from sdefit.estimators.strong.options import StrongOptions
from sdefit.estimators.strong.rows import strong_equations
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.regression.cones import constrain_to_cones, pack, unpack
from sdefit.regression.solve import Posterior, constrain_softly, solve_ridge

TIMES = np.linspace(0, 3, 31)
STRONG = {"method": "strong", "bandwidth": 0.8, "length_scales": [np.inf, 3, 3, 3], "ridge": 1e-3}
STRONG |= {"time_bandwidth": 1.0, "time_ridge": 0.1, "points": 2000, "centres": 25}


def twisted(t, x, u):
    first, second = 0.5 + 0.2 * np.tanh(u[:, 0]), np.full(len(x), 0.4)
    shared = 0.9 * np.tanh(2 * x[:, 0]) * first * second
    return np.array([[first**2, shared], [shared, second**2]]).transpose(2, 0, 1)


TRUTH = sdefit.SDE(lambda t, x, u: u * [1, -0.5] - x, twisted)


@cache
def paths(truth=TRUTH):
    rng = np.random.default_rng(0)
    return [
        truth.simulate(rng.normal(0, 0.7, (400, 2)), TIMES, control=u, rng=rng)
        for u in np.linspace(-1.2, 1.2, 6)
    ]


def snapshots(runs):
    return [sdefit.Experiment.from_snapshots(run.times, run.samples, control=run.control) for run in runs]


@cache
def hard(method="transition", diffusion="auto", **options):
    runs = [*paths()[::2], *snapshots(paths()[1::2])] if method == "mixed" else paths()
    how = {"strong": STRONG, "mixed": {}}.get(method, {"method": method})
    return sdefit.fit(runs, constraint="hard", diffusion=diffusion, **how, **options)


def unclipped(model, z):
    entries = model.diffusion_field(z)
    if len(entries) == model.domain.n_states:
        return entries.T[:, :, None] * np.eye(len(entries))
    return entries[model.entry_of].transpose(2, 0, 1)


def everywhere(model, count=20_000):
    """Inputs from the middle of the data out to a hundred standard deviations."""
    rng, domain = np.random.default_rng(1), model.domain
    offsets = rng.normal(size=(domain.size, count)) * 10 ** rng.uniform(-0.5, 2, count)
    return domain.mean[:, None] + domain.scale[:, None] * offsets


def least_excess(model):
    return np.linalg.eigvalsh(unclipped(model, everywhere(model)) - np.diag(model.floor)).min()


def errors(model, truth=TRUTH):
    at = model.support[0], model.support[1:3].T, model.support[3:].T
    pairs = (model.drift(*at), truth.drift(*at)), (model.diffusion(*at), truth.diffusion(*at))
    return [np.linalg.norm(ours - true) / np.linalg.norm(true) for ours, true in pairs]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 999), st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 4))
def test_the_cone_solution_meets_the_optimality_conditions(seed, orders, free):
    rng, edges = np.random.default_rng(seed), np.cumsum([m * (m + 1) // 2 for m in orders])
    size = free + edges[-1]
    posterior = Posterior(rng.normal(size=size), rng.normal(size=(size, size + 3)) * 10 ** rng.uniform(-2, 1))
    weights = constrain_to_cones(posterior, orders)
    precision = np.linalg.inv(posterior.covariance_factor @ posterior.covariance_factor.T)
    gradient = precision @ (weights - posterior.mean) / np.linalg.norm(precision, 2)
    np.testing.assert_allclose(gradient[:free], 0, atol=1e-9)
    blocks = (np.split(vector[free:], edges[:-1]) for vector in (weights, gradient))
    for order, block, pull in zip(orders, *blocks, strict=True):
        assert np.linalg.eigvalsh(unpack(block, order))[0] > -1e-14
        assert np.linalg.eigvalsh(unpack(pull, order))[0] > -1e-5
        assert abs(block @ pull) < 1e-5


def test_with_equal_precisions_the_cone_solution_clips_eigenvalues():
    solved = constrain_to_cones(Posterior(pack(np.array([[1.0, 2], [2, 1]])), np.eye(3)), [2])
    np.testing.assert_allclose(unpack(solved, 2), np.full((2, 2), 1.5), atol=1e-4)


def one_cone_for_each_point(posterior, layout, points, floor):
    """The soft constraint, written out as a semidefinite program in ξ."""
    features = layout.diffusion_features.values(points)
    packed = np.zeros((points.shape[1], 3, layout.size))
    for output, span in zip(layout.outputs, layout.spans, strict=True):
        if not output.is_drift:
            packed[:, :, span] = pack(output.pattern)[:, None] * features[output.columns].T[:, None]
    size, options = posterior.covariance_factor.shape[1], clarabel.DefaultSettings()
    options.verbose = False
    solution = clarabel.DefaultSolver(
        sparse.csc_matrix(np.eye(size)),
        np.zeros(size),
        sparse.csc_matrix(-(packed @ posterior.covariance_factor).reshape(-1, size)),
        (packed @ posterior.mean - pack(np.diag(floor))).ravel(),
        [clarabel.PSDTriangleConeT(2)] * points.shape[1],
        options,
    ).solve()
    return posterior.mean + posterior.covariance_factor @ solution.x


@pytest.mark.parametrize("method", ["transition", "weak", "strong"])
def test_the_soft_constraint_on_full_matrices_equals_a_semidefinite_program(method):
    matching = Matching(paths(), Settings(centres=12), StrongOptions(points=1500), None)
    unknowns = matching.unknowns((np.inf, 1.5, 1.5, 2), "full")
    layout, points, floor = unknowns.layout, matching.sample[:, :80], np.array([0.15, 0.1])
    if method == "strong":
        equations = strong_equations(layout, matching.points(Bandwidths(0.8, 1.0, 0.1)))
    else:
        rows = (
            Rows(None, WeakRows(paths(), None, "cpu"))
            if method == "weak"
            else Rows(ExactRows(survey(paths(), None), "cpu"), None)
        )
        equations = joined(rows.equations(layout, hard(), Effort.ALL))
    posterior = solve_ridge(equations, unknowns.prior)
    free, ours, exact = (
        layout.diffusion_field(weights, np.empty((layout.size, 0)))(points)
        for weights in (
            posterior.mean,
            constrain_softly(posterior, layout, points, floor),
            one_cone_for_each_point(posterior, layout, points, floor),
        )
    )
    assert np.abs(free - exact).max() > 0.05  # the constraint binds
    np.testing.assert_allclose(ours, exact, atol=1e-3)
    assert np.linalg.eigvalsh(ours[[[0, 1], [1, 2]]].transpose(2, 0, 1) - np.diag(floor)).min() > -1e-6


@pytest.mark.parametrize(
    ("method", "kernel", "tolerance"),
    [
        ("transition", "gaussian", 0.05),
        ("transition", "matern", 0.05),
        ("mixed", "gaussian", 0.08),
        ("weak", "gaussian", 0.2),
        ("strong", "gaussian", 0.45),
        ("strong", "matern", 0.45),
    ],
)
def test_a_full_diffusion_is_recovered_and_positive_everywhere(method, kernel, tolerance):
    model = hard(method, "full", kernel=kernel)
    assert model.record.constraint == "hard"
    assert max(errors(model)) < tolerance
    assert least_excess(model) > -1e-12
    assert unclipped(model, everywhere(model)).max() < 3


@pytest.mark.parametrize("method", ["transition", "weak", "strong"])
@pytest.mark.parametrize("diffusion", ["constant", "scalar", "diagonal"])
def test_each_form_is_kept_above_a_floor_that_binds(method, diffusion):
    model = hard(method, diffusion, floor=(0.2, 0.22))
    a = unclipped(model, everywhere(model))
    assert least_excess(model) > -1e-12
    assert a[:, 1, 1].min() < 0.3
    if diffusion == "constant":
        np.testing.assert_allclose(a, np.broadcast_to(a[0], a.shape))
    else:
        assert not a[:, 0, 1].any()
    if diffusion == "scalar":
        np.testing.assert_array_equal(a[:, 0, 0], a[:, 1, 1])


def test_noise_of_rank_one_that_vanishes_on_a_line():
    truth = sdefit.SDE(
        TRUTH.drift, lambda t, x, u: np.tanh(x[:, :1, None]) ** 2 * [[0.16, 0.08], [0.08, 0.04]]
    )
    model = sdefit.fit(paths(truth), constraint="hard")
    assert errors(model, truth)[1] < 0.1
    assert least_excess(model) > -1e-12


def test_units_do_not_matter():
    units = np.array([1e4, 1e-3])
    runs = [sdefit.Experiment.from_paths(r.times, r.states * units, control=r.control) for r in paths()]
    model, z = sdefit.fit(runs, constraint="hard"), hard().support
    scaled = model.diffusion(z[0], z[1:3].T * units, z[3:].T) / np.outer(units, units)
    np.testing.assert_allclose(scaled, unclipped(hard(), z), atol=2e-3)


@pytest.mark.parametrize("method", ["transition", "weak"])
def test_draws_vary_the_drift_as_much_as_the_soft_fits_and_stay_in_the_cone(method):
    rng, z = np.random.default_rng(0), hard().support[:, :200]
    ours, soft = (
        np.std([model.draw(rng).drift_field(z) for _ in range(200)], 0).mean()
        for model in (hard(method), sdefit.fit(paths(), method=method))
    )
    assert ours == pytest.approx(soft, rel=0.2)
    assert least_excess(hard(method).draw(rng)) > -1e-12


def test_a_saved_model_forecasts_the_same(tmp_path):
    hard().save(tmp_path / "model.npz")
    start = paths()[0].states[:, 0]
    ours, loaded, true = (
        model.simulate(start, TIMES, control=0.5, step=0.05, rng=0).states
        for model in (hard(), sdefit.load(tmp_path / "model.npz"), TRUTH)
    )
    np.testing.assert_array_equal(ours, loaded)
    assert np.abs(ours - true).mean() < 0.03
    assert "quadratic form" in hard().summary()


def test_casadi_gives_the_same_diffusion():
    from sdefit.adapters.casadi import to_casadi

    functions, z = to_casadi(hard()), everywhere(hard(), 20)
    theirs = [functions.diffusion(point[0], point[1:3], point[3:]).full() for point in z.T]
    np.testing.assert_allclose(theirs, unclipped(hard(), z), atol=1e-6)
