"""Derivatives of `group_norm`: as a registered torch op, and as a cheaper eager function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.dtypes import arithmetic_dtype
from ...runtime.torch_private import backward_is_transformed, quick_apply
from . import dispatch, reference
from .dispatch import table_gradients
from .operands import Operands, Options, Wanted, check, is_planar, ready

_COUNT = len(Operands._fields)
_ARGUMENTS = (
    "Tensor x, Tensor? residual, Tensor? skip, Tensor? x_bias, Tensor? weight, Tensor? bias, "
    "Tensor? scale, Tensor? shift, Tensor? dropout_seed, "
    "int groups, float eps, bool silu, float dropout, bool keep_sum"
)
_library = torch.library.Library("dvdp_kernels", "FRAGMENT")
# The results' layout follows that of x.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"group_norm({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(
    "group_norm_backward(Tensor y_grad, Tensor? sum_grad, Tensor statistics, SymInt own, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
forward_op = torch.ops.dvdp_kernels.group_norm.default
_backward_op = torch.ops.dvdp_kernels.group_norm_backward.default


def _unpack(arguments: Sequence[Any]) -> tuple[Operands, Options]:
    return Operands(*arguments[:_COUNT]), Options(*arguments[_COUNT:])


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    plan, operands = dispatch.planned(*_unpack(arguments))
    return _or_empty(*plan.forward(operands))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options = _unpack(arguments)
    check(operands, options)
    operands = ready(operands)
    return _or_empty(*dispatch.empty_results(operands, options, is_planar(operands.x)))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    y_grad, sum_grad, statistics, own = arguments[:4]
    plan, operands = dispatch.planned(*_unpack(arguments[4:]))
    _check_backward(operands, *arguments[:4])
    statistics = statistics.to(arithmetic_dtype(operands.x.dtype)).contiguous()
    grads = plan.gradients(y_grad, sum_grad, own, False)
    return _or_empty(grads.x_grad, grads.skip_grad, plan.sums(operands, statistics, grads))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options = _unpack(arguments[4:])
    check(operands, options)
    _check_backward(operands, *arguments[:4])
    x = ready(operands).x
    grads = dispatch.empty_gradients(x, None, arguments[3], False, is_planar(x))
    sums = x.new_empty((5, *x.shape[:2]), dtype=arithmetic_dtype(x.dtype))
    return _or_empty(grads.x_grad, grads.skip_grad, sums)


def _check_backward(
    operands: Operands, y_grad: Tensor, sum_grad: Tensor | None, statistics: Tensor, own: int
) -> None:
    x = operands.x
    fits = operands.residual is None and operands.skip is None and 0 <= own <= x.shape[1]
    shapes = ((y_grad, x.shape), (sum_grad, x.shape), (statistics, (x.shape[0], 2, x.shape[1])))
    if not fits or any(t is not None and (t.shape, t.device) != (s, x.device) for t, s in shapes):
        raise ValueError("group_norm_backward: the arguments are not those of a forward call")


def _or_empty(first: Tensor, second: Tensor | None, third: Tensor) -> tuple[Tensor, ...]:
    return first, first.new_empty(0) if second is None else second, third


class _Origin(NamedTuple):
    """What backward must know of the forward call. A plan has the same fields."""

    options: Options
    own: int
    per_sample: bool


def _save(ctx: Any, operands: Operands, total: Tensor | None, *more: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(operands if total is None else operands.summed(total)), *more)


def _operand_grads(
    ctx: Any, x_grad: Tensor, skip_grad: Tensor | None, tables: Wanted
) -> list[Tensor | None]:
    needs = ctx.needs_input_grad
    if needs[2] and (skip_grad is None or skip_grad.dim() < 2):  # The skip had no channels.
        skip_grad = x_grad.narrow(1, 0, 0)
    grads = (x_grad, x_grad, skip_grad, *tables, None)
    return [grad if needed else None for grad, needed in zip(grads, needs, strict=False)]


def _differentiable_grads(
    ctx: Any, origin: _Origin, operands: Operands, y_grad: Tensor, sum_grad: Tensor | None
) -> list[Tensor | None]:
    """For a backward pass that is differentiated or batched in its turn."""
    total_grad, sums = reference.gradients(operands, origin.options, y_grad, sum_grad)
    x_grad, skip_grad = total_grad.split([origin.own, total_grad.shape[1] - origin.own], 1)
    tables = table_gradients(sums, origin.own, origin.per_sample)
    return _operand_grads(ctx, x_grad, skip_grad, tables)


def _op_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    operands, options = _unpack(inputs)
    ctx.origin = _Origin(options, operands.x.shape[1], operands.has_bias_per_sample)
    ctx.mark_non_differentiable(*output[2 if options.keep_sum else 1 :])
    _save(ctx, operands, output[1] if options.keep_sum else None, output[2])


def _op_backward(ctx: Any, y_grad: Tensor | None, sum_grad: Tensor | None, _: Any) -> Any:
    *tensors, statistics = ctx.saved_tensors
    operands, (options, own, per_sample) = Operands(*tensors), ctx.origin
    y_grad = torch.zeros_like(operands.x) if y_grad is None else y_grad
    sum_grad = sum_grad if options.keep_sum else None
    if backward_is_transformed(y_grad, sum_grad):
        grads = _differentiable_grads(ctx, ctx.origin, operands, y_grad, sum_grad)
    else:
        *images, sums = _backward_op(y_grad, sum_grad, statistics, own, *operands, *options)
        grads = _operand_grads(ctx, images[0], images[1], table_gradients(sums, own, per_sample))
    return *grads, *[None] * len(options)


_library.impl("group_norm", _forward, "CompositeExplicitAutograd")
_library.impl("group_norm", _fake_forward, "Meta")
_library.impl("group_norm_backward", _backward, "CompositeExplicitAutograd")
_library.impl("group_norm_backward", _fake_backward, "Meta")
torch.library.register_autograd(forward_op, _op_backward, setup_context=_op_setup, lib=_library)


class Eager(torch.autograd.Function):
    """Takes ready operands, a convolution's weight and derivatives or Nones, and the plan.

    The convolution's input is not stored: the backward kernel writes it again as it goes.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, conv_weight, ctx.derivatives, ctx.plan = arguments
        operands = Operands(*tensors)
        y, total, statistics = ctx.plan.forward(operands)
        _save(ctx, operands, total, statistics, conv_weight)
        return y if conv_weight is None else ctx.derivatives.convolve(y, conv_weight), total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None) -> Any:
        *tensors, statistics, conv_weight = ctx.saved_tensors
        operands, options = Operands(*tensors), ctx.plan.options
        x, y_grad = operands.x, grad
        if grad is None:
            y_grad = torch.zeros_like(x)
        elif conv_weight is not None:
            y_grad = ctx.derivatives.of_input(grad, x, conv_weight)
        assert y_grad is not None
        remake = grad is not None and conv_weight is not None and ctx.needs_input_grad[_COUNT]
        if backward_is_transformed(grad, sum_grad):
            operand_grads = _differentiable_grads(ctx, ctx.plan, operands, y_grad, sum_grad)
            y = reference.evaluate(operands, options)[0] if remake else None
        else:
            # Hooks on saved tensors may have changed their layout.
            plan, operands = dispatch.planned(operands, options)
            grads = plan.gradients(y_grad, sum_grad, ctx.plan.own, remake)
            tables = plan.tables(ctx.plan, operands, statistics, grads)
            operand_grads, y = _operand_grads(ctx, grads.x_grad, grads.skip_grad, tables), grads.y
        if grad is None or y is None:
            return *operand_grads, None, None, None
        return *operand_grads, ctx.derivatives.of_weight(grad, y, conv_weight), None, None


class Simple(torch.autograd.Function):
    """`Eager` for a call with no sum and no convolution, in less Python. The plan comes last."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.plan = plan = arguments[_COUNT]
        operands, statistics = Operands(*arguments[:_COUNT]), plan.new_statistics()
        ctx.save_for_backward(statistics, *operands)
        return plan.infer(operands, statistics)[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> Any:
        saved, origin = ctx.saved_tensors, ctx.plan
        operands = Operands(*saved[1:])
        if backward_is_transformed(y_grad):
            return *_differentiable_grads(ctx, origin, operands, y_grad, None), None
        plan, operands = dispatch.planned(operands, origin.options)
        grads = plan.gradients(y_grad, None, origin.own, False)
        tables = plan.tables(origin, operands, saved[0], grads)
        return grads.x_grad, None, None, *tables, None, None


apply_eagerly, apply_simply = quick_apply(Eager), quick_apply(Simple)
