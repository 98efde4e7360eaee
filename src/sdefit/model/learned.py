"""The `SDE` that `fit` returns."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, namespace, spaced
from sdefit.compute.files import PathLike
from sdefit.data.domain import TIME, Domain, stack_inputs, state_input
from sdefit.data.experiment import Experiment, Names
from sdefit.model import intervals, storage
from sdefit.model.arguments import as_inputs, check_channels
from sdefit.model.discrepancy import Discrepancy
from sdefit.model.draws import UNCERTAIN_MODELS, Departure, Ensemble
from sdefit.model.field import Field
from sdefit.model.filtering import Filter
from sdefit.model.intervals import Interval
from sdefit.model.observation import Observation
from sdefit.model.record import Record
from sdefit.model.roots import diagonal_of, root, square
from sdefit.model.sde import SDE

_DISCREPANCY = 0.5  # relative to each coefficient's own size


@dataclass(frozen=True, eq=False, repr=False)
class LearnedSDE(SDE):
    """An `SDE` with kernel coefficients, and a record of how they were learned.

    Attributes
    ----------
    drift_field : n outputs
    diffusion_field : n outputs for a diagonal matrix, or the n(n + 1)/2 of its upper triangle
    floor : (n,)
        κ: the diffusion is at least `diag(floor)` everywhere.
    support : (D, P)
        A sample of the training inputs, which says where the data was.
    record : Record
        The method, the hyperparameters in use, and what the fit found out about the data.
    unmeasured : int
        How many of the last states no sensor reads.
    departure : optional
        How a model from `draw` differs from its fields away from the data.
    readings : (1 + n + d, P), optional
        Where `support` is estimated, a sample of the training rows as they were logged, to know them again.
    """

    names: Names = field()  # no default, unlike a handwritten SDE
    drift_field: Field
    diffusion_field: Field
    floor: Array
    support: Array
    record: Record
    departure: Departure | None = None
    readings: Array | None = None
    unmeasured: int = 0

    @property
    def domain(self) -> Domain:
        return self.drift_field.features.domain

    @property
    def full(self) -> "LearnedSDE":
        return self

    @property
    def typical_inputs(self) -> Array | None:
        return self.support if self.support.shape[1] > 1 else None

    @property
    def sensor_noise(self) -> Array:
        return np.array(self.record.sensor_noise or [0.0] * self.domain.n_states)

    def sensor_noise_interval(self, *, level: float = 0.9) -> Interval:
        """`.low` and `.high` (n,) around `sensor_noise`. They meet where it was given, and not estimated."""
        if not self.record.sensor_variance_error:
            raise ValueError("this model has no estimate of its sensors' noise; fit tracked paths to get one")
        half = intervals.deviations(level) * np.array(self.record.sensor_variance_error)
        return Interval(*np.sqrt(np.maximum([self.sensor_noise**2 - half, self.sensor_noise**2 + half], 0)))

    @cached_property
    def observation(self) -> Observation:
        if not self.record.observation:
            return Observation.independent(self.sensor_noise)
        return Observation(**{key: np.array(value, float) for key, value in self.record.observation.items()})

    def as_filter(self, domain: Domain) -> Filter:
        return Filter(
            lambda z: (self._departed(z)[0] if self.departure else self.drift_field(z)).T,
            lambda z: self.as_matrices(self.diffusion_at(z), z.shape[1]),
            self.observation,
            domain,
        )

    def summary(self) -> str:
        """What was fitted and how, in a few lines."""
        return self.record.describe(self.names)

    def __repr__(self) -> str:
        return self.summary()

    def save(self, path: PathLike) -> None:
        storage.save(self, path)

    def draw(self, rng: np.random.Generator) -> "LearnedSDE":
        """Another model that fits the data about as well, and differs more the farther from it."""
        if self.departure:
            return self
        if self.why_certain:
            warnings.warn(self.why_certain, stacklevel=2)
        noise = rng.standard_normal(self.drift_field.covariance_factor.shape[2:])
        drift, diffusion = self.drift_field.perturbed(noise), self.diffusion_field.perturbed(noise)
        departure = Departure(self.discrepancy, self.discrepancy.draw_weights(rng, 1))
        return replace(self, drift_field=drift, diffusion_field=diffusion, departure=departure)

    def ensemble(self, rng: np.random.Generator) -> Ensemble | None:
        if self.departure:
            return None
        if self.why_certain:
            warnings.warn(self.why_certain, stacklevel=3)
        return Ensemble(self.full, UNCERTAIN_MODELS, rng)

    def drift_interval(
        self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None, *, level: float = 0.9
    ) -> Interval:
        """`.low` and `.high` around `drift(t, x, u)`, for each value by itself. They part away from the data.

        Raises
        ------
        ValueError
            For a fit to snapshots alone, which do not identify the drift; use `forecast_interval`.
        """
        time, states, controls, single = as_inputs(self.names, t, x, u)
        ends = intervals.drift_interval(self, stack_inputs(time, states.T, controls.T), level)
        return Interval(*(end[0] for end in ends)) if single else ends

    def diffusion_interval(
        self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None, *, level: float = 0.9
    ) -> Interval:
        """As `drift_interval`, around each entry of `diffusion(t, x, u)`."""
        time, states, controls, single = as_inputs(self.names, t, x, u)
        ends = intervals.diffusion_interval(self, stack_inputs(time, states.T, controls.T), level)
        return Interval(*(end[0] for end in ends)) if single else ends

    @property
    def why_certain(self) -> str | None:
        if self.departure:
            return "a drawn model has no uncertainty of its own; use the model that it was drawn from"
        if not self.drift_field.covariance_factor.size:
            return 'the strong form gives no estimate of its uncertainty on the data; fit with method="auto"'
        return None

    @cached_property
    def discrepancy(self) -> Discrepancy:
        """What the chosen terms may get wrong away from the data."""
        spread = self.domain.scale[self.domain.states]
        # A drift of about zero says nothing of its size elsewhere; one that confines the noise does.
        confining = diagonal_of(self.diffusion_at(self.support)).mean(1) / (2 * spread)
        drift = np.sqrt(np.mean(self.drift_field(self.support) ** 2, axis=1) + confining**2)
        sizes = _DISCREPANCY * np.append(drift, self.record.settings.get("diffusion") != "constant")
        # The data says nothing of where a hidden state has been, beyond what the model makes of it.
        hidden = state_input(np.arange(len(spread) - self.unmeasured, len(spread))).tolist()
        return Discrepancy.around(
            self.domain, self.support, sizes, hidden + [TIME] * (not self._trends_in_time)
        )

    @property
    def _trends_in_time(self) -> bool:
        return self.drift_field.trends_in_time or self.diffusion_field.trends_in_time

    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        check_channels(self.names, u.shape[0])
        z = stack_inputs(t, x, u)
        return self._departed(z) if self.departure else (self.drift_field(z), self.diffusion_at(z))

    def _departed(self, z: Any) -> tuple[Any, Any]:
        assert self.departure
        drift, entries = self.departure.applied(z, self.drift_field(z), self.diffusion_field(z))
        return drift, self.bounded_below(entries)

    def diffusion_at(self, z: Any) -> Any:
        """`a` at inputs (D, P): (n, P) if diagonal, else (n, n, P). If constant, P is one."""
        if self.departure:
            return self._departed(z)[1]
        if self._constant_diffusion is not None:
            return namespace(z).asarray(self._constant_diffusion)
        return self.bounded_below(self.diffusion_field(z))

    @cached_property
    def _constant_diffusion(self) -> Array | None:
        if self.diffusion_field.inputs.any():
            return None
        return np.asarray(self.bounded_below(self.diffusion_field(self.support[:, :1])))

    @cached_property
    def entry_of(self) -> Array:
        """For each element of the matrix, its place in the upper triangle."""
        n = self.domain.n_states
        table = np.zeros((n, n), int)
        table[np.triu_indices(n)] = np.arange(n * (n + 1) // 2)
        return np.maximum(table, table.T)

    @cached_property
    def noise_scale(self) -> Array:
        variances = self.diffusion_field(self.support)[np.diagonal(self.entry_of)]
        return np.asarray(np.sqrt(np.abs(variances).mean(1) + self.floor + 1e-300))

    def bounded_below(self, entries: Any) -> Any:
        """`a` from the outputs of `diffusion_field`, raised where needed to be at least the floor."""
        xp, n = namespace(entries), self.domain.n_states
        floor = xp.asarray(self.floor)
        if entries.shape[0] == n:
            return xp.maximum(entries, floor[:, None])
        matrices = xp.reshape(xp.take(entries, xp.asarray(self.entry_of.ravel()), axis=0), (n, n, -1))
        least = (xp.eye(n) * floor)[:, :, None]
        return square(root(matrices - least, xp.asarray(self.noise_scale))) + least

    def _drift(self, t: Any, x: Array, u: Array) -> Array:
        z = stack_inputs(t, x.T, u.T)
        return np.asarray((self._departed(z)[0] if self.departure else self.drift_field(z)).T)

    def _diffusion(self, t: Any, x: Array, u: Array) -> Array:
        return self.as_matrices(self.diffusion_at(stack_inputs(t, x.T, u.T)), len(x))

    def as_matrices(self, a: Array, count: int) -> Array:
        """Either form that `diffusion_at` gives, as (count, n, n)."""
        n = len(a)
        matrices = a.T[:, :, None] * np.eye(n) if a.ndim == 2 else a.transpose(2, 0, 1)
        return np.broadcast_to(matrices, (count, n, n))

    def outside_data(self, run: Experiment) -> list[str]:
        """In plain words, each way in which simulated paths leave the range of the training data."""
        z = visited_inputs(run)
        low, high = self.domain.low, self.domain.high
        slack = (0.05 * (high - low) + 1e-9 * self.domain.scale)[:, None]
        digits = 4 + np.log10(1 + np.abs(self.domain.mean) / self.domain.scale).astype(int)
        share = ((z < low[:, None] - slack) | (z > high[:, None] + slack)).mean(2).max(0)
        return [
            f"{leaving(name)} ({low[i]:.{digits[i]}g} to {high[i]:.{digits[i]}g})"
            + (f", {self._beyond_the_times}" if i == TIME else f" on {share[i]:.0%} of the paths")
            for i, name in enumerate(self.names.inputs)
            if share[i] > 0.05
        ] + self._from_one_state(run)

    def _from_one_state(self, run: Experiment) -> list[str]:
        """Snapshots may put down to the first clouds' own width what is really noise along the way."""
        if self.record.from_paths or len(run.states) < 2 or np.ptp(run.states[:, 0], axis=0).any():
            return []
        first = self.support[self.domain.states, self.support[TIME] == self.support[TIME].min()]
        if np.unique(first, axis=1).shape[1] < max(first.shape[1] / 2, 5):  # the data began at points too
            return []
        return [
            "it starts from one state, but snapshots of wide clouds do not show how far one individual "
            "strays, so its spread may be far too small; start from a sample of the population"
        ]

    @property
    def _beyond_the_times(self) -> str:
        if self._trends_in_time:
            return "beyond which the model's dependence on time is unknown and is held at its nearest value"
        if self.drift_field.inputs[:, TIME].any() or self.diffusion_field.inputs[:, TIME].any():
            return "so the model's periodic forcing is assumed to go on"
        return "which is harmless if the system stays the same, since the model does not depend on time"


def leaving(name: str) -> str:
    """How a finding of `outside_data` about this input begins."""
    return f"{name} leaves the range of the training data"


def visited_inputs(run: Experiment) -> Array:
    """Inputs (times, D, paths) along a sample of simulated paths."""
    paths = np.arange(0, len(run.states), -(-len(run.states) // 200))
    columns = spaced(len(run.times), 25)
    control, states = run.control.for_paths(paths), run.states[np.ix_(paths, columns)].swapaxes(0, 1)
    times = run.times[columns].tolist()
    return np.stack([stack_inputs(t, x.T, control.at(t, x).T) for t, x in zip(times, states, strict=True)])
