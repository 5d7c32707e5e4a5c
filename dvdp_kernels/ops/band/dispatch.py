"""Routes a call: straight to a kernel, through autograd, or through torch's dispatcher.

A repeated call costs one dictionary look-up, the allocation and the launch.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...runtime import PLAIN_TYPES, backends, is_observed, is_transformed
from ...runtime.dtypes import arithmetic_dtype
from ...runtime.signatures import UNDESCRIBABLE, describe, remember
from ...runtime.torch_private import is_batched_gradient
from . import autograd
from .layout import kernel_strides, result_dtype, result_format, results_like
from .noise import fresh_key
from .operands import (
    ADJOINT,
    KEY,
    NOISE,
    Form,
    Gains,
    Results,
    Runner,
    Tensors,
    check_call,
    pairs,
    scalars,
)

# The op takes its gains as the rows of one tensor, so that new values never recompile a graph.
LIBRARY = torch.library.Library("dvdp_kernels", "FRAGMENT")
LIBRARY.define(
    "band_sum(str op, int levels, int results, Tensor x, Tensor? y, Tensor? history, "
    "Tensor? noise, Tensor? key, Tensor gains, int slots) -> (Tensor, Tensor)",
    # The result's memory format follows that of x.
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
LIBRARY.define("draw_noise(Tensor key, SymInt[] shape) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
band_sum_op = torch.ops.dvdp_kernels.band_sum.default

_runners: dict[tuple[Any, ...], Runner] = {}


def band_sum(form: Form, tensors: Tensors, gains: Gains) -> Results:
    """Computes the primitive, whatever traces, transforms or differentiates the caller."""
    if gains[NOISE] is not None and tensors[KEY] is None and tensors[NOISE] is None:
        x = tensors[0]
        tensors = (*tensors[:KEY], fresh_key(x.device if isinstance(x, Tensor) else "cpu"))
    if is_observed() or is_transformed():
        return call_op(form, tensors, gains)
    return run_eagerly(form, tensors, gains, is_grad_enabled())


def rerun(form: Form, tensors: Tensors, gains: Gains) -> Results:
    """`band_sum`, as autograd calls it."""
    return (call_op if is_batched_gradient(tensors[0]) else band_sum)(form, tensors, gains)


def call_op(form: Form, tensors: Tensors, gains: Gains) -> Results:
    check_call(form, tensors, gains)
    x, key = tensors[0], tensors[KEY]
    # Multiplying is the way to make a tensor of a float without specialising on its value.
    one = torch.ones((), dtype=arithmetic_dtype(result_dtype(tensors)), device=x.device)
    rows = [
        value.to(one.device, one.dtype) if isinstance(value, Tensor) else one * value
        for gain in gains
        if gain is not None
        for value in gain
    ]
    slots = sum(2**slot for slot, gain in enumerate(gains) if gain is not None)
    table = torch.stack(torch.broadcast_tensors(*rows))
    key = None if key is None else key.to(x.device)
    out, second = band_sum_op(*form, *tensors[:KEY], key, table, slots)
    return out, (second if form[2] == 2 else None)


def run_eagerly(form: Form, tensors: Tensors, gains: Gains, recording: bool | None) -> Results:
    """`recording` is torch's gradient mode, or None once only the kernel remains to be run."""
    x, y, history, noise, key = tensors
    try:
        parts: list[Any] = [
            form,
            recording,
            backends.requested,
            describe(x),
            y is None or describe(y),
            history is None or describe(history),
            noise is None or describe(noise),
            key is None or describe(key),
        ]
        for gain in gains:
            if gain is None:
                parts.append(None)
                continue
            a, b = gain
            if type(a) is float is type(b):
                parts.append(type(gain))
            else:
                parts.append((type(gain), _describe_scalar(a), _describe_scalar(b)))
        signature = tuple(parts)
        runner = _runners.get(signature)
    except UNDESCRIBABLE:
        signature, runner = (), None
    if runner is None:
        if not signature:
            return call_op(form, tensors, gains)
        runner = remember(_runners, signature, _choose_runner(form, tensors, gains, recording))
    return runner(tensors, gains)


def _describe_scalar(value: Any) -> Any:
    return describe(value) if isinstance(value, Tensor) else type(value)


def _choose_runner(form: Form, tensors: Tensors, gains: Gains, recording: bool | None) -> Runner:
    if form[0] != ADJOINT:  # Its operands are those of a checked call, and its results' gradients.
        check_call(form, tensors, gains)
    operands = [t for t in (*tensors, *scalars(gains)) if isinstance(t, Tensor)]
    if recording is not None and any(type(t) not in PLAIN_TYPES or t.is_meta for t in operands):
        return partial(call_op, form)
    if recording and any(t.requires_grad for t in operands):
        learns_gains = any(isinstance(v, Tensor) and v.requires_grad for v in scalars(gains))
        if form[0] in ("solver_step", "q_sample") and not learns_gains:
            return autograd.with_fused_adjoint(run_eagerly, form, tensors)
        return partial(autograd.differentiable, rerun, form)

    backend = backends.module_for(__package__, tensors[0].device.type)
    if tensors[0].numel() == 0:
        return partial(empty_results, form)
    ready_tensors, ready_gains = _kernel_ready(tensors, gains)
    before, after = (*tensors, *scalars(gains)), (*ready_tensors, *scalars(ready_gains))
    if all(a is b for a, b in zip(before, after, strict=True)):
        runner: Runner = backend.prepare(form, tensors, gains)
        return runner
    return lambda tensors, gains: run_eagerly(form, *_kernel_ready(tensors, gains), None)


def empty_results(form: Form, tensors: Tensors, gains: Gains) -> Results:
    return results_like(form, tensors, tensors[0].device)


def _kernel_ready(tensors: Tensors, gains: Gains) -> tuple[Tensors, Gains]:
    """Converts the rare operands that no kernel reads in place, and returns the others as is."""
    x, key = tensors[0], tensors[KEY]
    dtype = arithmetic_dtype(result_dtype(tensors))
    memory_format = result_format(x)

    def image(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if kernel_strides(tensor, memory_format != torch.contiguous_format) is None:
            tensor = tensor.contiguous(memory_format=memory_format)
        return (tensor.double() if dtype == torch.float64 else tensor).resolve_neg()

    def scalar(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.device != x.device:
            return None if value is None else float(value)
        if value.dim() and value.stride(0) >= 2**31:
            value = value.contiguous()
        return value.to(dtype).resolve_neg()

    if key is not None:
        # A key shared by the batch may stay on the host, and travel with the launch.
        key = (key if key.dim() == 1 else key.to(x.device)).resolve_neg().contiguous()
    return (*map(image, tensors[:KEY]), key), pairs([scalar(value) for value in scalars(gains)])
