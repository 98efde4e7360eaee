"""The hyperparameters that a user may pin. Whatever is left as None is chosen from the data."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, check_choice, check_positive
from sdefit.compute.limits import MAX_CENTRES, MAX_HIDDEN
from sdefit.data.experiment import Names
from sdefit.model.record import Constraint, Structure
from sdefit.terms.radial import KERNELS


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `fit`, checked. `fit` documents them."""

    diffusion: Structure = "auto"
    constraint: Constraint = "soft"
    kernel: str = "gaussian"
    length_scales: ArrayLike | Mapping[str, float] | None = None
    ridge: float | None = None
    centres: int | None = None
    floor: ArrayLike | None = None
    sensor_noise: ArrayLike | None = None
    hidden: int | Literal["auto"] = "auto"
    time_dependent: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        check_choice("diffusion", self.diffusion, get_args(Structure))
        check_choice("constraint", self.constraint, get_args(Constraint))
        check_choice("kernel", self.kernel, tuple(KERNELS))
        check_positive("ridge", self.ridge)
        if self.hidden != "auto" and not (
            isinstance(self.hidden, numbers.Integral) and 0 <= self.hidden <= MAX_HIDDEN
        ):
            raise ValueError(
                f'hidden must be "auto" or a whole number from 0 to {MAX_HIDDEN}, not {self.hidden!r}'
            )
        if self.time_dependent not in ("auto", True, False):
            raise ValueError(f'time_dependent must be "auto", True or False, not {self.time_dependent!r}')
        if self.hidden not in ("auto", 0) and not self.allows_hidden:
            raise ValueError(
                "a fit with hidden states chooses its own terms and diffusion; leave out length_scales, "
                'ridge, constraint="hard" and the diffusion\'s form, or pass hidden=0'
            )
        if self.centres is not None and not (
            isinstance(self.centres, numbers.Integral) and 1 <= self.centres <= MAX_CENTRES
        ):
            raise ValueError(
                f"centres must be a whole number between 1 and {MAX_CENTRES}, not {self.centres}: "
                "the solve grows with its cube"
            )

    @property
    def pins_terms(self) -> bool:
        return self.length_scales is not None or self.ridge is not None

    @property
    def allows_hidden(self) -> bool:
        pinned = self.pins_terms or self.constraint == "hard" or self.diffusion in ("scalar", "diagonal")
        return self.hidden != 0 and not pinned

    def scales_for(self, names: Names) -> Array | None:
        """The pinned length scale of each input, in the data's units. Infinity drops the input."""
        given = self.length_scales
        if given is None:
            return None
        if isinstance(given, Mapping):
            if set(given) != set(names.inputs):
                raise ValueError(f"length_scales must name each of {list(names.inputs)}, not {list(given)}")
            given = [given[name] for name in names.inputs]
        scales = one_each(given, "length_scales", names.inputs)
        if not (scales > 0).all():
            raise ValueError(f"length_scales must be positive (inf drops an input), not {scales.tolist()}")
        return scales

    def per_state(self, name: Literal["floor", "sensor_noise"], names: Names) -> Array | None:
        """A pinned `floor` or `sensor_noise`, with one value for each state."""
        given = getattr(self, name)
        if given is None:
            return None
        values = one_each(given, name, names.state)
        if not ((values >= 0) & (values < np.inf)).all():
            raise ValueError(f"{name} must be zero or positive, and finite, not {values.tolist()}")
        return values


def one_each(given: ArrayLike, name: str, labels: tuple[str, ...]) -> Array:
    values = np.asarray(given, dtype=float)
    if values.shape not in ((), (len(labels),)):
        raise ValueError(
            f"{name} must be one number, or one for each of {list(labels)}, not {values.tolist()}"
        )
    return np.full(len(labels), values)
