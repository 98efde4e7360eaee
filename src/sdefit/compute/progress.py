"""How long work tells a listener, such as the command line, what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def announce(stage: str, fraction: float | None = None) -> None:
    """Say which stage is running and, if known, how much of it is done."""
    if listener := _listener.get():
        listener(stage, fraction)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def silence() -> AbstractContextManager[None]:
    """Keep the stages of a small job from hiding that of the larger one that it serves."""
    return listening(lambda stage, fraction: None)
