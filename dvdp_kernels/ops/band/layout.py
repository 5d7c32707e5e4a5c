"""The dtype and memory order of a call's results, and its operands as kernels see them."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.torch_private import allocator
from .operands import ADJOINT, KEY, Form, Gains, Results, Scalar, Tensors, batch_size, result_shape


def result_dtype(tensors: Tensors) -> torch.dtype:
    dtype: torch.dtype = tensors[0].dtype
    for tensor in tensors[1:KEY]:
        if tensor is not None:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def result_format(x: Tensor) -> torch.memory_format:
    """Channels-last if `x` is, or is a crop of such a tensor."""
    if x.dim() in (4, 5) and x.shape[1] > 1 and 0 < x.stride(1) < x.stride(-1):
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def results_like(form: Form, tensors: Tensors, device: torch.device | str) -> Results:
    op, levels, results = form
    x = tensors[0]

    def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device, memory_format=result_format(x))

    if op == ADJOINT:
        *leading, height, width = x.shape
        shapes = (*leading, height << levels, width << levels), x.shape, x.shape, x.shape
        return tuple(dtype and empty(s, dtype) for s, dtype in zip(shapes, results, strict=True))
    out = empty(result_shape(form, x), result_dtype(tensors))
    return out, (torch.empty_like(out) if results == 2 else None)


class Axes(NamedTuple):
    """Sizes or strides along the five axes of a kernel, in the result's memory order.

    A channels-last result has its channels innermost, and any frames as planes. Any other has one
    channel, and all that lies between the batch and the rows as planes.
    """

    sample: int
    plane: int
    row: int
    column: int
    channel: int


def kernel_strides(tensor: Tensor, channels_last: bool) -> Axes | None:
    """None if the planes are not evenly spaced, which takes at least five dimensions."""
    strides = tensor.stride()
    plane_stride, planes = 0, 1
    for dim in reversed(range(1 + channels_last, tensor.dim() - 2)):
        if planes == 1:
            plane_stride = strides[dim]
        elif tensor.shape[dim] > 1 and strides[dim] != plane_stride * planes:
            return None
        planes *= tensor.shape[dim]
    return Axes(
        strides[0] if batch_size(tensor.shape) > 1 else 0,
        plane_stride if planes > 1 else 0,
        strides[-2],
        strides[-1],
        strides[1] if channels_last else 0,
    )


class Resampling(IntEnum):
    """How `x` and the results relate to the grid of blocks. csrc/band/call.h has the same."""

    SAME = 0
    POOL = 1
    SPREAD = 2
    HALVE = 3
    ADJOINT = 4


class Image(NamedTuple):
    dtype: torch.dtype
    strides: Axes


class KernelCall(NamedTuple):
    """All that a kernel needs to know of a call, but for addresses and the gains' values."""

    resampling: Resampling
    levels: int  # by which x is finer than the blocks' pixels
    x_scale: float  # turns sums and copies of x into Dᵏx and Dᵀx
    blocks: Axes
    images: list[Image | None]  # x, y, history, noise, and four results
    gain_strides: list[tuple[int, ...] | None]  # -1 for a number
    allocators: list[Callable[[], Tensor] | None]  # one for each result


def describe_call(form: Form, tensors: Tensors, gains: Gains) -> KernelCall:
    op, levels, _ = form
    x, results = tensors[0], results_like(form, tensors, "meta")
    out = x if op == ADJOINT else results[0]
    channels_last = result_format(x) != torch.contiguous_format
    resampling, x_scale, side = Resampling.POOL if levels else Resampling.SAME, 2.0**-levels, 2
    if op == "upsample":
        resampling, x_scale = Resampling.SPREAD, 0.5
    elif op == "downsample":
        resampling, levels, side = Resampling.HALVE, levels - 1, 1
    elif op == ADJOINT:
        resampling = Resampling.ADJOINT
    blocks = Axes(
        batch_size(out.shape),
        math.prod(out.shape[1 + channels_last : -2]),
        out.shape[-2] // side,
        out.shape[-1] // side,
        out.shape[1] if channels_last else 1,
    )

    def image(tensor: Tensor | None) -> Image | None:
        strides = None if tensor is None else kernel_strides(tensor, channels_last)
        return None if tensor is None or strides is None else Image(tensor.dtype, strides)

    def stride(value: Scalar) -> int:
        if not isinstance(value, Tensor):
            return -1
        return value.stride(0) if value.numel() > 1 else 0

    images = [image(t) for t in (*tensors[:KEY], *results, None, None)[:8]]
    gain_strides = [gain and tuple(map(stride, gain)) for gain in gains]
    allocators = [None if result is None else allocator(result, x.device) for result in results]
    return KernelCall(resampling, levels, x_scale, blocks, images, gain_strides, allocators)
