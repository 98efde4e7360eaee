"""Cutting files into shards, and reading one of them."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sdefit.compute.progress import announce
from sdefit.data.experiment import Experiment, Names
from sdefit.data.shards import Shard
from sdefit.data.tables.assembly import assemble
from sdefit.data.tables.extraction import extract
from sdefit.data.tables.frames import count_rows
from sdefit.data.tables.loading import check_has_rows, choose_clock, on_clock
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.rows import Rows
from sdefit.data.tables.sources import explaining, is_parquet, list_sources, open_table, source_labels
from sdefit.data.tables.timestamps import Clock

_GLANCE = 1024  # rows


@dataclass(frozen=True)
class _Piece:
    """A file or, with `span`, some rows of one that has `total`. Neighbours have one row in common."""

    file: Path
    label: str
    options: Options
    span: range | None = None
    total: int = 0
    first_step: int = 0

    def rows(self) -> Rows:
        with explaining(self.file):
            table = open_table(self.file, self.label, self.options, self.span)
            return extract(table, self.label, self.options, self.first_step)

    def glance(self) -> Rows:
        """The first rows, where that is cheaper than all of them."""
        rows = replace(self, span=(self.span or range(_GLANCE))[:_GLANCE]).rows()
        return rows if len(rows) else self.rows()

    def describe(self) -> str:
        return self.label + (f", rows {self.span.start + 1:,} to {self.span.stop:,}" if self.span else "")


def scan_files(source: Any, options: Options, shard_rows: int) -> list[Shard]:
    files = list_sources(source)
    if not all(isinstance(file, Path) for file in files):
        raise ValueError("scan takes files; for a dataframe, which is in memory already, use sdefit.read")
    if options.snapshots:
        raise ValueError(f"only tracked paths can be streamed; for {option('snapshots')}, use sdefit.read")
    if shard_rows < 1:
        raise ValueError(f"shard_rows must be at least 1, not {shard_rows}")
    pieces = []
    for i, (file, label) in enumerate(zip(files, source_labels(files), strict=True)):
        announce("scanning", i / len(files))
        pieces += _cut(_Piece(file.absolute(), label, options), shard_rows)
    sample = pieces[0].glance()
    check_has_rows(replace(sample, state=sample.state[:, :0]))
    clock = choose_clock([sample], options)
    if clock and not options.like:
        clock = replace(clock, origin=min(_earliest(piece, clock) for piece in pieces))
    return [Shard(piece.describe(), partial(_load, piece, clock, sample.names)) for piece in pieces]


def parquet_rows(files: list[Path]) -> int:
    """How many rows the Parquet files among `files` have in all."""
    total = 0
    for file in filter(is_parquet, files):
        with explaining(file):
            total += count_rows(file)
    return total


def _load(piece: _Piece, clock: Clock | None, names: Names) -> list[Experiment]:
    rows = on_clock(piece.rows(), clock, names, piece.options)
    if piece.span is None:
        check_has_rows(rows)
    elif len(rows) > 1:
        _check_order(rows)
        # A shared row with no step on this side of the cut belongs to the neighbour alone.
        starts = rows.path_starts()
        skip_first = piece.span.start > 0 and starts[1]
        skip_last = piece.span.stop < piece.total and starts[-1]
        rows = rows.take(slice(int(skip_first), len(rows) - int(skip_last)))
    return assemble(rows, piece.options) if len(rows) else []


def _cut(whole: _Piece, size: int) -> list[_Piece]:
    total = parquet_rows([whole.file])
    cuts = [0]
    for start in range(size, total - max(size // 2, 1), size):
        cuts += _complete_row(whole, range(start, min(start + size, total - 1)))
    if len(cuts) == 1:
        return [whole]
    pieces = [replace(whole, span=range(a, b + 1), total=total) for a, b in pairwise([*cuts, total - 1])]
    options = whole.options
    if options.dt is not None:
        for i in range(1, len(pieces)):
            one_path = options.path is None and options.experiment is None
            step = cuts[i] if one_path else round(pieces[i - 1].rows().time[-1] / options.dt)
            pieces[i] = replace(pieces[i], first_step=step)
    return pieces


def _complete_row(whole: _Piece, span: range) -> list[int]:
    """A row in `span` to cut at, if any: one whose control is logged, and its state too if possible."""
    for window in (span[:_GLANCE], span):
        rows = replace(whole, span=window).rows()
        usable = ~np.isnan(rows.control).any(1)
        if usable.any():
            known = np.where(usable, (~np.isnan(rows.state)).sum(1), -1)
            return [span.start + int(rows.index[np.argmax(known)])]
    return []


def _earliest(piece: _Piece, clock: Clock) -> int:
    rows = replace(piece, options=replace(piece.options, state=(), control=())).rows()
    return int(rows.time.min()) if len(rows) and rows.zoned is not None else clock.origin


def _check_order(rows: Rows) -> None:
    first = np.flatnonzero(rows.path_starts())
    _, distinct = np.unique(rows.take(first).path_keys(), return_index=True)
    if (wrong := np.concatenate([np.delete(first, distinct), rows.steps_back()])).size:
        raise rows.place.error(
            rows.index[wrong.min()],
            rows.names.time,
            "the row is out of order. A file is streamed only if each path's rows are together and in order "
            f"of time: check {option('path')} and {option('experiment')}, sort the file, or load it whole "
            "with sdefit.read (--no-stream)",
        )
