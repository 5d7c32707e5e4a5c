"""The UNet's fast path for sampling: frozen weights, embeddings made ahead, CUDA graphs."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.common.cuda_graphs import Graphs
from dvdp.diffusion.denoiser import Guided, Model, predict
from dvdp.unet.fast.frozen import FrozenWeights, freeze
from dvdp.unet.network import UNet, is_stock
from dvdp_kernels import runtime

Denoiser = Callable[[Tensor, int], Tensor]

# Past this many pixels in a call the GPU outlasts the launches, and a graph would only hold memory.
_MOST_GRAPH_PIXELS = 2**20


@dataclass
class _Session:
    """What is kept for the next batch of the same kind. It must not refer to the network."""

    key: tuple[Any, ...]
    weights: FrozenWeights
    graphs: Graphs | None


_sessions: WeakKeyDictionary[UNet, _Session] = WeakKeyDictionary()


def denoiser(
    model: Model, u: Tensor, timesteps: Sequence[int], conditioning: dict[str, Any]
) -> Denoiser:
    """`model` as a function of the state and one of `timesteps`, for a trajectory from `u`."""
    unet, scale = model, None
    if type(model) is Guided and not runtime.is_hooked(model):
        unet, scale = model.model, model.scale
    labels = conditioning.get("labels")
    if (
        isinstance(unet, UNet)
        and is_stock(unet)
        and unet.stem.weight.device == u.device
        and conditioning.keys() <= {"labels"}
        and (isinstance(labels, Tensor) or (labels is None and scale is None))
        and isinstance(scale, int | float | None)
        and u.numel() > 0
        and not _is_observed(u)
    ):
        return _fast_denoiser(unet, scale, u, timesteps, labels)
    return lambda u, t: predict(model, u, torch.full((len(u),), t, device=u.device), conditioning)


def _is_observed(u: Tensor) -> bool:
    """Whether a compiler, a capture or the like expects to see every op."""
    return (
        runtime.is_observed()
        or runtime.is_transformed()
        or (u.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _session(unet: UNet, u: Tensor, variant: Any) -> _Session:
    dtype = unet.compute_dtype()
    # A graph's buffers serve one caller at a time, and a process can capture only one at a time.
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (cuda_graphs.available(u.device) and on_main_thread):
        return _Session((), freeze(unet, dtype), None)
    key = (
        variant,
        u.shape,
        torch.cuda.current_stream(u.device),
        dtype,
        [(id(parameter), parameter.shape) for parameter in unet.parameters()],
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
        _sessions[unet] = _Session(key, freeze(unet, dtype), Graphs(u.device))
    return _sessions[unet]


def _fast_denoiser(
    unet: UNet, scale: float | None, u: Tensor, timesteps: Sequence[int], labels: Tensor | None
) -> Denoiser:
    session = _session(unet, u, (scale, labels is None))
    times = torch.tensor(timesteps).to(u.device, non_blocking=True)
    index = {t: row for row, t in enumerate(timesteps)}
    network: Any = partial(unet.denoise if labels is None else unet.run, session.weights)
    if scale is not None:
        network.null_label = unet.null_label
        network = Guided(network, scale)
    extra = () if labels is None else (labels.to(u.device),)

    def time_rows() -> Tensor:
        # With labels the table would grow with the batch, so each step embeds its own time.
        if labels is None:
            return unet.embed(session.weights, times)[:, None]
        return times[:, None].expand(-1, len(u))

    rows = time_rows()

    def denoise(u: Tensor, t: int) -> Tensor:
        nonlocal rows
        if session.weights.is_stale():
            session.weights.refresh()
            rows = time_rows()
        tensors, pixels = (u, rows[index[t]], *extra), u[:, 0].numel()
        if session.graphs is None or pixels > _MOST_GRAPH_PIXELS:
            return network(*tensors)  # type: ignore[no-any-return]
        return session.graphs(network, tensors, size=pixels)

    return denoise
