"""A convolution or a linear layer: checks its tensors, and hands their addresses on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import cpu
from ...runtime.torch_private import allocator
from .operands import Scheme, dense, fits

Convolution = Callable[[Tensor], Tensor]
Source = tuple[int, int, tuple[int, ...]]  # a weight's address, its place in _STORED, its strides
_STORED = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in csrc/convolution/call.h
_ADJOINTS = (0, 1, 4, 5)
_WIDE = 6  # F(4, 3), which takes the place of Scheme.SAME where there is enough to sum
_FEWEST_WIDE_CHANNELS, _FEWEST_WIDE_PIXELS = 64, 256
_NO_SOURCE = (0, 0, (0, 0, 0))


class _Side(NamedTuple):
    """A layer's input or its result."""

    shape: torch.Size
    as_image: tuple[int, ...]
    allocate: Callable[[], Tensor]


class _Kernels(NamedTuple):
    forward: Any
    adjoint: Any


class Layer:
    """A scheme for weights of one shape. A matrix acts on the last axis, as in `F.linear`.

    Images have `dtype`, by default the kernel's own. Any other is converted at each call.
    """

    def __init__(
        self, kernel: int, scheme: Scheme, shape: torch.Size, dtype: torch.dtype | None = None
    ) -> None:
        if not fits(shape, scheme) or kernel > cpu.instruction_set():
            raise ValueError(f"no {scheme.name} kernel for weights of shape {tuple(shape)}")
        self.scheme, self.shape = scheme, shape
        self._element = torch.bfloat16 if kernel == cpu.AVX512_BF16 else torch.float32
        self.dtype = dtype or self._element
        self._outputs, self._inputs = shape[:2]
        self._is_matrix, self._taps = len(shape) == 2, shape[2:].numel()
        self.layout = torch.contiguous_format if self._is_matrix else torch.channels_last
        native = cpu.extension().convolution.Layer
        self._own, self._wide_tiles = (
            _Kernels(native(kernel, forward, *shape[:2]), native(kernel, adjoint, *shape[1::-1]))
            for forward, adjoint in ((scheme, _ADJOINTS[scheme]), (_WIDE, _WIDE))
        )
        precise = self._element is torch.float32  # Its rounding would show in bfloat16.
        self._may_widen = (
            scheme is Scheme.SAME and precise and min(shape[:2]) >= _FEWEST_WIDE_CHANNELS
        )
        self._sides = functools.lru_cache(64)(self._find_sides)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._convolve(None, self._readable(weight), self._float(bias), x)

    def input_gradient(self, grad: Tensor, weight: Tensor, x_shape: torch.Size) -> Tensor:
        x_side, y_side = self._sides(x_shape)
        grad, weight = self._gradient(grad, y_side), self._readable(weight)
        # The channels change places, and the taps are read backwards.
        address, stored, (per_output, per_input, per_tap) = self._source(weight)
        last_tap = address + (self._taps - 1) * per_tap * weight.element_size()
        source, out = (last_tap, stored, (per_input, per_output, -per_tap)), x_side.allocate()
        images = (grad.data_ptr(), y_side.as_image, out.data_ptr(), x_side.as_image)
        self._kernels(x_shape).adjoint.convolve(*images, 0, source, 0, torch.get_num_threads())
        return out.to(self.dtype)

    def weight_gradient(self, grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, which is contiguous or in `layout`."""
        x_side, y_side = self._sides(x.shape)
        x, grad = self._image(x), self._gradient(grad, y_side)
        if self._readable(out) is not out:
            raise ValueError(f"cannot write a gradient to {out.dtype} with strides {out.stride()}")
        if not x.numel():
            return out.zero_()
        images = (x.data_ptr(), x_side.as_image, grad.data_ptr(), y_side.as_image)
        self._kernels(x.shape).forward.gradient(*images, self._source(out), torch.get_num_threads())
        return out

    def _frozen(self, weight: Tensor, bias: Tensor | None, room: Tensor) -> Convolution:
        weight, bias = self._readable(weight), None if bias is None else self._float(bias.clone())
        self._own.forward.pack(self._source(weight), room.data_ptr(), torch.get_num_threads())
        return functools.partial(self._convolve, room, weight, bias)

    def _convolve(
        self, packed: Tensor | None, weight: Tensor, bias: Tensor | None, x: Tensor
    ) -> Tensor:
        x_side, y_side = self._sides(x.shape)
        x, y = self._image(x), y_side.allocate()
        images = (x.data_ptr(), x_side.as_image, y.data_ptr(), y_side.as_image)
        kernels = self._kernels(x.shape)
        unpacked = packed is None or kernels is not self._own
        room, source = (0, self._source(weight)) if unpacked else (packed.data_ptr(), _NO_SOURCE)  # type: ignore[union-attr]
        added = 0 if bias is None else bias.data_ptr()
        kernels.forward.convolve(*images, room, source, added, torch.get_num_threads())
        return y if self.dtype is self._element else y.to(self.dtype)

    def _kernels(self, shape: torch.Size) -> _Kernels:
        """The choice ignores the batch, which must not change an image's result."""
        wide = self._may_widen and shape[2] * shape[3] >= _FEWEST_WIDE_PIXELS and min(shape[2:]) > 2
        return self._wide_tiles if wide else self._own

    def _image(self, x: Tensor) -> Tensor:
        x = dense(x, self.dtype, self.layout)
        return x if self.dtype is self._element else x.to(self._element)

    def _find_sides(self, shape: torch.Size) -> tuple[_Side, _Side]:
        if self._is_matrix and shape[-1:] == (self._inputs,):
            return self._side(*shape), self._side(*shape[:-1], self._outputs)
        if self._is_matrix or len(shape) != 4 or shape[1] != self._inputs:
            raise ValueError(f"weights of shape {tuple(self.shape)} do not fit {tuple(shape)}")
        samples, _, *sides = shape
        if self.scheme is Scheme.ENLARGE:
            sides = [2 * side for side in sides]
        elif self.scheme is Scheme.REDUCE:
            sides = [(side + 1) // 2 for side in sides]
        return self._side(*shape), self._side(samples, self._outputs, *sides)

    def _side(self, *sizes: int) -> _Side:
        like = torch.empty(sizes, dtype=self._element, device="meta", memory_format=self.layout)
        as_image = (1, sizes[-1], 1, like.shape[:-1].numel()) if self._is_matrix else sizes
        return _Side(like.shape, as_image, allocator(like, torch.device("cpu")))

    def _gradient(self, grad: Tensor, side: _Side) -> Tensor:
        if grad.shape != side.shape:
            raise ValueError(f"a gradient of shape {tuple(grad.shape)} does not fit the result")
        return self._image(grad)

    def _float(self, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        if bias.shape != (self._outputs,):
            raise ValueError(f"a bias of shape {tuple(bias.shape)} does not fit")
        return dense(bias.float(), torch.float32, torch.contiguous_format)

    def _readable(self, weight: Tensor) -> Tensor:
        if weight.shape != self.shape:
            raise ValueError(f"weights of shape {tuple(weight.shape)} do not fit")
        if weight.dtype not in _STORED:
            weight = weight.float()
        layout = torch.contiguous_format if weight.is_contiguous() else self.layout
        return dense(weight, weight.dtype, layout)

    def _source(self, weight: Tensor) -> Source:
        within = (self._taps, 1) if weight.is_contiguous() else (1, self._inputs)
        strides = (self._taps * self._inputs, *within)
        return weight.data_ptr(), _STORED[weight.dtype], strides


def freeze(layers: Sequence[tuple[Layer, Tensor, Tensor | None]]) -> list[Convolution]:
    """Each layer, transformed once for many calls. Its weight must not change between them."""
    if not layers:
        return []
    sizes = [layer._own.forward.packed_bytes for layer, _, _ in layers]
    # One allocation is large enough for huge pages, which take a fraction of the time to fault in.
    rooms = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    cpu.extension().convolution.advise_huge_pages(rooms.data_ptr(), len(rooms))
    pairs = zip(layers, rooms.split(sizes), strict=True)
    return [layer._frozen(weight, bias, room) for (layer, weight, bias), room in pairs]
