"""Growing a state-space model: hidden states one at a time, then nonlinear terms one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import map_blocks
from sdefit.data.domain import TIME, state_input
from sdefit.estimators.hidden.derivatives import products
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.objective import Fit, OneStep
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.estimators.hidden.subspace import Grid
from sdefit.regression.conditioning import Conditioning
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import gain_of
from sdefit.terms.basis import KINDS
from sdefit.terms.polynomials import Monomial
from sdefit.terms.protocol import Term
from sdefit.terms.ridges import Ridge

STEPS, _TRIAL_STEPS = 25, 6  # of Levenberg-Marquardt: in a fit, and to choose among its starts
_CANDIDATES = 40  # random ridges in one round


def linear_models(log: Log, most: int, sensors: Array | None) -> Iterator[tuple[OneStep, Fit]]:
    """The likeliest linear model with no hidden state, then one, and so on up to `most`."""
    n, d = log.values.shape[1], len(log.areas)
    step = float(np.median(log.durations[log.durations > 0]))
    # A record that is read far faster than it moves shows its slow modes only on a coarser grid.
    grids = [grid for grid in (Grid(log, step * stride) for stride in (1, 5)) if grid.window >= 2]
    guesses = [np.zeros(d), *(grid.delays() for grid in grids)]
    states = cache(lambda grid, delays: grid.states(np.array(delays)))
    best = None
    for order in range(n, n + most + 1):
        starts = [_random_walk(log, step, guesses[-1]) if best is None else _with_state(best.model, step)]
        for delays in dict.fromkeys(tuple(guess) for guess in guesses):
            starts += filter(None, (g.model(order, np.array(delays), *states(g, delays)) for g in grids))
        starts = [start if sensors is None else replace(start, sensors=sensors) for start in starts]
        objective = OneStep(log, np.ones(order), learns_sensors=sensors is None)
        fits = sorted(filter(None, map(objective.fit, starts)), key=lambda fit: fit.loss)
        nested = [fit for fit in fits[3:] if fit.model is starts[0]]
        if not fits:
            return
        tried = map_blocks(partial(objective.improve, steps=_TRIAL_STEPS), [*fits[:3], *nested])
        best = objective.improve(min(tried, key=lambda fit: fit.loss), STEPS)
        yield objective, best


def _random_walk(log: Log, step: float, delays: Array) -> StateSpace:
    n = log.values.shape[1]
    moves = np.array([np.diff(y[~np.isnan(y)]).std() for y in log.values.T]) + 1e-7
    return StateSpace.linear(
        np.zeros((n, 1 + n + len(delays))), np.diag(moves / step**0.5), moves / 2, delays
    )


def _with_state(model: StateSpace, step: float) -> StateSpace:
    """With one more state: slow noise, which pushes each of the others a little."""
    order, rate = model.order, 0.02 / step
    weights = np.insert(np.pad(model.weights, ((0, 1), (0, 0))), 1 + order, 0, axis=1)
    weights[:, 1 + order] = *(0.5 * rate**0.5 * np.linalg.norm(model.noise, axis=1)), -rate
    noise = np.pad(model.noise, (0, 1))
    noise[-1, -1] = (2 * rate) ** 0.5
    return StateSpace.linear(weights, noise, model.sensors, model.delays)


def standardised(fit: Fit) -> StateSpace:
    """A linear model in coordinates whose hidden states have mean zero and are uncorrelated, of unit size."""
    model, states = fit.model, fit.filtered.means[0]
    n, order = len(model.sensors), model.order
    lower = np.linalg.cholesky(np.atleast_2d(np.cov(states.T)) + 1e-6 * np.eye(order))
    back, shift = np.eye(order), np.where(np.arange(order) < n, 0, states.mean(0))
    back[n:] = lower[n:] @ block_diag(np.linalg.inv(lower[:n, :n]), np.eye(order - n))
    slope = model.weights[:, 1 : 1 + order]
    shift[n:] -= back[n:, :n] @ states.mean(0)[:n]
    weights = np.column_stack(
        [model.weights[:, 0] + slope @ shift, slope @ back, model.weights[:, 1 + order :]]
    )
    return replace(model, weights=np.linalg.solve(back, weights), noise=np.linalg.solve(back, model.noise))


def speeds_of(fit: Fit) -> Array:
    """Each state's typical rate of change."""
    linear = fit.filtered.linear
    drift = linear.drift + np.einsum("kij,kj->ki", linear.slope, fit.filtered.means[0] - linear.centre)
    return np.asarray(np.sqrt(np.mean(drift**2, axis=0)) + 1e-9)


