"""Lets many processes compile at once, and then take turns on one device.

The locks are files, so a process that dies gives its own back.
"""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil


def family(pid: int) -> set[psutil.Process]:
    """A process and its descendants, such as a compiler's workers."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return {process := psutil.Process(pid), *process.children(recursive=True)}
    return set()


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Turns:
    """The descendants of the process `leader` are paused while one of them is timed."""

    def __init__(self, folder: str, gigabytes: int, leader: int | None = None) -> None:
        self.folder, self.gigabytes, self.leader = Path(folder), gigabytes, leader
        self._pauses, self._waited = self.folder / "pauses", 0.0
        self._pauses.touch()

    def clock(self) -> float:
        """Seconds that stand still while this process is paused, or waits for its turn."""
        paused = sum(map(float, self._pauses.read_text().split()))
        return time.perf_counter() - paused - self._waited

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = self.clock()
        yield
        self._waited += self.clock() - start

    def _lock(self, stack: contextlib.ExitStack, name: str, mode: int) -> None:
        fcntl.flock(stack.enter_context((self.folder / name).open("w")), mode)

    @contextlib.contextmanager
    def memory(self, gigabytes: int) -> Iterator[None]:
        """Waits until this much of the device's memory is nobody else's."""
        wanted = min(gigabytes, self.gigabytes)
        while True:
            with contextlib.ExitStack() as stack:
                held = 0
                for slot in range(self.gigabytes):
                    with contextlib.suppress(BlockingIOError):
                        self._lock(stack, f"gigabyte{slot}", fcntl.LOCK_EX | fcntl.LOCK_NB)
                        held += 1
                    if held == wanted:
                        yield
                        return
            with self._waiting():
                time.sleep(0.2)

    @contextlib.contextmanager
    def device(self, *, alone: bool) -> Iterator[None]:
        """Warming up shares the device with others who warm up. Timing has the machine alone."""
        with contextlib.ExitStack() as stack:
            with self._waiting():
                self._lock(stack, "device", fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            if alone and self.leader:
                stack.enter_context(self._others_paused(self.leader))
            yield

    @contextlib.contextmanager
    def _others_paused(self, leader: int) -> Iterator[None]:
        others = family(leader) - family(os.getpid()) - {psutil.Process(leader)}
        start = time.perf_counter()
        send(others, signal.SIGSTOP)
        try:
            yield
        finally:
            with self._pauses.open("a") as file:
                print(time.perf_counter() - start, file=file)
            send(others, signal.SIGCONT)
