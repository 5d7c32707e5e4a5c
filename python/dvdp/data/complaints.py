"""Reports many faults of one kind without flooding the log."""

from dvdp.common.progress import say


class Complaints:
    """Says the first few messages of a kind, and at the end how many of `what` were skipped."""

    _MOST = 20

    def __init__(self, what: str) -> None:
        self._what, self._count = what, 0

    def __call__(self, message: str) -> None:
        self._count += 1
        if self._count <= self._MOST:
            say(message)

    def __enter__(self) -> "Complaints":
        return self

    def __exit__(self, *error: object) -> None:
        if self._count > self._MOST:
            say(f"skipped {self._count:,} {self._what} in all")
