"""Turns an image, as cameras, editors and instruments save it, upright and to a given size."""

import pickle
import re
import sys
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dvdp.data.image_colour import srgb_transform, to_srgb
from dvdp.data.images import Bounds, Shape
from dvdp.data.ranges import BYTES, USUAL, depth_of, scaled

MAX_PIXELS = 2**28
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# HEIC needs a Pillow plug-in. It is listed so that such files are named, not passed over.
FIRST_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".tga", ".heic", ".heif"),
)
SUFFIXES = (
    *FIRST_SUFFIXES,
    *(".jpe", ".apng", ".dib", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".pnm", ".pfm"),
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@cache
def _formats() -> list[str]:
    # Pillow's own guard would turn away the photos of 200-megapixel phones; ours replaces it.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


def _open(content: bytes) -> Any:
    return Image.open(BytesIO(content), formats=_formats())


def stored_array(content: bytes) -> np.ndarray | None:
    """What `np.save` or `torch.save` wrote. None for any other file."""
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return np.load(BytesIO(content))
        if content.startswith(b"PK\3\4"):
            return as_numpy(torch.load(BytesIO(content), "cpu", weights_only=True))
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError("it is neither an array nor a tensor") from error
    return None


def as_numpy(array: np.ndarray | torch.Tensor) -> np.ndarray:
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    array = array.detach().cpu()
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy()


@dataclass(frozen=True)
class Picture:
    """An upright image at its full depth."""

    image: Image.Image
    deep: np.ndarray | None = None  # (H, W, C), unless Pillow can hold the values as bytes
    is_animation: bool = False
    stored_size: tuple[int, int] | None = None  # if it was decoded at a reduced scale
    stored_dtype: str | None = None  # if Pillow has changed it

    @classmethod
    def of(cls, image: Image.Image, in_place: bool = False) -> "Picture":
        image = ImageOps.exif_transpose(image, in_place=in_place) or image  # type: ignore[call-overload]
        if image.mode[0] not in "IF":
            return cls(image)
        values = np.asarray(image)[..., None]
        # Pillow opens some 16-bit files as 32-bit.
        if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16:
            values = values.astype(np.uint16)
        return cls(image, values)

    @classmethod
    def of_array(cls, values: np.ndarray) -> "Picture":
        """(H, W, C) values, with any number of channels, none of which is transparency."""
        values = values.astype(np.uint8 if values.dtype == bool else values.dtype.name)
        if values.dtype == np.uint8 and values.shape[2] in (1, 3):
            return cls(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values))
        return cls(Image.new("F", (1, 1)), values)

    @classmethod
    def decode(
        cls, content: bytes, shape: Shape | None = None, as_stored: bool = False
    ) -> "Picture":
        """An image file that is to be fitted to `shape`. Raises ValueError if it is unusable.

        A deep PGM states its white, and is stretched to 16 bits unless `as_stored`.
        """
        try:
            with _open(content) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                # JPEG decodes much faster at a reduced scale. Twice the target keeps the quality.
                full = image.size
                if shape:
                    image.draft(None, (2 * max(shape[1:]),) * 2)
                drafted, tags = image.size, getattr(image, "tag_v2", {})
                is_int16 = tags.get(ExifTags.Base.BitsPerSample) == (16,) and image.mode == "I"
                low_bytes = _low_bytes(image, content)
                stretched = image.mode == "I" and image.tile[0][0].startswith("ppm")
                white = image.tile[0][3][-1] if stretched and as_stored else None
                # Other formats are asked about their next frame, so the first is copied.
                picture = cls.of(image, in_place=image.format in ("JPEG", "PNG"))
                deep = picture.deep
                if low_bytes is not None:
                    deep = (np.asarray(picture.image, np.uint16) << 8 | low_bytes)[..., :3]
                elif white:
                    deep = np.rint(picture.values() * (white / 65535)).astype(np.uint16)
                animated = image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated
                upright = full[::-1] if picture.image.size == drafted else full
                size = None if drafted == full else upright
                return cls(picture.image, deep, animated, size, "int16" if is_int16 else None)
        except Image.DecompressionBombError as error:
            raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
        except UnidentifiedImageError as error:
            cause = "not an image that Pillow reads" if content else "it is empty"
            raise ValueError(cause) from error
        except Exception as error:  # Pillow's decoders raise many types on damaged files.
            raise ValueError(str(error) or type(error).__name__) from error

    @property
    def depth(self) -> str:
        return BYTES if self.deep is None else depth_of(self.deep.dtype)

    @property
    def size(self) -> tuple[int, int]:
        if self.deep is not None:
            return self.deep.shape[0], self.deep.shape[1]
        return self.stored_size or (self.image.height, self.image.width)

    @property
    def channels(self) -> int:
        """Those of its values."""
        return (1 if self.is_gray else 3) if self.deep is None else self.deep.shape[2]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored_dtype or (np.uint8 if self.deep is None else self.deep.dtype))

    @property
    def is_gray(self) -> bool:
        return self.image.mode in ("1", "L", "LA") if self.deep is None else self.deep.shape[2] == 1

    def values(self) -> np.ndarray:
        """What the value range applies to."""
        return np.asarray(_to_mode(self.image, "RGB")) if self.deep is None else self.deep

    def as_bytes(self, shape: Shape, bounds: Bounds | None = None) -> np.ndarray:
        """uint8 in sRGB, scaled to cover `shape` (C, H, W) and cropped at the centre."""
        if not self._converts_to(shape[0]):
            floats = self.as_floats(shape, bounds or USUAL[self.depth])
            return np.rint((floats.clip(-1, 1) + 1) * 127.5).astype(np.uint8)
        image = _to_mode(to_srgb(self._in_bytes(bounds or USUAL[self.depth])), MODES[shape[0]])
        return np.atleast_3d(_cover(image, shape)).transpose(2, 0, 1)

    def as_floats(self, shape: Shape, bounds: Bounds) -> np.ndarray:
        """The same in float32, with black at -1 and white at 1, and not rounded to 8 bits."""
        if self._converts_to(shape[0]) and self._needs_bytes(bounds):
            return scaled(self.as_bytes(shape, bounds), USUAL[BYTES])
        values = scaled(self.values(), bounds)
        if shape[0] == 1 and values.shape[2] == 3:
            values = (values @ _LUMA)[..., None]
        planes = np.stack([_cover(Image.fromarray(p), shape) for p in values.transpose(2, 0, 1)])
        fitted = np.ones(shape, np.float32)
        fitted[: max(3, len(planes))] = planes.clip(min(-1, values.min()), max(1, values.max()))
        return fitted

    def _converts_to(self, channels: int) -> bool:
        """Whether this is between gray and color. Any other channels must be the same."""
        if (usual := self.channels in (1, 3) and channels in MODES) or channels == self.channels:
            return usual
        raise ValueError(f"it has {self.channels} channels, and not {channels}")

    def _needs_bytes(self, bounds: Bounds) -> bool:
        """Pillow blends and converts colours at 8 bits, which also hold bytes and masks exactly."""
        if self.deep is None and bounds in (USUAL[BYTES], (0, 1)):
            return True
        alpha = self._alpha()
        return (alpha is not None and np.asarray(alpha).min() < 255) or bool(
            srgb_transform(self.image)
        )

    def _alpha(self) -> Image.Image | None:
        if self.image.mode[0] in "IF" or not self.image.has_transparency_data:
            return None
        return self.image.convert("RGBA").getchannel("A")

    def _in_bytes(self, bounds: Bounds) -> Image.Image:
        if self.deep is None and bounds == USUAL[BYTES]:
            return self.image
        values = np.asarray(self.image.convert("RGB")) if self.deep is None else self.deep
        levels = np.rint((scaled(values, bounds).clip(-1, 1) + 1) * 127.5).astype(np.uint8)
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if (alpha := self._alpha()) is not None:
            image.putalpha(alpha)
        image.info["icc_profile"] = self.image.info.get("icc_profile")
        return image


