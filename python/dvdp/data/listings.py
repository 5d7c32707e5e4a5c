"""The image files in a folder or a zip archive."""

import hashlib
import os
import struct
import unicodedata
import zipfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dvdp.common.files import DESCRIPTION_NAME, LOCK_NAME, PREVIEWS_NAME
from dvdp.common.progress import say
from dvdp.data.image_input import FIRST_SUFFIXES, SUFFIXES

_UTF8_FLAG = 0x800
_LABEL_FILE = "dataset.json"


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def normalised(name: str) -> str:
    """Sorts alike on every system: macOS decomposes accents, and the others do not."""
    return unicodedata.normalize("NFC", name)


def member_start(file: BinaryIO, header_offset: int) -> int:
    """Where the data of a zip member begins, after its header of variable length."""
    file.seek(header_offset + 26)
    return header_offset + 30 + sum(struct.unpack("<HH", file.read(4).ljust(4, b"\0")))


class Listing:
    """Names of image files in a stable order, packed: millions of objects would take gigabytes."""

    def __init__(self, root: Path, first_rules: bool = False) -> None:
        self.root, self._first_rules = root, first_rules
        self._suffixes = suffixes = FIRST_SUFFIXES if first_rules else SUFFIXES
        self.label_file: tuple[str, list[int]] | None = None  # its name and facts
        self._others: Counter[str] = Counter()
        self._names, self._ends, self._facts = bytearray(), array("q", [0]), array("q")
        for name, *facts in self._entries():
            if name.lower().endswith(suffixes):
                self._names += os.fsencode(name)
                self._ends.append(len(self._names))
                self._facts.extend(facts)
            elif self.label_file is None or len(name) < len(self.label_file[0]):
                self.label_file = name, facts
        if not len(self):
            others = f", only {self.others()}" if self._others else ""
            raise ValueError(f"no image files in {root}{others}")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _entries(self) -> Iterator[tuple]:
        """Per file: its name, its size, and other integers that change when it does."""
        raise NotImplementedError

    def _wants(self, name: str) -> bool:
        """Whether a file of this name, without its folder, is read. The others are counted."""
        if name.lower().endswith(self._suffixes) or name == _LABEL_FILE:
            return True
        self._others[os.path.splitext(name)[1].lower() or "without a suffix"] += 1
        return False

    def others(self) -> str:
        """The files of other types, as "3 .dcm, 1 .txt"."""
        counts = [f"{count:,} {suffix}" for suffix, count in self._others.most_common(8)]
        return ", ".join(counts + ["..."] * (len(self._others) > len(counts)))

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        raise NotImplementedError

    def content(self, index: int) -> bytes:
        return self.read(self.name(index), self.facts(index))

    def name(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))

    def facts(self, index: int) -> array:
        count = len(self._facts) // len(self)
        return self._facts[index * count : (index + 1) * count]

    def state(self) -> str:
        """Changes when any file does."""
        digest = hashlib.sha256(self._names)
        digest.update(self._facts)
        return digest.hexdigest()[:16]


class FolderListing(Listing):
    def _entries(self) -> Iterator[tuple]:
        return self._walk(self.root, "", frozenset())

    def _walk(self, folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple]:
        if folder.resolve() in above or (prefix and self._belongs_to_a_run(folder)):
            return  # A link has led back up, or these are a run's previews.
        for name in sorted(os.listdir(folder), key=normalised):
            path = os.path.join(folder, name)
            if _hidden(name):
                continue
            try:
                if os.path.isdir(path):
                    yield from self._walk(
                        Path(path), f"{prefix}{name}/", above | {folder.resolve()}
                    )
                elif self._wants(name):
                    status = os.stat(path)
                    yield prefix + name, status.st_size, status.st_mtime_ns
            except OSError as error:
                say(f"skipping {path}: {error.strerror}")

    def _belongs_to_a_run(self, folder: Path) -> bool:
        if (folder / LOCK_NAME).exists():  # A lock alone is what a killed start leaves.
            return self._first_rules or (folder / DESCRIPTION_NAME).exists()
        return folder.name == PREVIEWS_NAME and (folder.parent / LOCK_NAME).exists()

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        with open(os.path.join(self.root, name), "rb") as file:
            return file.read()


class ZipListing(Listing):
    def _entries(self) -> Iterator[tuple]:
        with zipfile.ZipFile(self.root) as archive:
            members = archive.infolist()
        for member in members:
            if not member.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/").removeprefix("./").lstrip("/")
        members.sort(key=lambda member: normalised(member.filename).replace("/", "\0"))
        for m in members:
            parts = m.filename.split("/")
            if parts[-1] and not any(map(_hidden, parts)) and self._wants(parts[-1]):
                if m.flag_bits & 1:
                    raise ValueError(f"{self.root} is protected by a password: unpack it first")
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
