"""What is known about a listing's images: which are data, their classes and their conditioning."""

import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.data.blobs import Blobs, cache_path
from dvdp.data.columns import asked_columns, choose_fields, first_column, named_column
from dvdp.data.complaints import Complaints
from dvdp.data.conditioning import Record, read_record
from dvdp.data.framing import Framing, Size, Window
from dvdp.data.images import RULES, Reading
from dvdp.data.labels import (
    LABEL_COLUMNS,
    LabelError,
    folder_labels,
    label_name,
    labels_by_file,
    listed_labels,
    ordered_classes,
    report_lookalikes,
    top_folders,
)
from dvdp.data.listings import Column, Listing, normalised, sort_key
from dvdp.data.metadata import Metadata
from dvdp.data.splits import ALL, in_split, no_such_split, several_splits, unchosen_split

_LABEL_FILE = "dataset.json"
_PROBED_VALUES = 64

Labels = tuple[tuple[str, ...], np.ndarray | None]  # the classes, and each image's or -1


class Annotations:
    def __init__(self, listing: Listing, config: TrainConfig, reading: Reading) -> None:
        self._listing, self._config, self._reading = listing, config, reading
        self.columns: dict[str, Column] = {}
        self.files, used = np.arange(len(listing)), set()
        if len(listing) and reading.rules == RULES:
            metadata = Metadata(listing, config.image_column)
            self.columns, used = metadata.columns, metadata.used
            self.files = np.flatnonzero(metadata.listed)
        self._keep_split()
        self._asked = {column for _, column in asked_columns(config)}
        self._fixed_classes = False
        self.label_source: str | None = None  # if it is not the folders
        self._listed: Labels | None = None
        try:
            self._listed = self._label_file(used) or self._label_column()
        except ValueError:
            if config.conditional is not False:
                raise
        others = listing.others(used)
        if not len(self.files):
            raise ValueError(
                f"no image files in {listing.root}" + f", only {others}" * bool(others)
            )
        if others:
            say(f"passing over files of other types in {listing.root}: {others}")
        if listing.has_folders and (self._listed or config.conditional is False):
            self._check_splits()

    def _names(self, files: Iterable[int]) -> Iterator[str]:
        return (normalised(self._listing.images.name(file)) for file in map(int, files))

    def _check_splits(self) -> None:
        folders = top_folders(self._names(self.files))[1]
        if not several_splits(folders):
            return
        if self.label_source and self._config.conditional is not False and not self._config.split:
            raise unchosen_split(self._listing.root, folders)
        say(f"reading all of {', '.join(folders)} in {self._listing.root}: --split chooses one")

    def _keep_split(self) -> None:
        """A column may name the splits, where no folder or shard does."""
        split, root = self._listing.unmet_split, self._listing.root
        if split == ALL:
            return
        if not (column := first_column(["split"], self.columns)):
            if split:
                raise no_such_split(split, root, top_folders(self._names(self.files))[1])
            return
        names, codes = self._coded(self.columns[column])
        if split is None:
            present = [names[code] for code in np.unique(codes[self.files]) if code >= 0]
            if several_splits(present):
                raise unchosen_split(root, present)
            return
        del self.columns[column]
        if not (chosen := in_split(names, split)):
            raise no_such_split(split, root, names)
        self.files = self.files[np.isin(codes[self.files], [*map(names.index, chosen)])]

    def _label_file(self, used: set[int]) -> Labels | None:
        """Those in a `dataset.json`, which may also be vectors to condition on."""
        listing, split = self._listing, self._listing.split
        found = [
            (n, name)
            for n, name in enumerate(listing.extras.names())
            if posixpath.basename(name) == _LABEL_FILE
        ]
        found = [(n, name) for n, name in found if not (split and split.excludes(name))]
        if not found:
            return None
        number, name = min(found, key=lambda entry: len(entry[1]))
        used.add(number)
        if self._reading.first_rules or self._config.label_column:
            return None
        path, folder = listing.root / name, normalised(posixpath.dirname(name))
        if (listed := listed_labels(listing.read(*listing.extras[number]), path)) is None:
            return None
        full = {posixpath.join(folder, normalised(file)): value for file, value in listed.items()}
        if "labels" in self._asked:
            self.columns["labels"] = Column(
                lambda: enumerate(map(full.get, self._names(range(len(listing)))))
            )
            return (), None
        classes, some = labels_by_file(self._names(self.files), full, path, self._reading)
        if some is None:
            return (), None
        labels = np.full(len(listing), -1)
        labels[self.files] = some
        return classes, labels

    def _label_column(self) -> Labels | None:
        config, root = self._config, self._listing.root
        free = [name for name in self.columns if name not in self._asked]
        named = [name for name in free if self.columns[name].class_names]
        if config.label_column:
            name: str | None = named_column(config.label_column, self.columns, root)
        else:
            name = first_column((*LABEL_COLUMNS, *named), free)
        if name is None:
            return None
        try:
            names, codes = self._coded(self.columns[name], f"{name} in {root}")
        except LabelError:
            if config.label_column:
                raise
            say(f"no classes from {name} in {root}: it does not give each image one")
            return None
        report_lookalikes(names, f"{name} in {root}")
        self.label_source, self._fixed_classes = name, bool(self.columns.pop(name).class_names)
        return tuple(names), codes

    def _coded(self, column: Column, title: str = "") -> tuple[list[str], np.ndarray]:
        """The distinct values, in order, and each image's place among them, or -1."""
        places = {name: place for place, name in enumerate(column.class_names)}
        codes = np.full(len(self._listing), -1)
        for file, value in column.values():
            name = label_name(value, title)
            if name is not None and column.class_names and name.lstrip("-").isdecimal():
                codes[file] = int(name) if 0 <= int(name) < len(column.class_names) else -1
            elif name is not None:
                codes[file] = places.setdefault(name, len(places))
        if column.class_names:
            return list(column.class_names), codes
        names = sorted(places)
        ranks = np.argsort([places[name] for name in names]) if names else np.empty(0, int)
        return names, np.append(ranks, -1)[codes]

    def classify(self, files: np.ndarray) -> Labels:
        if self._listed is None:
            if not self._listing.has_folders:
                return (), None
            return folder_labels(self._names(files), self._listing.root, self._reading)
        names, codes = self._listed
        if codes is None:
            return (), None
        codes = codes[files]
        present = np.unique(codes[codes >= 0])
        if len(present) < 2 and not (self._config.conditional or self._reading.classes):
            return (), None
        if self._fixed_classes:
            return names, codes
        classes, numbers = ordered_classes([names[code] for code in present], self._reading)
        numbers = np.append(numbers, -1)[np.searchsorted(present, codes)]
        return classes, np.where(codes < 0, -1, numbers)

    def _class_ranks(self, files: np.ndarray) -> np.ndarray:
        """By the classes' names, whether or not they are used, so that a run may resume without."""
        if self._listed and (codes := self._listed[1]) is not None:
            names, codes = list(self._listed[0]), codes[files]
        else:
            _, names, codes = top_folders(self._names(files))
            if not all(name.isdecimal() for name in names):  # They are in order already.
                return np.zeros(len(files), int)
        key: Any = int if all(name.isdecimal() for name in names) else sort_key
        ranks = np.argsort(np.argsort([*map(key, names)], kind="stable"))
        return np.append(ranks, -1)[codes]

    @property
    def has_listed_labels(self) -> bool:
        return self._listed is not None and self._reading.rules == RULES

    def order(self, files: np.ndarray) -> np.ndarray:
        """The permutation that puts `files` as they would lie in a folder of classes."""
        order = np.arange(len(files))
        if self._reading.rules < RULES:
            return order
        ranks = self._class_ranks(files)
        if not self._listing.is_sorted:
            keys = list(zip(ranks.tolist(), map(sort_key, self._names(files)), strict=True))
            if len(set(keys)) == len(np.unique(files)):  # Otherwise the names are no guide.
                return np.array(sorted(order.tolist(), key=keys.__getitem__))
        return np.argsort(ranks, kind="stable")


