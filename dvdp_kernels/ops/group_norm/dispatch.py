"""Allocates the results and runs the chosen back end. Each back end is a module that has

- `prepare_forward(operands, options)`, which returns `run(operands, y, total, statistics)` for
  operands with these ones' metadata. It fills the last three, of which two may be None. The
  statistics are each channel's group mean and inverse deviation, of shape (N, 2, C);
- `prepare_backward(operands, options, own)`, whose operands have no residual, and no x_bias if they
  have a skip. Its `run(operands, statistics, gradients)` fills the gradients, and returns those of
  x_bias, weight, bias, scale and shift per sample, of shape (5, N, C);
- perhaps `prepare_whole_backward(operands, options, own, wanted)`, whose `run` returns those five
  gradients as `wanted` has them: finished, or None. Its operands have no skip.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import PLAIN_TYPES, backends
from ...runtime.dtypes import arithmetic_dtype
from ...runtime.signatures import UNDESCRIBABLE, describe, remember
from ...runtime.torch_private import allocator
from . import reference
from .operands import (
    Backward,
    Gradients,
    Operands,
    Options,
    Wanted,
    check,
    empty_image,
    is_planar,
    ready,
    ready_image,
)

_plans: dict[tuple[Any, ...], "Plan | None"] = {}


class Plan:
    """What all calls with one signature share. If it `converts`, it runs none of them itself."""

    def __init__(self, operands: Operands, options: Options) -> None:
        self.options, self.planar = options, is_planar(operands.x)
        self.needs_grad = any(t is not None and t.requires_grad for t in operands)
        with torch.no_grad():
            self.converts = any(a is not b for a, b in zip(operands, ready(operands), strict=True))
        if self.converts:
            return
        x, self._backend = operands.x, _backend(operands.x)
        y, _, statistics = empty_results(operands._replace(x=_like(x)), options, self.planar)
        self._image, self.new_statistics = allocator(y, x.device), allocator(statistics, x.device)
        self._forward = self._backend.prepare_forward(operands, options)
        self.own, self._channels, self._dtype = x.shape[1], y.shape[1], x.dtype
        self._wanted = [
            _like(t) if t is not None and t.requires_grad else None for t in operands.tables
        ]
        self.per_sample = operands.has_bias_per_sample
        self._backward: dict[Plan | int, Any] = {}
        self.trains_in_torch = _torch_trains_quicker(operands, options)

    def infer(self, operands: Operands, statistics: Tensor | None = None) -> tuple[Tensor, Any]:
        y, total = self._image(), self._image() if self.options.keep_sum else None
        self._forward(operands, y, total, statistics)
        return y, total

    def forward(self, operands: Operands) -> tuple[Tensor, Tensor | None, Tensor]:
        statistics = self.new_statistics()
        return *self.infer(operands, statistics), statistics

    def gradients(
        self, y_grad: Tensor, sum_grad: Tensor | None, own: int, remake: bool
    ) -> Gradients:
        y_grad = ready_image(y_grad, self._dtype, self.planar)
        sum_grad = None if sum_grad is None else ready_image(sum_grad, self._dtype, self.planar)
        if own < self._channels:
            return empty_gradients(y_grad, sum_grad, own, remake, self.planar)
        return Gradients(y_grad, sum_grad, self._image(), None, self._image() if remake else None)

    def sums(self, operands: Operands, statistics: Tensor, grads: Gradients) -> Tensor:
        """Runs backward."""
        if (own := grads.x_grad.shape[1]) not in self._backward:
            self._backward[own] = self._backend.prepare_backward(operands, self.options, own)
        return self._backward[own](operands, statistics, grads)  # type: ignore[no-any-return]

    def tables(
        self, origin: "Plan", operands: Operands, statistics: Tensor, grads: Gradients
    ) -> Wanted:
        """Runs backward for a call of `origin`, and returns the gradients of that call's tables."""
        if (run := self._backward.get(origin)) is None:
            if not hasattr(self._backend, "prepare_whole_backward"):
                sums = self.sums(operands, statistics, grads)
                found = zip(
                    table_gradients(sums, origin.own, origin.per_sample),
                    origin._wanted,
                    strict=True,
                )
                return [None if like is None else grad for grad, like in found]
            arguments = (operands, self.options, origin.own, origin._wanted)
            run = self._backward[origin] = self._backend.prepare_whole_backward(*arguments)
        return run(operands, statistics, grads)  # type: ignore[no-any-return]


