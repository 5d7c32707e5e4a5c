"""What every kind of training data offers, and arrays on disk that are read a batch at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from dvdp.common.files import atomic_path
from dvdp.data.units import Units

if TYPE_CHECKING:
    from dvdp.data.conditioning import Field
    from dvdp.data.streams import StreamImages

Shape = tuple[int, int, int]
Bounds = tuple[float, float]  # the values that are black and white
Conditioning = dict[str, Any]  # for each argument of the network: an array, or a list of captions
# A run keeps the rules by which its data was first read: 1 up to release 0.3, and 2 in 0.4.
RULES = 3


class Examples(NamedTuple):
    pixels: np.ndarray  # new, (N, C, H, W): uint8, or float32 with black at -1 and white at 1
    labels: np.ndarray | None
    conditioning: Conditioning


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor | None
    conditioning: dict[str, Any]  # tensors, once `Images.finish` has encoded the captions


@dataclass(frozen=True)
class Reading:
    """What decides how data is read, besides the settings."""

    # A resumed run keeps the order of its classes, and its range for each depth of data.
    classes: tuple[str, ...] = ()
    ranges: Mapping[str, Bounds] = field(default_factory=dict)
    rules: int = RULES
    # `value_range` may be meant for another set of images.
    shared_range: bool = False
    # The conditioning to read. None chooses it, by the settings and the arguments in `takes`.
    conditioning: Mapping[str, "Field"] | None = None
    takes: Collection[str] = ()

    @property
    def first_rules(self) -> bool:
        return self.rules == 1


class Images:
    """Equally sized images with random access. Small enough to send to loader processes."""

    shape: Shape
    fingerprint: str  # tells whether a resumed run has been given the same data
    ranges: Mapping[str, Bounds]  # for each depth that the data has
    units = Units()
    unbounded = False  # whether values pass both black and white
    facts: Mapping[str, Any] = {}  # what else a run must remember
    classes: tuple[str, ...] = ()
    labels: np.ndarray | None = None
    conditioning: Mapping[str, "Field"] = {}
    varies = False  # whether each visit must read an image anew, as for a random crop
    stream: "StreamImages | None" = None  # what training reads in order, if there is no index

    def __len__(self) -> int:
        raise NotImplementedError

    def examples(self, indices: np.ndarray) -> Examples:
        """Random crops and transforms draw from torch's generator."""
        raise NotImplementedError

    def pixels(self, indices: ArrayLike) -> np.ndarray:
        return self.examples(np.asarray(indices)).pixels

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return self.examples(indices)[:2]

    def conditioning_at(self, indices: np.ndarray) -> Conditioning:
        return self.examples(indices).conditioning if self.conditioning else {}

    def captions(self) -> Iterator[str]:
        """Every image's, as far as they can be known ahead."""
        name = next(name for name, field in self.conditioning.items() if field.is_caption)
        for start in range(0, len(self), 64):
            yield from self.conditioning_at(np.arange(start, min(len(self), start + 64)))[name]

    def batch(self, indices: np.ndarray, flips: np.ndarray) -> Batch:
        """The examples at `indices`, mirrored where `flips` says so."""
        return self.as_batch(self.examples(indices), flips)

    def as_batch(self, examples: Examples, flips: np.ndarray) -> Batch:
        pixels, labels, conditioning = examples
        numbers = None if labels is None else torch.from_numpy(labels)
        return Batch(_mirrored(pixels, flips), numbers, self.as_tensors(conditioning, flips))

    def as_tensors(self, conditioning: Conditioning, flips: np.ndarray) -> dict[str, Any]:
        tensors = dict(conditioning)
        for name, kind in self.conditioning.items():
            if not kind.is_caption:
                tensors[name] = _mirrored(conditioning[name], flips & kind.is_map)
        return tensors

    def finish(self, batch: Batch) -> Batch:
        """What remains to be done in the training process, which has the device."""
        return batch


def _mirrored(arrays: np.ndarray, flips: np.ndarray) -> Tensor:
    arrays = np.ascontiguousarray(arrays)
    if flips.any():
        arrays[flips] = arrays[flips, ..., ::-1]
    return torch.from_numpy(arrays)


class View(Images):
    """Other images, or those of them at `chosen`. A subclass changes something about them."""

    def __init__(self, source: Images, chosen: np.ndarray | None = None) -> None:
        self.source, self._chosen = source, chosen
        self.shape, self.fingerprint, self.facts = source.shape, source.fingerprint, source.facts
        self.ranges, self.units, self.unbounded = source.ranges, source.units, source.unbounded
        self.classes, self.conditioning = source.classes, source.conditioning
        self.varies, self.stream = source.varies, source.stream

    def __len__(self) -> int:
        return len(self.source if self._chosen is None else self._chosen)

    def over(self, source: Any) -> Self:
        self.source = source
        self.stream = None if source is None else source.stream
        return self

    def _places(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._chosen is None else self._chosen[indices]

    def examples(self, indices: np.ndarray) -> Examples:
        return self.source.examples(self._places(indices))

    def conditioning_at(self, indices: np.ndarray) -> Conditioning:
        return self.source.conditioning_at(self._places(indices))

    def captions(self) -> Iterator[str]:
        return self.source.captions()

    def batch(self, indices: np.ndarray, flips: np.ndarray) -> Batch:
        return self.source.batch(self._places(indices), flips)

    def finish(self, batch: Batch) -> Batch:
        return self.source.finish(batch)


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
