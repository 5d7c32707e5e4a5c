"""The native module, its kernels, and the form in which they take their operands."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ...runtime.backends import load_extension

# Of every count that is summed over or lies in a vector's lanes.
MULTIPLE = 16


@functools.cache
def load() -> Any:
    return load_extension("_winograd")


@functools.cache
def available() -> tuple[str, ...]:
    """The kernels that this processor can run."""
    try:
        return load().KERNELS  # type: ignore[no-any-return]
    except ImportError as error:
        warnings.warn(f"CPU convolutions fall back to torch's ({error})", stacklevel=2)
        return ()


def scratch_bytes() -> int:
    """The memory that the kernels keep for this thread, outside torch's allocator."""
    return load().scratch_bytes() if available() else 0  # type: ignore[no-any-return]


def dtype_of(kernel: str) -> torch.dtype:
    return torch.bfloat16 if kernel.endswith("bf16") else torch.float32


def dense(x: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    if x.dtype is not dtype or not x.is_cpu:
        raise ValueError(f"kernels for {dtype} on a CPU do not fit {x.dtype} on {x.device}")
    return x.contiguous(memory_format=layout).resolve_neg()
