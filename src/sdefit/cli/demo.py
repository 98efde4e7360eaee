"""`sdefit demo`."""

from pathlib import Path

from sdefit.cli.terminal import progress, say

_PICTURE, _REPORT = Path("sdefit-demo.png"), Path("sdefit-demo.html")


def demo() -> None:
    """Learn a steered vehicle from simulated paths, and test it under unseen controls.

    Writes sdefit-demo.png and sdefit-demo.html into the current folder.
    """
    from sdefit.reporting.demo import demonstrate

    with progress("starting"):
        model, diagnosis = demonstrate(_PICTURE, _REPORT)
    say(f"{model.summary()}\n\n{diagnosis}\n")
    say(f"true and learned paths: {_PICTURE}\nreport: {_REPORT}")
