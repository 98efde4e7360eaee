"""The next experiment: the control that teaches the most about the drift, within bounds and a safe box."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sdefit.arrays import Array, Seed
from sdefit.data.controls import Sampled, as_control
from sdefit.decisions.assessment import Estimate, checked_times, standard_error
from sdefit.decisions.information import STUDIED_PATHS, Information, Rehearsal
from sdefit.decisions.measures import cvar
from sdefit.decisions.planning import search_knots, search_step
from sdefit.decisions.reach import as_bounds, as_box
from sdefit.kernels.parallel import serial_blas
from sdefit.model.draws import Ensemble
from sdefit.model.learned import LearnedSDE
from sdefit.model.stepping import DivergenceError
from sdefit.progress import announce

USUAL_EXIT_CHANCE = 0.05
_MOST_PIECES = 100
_ROUNDS, _OFFSPRING, _PARENTS = 10, 40, 6
_SAFETY_PATHS = 48  # for each control in the search
_CHECK_MODELS, _CHECK_PATHS = 512, 2048
_LEAST_EXIT_CHANCE = 0.002  # that so many paths can confirm
_BISECTIONS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Suggestion:
    """The control to run next.

    Attributes
    ----------
    control : Sampled
    information : float
        What it is expected to teach about the drift, in nats: 0.69 halves one unknown's interval.
    random_information : float
        The same for a typical control whose values are drawn uniformly within the bounds.
    exit_chance : Estimate, or None without a safe box
        The chance that one path leaves the box at some time, including the model's own uncertainty.
    """

    control: Sampled
    information: float
    random_information: float
    exit_chance: Estimate | None

    def __repr__(self) -> str:
        text = (
            f"expected information: {self.information:.3g} nats, "
            f"against {self.random_information:.3g} for a random control"
        )
        if chance := self.exit_chance:
            text += f"\nchance that a path leaves the safe box: {chance.value:.1%} ± {chance.error:.1%}"
        return text


def suggest(
    model: LearnedSDE,
    x0: ArrayLike,
    times: ArrayLike,
    *,
    bounds: tuple[ArrayLike, ArrayLike],
    safe_box: tuple[ArrayLike, ArrayLike] | None = None,
    max_exit_chance: float = USUAL_EXIT_CHANCE,
    n_paths: int | None = None,
    rng: Seed = None,
) -> Suggestion:
    """The open-loop control whose experiment is expected to teach the most about the drift.

    It seeks out what the data has not covered, so give a safe box if there is anywhere it must not go.

    Parameters
    ----------
    x0, times, bounds : as for `plan`
    safe_box : (low, high), optional
        Each is a number, or has one for each state. An infinite value is no limit.
    max_exit_chance : float
        The most that the predicted chance may be, for each path, of ever leaving `safe_box`.
    n_paths : int, optional
        The individuals in the experiment, or in each of its snapshots. By default one for each row of `x0`.

    Raises
    ------
    ValueError
        If no control is found that is safe enough.
    """
    if not isinstance(model, LearnedSDE):
        raise ValueError("a handwritten SDE has nothing to learn; pass a model from fit")
    if model.why_certain:
        raise ValueError(model.why_certain)
    if not _LEAST_EXIT_CHANCE <= max_exit_chance <= 1:
        raise ValueError(
            f"max_exit_chance must be from {_LEAST_EXIT_CHANCE} to 1, not {max_exit_chance}; "
            "for more safety than that, narrow the safe box"
        )
    grid, generator, samples = checked_times(times), np.random.default_rng(rng), model.initial_samples(x0)
    count = len(samples) if n_paths is None else n_paths
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"n_paths must be a positive whole number, not {count!r}")
    (low, high), box = as_bounds(bounds, model), as_box(safe_box, samples.shape[1])
    knots, information = search_knots(grid, _MOST_PIECES), Information(model, count, grid[-1] - grid[0])
    shape = (len(knots) - 1, len(low))
    starts = generator.permutation(
        model.initial_paths(samples, as_control(None), _CHECK_PATHS, 1, generator)[0]
    )
    jolts = Sampled(knots, np.where(generator.random(shape) < 0.5, low, high))
    step = search_step(model, starts[:64], jolts)

    def rehearsal(models: int, paths: int) -> Rehearsal:
        return Rehearsal(Ensemble(model, models, generator), starts[:paths], knots, step, box, generator)

    def scaled(shares: Array) -> Array:
        return np.asarray(np.clip(low + shares * (high - low), low, high))

    limit = 1.0 if safe_box is None else max_exit_chance
    rough = rehearsal(*[_SAFETY_PATHS if limit < 1 else STUDIED_PATHS] * 2)

    def judge(shares: Array) -> tuple[Array, Array]:
        outcome = rough.run(scaled(shares))
        # The mean of a wider tail stands in for a quantile that so few paths cannot show.
        tail = min(2.5 * limit, 1)
        dangers = [cvar(row, tail=tail) if limit < 1 else -1.0 for row in outcome.excursions]
        return information(outcome.inputs), np.array(dangers)

    with serial_blas(), np.errstate(all="ignore"):  # trial controls may blow up
        best, safest = _evolve(judge, shape, generator)
        chance = None
        if safe_box is not None:
            announce("checking the chance of leaving the safe box")
            fresh = rehearsal(_CHECK_MODELS, _CHECK_PATHS)
            best, chance = _backed_off(lambda s: _exit_chance(fresh, scaled(s)), best, safest, limit)
        rivals = scaled(np.concatenate([[best], generator.random((9, *shape))]))
        own, *random = np.mean(
            [information(rehearsal(*[STUDIED_PATHS] * 2).run(rivals).inputs) for _ in range(3)], axis=0
        )
    if not np.isfinite(own):
        raise DivergenceError("the paths blow up under the controls that were tried; narrow the bounds")
    control = Sampled(grid, Sampled(knots, scaled(best)).step_means(grid)[0].clip(low, high))
    return Suggestion(control, float(own), float(np.median(random)), chance)


def _evolve(
    judge: Callable[[Array], tuple[Array, Array]], shape: tuple[int, int], rng: np.random.Generator
) -> tuple[Array, Array]:
    """The most informative control whose danger is not above zero, and the safest.

    Controls (pieces, d) are shares of the bounds. Information has many local optima, so they are bred.
    """
    population = _founders(shape, rng)
    gains, dangers = judge(population)
    for done in range(_ROUNDS):
        announce("searching for an informative control", done / _ROUNDS)
        parents = population[np.lexsort([-gains, np.maximum(dangers, 0)])[:_PARENTS]]
        children = np.array([_child(parents, rng) for _ in range(_OFFSPRING)])
        population = np.concatenate([population, children])
        gains, dangers = np.hstack([[gains, dangers], judge(children)])
    return population[np.lexsort([-gains, np.maximum(dangers, 0)])[0]], population[dangers.argmin()]


def _founders(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Constants, and square waves from the slowest to the fastest, of all heights."""
    pieces, count = shape[0], 2 * _OFFSPRING
    levels = np.linspace(0, 1, 9)[:, None, None] * np.ones(shape)
    rates = np.pi * np.exp(rng.uniform(-np.log(pieces), 0, (count, 1, shape[1])))
    waves = np.sign(np.cos(rates * np.arange(pieces)[:, None] + rng.uniform(0, 2 * np.pi, rates.shape)))
    heights = np.minimum(rng.uniform(0, 1, rates.shape), 0.5)
    return np.concatenate([levels, rng.uniform(heights, 1 - heights) + heights * waves])


