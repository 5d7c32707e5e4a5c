"""Finds what a path holds: image files, an archive, or shards."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.data.image_input import SUFFIXES
from dvdp.data.images import RULES
from dvdp.data.listings import Files, FolderListing, Listing, ZipListing, file_entry, walk
from dvdp.data.shards import TAR_SUFFIXES, TarListing
from dvdp.data.splits import Split, split_kind, unchosen_split
from dvdp.data.tables import TABLE_SUFFIXES, ParquetListing

_DATA_SUFFIXES = (".zip", ".npy", ".npz", *TAR_SUFFIXES, *TABLE_SUFFIXES, *SUFFIXES)
_MOST_COVERS = 9  # images beside shards that are taken for a description of them
_MOST_IN_A_RANGE = 10**6
# Tables that describe images, and those that `datasets` leaves beside its own.
_NOT_A_SHARD = re.compile(r"(.*/)?(metadata\.parquet|cache-\w+\.arrow)", re.I)


def _expanded(pattern: str) -> list[str]:
    """The paths that a shell would make of {000..099} and {a,b}."""
    if not (match := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)):
        return [pattern]
    if match[3] is None and int(match[2]) - int(match[1]) >= _MOST_IN_A_RANGE:
        raise ValueError(f"{match[0]} names more than {_MOST_IN_A_RANGE:,} files")
    parts = match[3].split(",") if match[3] else range(int(match[1]), int(match[2]) + 1)
    rests, width = _expanded(pattern[match.end() :]), len(match[1] or "")
    if len(parts) * len(rests) > _MOST_IN_A_RANGE:
        raise ValueError(f"{pattern} names more than {_MOST_IN_A_RANGE:,} files")
    return [
        f"{pattern[: match.start()]}{str(p).zfill(width)}{rest}" for p in parts for rest in rests
    ]


def _files_at(path: Path, rules: int) -> tuple[Path, Files]:
    """A folder, and those of its files that `path` stands for."""
    if path.is_dir():
        return path, Files(walk(path, rules))
    if path.exists():
        if not path.name.lower().endswith(_DATA_SUFFIXES):
            raise ValueError(
                f"{path} is not a folder, an image, or a .zip, .tar, .parquet, .npy or .npz file"
            )
        return path.parent, Files([file_entry(path, path.name)])
    matches = {part: sorted(glob.glob(part, recursive=True)) for part in _expanded(str(path))}
    found = [name for names in matches.values() for name in names if os.path.isfile(name)]
    if not found:
        raise FileNotFoundError(f"no such file or folder: {path}")
    if missing := [part for part, names in matches.items() if not names]:
        say(
            f"skipping {missing[0]}{f' and {len(missing) - 1:,} more' * bool(missing[1:])}: missing"
        )
    root = os.path.commonpath([os.path.dirname(name) for name in found])
    return Path(root), Files(file_entry(name, os.path.relpath(name, root)) for name in found)


def _shards_among(files: Files) -> list[int]:
    """Tars rather than tables, which often only describe them, and neither among images."""
    names = [name.lower() for name in files.names()]
    if sum(name.endswith(SUFFIXES) for name in names) > _MOST_COVERS:
        return []
    images = sum(files.facts(n)[0] for n, name in enumerate(names) if name.endswith(SUFFIXES))
    for suffixes in (TAR_SUFFIXES, *TABLE_SUFFIXES):
        shards = [n for n, name in enumerate(names) if name.endswith(suffixes)]
        shards = [n for n in shards if not _NOT_A_SHARD.fullmatch(names[n])]
        if sum(files.facts(n)[0] for n in shards) >= images and shards:
            return shards
    return []


def open_listing(path: Path, config: TrainConfig, cache: Path, rules: int = RULES) -> Listing:
    if path.is_file() and path.suffix.lower() == ".zip":
        return ZipListing(path, config, rules)
    root, files = _files_at(path, rules)
    if not (numbers := _shards_among(files) if rules == RULES else []):
        return FolderListing(root, files, config, rules)
    if covers := [name for name in files.names() if name.lower().endswith(SUFFIXES)]:
        say(f"reading the shards in {root}, and not {', '.join(covers)}")
    # A shard's own name may be that of its split, as a folder's is.
    places = {number: f"{files.name(number)}/" for number in numbers}
    if split := Split.among(places.values(), config.split):
        numbers, config = (
            [n for n in numbers if split.holds(places[n])],
            replace(config, split=None),
        )
    elif not config.split and path.is_dir():
        _check_one_split(root, places.values())
    shards = Files((files.name(number), *files.facts(number)) for number in numbers)
    is_tar = shards.name(0).lower().endswith(TAR_SUFFIXES)
    return (TarListing if is_tar else ParquetListing)(root, shards, config, cache)


def _check_one_split(root: Path, shards: Iterable[str]) -> None:
    kinds = {next(filter(None, map(split_kind, shard.split("/"))), None) for shard in shards}
    if len(named := sorted(filter(None, kinds))) > 1:
        raise unchosen_split(root, named)
