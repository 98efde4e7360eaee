"""Where a control may go: the user's bounds, and the region that the training data covers."""

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.compute.parallel import block_slices
from sdefit.data.experiment import Experiment
from sdefit.model.learned import LearnedSDE, leaving, visited_inputs
from sdefit.model.sde import SDE
from sdefit.model.starts import whole_of
from sdefit.terms.radial import exponents

_LEAST_GAP = 0.5  # standard deviations: a hole in the data that is narrower than this does no harm


def as_bounds(bounds: tuple[ArrayLike, ArrayLike], model: SDE) -> tuple[Array, Array]:
    """The lowest and the highest value (d,) of each control channel."""
    if model.names and not model.names.control:
        raise ValueError("the model has no control to choose; fit it to experiments that have one")
    try:
        first, second = bounds
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be a pair (low, high), not {bounds!r}") from None
    low, high = as_floats(first, "bounds[0]"), as_floats(second, "bounds[1]")
    d = len(model.names.control) if model.names else max(low.size, high.size, 1)
    if not {low.shape, high.shape} <= {(), (1,), (d,)}:
        raise ValueError(
            f"low and high in bounds must each be a number or have shape ({d},), one for each control "
            f"channel, not {low.shape} and {high.shape}"
        )
    if (low > high).any():
        raise ValueError(f"bounds must be (low, high), but {low.tolist()} is above {high.tolist()}")
    return np.full(d, low), np.full(d, high)


def as_box(safe_box: tuple[ArrayLike, ArrayLike] | None, n: int) -> tuple[Array, Array]:
    """The lowest and the highest safe value (n,) of each state."""
    try:
        sides = (-np.inf, np.inf) if safe_box is None else safe_box
        low, high = (np.full(n, side, dtype=float) for side in sides)
    except (TypeError, ValueError):
        raise ValueError(
            f"safe_box must be a pair (low, high), each a number or of shape ({n},), not {safe_box!r}"
        ) from None
    if not (low < high).all():
        raise ValueError(f"safe_box must be (low, high), but {low.tolist()} is not below {high.tolist()}")
    return low, high


def beyond_data(model: SDE, forecast: Experiment) -> list[str]:
    """`outside_data`, and whether states and controls within their ranges combine as in no experiment."""
    findings = model.outside_data(forecast)
    if not isinstance(model, LearnedSDE):
        return findings
    if any(not finding.startswith(leaving(model.names.time)) for finding in findings):
        return findings
    used = np.asarray(model.drift_field.inputs.any(0) | model.diffusion_field.inputs.any(0))
    if not used.any():
        return findings
    visited = visited_inputs(whole_of(model, forecast)).swapaxes(0, 1).reshape(len(used), -1)
    data, points = (model.domain.standardise(z)[used].T for z in (model.support, visited))
    usual = np.quantile(_gaps(data[::2], data[1::2]), 0.99)
    share = np.mean(_gaps(data, points) > max(1.5 * usual, _LEAST_GAP))
    if share <= 0.1:
        return findings
    inputs = ", ".join(name for name, flag in zip(model.full.names.inputs, used, strict=True) if flag)
    return [
        *findings,
        f"{share:.0%} of the time, the paths are at combinations of {inputs} far from any in the data",
    ]


def _gaps(data: Array, points: Array) -> Array:
    """The distance from each of `points` (P, D) to the nearest of `data`."""
    ones = np.ones(data.shape[1])
    nearest = [exponents(data, ones, points[block]).max(0) for block in block_slices(len(points), len(data))]
    return np.asarray(np.sqrt(2 * np.abs(np.concatenate(nearest))))
