"""Allocates the results and runs the chosen back end. Each back end is a module that has

- `forward(operands, options, y, total, statistics)`, which fills the last three. The statistics
  are each channel's group mean and inverse deviation, of shape (N, 2, C);
- `backward(operands, options, statistics, gradients)`, whose operands have no residual, and no
  x_bias if they have a skip. It fills the gradients, and returns those of x_bias, weight, bias,
  scale and shift per sample, of shape (5, N, C);
- perhaps `prepare_forward(operands, options)`, which returns a quicker `forward` for such calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import backends
from ...runtime.dtypes import arithmetic_dtype
from ...runtime.torch_private import allocator
from . import reference
from .operands import Gradients, Operands, Options, check, empty_image, ready


def empty_results(operands: Operands, options: Options) -> tuple[Tensor, Tensor | None, Tensor]:
    x, shape = operands.x, operands.shape
    statistics = x.new_empty((shape[0], 2, shape[1]), dtype=arithmetic_dtype(x.dtype))
    return empty_image(x, shape), empty_image(x, shape) if options.keep_sum else None, statistics


def empty_gradients(y_grad: Tensor, sum_grad: Tensor | None, own: int, remake: bool) -> Gradients:
    """`own` is the number of channels that came from x; the rest came from skip."""
    samples, channels, *space = y_grad.shape
    x_grad = empty_image(y_grad, (samples, own, *space))
    skip_grad = empty_image(y_grad, (samples, channels - own, *space)) if own < channels else None
    y = empty_image(y_grad, y_grad.shape) if remake else None
    return Gradients(y_grad, sum_grad, x_grad, skip_grad, y)


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor | None, Tensor]:
    results = empty_results(operands, options)
    _backend(operands.x).forward(operands, options, *results)
    return results


def prepare(
    operands: Operands, options: Options
) -> Callable[[Operands], tuple[Tensor, Any]] | None:
    """A quick call for `(y, total)`, without gradients, or None if an operand needs converting.

    It checks nothing: give it operands with these ones' metadata, from one thread at a time.
    """
    check(operands, options)
    if any(a is not b for a, b in zip(operands, ready(operands), strict=True)):
        return None
    backend, (like, _, statistics) = _backend(operands.x), empty_results(operands, options)
    bind, allocate = getattr(backend, "prepare_forward", None), allocator(like, like.device)
    launch = bind(operands, options) if bind else backend.forward

    def run(operands: Operands) -> tuple[Tensor, Tensor | None]:
        y, total = allocate(), allocate() if options.keep_sum else None
        launch(operands, options, y, total, statistics)
        return y, total

    return run


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    return _backend(grads.x_grad).backward(operands, options, statistics, grads)  # type: ignore[no-any-return]


def add_up(x: Tensor, x_bias: Tensor | None, residual: Tensor | None) -> Tensor | None:
    """The sum alone, in one pass and with no gradient; None if the back end has no such kernel."""
    backend = _backend(x)
    operands = Operands(x, residual, None, x_bias, None, None, None, None, None)
    if not hasattr(backend, "add_up") or operands.has_bias_per_sample:
        return None
    check(operands, Options(1, 0.0, False, 0.0, True))
    operands = ready(operands)
    total = empty_image(operands.x, x.shape)
    backend.add_up(operands, total)
    return total


def _backend(x: Tensor) -> Any:
    if x.dtype is torch.float64 or x.numel() == 0:
        return reference
    return backends.module_for(__package__, "cpu" if x.is_cpu else x.device.type)
