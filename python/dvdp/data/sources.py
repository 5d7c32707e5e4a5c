"""Opens whatever was given as training data."""

import shutil
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dvdp.common.config import TrainConfig
from dvdp.data.arrays import ArrayImages, StoredArray, as_numpy, image_size, npz_images, npz_labels
from dvdp.data.datasets import DatasetImages, item_size
from dvdp.data.files import FileImages
from dvdp.data.images import Images, Reading
from dvdp.data.listings import FolderListing, ZipListing


def is_path(data: Any) -> bool:
    return isinstance(data, str | PathLike)


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | torch.Tensor)


def own_size(data: Any, layout: str | None) -> tuple[int, ...] | None:
    """The size of tensors and arrays in memory, which their maker chose. None for other data."""
    if is_path(data):
        return None
    return image_size(data.shape[1:], layout) if is_array(data) else item_size(data, layout)


def open_images(
    data: Any, config: TrainConfig, cache: Path, reading: Reading | None = None
) -> Images:
    """The images of a path, an array or a Dataset. `cache` is a folder that may be filled."""
    images: Images
    reading = reading or Reading()
    if is_path(data):
        try:
            path = Path(data).expanduser().absolute()
            images = _open_path(path, config, cache.absolute(), reading)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{data} is damaged: {error}") from error
    elif is_array(data):
        images = ArrayImages(as_numpy(data), None, config, reading)
    else:
        images = DatasetImages(data, config, reading)
    if config.channels not in (None, images.shape[0]):
        raise ValueError(f"channels is {config.channels}, but the data has {images.shape[0]}")
    if config.conditional and not images.classes:
        raise ValueError("conditional needs classes: labels, or every image in a class's subfolder")
    if config.conditional is False or (config.conditional is None and len(images.classes) < 2):
        images.classes, images.labels = (), None
    return images


def _open_path(path: Path, config: TrainConfig, cache: Path, reading: Reading) -> Images:
    if not path.exists():
        raise FileNotFoundError(f"no such file or folder: {path}")
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npy":
        return ArrayImages(StoredArray.at(path), None, config, reading)
    if suffix == ".npz":
        array = npz_images(path, cache)
        labels = None if config.conditional is False else npz_labels(path, array.shape[0], reading)
        return ArrayImages(array, labels, config, reading)
    if suffix != ".zip" and not path.is_dir():
        raise ValueError(f"{path} is not a folder, or a .zip, .npy or .npz file")
    listing = (ZipListing if suffix else FolderListing)(path, reading.first_rules)
    return FileImages(listing, config, reading, cache, _cache_bytes(config, cache))


def _cache_bytes(config: TrainConfig, cache: Path) -> float:
    if config.vae:
        return 0  # The pixels are needed only once.
    # The checkpoints need the disk more.
    held = sum(file.stat().st_size for file in cache.glob("images-*"))
    return min(config.cache_gb * 1e9, (shutil.disk_usage(cache.parent).free + held) / 4)
