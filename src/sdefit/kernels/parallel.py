"""Running independent blocks of work on threads, or on a user's executor."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK_VALUES = 100_000  # kernel values at a time: a block stays in the core's own cache
_QUEUED_ON_EXECUTOR = 256


class Executor(Protocol):
    """A `concurrent.futures.Executor` or a `dask.distributed.Client`."""

    def submit(self, function: Any, /, *args: Any) -> Any: ...


class _Blas:
    """BLAS's thread count belongs to the process, so overlapping users share one limit."""

    lock = threading.Lock()
    users = 0
    limit: Any = None


_thread = threading.local()


@cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which must be loaded to be limited

    return ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS on one thread: the blocks are small, and they run side by side."""
    with _Blas.lock:
        if not _Blas.users:
            _Blas.limit = _controller().limit(limits=1, user_api="blas")
        _Blas.users += 1
    try:
        yield
    finally:
        with _Blas.lock:
            _Blas.users -= 1
            if not _Blas.users:
                _Blas.limit.restore_original_limits()


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def slices(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into pieces of at most `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, max(size, 1))]


def block_slices(count: int, features: int) -> list[slice]:
    """Cut `count` points into blocks whose `features` values each fit in cache."""
    return slices(count, min(max(BLOCK_VALUES // max(features, 1), 256), 16384))


def check_cancelled() -> None:
    """Let long work on a thread end early once its caller has stopped waiting, as on Ctrl-C."""
    cancelled = getattr(_thread, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise InterruptedError


def _work(function: Callable[[Item], Result], item: Item, cancelled: threading.Event | None) -> Result:
    _thread.busy, _thread.cancelled = True, cancelled
    try:
        with serial_blas():
            return function(item)
    finally:
        _thread.busy, _thread.cancelled = False, None


def map_blocks(
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in order, so that sums do not depend on the number of workers.

    Only a few results wait at a time, so memory does not grow with the number of items.
    """
    items = list(items)
    if executor is not None:
        yield from _in_order(executor, function, items, _QUEUED_ON_EXECUTOR, None)
    elif len(items) <= 1 or getattr(_thread, "busy", False):
        with serial_blas():
            yield from map(function, items)
    else:
        with serial_blas(), ThreadPoolExecutor(thread_count()) as pool:
            yield from _in_order(pool, function, items, 2 * thread_count(), threading.Event())


def _in_order(
    executor: Executor,
    function: Callable[[Item], Result],
    items: list[Item],
    window: int,
    cancelled: threading.Event | None,
) -> Iterator[Result]:
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(executor.submit(_work, function, item, cancelled))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if cancelled is not None:
            cancelled.set()
        for future in pending:
            future.cancel()
