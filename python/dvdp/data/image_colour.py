"""Converts images with an ICC profile to sRGB."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

_SPACES = dict.fromkeys(("L", "LA", "I", "I;16", "I;16B"), "L") | {"CMYK": "CMYK"}
_SPACES |= dict.fromkeys(("RGB", "RGBA", "P"), "RGB")


@lru_cache(64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, and for one that viewers ignore as unusable."""
    try:
        transform = ImageCms.buildTransform(
            BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    colours = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(4 * 64 * 64))
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile, mode = image.info.get("icc_profile"), _SPACES.get(image.mode)
    return _transform(profile, mode) if isinstance(profile, bytes) and mode else None


def to_srgb(image: Image.Image) -> Image.Image:
    if (transform := srgb_transform(image)) is None:
        return image
    mode = _SPACES[image.mode]
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    image = image.convert("RGBA")
    converted = transform.apply(image.convert(mode))
    converted.putalpha(image.getchannel("A"))
    return converted
