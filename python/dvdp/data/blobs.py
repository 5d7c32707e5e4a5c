"""Files in a run's cache, and numbered byte strings that share one such file."""

import hashlib
import os
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dvdp.common.files import atomic_path


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:16]


def cache_path(cache: Path, kind: str, *facts: object) -> Path:
    """Where to keep what follows from `facts`. What followed from others is deleted."""
    path = cache / f"{kind}-{digest(*facts)}"
    for stale in cache.glob(f"{kind}-*"):
        if not stale.name.startswith(path.name):
            stale.unlink()
    return path


class Blobs:
    """The strings, then the number, start and end of each, then how many there are."""

    def __init__(self, path: Path, numbered: Iterable[tuple[int, bytes]]) -> None:
        """Opens `path`, which is first written from `numbered` unless it exists."""
        self.path = path
        if not path.exists():
            with atomic_path(path, "blobs") as draft, draft.open("wb") as file:
                table = array("q")
                for number, content in numbered:
                    table.extend((number, file.tell(), file.tell() + file.write(content)))
                file.write(table.tobytes() + array("q", [len(table)]).tobytes())
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            count = array("q", file.read())[0]
            file.seek(-8 * (count + 1), os.SEEK_END)
            rows = np.fromfile(file, np.int64, count).reshape(-1, 3)
        self.numbers, firsts = np.unique(rows[:, 0], return_index=True)
        self._spans = rows[firsts, 1:]

    def __contains__(self, number: int) -> bool:
        place = np.searchsorted(self.numbers, number)
        return bool(place < len(self.numbers) and self.numbers[place] == number)

    def span(self, number: int) -> tuple[int, int]:
        start, end = self._spans[np.searchsorted(self.numbers, number)].tolist()
        return start, end

    def __getitem__(self, number: int) -> bytes:
        return read_span(self.path, *self.span(number))


def read_span(path: Path, start: int, end: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(end - start)
