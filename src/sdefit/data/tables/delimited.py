"""Text files: CSV, TSV, and columns set apart by semicolons, bars or spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from sdefit.data.tables.header import HEAD_ROWS, find_header, is_data
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Place, Table

_SEPARATORS = "\t;,| "  # commas come late: beside tabs or semicolons they are decimal marks
_NOT_A_ROW = r"(?: *|# [^\n]*)"


@dataclass(frozen=True)
class _Dialect:
    """How a file reads with one separator. `first_line` counts from 0, and the highest `merit` is right."""

    separator: str
    titles: list[str]
    first_line: int
    merit: tuple[int, bool]


def open_delimited(file: Path, options: Options) -> Table:
    text = _text(file, options)
    head = text[: 1 << 21].split("\n", HEAD_ROWS)[:HEAD_ROWS]
    dialect = max((_dialect(head, mark, options) for mark in _SEPARATORS), key=lambda found: found.merit)
    separator, width = dialect.separator, len(dialect.titles)
    data = _body(text, sum(len(line) + 1 for line in head[: dialect.first_line]), separator, width).encode()
    place = Place(str(file), partial(_describe_row, file, options, dialect))
    # Where no cell starts with a quote, any others are text, such as inches.
    quoted = b'"' in data and (data[:1] == b'"' or b'\n"' in data or f'{separator}"'.encode() in data)
    if quoted and data.count(b'"') % 2:  # every row after it would become part of one cell
        line = max(i for i, line in enumerate(text.split("\n"), 1) if line.count('"') % 2)
        raise ValueError(
            f'{file}, line {line}: a quote is not closed; remove it, or write it as "" in quotes'
        )

    def fetch(positions: Sequence[int], limit: int | None) -> list[pl.Series]:
        frame = pl.scan_csv(
            data,
            has_header=False,
            separator=separator,
            quote_char='"' if quoted else None,
            schema={str(i): pl.String for i in range(width + 1)},
            n_rows=limit,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
        # Between spaces an empty cell leaves no trace, so the cells after it would change columns.
        short = pl.col(str(width - 1)).is_null() if separator == " " else pl.lit(False)
        long = pl.col(str(width)).str.strip_chars() != ""
        cells = frame.select(*map(str, positions), short=short, long=long).collect()
        for misfit, amount, remedy in (
            ("long", "more", f"give each column a title, and quote any value that contains {separator!r}"),
            ("short", "fewer", "write NaN for an empty cell, and quote any title that contains a space"),
        ):
            if (rows := cells[misfit].arg_true()).len():
                raise ValueError(
                    f"{file}, {place.describe_row(rows[0])}: there are {amount} cells than the header's "
                    f"{width}; {remedy}"
                )
        return cells.drop("short", "long").get_columns()

    return Table(place, dialect.titles, fetch)


def _text(file: Path, options: Options) -> str:
    try:
        text = file.read_bytes().decode(options.encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{file} cannot be read as {options.encoding or 'UTF-8'} text ({error}); save it as "
            f"uncompressed CSV in UTF-8, or give its {option('encoding')}, such as cp1252 or utf-16"
        ) from None
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text


def _dialect(head: list[str], separator: str, options: Options) -> _Dialect:
    """The best separator reveals most of the wanted names, and then finds numbers in most lines."""
    lines = (re.sub(r"^# |^#(?=\w)", "", line) for line in head)  # a header may be written as a comment
    if separator == " ":
        lines = (" ".join(line.removeprefix("% ").split()) for line in lines)
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, first_lines = [], [0]
    with suppress(csv.Error):  # a cell of enormous length ends the search
        for row in reader:
            rows.append(row)
            first_lines.append(reader.line_num)
    header = find_header(rows, options)
    splits = 2 * sum(len(row) > 1 and is_data(row) for row in rows) >= sum(map(any, rows))
    # A single column with decimal commas looks like two, unless its header or the caller says otherwise.
    one_title = header.matches > 0 and len(header.titles) == 1
    decimal_mark = separator == options.decimal and not any('"' in line for line in head)
    merit = (header.matches, splits and not one_title and not decimal_mark)
    return _Dialect(separator, header.titles, first_lines[header.first_row], merit)


def _body(text: str, start: int, separator: str, width: int) -> str:
    """The rows from `start`, without blank lines, comments, or the empty rows that end a spreadsheet."""
    if width > 1 and (blank := re.compile(f"(?:{_NOT_A_ROW}\n)+").match(text, start)):
        start = blank.end()
    end = len(text)
    while end > start and text[end - 1] in f"\n {separator}":
        end -= 1
    body = text[start:end]
    if width > 1:  # with one column, an empty line is an empty cell
        body = re.sub(f"\n{_NOT_A_ROW}$", "", body, flags=re.MULTILINE)
    if separator == " ":
        body = re.sub(r"[ \t]+", " ", re.sub(r"(?m)^[ \t]+", "", body))
    return body


def _describe_row(file: Path, options: Options, dialect: _Dialect, row: int) -> str:
    """A row's line number, found by reading the file again: only an error needs it."""
    current = 0

    def lines() -> Iterator[str]:
        nonlocal current
        numbered = enumerate(io.StringIO(_text(file, options)), 1)
        for number, line in islice(numbered, dialect.first_line, None):
            if len(dialect.titles) == 1 or not re.fullmatch(f"{_NOT_A_ROW}\n?", line):
                current = number
                yield line

    next(islice(csv.reader(lines(), delimiter=dialect.separator), row, None), None)
    return f"line {current}"
