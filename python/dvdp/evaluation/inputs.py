"""Images to be measured, from the readers that training uses, as batches of bytes."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.config import TrainConfig
from dvdp.data.image_input import MODES, upright_size
from dvdp.data.image_output import to_bytes
from dvdp.data.images import Images, Reading
from dvdp.data.locations import open_listing
from dvdp.data.sources import first_array, is_array, is_path, open_images
from dvdp.data.streams import is_stream
from dvdp.runs.run import Run
from dvdp.runs.sources import holds_model

_BATCH_PIXELS = 2**21
_LARGEST_OWN_SIZE = 2**20  # pixels; the feature networks see far fewer


def is_run(data: Any) -> bool:
    return holds_model(data) if is_path(data) else isinstance(data, Run)


def range_is_shared(bounds: Sequence[float] | None) -> bool:
    """Whether a run's range may be of other data than its reference: all but a window on bytes."""
    return not (bounds and bounds[0] >= 0 and 128 <= bounds[1] <= 255)


def open_set(
    data: Any, config: TrainConfig, cache: Path, *, keep_size: bool = False, shared: bool = False
) -> Images:
    """As `open_images`. With `keep_size`, `config.size` is only for images that share none.

    `shared` says that `config.value_range` may be meant for another set.
    """
    if is_run(data):
        raise ValueError(f"{data} is a model, and not a folder of images")
    if is_stream(data):
        raise TypeError("images to be measured need a length and an index: make a list of some")
    if (first := first_array(data, config)) is not None:
        size = first.shape[1:] if keep_size else None
        config = replace(config, channels=None) if is_path(data) or is_array(data) else config
    else:
        size = _shared_size(data, config, cache) if keep_size and is_path(data) else None
    config = replace(config, size=size or config.size)
    return open_images(data, config, cache, Reading(shared_range=shared, conditioning={}))


def _shared_size(data: Any, config: TrainConfig, cache: Path) -> tuple[int, ...] | None:
    try:
        listing, shared = open_listing(Path(data).expanduser().absolute(), config, cache), None
    except zipfile.BadZipFile:  # `open_images` says so.
        return None
    for index in range(len(listing)):
        try:
            size = upright_size(listing.content(index))
        except Exception:  # `open_images` names the bad files.
            continue
        if shared not in (None, size) or math.prod(size) > _LARGEST_OWN_SIZE:
            return None
        shared = size
    return shared


@dataclass(frozen=True)
class Selection:
    """Some of a set's images."""

    images: Images
    indices: np.ndarray

    @classmethod
    def of(cls, images: Images, count: int | None) -> "Selection":
        """A fixed random choice, because sets are often sorted by class. None takes all."""
        return cls(images, np.sort(np.random.default_rng(0).permutation(len(images))[:count]))

    def __len__(self) -> int:
        return len(self.indices)

    def batches(self, size: int | None = None) -> Iterator[tuple[Tensor, np.ndarray | None]]:
        """Bytes of shape (N, C, H, W), and their labels."""
        size = size or max(1, min(256, _BATCH_PIXELS // math.prod(self.images.shape[1:])))
        for start in range(0, len(self), size):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(start)  # for a Dataset's random transforms
                pixels, labels = self.images.read(self.indices[start : start + size])
            yield as_bytes(torch.from_numpy(np.ascontiguousarray(pixels))), labels

    def rgb(self) -> Iterator[Tensor]:
        return (as_rgb(images) for images, _ in self.batches())


def sampled_rgb(run: Run, count: int, batch_size: int | None, **options: Any) -> Iterator[Tensor]:
    """The images that `dvdp sample` would write."""
    size = batch_size or run.batch_size
    for first in range(0, count, size):
        images = run.sample(min(size, count - first), first=first, batch_size=size, **options)
        yield as_rgb(as_bytes(images))


def as_bytes(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return torch.from_numpy(to_bytes(images)).permute(0, 3, 1, 2)


def check_channels(channels: int) -> None:
    if channels not in MODES:
        raise ValueError(f"features need grey, RGB or RGBA images; these have {channels} channels")


def as_rgb(images: Tensor) -> Tensor:
    """Grey is repeated, and transparency lies over white, as when a file is read."""
    check_channels(images.shape[1])
    if images.shape[1] == 4:
        shade = (255 - images[:, :3]).float() * images[:, 3:] / 255
        return 255 - shade.round().to(torch.uint8)
    return images.expand(-1, 3, -1, -1)
