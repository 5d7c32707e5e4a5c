"""The signals that ask a trainer to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Job schedulers warn with SIGUSR1 or SIGUSR2, and a closed terminal sends SIGHUP.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the stop signals in a list instead of dying of them."""
    received: list[int] = []
    first_time = 0.0

    def note(number: int, frame: object) -> None:
        nonlocal first_time
        # Launchers forward a signal that we have had too, so a quick repeat is not a person's.
        if received and number == signal.SIGINT and time.monotonic() - first_time > 2:
            raise KeyboardInterrupt
        first_time = first_time or time.monotonic()
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
