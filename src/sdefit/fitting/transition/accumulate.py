"""The normal equations of a set of steps.

Each coefficient `f` has a target `y` whose mean, given the step's start, is `(f(start) + f(end)) / 2` to
second order. The end is correlated with the noise, so it cannot be a regressor. Instead the pilot's
residual `y − (f̂(start) + f̂(end)) / 2` is added to `f̂` at the instruments, and that sum is regressed on
the features there. The fixed point is the instrumental-variable estimate, and each round contracts to it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.arrays import Array, Device, device_namespace, namespace, to_numpy
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout, Output
from sdefit.fitting.transition.noise import DIFFUSION_FLOOR, DRIFT_FLOOR, Residuals, StepNoise
from sdefit.fitting.transition.steps import Pace, Steps
from sdefit.kernels.parallel import block_slices, check_cancelled, slices
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of

_CHUNK = {"cpu": 16384, "cuda": 1 << 18}
_WIDEST = 100  # past this many features, short blocks cost the matrix product more than the cache gains
_STEP_ERROR = 0.005  # of a step's squared deterministic move: what the time rule may leave in a residual


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Everything that a worker needs to turn steps into normal equations."""

    layout: Layout
    pilot: LearnedSDE
    noise: StepNoise
    pace: Pace
    sensor_is_known: bool
    device: Device

    def __call__(self, steps: Steps) -> "Sums":
        xp, total = device_namespace(self.device), Sums.none()
        for chunk in slices(len(steps), _CHUNK[self.device]):
            check_cancelled()
            total += self._sums(_Targets(self, Residuals(steps[chunk].on(xp), self.pilot, self.pace)))
        return total

    def equations(self, sums: "Sums") -> list[NormalEquations]:
        systems = []
        for k, (output, moment) in enumerate(zip(self.layout.outputs, sums.moments, strict=True)):
            leader = self._leaders[k]
            shared, own = sums.grams[leader], np.searchsorted(self._columns[leader], output.columns)
            precision = self._precision(output)
            systems.append(
                NormalEquations(precision * shared[np.ix_(own, own)], precision * moment[own], sums.count)
            )
        return systems

    @cached_property
    def uniform(self) -> bool:
        """Whether the noise is the same everywhere, so that outputs can share their weights."""
        return not (self.noise.sensor.any() or self.pilot.diffusion_field.inputs.any())

    @cached_property
    def _leaders(self) -> list[int]:
        """For each output, the one whose Gram matrix it is cut from."""
        outputs, leaders = self.layout.outputs, list(range(len(self.layout.outputs)))
        for is_drift in (True, False) if self.uniform else ():
            group = [k for k, output in enumerate(outputs) if output.is_drift == is_drift]
            columns = [outputs[k].columns for k in group]
            if group and len(np.unique(np.concatenate(columns))) ** 2 <= sum(
                len(c) * (len(c) + 50) for c in columns
            ):
                for k in group:
                    leaders[k] = group[0]
        return leaders

    @cached_property
    def _columns(self) -> dict[int, Array]:
        groups = list(zip(self._leaders, self.layout.outputs, strict=True))
        return {k: np.unique(np.concatenate([o.columns for j, o in groups if j == k])) for k in self._leaders}

    @cached_property
    def levels(self) -> Array:
        """Each state's squared residual per unit time, as the diffusion's rows expect it."""
        speeds = (self.pilot.drift_field(self.pilot.support) ** 2).mean(1)
        sensor = 2 * self.noise.sensor / self.pace.typical
        return np.asarray(self.noise.diffusion + sensor + _STEP_ERROR * self.pace.typical * speeds)

    def entry_precisions(self, pattern: Array) -> Array:
        """For an output of the diffusion, the information in each entry of the upper triangle."""
        spreads = self.levels * np.sqrt(self.noise.tails)
        variances = np.outer(spreads, spreads) * (1 + np.eye(len(pattern)))
        return np.asarray(np.triu(pattern**2) / variances)

    def _precision(self, output: Output) -> float:
        if output.is_drift:
            return float(output.pattern @ (1 / (self.noise.diffusion * self.noise.memory)))
        return float(self.entry_precisions(output.pattern).sum())

    def _sums(self, targets: "_Targets") -> "Sums":
        layout, z = self.layout, targets.instruments
        xp = namespace(z)
        rows = [targets.of(output) for output in layout.outputs]
        roots = {leader: xp.sqrt(rows[leader][0]) for leader in self._columns}
        members = {leader: [k for k, j in enumerate(self._leaders) if j == leader] for leader in roots}
        scaled = {j: xp.stack([rows[k][1] * roots[j] for k in members[j]], axis=1) for j in roots}
        grams: dict[int, Any] = dict.fromkeys(roots, 0.0)
        moments: dict[int, Any] = dict.fromkeys(roots, 0.0)
        sources = {j: layout.features_of(layout.outputs[j]) for j in roots}
        widest = max(features.size for features in sources.values())
        for block in (
            block_slices(z.shape[1], min(widest, _WIDEST)) if self.device == "cpu" else [slice(0, z.shape[1])]
        ):
            values = {features: features.values(z[:, block]) for features in set(sources.values())}
            for j, columns in self._columns.items():
                design = xp.take(values[sources[j]], xp.asarray(columns), axis=0)
                design *= roots[j][block]
                grams[j] = grams[j] + design @ design.T
                moments[j] = moments[j] + design @ scaled[j][block, :]
        return Sums(
            {j: to_numpy(gram) for j, gram in grams.items()},
            [to_numpy(moments[j])[:, members[j].index(k)] for k, j in enumerate(self._leaders)],
            targets.count,
        )


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over steps, before each output's noise level scales them."""

    grams: dict[int, Any]
    moments: list[Any]
    count: int

    @classmethod
    def none(cls) -> "Sums":
        return cls({}, [], 0)

    def __add__(self, other: "Sums") -> "Sums":
        if not (self.count and other.count):
            return self if self.count else other
        return Sums(
            {k: gram + other.grams[k] for k, gram in self.grams.items()},
            [mine + theirs for mine, theirs in zip(self.moments, other.moments, strict=True)],
            self.count + other.count,
        )


