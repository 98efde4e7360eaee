"""Array types, input checks, scales, and the choice between NumPy and another array library."""

import inspect
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None
Device: TypeAlias = Literal["cpu", "cuda"]
Item = TypeVar("Item")


def as_floats(values: ArrayLike, name: str, *, allow_nan: bool = False) -> Array:
    """Convert a user's argument, naming it and the first bad entry if that fails."""
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(np.ma.asarray(values, dtype=float), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its type is {array.dtype}")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
    if bad.any():
        where = np.argwhere(bad)[0].tolist()
        remedy = "use NaN for a value that was not observed" if allow_nan else "every value must be finite"
        raise ValueError(f"{name}{where or ''} is {array[tuple(where)]}; {remedy}")
    return array


def as_times(values: ArrayLike, name: str = "times") -> Array:
    """A one-dimensional, strictly increasing array of times."""
    times = as_floats(values, name)
    if times.ndim != 1 or not times.size:
        raise ValueError(f"{name} must be a non-empty 1-D array, but has shape {times.shape}")
    backwards = np.flatnonzero(np.diff(times) <= 0)
    if backwards.size:
        i = int(backwards[0])
        raise ValueError(
            f"{name} must be strictly increasing, but {name}[{i + 1}] = {times[i + 1]:g} follows "
            f"{times[i]:g}; sort the data by time and remove repeated times"
        )
    return times


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: object, least: int = 1, most: float = np.inf) -> None:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        span = f"from {least} to {most:,}" if most < np.inf else f"of at least {least}"
        kind = "positive whole number" if (least, most) == (1, np.inf) else f"whole number {span}"
        raise ValueError(f"{name} must be a {kind}, not {value!r}")


def check_positive(name: str, value: object) -> None:
    """None passes: it leaves the choice to the fit."""
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < np.inf):
        raise ValueError(f"{name} must be positive and finite, not {value!r}")


def accepts(function: Any, count: int) -> bool:
    """Whether a user's function can be called with `count` arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in function has no signature to check
    return True


def varies(samples: Array) -> Array:
    """Which columns of `samples` (P, k) differ by more than rounding."""
    return np.asarray(np.ptp(samples, axis=0) > 1e-13 * np.abs(samples[0]))


def scale_of(samples: Array) -> Array:
    """Each column's standard deviation. For a constant column, its size; for zeros, one."""
    return np.where(varies(samples), samples.std(0), np.where(samples[0] == 0, 1, np.abs(samples[0])))


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, from the middles of equal stretches."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def spaced(count: int, most: int) -> Array:
    """Up to `most` of `count` rows, evenly spread, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def namespace(array: Any) -> Any:
    """The array API namespace of `array`."""
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def device_namespace(device: Device) -> Any:
    """The array API namespace that computes on `device`."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}')
    try:
        import cupy

        return namespace(cupy.zeros(1))
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f'device="cuda" needs an NVIDIA GPU and CuPy ({error}); '
            'install the CuPy wheel for your CUDA version, or use device="cpu"'
        ) from None


def to_numpy(array: Any) -> Array:
    """Bring an array of any library back to the host."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    from array_api_compat import is_cupy_array

    return np.asarray(array.get() if is_cupy_array(array) else array)


@dataclass(frozen=True)
class StoredArrays:
    """Those of a file's `arrays` whose names begin with `prefix`."""

    arrays: Mapping[str, Array]
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.arrays

    def take(self, key: str, *shape: int | None) -> Array:
        """The array under `key`, if it is finite and has `shape`, in which None is any length."""
        name, array = self.prefix + key, np.asarray(self.arrays[self.prefix + key])
        if array.ndim != len(shape) or any(
            a not in (None, b) for a, b in zip(shape, array.shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {array.shape}, which does not fit the rest")
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite numbers")
        return array
