"""Images from the files of a listing: a folder, an archive, shards or a table."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.data.annotations import Annotations, StoredConditioning
from dvdp.data.blobs import Blobs, cache_path, digest
from dvdp.data.conditioning import read_record, stacked
from dvdp.data.framing import Framing, Size, Window
from dvdp.data.image_input import MODES
from dvdp.data.images import RULES, Conditioning, Examples, Images, Reading, read_rows, write_rows
from dvdp.data.labels import strays_are_few
from dvdp.data.listings import Files, Listing, normalised
from dvdp.data.metadata import READ_ERRORS
from dvdp.data.pages import Pages
from dvdp.data.ranges import BYTES, USUAL, Extent, Survey
from dvdp.data.units import Units

Result = TypeVar("Result")

_SCAN_WINDOW = 256
# A few 16-bit files among photos are rounded to bytes, to keep the cache small.
_FEW_DEEP = 0.1
_DEPTHS = tuple(USUAL)
_MOST_STAND_INS = 100
# What the scan keeps of each image. The depth is a place in `_DEPTHS`, or -1 if it is unusable.
_SCANNED = np.dtype([("depth", np.int8), ("is_gray", bool), ("size", np.int32, 2)])


class _Finding(NamedTuple):
    scanned: tuple[int, bool, Size]
    extent: Extent | None
    dtype: np.dtype
    pixels: np.ndarray
    is_animation: bool


class FileImages(Images):
    """The usable images of a listing. Each is decoded at the start, to find the bad ones.

    An index is a place in `_usable`, which holds rows of `_pages`.
    """

    def __init__(
        self, listing: Listing, config: TrainConfig, reading: Reading, cache: Path, room: float
    ) -> None:
        self._listing, self._framing = listing, Framing.of(config)
        notes = Annotations(listing, config, reading)
        if config.conditional is not False:
            notes.classify(notes.files)  # before the files are decoded, so that it refuses at once
        survey = Survey(
            replace(config, value_range=None) if reading.first_rules else config, reading
        )
        self._range_given = survey.given is not None
        self._pages = pages = Pages(listing, notes.files, config, cache, reading.rules)
        self.shape = (self._channels(config), *self._framing.size)
        stem = cache_path(
            cache, "images", pages.state, self.shape, self._framing, survey.given, reading.rules
        )
        self._rows = self._if_room(stem.with_suffix(".npy"), 1, room)
        scanned = self._scan_once(survey, stem)
        self._usable, self._sizes = np.flatnonzero(scanned["depth"] >= 0), scanned["size"].copy()
        if len(self) < len(pages):
            say(f"skipped {len(pages) - len(self):,} of {len(pages):,} images")
        self.ranges = USUAL if reading.first_rules else survey.ranges()
        self.unbounded = reading.rules == RULES and survey.unbounded()
        self._choose_depth(scanned[self._usable], survey)
        self._fill_cache(stem, room)
        self.fingerprint = self._fingerprint()
        self._annotate(notes, config, reading, cache)
        self.varies = self._framing.random
        listing.extras = Files()  # The loaders need none of them.

    def __len__(self) -> int:
        return len(self._usable)

    def _channels(self, config: TrainConfig) -> int:
        """Arrays and TIFFs may have any number. Gray and color are converted."""
        for row in range(min(len(self._pages), _MOST_STAND_INS)):
            with suppress(*READ_ERRORS):
                first = self._pages.picture(row, (3, *self._framing.size), self._range_given)
                break
        else:
            return config.channels or 3
        self._framing.canvas(first.size)
        if config.latents or first.channels not in (1, 3):
            return first.channels
        if (channels := config.channels or 3) not in MODES:
            raise ValueError(f"image files have 1, 3 or 4 channels, not {channels}; use an array")
        return channels

    def _if_room(self, rows: Path, value_bytes: int, room: float) -> Path | None:
        fits = len(self._pages) * np.prod(self.shape) * value_bytes <= room
        return rows if fits and self._framing.fills_canvas else None

    def _choose_depth(self, scanned: np.ndarray, survey: Survey) -> None:
        usual = all(bounds == USUAL[depth] for depth, bounds in self.ranges.items())
        few_deep = np.mean(scanned["depth"] != _DEPTHS.index(BYTES)) <= _FEW_DEEP
        self._in_bytes = survey.reading.first_rules or (usual and bool(few_deep))
        if not self._in_bytes and (units := survey.units(self.ranges)).dtype != "uint8":
            gray = self.shape[0] == 3 and bool(scanned["is_gray"].all())
            self.units = replace(units, is_picture=False, gray=gray)
        else:
            self.units = Units() if self._in_bytes else survey.units(self.ranges)

    def _fill_cache(self, stem: Path, room: float) -> None:
        """Replaces the scan's bytes, unless they are right as they are."""
        own = stem.with_suffix(
            f".{digest(*(np.array(b, float) for b in self.ranges.values()))}.npy"
        )
        self._dtype = np.dtype(np.uint8 if self._in_bytes else np.float32)
        if not self._in_bytes:
            stem.with_suffix(".npy").unlink(missing_ok=True)
            self._rows = self._if_room(own, 4, room)
        if self._rows and not self._rows.exists():
            with write_rows(self._rows, (len(self._pages), *self.shape), self._dtype) as append:
                for pixels in self._each(self._canvas_or_blank):
                    append(pixels)
        self._canvases = None
        if not self._framing.fills_canvas or self._framing.keeps_scale:
            sizes, counts = np.unique(self._sizes[self._usable], axis=0, return_counts=True)
            pixels = np.prod([*map(self._framing.canvas, sizes.tolist())], 1) @ counts
            if not self._rows and pixels * self.shape[0] * self._dtype.itemsize <= room:
                canvases = (canvas.tobytes() for canvas in self._each(self._canvas_or_blank))
                self._canvases = Blobs(own.with_suffix(".canvases"), enumerate(canvases))

    def _annotate(
        self, notes: Annotations, config: TrainConfig, reading: Reading, cache: Path
    ) -> None:
        """Gives the images their conditioning, classes and order, and drops those that lack any."""
        sizes = np.zeros((len(self._listing), 2), np.int32)
        sizes[self._pages.files(self._usable)] = self._sizes[self._usable]
        self._stored = StoredConditioning(
            self._listing, notes.columns, sizes, config, reading, cache
        )
        self.conditioning = self._stored.fields
        self._usable = self._usable[self._stored.usable[self._pages.files(self._usable)]]
        self._usable = self._usable[notes.order(self._pages.files(self._usable))]
        if self.conditioning or notes.has_listed_labels:
            self.fingerprint = digest(
                self.fingerprint, self._stored.checksum, self._usable.tobytes()
            )
        if config.conditional is False:
            return
        classes, labels = notes.classify(self._pages.files(self._usable))
        if labels is None:
            return
        kept, stray = labels >= 0, self._pages.where(self._usable[labels.argmin()])
        if kept.all() or strays_are_few(labels, stray, notes.label_source, reading):
            self.classes, self.labels, self._usable = classes, labels[kept], self._usable[kept]
            if notes.has_listed_labels:
                self.fingerprint = digest(self.fingerprint, labels.tobytes())

    def _attempt(self, work: Callable[[int], Result], row: int) -> Result | None:
        try:
            return work(row)
        except READ_ERRORS as error:
            say(f"skipping {self._pages.where(row)}: {error}", any_rank=True)
            return None

    def _each(self, work: Callable[[int], Result]) -> Generator[Result, None, None]:
        """The result for each row in order, from threads that keep a little ahead."""
        count, threads = len(self._pages), min(16, os.cpu_count() or 1)
        ahead = _SCAN_WINDOW if self._framing.fills_canvas else 2 * threads
        with (
            progress_bar("reading", total=count, unit="image") as bar,
            ThreadPoolExecutor(threads) as pool,
        ):
            for start in range(0, count, ahead):
                for result in pool.map(work, range(start, min(count, start + ahead))):
                    bar.update()
                    yield result

    def _scan_once(self, survey: Survey, stem: Path) -> np.ndarray:
        """Fills `survey`, and returns `_SCANNED` for each row."""
        record = stem.with_suffix(".scan.npz")
        if not record.exists():
            scanned = self._scan(survey)
            found = {depth: astuple(extent) for depth, extent in survey.extents.items()}
            found |= {f"{depth} type": (dtype.name,) for depth, dtype in survey.dtypes.items()}
            with atomic_path(record, "scan") as draft, draft.open("wb") as file:
                np.savez(file, scanned, **found)  # type: ignore[arg-type]
        with np.load(record) as kept:
            survey.extents = {d: Extent(*kept[d].tolist()) for d in _DEPTHS if d in kept}
            survey.dtypes = {d: np.dtype(kept[f"{d} type"].item()) for d in survey.extents}
            return kept["arr_0"]

    def _examine(self, survey: Survey, row: int) -> _Finding:
        picture = self._pages.picture(row, self.shape, self._range_given)
        depth = picture.depth
        extent = None if survey.settled(depth) else Extent.of(picture.values())
        if survey.reading.first_rules and extent and not extent.within(USUAL[depth], 0):
            raise ValueError(f"its {extent}")
        scanned = _DEPTHS.index(depth), picture.is_gray, picture.size
        pixels = picture.as_bytes(self.shape)
        return _Finding(scanned, extent, picture.dtype, pixels, picture.is_animation)

    def _scan(self, survey: Survey) -> np.ndarray:
        """Also keeps the images as bytes, which is how nearly all data turns out to be read."""
        count = len(self._pages)
        scanned, blank = np.zeros(count, _SCANNED), np.zeros(self.shape, np.uint8)
        examine = partial(self._attempt, partial(self._examine, survey))
        with ExitStack() as stack:
            append = self._rows and stack.enter_context(
                write_rows(self._rows, (count, *self.shape), np.uint8)
            )
            for row, found in enumerate(stack.enter_context(closing(self._each(examine)))):
                if append:
                    append(found.pixels if found else blank)
                scanned[row] = found.scanned if found else (-1, False, (0, 0))
                if found and found.is_animation:
                    say(f"using only the first frame of {self._pages.where(row)}")
                if found and found.extent:
                    survey.add(_DEPTHS[found.scanned[0]], found.extent, found.dtype)
            if scanned["depth"].max() < 0:
                raise ValueError(f"none of the image files in {self._listing.root} can be read")
        return scanned

    def _fingerprint(self) -> str:
        """Of the names below the folder that all files share, and the sizes."""
        images, files = self._listing.images, self._pages.files(self._usable)
        ends = (posixpath.dirname(normalised(images.name(file))) for file in files[[0, -1]])
        depth, total = len(PurePosixPath(posixpath.commonpath(list(ends))).parts), hashlib.sha256()
        for name, facts in map(images.__getitem__, map(int, files)):
            below = "/".join(normalised(name).split("/")[depth:])
            total.update(os.fsencode(f"{below}:{facts[0]}\n"))
        return total.hexdigest()[:16]

    def _canvas_size(self, row: int) -> Size:
        return self._framing.canvas(self._sizes[row].tolist())

    def _decoded(self, row: int) -> np.ndarray:
        """An image on its canvas."""
        shape = (self.shape[0], *self._canvas_size(row))
        picture = self._pages.picture(row, shape, self._range_given)
        if self._in_bytes:
            return picture.as_bytes(shape)
        return picture.as_floats(shape, self.ranges.get(picture.depth, USUAL[picture.depth]))

    def _canvas_or_blank(self, row: int) -> np.ndarray:
        if not self._sizes[row, 0]:
            return np.zeros(self.shape, self._dtype)
        if (canvas := self._attempt(self._decoded, row)) is None:
            raise OSError(f"{self._pages.where(row)} changed while it was being read: start again")
        return canvas

    def _canvas_of(self, index: int) -> tuple[int, np.ndarray]:
        """A file that goes bad in training gives its turn to the next, or to one far from it."""
        if self._canvases:
            row = self._usable[index]
            start, shape = self._canvases.span(row)[0], (self.shape[0], *self._canvas_size(row))
            return index, np.memmap(self._canvases.path, self._dtype, "r", start, shape)
        for place in self._stand_ins(index):
            if (canvas := self._attempt(self._decoded, self._usable[place])) is not None:
                return place, canvas
        raise OSError(f"the images in {self._listing.root} can no longer be read")

    def _stand_ins(self, index: int) -> Iterator[int]:
        yield from (index, (index + 1) % len(self))
        # A whole shard may be gone.
        yield from np.random.default_rng(index).integers(len(self), size=_MOST_STAND_INS).tolist()

    def _conditioning(self, indices: np.ndarray, windows: list[Window]) -> Conditioning:
        files = self._pages.files(self._usable[indices]).tolist() if self.conditioning else []
        records = zip(map(self._stored.record, files), windows, strict=False)
        return stacked(self.conditioning, [read_record(self.conditioning, *r) for r in records])

    def conditioning_at(self, indices: np.ndarray) -> Conditioning:
        windows = [self._framing.window(self._canvas_size(row)) for row in self._usable[indices]]
        return self._conditioning(indices, windows)

    def captions(self) -> Iterator[str]:
        field = next(field for field in self.conditioning.values() if field.is_caption)
        window = self._framing.window(self._framing.size)
        for file in self._pages.files(self._usable).tolist():
            yield field.read(self._stored.record(file), window)

    def examples(self, indices: np.ndarray) -> Examples:
        if self._rows:
            pixels = read_rows(self._rows, self._usable[indices])
            windows = self._framing.windows(self._framing.size, len(indices))
        else:
            indices, windows = np.array(indices), []
            pixels = np.empty((len(indices), *self.shape), self._dtype)
            for place, index in enumerate(indices.tolist()):
                indices[place], canvas = self._canvas_of(index)
                windows.append(self._framing.window(canvas.shape[1:]))
                pixels[place] = windows[-1].cut(canvas)
        labels = None if self.labels is None else self.labels[indices]
        return Examples(pixels, labels, self._conditioning(indices, windows))
