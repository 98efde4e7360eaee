"""Which tables the caller means, and which reader opens each."""

import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from sdefit.data.tables.delimited import open_delimited
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Table

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_FILES = (".csv", ".tsv", *PARQUET, *WORKBOOKS)


def list_sources(source: Any) -> list[Any]:
    """A `Path` for each file, with folders opened; dataframes stay as they are."""
    if isinstance(source, set | frozenset | Iterator) and not isinstance(source, io.IOBase):
        source = list(source)
        source = sorted(source) if all(isinstance(item, str | Path) for item in source) else source
    sources: list[Any] = []
    for item in source if isinstance(source, list | tuple) else [source]:
        sources += files_at(Path(item).expanduser()) if isinstance(item, str | os.PathLike) else [item]
    if not sources:
        raise ValueError("source is empty; give at least one file or dataframe")
    for file, count in Counter(item.resolve() for item in sources if isinstance(item, Path)).items():
        if count > 1:
            raise ValueError(f"{file} is given {count} times; list each file once")
    return sources


def files_at(path: Path) -> list[Path]:
    """A file itself, or the tables in a folder."""
    if not path.exists():
        raise ValueError(f"there is no file {path}; check the path")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.iterdir())
        if file.suffix.lower() in TABLE_FILES and not file.name.startswith((".", "~$"))
    ]
    if not files:
        raise ValueError(
            f"the folder {path} has no file that ends in {', '.join(TABLE_FILES)}; list the files"
        )
    return files


def source_labels(sources: list[Any]) -> list[str]:
    """A short name for each source that tells it from the others."""
    counts = Counter(item.name for item in sources if isinstance(item, Path))
    return [
        (item.name if counts[item.name] == 1 else str(item))
        if isinstance(item, Path)
        else f"dataframe {i + 1}" * (len(sources) > 1)
        for i, item in enumerate(sources)
    ]


def is_parquet(source: Any) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in PARQUET


@contextmanager
def explaining(source: Any) -> Iterator[None]:
    """Report what the table library cannot read as the user's error that it is."""
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        name = source if isinstance(source, Path) else "the dataframe"
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(f"{name} cannot be read as a table: {cause}") from None


def open_table(source: Any, label: str, options: Options, rows: range | None = None) -> Table:
    """`rows` selects part of a Parquet file."""
    # Each format's library is loaded only when a file needs it.
    if not isinstance(source, Path):
        from sdefit.data.tables.frames import open_dataframe

        table = open_dataframe(source, label or "the dataframe")
    elif is_parquet(source):
        from sdefit.data.tables.frames import open_parquet

        table = open_parquet(source, rows)
    elif source.suffix.lower() in WORKBOOKS:
        from sdefit.data.tables.excel import open_workbook

        table = open_workbook(source, options)
    else:
        table = open_delimited(source, options)
    if not table.titles:
        raise ValueError(f"{table.place.name} is empty; it needs a row for each observation")
    if not options.header:
        return table
    if len(options.header) != len(table.titles):
        raise ValueError(
            f"{option('header')} has {len(options.header)} names, but {table.place.name} has "
            f"{len(table.titles)} columns; name each column"
        )
    return replace(table, titles=list(options.header))