def _low_bytes(image: Any, content: bytes) -> np.ndarray | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low."""

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return swapped(args[0]), *args[1:]
        return _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_BYTE[match[2]], args)

    if image.format not in ("PNG", "TIFF") or swapped(image.tile[0][3]) == image.tile[0][3]:
        return None
    if _has_deep_planes(image):
        return None
    with _open(content) as again:
        # Tiles are plain tuples in Pillow 10, and named ones later.
        make = getattr(again.tile[0], "_make", tuple)
        again.tile = [make((*tile[:3], swapped(tile[3]))) for tile in again.tile]
        return np.asarray(ImageOps.exif_transpose(again))


def _has_deep_planes(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {})
    planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return planar and max(tags[ExifTags.Base.BitsPerSample]) > 8


def upright_size(content: bytes) -> tuple[int, int]:
    """The height and width of an image file."""
    with _open(content) as image:
        exif, (width, height) = image.getexif(), image.size
        if image.format == "TIFF":  # Its `size` is turned already, in some versions of Pillow.
            width, height = exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength]
        turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (width, height) if turned else (height, width)


def _cover(image: Image.Image, shape: Shape) -> np.ndarray:
    size = shape[2], shape[1]
    return np.asarray(
        image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    )


def _to_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data and mode != "RGBA":
        white_page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_page, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
