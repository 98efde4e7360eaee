"""One experiment: a control, and the states observed under it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats, as_times
from sdefit.compute.limits import MAX_CONTROLS, MAX_STATES
from sdefit.data.controls import Control, ControlLike, as_control
from sdefit.data.domain import in_input_order

_ALL = slice(None)


@dataclass(frozen=True)
class Names:
    """What the inputs are called. For timestamps, t counts `time_unit`s from `time_origin` (ISO)."""

    time: str
    state: tuple[str, ...]
    control: tuple[str, ...] = ()
    time_unit: str | None = None
    time_origin: str | None = None

    @classmethod
    def default(cls, n_states: int, n_controls: int) -> "Names":
        def numbered(letter: str, count: int) -> tuple[str, ...]:
            return (letter,) if count == 1 else tuple(f"{letter}{i + 1}" for i in range(count))

        return cls("t", numbered("x", n_states), numbered("u", n_controls))

    @property
    def inputs(self) -> tuple[str, ...]:
        return in_input_order(self.time, self.state, self.control)


@dataclass(frozen=True, eq=False, repr=False)
class Experiment:
    """States observed at increasing times under one control. Build one with a `from_` method."""

    times: Array
    observations: Array | tuple[Array, ...]
    control: Control
    names: Names
    label: str = ""

    @classmethod
    def from_paths(
        cls,
        times: ArrayLike,
        states: ArrayLike,
        *,
        control: ControlLike = None,
        names: Names | None = None,
        label: str = "",
    ) -> "Experiment":
        """Tracked individuals.

        Parameters
        ----------
        times : (M,)
        states : (Q, M, n), or (M, n) or (M,) for one path
            NaN marks a value that was not observed.
        control : None, a constant, a function `u(t)`, `Sampled` or `Feedback`
        """
        grid, paths = as_times(times), as_floats(states, "states", allow_nan=True)
        shape = paths.shape
        if paths.ndim in (1, 2) and len(paths) == len(grid):
            paths = paths.reshape(1, len(grid), -1)
        if paths.ndim != 3 or paths.shape[1] != len(grid) or not paths.size:
            raise ValueError(
                f"states must have shape (paths, times, state) = (Q, {len(grid)}, n), but has shape "
                f"{shape}; for Q paths of one state, pass states[:, :, None]"
            )
        return cls._checked(grid, paths, paths[:, 0], as_control(control), names, label)

    @classmethod
    def from_snapshots(
        cls,
        times: ArrayLike,
        samples: Iterable[ArrayLike],
        *,
        control: ControlLike = None,
        names: Names | None = None,
        label: str = "",
    ) -> "Experiment":
        """Populations, with no pairing between times.

        Parameters
        ----------
        times : (M,)
        samples : M arrays (Q_l, n), or (Q_l,) for one state
            Individuals with a NaN are left out.
        control : None, a constant, a function `u(t)`, `Sampled` or `Feedback`
        """
        grid = as_times(times)
        clouds = [as_floats(cloud, f"samples[{i}]", allow_nan=True) for i, cloud in enumerate(samples)]
        if len(clouds) != len(grid):
            raise ValueError(f"samples must hold one array per time: {len(grid)}, not {len(clouds)}")
        clouds = [cloud[:, None] if cloud.ndim == 1 else cloud for cloud in clouds]
        for i, cloud in enumerate(clouds):
            if cloud.ndim != 2 or cloud.shape[1] != clouds[0].shape[-1]:
                raise ValueError(
                    f"samples[{i}] has shape {cloud.shape}; every snapshot must have shape "
                    "(individuals, n), with the same n"
                )
            clouds[i] = _complete(cloud)
            if not clouds[i].size:
                raise ValueError(f"samples[{i}] has no complete observation; leave out t = {grid[i]:g}")
        held = as_control(control)
        if held.n_paths:
            raise ValueError("snapshots have no paths, so their control values must have shape (M, d)")
        return cls._checked(grid, tuple(clouds), clouds[0], held, names, label)

    @classmethod
    def _checked(
        cls,
        times: Array,
        observations: Array | tuple[Array, ...],
        first: Array,
        control: Control,
        names: Names | None,
        label: str,
    ) -> "Experiment":
        n = first.shape[1]
        if n > MAX_STATES:
            raise ValueError(
                f"there are {n} states, and the limit is {MAX_STATES}; check that the state is the last axis"
            )
        control.check_covers(times)
        if control.n_paths not in (None, len(first)):
            raise ValueError(f"the control has records for {control.n_paths} paths, not {len(first)}")
        d = control.at(float(times[0]), np.nan_to_num(first, nan=1.0)).shape[1]
        if d > MAX_CONTROLS:
            raise ValueError(
                f"the control has {d} channels, and the limit is {MAX_CONTROLS}; "
                "for values that change in time, pass sdefit.Sampled(times, values)"
            )
        names = names or Names.default(n, d)
        if (len(names.state), len(names.control)) != (n, d):
            raise ValueError(f"names must list {n} states and {d} controls, but is {names}")
        return cls(times, observations, control, names, label)

    @property
    def tracked(self) -> bool:
        return not isinstance(self.observations, tuple)

    @property
    def states(self) -> Array:
        """The paths (Q, M, n)."""
        if isinstance(self.observations, tuple):
            raise ValueError("snapshots have no paths; use .samples for the individuals at each time")
        return self.observations

    @cached_property
    def samples(self) -> Sequence[Array]:
        """The completely observed individuals (Q_l, n) at each time."""
        if isinstance(self.observations, tuple):
            return self.observations
        return [_complete(cloud) for cloud in self.observations.swapaxes(0, 1)]

    @property
    def n_states(self) -> int:
        return len(self.names.state)

    @property
    def n_controls(self) -> int:
        return len(self.names.control)

    def piece(self, *, paths: slice = _ALL, rows: slice = _ALL) -> "Experiment":
        """Some of the individuals at some of the times."""
        chosen = self.states[paths, rows] if self.tracked else tuple(c[paths] for c in self.samples[rows])
        return replace(
            self, times=self.times[rows], observations=chosen, control=self.control.for_paths(paths)
        )

    def __repr__(self) -> str:
        kind = f"{len(self.states)} paths" if self.tracked else "snapshots"
        title = f"{self.label!r}: " if self.label else ""
        return (
            f"Experiment({title}{kind} at {len(self.times)} times from {self.times[0]:g} to "
            f"{self.times[-1]:g}, state {list(self.names.state)}, control {list(self.names.control)})"
        )


def _complete(cloud: Array) -> Array:
    missing = np.isnan(cloud)
    return cloud[~missing.any(1)] if missing.any() else cloud


def as_experiments(runs: Experiment | Iterable[Experiment]) -> list[Experiment]:
    """One experiment or many, checked to describe the same system."""
    experiments = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    if not experiments:
        raise ValueError("runs is empty; pass at least one Experiment")
    checked: list[Experiment] = []
    for i, run in enumerate(experiments):
        if not isinstance(run, Experiment):
            raise ValueError(
                f"runs[{i}] is a {type(run).__name__}, not an Experiment; build one with sdefit.read, "
                "Experiment.from_paths or Experiment.from_snapshots"
            )
        checked.append(run)
        check_same_system(checked[0].names, run.names, f"runs[{i}]")
    return checked


def check_same_system(expected: Names, found: Names, what: str) -> None:
    """Raise where columns cannot be matched by position. Unnamed columns match any."""
    shapes = [(len(names.state), len(names.control)) for names in (expected, found)]
    named = all(names != Names.default(*shapes[0]) for names in (expected, found))
    columns = [[name.casefold() for name in (*names.state, *names.control)] for names in (expected, found)]
    reordered = any(
        name in columns[0] and columns[0][i] != name for i, name in enumerate(columns[1][: len(columns[0])])
    )
    if shapes[0] != shapes[1] or (named and reordered):
        raise ValueError(
            f"{what} has states {list(found.state)} and controls {list(found.control)}, but "
            f"{list(expected.state)} and {list(expected.control)} were expected; keep columns in one order"
        )
    clocks = [(names.time_unit, names.time_origin) for names in (expected, found)]
    if expected.time_unit and found.time_unit and clocks[0] != clocks[1]:
        raise ValueError(
            f"{what} counts time in {found.time_unit} from {found.time_origin}, but {expected.time_unit} "
            f"from {expected.time_origin} was expected; read the files in one call, or with like=model"
        )
