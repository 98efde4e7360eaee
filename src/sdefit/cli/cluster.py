"""The connection behind `--scheduler`."""

from collections.abc import Iterator
from contextlib import contextmanager

from sdefit.compute.parallel import Executor

_CONNECT_SECONDS = 10


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    """A client of the Dask scheduler at `address`, or None to work on this machine's threads."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise ValueError("--scheduler needs Dask; install it with: pip install 'sdefit[dask]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--scheduler {address} does not answer ({error}); check the address that `dask scheduler` prints"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise ValueError(f"--scheduler {address} has no workers; start one with `dask worker`") from None
        yield client
