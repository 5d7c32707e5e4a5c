"""The operands of the fused convolution, and their checks."""

from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..group_norm.operands import Operands, Options


class Resampling(Enum):
    """The steps in the input and in the output, for one pixel of the smaller of them."""

    NONE = 1, 1  # by a 3×3 or 1×1 weight
    REDUCE = 2, 1  # by a 3×3 weight at stride 2
    ENLARGE = 1, 2  # by the 4×4 weight of a transposed convolution, with its outputs first


_KERNEL_SIDES = {Resampling.NONE: (1, 3), Resampling.REDUCE: (3,), Resampling.ENLARGE: (4,)}


class Norm(NamedTuple):
    """`group_norm`'s arguments, and the inputs' moments in place of a pass over them."""

    moments: tuple[Tensor, ...]
    groups: int
    eps: float
    weight: Tensor
    bias: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    silu: bool = False
    dropout: float = 0.0
    dropout_seed: Tensor | None = None
    statistics: Tensor | None = None  # filled as `group_norm`'s are, for its backward kernel

    @property
    def options(self) -> Options:
        return Options(self.groups, self.eps, self.silu, self.dropout, False)

    def operands(self, x: Tensor, skip: Tensor | None = None) -> Operands:
        tables = self.weight, self.bias, self.scale, self.shift
        return Operands(x, None, skip, None, *tables, self.dropout_seed)


class Call(NamedTuple):
    """`conv(norm(cat(inputs)), weight, bias) + conv(cat(bypass), bypass_weight) + residual`.

    Images and matrices are channels-last, in one half-precision dtype; the rest is float32.
    The sums and the sums of squares of every four channels of the result are added to `moments`,
    which is float64 of shape (N, C / 4, 2).
    """

    inputs: tuple[Tensor, ...]
    weight: Tensor
    bias: Tensor
    resampling: Resampling = Resampling.NONE
    norm: Norm | None = None
    bypass: tuple[Tensor, ...] = ()
    bypass_weight: Tensor | None = None
    residual: Tensor | None = None
    moments: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the result."""
        (samples, _, height, width), (down, up) = self.inputs[0].shape, self.resampling.value
        return samples, len(self.weight), height // down * up, width // down * up


def check(call: Call) -> None:
    """The kernel takes bare addresses, so nothing that does not fit may reach it."""
    x, shape, norm = call.inputs[0], call.shape, call.norm
    samples, outputs, side = shape[0], shape[1], call.weight.shape[-1]
    channels = sum(image.shape[1] for image in call.inputs)

    def need(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"fused_conv: {what}")

    def fits(name: str, tensor: Any, size: tuple[int, ...], dtype: torch.dtype) -> None:
        layout = torch.channels_last if len(size) == 4 else torch.contiguous_format
        if not (
            (tensor.shape, tensor.dtype, tensor.device) == (size, dtype, x.device)
            and (tensor[0] if name == "scale or shift" else tensor).is_contiguous(
                memory_format=layout
            )
            and (
                dtype in (torch.float32, torch.int64)
                or tensor.storage_offset() * dtype.itemsize % 16 == 0
            )
        ):
            raise ValueError(
                f"fused_conv: {name} must be dense and aligned {dtype} of shape {size}"
            )

    need(x.dtype in (torch.bfloat16, torch.float16), "the images must be in half precision")
    need(min(shape) > 0 and outputs % 4 == 0, "the outputs must be a positive multiple of 4")
    need(side in _KERNEL_SIDES[call.resampling], f"a side of {side} does not fit {call.resampling}")
    need(all(s % call.resampling.value[0] == 0 for s in x.shape[2:]), "only even sides reduce")
    need(max(len(call.inputs), len(call.bypass)) <= 2, "at most two images are concatenated")
    for image in (*call.inputs, *call.bypass):
        need(image.shape[1] > 0 and image.shape[1] % 8 == 0, "channels must be a multiple of 8")
        fits("an image", image, (samples, image.shape[1], *x.shape[2:]), x.dtype)
    fits("weight", call.weight, (outputs, channels, side, side), x.dtype)
    fits("bias", call.bias, (outputs,), torch.float32)
    if call.bypass:
        need(call.resampling is Resampling.NONE, "a bypass cannot be resampled")
        passed = sum(image.shape[1] for image in call.bypass)
        fits("bypass_weight", call.bypass_weight, (outputs, passed, 1, 1), x.dtype)
    if call.residual is not None:
        fits("residual", call.residual, shape, x.dtype)
    if call.moments is not None:
        fits("moments", call.moments, (samples, outputs // 4, 2), torch.float64)
    if norm is not None:
        need(channels % (4 * norm.groups) == 0, "a group's channels must be a multiple of 4")
        for image, moments in zip(call.inputs, norm.moments, strict=True):
            fits("the norm's moments", moments, (samples, image.shape[1] // 4, 2), torch.float64)
        for vector in (norm.weight, norm.bias):
            fits("the norm's weight or bias", vector, (channels,), torch.float32)
        need(call.resampling is Resampling.NONE, "a normalised image cannot be resampled")
        need((norm.dropout_seed is None) == (not norm.dropout), "dropout and its seed go together")
        if norm.dropout_seed is not None:
            fits("dropout_seed", norm.dropout_seed, (), torch.int64)
        if norm.statistics is not None:
            fits("statistics", norm.statistics, (samples, 2, channels), torch.float32)
        for table in (norm.scale, norm.shift):
            if table is not None:
                fits("scale or shift", table, (samples, channels), torch.float32)
