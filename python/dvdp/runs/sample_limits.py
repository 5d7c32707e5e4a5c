"""Refuses at once a request for images that could never be met."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch

from dvdp.common.hardware import machine_memory

NOISE_STREAMS = 2**32  # the images that one seed has


def check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if int(value) > most:
        raise ValueError(f"{name} is limited to {most:,}, got {value}")


def check_room(shape: Sequence[int], device: torch.device) -> None:
    """Float32 images of `shape` are held at least twice, as pieces and as the result."""
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else machine_memory()
    if (needed := 2 * 4 * math.prod(map(int, shape))) > memory:
        raise ValueError(
            f"{shape[0]:,} images of {shape[-2]}×{shape[-1]} need over {needed / 1e9:,.0f} GB, and "
            f"{device} has {memory / 1e9:,.0f} GB: ask for fewer at a time"
        )
