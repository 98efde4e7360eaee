"""`sdefit report`."""

from pathlib import Path

from sdefit.cli.arguments import NO_COLUMNS, Columns, ModelFile, Output, Seed
from sdefit.cli.outputs import check_output
from sdefit.cli.terminal import progress, say
from sdefit.model.hidden import load


def report(
    model: ModelFile,
    files: list[Path] | None = None,
    /,
    *,
    output: Output = Path("report.html"),
    columns: Columns = NO_COLUMNS,
    refit: bool = False,
    seed: Seed = 0,
) -> None:
    """Say whether to trust a model, and write a page that shows why.

    The time, state and control columns are the model's, unless you name others.

    Parameters
    ----------
    files
        Tables, or folders of them, to test against. Best if the model was not fitted to them.
    output
        Where to write the page.
    refit
        For the training data: fit again without a fifth of it, and test on that.
    seed
        The seed of the simulated forecasts.
    """
    from sdefit.reporting.page import SUFFIXES

    learned = load(model)
    check_output(output, [model, *(files or ())], SUFFIXES)
    with progress("reading"):
        runs = columns.read(files, like=learned.names) if files else None
        diagnosis = learned.report(runs, output, refit=refit, rng=seed)
    say(diagnosis)
    say(f"saved to {output}")
