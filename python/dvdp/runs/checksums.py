"""Finds damage in a checkpoint file that still parses."""

import json
import zlib
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

_KEY = "crc32"
_CHUNK = 2**20

# What this process has found in each version of a file, so that it reads none twice.
_verdicts: dict[tuple[int, ...], str | None] = {}


def with_checksums(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """`metadata`, with a checksum for each of its entries and for each contiguous CPU tensor."""
    sums = {name: zlib.crc32(text.encode()) for name, text in metadata.items()}
    for name, tensor in tensors.items():
        sums[name] = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)
    return {**metadata, _KEY: json.dumps(sums)}


def trust(path: Path) -> None:
    """Spares a file that was just written from being read back."""
    _verdicts[_version(path)] = None


def find_damage(path: Path) -> str | None:
    """What is wrong with a file whose header safetensors accepts, or None."""
    if (version := _version(path)) not in _verdicts:
        with path.open("rb") as file:
            _verdicts[version] = _inspect(file)
    return _verdicts[version]


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _inspect(file: BinaryIO) -> str | None:
    """Streams the file: safetensors would map all of it into this process's memory."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, start = header.pop("__metadata__"), file.tell()
    spans = dict(sorted(((k, v["data_offsets"]) for k, v in header.items()), key=lambda s: s[1]))

    def chunks(name: str) -> Iterator[bytes]:
        begin, end = spans[name]
        file.seek(start + begin)
        return (file.read(min(_CHUNK, end - at)) for at in range(begin, end, _CHUNK))

    def is_zeroed(name: str) -> bool:
        return name in spans and all(not chunk.strip(b"\0") for chunk in chunks(name))

    if _KEY not in metadata:
        # Without checksums a zeroed tail still shows. The file ends in the loss scale, which is
        # never zero, and the weights, which are not all zeros unless their average is.
        averaged = (name.removeprefix("ema.") for name in spans if name.startswith("ema."))
        lost = (is_zeroed(f"model.{name}") and not is_zeroed(f"ema.{name}") for name in averaged)
        return "a part of it is zeroed" if is_zeroed("loss_scale") or any(lost) else None
    try:
        sums = json.loads(metadata[_KEY])
    except ValueError:
        return "its checksums cannot be read"
    for name, text in metadata.items():
        if name in sums and zlib.crc32(text.encode()) != sums[name]:
            return "its description fails its checksum"
    for name in spans:
        if reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks(name), 0) != sums.get(name):
            return f"{name} fails its checksum"
    return None
