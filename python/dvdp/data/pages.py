"""The images in a listing's files: one each, except in TIFF stacks."""

import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageSequence

from dvdp.common.config import TrainConfig
from dvdp.common.progress import progress_bar, say
from dvdp.data.arrays import channels_first
from dvdp.data.blobs import Blobs, cache_path, digest
from dvdp.data.conditioning import npy_bytes
from dvdp.data.image_input import Picture, stored_array
from dvdp.data.images import RULES, Shape
from dvdp.data.listings import Listing

_FILE = 2**32  # A page's number is its file's times this, and its place there.
_MOST_CHANNELS = 8  # More than these are taken for pages that were not labeled as such.
_LARGEST_IN_MEMORY = 2**28  # bytes of a stack
_GRAY, _RGB = 1, 2  # TIFF's photometric interpretations
_PILLOWS_GRAYS = ("bool", "uint8", "uint16", "int16", "int32", "float32")


class Pages:
    """Stacks are unpacked into the cache, since finding a page means walking those before it."""

    def __init__(
        self, listing: Listing, files: np.ndarray, config: TrainConfig, cache: Path, rules: int
    ) -> None:
        self._listing, self._layout, self._channels = listing, config.layout, config.channels
        self._numbers, self._unpacked = files.astype(np.int64) * _FILE, None
        self.state = digest(listing.state(), files.tobytes(), config.layout, config.channels)
        names = zip(files.tolist(), map(listing.images.name, files), strict=True)
        tiffs = [file for file, name in names if name.lower().endswith((".tif", ".tiff"))]
        if tiffs and rules == RULES:
            self._unpacked = Blobs(cache_path(cache, "pages", self.state), self._unpack(tiffs))
            self._numbers = np.union1d(self._numbers, self._unpacked.numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def files(self, rows: np.ndarray) -> np.ndarray:
        return self._numbers[rows] // _FILE

    def where(self, row: int) -> str:
        file, page = divmod(int(self._numbers[row]), _FILE)
        return f"page {page + 1} of " * bool(page) + self._listing.where(
            *self._listing.images[file]
        )

    def picture(self, row: int, shape: Shape | None, as_stored: bool) -> Picture:
        """As `Picture.decode`."""
        number, layout = int(self._numbers[row]), self._layout
        if self._unpacked and number in self._unpacked:
            content, layout = self._unpacked[number], "nhwc"
            if not content:  # One image, in a form that Pillow does not read.
                content = next(self._contents(number // _FILE, lone=True))
        else:
            content = self._listing.content(number // _FILE)
        if (array := stored_array(content)) is None:
            return Picture.decode(content, shape, as_stored)
        array = array[0] if array.ndim == 4 and len(array) == 1 else array
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, and not one image")
        if array.ndim == 3 and channels_first(array.shape, layout):
            array = array.transpose(1, 2, 0)
        return Picture.of_array(np.atleast_3d(array))

    def _unpack(self, files: list[int]) -> Iterator[tuple[int, bytes]]:
        for file in progress_bar("finding pages", files, unit="file"):
            count, where = 0, self._listing.where(*self._listing.images[file])
            try:
                for count, content in enumerate(self._contents(file), 1):
                    yield file * _FILE + count - 1, content
            except Exception as error:  # Decoders raise many types on damaged files.
                if "imagecodecs" in str(error):
                    raise ImportError(f"{where}: {error}: install dvdp-kernels[tiff]") from error
                say(f"{where} is damaged, from page {max(2, count + 1)} on: {error}")

    def _contents(self, file: int, lone: bool = False) -> Iterator[bytes]:
        """Each image in a TIFF. Of a lone one nothing if Pillow reads it, and else no bytes."""
        import tifffile

        with self._listing.open(*self._listing.images[file]) as source:
            if source.read(2) not in (b"II", b"MM"):
                return
            source.seek(0)
            with tifffile.TiffFile(source) as tiff:
                if len(set(re.findall(r'FileName="[^"]*"', tiff.ome_metadata or ""))) > 1:
                    tiff.is_ome = tiff.is_mmstack = False  # Each file would give them all.
                series = _full_size(tiff.series)
                page = series[0].keyframe
                if lone or sum(s.size // s.keyframe.size for s in series) > 1:
                    if _is_for_pillow(page):
                        yield from _pillows_pages(source)
                    else:
                        yield from (npy_bytes(i) for s in series for i in self._images(s, file))
                elif not _pillow_reads(page):
                    yield b""
                _check_whole(tiff)

    def _images(self, series: Any, file: int) -> Iterator[np.ndarray]:
        """(H, W, C) images, whose channels may lie on pages of their own."""
        values = series.asarray(out="memmap" if series.nbytes > _LARGEST_IN_MEMORY else None)
        axes = series.axes
        count = values.shape[axes.index("C")] if "C" in axes else 1
        together = count == self._channels if self._channels else count <= _MOST_CHANNELS
        if count > 1 and not together and not self._channels:
            where = self._listing.where(*self._listing.images[file])
            say(f"taking the {count} channels of {where} as images; --channels {count} joins them")
        last = [axes.index(axis) for axis in "YX" + "C" * together + "S" if axis in axes]
        values = np.moveaxis(values, last, range(-len(last), 0))
        for index in np.ndindex(values.shape[: -len(last)]):
            yield values[index].reshape(*values[index].shape[:2], -1)


def _full_size(series: list[Any]) -> list[Any]:
    """Without previews and masks, which cameras do not always mark."""
    pages = [s.keyframe for s in series]
    pixels = [page.imagewidth * page.imagelength for page in pages]
    if len(series) == 2 and series[1].size == pages[1].size and 3 * pixels[1] <= pixels[0]:
        return series[:1]
    return [s for s in series if not (s.keyframe.is_reduced or s.keyframe.is_mask)] or series[:1]


def _check_whole(tiff: Any) -> None:
    """tifffile only logs that the chain of pages is broken."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        raise ValueError("it is cut short")


def _is_for_pillow(page: Any) -> bool:
    """Palettes, transparency and other color spaces are read as they are in single images."""
    has_alpha = page.dtype == np.uint8 and any(page.extrasamples)
    return bool(page.photometric not in (_GRAY, _RGB) or page.dtype == bool or has_alpha)


def _pillow_reads(page: Any) -> bool:
    if _is_for_pillow(page) or page.samplesperpixel == 1:
        return _is_for_pillow(page) or page.dtype.name in _PILLOWS_GRAYS
    interleaved = page.dtype == np.uint16 and page.planarconfig == 1
    color = page.photometric == _RGB and page.samplesperpixel <= 4
    return bool(color and (page.dtype == np.uint8 or interleaved))


def _pillows_pages(source: BinaryIO) -> Iterator[bytes]:
    for page in ImageSequence.Iterator(Image.open(source, formats=["TIFF"])):
        page.save(content := BytesIO(), "TIFF", compression="raw")
        yield content.getvalue()
