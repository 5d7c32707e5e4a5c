"""What torch's dispatcher runs for `dvdp_kernels::band_sum`, for compilers and transforms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_private import below_autograd, is_forward_mode
from . import autograd, dispatch, reference
from .dispatch import LIBRARY
from .layout import result_dtype
from .operands import (
    GAIN_SLOTS,
    KEY,
    NOISE,
    Form,
    Gains,
    Results,
    Tensors,
    check_call,
    result_shape,
)

draw_noise = torch.ops.dvdp_kernels.draw_noise.default


def _unpack(arguments: Sequence[Any]) -> tuple[Form, Tensors, Gains]:
    op, levels, results, *tensors, table, slots = arguments
    if not 0 < slots < 2**GAIN_SLOTS or table.dim() == 0 or table.shape[0] != 2 * slots.bit_count():
        raise ValueError(f"band_sum: gains of shape {tuple(table.shape)} do not fill slots {slots}")
    rows = iter(table.unbind())
    gains = [(next(rows), next(rows)) if slots >> slot & 1 else None for slot in range(GAIN_SLOTS)]
    return (op, levels, results), tuple(tensors), tuple(gains)


def _both(results: Results) -> tuple[Tensor, Tensor]:
    out, second = results
    return out, (out.new_empty(0) if second is None else second)


def _kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _both(dispatch.run_eagerly(*_unpack(arguments), None))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    form, tensors, gains = _unpack(arguments)
    check_call(form, tensors, gains)
    return _both(dispatch.empty_results(form, tensors, gains))


def _transformable(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The reference's expression on the kernel's noise: right under any nest of transforms."""
    form, tensors, gains = _unpack(arguments)
    check_call(form, tensors, gains)
    dtype = result_dtype(tensors)
    if tensors[KEY] is not None:
        noise = draw_noise(tensors[KEY], result_shape(form, tensors[0]))
        tensors = (*tensors[:NOISE], noise, None)
    return _both(reference.evaluate(form, tensors, gains, dtype))


def _with_autograd(*arguments: Any) -> tuple[Tensor, Tensor]:
    if is_forward_mode() or below_autograd is None:
        return _transformable(*arguments)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[3:-1]):
        form, tensors, gains = _unpack(arguments)
        check_call(form, tensors, gains)
        return _both(autograd.differentiable(dispatch.rerun, form, tensors, gains))
    with below_autograd():
        results: tuple[Tensor, Tensor] = dispatch.band_sum_op(*arguments)
    return results


def _draw_noise(key: Tensor, shape: Sequence[int]) -> Tensor:
    zeros = torch.zeros((), dtype=torch.float32, device=key.device).expand(shape)
    gains = ((0.0, 0.0), None, None, (1.0, 1.0), None, None, None)
    tensors = (zeros, None, None, None, key)
    return dispatch.run_eagerly(("subspace_update", 0, 1), tensors, gains, None)[0]


def _draw_noise_fake(key: Tensor, shape: Sequence[int]) -> Tensor:
    return key.new_empty(shape, dtype=torch.float32)


def _draw_noise_mapped(_: Any, dims: Any, keys: Tensor, shape: Sequence[int]) -> tuple[Tensor, int]:
    return torch.stack([draw_noise(key, shape) for key in keys.unbind(dims[0])]), 0


LIBRARY.impl("band_sum", _kernel, "CompositeExplicitAutograd")
LIBRARY.impl("band_sum", _fake, "Meta")
LIBRARY.impl("band_sum", _with_autograd, "Autograd")
LIBRARY.impl("band_sum", _transformable, "FuncTorchDynamicLayerFrontMode")
LIBRARY.impl("draw_noise", _draw_noise, "CompositeExplicitAutograd")
LIBRARY.impl("draw_noise", _draw_noise_fake, "Meta")
torch.library.register_vmap(draw_noise, _draw_noise_mapped, lib=LIBRARY)
