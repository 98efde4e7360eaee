"""Learned models whose sensors read only some of the states, or whose controls act late."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.compute.files import PathLike
from sdefit.data.experiment import Experiment
from sdefit.model import storage
from sdefit.model.arguments import as_inputs
from sdefit.model.conditional import Conditional
from sdefit.model.intervals import Interval
from sdefit.model.learned import LearnedSDE, leaving
from sdefit.model.observation import Observation
from sdefit.model.starts import whole_of


@dataclass(frozen=True, eq=False, repr=False)
class HiddenSDE(LearnedSDE):
    """`full`, as its sensors and actuators show it. `record` names the hidden states and holds the delays.

    `names`, `floor` and `sensor_noise` are those of the measured states. The fields, `support` and
    `observation` have every state, and the controls as they act.
    """

    hidden_floor: Array = field(kw_only=True)

    @property
    def n_hidden(self) -> int:
        return len(self.record.hidden_states)

    @property
    def delays(self) -> Array:
        return np.array(self.record.delays, float)

    @cached_property
    def full(self) -> LearnedSDE:
        changes: dict[str, Any] = {
            "names": replace(self.names, state=(*self.names.state, *self.record.hidden_states)),
            "floor": np.append(self.floor, self.hidden_floor),
            "record": replace(self.record, hidden_states=[], delays=[]),
            "unmeasured": self.n_hidden,
        }
        return LearnedSDE(**_parts(self) | changes)

    def hidden_law(self, given_control: bool) -> Conditional:
        return self._hidden_laws[given_control]

    @cached_property
    def _hidden_laws(self) -> list[Conditional]:
        _, x, u = self.domain.split(self.support)
        return [Conditional.of(x, controls, self.n_hidden) for controls in (u[:, :0], u)]

    @property
    def sensor_noise(self) -> Array:
        return self.full.sensor_noise[: len(self.floor)]

    def sensor_noise_interval(self, *, level: float = 0.9) -> Interval:
        return Interval(*(end[: len(self.floor)] for end in self.full.sensor_noise_interval(level=level)))

    @cached_property
    def observation(self) -> Observation:
        return self.full.observation

    def bounded_below(self, entries: Any) -> Any:
        return self.full.bounded_below(entries)

    def drift(self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None) -> Array:
        return self._averaged(lambda *z: [self.full.drift(*z)], t, x, u)[0]

    def diffusion(self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None) -> Array:
        return self._averaged(lambda *z: [self.full.diffusion(*z)], t, x, u)[0]

    def drift_interval(
        self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None, *, level: float = 0.9
    ) -> Interval:
        return Interval(*self._averaged(lambda *z: self.full.drift_interval(*z, level=level), t, x, u))

    def diffusion_interval(
        self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None, *, level: float = 0.9
    ) -> Interval:
        return Interval(*self._averaged(lambda *z: self.full.diffusion_interval(*z, level=level), t, x, u))

    def _averaged(
        self, function: Callable[..., Any], t: ArrayLike, x: ArrayLike, u: ArrayLike | None
    ) -> list[Array]:
        """The arrays that `function` gives: exact at whole states, or else their mean over hidden ones."""
        (time, states, controls, single), n = as_inputs(self.names, t, x, u, self.n_hidden), len(self.floor)
        if states.shape[1] == n + self.n_hidden:
            return list(function(t, x, u))
        nodes = self.hidden_law(True).nodes(states, controls)
        means = sum(np.array(function(time, some, controls)) / len(nodes) for some in nodes)
        measured = np.asarray(means)[:, :, :n][..., :n]  # a diffusion has two axes of states
        return list(measured[:, 0] if single else measured)

    def outside_data(self, run: Experiment) -> list[str]:
        hidden = tuple(map(leaving, self.record.hidden_states))
        findings = self.full.outside_data(whole_of(self, run))
        return [f"the hidden state {text}" if text.startswith(hidden) else text for text in findings]


def with_hidden_states(full: LearnedSDE, n_hidden: int, delays: ArrayLike) -> LearnedSDE:
    """`full`, of which the last `n_hidden` states are not measured, and control j acts `delays[j]` late."""
    n, lags = len(full.names.state) - n_hidden, as_floats(delays, "delays")
    if n < 1 or n_hidden < 0:
        raise ValueError(f"n_hidden must be from 0 to {len(full.names.state) - 1}, not {n_hidden}")
    if lags.shape != (len(full.names.control),) or (lags < 0).any():
        raise ValueError(f"delays must be zero or positive, one for each control, not {lags.tolist()}")
    if not (n_hidden or lags.any()):
        return full
    changes: dict[str, Any] = {
        "names": replace(full.names, state=full.names.state[:n]),
        "floor": full.floor[:n],
        "record": replace(full.record, hidden_states=list(full.names.state[n:]), delays=lags.tolist()),
    }
    return HiddenSDE(**_parts(full) | changes, hidden_floor=full.floor[n:])


def _parts(model: LearnedSDE) -> dict[str, Any]:
    return {part.name: getattr(model, part.name) for part in fields(LearnedSDE) if part.init}


def load(path: PathLike) -> LearnedSDE:
    """Read a model that `model.save` wrote. No code in the file is run.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or comes from a newer version of sdefit.
    """
    return storage.load(path, lambda parts, *unseen: with_hidden_states(LearnedSDE(**parts), *unseen))
