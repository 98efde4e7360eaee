"""Timestamps, and the clock that turns them into a model's time and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Names
from sdefit.data.tables.options import MICROSECONDS, option

_ISO_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y-%m-%d")
_ZONE = r":\d\d(?:\.\d+)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_EPOCH = datetime(1970, 1, 1)
_NO_DATE = ("0001-01-01", "1899-12-31")  # the day that Polars, or a workbook, gives to a time without one


def holds_timestamps(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return column.dtype in (pl.Datetime, pl.Date)
    return bool(column.head(20).str.contains(r"^\s*\d{4}[-/]\d\d?[-/]\d").any())


def lack_dates(stamps: Array) -> bool:
    """Whether microseconds since 1970 were read from times of day."""
    return bool(stamps.size) and str(np.datetime64(int(stamps.max()), "us")).startswith(_NO_DATE)


def parse_timestamps(column: pl.Series, pattern: str | None = None) -> pl.Series:
    """Datetimes, in UTC if the first has a zone. A cell that is written differently becomes null."""
    if column.dtype in (pl.Datetime, pl.Date):
        return column.cast(pl.Datetime("us", "UTC" if getattr(column.dtype, "time_zone", None) else None))
    text = column.cast(pl.String).str.strip_chars()
    parsed = _by_pattern(text, pattern) if pattern else _as_iso(text)
    if pattern and "%Y" not in pattern:
        return parsed
    # Polars takes any digits for %Y, and 01-02-03 could be any of three days.
    return pl.select(pl.when(parsed.dt.year() >= 1000).then(parsed)).to_series()


def _as_iso(text: pl.Series) -> pl.Series:
    patterns = list(_ISO_FORMATS)
    text = text.str.replace_many({"/": "-", ",": "."}).str.replace(" ", "T", literal=True)
    if text.drop_nulls().head(1).str.contains(_ZONE).any():
        text = text.str.replace_many({" ": "", "UTC": "Z"})
        patterns = [f"{pattern}%#z" for pattern in patterns[:2]]
    parsed = text.str.to_datetime(patterns[0], time_unit="us", strict=False)
    for other in patterns[1:]:
        if parsed.null_count() > text.null_count():
            parsed = parsed.fill_null(text.str.to_datetime(other, time_unit="us", strict=False))
    return parsed


def _by_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """As Python reads `pattern`. To Polars, %f is a count of nanoseconds and %Z is text to skip."""
    unusable = f"{option('time_format')} {pattern!r} cannot be used"
    if ",%f" in pattern:
        text, pattern = text.str.replace_all(",", "."), pattern.replace(",", ".")
    pattern = pattern.replace(".%f", "%.f")
    if "%f" in pattern:
        raise ValueError(f"{unusable}: put a decimal mark before %f, or write %3f for three digits")
    if "%Z" in pattern:
        raise ValueError(f"{unusable}: write the zone's own name in place of %Z, or %z for an offset")
    try:
        return text.str.to_datetime(pattern, time_unit="us", strict=False)
    except pl.exceptions.ComputeError as error:
        raise ValueError(f"{unusable}: {str(error).splitlines()[0]}") from None


@dataclass(frozen=True)
class Clock:
    """Time counted in `unit` from `origin`, which is in microseconds since 1970."""

    unit: str
    origin: int
    zoned: bool

    @classmethod
    def of(cls, names: Names) -> "Clock | None":
        if not (names.time_unit and names.time_origin):
            return None
        start = datetime.fromisoformat(names.time_origin)
        since_epoch = start - (_EPOCH.replace(tzinfo=UTC) if start.tzinfo else _EPOCH)
        return cls(names.time_unit, since_epoch // timedelta(microseconds=1), start.tzinfo is not None)

    @classmethod
    def around(cls, stamps: Sequence[Array], zoned: bool, unit: str | None) -> "Clock":
        """Start at the earliest stamp, and count in the longest unit that fits in a typical step."""
        if unit is None:
            steps = np.concatenate([np.diff(np.unique(part[:100_000])) for part in stamps])
            step = np.median(steps) if steps.size else 0
            fitting = [name for name, length in MICROSECONDS.items() if length <= 1.1 * step]
            unit = max(["seconds", *fitting], key=MICROSECONDS.__getitem__)
        return cls(unit, int(min(part.min() for part in stamps)), zoned)

    @property
    def origin_text(self) -> str:
        start = _EPOCH + timedelta(microseconds=self.origin)
        return start.replace(tzinfo=UTC if self.zoned else None).isoformat()

    def times(self, stamps: Array) -> Array:
        return np.asarray((stamps - self.origin) / MICROSECONDS[self.unit])

    def timestamps(self, times: Array) -> pl.Series:
        elapsed = times * MICROSECONDS[self.unit]
        if np.abs(elapsed).max() > 2e17:
            raise ValueError(f"the times, in {self.unit} from {self.origin_text}, go beyond the calendar")
        stamps = pl.Series(np.rint(elapsed).astype(np.int64) + self.origin)
        return stamps.cast(pl.Datetime("us", "UTC" if self.zoned else None))
