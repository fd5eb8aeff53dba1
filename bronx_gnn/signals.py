"""SIGTERM and SIGINT: they end a job at once, or during training at the next step."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

from bronx_gnn.errors import Interrupted

_SECONDS_BETWEEN_LOOKS = 0.05


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """Turn a signal into an exception, so that the run is closed in good order.

    Libraries may swallow an exception, as torch does while it imports NumPy. The signal is then sent again.
    """
    ended = threading.Event()

    def send_again_if_dropped(raised: weakref.ref[Interrupted], number: int) -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            if raised() is None:
                os.kill(os.getpid(), number)
                return

    def watched(error: Interrupted) -> Interrupted:
        arguments = (weakref.ref(error), error.signal_number)
        threading.Thread(target=send_again_if_dropped, args=arguments, daemon=True).start()
        return error

    def stop(number: int, _: FrameType | None) -> None:
        raise watched(Interrupted(number))  # In a variable here, its own traceback would keep it alive.

    with _handling(stop):
        try:
            yield
        finally:
            ended.set()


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
