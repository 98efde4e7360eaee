"""Models that fit the data about as well as a learned one: its posterior, and its discrepancy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.domain import stack_inputs
from sdefit.model.discrepancy import Discrepancy, noise_factor

if TYPE_CHECKING:
    from sdefit.model.learned import LearnedSDE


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
    """`count` draws of `model` that step together. Path p follows the (p mod count)th."""

    def __init__(self, model: "LearnedSDE", count: int, rng: np.random.Generator) -> None:
        self.model, self.fields = model, (model.drift_field, model.diffusion_field)
        noise = rng.standard_normal((model.drift_field.covariance_factor.shape[2], count))
        self.shifts = [np.moveaxis(field.widened_factor @ noise, 2, 0).copy() for field in self.fields]
        self.departure = Departure(model.discrepancy, model.discrepancy.draw_weights(rng, count))

    def coefficients(self, t: float, x: Array, u: Array) -> tuple[Array, Array]:
        z = stack_inputs(t, x, u)
        drift, entries = (
            field(z) + _in_turn(shifts, field.features.values(z))
            for field, shifts in zip(self.fields, self.shifts, strict=True)
        )
        drift, entries = self.departure.applied(z, drift, entries)
        return drift, self.model.bounded_below(entries)


def _in_turn(weights: Array, features: Any) -> Any:
    """Outputs (k, P) from `features` (F, P), where point p takes the (p mod K)th of `weights` (K, k, F)."""
    xp, (count, outputs, size) = namespace(features), weights.shape
    grouped = xp.permute_dims(xp.reshape(features, (size, -1, count)), (2, 0, 1))
    return xp.reshape(xp.permute_dims(xp.asarray(weights) @ grouped, (1, 2, 0)), (outputs, -1))
