"""`sdefit suggest`."""

import numpy as np

from sdefit.cli.arguments import (
    NO_START,
    Bounds,
    ControlOutput,
    ControlTimes,
    Count,
    ModelFile,
    Start,
    Values,
)
from sdefit.cli.outputs import write_control
from sdefit.cli.scenario import Scenario
from sdefit.cli.terminal import progress, say
from sdefit.cli.values import parse_bounds, parse_ranges
from sdefit.compute.text import aligned
from sdefit.data.controls import Sampled
from sdefit.data.experiment import Names
from sdefit.decisions import suggestion
from sdefit.model.hidden import load


def suggest(
    model: ModelFile,
    /,
    *,
    start: Start = NO_START,
    bounds: Bounds = None,
    times: ControlTimes = None,
    safe_box: Values = None,
    max_exit_chance: float | None = None,
    output: ControlOutput = None,
    paths: Count | None = None,
) -> None:
    """Find the control to run next: the one that is expected to teach the model the most.

    Parameters
    ----------
    safe_box
        LOW:HIGH for all states or each, as in -2:2,_:90. An underscore is no limit, on one side or on both.
    max_exit_chance
        The most that the predicted chance may be of a path leaving the safe box. By default 0.05.
    paths
        How many individuals the experiment will have. By default one for each initial state.
    """
    learned = load(model)
    scenario = Scenario(learned, start, times)
    scenario.check_files(model, output)
    if safe_box is None and max_exit_chance is not None:
        raise ValueError("--max-exit-chance needs a --safe-box")
    limits = parse_bounds(bounds, learned)
    box = None if safe_box is None else parse_ranges(safe_box, "--safe-box", learned.names.state)
    with progress("reading"):
        best = suggestion.suggest(
            learned,
            *scenario.without_control(),
            bounds=limits,
            safe_box=box,
            max_exit_chance=suggestion.USUAL_EXIT_CHANCE if max_exit_chance is None else max_exit_chance,
            n_paths=paths,
            rng=start.seed,
        )
    scenario.describe()
    say(_changes(best.control, learned.names))
    say(best)
    if output:
        write_control(best.control, learned.names, output)
        say(f"saved to {output}")


def _changes(control: Sampled, names: Names) -> str:
    """A row for each time at which the control changes."""
    times = np.union1d(control.times[0], control.breaks(control.times))
    rows = (
        [f"{t:.10g}", *(f"{value:.4g}" for value in u)] for t, u in zip(times, control(times), strict=True)
    )
    return aligned([[f"from {names.time}", *names.control], *rows])
