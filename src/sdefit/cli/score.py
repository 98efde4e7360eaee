"""`sdefit score`."""

from pathlib import Path

from sdefit.cli.arguments import NO_COLUMNS, Columns, ModelFile, Seed
from sdefit.cli.terminal import progress, say
from sdefit.model.hidden import load


def score(
    model: ModelFile,
    files: list[Path],
    /,
    *,
    columns: Columns = NO_COLUMNS,
    seed: Seed = 0,
    uncertainty: bool = False,
) -> None:
    """Measure a model's forecasts against held-out tables.

    The time, state and control columns are the model's, unless you name others.

    Parameters
    ----------
    files
        Tables, or folders of them, that the model was not fitted to.
    seed
        The seed of the simulated forecasts.
    uncertainty
        Include the uncertainty of the model itself in the forecasts.
    """
    learned = load(model)
    with progress("scoring"):
        result = learned.score(columns.read(files, like=learned.names), rng=seed, uncertainty=uncertainty)
    say(result)
