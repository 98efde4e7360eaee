"""Which paths share a grid of times. Everything is done for all paths at once, since there may be many."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from sdefit.compute.arrays import Array
from sdefit.data.tables.rows import changes

_LEAST_FILLED = 0.25  # of a padded array, which bounds the memory at four times the data's
_LEAST_ADJACENT = 0.8  # of the steps: padding inside a path turns its steps into gaps


@dataclass(frozen=True, eq=False)
class Grids:
    """Groups of paths, each with the union of their times.

    Attributes
    ----------
    group : (paths,)
    times : all the grids, end to end
    bounds : (groups + 1,) where each grid starts in `times`
    slot : (rows,) where each row's time is in `times`
    """

    group: Array
    times: Array
    bounds: Array
    slot: Array


def share_grids(time: Array, first: Array, run: Array) -> Grids:
    """Group the paths that begin at the rows `first`, within the experiment `run` of each.

    A whole experiment is one group if little padding is needed. Otherwise its paths are grouped by
    their start and rough length, and where that still pads too much, by their exact times.
    """
    lengths = np.diff(first, append=len(time))
    group = _codes(run)
    if group[-1] == len(first) - 1:
        return Grids(group, time.copy(), np.append(first, len(time)), np.arange(len(time)))
    width = int(lengths[0])
    if (lengths == width).all() and (time.reshape(-1, width) == time[:width]).all():  # the usual case
        slot = (width * group[:, None] + np.arange(width)).ravel()
        return Grids(group, np.tile(time[:width], group[-1] + 1), width * np.arange(group[-1] + 2), slot)
    ranks = pl.Series(time).rank("dense").to_numpy()
    grids = _united(group, time, ranks, lengths)
    for exact in (False, True):
        split = _too_sparse(grids, first, lengths)[grids.group]
        if not split.any():
            break
        if exact:
            traits = [np.add.reduceat(pl.Series(ranks).hash().to_numpy(), first)]
        else:
            traits = [ranks[first], np.frexp(lengths)[1]]
        grids = _united(_codes(grids.group, *(trait * split for trait in traits)), time, ranks, lengths)
    return grids


def _codes(*keys: Array) -> Array:
    """Number the distinct combinations of `keys` in sorted order."""
    order = np.lexsort(keys[::-1])
    codes = np.empty(len(order), int)
    codes[order] = np.cumsum(np.any([changes(key[order]) for key in keys], axis=0)) - 1
    return codes


def _united(group: Array, time: Array, ranks: Array, lengths: Array) -> Grids:
    owner = np.repeat(group, lengths)
    slot = pl.Series(owner * (len(time) + 1) + ranks).rank("dense").to_numpy() if group.any() else ranks
    slot = slot.astype(int) - 1
    times, owners = np.empty(slot.max() + 1), np.empty(slot.max() + 1, int)
    times[slot], owners[slot] = time, owner
    return Grids(group, times, np.searchsorted(owners, np.arange(group.max() + 2)), slot)


def _too_sparse(grids: Grids, first: Array, lengths: Array) -> Array:
    skips = np.diff(grids.slot, prepend=0) != 1
    skips[first] = False
    paths, rows = np.bincount(grids.group), np.bincount(grids.group, lengths)
    skipped = np.bincount(grids.group, np.add.reduceat(skips, first, dtype=int))
    empty = rows < _LEAST_FILLED * paths * np.diff(grids.bounds)
    return np.asarray(empty | (skipped > (1 - _LEAST_ADJACENT) * (rows - paths)))
