"""Risk measures of a sample of losses (section 4.4 of the paper), and their errors. High losses are bad."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats

RiskName: TypeAlias = Literal["cvar", "value_at_risk", "variance"]

# A measure's value, and its influence function: moving one of P losses from `a` to `b` changes the
# value by about (influence(b) − influence(a)) / P. Error bars and gradients both follow from that.
Influence: TypeAlias = Callable[[Array], Array]
Measured: TypeAlias = tuple[float, Influence]


@dataclass(frozen=True, repr=False)
class Estimate:
    """A Monte Carlo estimate and its standard error, which is infinite if the paths are too few to tell."""

    value: float
    error: float

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.5g} ± {self.error:.2g}"


def standard_error(values: Array, groups: int) -> float:
    """Of the mean of `values`, where only entries a multiple of `groups` apart may be dependent."""
    sums = np.bincount(np.arange(len(values)) % groups, values - values.mean())
    if len(sums) < 2:
        return np.inf
    return float(np.sqrt(sums @ sums * len(sums) / (len(sums) - 1)) / len(values))


def cvar(losses: ArrayLike, *, tail: float = 0.05) -> float:
    """The conditional value at risk (Eq. 32): the mean of the highest share `tail` of `losses` (P,).

    A loss on the edge of the tail counts in part.
    """
    return _cvar(_sample(losses), check_tail(tail))[0]


def value_at_risk(losses: ArrayLike, *, tail: float = 0.05) -> float:
    """The lowest of `losses` (P,) that at most a share `tail` of them exceed."""
    return threshold(_sample(losses), check_tail(tail))


def check_tail(tail: float) -> float:
    if not 0 < tail <= 1:
        raise ValueError(f"tail must be above 0 and at most 1, such as 0.05 for the worst 5%, not {tail}")
    return tail


def _sample(losses: ArrayLike) -> Array:
    sample = as_floats(losses, "losses")
    if sample.ndim != 1 or not sample.size:
        raise ValueError(f"losses must have shape (P,), one for each path, not {sample.shape}")
    return sample


def threshold(losses: Array, tail: float) -> float:
    """The value at risk, with tails beyond 0 and 1 giving the extremes."""
    above = int(np.clip(tail * len(losses) * (1 + 1e-12), 0, len(losses) - 1))
    return float(np.partition(losses, -1 - above)[-1 - above])


def _cvar(losses: Array, tail: float) -> Measured:
    edge = threshold(losses, tail)

    def influence(values: Array) -> Array:
        return np.maximum(values - edge, 0) / tail

    return edge + float(influence(losses).mean()), influence


def _smoothed_value_at_risk(losses: Array, tail: float) -> Measured:
    """The mean of the quantiles near the value at risk, which by itself rests on a single path."""
    wide, narrow = min(1.4 * tail, 1.0), 0.6 * tail
    (outer, outer_influence), (inner, inner_influence) = _cvar(losses, wide), _cvar(losses, narrow)

    def influence(values: Array) -> Array:
        return (wide * outer_influence(values) - narrow * inner_influence(values)) / (wide - narrow)

    return (wide * outer - narrow * inner) / (wide - narrow), influence


def _variance(losses: Array, tail: float) -> Measured:
    mean = losses.mean()
    return float(losses.var()), lambda values: (values - mean) ** 2


MEASURES: dict[str, Callable[[Array, float], Measured]] = {
    "cvar": _cvar,
    "value_at_risk": _smoothed_value_at_risk,
    "variance": _variance,
}
