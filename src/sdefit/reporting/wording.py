"""Lists and numbers as they stand in a sentence or a label."""

import math
from collections.abc import Iterable

from sdefit.data.domain import Domain
from sdefit.data.experiment import Names


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def rounded(value: float, spread: float = math.inf) -> str:
    """Three digits, as 1460 rather than 1.46e+03, and more if values differ by only about `spread`."""
    digits = 3 + int(math.log10(1 + abs(value) / spread))
    return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"


def input_range(domain: Domain, index: int) -> str:
    return " to ".join(rounded(end[index], domain.scale[index]) for end in (domain.low, domain.high))


def duration(value: float, names: Names) -> str:
    """A length of time in words."""
    number, unit = rounded(value), names.time_unit or ""
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}".strip()
