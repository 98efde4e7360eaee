"""Logged control columns: filling their gaps, and the simplest `Control` that describes them."""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import Constant, Control, Hold, Sampled
from sdefit.data.tables.options import option
from sdefit.data.tables.rows import Rows, changes


def fill_gaps(values: Array, times: Array, starts: Array, hold: Hold, *, backward: bool = False) -> Array:
    """Fill NaN in `values` (N, d), within each of the records that begin where `starts` is true.

    The last value holds to the record's end. The first reaches back to its start only if `backward`.
    """
    if not np.isnan(values).any():
        return values
    filled, record = values.copy(), np.cumsum(starts)
    for channel in filled.T:
        gaps, known = np.flatnonzero(np.isnan(channel)), np.flatnonzero(~np.isnan(channel))
        if not known.size:
            continue
        following = np.searchsorted(known, gaps)
        before, after = known[np.maximum(following - 1, 0)], known[np.minimum(following, len(known) - 1)]
        has_before = (before < gaps) & (record[before] == record[gaps])
        has_after = (after > gaps) & (record[after] == record[gaps])
        channel[gaps] = np.where(
            has_before, channel[before], np.where(has_after & backward, channel[after], np.nan)
        )
        if hold == "linear":
            gaps, before, after = (index[has_before & has_after] for index in (gaps, before, after))
            share = (times[gaps] - times[before]) / (times[after] - times[before])
            channel[gaps] += share * (channel[after] - channel[before])
    return filled


def unknown_control(rows: Rows, row: int, channel: int) -> ValueError:
    problem = "the control is empty, and no earlier row gives a value to hold; fill it in or remove the row"
    return rows.place.error(rows.index[row], rows.names.control[channel], problem)


def shared_control(rows: Rows, hold: Hold) -> Control:
    """The one control of `rows`, which are in order of time and may have many rows at each."""
    starts = changes(rows.time)
    first, moment = np.flatnonzero(starts), np.cumsum(starts) - 1
    values = np.fmax.reduceat(rows.control, first)
    if (clashes := np.argwhere(rows.control < values[moment])).size:
        row, channel = clashes[0]
        raise rows.place.error(
            rows.index[row],
            rows.names.control[channel],
            f"the control is both {rows.control[row, channel]:g} and {values[moment[row], channel]:g} at "
            f"{rows.names.time} = {rows.time[row]:.10g}; name the column that tells the experiments apart "
            f"with {option('experiment')}",
        )
    times = rows.time[first]
    values = fill_gaps(values, times, first == 0, hold)
    if (unknown := np.argwhere(np.isnan(values))).size:
        raise unknown_control(rows, first[unknown[0, 0]], unknown[0, 1])
    return Constant(values[0]) if (values == values[0]).all() else Sampled(times, values, hold)
