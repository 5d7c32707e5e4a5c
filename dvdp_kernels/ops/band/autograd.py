"""Reverse-mode derivatives: calls of the primitive, which differentiate again, or its adjoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import PLAIN_TYPES, is_observed
from ...runtime.dtypes import arithmetic_dtype
from ...runtime.torch_private import backward_is_transformed, quick_apply
from . import reference
from .layout import result_dtype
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
    batch_size,
    pairs,
    scalars,
    single_gain,
)

BandSum = Callable[[Form, Tensors, Gains], Results]


def differentiable(run: BandSum, form: Form, tensors: Tensors, gains: Gains) -> Results:
    if form[0] == "solver_step":
        return _solver_step(run, form, tensors, gains)
    results = _LinearBandSum.apply((run, form), *tensors, *scalars(gains))
    return results if form[2] == 2 else (results, None)


def with_fused_adjoint(run: Callable[..., Results], form: Form, tensors: Tensors) -> Runner:
    """For eager calls with these tensors' metadata, whose gains need no gradient."""
    wide = result_dtype(tensors) == torch.float64
    dtypes = tuple(
        (torch.float64 if wide else t.dtype) if t is not None and t.requires_grad else None
        for t in tensors[:KEY]
    )
    route = run, form, (ADJOINT, form[1], dtypes)
    return lambda tensors, gains: _apply_fused(*tensors, gains, route)


class _Fused(torch.autograd.Function):
    """One launch each way. Images are saved only to find where the estimate was clipped."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        tensors, (gains, (run, form, ctx.adjoint)) = arguments[: KEY + 1], arguments[KEY + 1 :]
        ctx.run, ctx.gains = run, gains
        results: Results = run(form, tensors, gains, None)
        # Saving the gains' tensors lets autograd notice if they change.
        held = [v for gain in gains if gain is not None for v in gain if isinstance(v, Tensor)]
        ctx.save_for_backward(*((None, None) if gains[BOUNDS] is None else tensors[:2]), *held)
        ctx.set_materialize_grads(False)
        if gains[SECOND_X] is None and results[1] is not None:
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, out_grad: Any, second_grad: Tensor | None) -> Any:
        if out_grad is None:
            if second_grad is None:
                return (None,) * (KEY + 3)
            out_grad = torch.zeros_like(second_grad)
        tensors = (out_grad, second_grad, *ctx.saved_tensors[:2], None)
        plain = type(out_grad) in PLAIN_TYPES and type(second_grad) in PLAIN_TYPES
        if plain and not (backward_is_transformed(out_grad, second_grad) or is_observed()):
            return *ctx.run(ctx.adjoint, tensors, ctx.gains, None), None, None, None
        return *reference.adjoint(ctx.adjoint, tensors, ctx.gains), None, None, None


_apply_fused = quick_apply(_Fused)


def _solver_step(run: BandSum, form: Form, tensors: Tensors, gains: Gains) -> Results:
    """Two linear steps with torch's clamp between them, which keeps what its backward needs."""
    x, model_out, *others = tensors
    dtype = result_dtype(tensors)
    linear = ("reverse_step", 0, 1)
    signal, _ = run(
        linear,
        # The fused kernel does not round the signal before it uses it.
        (x, model_out.to(arithmetic_dtype(dtype)), None, None, None),
        (gains[SECOND_X], gains[SECOND_OTHER], *[None] * 5),
    )
    signal = reference.clamp(signal, gains[BOUNDS])
    out, _ = run(linear, (x, signal, *others), (*gains[:SECOND_X], *[None] * 3))
    return out.to(dtype), (signal.to(dtype) if form[2] == 2 else None)


class _LinearBandSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[BandSum, Form], *operands: Any) -> Any:
        run, form = ctx.run, ctx.form = call
        tensors, values = operands[: KEY + 1], operands[KEY + 1 :]
        gains = pairs(values)
        out, second = run(form, tensors, gains)
        # The images matter to the gains' gradients alone.
        ctx.learns_gains = any(ctx.needs_input_grad[KEY + 2 :])
        ctx.save_for_backward(
            *[value if isinstance(value, Tensor) else None for value in values],
            *(tensors if ctx.learns_gains else ()),
        )
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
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
        image_grads = _image_grads(ctx, wanted, gains, out_grad, second_grad)
        gain_grads: list[Tensor | None] = [None] * count
        if ctx.learns_gains:
            gain_grads = _gain_grads(
                ctx.form, saved[count:], gains, needs[KEY + 2 :], out_grad, second_grad
            )
        return None, *image_grads, None, *gain_grads


def _image_grads(
    ctx: Any, wanted: list[int], gains: Gains, out_grad: Tensor | None, second_grad: Tensor | None
) -> list[Tensor | None]:
    def adjoint(form: Form, grad: Tensor, gains: Gains, other: Tensor | None = None) -> Any:
        return ctx.run(form, (grad, other, None, None, None), gains)

    op, levels, _ = ctx.form
    grads: list[Tensor | None] = [None] * KEY
    if second_grad is not None:
        for slot in wanted:
            second_gain = gains[SECOND_X if slot == X else SECOND_OTHER]
            terms = ((second_grad, second_gain), (out_grad, gains[slot]))
            match [(grad, gain) for grad, gain in terms if grad is not None and gain is not None]:
                case [(grad, gain)]:
                    grads[slot], _ = adjoint(("subspace_update", 0, 1), grad, single_gain(gain))
                case [_, _]:
                    both = (second_gain, gains[slot], *[None] * 5)
                    grads[slot], _ = adjoint(("reverse_step", 0, 1), second_grad, both, out_grad)
    elif out_grad is not None:
        if wanted and wanted[0] == X and op in ("upsample", "downsample"):
            opposite = ("downsample", 1, 1) if op == "upsample" else ("upsample", 0, 1)
            grads[X], _ = adjoint(opposite, out_grad, single_gain(gains[X]))
            wanted, levels = wanted[1:], levels - 1
        # One read of the gradient serves two operands.
        for start in range(0, len(wanted), 2):
            slots = wanted[start : start + 2]
            both = single_gain(*[gains[slot] for slot in slots])
            results = adjoint(("subspace_update", 0, len(slots)), out_grad, both)
            for slot, result in zip(slots, results, strict=False):
                grads[slot] = result
    for _ in range(levels):
        if (x_grad := grads[X]) is not None:
            grads[X], _ = adjoint(("upsample", 0, 1), x_grad, single_gain((1.0, 1.0)))
    return grads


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
            key = tensors[KEY].to(grad.device)
            operand = torch.ops.dvdp_kernels.draw_noise.default(key, grad.shape).to(dtype)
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
