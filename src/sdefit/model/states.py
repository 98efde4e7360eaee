"""Estimating the true states behind an experiment's readings, for `SDE.filter` and `SDE.smooth`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, spaced
from sdefit.compute.limits import MAX_FILTERED_VALUES
from sdefit.compute.parallel import map_blocks, slices
from sdefit.data.domain import Domain
from sdefit.data.experiment import Experiment, as_experiments, check_same_system
from sdefit.data.readings import Readings
from sdefit.model.arguments import as_samples
from sdefit.model.filtering import Gaussian
from sdefit.model.observation import warn_of_glitches, without_glitches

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
    (run,) = as_experiments([run])
    if not run.tracked:
        raise ValueError("snapshots have no paths to follow; give an experiment of tracked paths")
    check_same_system(model.names or run.names, run.names, "run")
    n, values = run.n_states, len(run.times) * run.n_states**2
    if values > MAX_FILTERED_VALUES:
        raise ValueError(
            f"a path of {len(run.times):,} rows and {n} states is too long to filter at once; "
            f"cut it into experiments of at most {MAX_FILTERED_VALUES // n**2:,} rows"
        )
    (run,), glitches = without_glitches([run])
    start = None if x0 is None else as_samples(model.names, x0)
    if start is not None and start.shape[1] != n:
        raise ValueError(f"x0 must have shape ({n},) or (P, {n}), as the run has, not {start.shape}")
    some = Readings.of(run.piece(paths=slice(None, None, 1 + len(run.states) // 100)), trimmed=False)
    z = some.inputs(some.interpolated(np.zeros(n) if start is None else start.mean(0)))
    filter = model.as_filter(Domain.around(z, n))
    prior = Gaussian(filter.domain.mean[filter.domain.states], np.diag(_DIFFUSE * filter.scale) ** 2)
    if start is not None:
        prior = Gaussian(start.mean(0), np.cov(start.T, bias=True).reshape(n, n))
    longest = filter.longest_step(z[:, spaced(z.shape[1], 100)])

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
