"""Reverse-mode derivatives. They are calls of the primitive, so they differentiate again."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.dtypes import arithmetic_dtype
from ...runtime.torch_private import is_batched_gradient
from . import dispatch, library, reference
from .layout import batch_size, result_dtype
from .operands import (
    BOUNDS,
    HISTORY,
    KEY,
    NOISE,
    SECOND_OTHER,
    SECOND_X,
    Form,
    Gain,
    Gains,
    Results,
    Tensors,
    X,
    Y,
    pairs,
    scalars,
    single_gain,
)


def differentiable(form: Form, tensors: Tensors, gains: Gains) -> Results:
    if form[0] == "solver_step":
        return _solver_step(form, tensors, gains)
    results = _LinearBandSum.apply(form, *tensors, *scalars(gains))
    return results if form[2] == 2 else (results, None)


def _solver_step(form: Form, tensors: Tensors, gains: Gains) -> Results:
    """Two linear steps with torch's clamp between them, which keeps what its backward needs."""
    x, model_out, *others = tensors
    dtype = result_dtype(tensors)
    linear = ("reverse_step", 0, 1)
    signal, _ = dispatch.band_sum(
        linear,
        # The fused kernel does not round the signal before it uses it.
        (x, model_out.to(arithmetic_dtype(dtype)), None, None, None),
        (gains[SECOND_X], gains[SECOND_OTHER], *[None] * 5),
    )
    signal = reference.clamp(signal, gains[BOUNDS])
    out, _ = dispatch.band_sum(linear, (x, signal, *others), (*gains[:SECOND_X], *[None] * 3))
    return out.to(dtype), (signal.to(dtype) if form[2] == 2 else None)


class _LinearBandSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, *operands: Any) -> Any:
        tensors, values = operands[: KEY + 1], operands[KEY + 1 :]
        gains = pairs(values)
        out, second = dispatch.band_sum(form, tensors, gains)
        # The images matter to the gains' gradients alone.
        ctx.learns_gains = any(ctx.needs_input_grad[KEY + 2 :])
        ctx.save_for_backward(
            *[value if isinstance(value, Tensor) else None for value in values],
            *(tensors if ctx.learns_gains else ()),
        )
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
        ctx.form = form
        ctx.set_materialize_grads(False)
        if second is None:
            return out
        if gains[SECOND_X] is None:
            ctx.mark_non_differentiable(second)
        return out, second

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None, second_grad: Tensor | None = None) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.numbers)
        gains = pairs([n if t is None else t for t, n in zip(saved, ctx.numbers, strict=False)])
        if gains[SECOND_X] is None:
            second_grad = None
        needs = ctx.needs_input_grad
        wanted = [slot for slot in range(KEY) if needs[1 + slot]]
        image_grads = _image_grads(ctx.form, wanted, gains, out_grad, second_grad)
        gain_grads: list[Tensor | None] = [None] * count
        if ctx.learns_gains:
            gain_grads = _gain_grads(
                ctx.form, saved[count:], gains, needs[KEY + 2 :], out_grad, second_grad
            )
        return None, *image_grads, None, *gain_grads


def _adjoint(form: Form, grad: Tensor, gains: Gains, other: Tensor | None = None) -> Results:
    call = library.call_op if is_batched_gradient(grad) else dispatch.band_sum
    return call(form, (grad, other, None, None, None), gains)


def _image_grads(
    form: Form, wanted: list[int], gains: Gains, out_grad: Tensor | None, second_grad: Tensor | None
) -> list[Tensor | None]:
    op, levels, _ = form
    grads: list[Tensor | None] = [None] * KEY
    if second_grad is not None:
        for slot in wanted:
            second_gain = gains[SECOND_X if slot == X else SECOND_OTHER]
            grads[slot] = _weighted_sum(out_grad, gains[slot], second_grad, second_gain)
    elif out_grad is not None:
        if wanted and wanted[0] == X and op in ("upsample", "downsample"):
            opposite = ("downsample", 1, 1) if op == "upsample" else ("upsample", 0, 1)
            grads[X], _ = _adjoint(opposite, out_grad, single_gain(gains[X]))
            wanted, levels = wanted[1:], levels - 1
        # One read of the gradient serves two operands.
        for start in range(0, len(wanted), 2):
            slots = wanted[start : start + 2]
            results = _adjoint(
                ("subspace_update", 0, len(slots)),
                out_grad,
                single_gain(*[gains[slot] for slot in slots]),
            )
            for slot, result in zip(slots, results, strict=False):
                grads[slot] = result
    for _ in range(levels):
        if (x_grad := grads[X]) is not None:
            grads[X], _ = _adjoint(("upsample", 0, 1), x_grad, single_gain((1.0, 1.0)))
    return grads


def _weighted_sum(
    first: Tensor | None, first_gain: Gain, second: Tensor, second_gain: Gain | None
) -> Tensor | None:
    terms = [(first, first_gain), (second, second_gain)]
    present = [(grad, gain) for grad, gain in terms if grad is not None and gain is not None]
    if len(present) == 2:
        gains = (second_gain, first_gain, *[None] * 5)
        return _adjoint(("reverse_step", 0, 1), second, gains, first)[0]
    if not present:
        return None
    return _adjoint(("subspace_update", 0, 1), present[0][0], single_gain(present[0][1]))[0]


def _gain_grads(
    form: Form,
    tensors: Tensors,
    gains: Gains,
    needs: tuple[bool, ...],
    out_grad: Tensor | None,
    second_grad: Tensor | None,
) -> list[Tensor | None]:
    """A gain's gradient is the inner product of its operand and the result's, band by band."""
    op, levels, _ = form
    dtype = arithmetic_dtype(result_dtype(tensors))
    sources = {X: X, Y: Y, HISTORY: HISTORY, NOISE: NOISE, SECOND_X: X, SECOND_OTHER: NOISE}
    grads: list[Tensor | None] = [None] * len(needs)
    for slot, source in sources.items():
        grad = out_grad if slot < SECOND_X else second_grad
        if grad is None or not (needs[2 * slot] or needs[2 * slot + 1]):
            continue
        grad = grad.to(dtype)
        if tensors[source] is None:
            operand = library.draw_noise(tensors[KEY].to(grad.device), grad.shape).to(dtype)
        else:
            operand = tensors[source].to(dtype)
        if source == X:
            operand = reference.resample(op, levels, operand)
        coarse = operand if op == "downsample" else reference.block_mean(operand)
        for half, band in enumerate((operand - coarse, coarse)):
            if needs[2 * slot + half]:
                product, samples = grad * band, batch_size(grad.shape)
                per_sample = product.reshape(samples, product.numel() // max(samples, 1)).sum(1)
                is_shared = gains[slot][half].dim() == 0
                grads[2 * slot + half] = per_sample.sum() if is_shared else per_sample
    return grads
