"""From a column's cells to numbers, times or group labels. A cell that is none of these is an error."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from sdefit.compute.arrays import Array
from sdefit.data.tables.header import MISSING
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Place
from sdefit.data.tables.timestamps import holds_timestamps, parse_timestamps

_WITH_COMMA = r"^\s*[-+−]?\d*,\d+(?:[eE][-+]?\d+)?\s*$"
_MAYBE_THOUSANDS = r"^\s*[-+−]?[1-9]\d{0,2},\d{3}\s*$"


def uses_decimal_commas(columns: Iterable[pl.Series], options: Options) -> bool:
    """Only a number such as 0,5 shows it: 1,234 could have a thousands separator."""
    if options.decimal:
        return options.decimal == ","
    heads = [column.head(10_000) for column in columns if column.dtype == pl.String]
    return any(
        (head.str.contains(_WITH_COMMA) & ~head.str.contains(_MAYBE_THOUSANDS)).any() for head in heads
    )


def tidy(column: pl.Series) -> pl.Series:
    """Text without surrounding spaces, and null for each way of writing that there is no value."""
    text = column.cast(pl.String).str.strip_chars(' \t\u00a0"')
    return (
        pl.select(pl.when(~text.str.to_lowercase().is_in(MISSING)).then(text)).to_series().alias(column.name)
    )


def numbers(column: pl.Series, place: Place, commas: bool, remedy: str = "") -> Array:
    """Floats, with NaN for empty cells. Durations are in seconds."""
    if column.dtype == pl.Duration:
        column = column.dt.total_seconds(fractional=True)
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        column = _parse(column.cast(pl.String), place, commas, remedy)
    elif not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
        raise ValueError(f"{place.name}, column {column.name!r}: it holds {column.dtype}, not numbers")
    values = column.cast(pl.Float64).to_numpy()
    if (infinite := np.flatnonzero(np.isinf(values))).size:
        problem = "the value is infinite; leave the cell empty if it was not observed"
        raise place.error(infinite[0], column.name, problem)
    return values


def _parse(column: pl.Series, place: Place, commas: bool, remedy: str) -> pl.Series:
    if not commas and (parsed := column.cast(pl.Float64, strict=False)).null_count() == column.null_count():
        return parsed
    text = tidy(column)
    plain = text.str.to_lowercase().str.replace_many({"−": "-", "true": "1", "false": "0"})
    if commas:  # a point would then separate thousands, or be a mistake
        plain = plain.str.replace_many({",": ".", ".": "?"})
    parsed = plain.cast(pl.Float64, strict=False)
    if not (bad := (parsed.is_null() & text.is_not_null()).arg_true()).len():
        return parsed
    cell = text[bad[0]]
    if commas and "." in cell:
        remedy = "other cells have a decimal comma; use one decimal mark, and no thousands separators"
    elif "," in cell:
        remedy = (
            f"remove thousands separators, or give ',' for {option('decimal')} if that is the decimal mark"
        )
    remedy = remedy or "correct it, or leave the cell empty if it was not observed"
    raise place.error(bad[0], column.name, f"{cell[:60]!r} is not a number; {remedy}")


def times(column: pl.Series, place: Place, commas: bool, options: Options) -> pl.Series:
    """Floats, or datetimes; null for empty cells."""
    remedy = (
        "write timestamps as in 2024-01-31 13:30:00, all with a time zone or all without, "
        f"or give their pattern with {option('time_format')}, such as '%d/%m/%Y %H:%M' or '%H:%M:%S'"
    )
    if not (options.time_format or holds_timestamps(column)):
        column = column.cast(pl.String) if column.dtype == pl.Time else column
        return pl.Series(numbers(column, place, commas, f"correct it, or {remedy}"), nan_to_null=True)
    column = tidy(column) if column.dtype == pl.String else column
    parsed = parse_timestamps(column, options.time_format)
    if (bad := (parsed.is_null() & column.is_not_null()).arg_true()).len():
        if options.time_format:
            remedy = f"{option('time_format')} is {options.time_format!r}"
            remedy += ", where %Y is a year of four digits and %y one of two" * ("%Y" in options.time_format)
        raise place.error(bad[0], column.name, f"{str(column[bad[0]])[:60]!r} is not a timestamp; {remedy}")
    return parsed


def groups(column: pl.Series) -> tuple[Array, list[str]]:
    """A code for each row (−1 if empty) and a label for each code, in an order that ignores the rows'."""
    column = column if column.dtype.is_numeric() else column.cast(pl.String)
    cells = column.drop_nulls().unique()
    labels = cells.cast(pl.String).str.strip_chars()
    # "NA" may be a name among names, but not among numbers. "none" is one for the untreated group.
    numbered = tidy(labels).drop_nulls().cast(pl.Float64, strict=False)
    among_numbers = numbered.len() > 0 and not numbered.has_nulls()
    labels = labels.replace(["", "NaN", "NA", "N/A", "#N/A"] if among_numbers else ["", "NaN"], None)
    ordered = labels.drop_nulls().unique().sort()
    ordered = pl.select(
        pl.lit(ordered).sort_by(ordered.cast(pl.Float64, strict=False), maintain_order=True)
    ).to_series()
    if not ordered.len():
        return np.full(len(column), -1), []
    codes = labels.replace_strict(ordered, pl.Series(np.arange(len(ordered))), default=-1)
    return column.replace_strict(cells, codes, default=-1).to_numpy(), ordered.to_list()
