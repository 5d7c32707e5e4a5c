"""Derivatives of the layers."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_private import backward_is_transformed
from .cpu import Layer


class Derivatives:
    """Of one use of a layer. The first backward pass writes the weight's gradient to `place`."""

    def __init__(self, layer: Layer, place: Tensor | None) -> None:
        self._layer, self._place, self.convolve = layer, place, layer.convolve

    def of_input(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Only the shape and the dtype of `x` matter."""
        if backward_is_transformed(grad):
            return self._by_torch(lambda x: self._layer.reference(x, weight), x, grad)
        return self._layer.input_gradient(grad, weight, x.shape)

    def of_weight(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if backward_is_transformed(grad):
            return self._by_torch(lambda weight: self._layer.reference(x, weight), weight, grad)
        place, self._place = self._place, None
        if place is None:
            dtype = torch.bfloat16 if weight.dtype is torch.bfloat16 else torch.float32
            place = torch.empty_like(weight, dtype=dtype, memory_format=self._layer.layout)
        return self._layer.weight_gradient(grad, x, place)

    @staticmethod
    def _by_torch(linear_map: Any, like: Tensor, grad: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return torch.func.vjp(linear_map, like.detach())[1](grad)[0]  # type: ignore[no-any-return]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, by: Derivatives
    ) -> Tensor:
        ctx.derivatives = by
        ctx.save_for_backward(x, weight)
        return by.convolve(x, weight, bias)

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
