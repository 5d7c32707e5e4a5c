"""Derivatives of the layers."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_private import backward_is_transformed
from . import reference
from .cpu import Layer


class Derivatives:
    """Of one use of a layer, or with None of torch's convolution that keeps the size.

    A layer's first backward pass writes the weight's gradient to `place`.
    """

    def __init__(self, layer: Layer | None, place: Tensor | None) -> None:
        self._layer, self._place = layer, place
        self.convolve: Any = reference.convolve if layer is None else layer.convolve

    def of_input(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Only the shape and the dtype of `x` matter."""
        if (layer := self._layer) is None:
            return reference.gradient(0, grad, x, weight)
        if backward_is_transformed(grad):
            return _adjoint(lambda x: reference.convolve(x, weight, layer.scheme), x, grad)
        return layer.input_gradient(grad, weight, x.shape)

    def of_weight(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if (layer := self._layer) is None:
            return reference.gradient(1, grad, x, weight)
        if backward_is_transformed(grad):
            return _adjoint(lambda w: reference.convolve(x, w, layer.scheme), weight, grad)
        place, self._place = self._place, None
        if place is None:
            dtype = weight.dtype if weight.itemsize == 2 else torch.float32
            layout = torch.contiguous_format if weight.is_contiguous() else layer.layout
            place = torch.empty_like(weight, dtype=dtype, memory_format=layout)
        return layer.weight_gradient(grad, x, place)


def _adjoint(linear_map: Any, like: Tensor, grad: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.func.vjp(linear_map, like.detach())[1](grad)[0]  # type: ignore[no-any-return]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, by: Derivatives
    ) -> Tensor:
        ctx.derivatives = by
        ctx.save_for_backward(x, weight)
        return by.convolve(x, weight, bias)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad if weight.dim() == 2 or not wanted[2] else grad.movedim(1, -1)
        return (
            ctx.derivatives.of_input(grad, x, weight) if wanted[0] else None,
            ctx.derivatives.of_weight(grad, x, weight) if wanted[1] else None,
            rows.reshape(-1, len(weight)).sum(0, dtype=torch.float32) if wanted[2] else None,
            None,
        )


def apply(
    layer: Layer,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """`layer.convolve`, with gradients. Backward may write the weight's to `weight_grad`.

    Autograd returns that tensor itself, if its dtype is one that the weight's `grad_dtype` allows.
    """
    if not torch.is_grad_enabled():
        return layer.convolve(x, weight, bias)
    return _Apply.apply(x, weight, bias, Derivatives(layer, weight_grad))  # type: ignore[no-any-return]
