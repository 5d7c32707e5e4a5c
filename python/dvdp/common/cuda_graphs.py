"""Replays a function of tensors as CUDA graphs, one for each kind of call."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, cuda

from dvdp_kernels import runtime

_MOST_GRAPHS = 8


@dataclass
class _Recording:
    options: tuple[Hashable, ...]
    inputs: list[Tensor | None]
    graph: Any = None
    output: Any = None
    size: int = 0


_side_streams: dict[torch.device, cuda.Stream] = {}
_DEVICE_TYPE = "cuda"
_switched_off = ContextVar("switched_off", default=False)


def available(device: torch.device) -> bool:
    wanted = device.type == _DEVICE_TYPE and not _switched_off.get()
    return wanted and runtime.can_clear_cublas_workspaces()


@contextmanager
def switched_off() -> Iterator[None]:
    """What is set up within runs eagerly, so that graphs can be compared with it."""
    token = _switched_off.set(True)
    try:
        yield
    finally:
        _switched_off.reset(token)


def _side_stream(device: torch.device) -> cuda.Stream:
    if device not in _side_streams:
        _side_streams[device] = cuda.Stream(device)
    return _side_streams[device]


class Graphs:
    """The first call of each kind runs eagerly, so that warming up has no effect of its own.

    Graphs share one memory pool. They are captured largest first, so the smaller stages fit in
    what the largest leaves, and they are dropped for each eager call, so the two never add up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(
        self,
        function: Callable[..., Tensor],
        tensors: tuple[Tensor | None, ...],
        options: tuple[Hashable, ...] = (),
        size: int = 0,
    ) -> Tensor:
        """`function(*tensors, *options)`, valid until the next call. Always give one function.

        `size` ranks the call's need for memory. The tensors may be on the host.
        """
        if torch.is_inference_mode_enabled():
            # Captured in this mode, torch's generator state would break every later capture.
            with torch.inference_mode(False), torch.no_grad():
                return self(function, tensors, options, size)
        key = (options, *(None if t is None else (t.shape, t.dtype) for t in tensors))
        recording = self._recordings.get(key)
        if recording is None:
            inputs = [None if t is None else t.to(self._device, copy=True) for t in tensors]
            if len(self._recordings) == _MOST_GRAPHS:
                return function(*inputs, *options)
            output = self._warm_up(function, inputs, options)
            self._recordings[key] = _Recording(options, inputs, size=size)
            return output
        with cuda.device(self._device):
            if recording.graph is None:
                self._capture(function)
            for place, tensor in zip(recording.inputs, tensors, strict=True):
                if place is not None and tensor is not None:
                    place.copy_(tensor, non_blocking=True)
            recording.graph.replay()
        return recording.output

    def _warm_up(self, function: Callable[..., Tensor], inputs: Any, options: Any) -> Tensor:
        for recording in self._recordings.values():
            recording.graph = recording.output = None
        cuda.empty_cache()
        # Autograd's nodes remember their stream, so warm up on the one that captures.
        current, side = cuda.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(current)
        try:
            with cuda.stream(side):
                return function(*inputs, *options)
        finally:
            current.wait_stream(side)

    def _capture(self, function: Callable[..., Tensor]) -> None:
        pool, side = cuda.graph_pool_handle(), _side_stream(self._device)
        # The outer context puts the stream back, which torch does not do after a failed capture.
        with _own_workspaces(), _no_collection(), cuda.stream(cuda.current_stream()):
            for recording in sorted(self._recordings.values(), key=lambda r: -r.size):
                graph = cuda.CUDAGraph()
                # Other threads, such as a data loader's, go on using CUDA meanwhile.
                with cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                    recording.output = function(*recording.inputs, *recording.options)
                recording.graph = graph


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Has cuBLAS take its workspaces from the pool being captured into, and then forget them.

    torch keeps one for each stream. It frees them when Inductor captures and, from 2.12, when any
    graph of that stream dies. Memory that is freed within a pool stays that pool's.
    """
    runtime.clear_cublas_workspaces()
    try:
        yield
    finally:
        runtime.clear_cublas_workspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """A graph that the collector destroyed during a capture would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
