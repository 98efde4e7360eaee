"""`sdefit simulate`."""

from typing import Annotated

import numpy as np
from cyclopts import Parameter

from sdefit.arrays import Device
from sdefit.cli.arguments import NO_LAYOUT, Count, Layout, ModelFile, OptionalOutput, Seed, Values
from sdefit.cli.cluster import executor_at
from sdefit.cli.outputs import TABLE_SUFFIXES, check_output, path_frames, time_column, write_table
from sdefit.cli.scenario import files_among, read_control, read_start, read_times
from sdefit.cli.terminal import progress, say
from sdefit.data.experiment import Experiment
from sdefit.model.learned import load
from sdefit.progress import announce

_DEFAULT_PATHS = 1000


def simulate(
    model: ModelFile,
    /,
    *,
    x0: Annotated[str, Parameter(name="--x0", allow_leading_hyphen=True)],
    times: Values = None,
    control: Values = None,
    output: OptionalOutput = None,
    paths: Count | None = None,
    seed: Seed = 0,
    uncertainty: bool = False,
    select: Values = None,
    layout: Layout = NO_LAYOUT,
    scheduler: str | None = None,
    device: Device = "cpu",
) -> None:
    """Forecast paths from a saved model.

    Parameters
    ----------
    x0
        The initial state, as in 0,1.5; or a table, to start from its first observations.
    times
        START:STOP:STEP, or a list. By default those of the --control or --x0 table, or of the training data.
    control
        A constant for each control, or a table of controls in time. By default that of the --x0 table.
    output
        A .csv, .tsv or .parquet file for the paths. Without it, only a summary is printed.
    paths
        How many paths to draw. By default 1,000, or one for each initial state if there are more.
    seed
        The same seed gives the same paths.
    uncertainty
        Spread the paths over models that fit the data about equally well.
    select
        Which value of the --experiment column to take from the tables.
    scheduler
        The address of a Dask scheduler to simulate on.
    device
        cuda needs an NVIDIA GPU and CuPy.
    """
    learned, tables = load(model), files_among(x0, control)
    if output:
        check_output(output, [model, *tables], TABLE_SUFFIXES)
    with executor_at(scheduler) as executor, progress("reading"):
        start = read_start(x0, learned, layout, select, with_control=control is None)
        held, logged = read_control(control, learned, layout, select, start)
        if not tables and (select or layout != NO_LAYOUT):
            raise ValueError("the options for columns and files need a table for --x0 or --control")
        grid = read_times(times, learned, start, logged)
        announce("simulating")
        forecast = learned.simulate(
            start.states,
            grid,
            control=held,
            n_paths=paths or max(_DEFAULT_PATHS, len(start.states)),
            rng=seed,
            uncertainty=uncertainty,
            executor=executor,
            device=device,
        )
        if output:
            write_table(path_frames(forecast), output)
    say(_summary(forecast))
    if output:
        say(f"saved to {output}")


def _summary(forecast: Experiment) -> str:
    names, final = forecast.names, forecast.states[:, -1]
    ends = forecast.times[[0, -1]]
    first, last = (
        [stamp.isoformat() for stamp in time_column(ends, names)]
        if names.time_origin
        else [f"{t:.10g}" for t in ends]
    )
    width = max(map(len, names.state))
    table = np.vstack([final.mean(0), final.std(0), np.quantile(final, [0.05, 0.5, 0.95], axis=0)]).T
    lines = [
        f"{len(final):,} paths at {len(forecast.times):,} times, {names.time} from {first} to {last}",
        "at the last time:",
        " " * width + "".join(f"{title:>12}" for title in ("mean", "std", "5%", "median", "95%")),
    ]
    for name, row in zip(names.state, table, strict=True):
        lines.append(name.ljust(width) + "".join(f"{value:>12.5g}" for value in row))
    return "\n".join(lines)
