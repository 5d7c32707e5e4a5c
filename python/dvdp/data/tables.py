"""Images in a table: parquet or Arrow files, or a Hugging Face `Dataset`."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.extras import import_extra
from dvdp.common.progress import progress_bar, say
from dvdp.data.blobs import Blobs, cache_path
from dvdp.data.columns import asked_columns, first_column, named_column
from dvdp.data.conditioning import npy_bytes
from dvdp.data.datasets import IMAGE_COLUMNS
from dvdp.data.listings import Column, Entry, Files, Listing, file_entry

TABLE_SUFFIXES = (".parquet", ".arrow")
_ROWS_AT_ONCE = 64
_SHARD = 2**40  # A row's number is its shard's times this, and its place there.
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_table(data: Any) -> bool:
    """Whether this is a Hugging Face `Dataset` whose rows are as they are stored."""
    if not (hasattr(data, "with_format") and isinstance(getattr(data, "format", None), Mapping)):
        return False
    if data.format["type"] is not None or not len(data):
        return False
    # Paths into archives, such as zip://, are for `datasets` alone to open.
    cells = data.with_format("arrow")[:1].to_pylist()[0].values()
    files = [cell for cell in cells if isinstance(cell, dict) and "path" in cell]
    return all(cell.get("bytes") or "://" not in (cell["path"] or "") for cell in files)


def _cells(column: Any) -> list[Any]:
    """Python's values, except that lists of numbers are arrays of the column's own type."""
    kind = getattr(column.type, "storage_type", column.type)
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    cells = column.to_pylist()
    if kind == column.type or not str(kind).startswith(("int", "uint", "half", "float", "double")):
        return cells  # type: ignore[no-any-return]
    return [_as_array(cell, kind.to_pandas_dtype()) for cell in cells]


def _as_array(cell: Any, dtype: Any) -> Any:
    try:
        return None if cell is None else np.array(cell, dtype)
    except (TypeError, ValueError):  # Its rows differ in length, or lack values.
        return cell


class TableListing(Listing):
    """An image's facts begin with its size and the number of its row."""

    is_sorted = has_folders = False

    def __init__(self, root: Path, schema: Any, config: TrainConfig) -> None:
        self.root, self.extras = root, Files()
        self.split, self.unmet_split = None, config.split
        self._names: list[str] = schema.names
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features") or {}
        self._class_names = {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        asked = {column for _, column in asked_columns(config)}
        free = [name for name in self._names if name not in asked]
        files = [name for name in free if "binary" in str(schema.field(name).type)]
        usual = first_column(IMAGE_COLUMNS, free) or (files[0] if len(files) == 1 else None)
        if not (column := config.image_column or usual):
            raise ValueError(
                f"which column of {root} has the images? Set --image-column to one of "
                f"{', '.join(self._names)}"
            )
        self.ending = self._image = named_column(column, self._names, root)

    def _rows(self, column: str) -> Iterator[tuple[int, Any]]:
        """The number of each row that can be read, and its cell."""
        raise NotImplementedError

    def _file(self, row: int, cell: Any) -> str | None:
        """The path of the file that a cell names in place of its bytes."""
        if isinstance(cell, dict):
            return None if cell.get("bytes") else cell.get("path")
        return None

    def _content(self, row: int, cell: Any) -> bytes:
        if path := self._file(row, {"path": cell} if isinstance(cell, str) else cell):
            return Path(path).read_bytes()
        cell = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(cell, bytes | np.ndarray):
            raise ValueError(f"its {self._image} is not an image")
        return cell if isinstance(cell, bytes) else npy_bytes(cell)

    @staticmethod
    def _name(cell: Any, start: bytes = b"") -> str:
        path = cell.get("path") if isinstance(cell, dict) else cell
        name = posixpath.basename(path.replace("\\", "/")) if isinstance(path, str) else ""
        return name or ".tif" * start.startswith(_TIFF_STARTS)

    def columns(self) -> dict[str, Column]:
        return {
            name: Column(partial(self._values, name), self._class_names.get(name, ()))
            for name in self._names
            if name != self._image
        }

    def _values(self, column: str) -> Iterator[tuple[int, Any]]:
        index, count = 0, len(self)
        for row, cell in self._rows(column):
            while index < count and self.images.facts(index)[1] < row:
                index += 1
            if index < count and self.images.facts(index)[1] == row:
                try:
                    is_file = isinstance(cell, dict) and "bytes" in cell
                    yield index, self._content(row, cell) if is_file else cell
                except (OSError, ValueError) as error:
                    say(f"{self.where(*self.images[index])} has no {column}: {error}")


class ParquetListing(TableListing):
    """Rows are compressed in groups, so the images are copied to the cache to be read singly."""

    def __init__(self, root: Path, shards: Files, config: TrainConfig, cache: Path) -> None:
        self._shards, self.version = [root / name for name in shards.names()], shards.state()
        self._damaged: set[int] = set()
        super().__init__(self._shards[0] if len(shards) == 1 else root, self._schema(), config)
        stem, found = cache_path(cache, "shards", self.version, self._image), Files()
        if not (index := stem.with_suffix(".index")).exists():
            stem.unlink(missing_ok=True)
        self._blobs = Blobs(stem, self._copies(found))
        self.images = Files.kept_in(
            index, ((n, *f) for n, f in map(found.__getitem__, range(len(found))))
        )

    def _schema(self) -> Any:
        arrow, problem = import_extra("pyarrow", "parquet"), None
        for path in self._shards:
            try:
                return _open_table(path)[0]
            except (OSError, arrow.ArrowException) as error:
                problem = problem or f"{path} is damaged: {error}"
        raise ValueError(problem)

    def _rows(self, column: str) -> Iterator[tuple[int, Any]]:
        arrow = import_extra("pyarrow", "parquet")
        for number, path in enumerate(self._shards):
            try:
                _, groups = _open_table(path, column)
            except (OSError, KeyError, arrow.ArrowException) as error:
                groups = []
                self._report(number, f"skipping {path}: {error}")
            for first, batches in groups:
                row = number * _SHARD + first
                try:
                    for batch in batches:
                        yield from enumerate(_cells(batch.column(column)), row)
                        row += len(batch)
                except (OSError, KeyError, UnicodeError, arrow.ArrowException) as error:
                    self._report(row, f"{path} is damaged at row {row % _SHARD:,}: {error}")

    def _report(self, place: int, message: str) -> None:
        if place not in self._damaged:
            self._damaged.add(place)
            say(" ".join(message.split()))

    def _copies(self, found: Files) -> Iterator[tuple[int, bytes]]:
        for row, cell in progress_bar("unpacking", self._rows(self._image), unit="row"):
            try:
                content = self._content(row, cell)
            except (OSError, ValueError) as error:
                say(f"skipping {self.where('', (0, row))}: {error}")
            else:
                found.append(self._name(cell, content), (len(content), row))
                yield row, content

    def _file(self, row: int, cell: Any) -> str | None:
        path = super()._file(row, cell)
        return path and os.path.join(self._shards[row // _SHARD].parent, path)

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        return self._blobs[facts[1]]

    def where(self, name: str, facts: Sequence[int]) -> str:
        shard, row = divmod(facts[1], _SHARD)
        return f"row {row:,} of {self._shards[shard]}"


def _open_table(path: Path, column: str | None = None) -> tuple[Any, list[tuple[int, Any]]]:
    """The schema, and for each part that can be damaged alone, its first row and its batches."""
    arrow = import_extra("pyarrow", "parquet")
    if path.suffix.lower() == ".arrow":
        reader = arrow.ipc.open_stream(arrow.OSFile(str(path)))
        return reader.schema, [(0, reader)]
    parquet = import_extra("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    if column and column not in file.schema_arrow.names:
        raise KeyError(f"it has no column {column}")
    counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]

    def batches(group: int) -> Iterator[Any]:
        yield from file.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False)

    firsts = np.cumsum([0, *counts])[:-1].tolist()
    return file.schema_arrow, [(first, batches(group)) for group, first in enumerate(firsts)]


def parquet_rows(file: Any) -> Iterator[dict[str, Any]]:
    for batch in (
        import_extra("pyarrow.parquet", "parquet").ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
    ):
        yield from batch.to_pylist()


class DatasetListing(TableListing):
    """Its files are mapped into memory, so each image is read where it lies."""

    def __init__(self, dataset: Any, config: TrainConfig) -> None:
        self._dataset = dataset.select_columns(dataset.format["columns"]).with_format("arrow")
        super().__init__(Path("the dataset"), self._dataset.features.arrow_schema, config)
        self._images = self._dataset.select_columns([self._image])
        self.version, self.images = dataset._fingerprint, Files(self._entries())

    def _entries(self) -> Iterator[Entry]:
        for row, cell in self._rows(self._image):
            try:
                if path := self._file(row, {"path": cell} if isinstance(cell, str) else cell):
                    name, size, time = file_entry(path, self._name(cell))
                    yield name, size, row, time
                else:
                    content = self._content(row, cell)
                    yield self._name(cell, content), len(content), row, 0
            except (OSError, ValueError) as error:
                say(f"skipping {self.where('', (0, row))}: {error}")

    def _rows(self, column: str) -> Iterator[tuple[int, Any]]:
        tables = self._dataset.select_columns([column]).iter(_ROWS_AT_ONCE)
        return enumerate(cell for table in tables for cell in _cells(table.column(0)))

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        return self._content(facts[1], _cells(self._images[facts[1]].column(0))[0])

    def where(self, name: str, facts: Sequence[int]) -> str:
        return f"row {facts[1]:,} of the dataset" + f" ({name})" * bool(name)
