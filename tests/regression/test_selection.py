import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import fine_paths, relative_error, snapshots
from scipy.stats import multivariate_normal

import sdefit
from sdefit import Experiment
from sdefit.regression.conditioning import Conditioning
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import best_prior, gain_of
from sdefit.terms.kernels import NystromFeatures
from sdefit.terms.radial import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")
TIMES = 0.1 * np.arange(40)
LEVELS = (-1.0, -0.3, 0.4, 1.0)
POINTS = np.random.default_rng(5).normal(0, 0.6, (100, 2))


def swing(t, x, u):
    return np.stack([x[:, 1] - 0.3 * x[:, 0], u - 2 * np.sin(x[:, 0]) - 0.5 * x[:, 1]], 1)


@pytest.fixture(scope="module")
def paths():
    start = np.random.default_rng(0).normal(size=(300, 2))
    sigma = np.array([0.2, 0.4])
    return [
        fine_paths(swing, lambda *_: sigma, start, TIMES, lambda *_, u=u: u, k) for k, u in enumerate(LEVELS)
    ]


def fit(paths, kind="paths", times=TIMES, controls=LEVELS, **options):
    make = Experiment.from_paths if kind == "paths" else snapshots
    return sdefit.fit([make(times, p, control=u) for p, u in zip(paths, controls, strict=True)], **options)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_evidence_matches_the_dense_marginal_likelihood(seed):
    rng = np.random.default_rng(seed)
    design, y = rng.normal(size=(7, 12)), rng.normal(size=12)
    kept = {"a": (slice(0, 3), rng.normal(size=(3, 2))), "b": (slice(4, 7), rng.normal(size=(3, 3)))}

    def dense(names):
        parts = [design[kept[name][0]].T @ kept[name][1] for name in names]
        return multivariate_normal(cov=np.eye(12) + sum(part @ part.T for part in parts)).logpdf(y)

    given_both = Conditioning(NormalEquations.from_rows(design, y), kept)
    assert given_both.evidence == pytest.approx(dense("ab") - dense(""))
    assert gain_of(kept["b"][1], *given_both.of_span(kept["b"][0], "b")) == pytest.approx(
        dense("ab") - dense("a")
    )


@pytest.mark.parametrize("name", KERNELS)
def test_a_joint_kernel_finds_each_scale_and_drops_an_idle_input(name):
    rng, kernel = np.random.default_rng(0), KERNELS[name]
    z = rng.uniform(-1.7, 1.7, (3000, 3))
    term = NystromFeatures.covering(kernel, z, np.full(3, 1.2), 250)
    design = term.whitening.T @ kernel(-0.5 * (((term.centres[:, None] - z) * term.rates) ** 2).sum(2)) / 0.1
    y = np.sin(2 * z[:, 0]) * np.cos(0.7 * z[:, 1]) / 0.1 + rng.normal(size=3000)
    rates = best_prior(term, design @ design.T, design @ y, 100.0, None).rates
    assert rates[0] > 1.5 * rates[1] > 0 == rates[2]


@pytest.mark.parametrize("kind", ["paths", "snapshots"])
def test_units_offsets_and_column_order_do_not_matter(paths, kind):
    scale, offset = np.array([0.01, 100.0]), np.array([-3.0, 1e4])
    moved = [(p * scale + offset)[:, :, ::-1] for p in paths]
    plain, other = fit(paths, kind), fit(moved, kind, 1000 * TIMES + 5e6, [7 * u + 50 for u in LEVELS])
    at = (1000 + 5e6, (POINTS * scale + offset)[:, ::-1], 7 * 0.2 + 50)
    assert relative_error(other.drift(*at)[:, ::-1] * 1000 / scale, plain.drift(1.0, POINTS, 0.2)) < 2e-3
    back = other.diffusion(*at)[:, ::-1, ::-1] * 1000 / np.outer(scale, scale)
    assert relative_error(back, plain.diffusion(1.0, POINTS, 0.2)) < 2e-3


