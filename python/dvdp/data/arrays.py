"""Images in an array: a .npy or .npz file, or one in memory."""

import hashlib
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import say
from dvdp.data.images import Bounds, Images, Reading
from dvdp.data.labels import could_be_labels, label_values, number_labels
from dvdp.data.listings import member_start
from dvdp.data.ranges import Extent, Survey, depth_of, scaled

_CHUNK_BYTES = 2**24
_LARGEST_UNNAMED = 2**26  # values in a matrix that is loaded to see whether it is one-hot
_IMAGE_KEYS = ("images", "x_train", "train_images", "arr_0")
_LABEL_KEYS = ("labels", "y_train", "train_labels", "label", "y", "targets")


@dataclass(frozen=True)
class StoredArray:
    """An array within a file. It is mapped anew for each read, so its pages do not pile up."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype

    @classmethod
    def at(cls, path: Path, start: int = 0) -> "StoredArray":
        with path.open("rb") as file:
            file.seek(start)
            header = _read_header(file, path)
            stored = cls(path, file.tell(), *header)
        if stored.dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects: save one numeric array instead")
        if stored.offset + np.prod(stored.shape) * stored.dtype.itemsize > path.stat().st_size:
            raise ValueError(f"{path} is cut short")
        return stored

    def __getitem__(self, index: Any) -> np.ndarray:
        order: Any = "F" if self.fortran else "C"
        return np.array(
            np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)[index]
        )


def _read_header(file: Any, path: Path) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except ValueError as error:
        raise ValueError(f"{path} does not hold a NumPy array: {error}") from error


def npz_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if name.endswith(".npy"))
        return {name[:-4]: _read_header(archive.open(name), path)[0] for name in names}


def npz_images(path: Path, cache: Path) -> StoredArray:
    """The images of an archive, unpacked into `cache` if compressed."""
    shapes = npz_shapes(path)
    key = _choose([k for k, shape in shapes.items() if len(shape) >= 3], _IMAGE_KEYS, path)
    if key is None:
        raise ValueError(f"{path} has no array of images, only the shapes {shapes}")
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                return StoredArray.at(path, member_start(file, member.header_offset))
        unpacked = cache / f"images-{member.CRC:08x}-{member.file_size}.npy"
        if not unpacked.exists():
            with atomic_path(unpacked, "rows") as draft, draft.open("wb") as copy:
                shutil.copyfileobj(archive.open(member), copy)
        return StoredArray.at(unpacked)


def npz_labels(path: Path, count: int, reading: Reading) -> np.ndarray | None:
    """The array that is named as labels, or else the one that looks like them."""
    shapes = npz_shapes(path)
    one_each = [k for k, shape in shapes.items() if shape in ((count,), (count, 1))]
    rows = [k for k, shape in shapes.items() if len(shape) in (1, 2) and shape[0] == count]
    with np.load(path) as arrays:
        if reading.first_rules:
            key = _choose(one_each, (*_LABEL_KEYS[:3], "arr_1"), path)
        elif named := [k for k in _LABEL_KEYS if k in rows]:
            key = named[0]
        elif misfits := [k for k in _LABEL_KEYS[:3] if k in shapes]:
            key = misfits[0]
            raise ValueError(f"{path}: {key} must have shape ({count},), got {shapes[key]}")
        else:
            likely = [k for k in rows if _holds_labels(arrays, k, shapes[k])]
            if (key := _choose(likely, ("labels", "arr_1"), path)) is None and rows:
                say(f"no classes: {', '.join(rows)} in {path} would have to be named 'labels'")
        return label_values(_load(arrays, key), f"{key} in {path}") if key else None


def _load(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    try:
        return arrays[key]
    except ValueError:  # Pickled objects, which are not loaded.
        return np.array([None])


def _holds_labels(arrays: Mapping[str, np.ndarray], key: str, shape: tuple[int, ...]) -> bool:
    if np.prod(shape[1:]) > 1 and np.prod(shape) > _LARGEST_UNNAMED:
        return False
    values = _load(arrays, key)
    # The second array of `np.savez(images, labels)`, and of `dvdp sample --npz`.
    by_position = key == "arr_1" and values.ndim == 1 and values.dtype.kind in "iu"
    return by_position or could_be_labels(values)


def _choose(keys: list[str], usual: Sequence[str], path: Path) -> str | None:
    if len(keys) > 1 and not set(keys) & set(usual):
        raise ValueError(f"{path} has several arrays, {keys}: name the right one {usual[0]!r}")
    return next((key for key in (*usual, *keys) if key in keys), None)


def channels_first(shape: Sequence[int], layout: str | None) -> bool:
    """Whether an image of this three-sided `shape` is (C, H, W) rather than (H, W, C)."""
    if layout is not None:
        return layout == "nchw"
    if shape[0] < min(shape[1:]) or shape[2] < min(shape[:2]):
        return shape[0] < shape[2]
    raise ValueError(f"which axis of {tuple(shape)} is the channels? Set layout to nhwc or nchw")


def image_size(shape: Sequence[int], layout: str | None) -> tuple[int, ...] | None:
    """The height and width in the `shape` of one image, if it is one."""
    if len(shape) not in (2, 3) or 0 in shape:
        return None
    return tuple(shape[1:] if len(shape) == 3 and channels_first(shape, layout) else shape[:2])


def as_numpy(array: np.ndarray | torch.Tensor) -> np.ndarray:
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    array = array.detach().cpu()
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy()


def fit_arrays(images: np.ndarray, bounds: Bounds, size: Sequence[int]) -> np.ndarray:
    """(N, C, H, W) images at `size`: as they are if bytes of that size, else float32 in [-1, 1]."""
    fits = images.shape[2:] == tuple(size)
    if fits and images.dtype == np.uint8 and bounds == (0, 255):
        return images
    images = scaled(images, bounds)
    if fits:
        return images
    scale = min(have / want for have, want in zip(images.shape[2:], size, strict=True))
    for axis, want in zip((2, 3), size, strict=True):
        keep = max(1, round(want * scale))
        images = images.take(np.arange(keep) + (images.shape[axis] - keep) // 2, axis)
    resized = F.interpolate(torch.from_numpy(images), tuple(size), mode="bilinear", antialias=True)
    return resized.numpy()


class ArrayImages(Images):
    def __init__(
        self,
        array: np.ndarray | StoredArray,
        labels: np.ndarray | None,
        config: TrainConfig,
        reading: Reading,
    ) -> None:
        if len(array.shape) not in (3, 4) or 0 in array.shape:
            raise ValueError(
                f"expected images as (N, H, W), (N, H, W, C) or (N, C, H, W), got {array.shape}"
            )
        self._array = array
        if len(array.shape) == 3:
            if array.shape[2] <= 4:
                raise ValueError(f"{array.shape} looks like one image: add an axis in front")
            self._axes, channels = (0, 3, 1, 2), 1
        elif channels_first(array.shape[1:], config.layout):
            self._axes, channels = (0, 1, 2, 3), array.shape[1]
        else:
            self._axes, channels = (0, 3, 1, 2), array.shape[3]
        self.shape = (channels, config.size[0], config.size[1])
        rows = max(1, _CHUNK_BYTES // (int(np.prod(array.shape[1:])) * array.dtype.itemsize))
        survey, depth = Survey(config.value_range, reading), depth_of(array.dtype)
        for start in range(0, len(self), rows):
            survey.add(depth, Extent.of(array[start : start + rows]))
            if survey.settled(depth):
                break
        self.ranges, self.unbounded = survey.ranges(), survey.unbounded()
        self._bounds = self.ranges[depth]
        digest = hashlib.sha256(repr(array.shape).encode())
        for index in np.unique(np.linspace(0, len(self) - 1, 64, dtype=int)):
            digest.update(array[index].tobytes())
        if labels is not None:
            self.classes, self.labels = number_labels(labels, reading)
            if len(self.classes) > 1 or reading.first_rules:
                digest.update(self.labels.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._array.shape[0]

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        images = self._array[indices]
        images = images[..., None] if images.ndim == 3 else images
        return fit_arrays(images.transpose(self._axes), self._bounds, self.shape[1:])
