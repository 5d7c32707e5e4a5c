"""The operands of `group_norm`, their checks, and the form in which kernels take them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...runtime.dtypes import FLOAT_DTYPES, arithmetic_dtype

# A value is dropped when the top 24 bits of its position's hash are under the rate's share of them.
DROPOUT_LEVELS = 2**24


class Operands(NamedTuple):
    x: Tensor
    residual: Tensor | None
    skip: Tensor | None
    x_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    dropout_seed: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the sum and of the result."""
        samples, channels, *space = self.x.shape
        return samples, channels + (0 if self.skip is None else self.skip.shape[1]), *space

    @property
    def tables(self) -> tuple[Any, ...]:
        """x_bias, weight, bias, scale and shift."""
        return self[3:8]

    @property
    def has_bias_per_sample(self) -> bool:
        return self.x_bias is not None and self.x_bias.dim() == 2

    def summed(self, total: Tensor) -> "Operands":
        """The same call, with the sum already made."""
        return Operands(total, None, None, None, *self[4:])


class Options(NamedTuple):
    groups: int
    eps: float
    silu: bool
    dropout: float
    keep_sum: bool

    @property
    def drop_below(self) -> int:
        return int(self.dropout * DROPOUT_LEVELS)

    @property
    def keep_gain(self) -> float:
        return 1 / (1 - self.dropout)


class Gradients(NamedTuple):
    """What a backward kernel reads and fills, besides the operands."""

    y_grad: Tensor
    sum_grad: Tensor | None
    x_grad: Tensor
    skip_grad: Tensor | None
    y: Tensor | None  # the forward result again, for whoever did not store it


Forward: TypeAlias = Callable[[Operands, Tensor, Tensor | None, Tensor | None], None]
Wanted: TypeAlias = Sequence[Tensor | None]  # one for each table
Backward: TypeAlias = Callable[[Operands, Tensor, Gradients], Tensor]


def check(operands: Operands, options: Options) -> None:
    x, skip = operands.x, operands.skip
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is None and name != "x":
            continue
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"group_norm: {name} must be a dense tensor")
        if tensor.dtype not in ((torch.int64,) if name == "dropout_seed" else FLOAT_DTYPES):
            raise TypeError(f"group_norm: {name} cannot be of type {tensor.dtype}")
        if tensor is not x and tensor.device != x.device:
            raise ValueError(f"group_norm: {name} is on {tensor.device}, but x is on {x.device}")
    if x.dim() < 2:
        raise ValueError(f"group_norm: x must have shape (N, C, ...), not {tuple(x.shape)}")
    if skip is not None and skip.dim() != x.dim():
        raise ValueError(f"group_norm: skip has {skip.dim()} dimensions, but x has {x.dim()}")
    samples, channels, *space = operands.shape
    own, table = x.shape[1], (samples, channels)
    added = (samples, own) if operands.has_bias_per_sample else (own,)
    shapes = (x.shape, x.shape, (samples, channels - own, *space), added, (channels,), (channels,))
    for name, tensor, shape in zip(
        Operands._fields, operands, (*shapes, table, table, ()), strict=True
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"group_norm: {name} has shape {tuple(tensor.shape)}, not {tuple(shape)}"
            )
    if not isinstance(options.groups, int) or options.groups < 1 or channels % options.groups:
        raise ValueError(
            f"group_norm: groups must divide the {channels} channels, not be {options.groups!r}"
        )
    if not 0 <= options.dropout < 1:
        raise ValueError(f"group_norm: dropout must be in [0, 1), not {options.dropout}")
    if not options.eps >= 0:
        raise ValueError(f"group_norm: eps must not be negative, not {options.eps}")
    if options.dropout and operands.dropout_seed is None:
        raise ValueError("group_norm: dropout needs dropout_seed")
    if not options.keep_sum and not (operands.residual is None and skip is None):
        raise ValueError("group_norm: residual and skip need keep_sum")


def result_dtype(operands: Operands) -> torch.dtype:
    dtype = operands.x.dtype
    for image in (operands.residual, operands.skip):
        if image is not None and image.dtype != dtype:
            dtype = torch.promote_types(dtype, image.dtype)
    return dtype


def sample_stride(table: Tensor | None) -> int:
    return 0 if table is None or table.dim() == 1 else table.stride(0)


def is_planar(x: Tensor) -> bool:
    """Whether a call on `x` has contiguous images. Otherwise they have the channels innermost."""
    return x.dim() > 2 and x.stride(1) != 1 and (x.is_contiguous() or x.stride(1) > x.stride(-1))


def empty_image(like: Tensor, shape: tuple[int, ...], planar: bool = False) -> Tensor:
    if planar:
        return like.new_empty(shape)
    if len(shape) == 4:
        return torch.empty(
            shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
        )
    return like.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def ready_image(image: Tensor, dtype: torch.dtype, planar: bool = False) -> Tensor:
    if image.dtype is not dtype:
        image = image.to(dtype)
    if planar:
        image = image.contiguous()
    elif not image.is_contiguous(memory_format=torch.channels_last):
        moved = image.movedim(1, -1)
        image = image if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)
    return image.resolve_neg() if image.is_neg() else image


def ready(operands: Operands) -> Operands:
    """Converts what no kernel reads in place, and returns the rest as it is.

    Images share a dtype and a dense layout. The other operands have adjacent channels, and are
    float64 only if the images are.
    """
    dtype = result_dtype(operands)

    def table(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if torch.float64 in (dtype, tensor.dtype):
            tensor = tensor.to(arithmetic_dtype(dtype))
        return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).resolve_neg()

    x, residual, skip, x_bias, weight, bias, scale, shift, seed = operands
    x = ready_image(x, dtype, is_planar(x))
    return Operands(
        x,
        None if residual is None else ready_image(residual, dtype, is_planar(x)),
        None if skip is None else ready_image(skip, dtype, is_planar(x)),
        *(table(x_bias), table(weight), table(bias), table(scale), table(shift)),
        None if seed is None else seed.resolve_neg(),
    )
