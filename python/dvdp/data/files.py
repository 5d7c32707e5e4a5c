"""Images from the files of a folder or a zip archive."""

import hashlib
import os
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.data.image_input import MODES, Picture
from dvdp.data.images import Examples, Images, Reading, read_rows, write_rows
from dvdp.data.labels import folder_labels, labels_by_file, listed_labels, strays_are_few
from dvdp.data.listings import Listing, normalised
from dvdp.data.ranges import BYTES, USUAL, Extent, Survey

Result = TypeVar("Result")

_READ_ERRORS = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_SCAN_WINDOW = 256
# A few 16-bit files among photos are rounded to bytes, to keep the cache small.
_FEW_DEEP = 0.1
_DEPTHS = tuple(USUAL)


class _Finding(NamedTuple):
    depth: str
    extent: Extent | None
    pixels: np.ndarray
    misread: str | None
    is_animation: bool


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


class FileImages(Images):
    """The usable images of a listing. Each is decoded at the start, to find the bad ones."""

    def __init__(
        self, listing: Listing, config: TrainConfig, reading: Reading, cache: Path, room: float
    ) -> None:
        self.listing, self.shape = listing, (config.channels or 3, config.size[0], config.size[1])
        if self.shape[0] not in MODES:
            raise ValueError(
                f"image files have 1, 3 or 4 channels, not {self.shape[0]}; use an array"
            )
        if others := listing.others():
            say(f"passing over files of other types in {listing.root}: {others}")
        # Before the files are decoded, so that a refusal comes at once.
        classify = config.conditional is not False
        classes, labels = self._classify(range(len(listing)), reading) if classify else ((), None)

        survey = Survey(
            replace(config, value_range=None) if reading.first_rules else config, reading
        )
        self._range_given = survey.given is not None
        how = _digest(self.shape, survey.given, reading.first_rules)
        stem = cache / f"images-{listing.state()}-{how}"
        self._rows = self._if_room(stem.with_suffix(".npy"), 1, room)
        depths = self._scan_once(survey, stem)
        self._usable = np.flatnonzero(depths >= 0)
        if len(self) < len(listing):
            say(f"skipped {len(listing) - len(self):,} of {len(listing):,} image files")
        self.ranges = USUAL if reading.first_rules else survey.ranges()
        self.fingerprint = self._fingerprint()
        self._keep_at_full_depth(depths, stem, room, reading)

        if classify and len(self) < len(listing):
            classes, labels = self._classify(self._usable, reading)
        if labels is not None:
            kept, stray = labels >= 0, self._path(self._usable[labels.argmin()])
            if kept.all() or strays_are_few(labels, stray, reading):
                self.classes, self.labels, self._usable = classes, labels[kept], self._usable[kept]

    def __len__(self) -> int:
        return len(self._usable)

    def _if_room(self, rows: Path, value_bytes: int, room: float) -> Path | None:
        return rows if len(self.listing) * np.prod(self.shape) * value_bytes <= room else None

    def _keep_at_full_depth(
        self, depths: np.ndarray, stem: Path, room: float, reading: Reading
    ) -> None:
        """Replaces the scan's bytes with floats, unless they are right as they are."""
        usual = all(bounds == USUAL[depth] for depth, bounds in self.ranges.items())
        few_deep = np.mean(depths[self._usable] != _DEPTHS.index(BYTES)) <= _FEW_DEEP
        self._in_bytes = reading.first_rules or (usual and bool(few_deep))
        if not self._in_bytes:
            stem.with_suffix(".npy").unlink(missing_ok=True)
            name = _digest(*(np.array(bounds, float) for bounds in self.ranges.values()))
            self._rows = self._if_room(stem.with_suffix(f".{name}.npy"), 4, room)
        if self._rows and not self._rows.exists():
            self._fill(self._rows, depths >= 0)

    def _attempt(self, work: Callable[[Picture], Result], index: int) -> Result | None:
        try:
            return work(Picture.decode(self.listing.content(index), self.shape, self._range_given))
        except _READ_ERRORS as error:
            say(f"skipping {self._path(index)}: {error}", any_rank=True)
            return None

    def _path(self, index: int) -> Path:
        return self.listing.root / self.listing.name(index)

    def _each(self, work: Callable[[int], Result]) -> Generator[Result, None, None]:
        """The result for each file in order, from threads that keep a little ahead."""
        count = len(self.listing)
        with (
            progress_bar("reading", total=count, unit="file") as bar,
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        ):
            for start in range(0, count, _SCAN_WINDOW):
                for result in pool.map(work, range(start, min(count, start + _SCAN_WINDOW))):
                    bar.update()
                    yield result

    def _scan_once(self, survey: Survey, stem: Path) -> np.ndarray:
        """Fills `survey`, and returns each file's place in `_DEPTHS`, or -1 if it is unusable."""
        record = stem.with_suffix(".scan.npz")
        if not record.exists():
            for stale in stem.parent.glob("images-*"):
                stale.unlink()
            depths = self._scan(survey)
            extents = {depth: astuple(extent) for depth, extent in survey.extents.items()}
            with atomic_path(record, "scan") as draft, draft.open("wb") as file:
                np.savez(file, depths, **extents)  # type: ignore[arg-type]
        with np.load(record) as kept:
            survey.extents = {d: Extent(*kept[d].tolist()) for d in _DEPTHS if d in kept}
            return kept["arr_0"]

    def _examine(self, survey: Survey, picture: Picture) -> _Finding:
        depth = picture.depth
        extent = None if survey.settled(depth) else Extent.of(picture.values())
        if survey.reading.first_rules and extent and not extent.within(USUAL[depth], 0):
            raise ValueError(f"its {extent}")
        pixels = picture.as_bytes(self.shape)
        return _Finding(depth, extent, pixels, picture.misread, picture.is_animation)

    def _scan(self, survey: Survey) -> np.ndarray:
        """Also keeps the images as bytes, which is how nearly all data turns out to be read."""
        count = len(self.listing)
        depths, blank = np.full(count, -1, np.int8), np.zeros(self.shape, np.uint8)
        examine = partial(self._attempt, partial(self._examine, survey))
        with ExitStack() as stack:
            append = self._rows and stack.enter_context(
                write_rows(self._rows, (count, *self.shape), np.uint8)
            )
            for index, found in enumerate(stack.enter_context(closing(self._each(examine)))):
                if append:
                    append(found.pixels if found else blank)
                if not found:
                    continue
                if found.misread and not survey.reading.first_rules:
                    raise ValueError(f"{self._path(index)} {found.misread}")
                if found.is_animation:
                    say(f"using only the first frame of {self._path(index)}")
                if found.extent:
                    survey.add(found.depth, found.extent, np.dtype(np.uint8))
                depths[index] = _DEPTHS.index(found.depth)
            if depths.max() < 0:
                raise ValueError(f"none of the image files in {self.listing.root} can be read")
        return depths

    def _fill(self, rows: Path, usable: np.ndarray) -> None:
        blank = np.zeros(self.shape, np.uint8 if self._in_bytes else np.float32)

        def row(index: int) -> np.ndarray:
            position = int(np.searchsorted(self._usable, index))
            return self._decode_or_next(position) if usable[index] else blank

        with write_rows(rows, (len(usable), *self.shape), blank.dtype) as append:
            for pixels in self._each(row):
                append(pixels)

    def _names(self, indices: Iterable[int]) -> Iterator[str]:
        return (normalised(self.listing.name(index)) for index in map(int, indices))

    def _fingerprint(self) -> str:
        """Of the names below the folder that all files share, and the sizes."""
        ends = map(posixpath.dirname, self._names(self._usable[[0, -1]]))
        depth, digest = len(PurePosixPath(posixpath.commonpath(list(ends))).parts), hashlib.sha256()
        for index, name in zip(map(int, self._usable), self._names(self._usable), strict=True):
            below = "/".join(name.split("/")[depth:])
            digest.update(os.fsencode(f"{below}:{self.listing.facts(index)[0]}\n"))
        return digest.hexdigest()[:16]

    def _classify(
        self, indices: Iterable[int], reading: Reading
    ) -> tuple[tuple[str, ...], np.ndarray | None]:
        listing, names = self.listing, self._names(indices)
        if listing.label_file and not reading.first_rules:
            name, path = listing.label_file[0], listing.root / listing.label_file[0]
            if (listed := listed_labels(listing.read(*listing.label_file), path)) is not None:
                folder = normalised(posixpath.dirname(name))
                full = {posixpath.join(folder, normalised(f)): v for f, v in listed.items()}
                return labels_by_file(names, full, path, reading)
        return folder_labels(names, listing.root, reading)

    def _fit(self, picture: Picture) -> np.ndarray:
        if self._in_bytes:
            return picture.as_bytes(self.shape)
        return picture.as_floats(self.shape, self.ranges.get(picture.depth, USUAL[picture.depth]))

    def examples(self, indices: np.ndarray) -> Examples:
        return Examples(
            self.pixels(indices), None if self.labels is None else self.labels[indices], {}
        )

    def pixels(self, indices: Any) -> np.ndarray:
        if self._rows:
            return read_rows(self._rows, self._usable[indices])
        return np.stack([self._decode_or_next(index) for index in indices])

    def _decode_or_next(self, index: int) -> np.ndarray:
        """A file that goes bad during training gives its turn to the next one."""
        for position in range(index, index + min(len(self), 100)):
            if (image := self._attempt(self._fit, self._usable[position % len(self)])) is not None:
                return image
        raise OSError(f"the images in {self.listing.root} can no longer be read")
