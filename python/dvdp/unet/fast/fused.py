"""The UNet's layers on the fused convolution, for GPUs that have it."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from dvdp.unet.blocks import Attention
from dvdp.unet.fast.weights import Stream, Weights, as_image
from dvdp_kernels.ops import fused_conv
from dvdp_kernels.ops.fused_conv import Call, Norm, Resampling
from dvdp_kernels.runtime import channels_last

_CHANNEL_MULTIPLE = 8


def can_fuse(model: Any, dtype: torch.dtype) -> bool:
    config = model.config
    widest = max(model.stem.in_channels, config.width * max(config.multipliers))
    return (
        fused_conv.serves(model.stem.weight.device, dtype)
        and config.width % _CHANNEL_MULTIPLE == 0
        and widest <= fused_conv.MOST_CHANNELS
    )


class FusedWeights(Weights):
    """A stream's `x` is a finished sum. Its `bias` is in there, and only waits for its gradient."""

    # Of the call in progress: room for moments, those of each image, and what a pair stands for.
    _zeros: Tensor
    _moments: WeakTensorKeyDictionary
    _parts: WeakTensorKeyDictionary

    def use(self, model: Any) -> Self:
        layers = [layer for _, layer in model.named_modules(remove_duplicate=False)]
        sizes = [layer.out_channels for layer in layers if isinstance(layer, nn.Conv2d)]
        sizes += [layer.out.out_features for layer in layers if isinstance(layer, Attention)]
        self._moments_per_sample, self._head = sum(sizes) // 2, model.head
        self._just_written = False  # whether the latest kernel may have made the next one's matrix
        return self

    def cast(self, parameter: Any) -> Tensor:
        tensor = super().cast(parameter)
        self._just_written |= tensor is not self.read(parameter)
        return tensor

    def derive(self, method: Callable[[Tensor], Tensor], parameter: Tensor) -> Tensor:
        self._just_written = True
        return method(parameter)

    def _more_inputs(self, parameter: Tensor) -> Tensor:
        weight = self.cast(parameter)
        return channels_last(F.pad(weight, (0, 0, 0, 0, 0, -weight.shape[1] % _CHANNEL_MULTIPLE)))

    def _more_outputs(self, parameter: Tensor) -> Tensor:
        more = -len(parameter) % _CHANNEL_MULTIPLE
        if parameter.dim() == 1:
            return F.pad(self.read(parameter), (0, more))
        return channels_last(F.pad(self.cast(parameter), (0,) * 7 + (more,)))

    def _fold_outputs_first(self, parameter: Tensor) -> Tensor:
        return self._fold(parameter).transpose(0, 1).contiguous(memory_format=torch.channels_last)

    def _widen(self, parameter: Tensor) -> Tensor:
        return self.read(parameter).float()  # type: ignore[no-any-return]

    def _weight_and_bias(self, layer: Any) -> tuple[Tensor, Tensor]:
        if layer is self._head:
            weight, bias = (self.derive(self._more_outputs, p) for p in layer.parameters())
            return weight, bias
        if isinstance(layer, nn.Linear):
            return self.cast(layer.weight)[..., None, None], self.derive(self._widen, layer.bias)
        return self.cast(layer.weight), self.read(layer.bias)

    def _run(
        self,
        call: Call,
        owed_bias: Tensor | None = None,
        entered: Tensor | None = None,
        *,
        measure: bool = True,
    ) -> tuple[Stream, Any]:
        if measure:
            count = len(call.inputs[0]) * len(call.weight) // 2
            moments, self._zeros = self._zeros.tensor_split([count])
            call = call._replace(moments=moments.view(len(call.inputs[0]), -1, 2))
        out, entered = fused_conv.apply(call, owed_bias, entered, not self._just_written)
        self._moments[out], self._just_written = call.moments, False
        if entered is not None and len(call.inputs) == 1:
            self._moments[entered] = self._moments[call.inputs[0]]
        elif entered is not None:
            self._parts[entered] = call.inputs
        return Stream(out, call.bias), entered

    def _normalised(
        self, norm: Any, x: Tensor, layer: Any, skip: Tensor | None = None, **options: Any
    ) -> Call:
        inputs = (x,) if skip is None else (x, skip)
        moments = tuple(self._moments[image] for image in inputs)
        vectors = self.read(norm.weight), self.read(norm.bias)
        settings = Norm(moments, norm.num_groups, norm.eps, *vectors, **options)
        return Call(inputs, *self._weight_and_bias(layer), norm=settings)

    def total(self, h: Stream) -> Tensor:
        if h.bias is None:
            return h.x
        x = fused_conv.settle(h.x, h.bias)
        self._moments[x] = self._moments[h.x]
        return x

    def enter(self, layer: Any, u: Tensor) -> Stream:
        samples, channels, *sides = u.shape
        self._moments, self._parts = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._zeros = u.new_zeros(samples * self._moments_per_sample, dtype=torch.float64)
        shape = (samples, *sides, channels + -channels % _CHANNEL_MULTIPLE)
        padded = u.new_zeros(shape, dtype=self.dtype).permute(0, 3, 1, 2)
        padded[:, :channels] = u
        weight = self.derive(self._more_inputs, layer.weight)
        return self._run(Call((padded,), weight, self.read(layer.bias)))[0]

    def convolve(self, layer: Any, x: Tensor) -> Stream:
        return self._run(
            Call((x,), *self._weight_and_bias(layer), Resampling((layer.stride[0], 1)))
        )[0]

    def enlarge(self, layer: Any, x: Tensor) -> Stream:
        weight = self.derive(self._fold_outputs_first, layer.weight)
        return self._run(Call((x,), weight, self.read(layer.bias), Resampling.ENLARGE))[0]

    def normalise(
        self, norm: Any, h: Stream, conv: Any = None, *, keep: bool = False, **options: Any
    ) -> tuple[Stream, Any]:
        last = conv is self._head
        h, entered = self._run(
            self._normalised(norm, h.x, conv, **options), h.bias, measure=not last
        )
        if last:
            h = Stream(self.total(h)[:, : conv.out_channels])
            del self._zeros, self._moments, self._parts  # They may lie in a graph's pool.
        return h, entered

    def join(
        self, norm: Any, h: Stream, conv: Any, entered: Any, shortcut: Any, **options: Any
    ) -> Stream:
        call = self._normalised(norm, h.x, conv, **options)
        if shortcut is None:
            call = call._replace(residual=entered)
        else:
            bypass = self._parts.get(entered, (entered,))
            call = call._replace(bypass=bypass, bypass_weight=self.cast(shortcut.weight))
        return self._run(call, h.bias, entered)[0]

    def project(self, norm: Any, h: Stream, layer: Any) -> tuple[Tensor, Tensor]:
        qkv, entered = self._run(self._normalised(norm, h.x, layer), h.bias, measure=False)
        return self.total(qkv).permute(0, 2, 3, 1).flatten(1, 2), entered

    def add_linear(self, layer: Any, tokens: Tensor, x: Tensor) -> Stream:
        call = Call((as_image(tokens.contiguous(), x),), *self._weight_and_bias(layer), residual=x)
        return self._run(call, entered=x)[0]
