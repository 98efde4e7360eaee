"""`sdefit fit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import sdefit
from sdefit.cli.arguments import NO_COLUMNS, Columns, Output
from sdefit.cli.cluster import executor_at
from sdefit.cli.outputs import check_output
from sdefit.cli.terminal import progress, say
from sdefit.compute.arrays import Device, check_choice, device_namespace
from sdefit.model.record import Constraint, Method, Structure
from sdefit.reporting.diagnosis import alarms
from sdefit.terms.radial import KERNELS

_STREAM_ABOVE_ROWS = 10_000_000


def fit(
    files: list[Path],
    /,
    *,
    output: Output,
    columns: Columns = NO_COLUMNS,
    method: Method = "auto",
    diffusion: Structure = "auto",
    constraint: Constraint = "soft",
    kernel: str = "gaussian",
    hidden: str = "auto",
    time_dependent: Literal["auto", "true", "false"] = "auto",
    stream: Annotated[bool | None, Parameter(negative="--no-stream")] = None,
    scheduler: str | None = None,
    device: Device = "cpu",
) -> None:
    """Learn a model from tables, and save it.

    Parameters
    ----------
    files
        CSV, TSV, Parquet or Excel files, or folders of them. Each is an experiment of its own.
    output
        Where to save the model.
    method
        By default, transition for tracked paths and weak for snapshots.
    diffusion
        The form of the diffusion matrix.
    constraint
        How the diffusion is kept positive.
    kernel
        gaussian or matern.
    hidden
        How many states no sensor reads, or auto to find out.
    time_dependent
        Whether the dynamics may change with time.
    stream
        Whether to read tracked paths a piece at a time. The default for large Parquet inputs.
    scheduler
        The address of a Dask scheduler. Its workers read the files themselves.
    device
        cuda needs an NVIDIA GPU and CuPy.
    """
    from sdefit.data.tables.sources import TABLE_FILES, list_sources
    from sdefit.data.tables.streaming import parquet_rows

    files = list_sources(files)
    check_output(output, files)
    if output.suffix.lower() in TABLE_FILES:  # as after `-o *.csv`, where the shell takes the first
        raise ValueError(f"--output {output} is the name of a table; save the model as, say, model.npz")
    check_choice("--kernel", kernel, tuple(KERNELS))
    if hidden != "auto" and not hidden.isdecimal():
        raise ValueError(f"--hidden must be auto or a count of states, such as 0 or 2, not {hidden!r}")
    options: dict[str, Any] = {} if hidden == "auto" else {"hidden": int(hidden)}
    options |= {} if time_dependent == "auto" else {"time_dependent": time_dependent == "true"}
    device_namespace(device)
    if stream is None:
        by_steps = not columns.snapshots and method in ("auto", "transition")
        stream = by_steps and (scheduler is not None or parquet_rows(files) > _STREAM_ABOVE_ROWS)
    with executor_at(scheduler) as executor, progress("reading"):
        shards = sdefit.scan(files, **columns.keywords()) if stream else []
        runs = [] if stream else columns.read(files)
        model = sdefit.fit(
            [*runs, *shards],
            method=method,
            diffusion=diffusion,
            constraint=constraint,
            kernel=kernel,
            executor=executor,
            device=device,
            **options,
        )
    model.save(output)
    say(model.summary())
    for finding in alarms(model, runs or shards[0].load()):  # one shard is sample enough
        say(finding)
    say(f"saved to {output}")
