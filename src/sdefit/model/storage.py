"""The parts of a learned model, to and from a model file. docs/file-format.md describes the layout."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from sdefit.compute.arrays import Item, StoredArrays
from sdefit.compute.files import PathLike
from sdefit.data.domain import Domain
from sdefit.data.experiment import Names
from sdefit.model.archive import damaged, read_archive, write_archive
from sdefit.model.discrepancy import Discrepancy
from sdefit.model.draws import Departure
from sdefit.model.field import Field
from sdefit.model.record import Record
from sdefit.terms.basis import load_features

_DOMAIN_ARRAYS = ("mean", "scale", "low", "high")
_DISCREPANCY_ARRAYS = ("rates", "landmarks", "radius", "waves", "sizes")


def save(model: Any, path: PathLike) -> None:
    """Write a `LearnedSDE` to exactly `path`, which is replaced only once the file is whole."""
    header = {"names": asdict(model.full.names), "record": asdict(model.record)}
    arrays = {"floor": model.full.floor, "support": model.support}
    for name, field in (("drift", model.drift_field), ("diffusion", model.diffusion_field)):
        header[name], own = field.features.saved()
        own |= {key: getattr(field.features.domain, key) for key in _DOMAIN_ARRAYS}
        own |= {"weights": field.weights, "slope": field.slope, "spread": field.covariance_factor}
        arrays |= {f"{name}.{key}": array for key, array in own.items()}
    if model.readings is not None:
        arrays["readings"] = model.readings
    if drawn := model.departure:
        arrays |= {f"departure.{key}": getattr(drawn.discrepancy, key) for key in _DISCREPANCY_ARRAYS}
        arrays["departure.weights"] = drawn.weights
    write_archive(path, header, arrays)


def load(path: PathLike, build: Callable[[dict[str, Any], int, list[float]], Item]) -> Item:
    """`build(parts, n_hidden, delays)`, with the arguments of `LearnedSDE` checked to fit together."""
    header, arrays = read_archive(path)
    try:
        given = header["names"]
        names = Names(**{**given, "state": tuple(given["state"]), "control": tuple(given["control"])})
        n, stored, drawn = len(names.state), StoredArrays(arrays), StoredArrays(arrays, "departure.")
        drift = _field(header["drift"], StoredArrays(arrays, "drift."), names, (n,))
        outputs = n, n * (n + 1) // 2
        record = Record(**header["record"])
        parts = {
            "names": names,
            "drift_field": drift,
            "diffusion_field": _field(
                header["diffusion"], StoredArrays(arrays, "diffusion."), names, outputs
            ),
            "floor": stored.take("floor", n),
            "support": stored.take("support", len(names.inputs), None),
            "record": replace(record, hidden_states=[], delays=[]),
            "departure": _departure(drawn, drift.features.domain) if "weights" in drawn else None,
        }
        if "readings" in stored:
            parts["readings"] = stored.take("readings", len(names.inputs) - len(record.hidden_states), None)
        return build(parts, len(record.hidden_states), record.delays or [0.0] * len(names.control))
    except KeyError as error:
        raise damaged(path, f"it has no entry {error}") from None
    except (TypeError, ValueError) as error:
        raise damaged(path, error) from None


def _field(header: dict[str, Any], stored: StoredArrays, names: Names, outputs: tuple[int, ...]) -> Field:
    domain = Domain(len(names.state), *(stored.take(key, len(names.inputs)) for key in _DOMAIN_ARRAYS))
    features = load_features(header, stored, domain)
    weights = stored.take("weights", None, features.size)
    if len(weights) not in outputs:
        raise ValueError(f"{stored.prefix}weights has {len(weights)} rows for {len(names.state)} states")
    slope = stored.take("slope", len(weights), domain.size)
    return Field(features, weights, slope, stored.take("spread", *weights.shape, None))


def _departure(stored: StoredArrays, domain: Domain) -> Departure:
    size, outputs = domain.size, domain.n_states + 1
    weights = stored.take("weights", 1, outputs, None)
    shapes = (size,), (None, size), (1,), (weights.shape[2], size + 1), (outputs,)
    parts = (stored.take(key, *shape) for key, shape in zip(_DISCREPANCY_ARRAYS, shapes, strict=True))
    return Departure(Discrepancy(domain, *parts), weights)
