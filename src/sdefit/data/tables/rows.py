"""A table's chosen columns as arrays, one entry a row."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Names
from sdefit.data.tables.table import Place


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows in any order.

    Attributes
    ----------
    index : each row's position in the table, for messages
    time : numbers; or, until a clock is set, microseconds since 1970
    zoned : whether timestamps have a time zone; None if `time` is in the model's units
    run, path : codes of the experiment, which index `labels`, and of the path within it
    """

    place: Place
    names: Names
    labels: list[str]
    zoned: bool | None
    index: Array
    time: Array
    state: Array
    control: Array
    run: Array
    path: Array

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Array | slice) -> "Rows":
        fields = ("index", "time", "state", "control", "run", "path")
        return replace(self, **{name: getattr(self, name)[rows] for name in fields})

    def path_keys(self) -> Array:
        """For each row, a number that orders the paths of all experiments."""
        return np.asarray(self.run * (self.path.max() + 1) + self.path)

    def path_starts(self) -> Array:
        """Whether each row belongs to another path than the row above."""
        return changes(self.run) | changes(self.path)

    def steps_back(self) -> Array:
        """The rows that are earlier than the row above, in the same path."""
        return np.flatnonzero((self.time[1:] < self.time[:-1]) & ~self.path_starts()[1:]) + 1

    def sorted(self) -> "Rows":
        """In order of experiment, path and time."""
        key = self.path_keys()
        if (key[1:] >= key[:-1]).all() and not self.steps_back().size:
            return self
        frame = pl.DataFrame({"key": key, "time": self.time})
        return self.take(
            frame.select(pl.arg_sort_by("key", "time", maintain_order=True)).to_series().to_numpy()
        )


def changes(values: Array) -> Array:
    """Whether each entry differs from the one before; the first does."""
    different = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=different[1:])
    return different
