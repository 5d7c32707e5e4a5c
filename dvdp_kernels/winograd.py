"""3×3 convolutions on a CPU at 4/9 of the multiplications. No gradients; not a public op."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import native

_CHANNEL_MULTIPLE = 16


@functools.cache
def _extension() -> Any:
    try:
        return native.load_extension("_winograd", "install the package with pip")
    except (backends.NotBuilt, ImportError):
        return None


def kernel_for(dtype: torch.dtype) -> str | None:
    """The best kernel that this processor has, if that beats oneDNN's direct convolution."""
    if _extension() is None or backends.backend_for("cpu") != "cpu":
        return None
    wanted: tuple[str, ...] = ()
    if dtype == torch.float32:
        wanted = ("avx512", "avx2")
    elif dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
        wanted = ("avx512bf16",)
    return next((name for name in wanted if name in _extension().KERNELS), None)


def serves(x_shape: torch.Size, weight_shape: torch.Size) -> bool:
    return _fits(weight_shape) and x_shape[2] % 2 == x_shape[3] % 2 == 0


def _fits(shape: torch.Size) -> bool:
    return shape[2:] == (3, 3) and all(n and n % _CHANNEL_MULTIPLE == 0 for n in shape[:2])


class Filters:
    """`filters(x)` is `F.conv2d(x, weight, padding=1)`, for the weight as it was at the start.

    With `adjoint` it is that map's adjoint, which gives the gradient of `x`.
    """

    def __init__(self, weight: Tensor, kernel: str, *, adjoint: bool = False) -> None:
        self.kernel = kernel
        self.dtype = torch.bfloat16 if kernel.endswith("bf16") else torch.float32
        if not weight.is_cpu or not _fits(weight.shape):
            raise ValueError(f"no Winograd kernel for {tuple(weight.shape)} on {weight.device}")
        weight = (weight if weight.dtype == torch.bfloat16 else weight.float()).resolve_neg()
        self.outputs, self.inputs = weight.shape[:2]
        address, strides = weight.data_ptr(), weight.stride()
        if adjoint:  # The channels change places, and the taps are read backwards.
            self.outputs, self.inputs = self.inputs, self.outputs
            address += 2 * (strides[2] + strides[3]) * weight.element_size()
            strides = strides[1], strides[0], -strides[2], -strides[3]
        self._packed = weight.new_empty(16 * self.outputs * self.inputs, dtype=self.dtype)
        _extension().pack(
            kernel,
            address,
            weight.dtype == torch.float32,
            self.outputs,
            self.inputs,
            strides,
            self._packed.data_ptr(),
            torch.get_num_threads(),
        )

    def __call__(self, x: Tensor) -> Tensor:
        samples, inputs, height, width = shape = x.shape
        if not x.is_cpu or x.dtype != self.dtype or inputs != self.inputs or (height | width) % 2:
            raise ValueError(f"these filters do not fit {x.dtype} {tuple(shape)} on {x.device}")
        x = x.contiguous(memory_format=torch.channels_last).resolve_neg()
        y = torch.empty(
            (samples, self.outputs, height, width),
            dtype=self.dtype,
            device=x.device,
            memory_format=torch.channels_last,
        )
        if x.numel():
            addresses = x.data_ptr(), self._packed.data_ptr(), y.data_ptr()
            _extension().convolve(
                self.kernel, *addresses, shape, self.outputs, torch.get_num_threads()
            )
        return y
