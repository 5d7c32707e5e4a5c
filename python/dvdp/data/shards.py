"""Images in tar files, as WebDataset and plain `tar` write them."""

import gzip
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.data.blobs import cache_path, read_span
from dvdp.data.images import RULES
from dvdp.data.listings import Entry, Files, Listing, hidden, member_name

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_FIRST_FILES = 64  # among which the first sample's are


class TarListing(Listing):
    """A file's facts are its size, its shard and its place there."""

    is_sorted = False

    def __init__(self, root: Path, shards: Files, config: TrainConfig, cache: Path) -> None:
        self._shards, self.version = [root / name for name in shards.names()], shards.state()
        stem = cache_path(cache, "shards", self.version)
        # A compressed shard has no random access, so it is unpacked.
        self._plain = [
            path if path.suffix.lower() == ".tar" else stem.with_suffix(f".{number}.tar")
            for number, path in enumerate(self._shards)
        ]
        for path, plain in zip(self._shards, self._plain, strict=True):
            if path != plain and not plain.exists():
                _unpack(path, plain)
        source = self._shards[0] if len(shards) == 1 else root
        super().__init__(source, Files.kept_in(stem, self._entries()), config, RULES)

    def _entries(self) -> Iterator[Entry]:
        for number, path in enumerate(progress_bar("indexing", self._plain, unit="shard")):
            count = 0
            try:
                for member in _members(path):
                    name = member_name(member.name)
                    if member.isdir() or any(map(hidden, name.split("/"))):
                        continue
                    if member.isreg() and not member.issparse():
                        count += 1
                        yield name, member.size, number, member.offset_data
                    else:
                        say(f"skipping {self._shards[number] / name}: it is not a plain file")
            except (OSError, tarfile.TarError) as error:
                say(f"{self._shards[number]} is damaged ({error}): using its first {count:,} files")

    def _beside(self, files: Files, config: TrainConfig) -> tuple[str, ...]:
        """A sample's files share their name up to the first dot. The plainest is its image."""
        names = [n.lower() for n in islice(files.names(), _FIRST_FILES)]
        parts = [
            re.fullmatch(r"((?:.*/)?[^./]*)(\..*)", n) for n in names if n.endswith(self.suffixes)
        ]
        endings = [match[2] for match in parts if match and parts[0] and match[1] == parts[0][1]]
        asked = super()._beside(files, config)
        # Not so for cat.1.jpg and cat.2.jpg.
        endings = [e for e in endings if not (e.endswith(asked) or re.search(r"\.\d", e))]
        if len(set(endings)) < 2:
            return asked
        if len(plain := [ending for ending in endings if ending.count(".") == 1]) != 1:
            raise ValueError(
                f"the samples in {self.root} have the images {', '.join(e[1:] for e in endings)}: "
                "choose one with --image-column"
            )
        return (*asked, *(ending for ending in endings if ending not in plain))

    def read(self, name: str, facts: Sequence[int]) -> bytes:
        size, shard, start = facts
        return read_span(self._plain[shard], start, start + size)

    def where(self, name: str, facts: Sequence[int]) -> str:
        return str(self._shards[self.shard(facts)] / name)

    def shard(self, facts: Sequence[int]) -> int:
        return facts[1]


def _members(path: Path) -> Iterator[tarfile.TarInfo]:
    size = os.path.getsize(path)
    with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member.offset_data + member.size > size:
                raise tarfile.ReadError("it is cut short")
            yield member
        # tarfile takes a bad header for the end.
        file.seek(archive.offset)
        rest = file.read(2**22)
        if not rest or any(rest):
            raise tarfile.ReadError("a header is bad" if rest else "it is cut short")


def _unpack(path: Path, plain: Path) -> None:
    with atomic_path(plain, "shard") as draft, draft.open("wb") as copy:
        try:
            with gzip.open(path) as packed:
                shutil.copyfileobj(packed, copy, tarfile.BLOCKSIZE * 16)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            say(f"{path} is damaged: {error}")
