"""Image files and colour profiles that Pillow does not write, and the data as training reads it."""

import io
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image, ImageCms

from dvdp.data.images import Reading
from dvdp.data.sources import open_images
from small_runs import small_config


def opened(data, tmp_path, takes=(), **settings):
    return open_images(data, small_config(**settings), tmp_path / "cache", Reading(takes=takes))


def as_floats(images):
    pixels = images.read(np.arange(len(images)))[0]
    return pixels / 127.5 - 1 if pixels.dtype == np.uint8 else pixels


def write_files(folder, images, suffix=".png", **options):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}{suffix}", **options)
    return folder


def deep_colour_png(values):
    """(H, W, 3 or 4) values, as 16 bits each."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The first channel is sRGB's green, and the second its red.
SWAPPED = SRGB.replace(b"rXYZ", b"xXYZ").replace(b"gXYZ", b"rXYZ").replace(b"xXYZ", b"gXYZ")
_CURVE = struct.pack(">I4sII4sII", 1, b"kTRC", 144, 12, b"curv", 0, 0)
LINEAR_GREY = struct.pack(">I", 156) + SRGB[4:16] + b"GRAY" + SRGB[20:128] + _CURVE


def png(image):
    Image.fromarray(image).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_tar(path, members, mode="w"):
    """`members` has the bytes, text or array of each name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            if isinstance(content, np.ndarray):
                np.save(file := io.BytesIO(), content)
                content = file.getvalue()
            content = content.encode() if isinstance(content, str) else content
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def named(images):
    return [images.classes[label] for label in images.read(np.arange(len(images)))[1]]
