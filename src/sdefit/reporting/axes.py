"""What all the plots share: colours, and labels in which users' text stays text."""

import numbers
import textwrap
from typing import Any

from matplotlib.axes import Axes

from sdefit.data.domain import TIME
from sdefit.data.experiment import Names

MODEL, DATA, FAINT = "#2563c9", "#1f2430", "#8a93a3"
FAMILY = ("#0f8b8d", MODEL, "#d9730d")
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

_LONGEST_NAME = 28


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def shown(name: str) -> str:
    """A name that fits on an axis, without the control characters that SVG forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"


def input_label(names: Names, index: int) -> str:
    unit = f" ({names.time_unit})" if index == TIME and names.time_unit else ""
    return shown(names.inputs[index]) + unit


def label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(wrapped(y), **PLAIN)


def wrapped(text: str) -> str:
    return textwrap.fill(text, _LONGEST_NAME + 2)


def legend(ax: Axes, title: str | None = None) -> None:
    """With a title, it is one row along the top."""
    box = ax.legend(
        title=title,
        loc="upper center" if title else "best",
        ncols=3 if title else 1,
        fontsize="small",
        title_fontsize="small",
        handlelength=1.4,
        columnspacing=1.0,
        borderaxespad=0.0,
        framealpha=0.7,
        edgecolor="none",
    )
    for text in (box.get_title(), *box.get_texts()):
        text.set(**PLAIN)


def index_of(choice: int | str, names: tuple[str, ...], argument: str) -> int:
    """The position of a column that was given by name or by position."""
    if choice in names:
        return names.index(choice)
    if not (isinstance(choice, numbers.Integral) and choice in range(len(names))):
        raise ValueError(f"{argument}={choice!r} is not one of {list(names)}, nor the position of one")
    return int(choice)
