"""Reads which pixels to paint from a picture, as editors save such masks."""

import numpy as np
from PIL import Image

from dvdp.data.image_input import Picture


def painted_in(picture: Picture) -> Image.Image:
    """White where the picture is bright, or if it has transparent pixels, where those are.

    White strokes on a transparent layer are the exception: they are what to paint.
    """
    image = picture.image
    if image.mode[0] not in "IF" and image.has_transparency_data:
        pixels = np.asarray(image.convert("RGBA"))
        opaque = pixels[..., 3] >= 128
        if not opaque.all():
            strokes = opaque.any() and pixels[opaque][:, :3].min() >= 250
            return Image.fromarray(opaque if strokes else ~opaque).convert("L")
    # Its brightest value stands for white, since masks are also saved as 0 and 1, or in red.
    values = picture.values().max(2)
    return Image.fromarray(values > max(values.max(), 0) / 2).convert("L")
