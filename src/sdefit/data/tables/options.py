"""What the caller said about a table: which column is what, and how the file is written."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from sdefit.compute.arrays import check_positive
from sdefit.data.controls import Hold
from sdefit.data.experiment import Names

Column: TypeAlias = str | int

MICROSECONDS = {"milliseconds": 1e3, "seconds": 1e6, "minutes": 60e6, "hours": 3600e6, "days": 86400e6}


def option(name: str) -> str:
    """An option as Python and the command line spell it, since both show the same messages."""
    return f"{name}={'True' * (name == 'snapshots')} (--{name.replace('_', '-')})"


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `read`, which documents them."""

    time: Column | None = None
    state: tuple[Column, ...] = ()
    control: tuple[Column, ...] = ()
    path: Column | None = None
    experiment: Column | None = None
    snapshots: bool = False
    hold: Hold = "previous"
    dt: float | None = None
    like: Names | None = None
    time_unit: str | None = None
    time_format: str | None = None
    header: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @classmethod
    def checked(
        cls, *, state: Any = None, control: Any = None, header: Any = None, like: Any = None, **others: Any
    ) -> "Options":
        names = like if isinstance(like, Names) else getattr(like, "names", None)
        if like is not None and not isinstance(names, Names):
            raise ValueError(f"like must be a learned model or an Experiment, not a {type(like).__name__}")
        options = cls(
            state=names.state if names and state is None else _several(state),
            control=names.control if names and control is None else _several(control),
            header=tuple(map(str, _several(header))),
            like=names,
            **others,
        )
        if names and options.time is None and options.dt is None:
            options = replace(options, time=names.time)
        options._check()
        return options

    def _check(self) -> None:
        if not self.state:
            raise ValueError(f"name at least one column with {option('state')}")
        for column in self.columns:
            if isinstance(column, bool) or not isinstance(column, str | numbers.Integral):
                raise ValueError(f"a column is given by its name or its position, not by {column!r}")
        for name, choices in (
            ("hold", ("previous", "linear")),
            ("time_unit", (None, *MICROSECONDS)),
            ("decimal", (None, ".", ",")),
        ):
            if getattr(self, name) not in choices:
                listed = ", ".join(repr(choice) for choice in choices if choice)
                raise ValueError(f"{option(name)} must be one of {listed}, not {getattr(self, name)!r}")
        if self.dt is not None:
            check_positive(option("dt"), self.dt)
            if self.time is not None:
                raise ValueError(f"give {option('time')} or {option('dt')}, not both")
            if self.snapshots:
                raise ValueError(f"snapshots need a column for {option('time')} in place of {option('dt')}")
        if self.snapshots and self.path is not None:
            raise ValueError(f"snapshots have no paths; give {option('path')} or {option('snapshots')}")
        if self.like and self.time_unit not in (None, self.like.time_unit):
            raise ValueError(f"the model fixes the unit of time; leave out {option('time_unit')}")

    @property
    def columns(self) -> list[Column]:
        given = (self.time, *self.state, *self.control, self.path, self.experiment)
        return [column for column in given if column is not None]


def _several(columns: Any) -> tuple[Any, ...]:
    if columns is None:
        return ()
    return tuple(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else (columns,)
