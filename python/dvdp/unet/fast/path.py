"""What an unchanged UNet offers to its own `forward`, to `Process` and to `TrainStep`."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from dvdp.unet.fast.frozen import FrozenWeights, freeze
from dvdp.unet.fast.fused import FusedWeights, can_fuse
from dvdp.unet.fast.twin import Twin
from dvdp.unet.fast.weights import Weights
from dvdp_kernels.ops import convolution

Network = Callable[..., Tensor]


class FastPath:
    """`dvdp.diffusion.denoiser.FastPath` says what each method is for."""

    conditioning = ("labels", "embedding", "hint")

    def __init__(self, unet: Any) -> None:
        self._unet = unet

    def _dtype(self) -> torch.dtype:
        """Of the activations: autocast's where it is on, else the weights'."""
        weight: Tensor = self._unet.stem.weight
        kind = weight.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
            return torch.get_autocast_dtype(kind)
        return weight.dtype

    def network(self) -> Network:
        return Twin(self._unet, Weights(self._dtype()))

    def lay_out(self) -> None:
        self._unet.to(memory_format=torch.channels_last)

    def reads_float32(self, dtype: torch.dtype) -> bool:
        return convolution.layer_for(self._unet.time1.weight, dtype) is not None

    def for_training(
        self, dtype: torch.dtype, stand_ins: dict[Tensor, Tensor], places: dict[Tensor, Tensor]
    ) -> Network:
        unet, weights = self._unet, Weights(dtype, stand_ins)
        plain = fused = Twin(unet, weights)
        if can_fuse(unet, dtype):
            fused = Twin(unet, FusedWeights(dtype, stand_ins).use(unet))

        def network(u: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
            weights.places = dict(places)
            # A block that runs again would need the moments of its inputs again.
            return (plain if unet.checkpointing else fused)(u, t, **conditioning)

        return network

    def snapshot(self) -> FrozenWeights:
        return freeze(self._unet, self._dtype())

    def for_sampling(
        self, snapshot: FrozenWeights, times: Tensor, given: Collection[str]
    ) -> tuple[Network, Tensor]:
        twin = Twin(self._unet, snapshot)
        # Otherwise a table of the scales and shifts would grow with the batch.
        shared = "labels" not in given and "embedding" not in given

        def network(
            u: Tensor, rows: Tensor, labels: Any = None, embedding: Any = None, hint: Any = None
        ) -> Tensor:
            twin.config.check_conditioning(len(u), labels, embedding, hint)
            return twin.denoise(u, rows if shared else twin.modulate(rows, labels, embedding), hint)

        rows = twin.embed(times)
        return network, twin.modulate(rows, None, None) if shared else rows
