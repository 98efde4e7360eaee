"""The parts of a learned model, to and from a model file. docs/file-format.md describes the layout."""

from dataclasses import asdict
from typing import Any, TypedDict

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.files import PathLike
from sdefit.data.domain import Domain
from sdefit.data.experiment import Names
from sdefit.model.archive import damaged, read_archive, write_archive
from sdefit.model.discrepancy import Discrepancy
from sdefit.model.draws import Departure
from sdefit.model.field import Field
from sdefit.model.record import Record
from sdefit.terms.basis import Basis, Features, Products
from sdefit.terms.radial import KERNELS

_DOMAIN_ARRAYS = ("mean", "scale", "low", "high")
_DISCREPANCY_ARRAYS = ("rates", "landmarks", "radius", "waves", "sizes")


class Parts(TypedDict):
    """The arguments of `LearnedSDE`."""

    names: Names
    drift_field: Field
    diffusion_field: Field
    floor: Array
    support: Array
    record: Record
    departure: Departure | None


def save(model: Any, path: PathLike) -> None:
    """Write a `LearnedSDE` to exactly `path`, which is replaced only once the file is whole."""
    header = {"names": asdict(model.names), "record": asdict(model.record)}
    arrays = {"floor": model.floor, "support": model.support}
    for name, field in (("drift", model.drift_field), ("diffusion", model.diffusion_field)):
        header[name] = {"kernel": field.features.basis.kernel.name}
        arrays |= {f"{name}.{key}": array for key, array in _field_arrays(field).items()}
    if drawn := model.departure:
        arrays |= {f"departure.{key}": getattr(drawn.discrepancy, key) for key in _DISCREPANCY_ARRAYS}
        arrays["departure.weights"] = drawn.weights
    write_archive(path, header, arrays)


def _field_arrays(field: Field) -> dict[str, Array]:
    basis = field.features.basis
    return {
        **{key: getattr(basis.domain, key) for key in _DOMAIN_ARRAYS},
        **{key: getattr(basis, key) for key in ("monomials", "centres", "rates", "waves")},
        **({"mixing": field.features.mixing} if isinstance(field.features, Products) else {}),
        **{key: getattr(field, key) for key in ("weights", "slope", "spread")},
    }


def load_parts(path: PathLike) -> Parts:
    """What `save` wrote, checked to fit together."""
    header, arrays = read_archive(path)
    try:
        given = header["names"]
        names = Names(**{**given, "state": tuple(given["state"]), "control": tuple(given["control"])})
        n = len(names.state)
        drift = _field(header, arrays, "drift", names, (n,))
        return Parts(
            names=names,
            drift_field=drift,
            diffusion_field=_field(header, arrays, "diffusion", names, (n, n * (n + 1) // 2)),
            floor=_checked(arrays, "floor", n),
            support=_checked(arrays, "support", len(names.inputs), None),
            record=Record(**header["record"]),
            departure=_departure(arrays, drift.features.domain) if "departure.weights" in arrays else None,
        )
    except KeyError as error:
        raise damaged(path, f"it has no entry {error}") from None
    except (TypeError, ValueError) as error:
        raise damaged(path, error) from None


def _field(
    header: dict[str, Any], arrays: dict[str, Array], name: str, names: Names, outputs: tuple[int, ...]
) -> Field:
    def take(key: str, *shape: int | None) -> Array:
        return _checked(arrays, f"{name}.{key}", *shape)

    size, kernel = len(names.inputs), header[name]["kernel"]
    if kernel not in KERNELS:
        raise ValueError(f"its kernel {kernel!r} is not one of {list(KERNELS)}")
    monomials, centres = take("monomials", None, 3), take("centres", None, size)
    if monomials.dtype.kind == "f" or ((monomials < 0) | (monomials > size)).any():
        raise ValueError(f"{name}.monomials must hold whole numbers from 0 to {size}")
    domain = Domain(len(names.state), *(take(key, size) for key in _DOMAIN_ARRAYS))
    rates, waves = take("rates", *centres.shape), take("waves", None, 2)
    basis = Basis(domain, KERNELS[kernel], monomials, centres, rates, waves)
    mixed = f"{name}.mixing" in arrays
    features: Features = Products(basis, take("mixing", None, basis.size)) if mixed else basis
    weights = take("weights", None, features.size)
    if len(weights) not in outputs:
        raise ValueError(f"{name}.weights has {len(weights)} rows for {len(names.state)} states")
    return Field(features, weights, take("slope", len(weights), size), take("spread", *weights.shape, None))


def _departure(arrays: dict[str, Array], domain: Domain) -> Departure:
    size, outputs = domain.size, domain.n_states + 1
    weights = _checked(arrays, "departure.weights", 1, outputs, None)
    shapes = (size,), (None, size), (1,), (weights.shape[2], size + 1), (outputs,)
    pairs = zip(_DISCREPANCY_ARRAYS, shapes, strict=True)
    parts = (_checked(arrays, f"departure.{key}", *shape) for key, shape in pairs)
    return Departure(Discrepancy(domain, *parts), weights)


def _checked(arrays: dict[str, Array], key: str, *shape: int | None) -> Array:
    """The array under `key`, if it is finite and has `shape`, in which None is any length."""
    array = np.asarray(arrays[key])
    if array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{key} has shape {array.shape}, which does not fit the rest")
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ValueError(f"{key} must hold finite numbers")
    return array
