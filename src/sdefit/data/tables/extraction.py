"""From a table to `Rows`: finding the chosen columns, and reading their cells."""

from dataclasses import replace

import numpy as np
import polars as pl

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_CONTROLS, MAX_STATES
from sdefit.data.experiment import Names
from sdefit.data.tables import cells
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.rows import Rows
from sdefit.data.tables.table import Table
from sdefit.data.tables.timestamps import lack_dates


def extract(table: Table, label: str, options: Options, first_step: int = 0) -> Rows:
    """With `dt`, the first row is at step `first_step` of its path."""
    roles, place = _columns_by_role(table, options), table.place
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
    labels = [f"{table.names[i]}={value}" for i in roles["experiment"] for value in values]
    rows = Rows(
        place=place,
        names=_names(table, roles, options),
        labels=[f"{label}: {part}" if label else part for part in labels] or [label],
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
    if rows.zoned is not None and not options.snapshots and lack_dates(rows.time):
        _check_no_midnight(rows)
    return rows if options.dt is None else replace(rows, time=_steps(rows, first_step) * float(options.dt))


def _columns_by_role(table: Table, options: Options) -> dict[str, list[int]]:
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


def _check_no_midnight(rows: Rows) -> None:
    """Sorting times of day would put the hours after midnight first."""
    rows = rows.take(np.argsort(rows.path_keys(), kind="stable"))
    if (backward := rows.steps_back()).size:
        problem = (
            "the time of day goes back. If the record passes midnight, write the date in the same cell; "
            "if not, sort the rows by time"
        )
        raise rows.place.error(rows.index[backward[0]], rows.names.time, problem)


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