@pytest.mark.parametrize("kind", ["paths", "snapshots"])
def test_constant_and_duplicated_columns_do_no_harm(paths, kind):
    def padded(x):
        return np.concatenate([x, x[..., :1], np.full_like(x[..., :1], 3.0)], -1)

    model = fit([padded(p) for p in paths], kind, controls=[[u, u, 5] for u in LEVELS])
    drift, truth = model.drift(1.0, padded(POINTS), [0.2, 0.2, 5]), swing(1.0, POINTS, 0.2)
    assert relative_error(drift, padded(truth) * [1, 1, 1, 0]) < 0.06
    final = model.simulate(padded(POINTS), TIMES, control=[0.2, 0.2, 5], rng=0).states[:, -1]
    assert final[:, 3] == pytest.approx(3, abs=1e-6)
    assert np.std(final[:, 0] - final[:, 2]) < 0.2 * np.std(final[:, 0])


def test_inputs_that_do_not_matter_are_left_out(paths):
    model = fit(paths)
    assert model.drift_field.inputs.tolist() == [[False, True, True, False], [False, True, True, True]]
    assert relative_error(model.drift(1.0, POINTS, 0.2), swing(1.0, POINTS, 0.2)) < 0.02


def test_a_fit_is_deterministic(paths):
    np.testing.assert_array_equal(*(fit(paths).drift(1.0, POINTS, 0.2) for _ in range(2)))


@pytest.mark.parametrize("kind", ["paths", "snapshots"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_pinned_hyperparameters_are_used_and_recorded(paths, kind, kernel):
    scales = {"t": np.inf, "x1": 1.5, "x2": np.inf, "u": np.inf}
    model = fit(paths, kind, length_scales=scales, ridge=1e-4, centres=9, floor=1e-3, kernel=kernel)
    assert model.record.settings["length_scales"] == pytest.approx(list(scales.values()))
    assert (model.record.settings["ridge"], model.record.settings["centres"]) == (1e-4, 9)
    assert relative_error(model.drift(1.0, POINTS, 0.2), swing(1.0, POINTS, 0.2)) < 0.05
    again = fit(paths, kind, **model.record.settings)
    np.testing.assert_allclose(again.drift(1.0, POINTS, 0.2), model.drift(1.0, POINTS, 0.2), atol=1e-6)


def test_a_heavy_ridge_leaves_the_linear_part(paths):
    model = fit(paths, length_scales=1.0, ridge=1e9)
    ends, middle = model.drift(1.0, [[-1, 0], [1, 0]], 0).mean(0), model.drift(1.0, [0, 0], 0)
    assert model.drift(1.0, [0.5, 0], 0) - middle == pytest.approx(
        (model.drift(1.0, [1, 0], 0) - ends) / 2, abs=1e-4
    )


@pytest.mark.parametrize("kind", ["paths", "snapshots"])
@pytest.mark.parametrize("diffusion", ["constant", "scalar", "diagonal", "full"])
def test_each_form_of_diffusion(paths, kind, diffusion):
    a = fit(paths, kind, diffusion=diffusion).diffusion(1.0, POINTS, 0.2)
    if diffusion == "scalar":
        np.testing.assert_allclose(a, a[:, :1, :1] * np.eye(2))
        assert 0.03 < a[:, 0, 0].mean() < 0.17
    else:
        assert relative_error(a, np.diag([0.04, 0.16])) < 0.15


def test_far_from_the_data_a_cubic_stays_tame_and_the_diffusion_bounded():
    start = np.random.default_rng(0).normal(0, 0.7, (1500, 1))
    paths = fine_paths(lambda t, x, u: x - x**3, lambda t, x, u: 0.4 + 0.1 * x**2, start, TIMES)
    model, far = sdefit.fit(Experiment.from_paths(TIMES, paths)), np.array([[-1e6], [-50], [50], [1e6]])
    assert (model.drift(1e3, far) * far < 0).all()
    assert np.abs(model.drift(1e3, far) / far).max() < 5
    assert 0 <= model.diffusion(1e3, far).min() <= model.diffusion(1e3, far).max() < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be one of"),
        ({"ridge": -1}, "ridge must be positive"),
        ({"length_scales": [1, 2]}, "one for each"),
        ({"bandwidth": 0.3}, "strong form"),
        ({"rigde": 1}, "no option"),
    ],
)
def test_bad_options_name_the_cause(paths, options, message):
    with pytest.raises(ValueError, match=message):
        fit(paths, **options)
