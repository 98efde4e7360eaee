"""`sdefit suggest`."""

from typing import Annotated

import numpy as np
from cyclopts import Parameter

from sdefit.arrays import Array
from sdefit.cli.arguments import NO_LAYOUT, Count, Layout, ModelFile, OptionalOutput, Seed, Values, numbers
from sdefit.cli.outputs import write_control
from sdefit.cli.plan import parse_bounds
from sdefit.cli.scenario import check_files, read_start, read_times
from sdefit.cli.terminal import progress, say
from sdefit.data.controls import Sampled
from sdefit.data.experiment import Names
from sdefit.decisions import suggestion
from sdefit.model.learned import load
from sdefit.text import aligned


def suggest(
    model: ModelFile,
    /,
    *,
    x0: Annotated[str, Parameter(name="--x0", allow_leading_hyphen=True)],
    bounds: Values = None,
    times: Values = None,
    safe_box: Values = None,
    max_exit_chance: float | None = None,
    output: OptionalOutput = None,
    paths: Count | None = None,
    seed: Seed = 0,
    select: Values = None,
    layout: Layout = NO_LAYOUT,
) -> None:
    """Find the control to run next: the one that is expected to teach the model the most.

    Parameters
    ----------
    x0
        The initial state, as in 0,1.5; or a table, to start from its first observations.
    bounds
        LOW:HIGH for all controls, or for each, as in -1:1,0:5. By default their range in the training data.
    times
        START:STOP:STEP, or a list. The control is held between them.
    safe_box
        LOW:HIGH for each state, as in -2:2,_:90. An underscore is no limit, on one side or alone on both.
    max_exit_chance
        The most that the predicted chance may be of a path leaving the safe box. By default 0.05.
    output
        A .csv, .tsv or .parquet file for the control, which `sdefit simulate --control` reads.
    paths
        How many individuals the experiment will have. By default one for each initial state.
    seed
        The same seed gives the same control.
    select
        Which value of the --experiment column to take from the --x0 table.
    """
    learned = load(model)
    check_files(model, x0, output, select, layout)
    if safe_box is None and max_exit_chance is not None:
        raise ValueError("--max-exit-chance needs a --safe-box")
    limits = parse_bounds(bounds, learned)
    box = None if safe_box is None else _parse_box(safe_box, learned.names.state)
    with progress("reading"):
        start = read_start(x0, learned, layout, select, with_control=False)
        best = suggestion.suggest(
            learned,
            start.states,
            read_times(times, learned, start),
            bounds=limits,
            safe_box=box,
            max_exit_chance=suggestion.USUAL_EXIT_CHANCE if max_exit_chance is None else max_exit_chance,
            n_paths=paths,
            rng=seed,
        )
    say(_changes(best.control, learned.names))
    say(best)
    if output:
        write_control(best.control, learned.names, output)
        say(f"saved to {output}")


def _parse_box(text: str, names: tuple[str, ...]) -> tuple[Array, Array]:
    pairs = []
    for item in text.replace(" ", "").split(","):
        low, _, high = ("_:_" if item == "_" else item).partition(":")
        pairs.append(numbers(f"{'-inf' if low == '_' else low},{'inf' if high == '_' else high}"))
    if len(pairs) != len(names) or None in pairs:
        raise ValueError(f"--safe-box must be LOW:HIGH or _ for each of {', '.join(names)}; not {text!r}")
    lows, highs = np.array(pairs).T
    return lows, highs


def _changes(control: Sampled, names: Names) -> str:
    """A row for each time at which the control changes."""
    times = np.union1d(control.times[0], control.breaks(control.times))
    rows = (
        [f"{t:.10g}", *(f"{value:.4g}" for value in u)] for t, u in zip(times, control(times), strict=True)
    )
    return aligned([[f"from {names.time}", *names.control], *rows])