def _torch_trains_quicker(operands: Operands, options: Options) -> bool:
    """With nothing to fuse, a small call cannot repay a backward pass that starts in Python.

    torch's CPU kernels are as accurate as ours only for contiguous float32.
    """
    x, given = operands.x, [t for t in operands if t is not None]
    is_bare = len(given) == 3 and operands.weight is not None and operands.bias is not None
    if not is_bare or options.silu or options.keep_sum or backends.requested != "auto":
        return False
    is_small = 0 < x.numel() < max(2**18, 64 * x.shape[0] * x.shape[1])
    return is_small and x.is_cpu and is_planar(x) and all(t.dtype is torch.float32 for t in given)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def table_gradients(sums: Tensor, own: int, per_sample: bool = False) -> tuple[Tensor, ...]:
    """Those of x_bias, weight, bias, scale and shift, from what a backward kernel returns."""
    x_bias, weight, bias = sums[:3, 0] if sums.shape[1] == 1 else sums[:3].sum(1)
    return (sums[0] if per_sample else x_bias).narrow(-1, 0, own), weight, bias, sums[3], sums[4]


def plan_for(operands: Operands, options: Options, plain_only: bool = True) -> Plan | None:
    """Checks the call. None stands for operands that only torch's dispatcher understands."""
    try:
        described = [t is None or describe(t) for t in operands]
        signature = (*options, type(options.groups), plain_only, backends.requested, *described)
        return _plans[signature]
    except KeyError:
        pass
    except UNDESCRIBABLE:
        check(operands, options)
        return None if plain_only else Plan(operands, options)
    check(operands, options)
    if plain_only and (operands.x.is_meta or any(type(t) not in PLAIN_TYPES for t in operands)):
        return remember(_plans, signature, None)
    return remember(_plans, signature, Plan(operands, options))


def planned(operands: Operands, options: Options) -> tuple[Plan, Operands]:
    """For operands that hold values: a plan that runs them, and the form in which it does."""
    plan = plan_for(operands, options, False)
    assert plan is not None
    return planned(ready(operands), options) if plan.converts else (plan, operands)


def empty_results(
    operands: Operands, options: Options, planar: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    x, shape = operands.x, operands.shape
    y = empty_image(x, shape, planar)
    statistics = x.new_empty((shape[0], 2, shape[1]), dtype=arithmetic_dtype(x.dtype))
    return y, empty_image(x, shape, planar) if options.keep_sum else None, statistics


def empty_gradients(
    y_grad: Tensor, sum_grad: Tensor | None, own: int, remake: bool, planar: bool = False
) -> Gradients:
    """`own` is the number of channels that came from x; the rest came from skip."""
    samples, channels, *space = y_grad.shape

    def image(channels: int) -> Tensor:
        return empty_image(y_grad, (samples, channels, *space), planar)

    skip_grad = image(channels - own) if own < channels else None
    return Gradients(y_grad, sum_grad, image(own), skip_grad, image(channels) if remake else None)


def prepare(
    operands: Operands, options: Options
) -> Callable[[Operands], tuple[Tensor, Any]] | None:
    """A quick call for `(y, total)`, without gradients, or None if an operand needs converting.

    It checks nothing: give it operands with these ones' metadata.
    """
    plan = plan_for(operands, options)
    return None if plan is None or plan.converts else plan.infer


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    """The kernel alone, for whoever has readied its arguments."""
    run: Backward = _backend(grads.x_grad).prepare_backward(
        operands, options, grads.x_grad.shape[1]
    )
    return run(operands, statistics, grads)


def add_up(x: Tensor, x_bias: Tensor | None, residual: Tensor | None) -> Tensor | None:
    """The sum alone, in one pass and with no gradient; None if the back end has no such kernel."""
    backend = _backend(x)
    operands = Operands(x, residual, None, x_bias, None, None, None, None, None)
    if not hasattr(backend, "add_up") or operands.has_bias_per_sample:
        return None
    check(operands, Options(1, 0.0, False, 0.0, True))
    operands = ready(operands)
    if is_planar(operands.x):
        return None
    total = empty_image(operands.x, x.shape)
    backend.add_up(operands, total)
    return total


def _backend(x: Tensor) -> Any:
    if x.dtype is torch.float64 or x.numel() == 0:
        return reference
    return backends.module_for(__package__, "cpu" if x.is_cpu else x.device.type)
