"""Images in an array: a .npy or .npz file, or one in memory."""

import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.data.columns import CAPTION_COLUMNS, asked_columns, choose_fields, named_column
from dvdp.data.conditioning import read_record, stacked
from dvdp.data.framing import Framing, Window, cover
from dvdp.data.images import Bounds, Conditioning, Examples, Images, Reading
from dvdp.data.labels import could_be_labels, label_values, number_labels
from dvdp.data.listings import member_start
from dvdp.data.ranges import Extent, Survey, depth_of, scaled
from dvdp.data.splits import in_split, no_such_split

_CHUNK_BYTES = 2**24
_PROBED_ROWS = 64
_LARGEST_UNNAMED = 2**26  # values in a matrix that is loaded to see whether it is one-hot
_IMAGE_KEYS = ("images", "x_train", "train_images", "arr_0", "latents")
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


class Archive:
    """The arrays of an .npz file, or of one split in it. Compressed ones go to `cache`."""

    def __init__(self, path: Path, config: TrainConfig, cache: Path) -> None:
        self.path, self._cache, self._config = path, cache, config
        self.shapes = shapes = npz_shapes(path)
        if config.split:
            if not (chosen := in_split(shapes, config.split)):
                raise no_such_split(config.split, path, shapes)
            self.shapes = {key: shape for key, shape in shapes.items() if key in chosen}
        if config.image_column:
            key: str | None = named_column(config.image_column, self.shapes, path)
        else:
            asked = {column for _, column in asked_columns(config)}
            keys = [k for k, shape in self.shapes.items() if len(shape) >= 3 and k not in asked]
            key = _choose(keys, _IMAGE_KEYS, path)
        if key is None:
            raise ValueError(f"{path} has no array of images, only the shapes {shapes}")
        self.image_key: str = key
        count = self.shapes[key][:1]
        self.columns = [k for k, shape in self.shapes.items() if shape[:1] == count and k != key]

    def array(self, key: str) -> StoredArray:
        with zipfile.ZipFile(self.path) as archive:
            member = archive.getinfo(f"{key}.npy")
            if member.compress_type == zipfile.ZIP_STORED:
                with self.path.open("rb") as file:
                    return StoredArray.at(self.path, member_start(file, member.header_offset))
            unpacked = self._cache / f"images-{member.CRC:08x}-{member.file_size}.npy"
            if not unpacked.exists():
                with atomic_path(unpacked, "rows") as draft, draft.open("wb") as copy:
                    shutil.copyfileobj(archive.open(member), copy)
            return StoredArray.at(unpacked)

    def labels(self, reading: Reading) -> np.ndarray | None:
        """The array that is named as labels, or else the one that looks like them.

        It is then no longer among `columns`.
        """
        path, shapes, config = self.path, self.shapes, self._config
        count = shapes[self.image_key][0]
        taken = {column for _, column in asked_columns(config)} | {config.caption_column}
        taken |= {c for field in (reading.conditioning or {}).values() for c in field.columns}
        taken |= {*reading.takes, *CAPTION_COLUMNS * bool(config.text_encoder)}
        rows = [k for k in self.columns if len(shapes[k]) in (1, 2) and k not in taken]
        with np.load(path) as arrays:
            if config.label_column:
                key: str | None = named_column(config.label_column, self.columns, path)
            elif reading.first_rules:
                one_each = [k for k in rows if shapes[k] in ((count,), (count, 1))]
                key = _choose(one_each, (*_LABEL_KEYS[:3], "arr_1"), path)
            elif named := [k for k in _LABEL_KEYS if k in rows]:
                key = named[0]
            elif misfits := [k for k in _LABEL_KEYS[:3] if k in shapes and k not in taken]:
                key = misfits[0]
                raise ValueError(f"{path}: {key} must have shape ({count},), got {shapes[key]}")
            else:
                likely = [k for k in rows if _holds_labels(arrays, k, shapes[k])]
                key = _choose(likely, ("labels", "arr_1"), path)
            if key is None:
                return None
            self.columns.remove(key)
            return label_values(_load(arrays, key), f"{key} in {path}")


def first_stored(path: Path, config: TrainConfig) -> np.ndarray | None:
    """The first image of an .npy or .npz file. None for other data, and for a damaged file."""
    suffix = path.suffix.lower() if path.is_file() else ""
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                file = archive.open(f"{Archive(path, config, path.parent).image_key}.npy")
                shape, _, dtype = _read_header(file, path)
                content = file.read(int(np.prod(shape[1:])) * dtype.itemsize)
                return np.frombuffer(content, dtype).reshape(shape[1:])
        return StoredArray.at(path)[0] if suffix == ".npy" else None
    except (ValueError, IndexError, zipfile.BadZipFile):
        return None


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


def fit_arrays(images: np.ndarray, bounds: Bounds, size: Sequence[int]) -> np.ndarray:
    """(N, C, H, W) images at `size`: as they are if bytes of that size, else float32 in [-1, 1]."""
    if images.shape[2:] == tuple(size) and images.dtype == np.uint8 and bounds == (0, 255):
        return images
    return cover(scaled(images, bounds), size)


