"""Each tool's way from tracked paths to an SDE. Calling one imports the tool, and returns its `fit`.

The peers get cubic polynomials and their own term selection. They are also told what sdefit must find
out: whether time matters, whether the diffusion is constant, and whether the sensors are noisy.
"""

import math
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

import sdefit

REFERENCE_POINTS = 1000  # the paper has 2,500 to 10,000, which take minutes


def sdefit_default():
    sdefit.fit(sdefit.systems.OU.experiment(n_paths=5, n_times=5, rng=0))  # its solvers load on first use
    return lambda runs, problem: sdefit.fit(runs)


def reference():
    from sdefit import reference

    def fit(runs, problem):
        nu, time_ridge, mu, gamma, ridge, stretch = problem.published
        rng, points, densities = np.random.default_rng(0), [], []
        for run in runs:
            count = REFERENCE_POINTS // len(runs)
            t = rng.uniform(run.times[0], run.times[-1], count)
            x = rng.uniform(run.states.min((0, 1)), run.states.max((0, 1)), (count, run.n_states))
            if problem.system is sdefit.systems.CONTROLLED_DUBINS:  # the paper stays near these paths
                x = run.states[rng.integers(len(run.states), size=count), np.searchsorted(run.times, t)]
            points.append(np.column_stack([t, x, stretch * run.control(t)]))
            densities.append(reference.density(run, t, x, mu=mu, nu=nu, ridge=time_ridge))
        names = ("value", "time_derivative", "gradient", "hessian")
        p = reference.DensityDerivatives(*(np.concatenate([getattr(d, k) for d in densities]) for k in names))
        z = np.vstack(points)
        found = reference.match(z, p, gamma=gamma, ridge=ridge, constrained=z[::5]).as_sde()
        return sdefit.SDE(
            lambda t, x, u: found.drift(t, x, stretch * u), lambda t, x, u: found.diffusion(t, x, stretch * u)
        )

    return fit


def _drivers(problem, t, u):
    """The inputs (P, k) that are not states: the control `u` (P, d), and time, from −1 to 1."""
    time = np.broadcast_to(2 * np.reshape(t, (-1, 1)) / problem.system.horizon - 1, (len(u), 1))
    return np.hstack([u, time]) if problem.depends_on_time else np.asarray(u)


def sfi(parametric=False):
    import jax
    import jax.numpy as jnp
    from SFI import OverdampedLangevinInference, TrajectoryCollection
    from SFI.bases import symmetric_matrix_basis
    from SFI.statefunc import make_basis
    from SFI.trajectory import time_series_extra

    def polynomials(degree, n, k):
        factors = list(combinations_with_replacement(range(1 + n + k), degree))

        def monomials(x, *, extras):
            inputs = [jnp.ones_like(x[0]), *x, *(extras["u"] if k else ())]
            return jnp.stack([math.prod(inputs[i] for i in term) for term in factors])

        keys = ("u",) if k else ()
        return make_basis(
            monomials, dim=n, rank=0, n_features=len(factors), extras_keys=keys, particle_extras=keys
        )

    def fit(runs, problem):
        # One data set of independent particles, each with its own control, is compiled only once.
        times, n = runs[0].times, runs[0].n_states
        drivers = [_drivers(problem, times, run.control(times)) for run in runs]
        u = np.repeat(np.stack(drivers, 1), len(runs[0].states), axis=1)
        k = u.shape[2]
        data = TrajectoryCollection.from_arrays(
            X=np.concatenate([run.states for run in runs]).swapaxes(0, 1),
            dt=float(times[1] - times[0]),
            extras_local={"u": time_series_extra(u)} if k else None,
        )
        inference = OverdampedLangevinInference(data)
        inference.compute_diffusion_constant()
        (inference.infer_force if parametric else inference.infer_force_linear)(
            polynomials(3, n, k).vectorize(n)
        )
        inference.sparsify_force(criterion="PASTIS")
        if not problem.constant_diffusion:
            inference.infer_diffusion_linear(polynomials(2, n, k) * symmetric_matrix_basis(n))

        def at(field):
            compiled = jax.jit(lambda x, u: field(x, extras={"u": u} if k else None))
            return lambda t, x, u: np.asarray(compiled(x, _drivers(problem, t, u)))

        half = np.asarray(inference.diffusion_average)
        local = (lambda t, x, u: half) if problem.constant_diffusion else at(inference.diffusion_inferred)
        return sdefit.SDE(at(inference.force_inferred), lambda t, x, u: 2 * local(t, x, u))

    return fit


def pysindy(stacked=False):
    """A list of trajectories, as its docs show; or all the steps `stacked` in one array, which is faster."""
    import pysindy as ps

    def fit(runs, problem):
        times, step = runs[0].times, float(runs[0].times[1] - runs[0].times[0])
        x = np.concatenate([run.states for run in runs])
        u = np.repeat([_drivers(problem, times, run.control(times)) for run in runs], len(runs[0].states), 0)
        x0, u0, slopes = (np.concatenate(a) for a in (x[:, :-1], u[:, :-1], np.diff(x, axis=1) / step))
        controlled = u.shape[2] > 0
        # Forward differences: the default, centred ones are biased on an SDE.
        model = ps.SINDy(
            ps.STLSQ(threshold=0.05),
            ps.PolynomialLibrary(degree=3),
            ps.SmoothedFiniteDifference(order=1, axis=-2)
            if problem.sensor_noise
            else ps.FiniteDifference(order=1, axis=-2),
        )
        if stacked:
            model.fit(x0, t=step, x_dot=slopes, u=u0 if controlled else None)
        else:
            model.fit(list(x), t=step, u=list(u) if controlled else None)

        def drift(x, u):
            return np.asarray(model.predict(x, u=u if controlled else None))

        # It has no diffusion, so that comes from the residuals, by least squares.
        errors = slopes - drift(x0, u0)
        library = ps.PolynomialLibrary(degree=0 if problem.constant_diffusion else 2).fit(np.hstack([x0, u0]))

        def terms(x, u):
            return np.asarray(library.transform(np.hstack([x, u])))

        products = step * (errors[:, :, None] * errors[:, None, :]).reshape(len(errors), -1)
        weights = np.linalg.lstsq(terms(x0, u0), products)[0]
        return sdefit.SDE(
            lambda t, x, u: drift(x, _drivers(problem, t, u)),
            lambda t, x, u: (terms(x, _drivers(problem, t, u)) @ weights).reshape(*x.shape, -1),
        )

    return fit


CONTENDERS = {
    "sdefit": sdefit_default,
    "reference": reference,
    "sfi": sfi,
    "sfi-parametric": partial(sfi, parametric=True),
    "pysindy": pysindy,
    "pysindy-stacked": partial(pysindy, stacked=True),
}
