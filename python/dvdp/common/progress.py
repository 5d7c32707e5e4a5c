"""Messages and progress bars, on standard error and from rank 0 alone."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, *, any_rank: bool = False) -> None:
    if any_rank or _leads():
        tqdm.write(message, sys.stderr)


def progress_bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    # A week of updates at a terminal's pace would swamp a log file.
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(items, title, disable=not _leads(), mininterval=interval, maxinterval=60, **options)
