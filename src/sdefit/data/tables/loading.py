"""Reading whole tables into memory."""

from dataclasses import replace
from typing import Any

import numpy as np

from sdefit.arrays import Array
from sdefit.data.controls import Control
from sdefit.data.experiment import Experiment
from sdefit.data.tables.assembly import assemble, each_run
from sdefit.data.tables.logged import shared_control
from sdefit.data.tables.options import Options
from sdefit.data.tables.rows import Rows, choose_clock, extract, on_clock
from sdefit.data.tables.sources import explaining, list_sources, open_table, source_labels
from sdefit.progress import announce


def read_experiments(source: Any, options: Options) -> list[Experiment]:
    return [run for rows in _read_rows(source, options) for run in assemble(rows, options)]


def read_controls(source: Any, options: Options) -> dict[str, tuple[Control, Array]]:
    """For each experiment's label, its control and the times of its rows. No state column is needed."""
    tables = _read_rows(source, replace(options, state=(), path=None))
    return {
        part.labels[part.run[0]]: (shared_control(part, options.hold), np.unique(part.time))
        for rows in tables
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
