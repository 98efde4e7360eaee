"""Results go to stdout; progress, warnings and errors to stderr. Users' text is never markup."""

import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

from sdefit.compute.progress import listening

_QUIET_SECONDS = 5.0  # between the lines of progress in a log


def say(text: object) -> None:
    """Print a result."""
    _write(str(text), sys.stdout)


def complain(message: str) -> None:
    _write(f"error: {message}", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(_harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _harmless(text: str) -> str:
    """A column's name must not be able to send escape codes to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


@contextmanager
def plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        _write(f"warning: {' '.join(str(message).split())}", sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def progress(first_stage: str) -> AbstractContextManager[None]:
    """Show the stages that the library announces: as a bar on a terminal, else as occasional lines."""
    return _bar(first_stage) if sys.stderr.isatty() else _lines()


@contextmanager
def _bar(first_stage: str) -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(first_stage, total=None)

        def update(stage: str, fraction: float | None) -> None:
            bar.tasks[0].total = None if fraction is None else 1.001  # reaching the total stops the clock
            bar.update(task, description=_harmless(stage), completed=fraction or 0)

        with listening(update):
            yield


@contextmanager
def _lines() -> Iterator[None]:
    last = time.monotonic()

    def update(stage: str, fraction: float | None) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            _write(stage + ("" if fraction is None else f": {fraction:.0%}"), sys.stderr)

    with listening(update):
        yield
