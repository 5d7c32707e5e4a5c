"""What an unchanged UNet offers to its own `forward`, to `Process` and to `TrainStep`."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.unet.fast.frozen import FrozenWeights, freeze
from dvdp.unet.fast.fused import FusedWeights, can_fuse
from dvdp.unet.fast.twin import Twin
from dvdp.unet.fast.weights import Weights
from dvdp_kernels.ops import convolution

Network = Callable[..., Tensor]

# Past this many pixels in a call the GPU outlasts the launches, and a graph would only hold memory.
_MOST_GRAPH_PIXELS = 2**20


@dataclass
class _Session:
    """What is kept for the next batch of the same kind. It must not refer to the network."""

    key: tuple[Any, ...]
    weights: FrozenWeights
    graphs: cuda_graphs.Graphs | None


_sessions: WeakKeyDictionary[nn.Module, _Session] = WeakKeyDictionary()


class FastPath:
    """`dvdp.diffusion.denoiser.FastPath` says what each method is for."""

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

    def for_sampling(
        self, u: Tensor, timesteps: Sequence[int], labels: Tensor | None, guidance: Any
    ) -> Callable[[Tensor, int], Tensor]:
        session = self._session(u, (guidance, labels is None))
        twin, times = Twin(self._unet, session.weights), torch.tensor(timesteps)
        times, index = (
            times.to(u.device, non_blocking=True),
            {t: i for i, t in enumerate(timesteps)},
        )
        network: Network
        if labels is None:
            self._unet.config.check_conditioning(len(u), None, None, None)
            network, rows, extra = (
                twin.denoise,
                twin.modulate(twin.embed(times), None, None)[:, None],
                [],
            )
        else:  # A table would grow with the batch, so each step embeds its own time.
            network = twin if guidance is None else guidance(twin)
            rows, extra = times[:, None].expand(-1, len(u)), [labels.to(u.device)]

        def denoise(u: Tensor, t: int) -> Tensor:
            tensors, pixels = (u, rows[index[t]], *extra), u.numel() // u.shape[1]
            if session.graphs is None or pixels > _MOST_GRAPH_PIXELS:
                return network(*tensors)
            return session.graphs(network, tensors, size=pixels)

        return denoise

    def _session(self, u: Tensor, variant: Any) -> _Session:
        unet, dtype = self._unet, self._dtype()
        # A graph's buffers serve one caller at a time, and a process captures one at a time.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not (cuda_graphs.available(u.device) and on_main_thread):
            return _Session((), freeze(unet, dtype), None)
        key = (
            variant,
            u.shape,
            torch.cuda.current_stream(u.device),
            dtype,
            [*map(id, unet.parameters())],
            dk.backend_for(u.device),
            torch.is_inference_mode_enabled(),
            torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
        )
        if unet in _sessions and _sessions[unet].key == key:
            _sessions[unet].weights.refresh()
        else:
            _sessions.pop(unet, None)
            _sessions[unet] = _Session(key, freeze(unet, dtype), cuda_graphs.Graphs(u.device))
        return _sessions[unet]
