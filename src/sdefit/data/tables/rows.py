"""A table's chosen columns as arrays, one entry a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from sdefit.arrays import Array
from sdefit.data.experiment import Names
from sdefit.data.tables import cells
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Place, Table
from sdefit.data.tables.timestamps import Clock
from sdefit.limits import MAX_CONTROLS, MAX_STATES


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

    def path_starts(self) -> Array:
        """Whether each row belongs to another path than the row above."""
        return changes(self.run) | changes(self.path)

    def sorted(self) -> "Rows":
        """In order of experiment, path and time."""
        key = self.run * (self.path.max() + 1) + self.path
        steps = np.diff(key)
        if ((steps > 0) | ((steps == 0) & (self.time[1:] >= self.time[:-1]))).all():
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


def select_columns(table: Table, options: Options) -> dict[str, list[int]]:
    """The positions of the columns in each role."""
    time = table.time_position(options)
    given = {
        "state": options.state,
        "control": options.control,
        "path": [] if options.path is None else [options.path],
        "experiment": [] if options.experiment is None else [options.experiment],
    }
    roles = {"time": [] if time is None else [time]}
    roles |= {role: [table.position(column, role) for column in columns] for role, columns in given.items()}
    used: dict[int, str] = {}
    for role in ("time", "state", "control"):  # a dose may be the control and name the experiment too
        for i in roles[role]:
            if i in used:
                raise ValueError(
                    f"column {table.names[i]!r} is given for {option(used[i])} and for {option(role)}; "
                    "give each column one role"
                )
            used[i] = role
    for role, limit in (("state", MAX_STATES), ("control", MAX_CONTROLS)):
        if len(roles[role]) > limit:
            raise ValueError(f"{option(role)} lists {len(roles[role])} columns, and the limit is {limit}")
    return roles


def extract(table: Table, label: str, options: Options, first_step: int = 0) -> Rows:
    """With `dt`, the first row is at step `first_step` of its path."""
    roles, place = select_columns(table, options), table.place
    positions = sorted({i for role in roles.values() for i in role})
    fetched = zip(positions, table.fetch(positions, None), strict=True)
    column = {i: series.alias(table.names[i]) for i, series in fetched}
    count = len(column[positions[0]])
    numeric = [column[i] for i in (*roles["time"], *roles["state"], *roles["control"])]
    commas = cells.uses_decimal_commas(numeric, options)

    def matrix(role: str) -> Array:
        values = np.empty((count, len(roles[role])))
        for j, i in enumerate(roles[role]):
            values[:, j] = cells.numbers(column[i], place, commas)
        return values

    def grouped(role: str) -> tuple[Array, list[str]]:
        return cells.groups(column[roles[role][0]]) if roles[role] else (np.zeros(count, int), [])

    time = cells.times(numeric[0], place, commas, options) if roles["time"] else pl.zeros(count, eager=True)
    (run, values), (path, _) = grouped("experiment"), grouped("path")
    prefix = "".join(f"{label}: " * bool(label) + f"{table.names[i]}=" for i in roles["experiment"])
    rows = Rows(
        place=place,
        names=_names(table, roles, options),
        labels=[prefix + value for value in values] or [label],
        zoned=bool(time.dtype.time_zone) if isinstance(time.dtype, pl.Datetime) else None,
        index=np.arange(count),
        time=time.to_physical().fill_null(0).to_numpy(),
        state=matrix("state"),
        control=matrix("control"),
        run=run,
        path=path,
    )
    for role, empty in (("time", time.is_null().to_numpy()), ("experiment", run < 0), ("path", path < 0)):
        rows = _without(rows, empty[rows.index], table.names[roles[role][0]]) if empty.any() else rows
    return rows if options.dt is None else replace(rows, time=_steps(rows, first_step) * float(options.dt))


def _without(rows: Rows, empty: Array, column: str) -> Rows:
    """Drop the rows that have no place in time or in a group, unless they hold a value."""
    unplaced = rows.take(empty)
    filled = ~np.isnan(np.hstack([unplaced.state, unplaced.control])).all(1)
    if filled.any():
        raise rows.place.error(
            unplaced.index[filled][0], column, "the cell is empty; fill it in or remove the row"
        )
    return rows.take(~empty)


def _steps(rows: Rows, first_step: int) -> Array:
    """How many rows of the same path come before each row."""
    frame = pl.DataFrame({"run": rows.run, "path": rows.path})
    steps = frame.select(pl.int_range(pl.len()).over("run", "path")).to_series().to_numpy()
    return np.asarray(steps + first_step * ((rows.run == rows.run[:1]) & (rows.path == rows.path[:1])))


def _names(table: Table, roles: dict[str, list[int]], options: Options) -> Names:
    state, control = (tuple(table.names[i] for i in roles[role]) for role in ("state", "control"))
    free = next(
        name
        for name in ("t", "time", "elapsed", "elapsed time")
        if name not in map(str.lower, state + control)
    )
    names = Names(table.names[roles["time"][0]] if roles["time"] else free, state, control)
    like = options.like
    return like if like and (options.state, options.control) == (like.state, like.control) else names


def choose_clock(tables: Sequence[Rows], options: Options) -> Clock | None:
    """The model's clock, or else one that suits all the tables. None where times are plain numbers."""
    if options.like:
        return Clock.of(options.like)
    if tables[0].zoned is not None:
        stamps = [rows.time for rows in tables if rows.zoned is not None]
        return Clock.around(stamps, tables[0].zoned, options.time_unit)
    if options.time_unit:
        raise ValueError(
            f"{option('time_unit')} is for timestamps, and these times are numbers; leave it out"
        )
    return None


def on_clock(rows: Rows, clock: Clock | None, names: Names, options: Options) -> Rows:
    """The rows with their time in the model's units, under the names that all tables share."""
    kinds = {None: "numbers", True: "timestamps with a time zone", False: "timestamps without a time zone"}
    expected = clock.zoned if clock else None
    if rows.zoned != expected and options.dt is None:
        raise ValueError(
            f"{rows.place.name} has {kinds[rows.zoned]} for its times, but the "
            f"{'model' if options.like else 'first table'} has {kinds[expected]}; write them in the same way"
        )
    if clock is None or rows.zoned is None:
        return replace(rows, names=names)
    origin = options.like.time_origin if options.like else clock.origin_text
    names = replace(names, time_unit=clock.unit, time_origin=origin)
    return replace(rows, names=names, time=clock.times(rows.time), zoned=None)