class _Targets:
    """For one chunk of steps: each output's relative weights and targets."""

    def __init__(self, job: Accumulator, residuals: Residuals) -> None:
        self.job, self.residuals, self.steps = job, residuals, residuals.steps
        self.xp, self.durations = namespace(self.steps.start), self.steps.durations
        self.instruments = job.noise.instruments(residuals)
        self.trust, self.count = residuals.trust, len(self.steps)
        if job.noise.sensor.any():  # a first step has no earlier state to serve as its instrument
            self.trust = self.trust * self.xp.astype(self.steps.has_previous, self.trust.dtype)

    def of(self, output: Output) -> tuple[Any, Any]:
        if output.is_drift:
            return self._drift(int(output.pattern.argmax()))
        precisions = self.job.entry_precisions(output.pattern)
        weight = target = 0.0
        for i, j in np.argwhere(precisions).tolist():
            share = float(precisions[i, j] / precisions.sum()) * self.trust
            if not self.job.uniform:
                share = share / (self._spread(i) * self._spread(j))
            weight, target = (
                weight + share,
                target + share * self._diffusion(i, j) / float(output.pattern[i, j]),
            )
        return weight, target / (weight + 1e-300)

    def _drift(self, i: int) -> tuple[Any, Any]:
        noise, weight = self.job.noise, self.trust * self.durations
        if not self.job.uniform:
            sensor = noise.sensor_share * 2 * float(noise.sensor[i] / noise.diffusion[i]) / self.durations
            weight = weight / (noise.relative(i, self._variances, DRIFT_FLOOR) + sensor)
        miss = self.residuals.current[i, :] / self.durations
        return weight, self._drift_at_instruments[i, :] + miss

    def _diffusion(self, i: int, j: int) -> Any:
        """The pilot's entry at the instruments, plus its error on the step."""
        residual, sensor = self.residuals.current, float(self.job.noise.sensor[i])
        product = residual[i, :] * residual[j, :]
        if i == j and sensor and self.job.sensor_is_known:
            product = product - 2 * sensor
        elif i == j and sensor:
            product = product + 2 * residual[i, :] * self.residuals.previous[i, :]
        fitted, on_step = (_entry(a, i, j) for a in (self._a_at_instruments, self._a_on_step))
        leak = float(self._leak[i, j]) * self.durations * self.durations
        return fitted + product / self.durations - on_step - leak

    @cached_property
    def _leak(self) -> Array:
        """Times Δt³, the variance that the drift carries from one state into another within a step."""
        jacobian, pilot = self.residuals.jacobian, self.job.pilot
        a = pilot.diffusion_at(pilot.support[:, :256]).mean(-1)
        a = np.diag(a) if a.ndim == 1 else a
        return np.asarray(jacobian @ a @ jacobian.T / 12)

    def _spread(self, i: int) -> Any:
        """State `i`'s squared residual here, as a multiple of its level."""
        noise = self.job.noise
        local = float(noise.diffusion[i]) * (noise.relative(i, self._variances, DIFFUSION_FLOOR) - 1)
        sensor = 2 * float(noise.sensor[i]) * (1 / self.durations - 1 / self.job.pace.typical)
        return 1 + (local + sensor) / float(self.job.levels[i])

    @cached_property
    def _drift_at_instruments(self) -> Any:
        if self.instruments is self.steps.start:
            return self.residuals.drift_at_start
        return self.job.pilot.drift_field(self.instruments)

    @cached_property
    def _a_at_instruments(self) -> Any:
        return self.job.pilot.diffusion_at(self.instruments)

    @cached_property
    def _a_on_step(self) -> Any:
        pilot, start = self.job.pilot, self.steps.start
        first = self._a_at_instruments if self.instruments is start else pilot.diffusion_at(start)
        return (first + pilot.diffusion_at(self.steps.end)) / 2

    @cached_property
    def _variances(self) -> Any:
        return diagonal_of(self._a_at_instruments)


def _entry(a: Any, i: int, j: int) -> Any:
    return a[i, j, :] if a.ndim == 3 else a[i, :] if i == j else 0.0
