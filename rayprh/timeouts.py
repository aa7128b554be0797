"""A timeout for users' code that runs in the driver process."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from rayprh.errors import InputError

DEFAULT_TIMEOUT_SECONDS = 600.0


class _TimeoutInterrupt(BaseException):
    """Not an `Exception`, so that a handler in the interrupted code does not suppress it."""


def _raise_timeout(*_: object) -> None:
    raise _TimeoutInterrupt


@contextlib.contextmanager
def limit_duration(description: str, timeout_seconds: float | None = None) -> Iterator[None]:
    """Raise `InputError` naming `description` if the block runs for longer than `timeout_seconds`.

    The timeout uses SIGALRM, so it applies only in the main thread, and only if no timer is running.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    timeout_seconds = timeout_seconds or DEFAULT_TIMEOUT_SECONDS
    previous_handler = signal.signal(signal.SIGALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        yield
    except _TimeoutInterrupt:
        raise InputError(f"{description} timed out after {timeout_seconds:g} seconds") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
