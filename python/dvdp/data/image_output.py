"""Writes batches of images, (N, C, H, W) in [-1, 1], as pictures, animations and archives."""

import math
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image
from torch import Tensor

from dvdp.common.files import atomic_path
from dvdp.data.image_input import MODES
from dvdp.data.units import Units

ANIMATION_SUFFIXES = (".gif", ".webp", ".png")
_GAP = 2
GAP_GREY = 128


def to_bytes(images: Tensor) -> np.ndarray:
    """uint8 of shape (N, H, W, C)."""
    return Units().values(images)


def to_picture(image: np.ndarray) -> Image.Image:
    """One (H, W, C) image. Channel counts that PNG lacks go side by side, in grey."""
    if image.shape[2] == 1 or image.shape[2] not in MODES:
        return Image.fromarray(np.hstack(list(image.transpose(2, 0, 1))))
    return Image.fromarray(image)


def sample_suffix(values: np.ndarray) -> str:
    """The kind of file that holds (..., H, W, C) values as they are."""
    channels = {"uint8": MODES.keys(), "uint16": {1}}.get(values.dtype.name, set())
    return ".png" if values.shape[-1] in channels else ".tif"


def save_values(image: np.ndarray, path: Path, suffix: str) -> None:
    """Writes one (H, W, C) image as the kind of file that `sample_suffix` gave."""
    if suffix == ".png":
        return to_picture(image).save(path, "PNG")
    import tifffile

    if image.shape[2] == 3:
        tifffile.imwrite(path, image, photometric="rgb")
    else:
        planes, axes = (
            (image[..., 0], "YX") if image.shape[2] == 1 else (image.transpose(2, 0, 1), "CYX")
        )
        tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": axes})


def to_grid(images: np.ndarray, columns: int | None = None) -> Image.Image:
    """(N, H, W, C) images in rows, near to a square unless `columns` is given."""
    pictures = [to_picture(image) for image in images]
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    width, height = (side + _GAP for side in pictures[0].size)
    grid = Image.new("L", (columns * width - _GAP, rows * height - _GAP), GAP_GREY)
    grid = grid.convert(pictures[0].mode)
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * width, index // columns * height))
    return grid


def picture_format(path: Path) -> str:
    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"{path}: give the picture a suffix such as .png")
    return name


def check_holds(path: Path, picture: Image.Image) -> None:
    """Refuses a format that cannot store pictures of this kind, as JPEG cannot RGBA."""
    name = picture_format(path)
    try:
        picture.save(BytesIO(), name)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}; use .png") from error


def save_picture(picture: Image.Image, path: Path) -> None:
    with atomic_path(path) as draft:
        picture.save(draft, picture_format(path))


def save_animation(frames: Sequence[Image.Image], path: Path) -> None:
    """A loop of about four seconds, which then rests on its last frame."""
    durations = [max(20, 4000 // len(frames))] * (len(frames) - 1) + [2000]
    with atomic_path(path) as draft:
        frames[0].save(
            draft,
            picture_format(path),
            save_all=True,
            append_images=frames[1:],
            duration=durations,
            loop=0,
        )


@contextmanager
def npz_writer(
    path: Path, shape: tuple[int, ...], labels: np.ndarray | None, dtype: DTypeLike = np.uint8
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends to the array `arr_0`, which is never held in memory."""
    with atomic_path(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > (free := shutil.disk_usage(draft).free) > 0:
            raise OSError(f"{path} needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            yield lambda images: member.write(images.tobytes())
        if labels is not None:
            with archive.open("arr_1.npy", "w", force_zip64=True) as member:
                np.save(member, labels)
