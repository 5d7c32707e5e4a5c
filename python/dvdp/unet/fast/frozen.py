"""The UNet's weights for inference: cast, laid out and folded once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dvdp.unet.fast.fused import FusedWeights, can_fuse
from dvdp.unet.fast.weights import Stream, Weights, scheme_of
from dvdp_kernels.ops import convolution, group_norm
from dvdp_kernels.ops.convolution import Convolution
from dvdp_kernels.ops.group_norm import Operands, Options
from dvdp_kernels.runtime import copy_all, repeatable_conv_transpose


def freeze(model: Any, dtype: torch.dtype) -> "FrozenWeights":
    if can_fuse(model, dtype):
        return FrozenFusedWeights(dtype, model)
    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    return (PackedWeights if on_cpu and convolution.onednn_serves(dtype) else FrozenWeights)(
        dtype, model
    )


class FrozenWeights(Weights):
    """A snapshot at addresses that never change, so that a graph can replay it.

    A parameter that has the dtype and the layout already is read where it is.
    """

    _not_copied: tuple[type, ...] = ()

    def __init__(self, dtype: torch.dtype, model: nn.Module) -> None:
        super().__init__(dtype)
        self._derived: dict[tuple[str, Tensor], Tensor] = {}
        for layer in model.modules():
            for parameter in layer.parameters(recurse=False):
                if parameter.dim() > 1 and isinstance(layer, self._not_copied):
                    continue
                is_matrix = parameter.dim() > 1 or isinstance(layer, nn.Linear)
                form = torch.empty_like(
                    parameter,
                    device="meta",
                    dtype=dtype if is_matrix else torch.promote_types(dtype, torch.float32),
                    memory_format=(
                        torch.channels_last if parameter.dim() == 4 else torch.contiguous_format
                    ),
                )
                if (form.dtype, form.stride()) != (parameter.dtype, parameter.stride()):
                    self.stand_ins[parameter] = torch.empty_like(form, device=parameter.device)
        self.refresh()

    def refresh(self) -> None:
        copy_all(self.stand_ins.values(), self.stand_ins)
        for (method, parameter), derived in self._derived.items():
            derived.copy_(getattr(self, method)(parameter))

    def derive(self, method: Callable[[Tensor], Tensor], parameter: Tensor) -> Tensor:
        key = method.__name__, parameter
        if key not in self._derived:
            self._derived[key] = super().derive(method, parameter)
        return self._derived[key]

    def enter(self, layer: Any, u: Tensor) -> Stream:
        return self.convolve(layer, u.to(self.dtype, memory_format=torch.channels_last))

    def _spread(self, x: Tensor, folded: Tensor) -> Tensor:
        if not x.is_cuda:
            return super()._spread(x, folded)
        return repeatable_conv_transpose(x, folded)  # A seed must give one image.

    def total(self, h: Stream) -> Tensor:
        if h.residual is None and h.bias is not None and h.bias.dtype is not self.dtype:
            h = Stream(h.x, self.derive(self.cast, h.bias))
        total = None if h.residual is None else group_norm.add_up(*h)
        return super().total(h) if total is None else total


class FrozenFusedWeights(FrozenWeights, FusedWeights):
    enter, total = FusedWeights.enter, FusedWeights.total

    def __init__(self, dtype: torch.dtype, model: Any) -> None:
        super().__init__(dtype, model)
        self.use(model)


class PackedWeights(FrozenWeights):
    """For a CPU. Each layer is prepared once, and then only launched.

    At small sizes, laying filters out and checking arguments would take as long as the arithmetic.
    """

    _not_copied = (nn.Conv2d, nn.Linear)

    def __init__(self, dtype: torch.dtype, model: Any) -> None:
        self._kernels: dict[Any, convolution.Layer] = {}
        enlarging = set(model.up)
        for layer in model.modules():
            if isinstance(layer, self._not_copied):
                scheme = convolution.Scheme.ENLARGE if layer in enlarging else scheme_of(layer)
                if found := convolution.layer_for(layer.weight, dtype, scheme):
                    self._kernels[layer] = found
        super().__init__(dtype, model)

    def refresh(self) -> None:
        super().refresh()
        frozen = convolution.freeze(
            [
                (found, layer.weight, layer.bias if isinstance(layer, nn.Linear) else None)
                for layer, found in self._kernels.items()
            ]
        )
        # Ours serve every shape. oneDNN lays a convolution out for one, at its first call on it.
        self._layers: dict[nn.Module, tuple[torch.Size | None, Convolution, Tensor | None]] = {
            layer: (None, run, self.read(layer.bias))
            for layer, run in zip(self._kernels, frozen, strict=True)
        }
        self._norms: dict[
            tuple[nn.Module, torch.Size], tuple[Tensor, Tensor, Callable[..., Any]]
        ] = {}

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = None, self._pack_matrix(layer, x.dim()), None
        return self._layers[layer][1](x)

    def convolve(self, layer: Any, x: Tensor) -> Stream:
        return self._run(layer, x, self._pack)

    def enlarge(self, layer: Any, x: Tensor) -> Stream:
        return self._run(layer, x, self._pack_folded)

    def _run(self, layer: Any, x: Tensor, pack: Callable[[Any, torch.Size], Convolution]) -> Stream:
        known = self._layers.get(layer)
        if known is None or (known[0] is not None and known[0] != x.shape):
            known = self._layers[layer] = x.shape, pack(layer, x.shape), self.read(layer.bias)
        return Stream(known[1](x), known[2])

    def _pack_matrix(self, layer: Any, dimensions: int) -> Convolution:
        weight, bias = self.cast(layer.weight), self.read(layer.bias)
        if dimensions == 2:  # The embeddings' matrices are large, and may be used just once.
            return lambda x: F.linear(x, weight, bias)
        return convolution.pack_linear(weight, bias)

    def _pack(self, layer: Any, shape: torch.Size) -> Convolution:
        weight = self.cast(layer.weight)
        return convolution.pack_convolution(weight, shape, layer.stride, layer.padding)

    def _pack_folded(self, layer: Any, shape: torch.Size) -> Convolution:
        folded = self.derive(self._fold, layer.weight)
        return convolution.pack_convolution(folded, shape, (2, 2), (1, 1), transposed=True)

    def normalise(
        self, norm: Any, h: Stream, conv: Any = None, *, keep: bool = False, **options: Any
    ) -> tuple[Stream, Any]:
        known = self._norms.get((norm, h.x.shape))
        weight, bias = known[:2] if known else (self.read(norm.weight), self.read(norm.bias))
        skip, scale, shift = options.get("skip"), options.get("scale"), options.get("shift")
        operands = Operands(h.x, h.residual, skip, h.bias, weight, bias, scale, shift, None)
        if known:
            y, total = known[2](operands)
            return Stream(y) if conv is None else self.convolve(conv, y), total
        result = super().normalise(norm, h, conv, keep=keep, **options)
        # Later operands will be laid out as these are.
        summed = keep or h.residual is not None or skip is not None
        settings = Options(norm.num_groups, norm.eps, options.get("silu", False), 0.0, summed)
        if run := group_norm.prepare(operands, settings):
            self._norms[norm, h.x.shape] = weight, bias, run
        return result
