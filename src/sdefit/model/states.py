"""Estimating the true states behind an experiment's readings, for `SDE.filter` and `SDE.smooth`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, spaced
from sdefit.compute.limits import MAX_FILTERED_VALUES
from sdefit.compute.parallel import map_blocks, slices
from sdefit.data.delays import acting_along
from sdefit.data.experiment import Experiment, as_experiments, check_same_system
from sdefit.data.readings import Readings
from sdefit.model.arguments import as_samples
from sdefit.model.filtering import Filter, Gaussian, filter_around
from sdefit.model.observation import warn_of_glitches, without_glitches
from sdefit.model.starts import unread

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

_DIFFUSE = 1000.0  # the width of the prior on a path's start, in standard deviations of the readings
_BATCH_VALUES = 200_000


@dataclass(frozen=True, eq=False)
class StateEstimate:
    """The Gaussian law of each path's true state: `mean` (Q, M, n) and `covariance` (Q, M, n, n)."""

    times: Array
    mean: Array
    covariance: Array


def estimate_states(model: "SDE", run: Experiment, x0: ArrayLike | None, *, smooth: bool) -> StateEstimate:
    run, glitches = as_read(model, run)
    n, values = run.n_states, len(run.times) * run.n_states**2
    filter, prior, longest = prepared(model, run, x0)

    def batch(paths: slice) -> tuple[Array, Array, list[float]]:
        readings = Readings.of(run.piece(paths=paths), longest, trimmed=False)
        filtered, gross = filter.robust(readings, prior)
        mean, covariance = filtered.smoothed() if smooth else (filtered.means[2], filtered.covariances[2])
        rows = np.isin(readings.times, run.times)
        return mean[rows], covariance[rows], gross

    means, covariances, gross = zip(
        *map_blocks(batch, slices(len(run.states), _BATCH_VALUES // values or 1)), strict=True
    )
    warn_of_glitches([*glitches, *(t for times in gross for t in times)])
    shape = run.states.shape
    return StateEstimate(
        run.times, np.vstack(means).reshape(shape), np.vstack(covariances).reshape(*shape, n)
    )


def innovations(model: "SDE", run: Experiment) -> Array:
    """Each reading (Q, M, n) less its forecast from the earlier ones; zero for a gross error."""
    whole = as_read(model, run)[0]
    filter, prior, longest = prepared(model, whole, None)
    filtered = filter.robust(Readings.of(whole, longest, trimmed=False), prior)[0]
    errors = (filtered.readings.values - filtered.means[1])[np.isin(filtered.readings.times, run.times)]
    return np.asarray(np.nan_to_num(errors.reshape(whole.states.shape)[..., : run.n_states]) + 0 * run.states)


def as_read(model: "SDE", run: Experiment) -> tuple[Experiment, list[float]]:
    """`run` as `model.full` meets it, without its plain glitches; and their times."""
    (run,) = as_experiments([run])
    if not run.tracked:
        raise ValueError("snapshots have no paths to follow; give an experiment of tracked paths")
    check_same_system(model.names or run.names, run.names, "run")
    n = run.n_states + model.n_hidden
    if len(run.times) * n**2 > MAX_FILTERED_VALUES:
        raise ValueError(
            f"a path of {len(run.times):,} rows and {n} states is too long to filter at once; "
            f"cut it into experiments of at most {MAX_FILTERED_VALUES // n**2:,} rows"
        )
    (run,), glitches = without_glitches([run])
    return unread(model, replace(run, control=acting_along(run, model.delays))), glitches


def prepared(model: "SDE", run: Experiment, x0: ArrayLike | None) -> tuple[Filter, Gaussian, float]:
    """The filter for a run from `as_read`, the law of its start, and the longest step."""
    n, measured = run.n_states, run.n_states - model.n_hidden
    start = None if x0 is None else as_samples(model.names, x0, model.n_hidden)
    if start is not None and start.shape[1] not in (n, measured):
        raise ValueError(f"x0 must have shape ({n},) or (P, {n}), as the run has, not {start.shape}")
    if (z := model.typical_inputs) is None:
        some = Readings.of(run.piece(paths=slice(None, None, 1 + len(run.states) // 100)), trimmed=False)
        z = some.inputs(some.interpolated(np.zeros(n) if start is None else start.mean(0)))
    known = np.zeros(n) if start is None else np.pad(start.var(0), (0, n - start.shape[1]))
    filter, z = filter_around(model.full.as_filter, z, known)
    centre, scale = filter.domain.mean[filter.domain.states][:measured], filter.scale[:measured]
    prior = Gaussian(centre, np.diag(_DIFFUSE * scale) ** 2)
    if start is not None:
        prior = Gaussian(start.mean(0), np.atleast_2d(np.cov(start.T, bias=True)))
    if len(prior.mean) < n:
        prior = model.hidden_law(False).joint(prior)
    return filter, prior, filter.longest_step(z[:, spaced(z.shape[1], 100)])
