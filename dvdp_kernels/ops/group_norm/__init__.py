"""Group normalisation fused with what surrounds it in a diffusion UNet."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...runtime import is_observed, is_transformed
from .. import convolution
from ..convolution.reference import convolve
from . import autograd, dispatch, reference
from .dispatch import add_up, prepare
from .operands import Operands, Options, check, is_planar, ready_image, result_dtype

__all__ = ["Operands", "Options", "add_up", "group_norm", "prepare"]


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
    residual: Tensor | None = None,
    skip: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    silu: bool = False,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_weight_grad: Tensor | None = None,
    return_sum: bool = False,
    portable: bool = False,
) -> Any:
    """Replaces these lines, of which every keyword's part is optional:

        total = torch.cat([x + x_bias[..., None, None] + residual, skip], 1)
        y = F.group_norm(total, groups, weight, bias, eps)
        y = y * (1 + scale[:, :, None, None]) + shift[:, :, None, None]
        y = F.conv2d(F.dropout(F.silu(y), dropout), conv_weight, padding="same")
        return (y, total) if return_sum else y

    x has shape (N, C, ...), and is read in place if contiguous or channels-last. The arithmetic is
    fp32, and autocast acts on the convolution alone. Backward stores no image but `total`.
    The dropout mask depends only on position and on `dropout_seed`, an int64 tensor of shape (),
    which is drawn from torch's default generator if it is not given. Backward may write the
    gradient of `conv_weight` to `conv_weight_grad`. With `portable`, only torch's own ops run.
    """
    if not dropout:
        dropout_seed = None
    elif dropout_seed is None and isinstance(x, Tensor):
        dropout_seed = torch.randint(2**63 - 1, (), device=x.device)
    operands = Operands(x, residual, skip, x_bias, weight, bias, scale, shift, dropout_seed)
    keep_sum = return_sum or residual is not None or skip is not None
    options = Options(groups, eps, silu, dropout, keep_sum)
    plan = None
    if portable or is_transformed() or is_observed():
        check(operands, options)
    else:
        plan = dispatch.plan_for(operands, options)
    if plan is None or plan.converts or conv_weight is not None:
        y, total = _route(operands, options, plan, conv_weight, conv_weight_grad, portable)
        if is_planar(x):
            y, total = y.contiguous(), total.contiguous() if return_sum else total
    elif not (plan.needs_grad and is_grad_enabled()):
        y, total = plan.infer(operands)
    elif keep_sum:
        y, total = autograd.apply_eagerly(*operands, None, None, plan)
    elif plan.trains_in_torch:
        return torch.group_norm(x, groups, weight, bias, eps)
    else:
        return autograd.apply_simply(*operands, plan)
    return (y, total) if return_sum else y


def _check_conv_weight(weight: Tensor, operands: Operands) -> None:
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError("group_norm: conv_weight must be a floating-point tensor")
    shape, channels = weight.shape, operands.shape[1]
    if operands.x.dim() != 4:
        raise ValueError("group_norm: with conv_weight, x must have shape (N, C, H, W)")
    if len(shape) != 4 or shape[1] != channels or shape[2] % 2 == 0 or shape[3] % 2 == 0:
        raise ValueError(
            f"group_norm: conv_weight has shape {tuple(shape)}, not (any, {channels}, odd, odd)"
        )


def _route(
    operands: Operands,
    options: Options,
    plan: dispatch.Plan | None,
    conv: Tensor | None,
    place: Tensor | None,
    portable: bool,
) -> tuple[Tensor, Any]:
    """Any call but the plainest."""
    if conv is not None:
        _check_conv_weight(conv, operands)
    if portable or is_transformed():
        y, total, _ = reference.evaluate(operands, options)
    elif plan is None:
        y, total, _ = autograd.forward_op(*operands, *options)
    else:
        x, dtype, by, fused = operands.x, result_dtype(operands), None, None
        if conv is not None and _autocast_keeps(dtype, conv.device.type):
            layer = convolution.layer_for(conv, dtype) if x.is_cpu else None
            by = convolution.Derivatives(layer, place)
            fused, conv = conv if layer else conv.to(dtype), None
            if layer and plan.planar:  # Its kernels would copy every image that they meet.
                x = ready_image(x, dtype)
        if plan.converts or x is not operands.x:
            plan, operands = dispatch.planned(operands._replace(x=x), options)
        if is_grad_enabled():
            y, total = autograd.apply_eagerly(*operands, fused, by, plan)
        else:
            y, total = plan.infer(operands)
            y = y if by is None else by.convolve(y, fused)
    return y if conv is None else convolve(y, conv), total


def _autocast_keeps(dtype: torch.dtype, kind: str) -> bool:
    return not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == dtype