def nonlinear_models(
    objective: OneStep,
    fit: Fit,
    waves: Sequence[Term],
    seed: int,
    *,
    polynomials: bool = True,
    least_gain: float = -np.inf,
) -> Iterator[Fit]:
    """Add the most promising term, fit all the parameters again, and repeat while one gains `least_gain`."""
    rng = np.random.default_rng(seed)
    while True:
        terms = [
            t
            for t in [*_candidates(fit, objective.log, rng), *waves]
            if t not in fit.model.terms and (polynomials or not t.kind.is_polynomial)
        ]
        if seed > 1:  # later paths would otherwise repeat the first
            terms = [t for t in terms if not t.kind.is_polynomial or rng.random() < 0.5]
        terms.sort(key=lambda term: KINDS.index(term.kind))
        if not terms:
            return
        gains = _gains(objective, fit, terms)
        if gains.max() < least_gain or not (
            start := objective.fit(fit.model.with_term(terms[gains.argmax()]), fit.filtered.means[0])
        ):
            return
        fit = objective.settled(objective.improve(start, STEPS // 2))
        yield fit


def modulated_models(objective: OneStep, fit: Fit) -> Iterator[Fit]:
    """Let the noise grow along the most promising direction, fit all the parameters again, and repeat."""
    while True:
        model, z = fit.model, fit.model.inputs(objective.log, fit.filtered.means[0])
        directions = _plain_directions(model)
        along = directions @ np.delete(z, TIME, axis=0)
        # Each direction is tried from its middle and from both its ends.
        rows = [
            np.append(shift * y.std() - y.mean(), v) / y.std() / 2
            for v, y in zip(directions, along, strict=True)
            for shift in (-2, 0.1, 2)
            if y.std() > 1e-9
        ]
        before, starts = model.level(z, fit.filtered.covariances[0])[0].mean(), []
        for row in rows:
            more = replace(model, modulation=np.vstack([model.modulation, row]))
            shrink = np.sqrt(before / more.level(z, fit.filtered.covariances[0])[0].mean())
            starts.append(objective.fit(replace(more, noise=shrink * model.noise), fit.filtered.means[0]))
        start = min(filter(None, starts), key=lambda start: start.loss, default=fit)
        if start.loss >= fit.loss:
            return
        fit = objective.improve(start, STEPS // 2)
        yield fit


def _plain_directions(model: StateSpace) -> Array:
    """Each state and control, and each reading's rate. Saturation acts on the first, friction on the last."""
    return np.vstack([np.eye(model.n_affine - 1), model.weights[: len(model.sensors), 1 : model.n_affine]])


def _candidates(fit: Fit, log: Log, rng: np.random.Generator) -> list[Term]:
    model = fit.model
    size = model.n_affine - 1
    inputs = state_input(np.arange(size)).tolist()
    powers = [(i,) * degree for i in inputs for degree in (2, 3)]
    mixed = combinations_with_replacement(inputs, 2) if size <= 6 else ()
    cubes = combinations_with_replacement(inputs[: model.order], 3) if model.order <= 3 else ()
    z = np.delete(model.inputs(log, fit.filtered.means[0]), TIME, axis=0)
    plain = _plain_directions(model)
    directions = np.vstack(
        [plain[rng.integers(len(plain), size=_CANDIDATES // 2)], rng.normal(size=(_CANDIDATES // 2, size))]
    )
    along = directions @ z
    steepness = np.exp(rng.uniform(-0.5, 2, len(along))) / (along.std(1) + 1e-12)
    centres = along[np.arange(len(along)), rng.integers(len(log), size=len(along))]
    ridges = np.column_stack([-centres, np.insert(directions, TIME, 0, axis=1)]) * steepness[:, None]
    return [
        *map(Monomial, dict.fromkeys([*powers, *mixed, *cubes])),
        *map(Ridge, ridges[along.std(1) > 1e-9]),
    ]


def _gains(objective: OneStep, fit: Fit, terms: Sequence[Term]) -> Array:
    """The log evidence that each term would add, by a score test beside all the present parameters."""
    model, sizes = fit.model, [term.size for term in terms]
    total = objective.weight(fit) * products(
        model, objective.log, fit.filtered, variances=False, candidates=terms
    )
    offered = model.order * sum(sizes)
    spreads = 1 / np.sqrt(objective.precisions(model) + 1e-8 * total.diagonal()[offered:-1] + 1e-300)
    present = slice(offered, len(total) - 1), np.diag(spreads)
    left = Conditioning(NormalEquations(total[:-1, :-1], total[:-1, -1], 0), {"present": present}).remaining
    gains = []
    for term, first in zip(terms, np.cumsum([0, *sizes]), strict=False):
        own = (first + np.arange(term.size) + sum(sizes) * np.arange(model.order)[:, None]).ravel()
        factor = np.diag(np.repeat(objective.speeds, term.size))
        gains.append(
            max(gain_of(share * factor, left.gram[np.ix_(own, own)], left.moment[own]) for share in (1, 0.1))
            + term.log_prior(model.order)
        )
    return np.array(gains)
