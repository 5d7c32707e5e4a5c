"""A model as the sampling loop calls it: by its fast path and from CUDA graphs, if it allows."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.diffusion.conditioning import Conditioning, at_stage
from dvdp.diffusion.denoiser import (
    FastPath,
    Snapshot,
    addresses_of,
    fast_path_of,
    first_weight,
    graph_key_of,
    predict,
)
from dvdp.diffusion.guidance import Guided
from dvdp.diffusion.wrappers import Model, layers_of
from dvdp_kernels import runtime

# The attributes of a `Guided` that say what it does within its interval.
Guidance = dict[str, Any] | None

# Past this many pixels in a call, or pixels times parameters, the GPU outlasts the launches, and a
# graph would only hold memory.
_MOST_GRAPH_PIXELS, _MOST_GRAPH_WORK = 2**20, 2**47


@dataclass
class _Session:
    """What is kept for the next batch of the same kind. It must not refer to the network."""

    key: tuple[Any, ...]
    snapshot: Snapshot | None
    graphs: cuda_graphs.Graphs
    most_pixels: int


_sessions: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()


class Denoiser:
    """`model` as a function of the state and one of `timesteps`, for a trajectory from `u`.

    `conditioning` has the images' full size. Graphs are kept for the next trajectory of the same
    `variant`. With `once`, a single call follows, so only a graph repays a copy of the weights.
    """

    def __init__(
        self,
        model: Model,
        u: Tensor,
        timesteps: Sequence[float],
        conditioning: Conditioning,
        variant: Hashable = None,
        once: bool = False,
    ) -> None:
        self._guided = None
        plain = type(model) is Guided and not runtime.is_hooked(model)
        if plain and isinstance(model, Guided) and isinstance(model.scale, int | float):
            self._guided, model = model, model.model
        self._network, self._conditioning = model, conditioning
        self._stages: dict[int, Conditioning] = {}
        self._session: _Session | None = None
        self._token = object()
        self.rows: Tensor | None = None  # what the network takes for each of `timesteps`

        weight = first_weight(layers_of(model)[-1])
        if not timesteps or _is_observed(u) or weight is None or weight.device != u.device:
            return
        # A graph's buffers serve one caller at a time, and a process captures one at a time.
        on_main_thread = threading.current_thread() is threading.main_thread()
        inputs = conditioning, self._guidance()
        graphs = cuda_graphs.available(u.device) and on_main_thread and cuda_graphs.can_take(inputs)
        if once and not graphs:
            return
        given = {name: value for name, value in conditioning.items() if value is not None}
        path = _path_for(model, given)
        if graphs and (key := addresses_of(model) if path else graph_key_of(model)) is not None:
            self._session = _session(model, path, u, (key, variant, cuda_graphs.kind_of(inputs)))
        elif not path:
            return
        times = torch.tensor(timesteps, dtype=_time_dtype(timesteps[0], u))
        times = times.to(u.device, non_blocking=True)
        self._index = {timestep: index for index, timestep in enumerate(timesteps)}
        if path:
            snapshot = self._session.snapshot if self._session else path.snapshot()
            self._network, rows = path.for_sampling(snapshot, times, given.keys())
            self._conditioning = {name: value.to(u.device) for name, value in given.items()}
            self.rows = rows[:, None]
        else:
            self.rows = times[:, None].repeat(1, len(u))

    def __call__(self, u: Tensor, timestep: float, stage: int = 0) -> Tensor:
        """The model's output, which is valid until the next call."""
        if self.rows is None:
            t = torch.full((len(u),), timestep, dtype=_time_dtype(timestep, u), device=u.device)
        else:
            t = self.rows[self._index[timestep]]
        inputs = self.inputs(u, timestep, stage)
        if self.replays(u):
            return self.replay(self.predict, (u, t), inputs)  # type: ignore[no-any-return]
        return self.predict(u, t, *inputs)

    def inputs(self, u: Tensor, timestep: float, stage: int) -> tuple[Conditioning, Guidance]:
        if stage not in self._stages:
            self._stages[stage] = at_stage(self._conditioning, u.shape, stage)
        guided = self._guided is not None and self._guided.applies(timestep)
        return self._stages[stage], self._guidance() if guided else None

    def predict(
        self, u: Tensor, t: Tensor, conditioning: Conditioning, guidance: Guidance
    ) -> Tensor:
        t = t.expand(len(u), *t.shape[1:])
        if guidance is None:
            return predict(self._network, u, t, conditioning)
        guided: Any = SimpleNamespace(model=self._network, interval=None, **guidance)
        return Guided.forward(guided, u, t, **conditioning)

    def replays(self, u: Tensor) -> bool:
        return self._session is not None and _pixels(u) <= self._session.most_pixels

    def replay(self, function: Any, arguments: tuple[Any, ...], fixed: tuple[Any, ...]) -> Any:
        """`function(*arguments, *fixed)` from a graph. The state comes first."""
        assert self._session
        return self._session.graphs(function, arguments, _pixels(arguments[0]), fixed, self._token)

    def _guidance(self) -> Guidance:
        names = ("scale", "null_label", "unconditional")
        return None if self._guided is None else {n: getattr(self._guided, n) for n in names}


def _pixels(u: Tensor) -> int:
    return u.numel() // u.shape[1]


def _time_dtype(timestep: float, u: Tensor) -> torch.dtype:
    floating = isinstance(timestep, float)
    return torch.promote_types(u.dtype, torch.float32) if floating else torch.int64


def _is_observed(u: Tensor) -> bool:
    """Whether a compiler, a capture or the like expects to see every op, or there are none."""
    capturing = u.is_cuda and torch.cuda.is_current_stream_capturing()
    return runtime.is_observed() or runtime.is_transformed() or capturing or not u.numel()


def _path_for(model: Model, given: Conditioning) -> FastPath | None:
    path = fast_path_of(model) if all(isinstance(x, Tensor) for x in given.values()) else None
    return path if path and given.keys() <= {*path.conditioning} else None


def _session(model: Model, path: FastPath | None, u: Tensor, variant: Hashable) -> _Session:
    network: Any = layers_of(model)[-1]
    cuda: Any = torch.backends.cuda
    key = (
        variant,
        u.shape,
        u.dtype,
        torch.cuda.current_stream(u.device),
        torch.is_autocast_enabled(u.device.type) and torch.get_autocast_dtype(u.device.type),
        dk.backend_for(u.device),
        torch.is_inference_mode_enabled(),
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cuda.matmul.fp32_precision,
        torch.backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )
    if network in _sessions and _sessions[network].key == key:
        if snapshot := _sessions[network].snapshot:
            snapshot.refresh()
    else:
        _sessions.pop(network, None)
        parameters = sum(parameter.numel() for parameter in network.parameters())
        most_pixels = min(_MOST_GRAPH_PIXELS, _MOST_GRAPH_WORK // parameters)
        snapshot = path.snapshot() if path else None
        _sessions[network] = _Session(key, snapshot, cuda_graphs.Graphs(u.device), most_pixels)
    return _sessions[network]
