"""Running independent blocks of work on threads, or on a user's executor."""

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK_VALUES = 250_000  # kernel values at a time: they stay in cache, and threads seldom wait for Python
_QUEUED_ON_EXECUTOR = 64  # where the number of workers is unknown


class Executor(Protocol):
    """A `concurrent.futures.Executor` or a `dask.distributed.Client`."""

    def submit(self, function: Any, /, *args: Any) -> Any: ...


class _Blas:
    """BLAS's thread count belongs to the process, so overlapping users share one limit."""

    lock = threading.Lock()
    users = 0
    limit: Any = None


_thread = threading.local()
_loaded_before_fork: set[str] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _loaded_before_fork.update(sys.modules))


def check_can_read_files() -> None:
    """Polars waits for ever, in a forked process, for threads that stayed in the parent."""
    if "polars" in _loaded_before_fork:
        raise ValueError(
            "a forked process cannot read shards; create the executor with "
            'mp_context=multiprocessing.get_context("spawn")'
        )


@cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which must be loaded to be limited

    # glibc hands freed memory back to the system, and faults it in again for the next block, until it has
    # seen a large array freed. That was a third of a small fit's time.
    np.empty(30_000_000, np.uint8)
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
        yield from _on_executor(executor, function, items)
    elif len(items) <= 1 or getattr(_thread, "busy", False):
        with serial_blas():
            yield from (function(item) for item in items)  # map would take a StopIteration for the end
    else:
        with serial_blas(), ThreadPoolExecutor(thread_count()) as pool:
            yield from _in_order(pool.submit, function, items, 2 * thread_count(), threading.Event())


def _on_executor(executor: Any, function: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
    from concurrent.futures import ProcessPoolExecutor  # it loads multiprocessing

    if not hasattr(executor, "submit"):
        raise ValueError(f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}")
    submit, window = executor.submit, _QUEUED_ON_EXECUTOR
    if hasattr(executor, "nthreads"):  # Dask would hash each task's data to name it, unless it is impure
        submit, window = partial(submit, pure=False), max(4 * sum(executor.nthreads().values()), 8)
    try:
        yield from _in_order(submit, function, items, window, None)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if not isinstance(executor, ProcessPoolExecutor) or all(map(_pickles, [function, *items])):
            raise
        raise ValueError(
            f"the executor cannot send the work to its processes ({error}); define control and coefficient "
            "functions at the top level of a module, or use a Dask Client"
        ) from None


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _result(future: Any) -> Any:
    """Polars has the system resume an untimed wait after Ctrl-C, so wait in spells, as Dask's futures do."""
    while isinstance(future, Future) and not future.done():
        wait([future], timeout=0.1)
    return future.result()


def _in_order(
    submit: Callable[..., Any],
    function: Callable[[Item], Result],
    items: list[Item],
    window: int,
    cancelled: threading.Event | None,
) -> Iterator[Result]:
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(submit(_work, function, item, cancelled))
            if len(pending) >= window:
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())
    finally:
        if cancelled is not None:
            cancelled.set()
        for future in pending:
            future.cancel()
