"""`sdefit simulate`."""

import numpy as np

from sdefit.cli.arguments import (
    NO_START,
    Count,
    ModelFile,
    OptionalOutput,
    Start,
    Values,
)
from sdefit.cli.cluster import executor_at
from sdefit.cli.outputs import path_frames, time_column, write_table
from sdefit.cli.scenario import Scenario
from sdefit.cli.terminal import progress, say
from sdefit.compute.arrays import Device
from sdefit.compute.progress import announce
from sdefit.compute.text import aligned
from sdefit.data.experiment import Experiment
from sdefit.model.hidden import load

_DEFAULT_PATHS = 1000


def simulate(
    model: ModelFile,
    /,
    *,
    start: Start = NO_START,
    times: Values = None,
    control: Values = None,
    output: OptionalOutput = None,
    paths: Count | None = None,
    uncertainty: bool = False,
    scheduler: str | None = None,
    device: Device = "cpu",
) -> None:
    """Forecast paths from a saved model.

    Parameters
    ----------
    times
        START:STOP:STEP, or a list. By default those of the --control or --x0 table, or of the training data.
    control
        A constant for each control, or a table of controls in time. By default that of the --x0 table.
    output
        A .csv, .tsv or .parquet file for the paths. Without it, only a summary is printed.
    paths
        How many paths to draw. By default 1,000, or one for each initial state if there are more.
    uncertainty
        Spread the paths over models that fit the data about equally well.
    scheduler
        The address of a Dask scheduler to simulate on.
    device
        cuda needs an NVIDIA GPU and CuPy.
    """
    learned = load(model)
    scenario = Scenario(learned, start, times, control)
    scenario.check_files(model, output)
    with executor_at(scheduler) as executor, progress("reading"):
        states, grid, held = scenario.with_control()
        announce("simulating")
        forecast = learned.simulate(
            states,
            grid,
            control=held,
            n_paths=paths
            or max(_DEFAULT_PATHS, len(states.states if isinstance(states, Experiment) else states)),
            rng=start.seed,
            uncertainty=uncertainty,
            executor=executor,
            device=device,
        )
        if output:
            write_table(path_frames(forecast), output)
    scenario.describe()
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
    rows = [["", "mean", "std", "5%", "median", "95%"]]
    for name, values in zip(names.state, final.T, strict=True):
        figures = (values.mean(), values.std(), *np.quantile(values, [0.05, 0.5, 0.95]))
        rows.append([name, *(f"{figure:.5g}" for figure in figures)])
    title = f"{len(final):,} paths at {len(forecast.times):,} times, {names.time} from {first} to {last}"
    return f"{title}\nat the last time:\n{aligned(rows)}"
