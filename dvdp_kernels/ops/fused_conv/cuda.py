"""The CUDA back end of the fused convolution, for sm_90."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import backends
from . import plan
from .operands import Call, Norm, Resampling

_NO_NORM = Norm((), 1, 0.0, None, None)  # type: ignore[arg-type]


@functools.cache
def extension() -> Any:
    return backends.load_extension("_fused_conv_cuda", "it needs nvcc 12.3 or later")


class Layer(NamedTuple):
    """All of a call that its plan depends on."""

    geometry: plan.Geometry
    channels: tuple[int, ...]
    side: int
    normalised: bool

    @classmethod
    def of(cls, call: Call) -> "Layer":
        (samples, outputs, height, width), (down, up) = call.shape, call.resampling.value
        sources = (*_two(call.inputs), *_two(call.bypass))
        return cls(
            plan.Geometry(samples, height // up, width // up, outputs, down, up),
            tuple(0 if source is None else source.shape[1] for source in sources),
            call.weight.shape[2],
            call.norm is not None,
        )

    def products(self, splits: int = 1) -> plan.Products:
        resampling = Resampling(self.geometry[-2:])
        return plan.products(self.channels, resampling, self.side, self.normalised, splits)


@functools.lru_cache(4096)
def _plan(layer: Layer, device: int, tiling: plan.Tiling | None) -> Any:
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    tiling = tiling or plan.choose_tiling(layer.geometry, layer.products(), processors)
    work = layer.products(tiling.splits)
    return extension().Plan(layer.geometry, layer.channels, layer.side**2, tiling, work)


def _two(tensors: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return (*tensors, None, None)[:2]


def convolve(call: Call, out: Tensor, overlap: bool, tiling: plan.Tiling | None = None) -> None:
    sources, norm = (*_two(call.inputs), *_two(call.bypass)), call.norm or _NO_NORM
    device = out.device.index or 0
    tensors = (
        *(call.weight, call.bypass_weight, *sources, call.bias, call.residual, out, call.moments),
        *(*_two(norm.moments), norm.weight, norm.bias, norm.scale, norm.shift),
        *(norm.dropout_seed, norm.statistics),
    )
    _plan(Layer.of(call), device, tiling).launch(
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
