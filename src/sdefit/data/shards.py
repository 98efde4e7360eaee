"""A piece of a data set that is read only when, and where, it is worked on."""

from collections.abc import Callable
from dataclasses import dataclass

from sdefit.data.experiment import Experiment


@dataclass(frozen=True, eq=False, repr=False)
class Shard:
    """One file, or a range of a large file's rows. `sdefit.scan` makes them, and `fit` takes them.

    A shard holds no data, so it is cheap to send to the worker that reads it.
    """

    description: str
    reader: Callable[[], list[Experiment]]

    def load(self) -> list[Experiment]:
        """Read the rows, as tracked paths. Nothing is cached; the list is empty if no row has a state."""
        return self.reader()

    def __repr__(self) -> str:
        return f"Shard({self.description})"
