"""Checking the states and controls that a user gives a model. A handwritten model has no `names`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats, check_count
from sdefit.compute.limits import MAX_SIMULATED_VALUES
from sdefit.data.controls import Constant, Control
from sdefit.data.experiment import Names


def as_inputs(
    names: Names | None, t: ArrayLike, x: ArrayLike, u: ArrayLike | None, n_hidden: int = 0
) -> tuple[Any, Array, Array, bool]:
    """Time, states (P, n), controls (P or 1, d), and whether `x` was a single state."""
    given = np.asarray(x, dtype=float)
    states = _as_states(names, given, "x", n_hidden)
    time = t if isinstance(t, float) else np.asarray(t, dtype=float)
    if not isinstance(time, float) and time.shape not in ((), (len(states),)):
        raise ValueError(f"t must be a number or have shape ({len(states)},), not {time.shape}")
    controls = np.empty(0) if u is None else np.asarray(u, dtype=float)
    controls = _all_channels(names, controls)[None] if controls.ndim < 2 else controls
    if controls.ndim != 2 or len(controls) not in (1, len(states)):
        raise ValueError(f"u must have shape (d,) or ({len(states)}, d), not {controls.shape}")
    check_channels(names, controls.shape[1])
    return time, states, controls, given.ndim < 2


def as_samples(names: Names | None, x0: ArrayLike, n_hidden: int = 0) -> Array:
    """`x0` as samples (Q, n) of the initial law."""
    samples = _as_states(names, as_floats(x0, "x0"), "x0", n_hidden)
    if not samples.size:
        raise ValueError("x0 is empty; give one state, or samples of the initial law")
    return samples


def starting_rows(
    samples: Array, control: Control, n_paths: int | None, n_times: int, rng: np.random.Generator
) -> tuple[Array, Control]:
    """One starting state per path, and the control with one record per path if it has several."""
    if control.n_paths and len(samples) == 1:
        samples = np.repeat(samples, control.n_paths, axis=0)
    if control.n_paths not in (None, len(samples)):
        raise ValueError(f"the control has records for {control.n_paths} paths, but x0 has {len(samples)}")
    count = (len(samples) if len(samples) > 1 else 1000) if n_paths is None else n_paths
    check_count("n_paths", count)
    if int(count) * n_times * samples.shape[1] > MAX_SIMULATED_VALUES:
        raise ValueError(
            f"{count:,} paths at {n_times:,} times exceed the limit of {MAX_SIMULATED_VALUES:,} values "
            "in one simulation; ask for fewer output times (accuracy is the same) or fewer paths"
        )
    rounds, extra = divmod(int(count), len(samples))
    rows = np.concatenate([np.tile(np.arange(len(samples)), rounds), rng.choice(len(samples), extra, False)])
    return samples[rows], control.for_paths(rows)


def on_every_channel(names: Names | None, control: Control) -> Control:
    if isinstance(control, Constant) and len(control.value) == 1:
        return Constant(_all_channels(names, control.value.reshape(())))
    return control


def check_channels(names: Names | None, count: int) -> None:
    if names and count != len(names.control):
        raise ValueError(
            f"the model has {len(names.control)} control channels {list(names.control)}, "
            f"but the control given has {count}; pass one value for each"
        )


def _as_states(names: Names | None, values: Array, name: str, n_hidden: int) -> Array:
    states = values.reshape(1, -1) if values.ndim < 2 else values
    n = len(names.state) if names else states.shape[-1]
    if states.ndim != 2 or states.shape[1] not in (n, n + n_hidden):
        raise ValueError(
            f"{name} must have shape ({n},) or (P, {n}), one state a row, not {values.shape}"
            + f"; or {n + n_hidden} columns, to give the hidden states too" * bool(n_hidden)
        )
    return states


def _all_channels(names: Names | None, value: Array) -> Array:
    """A scalar control applies to every channel."""
    return value if value.ndim else np.full(max(len(names.control), 1) if names else 1, value)
