"""What every kind of training data offers, and arrays on disk that are read a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from dvdp.common.files import atomic_path

Shape = tuple[int, int, int]
Batch = tuple[Tensor, Tensor | None]
Bounds = tuple[float, float]  # the values that are black and white


@dataclass(frozen=True)
class Reading:
    """What decides how data is read, besides the settings."""

    # A resumed run keeps the order of its classes, and its range for each depth of data.
    classes: tuple[str, ...] = ()
    ranges: Mapping[str, Bounds] = field(default_factory=dict)
    # A run begun by release 0.3 or earlier keeps the files, labels and range that it had then.
    first_rules: bool = False
    # `value_range` may be meant for another set of images.
    shared_range: bool = False


class Images:
    """Equally sized images with random access. Small enough to send to loader processes."""

    shape: Shape
    fingerprint: str  # tells whether a resumed run has been given the same data
    ranges: Mapping[str, Bounds]  # for each depth that the data has
    unbounded = False  # whether values pass both black and white
    facts: Mapping[str, Any] = {}  # what else a run must remember
    classes: tuple[str, ...] = ()
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        """A new (N, C, H, W) array: uint8, or float32 with black at -1 and white at 1."""
        raise NotImplementedError

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return self.pixels(indices), None if self.labels is None else self.labels[indices]

    def batch(self, indices: np.ndarray, flips: np.ndarray) -> Batch:
        """The images at `indices`, mirrored where `flips` says so, and their labels."""
        images, labels = self.read(indices)
        images = np.ascontiguousarray(images)
        images[flips] = images[flips, ..., ::-1]
        return torch.from_numpy(images), None if labels is None else torch.from_numpy(labels)


def read_rows(path: Path, *index: np.ndarray) -> np.ndarray:
    """Part of an .npy file. The map is dropped at once, so that its pages do not pile up."""
    return np.asarray(np.load(path, mmap_mode="r")[index])


@contextmanager
def write_rows(
    path: Path, shape: tuple[int, ...], dtype: DTypeLike
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends rows to a new .npy file."""
    with atomic_path(path, "rows") as draft, draft.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda rows: file.write(np.asarray(rows, dtype).tobytes())
