"""Tables with typed columns: Parquet files, and the dataframes of any library."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import narwhals as nw
import polars as pl

from sdefit.data.tables.table import Place, Table


def _scan(file: Path) -> pl.LazyFrame:
    return pl.scan_parquet(file.absolute(), glob=False, hive_partitioning=False)


def count_rows(file: Path) -> int:
    """The length of a Parquet file, from its footer."""
    return int(_scan(file).select(pl.len()).collect().item())


def open_parquet(file: Path, rows: range | None = None) -> Table:
    frame = _scan(file) if rows is None else _scan(file).slice(rows.start, len(rows))
    first = 1 + (rows.start if rows else 0)
    return _lazy_table(Place(str(file), lambda row: f"row {first + row}"), frame)


def open_dataframe(source: Any, name: str) -> Table:
    place = Place(name, lambda row: f"row {row} (counting from 0)")
    if isinstance(source, Mapping):
        source = pl.DataFrame({str(title): values for title, values in source.items()}, strict=False)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _lazy_table(place, source.lazy())
    frame = nw.from_native(source, pass_through=True)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    if not isinstance(frame, nw.DataFrame):
        raise ValueError(
            f"source must be the path of a file or a folder, a dataframe, or a list of them, not a "
            f"{type(source).__name__}; for arrays, use Experiment.from_paths"
        )
    columns = list(frame.iter_columns())
    titles = [str(column.name).strip() for column in columns]
    index = nw.maybe_get_index(frame)
    for level, title in enumerate([] if index is None else index.names):
        assert index is not None
        values = nw.from_native(index.get_level_values(level).to_series(), series_only=True)
        if title not in titles and (title is not None or values.dtype == nw.Datetime):
            columns.append(values)
            titles.append("" if title is None else str(title))

    def fetch(positions: Sequence[int], limit: int | None) -> list[pl.Series]:
        return [_to_polars(columns[i].head(limit or len(frame))) for i in positions]

    return Table(place, titles, fetch)


def _lazy_table(place: Place, frame: pl.LazyFrame) -> Table:
    def fetch(positions: Sequence[int], limit: int | None) -> list[pl.Series]:
        return frame.select(pl.nth(list(positions))).slice(0, limit).collect().get_columns()

    return Table(place, [name.strip() for name in frame.collect_schema().names()], fetch)


def _to_polars(column: Any) -> pl.Series:
    """By way of NumPy, since the direct conversion needs PyArrow."""
    if column.dtype == nw.Datetime and column.dtype.time_zone:
        utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _to_polars(utc).dt.replace_time_zone("UTC")
    if column.dtype in (nw.Datetime, nw.Duration):
        values = column.to_numpy()
        unit = "ns" if column.dtype.time_unit == "ns" else "us"  # Polars has no unit of seconds
        return pl.Series(values.astype(f"{values.dtype.kind}8[{unit}]"))
    if column.dtype.is_float() or (column.dtype.is_numeric() and not column.null_count()):
        return pl.Series(column.to_numpy())
    # Integers with gaps come this way too: as floats, long identifiers would run together.
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return pl.Series([None if missing else str(cell) for cell, missing in cells], dtype=pl.String)
