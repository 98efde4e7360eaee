"""An experiment's expected information about the drift, and its excursions from a safe box."""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.limits import MAX_INNER_STEPS
from sdefit.compute.parallel import check_cancelled
from sdefit.data.domain import stack_inputs
from sdefit.decisions.grids import Schedule
from sdefit.model.draws import Ensemble
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.model.starts import Start
from sdefit.model.stepping import Scheme

STUDIED_PATHS = 8  # for each control, of those that are rehearsed
_STUDIED_TIMES = 40
_DIRECTIONS = 32  # of each drift's posterior: the most uncertain
_OVERSHOOT = 0.5826  # σ√h: how far a path strays between steps (Broadie, Glasserman and Kou, 1997)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Rehearsals of C controls.

    Attributes
    ----------
    inputs : (D, C, STUDIED_PATHS, times)
        Some of the paths, at evenly spaced times.
    excursions : (C, P)
        How far each path gets past a wall, in standard deviations; negative if it stays inside.
    """

    inputs: Array
    excursions: Array


class Rehearsal:
    """Paths from `start`, each under a drawn model, that meet the same noise under every control."""

    def __init__(
        self,
        ensemble: Ensemble,
        start: Start,
        knots: Array,
        step: float,
        box: tuple[Array, Array],
        rng: np.random.Generator,
    ) -> None:
        if (knots[-1] - knots[0]) / step > MAX_INNER_STEPS:
            raise ValueError(
                f"times span over {MAX_INNER_STEPS:,} steps of {step:.3g}; shorten the experiment"
            )
        self.scheme, self.starts, self.seed = Scheme(ensemble), start.states, rng.integers(2**63)
        domain = ensemble.model.domain
        scale = domain.scale[domain.states][: len(box[0])]  # the box is on the measured states
        self.low, self.high, self.scale = (row[:, None] for row in (*box, scale))
        self.schedule = Schedule(start, knots, min(step, np.ptp(knots) / _STUDIED_TIMES), domain.n_controls)
        self.times = self.schedule.times
        middles = knots[0] + (np.arange(_STUDIED_TIMES) + 0.5) * np.ptp(knots) / _STUDIED_TIMES
        self.repeats = np.diff(np.searchsorted(middles, self.times))

    def run(self, controls: Array) -> Outcome:
        """Try each of `controls` (C, pieces, d)."""
        rng, count, paths = np.random.default_rng(self.seed), len(controls), len(self.starts)
        x, inputs = np.tile(self.starts.T, count), []
        excursions = self._past_the_walls(x, np.zeros((len(x), 1)))
        for k, h in enumerate(np.diff(self.times).tolist()):
            check_cancelled()
            acting = np.broadcast_to(self.schedule.acting(controls, k), (count, controls.shape[2], paths))
            t, u = float(self.times[k]), acting.swapaxes(0, 1).reshape(-1, count * paths)
            noise = np.tile(rng.standard_normal((2, len(x), paths)), count)
            step = self.scheme.step(t, h, x, lambda t, x, u=u: u, noise)  # type: ignore[misc]
            z = stack_inputs(t + h / 2, x + step.move, u).reshape(-1, count, paths)
            inputs += [z[:, :, :STUDIED_PATHS].copy()] * int(self.repeats[k])
            x = step.x
            stray = _OVERSHOOT * np.sqrt(diagonal_of(step.a) * h)
            excursions = np.maximum(excursions, self._past_the_walls(x, stray))
        return Outcome(np.stack(inputs, axis=3), np.nan_to_num(excursions, nan=1e100).reshape(count, paths))

    def _past_the_walls(self, x: Array, stray: Array) -> Array:
        x, stray = x[: len(self.low)], stray[: len(self.low)]
        return np.asarray(((np.maximum(self.low - x, x - self.high) + stray) / self.scale).max(0))


class Information:
    """The information about the drift, in nats, from `n_paths` individuals that are watched for `span`.

    Each state's drift is uncertain by `ψ(z) · ξ`, with ξ standard normal. Rows `A ξ` of unit noise
    then hold `½ log |I + Aᵀ A|`.
    """

    def __init__(self, model: LearnedSDE, n_paths: int, span: float) -> None:
        self.model, self.n_paths, self.interval = model.full, n_paths, span / _STUDIED_TIMES
        self.sensors = model.sensor_noise
        if model.n_hidden:  # taken to be read as well as the measured states and the control tell them
            self.sensors = np.append(self.sensors, np.linalg.norm(model.hidden_law(True).factor, axis=1))
        field = model.drift_field
        on_data = field.features.values(model.support[:, :500])
        self.directions = []
        for factor in field.widened_factor:
            used = factor[:, factor.any(0)]
            self.directions.append(used @ np.linalg.svd(on_data.T @ used, False)[2][:_DIRECTIONS].T)

    def __call__(self, inputs: Array) -> Array:
        """The information (C,) along the `inputs` of an `Outcome`; −∞ where the paths blow up."""
        model, shape = self.model, inputs.shape[1:]
        finite = np.asarray((np.abs(inputs) < 1e50).all((0, 2, 3)))
        z = np.where(finite[:, None, None], inputs, 0).reshape(len(inputs), -1)
        features, waves = model.drift_field.features.values(z), model.discrepancy.features(z)
        noise = diagonal_of(model.diffusion_at(z)) + 2 * self.sensors[:, None] ** 2 / self.interval
        total = np.zeros(shape[0])
        for i, (directions, size) in enumerate(zip(self.directions, model.discrepancy.sizes, strict=False)):
            loadings = np.vstack([directions.T @ features, size * waves]).T.reshape(*shape, -1)
            variance = np.broadcast_to(noise[i], z.shape[1]).reshape(*shape, 1) * self.interval
            variance = variance + (1e-4 * size * self.interval) ** 2 + 1e-300  # no state is read exactly
            rows = self._rows(
                loadings * self.interval, variance, z[model.domain.states][i].reshape(*shape, 1)
            )
            gram = rows.mT @ rows
            total += np.linalg.slogdet(np.eye(gram.shape[-1]) + gram).logabsdet.mean(1) / 2
        return np.where(finite & np.isfinite(total), total, -np.inf)

    def _rows(self, moves: Array, variance: Array, states: Array) -> Array:
        """Rows (C, experiments, rows, ξ), from each step's `moves` (C, paths, times, ξ) and their noise."""
        if not self.model.record.from_paths:  # a snapshot shows only how the mean has moved
            blur = (2 * states.var(1) + variance.mean(1)) / self.n_paths
            return np.asarray(moves.mean(1) / np.sqrt(blur))[:, None]
        together = 2 ** int(np.log2(min(self.n_paths, STUDIED_PATHS)))
        rows = moves * np.sqrt(self.n_paths / together / variance)
        return np.asarray(rows.reshape(len(rows), -1, together * _STUDIED_TIMES, rows.shape[-1]))
