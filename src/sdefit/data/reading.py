"""`read` and `scan`. The table libraries are loaded on the first call."""

from collections.abc import Sequence
from typing import Any

from sdefit.data.controls import Hold
from sdefit.data.experiment import Experiment
from sdefit.data.shards import Shard
from sdefit.data.tables.options import Column, Options


def read(
    source: Any,
    *,
    time: Column | None = None,
    state: Column | Sequence[Column] | None = None,
    control: Column | Sequence[Column] | None = None,
    path: Column | None = None,
    experiment: Column | None = None,
    snapshots: bool = False,
    hold: Hold = "previous",
    dt: float | None = None,
    like: Any = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    header: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[Experiment]:
    """Experiments from tables that have one row for each observation, in any order.

    Parameters
    ----------
    source : a CSV, TSV, Parquet or Excel file, a folder of them, a dataframe, or a list of these
        Each table is an experiment of its own.
    time, state, control : column names, or positions counted from 0
        `time` holds numbers or timestamps. It may be left out if one column holds ISO timestamps.
    path : column that tells tracked individuals apart; without it, an experiment is one path
    experiment : column that tells apart the experiments within a table
    snapshots : bool
        Whether each row is another individual, so that nothing is tracked.
    hold : "previous" or "linear"
        Whether a logged control value acts until the next one, or is interpolated toward it.
    dt : float
        The time between a path's rows, where there is no time column.
    like : a learned model or an Experiment
        Supplies the column names, and the unit and origin of time, so that held-out data lines up.
    time_unit : "milliseconds", "seconds", "minutes", "hours" or "days"
        What timestamps are counted in. By default it suits the sampling interval.
    time_format : a `strftime` pattern, for timestamps that are not ISO
    header : a name for every column, where the file has none or has others
    decimal : "." or ",", where the numbers do not show it
    encoding : of text files; UTF-8 by default
    sheet : the name of a workbook's sheet, where several have the columns

    Returns
    -------
    list of Experiment
        Paths that share their times are in one, padded with NaN. Paths with times of their own are
        in separate ones, which have the same `label`.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    from sdefit.data.tables.loading import read_experiments

    return read_experiments(source, Options.checked(**options))


def scan(files: Any, *, shard_rows: int = 1_000_000, **options: Any) -> list[Shard]:
    """As `read`, for tracked paths that do not fit in memory: `fit` loads the shards one at a time.

    Parameters
    ----------
    files : a file, a folder, or a list of them
        Workers must find them at the same absolute paths.
    shard_rows : int
        Longer Parquet files are cut into shards of about this many rows, and must have each path's
        rows together and in order of time. Any other file is one shard.
    **options
        Those of `read`.
    """
    from sdefit.data.tables.streaming import scan_files

    return scan_files(files, Options.checked(**options), shard_rows)
