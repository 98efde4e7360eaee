"""Finding the header among a sheet's first rows, below any title."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from sdefit.data.tables.options import Options

Row: TypeAlias = Sequence[str]

HEAD_ROWS = 200
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!")
MISSING = ("", "na", "n/a", "<na>", "nan", "nat", "null", "none", *_SPREADSHEET_ERRORS)

_MOST_CAPTIONS = 3  # rows of units and other names, below the header
_VALUE = re.compile(r"[-+−.]*\d(?!/[^\d])|(?:true|false|[-+]?inf)$", re.IGNORECASE)  # 1/s is a unit
_NUMBER_OR_DATE = re.compile(r"[-+−]?[.,]?\d[-+\d.,:/ TZeE]*")


@dataclass(frozen=True)
class Header:
    """The column titles ("" where there is none), the first row of data, and how many names were found."""

    titles: list[str]
    first_row: int
    matches: int = 0


def folded(name: str) -> str:
    """A name without the differences that a person would not count, nor the mark of text or of a comment."""
    return re.sub(r"^['#] ?(?=.)", "", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))


def find_header(rows: Sequence[Row], options: Options) -> Header:
    """The row that has most of the wanted names, or else the fullest row above the numbers, if any."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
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
    at = max(candidates, key=lambda i: (scores[i], sum(map(bool, rows[i]))))
    values = {item for i in data if i > at for item in enumerate(rows[i])}
    captions = takewhile(lambda row: _is_caption(row, values), rows[at + 1 :][:_MOST_CAPTIONS])
    return Header(list(rows[at]), at + 1 + len(list(captions)), matches)


def is_data(row: Row) -> bool:
    if any(_NUMBER_OR_DATE.fullmatch(cell.strip()) for cell in row):
        return True
    return any(row) and all(cell.lower() in MISSING for cell in row)


def _is_caption(row: Row, values: set[tuple[int, str]]) -> bool:
    """Whether no cell is a value, nor a word that its column has in the data too, such as a path's name."""
    return (
        len(row) > 1
        and any(row)
        and not any(
            _VALUE.match(cell) or cell.lower() in MISSING or (cell[0].isalpha() and (i, cell) in values)
            for i, cell in enumerate(row)
            if cell
        )
    )
