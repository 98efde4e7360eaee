"""The container of a model file: named arrays and a JSON header in one `.npz`, with no pickle."""

import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.files import PathLike, replacing

FORMAT = "sdefit-model"
VERSION = 2  # version 1 lacks only some entries of the record, which have defaults
_HEADER = "header"
_NON_FINITE = "$float"  # JSON has no infinity, and a length scale may be infinite


def write_archive(path: PathLike, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    text = json.dumps(_plain({"format": FORMAT, "version": VERSION, **header}), allow_nan=False)
    members: dict[str, Any] = {_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays}
    with replacing(path) as scratch, scratch.open("wb") as file:  # given a name, NumPy would add ".npz"
        np.savez(file, allow_pickle=False, **members)


def read_archive(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the arrays of a file in a format that this version knows."""
    if not Path(path).is_file():
        raise ValueError(f"there is no model file {path}; check the path")
    foreign = ValueError(f"{path} is not an sdefit model; give a file written by model.save or sdefit fit")
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if archive.zip is not None and (member := archive.zip.testzip()):
                    raise ValueError(f"the checksum of {member} is wrong")
                header = _header(archive)
                known = header is not None and header["version"] <= VERSION
                arrays = {name: archive[name] for name in archive if known and name != _HEADER}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise damaged(path, error) from None
    if header is None:
        raise foreign
    if not known:
        raise ValueError(
            f"{path} is in format version {header['version']}, from a newer sdefit than this one, "
            f"which reads versions up to {VERSION}; upgrade sdefit"
        )
    return header, arrays


def damaged(path: PathLike, cause: object) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({cause}); copy it again, or repeat the fit")


def _header(archive: Any) -> dict[str, Any] | None:
    """None where the archive belongs to another program."""
    if _HEADER not in archive:
        return None
    text = bytes(archive[_HEADER])
    if FORMAT.encode() not in text:
        return None
    header = json.loads(text, object_hook=lambda item: float(item[_NON_FINITE]) if _is_tag(item) else item)
    if not (isinstance(header, dict) and isinstance(header.get("version"), int) and header["version"] > 0):
        raise ValueError("its header has no format version")
    return header


def _is_tag(item: dict[str, Any]) -> bool:
    return list(item) == [_NON_FINITE] and item[_NON_FINITE] in ("inf", "-inf", "nan")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {_NON_FINITE: str(value)}
    return value
