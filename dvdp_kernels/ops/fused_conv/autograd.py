"""The fused convolution's first derivatives, by torch's convolutions and `group_norm`'s kernel.

No pass over an image is spent on adding gradients up. A result is read by one call, which hands
it on as `entered`. All of its gradient then flows through that call's normalisation, whose kernel
also sums it for the bias.
"""

from typing import Any

import torch
from torch import Tensor

from ..convolution.reference import gradient
from ..group_norm import dispatch as kernels
from ..group_norm.operands import Operands, empty_image, ready_image
from . import dispatch
from .operands import Call, Resampling


def apply(
    call: Call, owed_bias: Tensor | None, entered: Tensor | None, overlap: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and the `entered` that stands for a normalised call's inputs from now on.

    The gradient of `call.bias` is owed by the call that normalises the result, or by `settle`:
    `owed_bias` is the bias of this call's first input. The gradient of the residual or the bypass
    goes to the `entered` that is given. One that stands for two images has a shape and no values.
    """
    if not torch.is_grad_enabled():
        return dispatch.convolve(call, overlap=overlap), _entered(call)
    x, skip = call.inputs[0], call.inputs[1] if call.inputs[1:] else None
    tables = [None] * 4 if call.norm is None else call.norm.operands(x)[4:8]
    tensors = (x, skip, owed_bias, *tables, call.weight, entered, call.bypass_weight)
    return _Convolve.apply(call, overlap, *tensors)  # type: ignore[no-any-return]


def settle(x: Tensor, owed_bias: Tensor) -> Tensor:
    """`x`, for a reader that will not sum its gradient."""
    return _Settle.apply(x, owed_bias) if torch.is_grad_enabled() else x  # type: ignore[no-any-return]


def _entered(call: Call) -> Tensor | None:
    if call.norm is None:
        return None
    x = call.inputs[0]
    shape = (len(x), call.weight.shape[1], *x.shape[2:])
    return x if len(call.inputs) == 1 else x.new_empty(()).expand(shape)


class _Settle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owed_bias: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, _rows(grad).sum(0, dtype=torch.float32)


def _rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _of_input(grad: Tensor, x: Tensor, weight: Tensor, resampling: Resampling) -> Tensor:
    """Only the shape of `x` matters."""
    if weight.shape[2] == 1:
        return (grad.permute(0, 2, 3, 1) @ weight[:, :, 0, 0]).permute(0, 3, 1, 2)
    return _by_torch(grad, x, weight, resampling, 0)


def _of_weight(grad: Tensor, x: Tensor, weight: Tensor, resampling: Resampling) -> Tensor:
    if weight.shape[2] == 1:
        return (_rows(grad).T @ _rows(x)).view(len(weight), 1, 1, -1).permute(0, 3, 1, 2)
    found = _by_torch(grad, x, weight, resampling, 1)
    return found.transpose(0, 1) if resampling is Resampling.ENLARGE else found


def _by_torch(grad: Tensor, x: Tensor, weight: Tensor, resampling: Resampling, of: int) -> Tensor:
    transposed, stride = resampling is Resampling.ENLARGE, max(resampling.value)
    weight = weight.transpose(0, 1) if transposed else weight
    return gradient(of, grad, x, weight, stride, transposed)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, overlap: bool, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        x, norm, kept = call.inputs[0], call.norm, [None] * 9
        if norm is not None:
            shape = (len(x), 2, call.weight.shape[1])
            norm = norm._replace(statistics=x.new_empty(shape, dtype=torch.float32))
            kept, ctx.options = norm.operands(*call.inputs), norm.options  # type: ignore[assignment]
        statistics = None if norm is None else norm.statistics
        ctx.save_for_backward(
            x, *kept[1:], statistics, call.weight, call.bypass_weight, *call.bypass
        )
        ctx.resampling = call.resampling
        ctx.set_materialize_grads(False)
        return dispatch.convolve(call._replace(norm=norm), overlap=overlap), _entered(call)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, entered_grad: Tensor | None) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, (statistics, weight, bypass_weight, *bypass) = Operands(*saved[:9]), saved[9:]
        x, resampling = operands.x, ctx.resampling
        grad = ready_image(grad, x.dtype)
        found: list[Any] = [None] * 7
        if statistics is None:
            y, found[0] = x, _of_input(grad, x, weight, resampling) if needed[0] else None
        else:
            y = empty_image(x, operands.shape)
            y_grad = ready_image(_of_input(grad, y, weight, resampling), x.dtype)
            sum_grad = None if entered_grad is None else ready_image(entered_grad, x.dtype)
            grads = kernels.empty_gradients(y_grad, sum_grad, x.shape[1], False)._replace(y=y)
            sums = kernels.backward(operands, ctx.options, statistics, grads)
            found = [grads.x_grad, grads.skip_grad, *kernels.table_gradients(sums, x.shape[1])]
        found += [_of_weight(grad, y, weight, resampling) if needed[7] else None, grad, None]
        if bypass:
            found[8] = _of_input(grad, bypass[0], bypass_weight, resampling)
            parts = [_of_weight(grad, image, bypass_weight, resampling) for image in bypass]
            found[9] = torch.cat(parts, 1) if parts[1:] else parts[0]
        return None, None, *(g if wanted else None for g, wanted in zip(found, needed, strict=True))
