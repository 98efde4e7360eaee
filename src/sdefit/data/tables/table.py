"""A table of any origin, whose columns are read only when they are asked for."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from sdefit.data.tables.header import folded
from sdefit.data.tables.options import Column, Options, option
from sdefit.data.tables.timestamps import holds_timestamps


@dataclass(frozen=True)
class Place:
    """How messages refer to a table and its rows."""

    name: str
    describe_row: Callable[[int], str]

    def error(self, row: int, column: str, problem: str) -> ValueError:
        return ValueError(f"{self.name}, {self.describe_row(int(row))}, column {column!r}: {problem}")


@dataclass(frozen=True)
class Table:
    """`fetch(positions, limit)` gives those columns, in full or only their first `limit` rows."""

    place: Place
    titles: list[str]
    fetch: Callable[[Sequence[int], int | None], list[pl.Series]]

    @cached_property
    def timestamp_columns(self) -> list[int]:
        head = self.fetch(range(len(self.titles)), 20)
        return [i for i, column in enumerate(head) if holds_timestamps(column)]

    @cached_property
    def names(self) -> list[str]:
        """The titles. A column without one is `time` if it holds timestamps, and else `column_1`, ..."""
        names = [title or f"column_{i + 1}" for i, title in enumerate(self.titles)]
        if not all(self.titles) and "time" not in map(folded, names):
            for i in [i for i in self.timestamp_columns if not self.titles[i]][:1]:
                names[i] = "time"
        return names

    def position(self, column: Column, role: str) -> int:
        """Where `column` is: by name, then by name in any letter case, then by number."""
        count = len(self.titles)
        if not isinstance(column, str):
            found = [int(column)] if 0 <= column < count else []
            if found and str(column) in self.titles and self.titles[column] != str(column):
                raise ValueError(
                    f"{self.place.name} has a column called {column} and another at position {column}; "
                    f"for {option(role)}, give the name as text: '{column}' or {self.names[column]!r}"
                )
        else:
            found = (
                [i for i in range(count) if column.strip() in (self.names[i], self.titles[i])]
                or [i for i in range(count) if folded(column) == folded(self.names[i])]
                or [i for i in range(count) if column == f"column_{i + 1}"]
            )
        if len(found) > 1:
            numbered = " or ".join(f"column_{i + 1}" for i in found)
            raise ValueError(
                f"{self.place.name} has {len(found)} columns called {column!r}; "
                f"for {option(role)}, say {numbered}"
            )
        if not found:
            raise ValueError(
                f"{self.place.name} has no column {column!r} for {option(role)}; "
                f"{self._listing()}{self._hint(column, role)}"
            )
        return found[0]

    def time_position(self, options: Options) -> int | None:
        if options.dt is not None:
            return None
        if options.time is not None:
            return self.position(options.time, "time")
        if len(self.timestamp_columns) == 1:
            return self.timestamp_columns[0]
        raise ValueError(
            f"name the time column of {self.place.name} with {option('time')}, or give the time between "
            f"rows with {option('dt')}; {self._listing()}"
        )

    def _listing(self) -> str:
        more = f" and {len(self.names) - 60} more" if len(self.names) > 60 else ""
        return f"its columns are {', '.join(repr(name[:80]) for name in self.names[:60])}{more}"

    def _hint(self, column: Column, role: str) -> str:
        if not any(self.titles):
            hint = f". It has no header, so you can also name them with {option('header')}"
        else:
            similar = [name for name in self.names if folded(name).startswith(f"{folded(str(column))} ")]
            similar += difflib.get_close_matches(str(column), self.names, 1)
            hint = f". The closest is {similar[0]!r}" if similar else ""
        return hint + (f". Without a time column, give {option('dt')}" if role == "time" else "")
