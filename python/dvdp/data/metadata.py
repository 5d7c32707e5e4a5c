"""Columns in files beside the images: a metadata table, or a file for each image."""

import csv
import json
import posixpath
import re
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from io import TextIOWrapper
from itertools import chain, islice, product
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from dvdp.common.progress import say
from dvdp.data.columns import first_column
from dvdp.data.complaints import Complaints
from dvdp.data.image_input import SUFFIXES
from dvdp.data.listings import ARRAY_SUFFIXES, Column, Listing, normalised
from dvdp.data.tables import parquet_rows

READ_ERRORS = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_TABLE = re.compile(r"(?:.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.I)
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image_path", "image", "file", "path")
_TEXT_SUFFIXES = (".txt", ".text", ".caption", ".cls")
_FILE_SUFFIXES = (*SUFFIXES, *ARRAY_SUFFIXES, *_TEXT_SUFFIXES)
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_PROBED_FILES = 16
_ONE_A_LINE = "each line must be one JSON object"

Row = dict[str, Any]


def _plain(name: object) -> str:
    """A column's name, as `file_name` for " File Name"."""
    return re.sub(r"\s+", "_", str(name).strip())


def _header(lines: list[str], file_columns: Iterable[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names a column of files: its number, its delimiter and its names."""
    for (number, line), delimiter in product(enumerate(lines, 1), _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if first_column(file_columns, names := list(map(_plain, cells))):
            if twice := {name for name in names if name and names.count(name) > 1}:
                raise ValueError(f"it has two columns named {min(twice)}")
            return number, delimiter, names
    return None


def _csv_rows(lines: Iterator[str], file_columns: Iterable[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**26))  # for embeddings
    top = list(islice(lines, _MOST_TITLE_LINES))
    if not (header := _header(top, file_columns)):
        return
    above, delimiter, names = header
    rest = chain(top[above:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in ([cell.strip() for cell in cells] for cells in reader):
            if any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
            if any(cells) and list(map(_plain, cells)) != names:
                row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
                yield above + reader.line_num, row
    except csv.Error as error:
        raise ValueError(
            f"line {above + reader.line_num}: {error}; "
            f'put cells with {delimiter!r} or " in quotes, and double each " in them'
        ) from error


def _json_rows(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
                yield number, {_plain(name): value for name, value in row.items()}
            except (ValueError, AttributeError, RecursionError):
                yield number, _ONE_A_LINE


class Metadata:
    """The columns of a listing's images, and which of its images a table leaves out."""

    def __init__(self, listing: Listing, image_column: str | None) -> None:
        self._listing, self.columns = listing, listing.columns()
        self.listed = np.ones(len(listing), bool)
        self.used: set[int] = set()  # among the extras
        self._images_of: dict[int, np.ndarray] = {}  # for each table, the image of each row
        self._reported: set[str] = set()
        self._file_columns = (image_column,) if image_column else _FILE_COLUMNS
        extras, split = listing.extras, listing.split
        tables = [n for n, name in enumerate(extras.names()) if _TABLE.fullmatch(name)]
        if tables := [n for n in tables if not (split and split.excludes(extras.name(n)))]:
            self._read_tables(tables)
        self._find_sidecars()
        if image_column and not (listing.ending or self._images_of):
            raise ValueError(f"{listing.root} has no column {image_column!r} of images")

    def _rows(self, table: int) -> Iterator[tuple[int, Any]]:
        """Each row with the number of its line. In place of a bad one, what is wrong with it."""
        name, facts = self._listing.extras[table]
        where = self._listing.where(name, facts)
        try:
            with self._listing.open(name, facts) as file:
                yield from self._parsed(file, name.lower())
        except UnicodeError as error:
            raise ValueError(f"{where} must be saved as UTF-8") from error
        except (csv.Error, *READ_ERRORS) as error:
            raise ValueError(f"cannot read {where}: {error}") from error

    def _parsed(self, file: BinaryIO, name: str) -> Iterator[tuple[int, Any]]:
        if name.endswith(".parquet"):
            return enumerate(parquet_rows(file), 1)
        lines = TextIOWrapper(file, "utf-8-sig", newline="")
        return (
            _json_rows(lines) if name.endswith(".jsonl") else _csv_rows(lines, self._file_columns)
        )

    def _read_tables(self, tables: list[int]) -> None:
        listing, count = self._listing, len(self._listing)
        names = chain(listing.images.names(), listing.extras.names())
        # Extras are numbered after the images.
        self._places = {normalised(name): place for place, name in enumerate(names)}
        self._has_row, self._is_cell = np.zeros(count, bool), np.zeros(count, bool)
        self._file_valued: set[str] = set()
        for table in tables:
            self.used.add(table)
            self._index(table)
        folders = {PurePosixPath(listing.extras.name(table)).parent for table in self._images_of}
        is_described = cache(lambda home: not folders.isdisjoint(PurePosixPath(home, "_").parents))
        homes = map(posixpath.dirname, listing.images.names())
        described = np.fromiter(map(is_described, homes), bool, count)
        self.listed = self._has_row | ~(described | self._is_cell)
        if len(left := np.flatnonzero(~self.listed & ~self._is_cell)):
            more = f" and {len(left) - 1:,} more" * (len(left) > 1)
            say(f"leaving out {listing.where(*listing.images[left[0]])}{more}: not in the metadata")

    def _path(self, table: int, cell: object) -> str:
        folder = posixpath.dirname(self._listing.extras.name(table))
        path = posixpath.join(folder, str(cell).strip().replace("\\", "/"))
        return normalised(posixpath.normpath(path).removeprefix(f"{self._listing.root}/"))

    def _index(self, table: int) -> None:
        """Finds the image of each row."""
        where, column = self._listing.where(*self._listing.extras[table]), None
        names: dict[str, None] = {}
        lines, paths, problems = [], [], {}
        for line, row in self._rows(table):
            if isinstance(row, str):
                problems[line], row = row, {}
            names |= dict.fromkeys(row)
            column = column or first_column(self._file_columns, row)
            lines.append(line)
            paths.append("" if row.get(column) is None else self._path(table, row[column]))
            self._note_files(table, row, paths[-1])
        if column is None:
            cause = f"it has no rows with a {self._file_columns[0]}; see --image-column"
            return say(f"not using {where}: {cause if names or not problems else _ONE_A_LINE}")
        places = self._match(paths)
        if max(places) < 0:
            raise ValueError(
                f"no {column} in {where} is that of an image, such as {paths[0]!r}: "
                "give paths from its folder, or rename it to train without it"
            )
        self._images_of[table] = images = np.full(len(paths), -1)
        with Complaints(f"lines of {where}") as complain:
            for number, (line, path, place) in enumerate(zip(lines, paths, places, strict=True)):
                if place < 0:
                    problem = f"{path} is missing" if path else f"it has no {column}"
                    complain(f"skipping line {line} of {where}: {problems.get(line, problem)}")
                elif place < len(self._listing) and self._has_row[place]:
                    complain(f"skipping line {line} of {where}: {path} has an earlier row")
                elif place < len(self._listing):
                    images[number], self._has_row[place] = place, True
        for name in names:
            if name != column:
                self.columns[name.removesuffix("_file_name")] = Column(partial(self._cells, name))

    def _note_files(self, table: int, row: Row, own: str) -> None:
        """A cell may name another file, such as a mask."""
        for name, cell in row.items():
            if isinstance(cell, str) and cell.lower().endswith(_FILE_SUFFIXES):
                path = self._path(table, cell)
                if path != own and (place := self._places.get(path)) is not None:
                    self._file_valued.add(name)
                    if place < len(self._listing):
                        self._is_cell[place] = True
                    else:
                        self.used.add(place - len(self._listing))

    def _match(self, paths: list[str]) -> list[int]:
        """By path. If none fits, by the name alone, without its folder and its suffix."""
        places = [self._places.get(path, -1) for path in paths]
        if max(places) >= 0:
            return places
        by_stem: dict[str, int] = {}
        for path, place in self._places.items():
            if path.lower().endswith(self._listing.suffixes):
                by_stem[_stem(path)] = -1 if _stem(path) in by_stem else place
        return [by_stem.get(_stem(path), -1) for path in paths]

    def _cells(self, column: str) -> Iterator[tuple[int, Any]]:
        for table, images in self._images_of.items():
            for (line, row), image in zip(self._rows(table), images.tolist(), strict=True):
                if image < 0 or (cell := row.get(column)) is None:
                    continue
                if column not in self._file_valued:
                    yield image, cell
                elif (place := self._places.get(self._path(table, cell))) is not None:
                    yield image, self._content(place)
                else:
                    where = self._listing.where(*self._listing.extras[table])
                    self._report(f"line {line} of {where}: {cell} is missing")

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            say(problem)

    def _content(self, place: int) -> Any:
        """A file's text, or else its bytes. None if it cannot be read."""
        listing = self._listing
        name, facts = (
            listing.images[place] if place < len(listing) else listing.extras[place - len(listing)]
        )
        try:
            content = listing.read(name, facts)
            if name.lower().endswith(".json"):
                return json.loads(content)
            return content.decode("utf-8-sig") if name.lower().endswith(_TEXT_SUFFIXES) else content
        except (*READ_ERRORS, RecursionError) as error:
            return self._report(f"cannot read {listing.where(name, facts)}: {error}")

    def _find_sidecars(self) -> None:
        """Beside 0001.jpg, 0001.txt is its `txt`, and the keys in 0001.json are columns too."""
        listing = self._listing
        extras = [
            number
            for number, name in enumerate(listing.extras.names())
            if name.lower().endswith((*_FILE_SUFFIXES, ".json")) and number not in self.used
        ]
        if not extras:
            return
        owners = {}
        for image, (name, facts) in enumerate(map(listing.images.__getitem__, range(len(listing)))):
            stem = name[: -len(listing.ending)] if listing.ending else name.rpartition(".")[0]
            owners[f"{listing.shard(facts)}/{stem}"] = image
        pairs: dict[str, array] = defaultdict(lambda: array("q"))
        for number in extras:
            name, facts = listing.extras[number]
            stem = key = f"{listing.shard(facts)}/{name}"
            while stem not in owners and "." in posixpath.basename(stem):
                stem = stem.rpartition(".")[0]
            if stem in owners and stem != key:
                pairs[key[len(stem) + 1 :].lower()].extend((owners[stem], len(listing) + number))
                self.used.add(number)
        for ending, places in pairs.items():
            objects = islice(self._sidecars(places), _PROBED_FILES * ending.endswith("json"))
            keys = [key for _, found in objects if isinstance(found, dict) for key in found]
            for key in keys or [None]:
                self.columns.setdefault(key or ending, Column(partial(self._sidecars, places, key)))

    def _sidecars(self, places: array, key: str | None = None) -> Iterator[tuple[int, Any]]:
        for image, place in zip(places[::2], places[1::2], strict=True):
            value = self._content(place)
            if key is None or isinstance(value, dict):
                yield image, value if key is None else value.get(key)


def _stem(path: str) -> str:
    name = posixpath.basename(path).casefold()
    return name.rpartition(".")[0] if name.endswith(_FILE_SUFFIXES) else name