def _child(parents: Array, rng: np.random.Generator) -> Array:
    """One of `parents`, with a stretch or two replaced, moved or scaled."""
    child, pieces = rng.choice(parents).copy(), parents.shape[1]
    for _ in range(rng.integers(1, 3)):
        length = round(pieces ** rng.random())
        first = rng.integers(1 - length, pieces)
        stretch = slice(max(first, 0), first + length), rng.integers(parents.shape[2])
        options: list[ArrayLike] = [
            rng.integers(2),
            rng.random(),
            rng.choice(parents)[stretch],
            np.roll(child, rng.choice([-1, 1]) * (1 + pieces // 40), axis=0)[stretch],
            0.5 + (child[stretch] - 0.5) * rng.uniform(0.5, 1.5) + rng.normal(0, 0.05),
        ]
        child[stretch] = np.clip(options[rng.integers(len(options))], 0, 1)
    return np.asarray(child)


def _exit_chance(rehearsal: Rehearsal, control: Array) -> Estimate:
    left = (rehearsal.run(control[None]).excursions[0] > 0).astype(float)
    return Estimate(float(left.mean()), standard_error(left, _CHECK_MODELS))


def _backed_off(
    exit_chance: Callable[[Array], Estimate], best: Array, safest: Array, limit: float
) -> tuple[Array, Estimate]:
    """The control nearest to `best`, on the way to `safest`, that is a standard error under the limit."""

    def passes(chance: Estimate) -> bool:
        return min(chance.value + chance.error, 1) <= limit

    if passes(chance := exit_chance(best)):
        return best, chance
    if not passes(chance := exit_chance(safest)):
        raise ValueError(
            f"even the safest control found leaves safe_box with a chance of {chance.value:.1%} ± "
            f"{chance.error:.1%}, against a limit of {limit:.1%}; start further inside the box, widen it, "
            "shorten the times, or allow a higher chance"
        )
    for _ in range(_BISECTIONS):
        middle = (best + safest) / 2
        if passes(trial := exit_chance(middle)):
            safest, chance = middle, trial
        else:
            best = middle
    return safest, chance
