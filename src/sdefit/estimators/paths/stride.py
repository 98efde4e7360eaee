"""How many readings a step should span, where they come so fast that they differ mostly by sensor noise."""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.steps import Steps

# Mean squared changes, as multiples of that between consecutive readings.
_MOSTLY_NOISE, _MUCH_NOISE = 1.3, 1.6
_UNCHANGED = 0.3  # the share of repeated values above which rounding errors are not independent
_COARSE = 0.6  # a mean squared change, as a share of the state's variance
_FEWEST_PER_PATH, _FEWEST_STEPS, _LONGEST = 8, 40, 1024


def choose_stride(excerpt: Steps, count: int, n_states: int, variances: Array) -> tuple[int, Array]:
    """From consecutive steps, their total `count`, and the states' overall `variances`.

    Also gives the sensors' standard deviations, which show best in the readings that a stride passes over.
    """
    rows = slice(1, 1 + n_states)
    longest = min(int(excerpt.places.max()) // _FEWEST_PER_PATH, count // _FEWEST_STEPS, _LONGEST)
    if longest < 4:
        return 1, np.zeros(n_states)

    def changes(lag: int) -> Array:
        last = np.flatnonzero(excerpt.places >= lag - 1)
        return np.asarray(excerpt.end[rows, last] - excerpt.start[rows, last - lag + 1])

    first, stride = np.mean(changes(1) ** 2, axis=1), 1
    # Readings that are unrelated from the start were taken too slowly, not too fast.
    fourth = np.mean(changes(4) ** 2, axis=1)
    noisy = (fourth <= _MOSTLY_NOISE * first) & (first < variances)
    while 2 * stride <= longest:
        square, rounded = (
            np.mean(changes(2 * stride) ** 2, axis=1),
            np.mean(changes(stride) == 0, axis=1) > _UNCHANGED,
        )
        if not (
            (noisy & (square <= _MUCH_NOISE * first)) | (rounded & (square <= first + _COARSE * variances))
        ).all():
            break
        stride *= 2
    sizes = np.abs(changes(1))
    resolution = np.nan_to_num(np.where(sizes > 0, sizes, np.inf).min(1), posinf=0)
    white = first - np.mean(changes(2) ** 2, axis=1) / 2  # the change, extrapolated to no lag at all
    return stride, np.sqrt(np.maximum(white, resolution**2 / 12))
