"""Derivatives of `group_norm`: as a registered torch op, and as a cheaper eager function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.dtypes import arithmetic_dtype
from ...runtime.torch_private import backward_is_transformed
from . import dispatch, reference
from .operands import Operands, Options, check, ready, ready_image

_COUNT = len(Operands._fields)
_ARGUMENTS = (
    "Tensor x, Tensor? residual, Tensor? skip, Tensor? x_bias, Tensor? weight, Tensor? bias, "
    "Tensor? scale, Tensor? shift, Tensor? dropout_seed, "
    "int groups, float eps, bool silu, float dropout, bool keep_sum"
)
_library = torch.library.Library("dvdp_kernels", "FRAGMENT")
_library.define(
    f"group_norm({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag
)
_library.define(
    "group_norm_backward(Tensor y_grad, Tensor? sum_grad, Tensor statistics, SymInt own, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
forward_op = torch.ops.dvdp_kernels.group_norm.default
_backward_op = torch.ops.dvdp_kernels.group_norm_backward.default


def _unpack(arguments: Sequence[Any]) -> tuple[Operands, Options]:
    operands, options = Operands(*arguments[:_COUNT]), Options(*arguments[_COUNT:])
    check(operands, options)
    return ready(operands), options


def _forward(run: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    y, total, statistics = run(*_unpack(arguments))
    return y, y.new_empty(0) if total is None else total, statistics


def _backward(
    run: Callable[..., Tensor],
    y_grad: Tensor,
    sum_grad: Tensor | None,
    statistics: Tensor,
    own: int,
    *arguments: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    operands, options = _unpack(arguments)
    x = operands.x
    fits = operands.residual is None and operands.skip is None and 0 <= own <= x.shape[1]
    shapes = ((y_grad, x.shape), (sum_grad, x.shape), (statistics, (x.shape[0], 2, x.shape[1])))
    if not fits or any(t is not None and (t.shape, t.device) != (s, x.device) for t, s in shapes):
        raise ValueError("group_norm_backward: the arguments are not those of a forward call")
    sum_grad = None if sum_grad is None else ready_image(sum_grad, x.dtype)
    grads = dispatch.empty_gradients(ready_image(y_grad, x.dtype), sum_grad, own, False)
    sums = run(operands, options, statistics.to(arithmetic_dtype(x.dtype)).contiguous(), grads)
    return grads.x_grad, x.new_empty(0) if grads.skip_grad is None else grads.skip_grad, sums


def _empty_sums(operands: Operands, options: Options, statistics: Tensor, _: Any) -> Tensor:
    return statistics.new_empty((5, *operands.shape[:2]))


def _save(
    ctx: Any, operands: Operands, options: Options, total: Tensor | None, *more: Tensor | None
) -> None:
    ctx.options, ctx.own = options, operands.x.shape[1]
    ctx.per_sample = operands.has_bias_per_sample
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(operands if total is None else operands.summed(total)), *more)


def table_gradients(sums: Tensor, own: int, per_sample: bool = False) -> tuple[Tensor, ...]:
    """Those of x_bias, weight, bias, scale and shift, from what a backward kernel returns."""
    x_bias, weight, bias = sums[:3, 0] if sums.shape[1] == 1 else sums[:3].sum(1)
    return (sums[0] if per_sample else x_bias).narrow(-1, 0, own), weight, bias, sums[3], sums[4]


def _operand_grads(
    ctx: Any, x_grad: Tensor, skip_grad: Tensor | None, sums: Tensor
) -> list[Tensor | None]:
    if ctx.own == sums.shape[2]:
        skip_grad = x_grad.narrow(1, 0, 0)
    grads = (x_grad, x_grad, skip_grad, *table_gradients(sums, ctx.own, ctx.per_sample), None)
    return [g if needed else None for g, needed in zip(grads, ctx.needs_input_grad, strict=False)]


def _differentiable_grads(
    ctx: Any, operands: Operands, y_grad: Tensor, sum_grad: Tensor | None
) -> list[Tensor | None]:
    """For a backward pass that is differentiated or batched in its turn."""
    total_grad, sums = reference.gradients(operands, ctx.options, y_grad, sum_grad)
    x_grad, skip_grad = total_grad.split([ctx.own, total_grad.shape[1] - ctx.own], 1)
    return _operand_grads(ctx, x_grad, skip_grad, sums)


def _op_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options = Options(*inputs[_COUNT:])
    ctx.mark_non_differentiable(*output[2 if options.keep_sum else 1 :])
    total = output[1] if options.keep_sum else None
    _save(ctx, Operands(*inputs[:_COUNT]), options, total, output[2])


def _op_backward(ctx: Any, y_grad: Tensor | None, sum_grad: Tensor | None, _: Any) -> Any:
    *tensors, statistics = ctx.saved_tensors
    operands, options = Operands(*tensors), ctx.options
    y_grad = torch.zeros_like(operands.x) if y_grad is None else y_grad
    sum_grad = sum_grad if options.keep_sum else None
    if backward_is_transformed(y_grad, sum_grad):
        grads = _differentiable_grads(ctx, operands, y_grad, sum_grad)
    else:
        results = _backward_op(y_grad, sum_grad, statistics, ctx.own, *operands, *options)
        grads = _operand_grads(ctx, *results)
    return *grads, *[None] * len(options)


_library.impl("group_norm", lambda *a: _forward(dispatch.forward, *a), "CompositeExplicitAutograd")
_library.impl("group_norm", lambda *a: _forward(dispatch.empty_results, *a), "Meta")
_library.impl(
    "group_norm_backward", lambda *a: _backward(dispatch.backward, *a), "CompositeExplicitAutograd"
)
_library.impl("group_norm_backward", lambda *a: _backward(_empty_sums, *a), "Meta")
torch.library.register_autograd(forward_op, _op_backward, setup_context=_op_setup, lib=_library)


class Eager(torch.autograd.Function):
    """Takes ready operands, a convolution's weight and derivatives or Nones, and the options.

    The convolution's input is not stored: the backward kernel writes it again as it goes.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, conv_weight, ctx.derivatives, options = arguments
        operands = Operands(*tensors)
        y, total, statistics = dispatch.forward(operands, options)
        _save(ctx, operands, options, total, statistics, conv_weight)
        return y if conv_weight is None else ctx.derivatives.convolve(y, conv_weight), total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None) -> Any:
        *tensors, statistics, conv_weight = ctx.saved_tensors
        operands, options = Operands(*tensors), ctx.options
        x, y_grad = operands.x, grad
        if grad is None:
            y_grad = torch.zeros_like(x)
        elif conv_weight is not None:
            y_grad = ctx.derivatives.of_input(grad, x, conv_weight)
        assert y_grad is not None
        remake = grad is not None and conv_weight is not None and ctx.needs_input_grad[_COUNT]
        if backward_is_transformed(grad, sum_grad):
            operand_grads = _differentiable_grads(ctx, operands, y_grad, sum_grad)
            y = reference.evaluate(operands, options)[0] if remake else None
        else:
            sum_grad = None if sum_grad is None else ready_image(sum_grad, x.dtype)
            grads = dispatch.empty_gradients(
                ready_image(y_grad, x.dtype), sum_grad, ctx.own, remake
            )
            sums = dispatch.backward(operands, options, statistics, grads)
            operand_grads, y = _operand_grads(ctx, grads.x_grad, grads.skip_grad, sums), grads.y
        if grad is None or y is None:
            return *operand_grads, None, None, None
        return *operand_grads, ctx.derivatives.of_weight(grad, y, conv_weight), None, None
