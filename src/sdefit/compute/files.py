"""Writing a file so that a failure never leaves half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path to write to; it becomes `path` only if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist; create the folder first")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device; give a file name")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".sdefit-") as folder:
        scratch = Path(folder) / Path(path).name
        yield scratch
        scratch.replace(target)
