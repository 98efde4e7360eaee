"""Excel and OpenDocument workbooks."""

from collections.abc import Sequence
from pathlib import Path

import fastexcel
import polars as pl

from sdefit.data.tables.header import HEAD_ROWS, find_header
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Place, Table


def open_workbook(file: Path, options: Options) -> Table:
    try:
        return _open(fastexcel.read_excel(file), file, options)
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{file} cannot be read as a workbook ({cause}); save it again, or as CSV") from None


def _open(book: fastexcel.ExcelReader, file: Path, options: Options) -> Table:
    listing = ", ".join(map(repr, book.sheet_names))
    if options.sheet not in (None, *book.sheet_names):
        raise ValueError(f"{file} has no sheet {options.sheet!r} for {option('sheet')}; it has {listing}")
    sheets = {
        name: book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        for name in ([options.sheet] if options.sheet else book.sheet_names)
    }
    headers = {
        name: find_header(cells.head(HEAD_ROWS).fill_null("").rows(), options)
        for name, cells in sheets.items()
    }
    ranks = {name: (header.matches, bool(header.titles)) for name, header in headers.items()}
    name, *rivals = (name for name in ranks if ranks[name] == max(ranks.values()))
    if rivals:
        raise ValueError(f"{file} has the sheets {listing}; choose one with {option('sheet')}")
    first = headers[name].first_row
    texts = sheets[name][first:]
    numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()[first:]

    def fetch(positions: Sequence[int], limit: int | None) -> list[pl.Series]:
        return [_exact(texts.to_series(i), numbers.to_series(i))[:limit] for i in positions]

    return Table(
        Place(str(file), lambda row: f"sheet {name!r}, row {first + row + 1}"), headers[name].titles, fetch
    )


def _exact(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Cells as text. The workbook's own text for a number is rounded, so the number replaces it."""
    shown = text.cast(pl.Float64, strict=False)
    rounded = (shown != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(rounded, text)
