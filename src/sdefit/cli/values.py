"""Numbers, ranges and times, as they are written in an option."""

import math

import numpy as np

from sdefit.compute.arrays import Array, as_floats, as_times
from sdefit.compute.limits import MAX_SIMULATED_VALUES
from sdefit.data.experiment import Names
from sdefit.decisions.reach import as_bounds
from sdefit.model.learned import LearnedSDE


def numbers(text: str) -> list[float] | None:
    """The numbers in a comma-separated list, or None if it is something else, such as a file's name."""
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        return None


def parse_ranges(text: str, flag: str, names: tuple[str, ...]) -> tuple[Array, Array]:
    """`LOW:HIGH`, once or for each of `names`. An underscore is no limit, on one side or alone on both."""
    pairs = []
    for item in text.replace(" ", "").split(","):
        low, _, high = ("_:_" if item == "_" else item).partition(":")
        pairs.append(numbers(f"{'-inf' if low == '_' else low},{'inf' if high == '_' else high}"))
    if len(pairs) not in (1, len(names)) or not all(pair and pair[0] <= pair[1] for pair in pairs):
        raise ValueError(f"{flag} must be LOW:HIGH, once or for each of {', '.join(names)}; not {text!r}")
    lows, highs = np.full((len(names), 2), pairs).T
    return lows, highs


def parse_bounds(text: str | None, model: LearnedSDE) -> tuple[Array, Array]:
    """`--bounds`, or else the range of each control in the training data."""
    domain, names = model.domain, model.names.control
    if text is None or not names:
        return as_bounds((domain.low[domain.controls], domain.high[domain.controls]), model)
    low, high = parse_ranges(text, "--bounds", names)
    if not np.isfinite([low, high]).all():
        raise ValueError(f"--bounds must limit each control on both sides, and {text!r} does not")
    return low, high


def parse_times(text: str, names: Names) -> Array:
    """`START:STOP:STEP`, which includes STOP, or a list. With `..` for `:`, the ends may be timestamps."""
    parts = text.split("..") if ".." in text else text.split(":")
    if len(parts) != 3 or (".." not in text and numbers(",".join(parts)) is None):
        times = as_times([_time(item, text, names) for item in text.split(",")], "--times")
        if len(times) < 2:
            raise ValueError("--times needs a start and at least one later time, as in 0,10 or 0:10:0.1")
        return times
    begin, end, step = as_floats([_time(part, text, names) for part in parts], "--times").tolist()
    if not (step > 0 and end > begin):
        raise ValueError(f"--times {text} must be START:STOP:STEP, with STOP after START and a positive STEP")
    if (end - begin) / step > MAX_SIMULATED_VALUES / 10:
        raise ValueError(f"--times {text} asks for too many times; a longer STEP is just as accurate")
    inner = begin + step * np.arange(1, math.ceil((end - begin) / step - 1e-6))
    return as_times([begin, *np.round(inner, 12 - math.floor(math.log10(step))), end], "--times")


def _time(item: str, text: str, names: Names) -> float:
    if values := numbers(item):
        return values[0]
    import polars as pl

    from sdefit.data.tables.timestamps import Clock, parse_timestamps

    clock, stamp = Clock.of(names), parse_timestamps(pl.Series([item]))
    if clock is None or stamp.null_count():
        stamps = f"; times are {names.time_unit} from {names.time_origin}, or ISO timestamps" if clock else ""
        raise ValueError(f"--times must be START:STOP:STEP or a list such as 0,1,5, not {text!r}{stamps}")
    if bool(stamp[0].tzinfo) != clock.zoned:
        raise ValueError(f"--times must give its time zone, or none, as the model's {names.time_origin} does")
    return float(clock.times(stamp.to_physical().to_numpy())[0])
