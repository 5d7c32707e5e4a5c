"""Runs the kernel where there is one, and else the reference."""

import functools
import os

import torch
from torch import Tensor

from ...runtime import backends
from . import cuda, reference
from .operands import Call, check


def convolve(call: Call, *, overlap: bool = False) -> Tensor:
    """With `overlap`, the kernel starts while the previous one ends, and reads its matrices then.

    That one must not be what wrote them.
    """
    check(call)
    x = call.inputs[0]
    out = torch.empty(call.shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    backend = cuda if serves(x.device, x.dtype) else reference
    backend.convolve(call, out, overlap)
    return out


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel would run. The reference is no way to save time."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and why_not(device) is None and backends.is_chosen("cuda")


def why_not(device: torch.device) -> str | None:
    if os.environ.get("DVDP_FUSED_CONV") != "1":
        return "it is experimental, and DVDP_FUSED_CONV=1 turns it on"
    return _why_not_on(device)


@functools.cache
def _why_not_on(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "it needs an sm_90 GPU"
    try:
        cuda.extension().probe()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None