class StoredConditioning:
    """The conditioning of files: checked, and copied to the cache so that it cannot go bad.

    `sizes` has the height and width of each file's image, or zeros if it is not used.
    """

    def __init__(
        self,
        listing: Listing,
        columns: Mapping[str, Column],
        sizes: np.ndarray,
        config: TrainConfig,
        reading: Reading,
        cache: Path,
    ) -> None:
        def values(column: str) -> Iterator[tuple[int, Any]]:
            return ((f, v) for f, v in columns[column].values() if v is not None and sizes[f, 0])

        def probe(column: str) -> Iterator[tuple[Any, Size]]:
            some = islice(values(column), _PROBED_VALUES)
            return ((value, tuple(sizes[file].tolist())) for file, value in some)

        self.fields = choose_fields(columns, probe, config, reading, listing.root)
        self.usable, self.checksum = sizes[:, 0] > 0, 0
        self._columns: dict[str, Blobs] = {}
        if not self.fields:
            return
        facts = listing.state(), listing.extras.state(), zlib.crc32(sizes.tobytes())
        stem = cache_path(cache, "conditioning", *facts, self.fields)
        for field in self.fields.values():
            for column in field.columns:
                stored = ((file, field.stored(value)) for file, value in values(column))
                self._columns[column] = Blobs(stem.with_suffix(f".{len(self._columns)}"), stored)
        if not (record := stem.with_suffix(".npz")).exists():
            self._check(listing, sizes, Framing.of(config).size)
            with atomic_path(record, "check") as draft, draft.open("wb") as file:
                np.savez(file, usable=self.usable, checksum=self.checksum)
        with np.load(record) as kept:
            self.usable, self.checksum = kept["usable"], int(kept["checksum"])

    def record(self, file: int) -> Record:
        return {name: blobs[file] for name, blobs in self._columns.items() if file in blobs}

    def _check(self, listing: Listing, sizes: np.ndarray, size: Size) -> None:
        files, window, first = np.flatnonzero(self.usable).tolist(), Window(size, (0, 0), size), ""
        with Complaints("images") as complain:
            for file in progress_bar("checking", files, unit="image"):
                try:
                    read_record(self.fields, record := self.record(file), window)
                    for field in self.fields.values():
                        field.check_aspect(record, sizes[file].tolist())
                    self.checksum = zlib.crc32(b"".join(record.values()), self.checksum)
                except ValueError as error:
                    self.usable[file] = False
                    problem = f"{listing.where(*listing.images[file])}: {error}"
                    complain(f"skipping {problem}")
                    first = first or problem
        if 2 * self.usable.sum() < len(files):
            raise ValueError(f"most of the images lack usable conditioning, such as {first}")
