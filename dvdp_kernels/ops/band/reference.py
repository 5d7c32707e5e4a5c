"""The primitive in plain torch, for any device. It defines what the kernels compute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.dtypes import arithmetic_dtype
from .layout import result_dtype, result_format
from .noise import normal
from .operands import (
    ADJOINT,
    BOUNDS,
    HISTORY,
    KEY,
    NOISE,
    SECOND_OTHER,
    SECOND_X,
    Form,
    Gains,
    Results,
    Runner,
    Tensors,
    X,
    Y,
)


def prepare(form: Form, tensors: Tensors, gains: Gains) -> Runner:
    dtype, memory_format = result_dtype(tensors), result_format(tensors[0])

    def laid_out(result: Tensor | None) -> Any:
        if result is None:
            return None
        return torch.empty_like(result, memory_format=memory_format).copy_(result)

    @torch.no_grad()
    def run(tensors: Tensors, gains: Gains) -> Results:
        if form[0] == ADJOINT:
            return tuple(map(laid_out, adjoint(form, tensors, gains)))
        return tuple(map(laid_out, evaluate(form, tensors, gains, dtype)))

    return run


def evaluate(form: Form, tensors: Tensors, gains: Gains, dtype: torch.dtype) -> Results:
    op, levels, results = form
    wide = arithmetic_dtype(dtype)
    widened: list[Any] = [t if t is None else t.to(wide) for t in tensors[:KEY]]
    x, y, history, z = widened
    x = resample(op, levels, x)
    if tensors[KEY] is not None:
        z = normal(tensors[KEY].to(x.device), x.shape).to(wide)
    if op in ("downsample", "upsample"):
        out = _per_sample(gains[0][1], x) * x
    else:
        out = _apply(gains[0], x)

    second = z
    if gains[SECOND_X] is not None:
        second = _apply(gains[SECOND_X], x)
        if gains[SECOND_OTHER] is not None:
            second = second + _apply(gains[SECOND_OTHER], z if y is None else y)
        if y is not None:
            y = second = clamp(second, gains[BOUNDS])
    for gain, operand in zip(gains[1:], (y, history, z), strict=False):
        if operand is not None:
            out = out + _apply(gain, operand)
    return out.to(dtype), (second.to(dtype) if results == 2 else None)


def adjoint(form: Form, tensors: Tensors, gains: Gains) -> Results:
    _, levels, dtypes = form
    wide = arithmetic_dtype(tensors[0].dtype)
    grad, second, x, y = (t if t is None else t.to(wide) for t in tensors[:KEY])
    estimates = gains[Y] is not None

    def total(*terms: tuple[Any, Tensor | None]) -> Any:
        return sum(_apply(gain, t) for gain, t in terms if gain is not None and t is not None)

    if estimates:
        second = total((gains[Y], grad)) + (0 if second is None else second)
    if gains[BOUNDS] is not None:
        estimate = total((gains[SECOND_X], x), (gains[SECOND_OTHER], y))
        second = second * (clamp(estimate, gains[BOUNDS]) == estimate)
    terms = (
        [(gains[X], grad), (gains[SECOND_X], second)],
        [(gains[SECOND_OTHER], second)],
        [(gains[HISTORY], grad)],
        [(gains[NOISE], grad), (gains[SECOND_OTHER], None if estimates else second)],
    )
    grads = [dtype and total(*own) for dtype, own in zip(dtypes, terms, strict=True)]
    for _ in range(levels if dtypes[X] else 0):
        grads[X] = resample("upsample", 0, grads[X])
    return tuple(dtype and g.to(dtype) for dtype, g in zip(dtypes, grads, strict=True))


def resample(op: str, levels: int, x: Tensor) -> Tensor:
    """`Dᵀx` for upsampling, else `Dᵏx`."""
    if op == "upsample":
        return _repeat(x) / 2
    return _block_sum(x, 2**levels) / 2**levels if levels else x


def block_mean(x: Tensor) -> Tensor:
    """`P x`."""
    return _repeat(_block_sum(x, 2) / 4)


def clamp(x: Tensor, bounds: Sequence[float | Tensor] | None) -> Tensor:
    if bounds is None:
        return x
    low, high = (_per_sample(bound, x) for bound in bounds)
    return x.clamp(low, high)


def _apply(gain: Sequence[float | Tensor], x: Tensor) -> Tensor:
    detail, coarse = (_per_sample(value, x) for value in gain)
    return detail * x + (coarse - detail) * block_mean(x)


def _per_sample(value: float | Tensor, x: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(x.device, x.dtype).reshape(-1, *[1] * (x.dim() - 1))


def _block_sum(x: Tensor, side: int) -> Tensor:
    *leading, height, width = x.shape
    return x.reshape(*leading, height // side, side, width // side, side).sum((-3, -1))


def _repeat(x: Tensor) -> Tensor:
    *leading, height, width = x.shape
    blocks = x[..., None, :, None].expand(*leading, height, 2, width, 2)
    return blocks.reshape(*leading, 2 * height, 2 * width)
