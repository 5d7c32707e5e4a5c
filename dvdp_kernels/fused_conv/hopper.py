"""The CUDA back end of the fused convolution, for sm_90."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backends import native
from . import plan
from .operands import Call, Norm, Resampling

_extension = native.load_extension("_hopper", "it needs nvcc 12.3 or later")
_NO_NORM = Norm((), 1, 0.0, None, None)  # type: ignore[arg-type]


def probe() -> None:
    _extension.probe()


def choose_tiling(geometry: plan.Geometry, work: plan.Products, processors: int) -> plan.Tiling:
    choices = plan.tilings(geometry, len(work), processors)
    return min(choices, key=functools.partial(plan.cycles, geometry, work))


@functools.lru_cache(4096)
def _plan(
    geometry: plan.Geometry, channels: tuple[int, ...], side: int, normalised: bool, device: int
) -> Any:
    layer = channels, Resampling(geometry[-2:]), side, normalised
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    tiling = choose_tiling(geometry, plan.products(*layer, 1), processors)
    return _extension.Plan(
        geometry, channels, side * side, tiling, plan.products(*layer, tiling.splits)
    )


def _two(tensors: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return (*tensors, None, None)[:2]


def convolve(call: Call, out: Tensor, overlap: bool) -> None:
    (samples, outputs, height, width), device = out.shape, out.device.index
    in_step, out_step = call.resampling.value
    geometry = samples, height // out_step, width // out_step, outputs, in_step, out_step
    sources, norm = (*_two(call.inputs), *_two(call.bypass)), call.norm or _NO_NORM
    channels = tuple(0 if source is None else source.shape[1] for source in sources)
    tensors = (
        *(call.weight, call.bypass_weight, *sources, call.bias, call.residual, out, call.moments),
        *(*_two(norm.moments), norm.weight, norm.bias, norm.scale, norm.shift),
        *(norm.dropout_seed, norm.statistics),
    )
    side, normalised = call.weight.shape[2], call.norm is not None
    _plan(plan.Geometry(*geometry), channels, side, normalised, device).launch(
        [0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        *(0 if table is None else table.stride(0) for table in (norm.scale, norm.shift)),
        call.weight.shape[1] // norm.groups,
        norm.eps,
        norm.silu,
        norm.options.drop_below,
        norm.options.keep_gain,
        out.dtype == torch.bfloat16,
        overlap,
        device,
        torch.cuda.current_stream(device).cuda_stream,
    )
