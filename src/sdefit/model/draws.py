"""Models that fit the data about as well as a learned one: its posterior, and its discrepancy."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.compute.parallel import BLOCK_VALUES, slices
from sdefit.data.domain import stack_inputs
from sdefit.model.arguments import check_channels
from sdefit.model.discrepancy import Discrepancy, noise_factor
from sdefit.model.roots import by_runs, diagonal_of

if TYPE_CHECKING:
    from sdefit.model.learned import LearnedSDE

UNCERTAIN_MODELS = 32


@dataclass(frozen=True, eq=False)
class Departure:
    """K draws of a discrepancy, with `weights` (K, n + 1, w). Point p meets the (p mod K)th."""

    discrepancy: Discrepancy
    weights: Array

    def applied(self, z: Any, drift: Any, entries: Any) -> tuple[Any, Any]:
        """The drift (n, P) and the diffusion's entries (k, P) at inputs `z`, after the departure."""
        shifts = _in_turn(self.weights, self.discrepancy.features(z))
        return drift + shifts[:-1, :], entries * noise_factor(shifts[-1:, :])


class Ensemble:
    """`count` draws of `model` that step together. In `coefficients`, path p follows the (p mod count)th."""

    def __init__(self, model: "LearnedSDE", count: int, rng: np.random.Generator) -> None:
        self.model, self.fields = model, (model.drift_field, model.diffusion_field)
        noise = rng.standard_normal((model.drift_field.covariance_factor.shape[2], count))
        self.weights = [f.weights + np.moveaxis(f.widened_factor @ noise, 2, 0).copy() for f in self.fields]
        self.departure = Departure(model.discrepancy, model.discrepancy.draw_weights(rng, count))

    @property
    def count(self) -> int:
        return len(self.departure.weights)

    def __getitem__(self, which: Array | slice) -> "Ensemble":
        some = copy(self)
        some.weights = [weights[which] for weights in self.weights]
        some.departure = replace(self.departure, weights=self.departure.weights[which])
        return some

    def coefficients(self, t: float, x: Array, u: Array) -> tuple[Array, Array]:
        z = stack_inputs(t, x, u)
        in_runs = _dealt(z, self.count)
        drift, entries = (_dealt(self.outputs(i, in_runs), z.shape[1] // self.count) for i in range(2))
        drift, entries = self.departure.applied(z, drift, entries)
        return drift, self.model.bounded_below(entries)

    def outputs(self, index: int, z: Any) -> Any:
        """The drift's field (0) or the diffusion's (1), at `z` (D, P) in equal runs, one for each draw."""
        xp, field = namespace(z), self.fields[index]
        clipped = field.features.domain.clip(z)

        def some(draws: slice, points: slice) -> Any:
            pieces = field.features.pieces(z[:, points], clipped[:, points], xp)
            return by_runs(self.weights[index][draws], pieces[0] if len(pieces) == 1 else xp.concat(pieces))

        values = _blockwise(some, z, self.count, field.features.size)
        return values + xp.asarray(field.slope) @ (z - clipped) if index == 0 else values


class Cohort:
    """An ensemble's coefficients for `paths` in equal runs, one for each draw, as the simulator steps them.

    The departure costs far more than most models do, and is smooth, so `depart` fixes it for a whole step.
    """

    def __init__(self, ensemble: Ensemble, paths: int, xp: Any) -> None:
        self.ensemble, self.model, self.xp = ensemble, ensemble.model, xp
        self.weights = ensemble.departure.weights.astype(np.float32)
        self.scales_noise = bool(self.weights[:, -1].any())
        self.shift = self.factor = self.constant = None
        if not ensemble.weights[1][:, :, ensemble.fields[1].features.inputs.any(1)].any():
            # Each draw's matrix is then factored once, and the departure scales its noise afterwards.
            a = self.model.bounded_below(ensemble.outputs(1, self.model.support[:, [0] * ensemble.count]))
            variances = np.repeat(diagonal_of(a), paths // ensemble.count, axis=1)
            self.constant = xp.asarray(variances if a.ndim == 2 else a)
            self.least = xp.asarray(self.model.floor[:, None] / (variances + 1e-300))

    def depart(self, t: float, x: Any, u: Any) -> Any:
        """Fix the departure at these inputs. Returns a gain (n, P) that the noise still needs, or None."""
        check_channels(self.model.names, u.shape[0])
        xp, z, discrepancy = self.xp, stack_inputs(t, x, u), self.ensemble.departure.discrepancy

        def some(draws: slice, points: slice) -> Any:
            features = discrepancy.rough_features(z[:, points])
            if features is None:
                return xp.zeros((x.shape[0] + 1, points.stop - points.start), dtype=xp.float32)
            return by_runs(self.weights[draws], features)

        shifts = xp.astype(_blockwise(some, z, len(self.weights), len(discrepancy.landmarks)), xp.float64)
        self.shift = shifts[:-1, :]
        if not self.scales_noise:
            return None
        self.factor = noise_factor(shifts[-1:, :])
        return None if self.constant is None else xp.sqrt(xp.maximum(self.factor, self.least))

    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        z = stack_inputs(t, x, u)
        drift = self.ensemble.outputs(0, z) + self.shift
        if self.constant is not None:
            return drift, self.constant
        entries = self.ensemble.outputs(1, z)
        return drift, self.model.bounded_below(entries if self.factor is None else entries * self.factor)


def in_runs(paths: Array, count: int) -> Array:
    """Consecutive `paths`, continued to a multiple of `count`, in the order that a `Cohort` wants."""
    return np.asarray(paths[0] + np.arange(len(paths) + -len(paths) % count).reshape(-1, count).T.ravel())


def _blockwise(function: Callable[[slice, slice], Any], z: Any, count: int, features: int) -> Any:
    """Join `function(draws, points)` over blocks of the `count` runs of `z`, each of which fits in cache."""
    run = z.shape[1] // count
    if not isinstance(z, np.ndarray) or z.shape[1] * features <= BLOCK_VALUES:
        return function(slice(None), slice(0, z.shape[1]))
    blocks = slices(count, max(BLOCK_VALUES // (run * features), 1))
    return np.hstack([function(block, slice(block.start * run, block.stop * run)) for block in blocks])


def _dealt(columns: Array, hands: int) -> Array:
    """Columns 0, hands, 2 hands, ..., then 1, 1 + hands, ..., and so on."""
    return columns.reshape(len(columns), -1, hands).swapaxes(1, 2).reshape(columns.shape)


def _in_turn(weights: Array, features: Any) -> Any:
    """Outputs (k, P) from `features` (F, P), where point p takes the (p mod K)th of `weights` (K, k, F)."""
    xp, (count, outputs, size) = namespace(features), weights.shape
    grouped = xp.permute_dims(xp.reshape(features, (size, -1, count)), (2, 0, 1))
    return xp.reshape(xp.permute_dims(xp.asarray(weights) @ grouped, (1, 2, 0)), (outputs, -1))
