import numpy as np
import pytest

from sdefit import reference, systems
from sdefit.estimators.settings import Settings
from sdefit.estimators.strong.density import DensityDerivatives
from sdefit.estimators.strong.fit import fit_strong
from sdefit.estimators.strong.matching import Matching
from sdefit.estimators.strong.options import StrongOptions


@pytest.mark.parametrize(
    ("system", "gamma", "floor", "sampling"),
    [(systems.CONTROLLED_OU, 0.03, 0.2, "uniform"), (systems.DUBINS, 0.01, 0.2, "near")],
    ids=["controlled-ou", "dubins"],
)
def test_the_fast_solver_converges_to_the_dense_one_with_active_constraints(system, gamma, floor, sampling):
    runs = system.experiments(n_controls=2, n_paths=100, n_times=15, rng=0)
    n, ridge = runs[0].n_states, 1e-4
    options = StrongOptions("fixed", 0.4, 1.0, 0.01, 700, sampling)
    matching = Matching(runs, Settings(), options, None)
    each = [sites.z.T[inside] for sites, inside in zip(matching.sites, matching.inside, strict=True)]
    densities = [
        reference.density(run, z[:, 0], z[:, 1 : 1 + n], mu=2.5, nu=0.5, ridge=0.01)
        for run, z in zip(runs, each, strict=True)
    ]
    z = np.vstack(each)
    exact = reference.match(
        z, DensityDerivatives.join(densities), gamma=gamma, ridge=ridge, constrained=z, floor=floor
    )
    assert (exact.multipliers > 0).any()
    assert exact.variance(z).min() == pytest.approx(floor, abs=1e-6)

    def gap(centres):
        scale = (2 * gamma) ** -0.5
        settings = Settings("scalar", length_scales=scale, ridge=ridge, centres=centres, floor=floor)
        fast, dense, at = fit_strong(runs, settings, options), exact.as_sde(), np.split(z, [1, 1 + n], axis=1)
        pairs = [[f(at[0][:, 0], *at[1:]) for f in (m.drift, m.diffusion)] for m in (fast, dense)]
        return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(*pairs, strict=True))

    gaps = [gap(centres) for centres in (10, 40, 500)]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 1e-3


def test_the_exact_ou_density_gives_coefficients_that_keep_its_law():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 4, 400)
    offset = rng.normal(0, 0.5, 400)
    p = np.exp(-4 * offset**2) * np.sqrt(4 / np.pi)
    slope, bend = -8 * offset * p, (64 * offset**2 - 8) * p
    density = DensityDerivatives(p, -np.exp(-t / 2) * slope, slope[:, None], bend[:, None, None])
    z = np.column_stack([t, 2.5 - 2 * np.exp(-t / 2) + offset])
    model = reference.match(z, density, gamma=0.1, ridge=1e-7, constrained=z[:50], floor=0.05).as_sde()
    final = model.simulate(systems.OU.initial(600, rng=0), [0, 4], step=0.2, rng=0).states[:, -1]
    assert final.mean() == pytest.approx(2.5 - 2 * np.exp(-2), abs=0.04)
    assert final.var() == pytest.approx(0.125, rel=0.15)
