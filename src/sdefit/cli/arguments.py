"""The options that several commands share."""

import csv
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter, validators

from sdefit.data.controls import Hold
from sdefit.data.experiment import Experiment, Names
from sdefit.data.reading import read

ModelFile: TypeAlias = Annotated[Path, Parameter(help="A file written by `sdefit fit`.")]
Output: TypeAlias = Annotated[Path, Parameter(name=("--output", "-o"))]
OptionalOutput: TypeAlias = Annotated[Path | None, Parameter(name=("--output", "-o"))]
Count: TypeAlias = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Seed: TypeAlias = Annotated[int, Parameter(validator=validators.Number(gte=0))]
Values: TypeAlias = Annotated[str | None, Parameter(allow_leading_hyphen=True)]  # may start with a minus
Bounds: TypeAlias = Annotated[
    Values,
    Parameter(help="LOW:HIGH for all controls, or for each, as in -1:1,0:5. By default the data's range."),
]
ControlTimes: TypeAlias = Annotated[
    Values, Parameter(help="START:STOP:STEP, or a list. The control is held between them.")
]
ControlOutput: TypeAlias = Annotated[
    OptionalOutput,
    Parameter(help="A .csv, .tsv or .parquet file for the control, which `sdefit simulate --control` reads."),
]

_COLUMNS = Parameter(group="Columns")
_FILES = Parameter(group="File format")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read tables, for a command that has another use for `--control`.

    Parameters
    ----------
    time
        The column of times: numbers or timestamps.
    state
        The state's columns, as in x,y.
    path
        The column that tells tracked individuals apart.
    experiment
        The column that tells experiments apart within a file.
    snapshots
        Each row is another individual; nothing is tracked.
    dt
        The time between a path's rows, where there is no time column.
    hold
        Whether a logged control acts until the next row, or is interpolated.
    time_unit
        What timestamps are counted in: milliseconds, seconds, minutes, hours or days.
    time_format
        The pattern of timestamps that are not ISO, as in '%d/%m/%Y %H:%M'.
    header
        A name for every column, where the file has none.
    decimal
        The decimal mark, where the numbers do not show it.
    encoding
        The encoding of text files, if not UTF-8.
    sheet
        The sheet of a workbook.
    """

    time: Annotated[str | None, _COLUMNS] = None
    state: Annotated[str | None, _COLUMNS] = None
    path: Annotated[str | None, _COLUMNS] = None
    experiment: Annotated[str | None, _COLUMNS] = None
    snapshots: Annotated[bool, _COLUMNS] = False
    dt: Annotated[float | None, _COLUMNS] = None
    hold: Annotated[Hold, _COLUMNS] = "previous"
    time_unit: Annotated[str | None, _FILES] = None
    time_format: Annotated[str | None, _FILES] = None
    header: Annotated[str | None, _FILES] = None
    decimal: Annotated[str | None, _FILES] = None
    encoding: Annotated[str | None, _FILES] = None
    sheet: Annotated[str | None, _FILES] = None

    def keywords(self) -> dict[str, Any]:
        """The keyword arguments of `sdefit.read` and `sdefit.scan`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given | {name: _split(given[name]) for name in ("state", "control", "header") if name in given}

    def read(self, files: Path | list[Path], like: Names | None = None) -> list[Experiment]:
        return read(files, like=like, **self.keywords())


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Columns(Layout):
    """How to read tables.

    Parameters
    ----------
    control
        The control's columns, as in u,v.
    """

    control: Annotated[str | None, _COLUMNS] = None


NO_LAYOUT = Layout()
NO_COLUMNS = Columns()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Start:
    """Where the paths start, for a command that simulates.

    Parameters
    ----------
    x0
        The initial state, as in 0,1.5; or a table, to start from its observations.
    history
        In place of --x0: a log to go on from. It gives the hidden states, and the control before a delay.
    select
        Which value of the --experiment column to take.
    seed
        The same seed gives the same result.
    """

    x0: Annotated[str | None, Parameter(name="--x0", allow_leading_hyphen=True)] = None
    history: Path | None = None
    select: Values = None
    seed: Seed = 0
    layout: Layout = NO_LAYOUT


NO_START = Start()


def _split(text: str) -> list[str]:
    """The items of a comma-separated list. Double quotes protect a comma."""
    return [item.strip() for item in next(csv.reader([text], skipinitialspace=True), [])]