class ArrayImages(Images):
    def __init__(
        self,
        array: np.ndarray | StoredArray,
        config: TrainConfig,
        reading: Reading,
        archive: Archive | None = None,
    ) -> None:
        if len(array.shape) not in (3, 4) or 0 in array.shape:
            raise ValueError(
                f"expected images as (N, H, W), (N, H, W, C) or (N, C, H, W), got {array.shape}"
            )
        self._array, self._framing = array, Framing.of(config)
        if len(array.shape) == 3:
            if array.shape[2] <= 4:
                raise ValueError(f"{array.shape} looks like one image: add an axis in front")
            self._axes, channels = (0, 3, 1, 2), 1
        elif channels_first(array.shape[1:], config.layout):
            self._axes, channels = (0, 1, 2, 3), array.shape[1]
        else:
            self._axes, channels = (0, 3, 1, 2), array.shape[3]
        self.shape, self.varies = (channels, *self._framing.size), self._framing.random
        self._own = array.shape[self._axes[2]], array.shape[self._axes[3]]
        self._canvas = self._framing.canvas(self._own)
        labels = archive.labels(reading) if archive and config.conditional is not False else None
        survey, depth = Survey(config, reading), depth_of(array.dtype)
        for chunk in _chunks(array):
            survey.add(depth, Extent.of(chunk), array.dtype)
            if survey.settled(depth):
                break
        self.ranges, self.unbounded = survey.ranges(), survey.unbounded()
        self._bounds, self.units = self.ranges[depth], survey.units(self.ranges)
        probed = np.unique(np.linspace(0, len(self) - 1, _PROBED_ROWS, dtype=int))
        self._columns = self._condition(archive, probed, config, reading)
        digest = hashlib.sha256(repr(array.shape).encode())
        for rows in (array, *self._columns.values()):
            for index in probed:
                digest.update(rows[index].tobytes())
        if labels is not None:
            self.classes, self.labels = number_labels(labels, reading)
            if len(self.classes) > 1 or reading.first_rules:
                digest.update(self.labels.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def _condition(
        self, archive: Archive | None, probed: np.ndarray, config: TrainConfig, reading: Reading
    ) -> dict[str, StoredArray]:
        """Chooses the conditioning, and returns the arrays that hold it."""
        if archive is None:
            self.conditioning = choose_fields((), lambda _: (), config, reading, "an array")
            return {}

        def probe(key: str) -> list[tuple[Any, tuple[int, int]]]:
            return [(row, self._own) for row in archive.array(key)[probed]]

        self.conditioning = choose_fields(archive.columns, probe, config, reading, archive.path)
        arrays = {key: archive.array(key) for f in self.conditioning.values() for key in f.columns}
        for key, rows in arrays.items():
            if rows.dtype.kind == "f" and not all(np.isfinite(c).all() for c in _chunks(rows)):
                raise ValueError(f"{key} in {archive.path} has NaN or infinite values")
        return arrays

    def __len__(self) -> int:
        return self._array.shape[0]

    def _nchw(self, images: np.ndarray) -> np.ndarray:
        return (images[..., None] if images.ndim == 3 else images).transpose(self._axes)

    def _crop(self, index: int, window: Window) -> np.ndarray:
        image = slice(index, index + 1)
        if self._canvas != self._own:
            return window.cut(
                fit_arrays(self._nchw(self._array[image]), self._bounds, self._canvas)
            )
        # Of a large image, only the window is read.
        part = self._array[(image, *[slice(None)] * (self._axes[1] == 1), *window.slices())]
        return fit_arrays(self._nchw(part), self._bounds, window.size)

    def _conditioning(self, indices: np.ndarray, windows: Sequence[Window]) -> Conditioning:
        columns = {key: rows[indices] for key, rows in self._columns.items()}
        rows = [
            read_record(self.conditioning, {k: v[place] for k, v in columns.items()}, window)
            for place, window in enumerate(windows if columns else ())
        ]
        return stacked(self.conditioning, rows)

    def conditioning_at(self, indices: np.ndarray) -> Conditioning:
        return self._conditioning(indices, self._framing.windows(self._canvas, len(indices)))

    def examples(self, indices: np.ndarray) -> Examples:
        windows = self._framing.windows(self._canvas, len(indices))
        if self._framing.fills_canvas:
            pixels = fit_arrays(self._nchw(self._array[indices]), self._bounds, self._canvas)
        else:
            pixels = np.concatenate(list(map(self._crop, indices.tolist(), windows)))
        labels = None if self.labels is None else self.labels[indices]
        return Examples(pixels, labels, self._conditioning(indices, windows))


def _chunks(array: np.ndarray | StoredArray) -> Iterator[np.ndarray]:
    rows = max(1, _CHUNK_BYTES // max(1, int(np.prod(array.shape[1:])) * array.dtype.itemsize))
    return (array[start : start + rows] for start in range(0, array.shape[0], rows))
