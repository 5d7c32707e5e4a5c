"""Checks tensors, and hands their addresses to the extension."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import native

_CHANNEL_MULTIPLE = 16
_NO_SOURCE = (0, False, (0, 0, 0))


class Scheme(enum.IntEnum):
    """As in csrc/winograd_schemes.h."""

    POINTWISE = 0  # a 1×1 convolution, or a linear layer
    SAME = 1  # a padded 3×3 convolution
    ENLARGE = 2  # that, after nearest upsampling
    REDUCE = 3  # that, with stride 2


_ADJOINTS = (0, 1, 4, 5)


@functools.cache
def _extension() -> Any:
    return native.load_extension("_winograd", "install the package with pip")


def available() -> tuple[str, ...]:
    try:
        return _extension().KERNELS  # type: ignore[no-any-return]
    except ImportError:
        return ()


@functools.cache
def fits(shape: torch.Size, scheme: Scheme) -> bool:
    taps = ((), (1, 1)) if scheme is Scheme.POINTWISE else ((3, 3),)
    channels = len(shape) > 1 and all(n and n % _CHANNEL_MULTIPLE == 0 for n in shape[:2])
    return channels and shape[2:] in taps


def _dtype_of(kernel: str) -> torch.dtype:
    return torch.bfloat16 if kernel.endswith("bf16") else torch.float32


def _dense(x: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    if x.dtype is not dtype or not x.is_cpu:
        raise ValueError(f"kernels for {dtype} on a CPU do not fit {x.dtype} on {x.device}")
    return x.contiguous(memory_format=layout).resolve_neg()


class Layer:
    """A scheme for weights of one shape. A matrix acts on the last axis, as in `F.linear`."""

    def __init__(self, kernel: str, scheme: Scheme, shape: torch.Size) -> None:
        if not fits(shape, scheme):
            raise ValueError(f"no {scheme.name} kernel for weights of shape {tuple(shape)}")
        self.scheme, self.shape = scheme, shape
        self.dtype = _dtype_of(kernel)
        self._outputs, self._inputs = shape[:2]
        self._is_matrix, self._taps = len(shape) == 2, shape[2:].numel()
        self._layout = torch.contiguous_format if self._is_matrix else torch.channels_last
        self._forward = _extension().Layer(kernel, scheme, self._outputs, self._inputs)
        self._adjoint = _extension().Layer(kernel, _ADJOINTS[scheme], self._inputs, self._outputs)

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        """What `convolve` computes, in torch's own ops."""
        weight = weight.to(x.dtype)
        if self._is_matrix:
            return F.linear(x, weight)
        if self.scheme is Scheme.ENLARGE:
            x = F.interpolate(x, scale_factor=2.0)
        return F.conv2d(x, weight, None, 1 + (self.scheme is Scheme.REDUCE), self.shape[2] // 2)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, bias = self._readable(weight), self._wide(bias)
        shape = self._result_shape(x.shape)
        return self._run(self._forward, x, shape, 0, self._source(weight), bias)

    def input_gradient(self, grad: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        self._check_gradient(grad, x_shape)
        weight = self._readable(weight, adjoint=True)
        # The channels change places, and the taps are read backwards.
        last_tap = weight.data_ptr() + (self._taps - 1) * self._inputs * weight.element_size()
        strides = (1, self._taps * self._inputs, -self._inputs)
        source = (last_tap, weight.dtype is torch.float32, strides)
        return self._run(self._adjoint, grad, x_shape, 0, source, None)

    def weight_gradient(self, grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, which is channels-last, and float32 or bfloat16."""
        self._check_gradient(grad, x.shape)
        if self._readable(out, adjoint=True) is not out:
            raise ValueError(f"cannot write a gradient to {out.dtype} with strides {out.stride()}")
        x, grad = (_dense(image, self.dtype, self._layout) for image in (x, grad))
        if not x.numel():
            return out.zero_()
        images = (
            x.data_ptr(),
            self._as_image(x.shape),
            grad.data_ptr(),
            self._as_image(grad.shape),
        )
        self._forward.gradient(*images, self._source(out), torch.get_num_threads())
        return out

    def _frozen(self, weight: Tensor, bias: Tensor | None, room: Tensor) -> "Convolution":
        weight, bias = self._readable(weight), None if bias is None else self._wide(bias.clone())
        self._forward.pack(self._source(weight), room.data_ptr(), torch.get_num_threads())
        return lambda x: self._run(
            self._forward, x, self._result_shape(x.shape), room.data_ptr(), _NO_SOURCE, bias
        )

    def _run(
        self, way: Any, x: Tensor, shape: Any, packed: int, source: Any, bias: Tensor | None
    ) -> Tensor:
        x = _dense(x, self.dtype, self._layout)
        y = torch.empty(shape, dtype=self.dtype, device=x.device, memory_format=self._layout)
        if y.numel():
            images = (x.data_ptr(), self._as_image(x.shape), y.data_ptr(), self._as_image(y.shape))
            added = 0 if bias is None else bias.data_ptr()
            way.convolve(*images, packed, source, added, torch.get_num_threads())
        return y

    def _as_image(self, shape: torch.Size) -> Sequence[int]:
        return (1, shape[-1], 1, shape[:-1].numel()) if self._is_matrix else shape

    def _result_shape(self, shape: torch.Size) -> tuple[int, ...]:
        if self._is_matrix and shape[-1:] == (self._inputs,):
            return *shape[:-1], self._outputs
        if self._is_matrix or len(shape) != 4 or shape[1] != self._inputs:
            raise ValueError(f"weights of shape {tuple(self.shape)} do not fit {tuple(shape)}")
        samples, _, height, width = shape
        if self.scheme is Scheme.ENLARGE:
            return samples, self._outputs, 2 * height, 2 * width
        if self.scheme is Scheme.REDUCE:
            return samples, self._outputs, (height + 1) // 2, (width + 1) // 2
        return samples, self._outputs, height, width

    def _check_gradient(self, grad: Tensor, x_shape: torch.Size) -> None:
        if grad.shape != self._result_shape(x_shape):
            raise ValueError(f"a gradient of shape {tuple(grad.shape)} does not fit the result")

    def _wide(self, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        if bias.shape != (self._outputs,) or not bias.is_cpu:
            raise ValueError(f"a bias of shape {tuple(bias.shape)} on {bias.device} does not fit")
        return bias.float().contiguous().resolve_neg()

    def _readable(self, weight: Tensor, *, adjoint: bool = False) -> Tensor:
        if weight.shape != self.shape or not weight.is_cpu:
            raise ValueError(
                f"weights of shape {tuple(weight.shape)} on {weight.device} do not fit"
            )
        if weight.dtype is not torch.float32 and weight.dtype is not torch.bfloat16:
            weight = weight.float()
        if adjoint or not weight.is_contiguous():
            weight = weight.contiguous(memory_format=self._layout)
        return weight.resolve_neg()

    def _source(self, weight: Tensor) -> tuple[int, bool, tuple[int, ...]]:
        within = (self._taps, 1) if weight.is_contiguous() else (1, self._inputs)
        return (
            weight.data_ptr(),
            weight.dtype is torch.float32,
            (self._taps * self._inputs, *within),
        )


Convolution = Callable[[Tensor], Tensor]


def freeze(layers: Sequence[tuple[Layer, Tensor, Tensor | None]]) -> list[Convolution]:
    """Each layer with its weight and bias as they are now, transformed once for many calls."""
    sizes = [layer._forward.packed_bytes for layer, _, _ in layers]
    # One allocation is large enough for huge pages, which take a fraction of the time to fault in.
    rooms = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    if layers:
        _extension().advise_huge_pages(rooms.data_ptr(), len(rooms))
    pairs = zip(layers, rooms.split(sizes), strict=True)
    return [layer._frozen(weight, bias, room) for (layer, weight, bias), room in pairs]


def attend(kernel: str, qkv: Tensor) -> Tensor | None:
    """From (N, tokens, 3, heads, depth) to (N, tokens, heads × depth), or None if it cannot."""
    samples, tokens, three, heads, depth = qkv.shape
    if three != 3 or tokens % _CHANNEL_MULTIPLE or depth % _CHANNEL_MULTIPLE or not qkv.numel():
        return None
    qkv = _dense(qkv, _dtype_of(kernel), torch.contiguous_format)
    out, sizes = qkv.new_empty((samples, tokens, heads * depth)), (samples, tokens, heads, depth)
    _extension().attend(kernel, qkv.data_ptr(), out.data_ptr(), sizes, torch.get_num_threads())
    return out


def scratch_bytes() -> int:
    """The memory that the kernels keep for this thread, outside torch's allocator."""
    return _extension().scratch_bytes() if available() else 0  # type: ignore[no-any-return]
