"""Finding the header among a sheet's first rows, below any title."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sdefit.data.tables.options import Options

Row: TypeAlias = Sequence[str]

HEAD_ROWS = 200
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")

_NUMBER_OR_DATE = re.compile(r"[-+−]?[.,]?\d[-+\d.,:/ TZeE]*")


@dataclass(frozen=True)
class Header:
    """The column titles ("" where there is none), the first row of data, and how many names were found."""

    titles: list[str]
    first_row: int
    matches: int = 0


def folded(name: str) -> str:
    """A name without the differences that a person would not count, nor a spreadsheet's text mark."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removeprefix("'")


def find_header(rows: Sequence[Row], options: Options) -> Header:
    """The row that has most of the wanted names, or else the fullest row above the numbers, if any."""
    rows = [[cell.strip() for cell in row] for row in rows]
    data = [i for i, row in enumerate(rows) if is_data(row)]
    # Notes above the header may hold numbers too, but they are narrower than the table.
    width = len(rows[data[len(data) // 2]]) if data else 0
    start = next((i for i in data if len(rows[i]) >= width), len(rows))
    wanted = {folded(column) for column in options.columns if isinstance(column, str) and column}
    # A header may itself be numbers, but a later row of data that happens to match is not one.
    candidates = sorted(set(range(len(rows))).difference(i for i in data if i > start))
    scores = {i: len(wanted.intersection(map(folded, rows[i]))) for i in candidates}
    matches = max(scores.values(), default=0)
    if not matches:
        candidates = [i for i in range(start) if len(rows[i]) >= width - 1 and any(rows[i]) and i not in data]
    if not candidates:
        return Header([""] * width, data[0] if data else start)
    at = max(candidates, key=lambda i: (scores[i], _filled(rows[i])))
    has_units = at + 1 < len(rows) and _filled(rows[at + 1]) > 1 and _is_units(rows[at + 1])
    return Header(list(rows[at]), at + 1 + has_units, matches)


def is_data(row: Row) -> bool:
    if any(_NUMBER_OR_DATE.fullmatch(cell.strip()) for cell in row):
        return True
    return any(row) and all(cell.lower() in MISSING for cell in row)


def _is_units(row: Row) -> bool:
    return not any(re.match(r"[-+−.]*\d(?!/[^\d])", cell) or cell.lower() in MISSING[1:] for cell in row)


def _filled(row: Row) -> int:
    return sum(map(bool, row))
