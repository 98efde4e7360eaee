"""The command line. A command is one function in a file of its own, and one line here.

A command's module imports table and plotting libraries inside its functions, so that start-up is fast.
"""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from sdefit.cli.terminal import complain, plain_warnings

app = App(
    name="sdefit",
    help="Learn a controlled stochastic differential equation from paths or snapshots.",
    version=lambda: version("sdefit"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command("sdefit.cli.demo:demo", help="Learn a simulated vehicle, and write a picture and a report.")
app.command("sdefit.cli.fit:fit", help="Learn a model from tables, and save it.")
app.command("sdefit.cli.simulate:simulate", help="Forecast paths from a saved model.")
app.command("sdefit.cli.score:score", help="Measure a model's forecasts against held-out tables.")
app.command("sdefit.cli.report:report", help="Say whether to trust a model, and write a page that shows why.")
app.command("sdefit.cli.plan:plan", help="Find the control that best reaches a target, allowing for risk.")
app.command("sdefit.cli.suggest:suggest", help="Find the control to run next, to learn the most.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, or 1 for bad input, 2 for bad usage, and 130 after Ctrl-C."""
    try:
        with plain_warnings():
            app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        hint = " Write a list with commas and no spaces." if isinstance(error, UnusedCliTokensError) else ""
        complain(f"{error}{hint} See sdefit {' '.join([*(error.command_chain or ()), '--help'])}.")
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        complain(str(error))
        return 1
    except MemoryError:
        complain(
            "there is not enough memory; use fewer paths or times, or stream the data from Parquet files"
        )
        return 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
    return 0
