"""SIGTERM and SIGINT: they end a job at once, or during training at the next step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from bronx_gnn.errors import Interrupted


def stopping_at_once() -> contextlib.AbstractContextManager[None]:
    """Turn a signal into an exception, so that the run is closed in good order."""

    def stop(number: int, _: FrameType | None) -> None:
        raise Interrupted(number)

    return _handling(stop)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Note signals in the list that this yields, and act on none. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number)
        received.append(number)

    with _handling(note):
        yield received


@contextlib.contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
