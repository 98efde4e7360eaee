"""States that are constant, or linear functions of other states, such as a column logged twice.

They carry no information, and their clouds are flat, which rows cannot weigh. So they are
left out of the fit, and follow the other states in the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array, varies
from sdefit.data.controls import Feedback
from sdefit.data.domain import Domain, stack_inputs, state_input
from sdefit.data.experiment import Experiment, Names
from sdefit.estimators.settings import Settings
from sdefit.model.field import Field
from sdefit.model.hidden import with_hidden_states
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import Observation

_EXACT = 1e-9  # of a state's standard deviation


@dataclass(frozen=True, eq=False)
class Redundancy:
    """All the states are `offset + expansion @ x[kept]`."""

    kept: list[int]
    expansion: Array
    offset: Array
    names: Names

    @classmethod
    def among(cls, runs: list[Experiment]) -> "Redundancy | None":
        some = [table for run in runs[:: 1 + len(runs) // 100] for table in _tables(run)]
        x = np.vstack([table[:: 1 + len(table) * len(some) // 4000] for table in some])
        x = x[~np.isnan(x).any(1)]
        if len(x) < 3 * x.shape[1]:
            return None
        centred = x - x.mean(0)
        kept: list[int] = []
        for i, column in enumerate(centred.T):
            left = column - centred[:, kept] @ np.linalg.lstsq(centred[:, kept], column)[0]
            if np.abs(left).max() > _EXACT * column.std() + 1e-13 * np.abs(x[:, i]).max():
                kept.append(i)
        if len(kept) in (0, x.shape[1]):
            return None
        scale = centred[:, kept].std(0)
        shares = np.linalg.lstsq(centred[:, kept] / scale, centred)[0].T
        expansion = np.where(np.abs(shares) > _EXACT * centred.std(0)[:, None], shares, 0) / scale
        expansion[~varies(x)] = 0
        found = cls(kept, expansion, x.mean(0) - expansion @ x.mean(0)[kept], runs[0].names)
        slack = 100 * _EXACT * x.std(0) + 1e-11 * np.abs(x).max(0)
        everywhere = all(
            (np.abs(found._whole(c[:, kept]) - c) > slack).sum() == 0 for r in runs for c in _tables(r)
        )
        return found if everywhere else None

    def reduced(self, run: Experiment) -> Experiment:
        states = run.states[:, :, self.kept] if run.tracked else tuple(c[:, self.kept] for c in run.samples)
        names = replace(self.names, state=tuple(self.names.state[i] for i in self.kept))
        control = run.control
        if isinstance(control, Feedback):
            control = Feedback(partial(self._respond, control))
        return replace(run, observations=states, names=names, control=control)

    def reduced_settings(self, settings: Settings) -> Settings:
        scales = settings.scales_for(self.names)
        floor = settings.per_state("floor", self.names)
        sensor = settings.per_state("sensor_noise", self.names)
        return replace(
            settings,
            length_scales=None if scales is None else scales[self._inputs],
            floor=None if floor is None else floor[self.kept],
            sensor_noise=None if sensor is None else sensor[self.kept],
        )

    def restored(self, model: LearnedSDE) -> LearnedSDE:
        """A model of the kept states, as one of them all."""
        if model.full is not model:
            hidden, n = model.record.hidden_states, len(self.offset)
            wider = Redundancy(
                [*self.kept, *range(n, n + len(hidden))],
                block_diag(self.expansion, np.eye(len(hidden))),
                np.append(self.offset, np.zeros(len(hidden))),
                replace(self.names, state=(*self.names.state, *hidden)),
            )
            return with_hidden_states(wider.restored(model.full), len(hidden), model.delays)
        small, n = model.domain, len(self.offset)
        t, x, u = small.split(model.support)
        support = stack_inputs(t, self._whole(x).T, u.T)
        domain = Domain.around(support, n)
        for name in ("mean", "scale", "low", "high"):
            getattr(domain, name)[self._inputs] = getattr(small, name)
        entries = np.eye(len(model.diffusion_field.weights))
        matrices = (
            entries[:, :, None] * entries if len(entries) == small.n_states else entries[:, model.entry_of]
        )
        mixing = (self.expansion @ matrices @ self.expansion.T)[:, *np.triu_indices(n)].T
        floor = np.zeros(n)
        floor[self.kept] = model.floor
        scales = np.full(domain.size, np.inf)
        scales[self._inputs] = np.resize(model.record.settings["length_scales"], small.size)
        noise = self.expansion @ model.observation.covariance(model.sensor_noise**2) @ self.expansion.T
        sensors, errors = Observation(noise, np.zeros(n), np.zeros(n)), model.record.sensor_variance_error
        copies = [name for i, name in enumerate(self.names.state) if i not in self.kept]
        record = replace(
            model.record,
            settings=model.record.settings | {"length_scales": scales.tolist(), "floor": floor.tolist()},
            sensor_noise=np.sqrt(sensors.additive.diagonal()).tolist(),
            sensor_variance_error=(self.expansion**2 @ errors).tolist() if errors else [],
            observation=sensors.as_lists(),
            decisions=model.record.decisions
            | {"left out": f"{', '.join(copies)}, which the others determine"},
        )
        drift = self._field(model.drift_field, self.expansion, domain)
        return LearnedSDE(
            self.names, drift, self._field(model.diffusion_field, mixing, domain), floor, support, record
        )

    @property
    def _inputs(self) -> Array:
        """Where the reduced model's inputs are among all the inputs."""
        left_out = np.setdiff1d(np.arange(len(self.offset)), self.kept)
        return np.delete(np.arange(len(self.names.inputs)), state_input(left_out))

    def _whole(self, x: Array) -> Array:
        return np.asarray(self.offset + x @ self.expansion.T)

    def _respond(self, control: Feedback, t: float, x: Array) -> Array:
        return control.at(t, self._whole(x))

    def _field(self, field: Field, mixing: Array, domain: Domain) -> Field:
        slope = mixing @ field.slope @ np.eye(domain.size)[self._inputs]
        factor = np.tensordot(mixing, field.covariance_factor, 1)
        return Field(field.features.embedded(domain, self._inputs), mixing @ field.weights, slope, factor)


def _tables(run: Experiment) -> Sequence[Array]:
    """The observations as a few arrays (rows, n), with no copy."""
    if not run.tracked:
        return run.samples
    return list(run.states if len(run.states) < len(run.times) else run.states.swapaxes(0, 1))
