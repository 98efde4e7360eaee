"""Text files: CSV, TSV, and columns set apart by semicolons, bars or spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from sdefit.data.tables.header import HEAD_ROWS, Header, find_header, is_data
from sdefit.data.tables.options import Options, option
from sdefit.data.tables.table import Place, Table

_SEPARATORS = "\t;,| "  # commas come late: beside tabs or semicolons they are decimal marks
_NOT_A_ROW = r"(?: *|# [^\n]*)"


def open_delimited(file: Path, options: Options) -> Table:
    text = _text(file, options)
    head = text[: 1 << 21].split("\n", HEAD_ROWS)[:HEAD_ROWS]
    separator, header = _layout(head, options)
    width = len(header.titles)
    data = _body(text, sum(len(line) + 1 for line in head[: header.first_row]), separator, width).encode()
    place = Place(str(file), partial(_describe_row, file, options, separator, header))
    if data.count(b'"') % 2:  # every row after it would become part of one cell
        line = max(i for i, line in enumerate(text.split("\n"), 1) if line.count('"') % 2)
        raise ValueError(
            f'{file}, line {line}: a quote is not closed; remove it, or write it as "" in quotes'
        )

    def fetch(positions: Sequence[int], limit: int | None) -> list[pl.Series]:
        schema = {str(i): pl.String for i in range(width + 1)}
        frame = pl.scan_csv(
            data,
            has_header=False,
            separator=separator,
            schema=schema,
            n_rows=limit,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
        *columns, surplus = frame.select(str(i) for i in (*positions, width)).collect()
        if (rows := (surplus.str.strip_chars() != "").arg_true()).len():
            raise ValueError(
                f"{file}, {place.describe_row(rows[0])}: there are more cells than the {width} columns; "
                f"put quotes around any value that contains {separator!r}"
            )
        return columns

    return Table(place, header.titles, fetch)


def _text(file: Path, options: Options) -> str:
    try:
        text = file.read_bytes().decode(options.encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{file} cannot be read as {options.encoding or 'UTF-8'} text ({error}); save it as UTF-8, "
            f"or give its {option('encoding')}, such as cp1252 or utf-16"
        ) from None
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text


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


def _layout(head: list[str], options: Options) -> tuple[str, Header]:
    """The separator that reveals the wanted names, or else the first that finds numbers in most lines."""
    layouts = []
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in head]
        splits = 2 * sum(len(row) > 1 and is_data(row) for row in rows) >= sum(map(any, rows))
        header = find_header(rows, options)
        layouts.append(((header.matches, splits), separator, header))
    _, separator, header = max(layouts, key=lambda layout: layout[0])
    return separator, header


def _cells(line: str, separator: str) -> list[str]:
    line = line.removeprefix("# ")  # as NumPy writes a header
    line = " ".join(line.split()) if separator == " " else line
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def _describe_row(file: Path, options: Options, separator: str, header: Header, row: int) -> str:
    """A row's line number, found by reading the file again: only an error needs it."""
    current = 0

    def lines() -> Iterator[str]:
        nonlocal current
        numbered = enumerate(io.StringIO(_text(file, options)), 1)
        for number, line in islice(numbered, header.first_row, None):
            if len(header.titles) == 1 or not re.fullmatch(f"{_NOT_A_ROW}\n?", line):
                current = number
                yield line

    next(islice(csv.reader(lines(), delimiter=separator), row, None), None)
    return f"line {current}"
