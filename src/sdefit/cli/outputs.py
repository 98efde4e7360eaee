"""Checking where a command will write before it starts, and writing tables."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.files import replacing
from sdefit.compute.parallel import slices
from sdefit.compute.progress import announce
from sdefit.data.controls import OpenLoop, Sampled
from sdefit.data.experiment import Experiment, Names

if TYPE_CHECKING:
    import polars as pl

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_CHUNK_ROWS = 1_000_000


class _Rehearsed(Exception):
    """Ends a trial write before it replaces anything."""


def check_output(output: Path, inputs: Iterable[Path], suffixes: tuple[str, ...] = ()) -> None:
    """Refuse an output that cannot be written, lacks one of `suffixes`, or is read as one of the `inputs`."""
    from sdefit.data.tables.sources import files_at

    for file in chain.from_iterable(map(files_at, inputs)):
        if output.exists() and output.samefile(file):
            raise ValueError(f"--output {output} would overwrite the input {file}; choose another name")
    if suffixes and output.suffix.lower() not in suffixes:
        raise ValueError(f"--output {output} must end in {' or '.join(suffixes)}")
    try:
        with suppress(_Rehearsed), replacing(output) as scratch:
            scratch.touch()
            raise _Rehearsed
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}; choose another --output") from None


def time_column(times: Array, names: Names) -> "pl.Series":
    """Times under the model's name for them, as timestamps if it was fitted to timestamps."""
    import polars as pl

    from sdefit.data.tables.timestamps import Clock

    clock = Clock.of(names)
    return (clock.timestamps(times) if clock else pl.Series(times)).alias(names.time)


def write_table(chunks: Iterable["pl.DataFrame"], output: Path) -> None:
    """Write frames one after another, in the format that the name asks for."""
    import polars as pl

    with replacing(output) as scratch:
        if output.suffix.lower() == ".parquet":
            parts = []
            for i, chunk in enumerate(chunks):
                parts.append(scratch.with_name(f"{i}.part"))
                chunk.write_parquet(parts[-1], compression="uncompressed")
            pl.scan_parquet(parts, glob=False, hive_partitioning=False).sink_parquet(scratch)
            return
        separator = "\t" if output.suffix.lower() == ".tsv" else ","
        with scratch.open("wb") as file:
            for i, chunk in enumerate(chunks):
                chunk.rename(_not_a_formula).write_csv(file, include_header=i == 0, separator=separator)


def write_control(control: Sampled, names: Names, output: Path) -> None:
    """A row for each of the control's times, as `--control` reads them."""
    import polars as pl

    channels = map(pl.Series, names.control, control(control.times).T)
    write_table([pl.DataFrame([time_column(control.times, names), *channels])], output)


def _not_a_formula(name: str) -> str:
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _path_column(names: Names) -> str:
    name = "path"
    while name in map(str.casefold, names.inputs):
        name += "_id"
    return name


def path_frames(run: Experiment) -> Iterator["pl.DataFrame"]:
    """Tracked paths under an open-loop control, as `sdefit fit` reads them: a row for each path and time."""
    import polars as pl

    names, count = run.names, len(run.times)
    times = time_column(run.times, names)
    for part in slices(len(run.states), _CHUNK_ROWS // count):
        announce("writing", part.start / len(run.states))
        states, control = run.states[part], run.control.for_paths(part)
        assert isinstance(control, OpenLoop)
        controls = np.broadcast_to(control.series(run.times), (len(states), count, run.n_controls))
        yield pl.DataFrame(
            {
                _path_column(names): np.repeat(np.arange(part.start, part.stop), count),
                names.time: times.gather(np.tile(np.arange(count), len(states))),
                **{name: states[:, :, i].ravel() for i, name in enumerate(names.state)},
                **{name: controls[:, :, i].ravel() for i, name in enumerate(names.control)},
            }
        )
