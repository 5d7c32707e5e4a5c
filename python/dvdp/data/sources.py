"""Opens whatever was given as training data."""

import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dvdp.common.config import TrainConfig
from dvdp.data.arrays import Archive, ArrayImages, StoredArray, first_stored
from dvdp.data.datasets import DatasetImages, check_dataset, item_array
from dvdp.data.files import FileImages
from dvdp.data.image_input import as_numpy
from dvdp.data.images import RULES, Images, Reading
from dvdp.data.listings import Listing
from dvdp.data.locations import open_listing
from dvdp.data.splits import in_split, no_such_split
from dvdp.data.streams import StreamImages, is_stream, one_pass
from dvdp.data.tables import DatasetListing, is_table


def is_path(data: Any) -> bool:
    return isinstance(data, str | PathLike)


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | torch.Tensor)


def uses_cache(data: Any, reading: Reading) -> bool:
    parts = data.values() if isinstance(data, Mapping) else [data]
    return is_path(data) or (reading.rules == RULES and all(map(is_table, parts)))


def chosen_split(data: Any, config: TrainConfig) -> tuple[Any, TrainConfig]:
    """One dataset of a dict of them, and the settings that remain to be applied to it."""
    if not (isinstance(data, Mapping) and data and all(isinstance(key, str) for key in data)):
        return data, config
    if config.split is None and len(data) > 1:
        raise ValueError(f"the data has the splits {', '.join(data)}: choose one with split")
    keys = in_split(data, config.split) if config.split else data.keys()
    if len(keys) != 1:
        raise no_such_split(str(config.split), "the data", data)
    return data[min(keys)], replace(config, split=None)


def first_array(data: Any, config: TrainConfig) -> np.ndarray | None:
    """The first image as (C, H, W), if the data is made of arrays or tensors."""
    data, config = chosen_split(data, config)
    if is_table(data):
        return None
    if is_stream(data):
        return item_array(next(one_pass(data)), config)
    if not (is_path(data) or is_array(data)):
        check_dataset(data)
        return item_array(data[0], config)
    if is_array(data):
        image = as_numpy(data[0]) if data.ndim and len(data) else None
    else:
        image = first_stored(Path(data).expanduser(), config)
    if image is None or image.ndim not in (2, 3) or not image.size:
        return None
    return item_array(image, config)


def open_images(
    data: Any, config: TrainConfig, cache: Path, reading: Reading | None = None
) -> Images:
    """The images of a path, an array or a Dataset. `cache` is a folder that may be filled."""
    images: Images
    reading = reading or Reading()
    data, config = chosen_split(data, config)
    if config.label_column and config.conditional is False:
        raise ValueError("label_column needs --conditional")
    if is_path(data):
        try:
            path = Path(data).expanduser().absolute()
            images = _open_path(path, config, cache.absolute(), reading)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{data} is damaged: {error}") from error
    elif uses_cache(data, reading):
        images = _open_files(DatasetListing(data, config), config, cache.absolute(), reading)
    elif config.split:
        raise no_such_split(config.split, "the data")
    elif is_array(data):
        images = _open_array(as_numpy(data), config, reading)
    else:
        images = (StreamImages if is_stream(data) else DatasetImages)(data, config, reading)
    if config.channels not in (None, images.shape[0]):
        raise ValueError(f"channels is {config.channels}, but the data has {images.shape[0]}")
    if config.conditional and not images.classes:
        raise ValueError("conditional needs classes: labels, or every image in a class's subfolder")
    if config.conditional is False or (config.conditional is None and len(images.classes) < 2):
        images.classes, images.labels = (), None
    return images


def _open_array(array: np.ndarray | StoredArray, config: TrainConfig, reading: Reading) -> Images:
    for name in ("split", "image_column", "label_column"):
        if getattr(config, name):
            raise ValueError(f"the data is a single array, so {name} does not apply")
    return ArrayImages(array, config, reading)


def _open_path(path: Path, config: TrainConfig, cache: Path, reading: Reading) -> Images:
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".npy":
        return _open_array(StoredArray.at(path), config, reading)
    if suffix == ".npz":
        archive = Archive(path, config, cache)
        return ArrayImages(archive.array(archive.image_key), config, reading, archive)
    return _open_files(open_listing(path, config, cache, reading.rules), config, cache, reading)


def _open_files(listing: Listing, config: TrainConfig, cache: Path, reading: Reading) -> Images:
    # A VAE's images are encoded, and not read again.
    once = config.vae and config.crop != "random"
    return FileImages(
        listing, config, reading, cache, 0 if once else cache_room(config, cache, "images")
    )


def cache_room(config: TrainConfig, cache: Path, kind: str) -> float:
    """The bytes that files of this kind may take."""
    # The checkpoints need the disk more.
    held = sum(file.stat().st_size for file in cache.glob(f"{kind}-*"))
    return min(config.cache_gb * 1e9, (shutil.disk_usage(cache.parent).free + held) / 4)
