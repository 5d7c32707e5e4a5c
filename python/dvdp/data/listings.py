"""The image files in a folder or a zip archive, and the files beside them."""

import hashlib
import os
import struct
import unicodedata
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.files import DESCRIPTION_NAME, LOCK_NAME, PREVIEWS_NAME, atomic_path
from dvdp.common.progress import say
from dvdp.data.columns import asked_columns
from dvdp.data.image_input import FIRST_SUFFIXES, SUFFIXES
from dvdp.data.images import RULES
from dvdp.data.splits import Split

ARRAY_SUFFIXES = (".npy", ".pt", ".pth")
_UTF8_FLAG = 0x800

Entry = tuple[Any, ...]  # a file's name, its size, and other integers that change when it does


def hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def normalised(name: str) -> str:
    """Sorts alike on every system: macOS decomposes accents, and the others do not."""
    return unicodedata.normalize("NFC", name)


def sort_key(name: str) -> str:
    """The order in which a folder is walked."""
    return normalised(name).replace("/", "\0")


def member_name(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def member_start(file: BinaryIO, header_offset: int) -> int:
    """Where the data of a zip member begins, after its header of variable length."""
    file.seek(header_offset + 26)
    return header_offset + 30 + sum(struct.unpack("<HH", file.read(4).ljust(4, b"\0")))


class Files:
    """Entries, packed: millions of objects would take gigabytes."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._names, self._ends, self._facts = bytearray(), array("q", [0]), array("q")
        for name, *facts in entries:
            self.append(name, facts)

    @classmethod
    def kept_in(cls, path: Path, entries: Iterable[Entry]) -> "Files":
        """Those in `path`, which is first written from `entries` unless it exists."""
        if not path.exists():
            parts = vars(cls(entries))
            with atomic_path(path, "index") as draft, draft.open("wb") as file:
                np.savez(file, *(np.frombuffer(part, np.uint8) for part in parts.values()))
        files = cls()
        with np.load(path) as kept:
            names, ends, facts = (part.tobytes() for part in kept.values())
        files._names, files._ends, files._facts = (
            bytearray(names),
            array("q", ends),
            array("q", facts),
        )
        return files

    def append(self, name: str, facts: Iterable[int]) -> None:
        self._names += os.fsencode(name)
        self._ends.append(len(self._names))
        self._facts.extend(facts)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def name(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def facts(self, index: int) -> array:
        count = len(self._facts) // len(self)
        return self._facts[index * count : (index + 1) * count]

    def __getitem__(self, index: int) -> tuple[str, array]:
        return self.name(index), self.facts(index)

    def state(self) -> str:
        """Changes when any file does."""
        digest = hashlib.sha256(self._names)
        digest.update(self._facts)
        return digest.hexdigest()[:16]


class Column(NamedTuple):
    values: Callable[[], Iterator[tuple[int, Any]]]  # each with the index of its image
    class_names: Sequence[str] = ()


class Listing:
    """Image files in a stable order, and in `extras` all the others."""

    root: Path
    is_sorted = has_folders = True
    version: object = None  # changes with the files, where their entries do not show it

    def __init__(self, root: Path, files: Files, config: TrainConfig, rules: int) -> None:
        self.root, self.images, self.extras = root, Files(), Files()
        self.suffixes: tuple[str, ...] = FIRST_SUFFIXES if rules == 1 else SUFFIXES
        if rules == RULES and not any(n.lower().endswith(SUFFIXES) for n in files.names()):
            self.suffixes = ARRAY_SUFFIXES
        self.ending = self._ending_of(config.image_column, files)
        beside = self._beside(files, config) if not self.ending else ()
        endings = (self.ending,) if self.ending else self.suffixes

        def is_image(name: str) -> bool:
            return name.lower().endswith(endings) and not name.lower().endswith(beside)

        self.split = Split.among(filter(is_image, files.names()), config.split)
        # What a column must still be found for.
        self.unmet_split = None if self.split else config.split
        for name, facts in map(files.__getitem__, range(len(files))):
            wanted = is_image(name) and (not self.split or self.split.holds(name))
            (self.images if wanted else self.extras).append(name, facts)

    @staticmethod
    def _endings(column: str) -> tuple[str, ...]:
        """Of the files of a column: `.mask.png` for mask, as for mask.png."""
        suffixes, ending = (*SUFFIXES, *ARRAY_SUFFIXES), f".{column.lower()}"
        return (ending,) if ending.endswith(suffixes) else tuple(ending + s for s in suffixes)

    def _ending_of(self, column: str | None, files: Files) -> str:
        endings = self._endings(column) if column else ()
        names = (name.lower() for name in files.names() if name.lower().endswith(endings))
        first = next(names, "") if endings else ""
        return next(filter(first.endswith, endings), "")

    def _beside(self, files: Files, config: TrainConfig) -> tuple[str, ...]:
        """The endings of the images that belong to another image."""
        return tuple(e for _, column in asked_columns(config) for e in self._endings(column))

    def __len__(self) -> int:
        return len(self.images)

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        raise NotImplementedError

    def open(self, name: str, facts: Sequence[int]) -> BinaryIO:
        return BytesIO(self.read(name, facts))

    def where(self, name: str, facts: Sequence[int]) -> str:
        return str(self.root / name)

    def shard(self, facts: Sequence[int]) -> int:
        """Files belong together only within one."""
        return 0

    def columns(self) -> dict[str, Column]:
        """Those that are stored with the images, and not in files of their own."""
        return {}

    def content(self, index: int) -> bytes:
        return self.read(*self.images[index])

    def state(self) -> tuple[object, ...]:
        return self.images.state(), self.version

    def others(self, used: Iterable[int] = ()) -> str:
        """The extras of other types, apart from those `used`, as "3 .dcm, 1 .txt"."""
        idle = np.delete(np.arange(len(self.extras)), np.fromiter(used, int))
        names = (self.extras.name(index) for index in idle.tolist())
        names = (name for name in names if not (self.split and self.split.excludes(name)))
        suffixes = Counter(os.path.splitext(name)[1].lower() for name in names)
        counts = [f"{n:,} {suffix or 'without a suffix'}" for suffix, n in suffixes.most_common(8)]
        return ", ".join(counts + ["..."] * (len(suffixes) > len(counts)))


class FolderListing(Listing):
    def read(self, name: str, facts: Sequence[int]) -> bytes:
        with self.open(name, facts) as file:
            return file.read()

    def open(self, name: str, facts: Sequence[int]) -> BinaryIO:
        return open(os.path.join(self.root, name), "rb")


def file_entry(path: str | Path, name: str) -> Entry:
    status = os.stat(path)
    return name, status.st_size, status.st_mtime_ns


def walk(
    folder: Path, rules: int, prefix: str = "", above: frozenset[Path] = frozenset()
) -> Iterator[Entry]:
    if folder.resolve() in above or (prefix and _belongs_to_a_run(folder, rules)):
        return  # A link has led back up, or these are a run's previews.
    for name in sorted(os.listdir(folder), key=normalised):
        path = os.path.join(folder, name)
        if hidden(name):
            continue
        try:
            if os.path.isdir(path):
                yield from walk(Path(path), rules, f"{prefix}{name}/", above | {folder.resolve()})
            else:
                yield file_entry(path, prefix + name)
        except OSError as error:
            say(f"skipping {path}: {error.strerror}")


def _belongs_to_a_run(folder: Path, rules: int) -> bool:
    if (folder / LOCK_NAME).exists():  # A lock alone is what a killed start leaves.
        return rules == 1 or (folder / DESCRIPTION_NAME).exists()
    return folder.name == PREVIEWS_NAME and (folder.parent / LOCK_NAME).exists()


class ZipListing(Listing):
    def __init__(self, root: Path, config: TrainConfig, rules: int) -> None:
        super().__init__(root, Files(self._entries(root)), config, rules)

    @staticmethod
    def _entries(root: Path) -> Iterator[Entry]:
        with zipfile.ZipFile(root) as archive:
            members = archive.infolist()
        for member in members:
            if not member.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member_name(member.filename)
        members.sort(key=lambda member: sort_key(member.filename))
        for m in members:
            parts = m.filename.split("/")
            if parts[-1] and not any(map(hidden, parts)):
                if m.flag_bits & 1 and m.filename.lower().endswith(SUFFIXES):
                    raise ValueError(f"{root} is protected by a password: unpack it first")
                yield (
                    m.filename,
                    m.file_size,
                    m.compress_size,
                    m.compress_type,
                    m.CRC,
                    m.header_offset,
                )

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        # An open ZipFile would hold the whole directory, as objects, in every loader process.
        m = zipfile.ZipInfo(name)
        m.file_size, m.compress_size, m.compress_type, m.CRC, offset = facts
        with open(self.root, "rb") as file:
            file.seek(member_start(file, offset))
            return zipfile.ZipExtFile(file, "r", m).read()
