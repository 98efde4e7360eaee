"""The next experiment: the control that teaches the most about the drift, within bounds and a safe box."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, Seed, check_count
from sdefit.compute.parallel import serial_blas
from sdefit.compute.progress import announce
from sdefit.data.controls import Sampled
from sdefit.data.experiment import Experiment
from sdefit.decisions.evolution import evolve
from sdefit.decisions.grids import checked_times, search_knots, search_step
from sdefit.decisions.information import STUDIED_PATHS, Information, Rehearsal
from sdefit.decisions.measures import Estimate, cvar, standard_error
from sdefit.decisions.reach import as_bounds, as_box
from sdefit.model.arguments import as_samples
from sdefit.model.draws import Ensemble
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import check_model
from sdefit.model.starts import Origin, begin
from sdefit.model.stepping import DivergenceError

USUAL_EXIT_CHANCE = 0.05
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
    x0: Origin,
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
        The individuals in the experiment, or in each of its snapshots. By default one for each row or path
        of `x0`.

    Raises
    ------
    ValueError
        If no control is found that is safe enough.
    """
    check_model(model)
    if not isinstance(model, LearnedSDE):
        raise ValueError("a handwritten SDE has nothing to learn; pass a model from fit")
    if model.why_certain:
        raise ValueError(model.why_certain)
    if not _LEAST_EXIT_CHANCE <= max_exit_chance <= 1:
        raise ValueError(
            f"max_exit_chance must be from {_LEAST_EXIT_CHANCE} to 1, not {max_exit_chance}; "
            "for more safety than that, narrow the safe box"
        )
    grid, generator = checked_times(times), np.random.default_rng(rng)
    start = begin(model, x0, grid[:1], None, _CHECK_PATHS, generator)[generator.permutation(_CHECK_PATHS)]
    samples = x0.states if isinstance(x0, Experiment) else as_samples(model.names, x0, model.n_hidden)
    count = len(samples) if n_paths is None else n_paths
    check_count("n_paths", count)
    (low, high), box = as_bounds(bounds, model), as_box(safe_box, len(model.names.state))
    knots, information = search_knots(grid), Information(model, count, grid[-1] - grid[0])
    shape = (len(knots) - 1, len(low))
    jolts = Sampled(knots, np.where(generator.random(shape) < 0.5, low, high))
    step = search_step(start, jolts)

    def rehearsal(paths: int) -> Rehearsal:
        ensemble = Ensemble(model.full, min(paths, _CHECK_MODELS), generator)
        return Rehearsal(ensemble, start[np.arange(paths)], knots, step, box, generator)

    def scaled(shares: Array) -> Array:
        return np.asarray(np.clip(low + shares * (high - low), low, high))

    limit = 1.0 if safe_box is None else max_exit_chance
    rough = rehearsal(_SAFETY_PATHS if limit < 1 else STUDIED_PATHS)

    def judge(shares: Array) -> tuple[Array, Array]:
        outcome = rough.run(scaled(shares))
        # The mean of a wider tail stands in for a quantile that so few paths cannot show.
        tail = min(2.5 * limit, 1)
        dangers = [cvar(row, tail=tail) if limit < 1 else -1.0 for row in outcome.excursions]
        return information(outcome.inputs), np.array(dangers)

    with serial_blas(), np.errstate(all="ignore"):  # trial controls may blow up
        best, safest = evolve(judge, shape, generator)
        chance = None
        if safe_box is not None:
            announce("checking the chance of leaving the safe box")
            fresh = rehearsal(_CHECK_PATHS)
            best, chance = _backed_off(lambda s: _exit_chance(fresh, scaled(s)), best, safest, limit)
        rivals = scaled(np.concatenate([[best], generator.random((9, *shape))]))
        own, *random = np.mean(
            [information(rehearsal(STUDIED_PATHS).run(rivals).inputs) for _ in range(3)], axis=0
        )
    if not np.isfinite(own):
        raise DivergenceError("the paths blow up under the controls that were tried; narrow the bounds")
    control = Sampled(grid, Sampled(knots, scaled(best)).step_means(grid)[0].clip(low, high))
    return Suggestion(control, float(own), float(np.median(random)), chance)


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
