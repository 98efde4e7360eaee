"""Reading whole tables into memory, under one set of names and on one clock."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.progress import announce
from sdefit.data.controls import Control
from sdefit.data.experiment import Experiment, Names, check_same_system
from sdefit.data.tables.assembly import assemble, each_run
from sdefit.data.tables.extraction import extract
from sdefit.data.tables.logged import shared_control
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.rows import Rows
from sdefit.data.tables.sources import explaining, list_sources, open_table, source_labels
from sdefit.data.tables.timestamps import Clock


def read_experiments(source: Any, options: Options) -> list[Experiment]:
    return [run for rows in _read_rows(source, options) for run in assemble(rows, options)]


def read_controls(source: Any, **keywords: Any) -> dict[str, tuple[Control, Array]]:
    """For each experiment's label, its control and the times of its rows. No state column is needed."""
    options = replace(Options.checked(**keywords), state=(), path=None)
    return {
        part.labels[part.run[0]]: (shared_control(part, options.hold), np.unique(part.time))
        for rows in _read_rows(source, options)
        for part in each_run(rows.sorted())
    }


def _read_rows(source: Any, options: Options) -> list[Rows]:
    sources = list_sources(source)
    tables: list[Rows] = []
    for item, label in zip(sources, source_labels(sources), strict=True):
        announce("reading", len(tables) / len(sources))
        with explaining(item):
            tables.append(extract(open_table(item, label, options), label, options))
        check_has_rows(tables[-1])
    for i, name in enumerate(tables[0].names.state):
        if all(np.isnan(rows.state[:, i]).all() for rows in tables):
            raise ValueError(f"{tables[0].place.name}, column {name!r}: every cell is empty; choose another")
    clock = choose_clock(tables, options)
    return [on_clock(rows, clock, tables[0].names, options) for rows in tables]


def check_has_rows(rows: Rows) -> None:
    if not len(rows) or (rows.state.size and np.isnan(rows.state).all()):
        raise ValueError(f"{rows.place.name} has no row with a value for the state; leave it out")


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
    check_same_system(names, rows.names, rows.place.name)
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
