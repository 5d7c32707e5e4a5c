"""Replays a function of tensors as CUDA graphs, one for each kind of call."""

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, cuda

from dvdp_kernels import runtime

_MOST_GRAPHS = 16
_CONSTANTS = (type(None), bool, int, float, str, type, torch.dtype)


@dataclass
class _Recording:
    arguments: tuple[Any, ...]
    size: int
    graph: Any = None
    output: Any = None
    caller: object = None
    fixed: list[weakref.ref[Tensor]] = field(default_factory=list)

    def fill(self, tensors: list[Tensor], fixed: list[Tensor], caller: object) -> None:
        places = _tensors(self.arguments)
        held: list[Tensor | None] = [*places]
        if caller is not None and caller is self.caller:
            held[len(tensors) :] = [source() for source in self.fixed]
        for place, there, tensor in zip(places, held, tensors + fixed, strict=True):
            if tensor is not there:
                place.copy_(tensor.detach(), non_blocking=True)
        self.caller, self.fixed = caller, [*map(weakref.ref, fixed)]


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


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest of dicts, lists and tuples, with `function` applied to all else in it."""
    if type(tree) is dict:
        return {name: map_leaves(function, item) for name, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(function, item) for item in tree])
    return function(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, Tensor)]


def can_take(tree: Any) -> bool:
    """Whether it holds only tensors, and values that cannot change behind a graph's back."""
    return all(isinstance(leaf, (Tensor, *_CONSTANTS)) for leaf in _leaves(tree))


def kind_of(tree: Any) -> tuple[Any, ...]:
    """All of it but its tensors' values. Arguments of one kind share a graph."""
    if type(tree) is dict:
        return dict, kind_of([*tree.items()])
    if type(tree) in (list, tuple):
        return type(tree), *map(kind_of, tree)
    return (tree.shape, tree.dtype) if isinstance(tree, Tensor) else (type(tree), tree)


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
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        size: int = 0,
        fixed: tuple[Any, ...] = (),
        caller: object = None,
    ) -> Any:
        """`function(*arguments, *fixed)`, valid until the next call. Always give one function.

        It gets copies of the tensors, which may be on the host. A copy that it returns is passed
        back at no cost, and so is a tensor in `fixed` that this `caller` passed last time.
        `size` ranks the call's need for memory.
        """
        if torch.is_inference_mode_enabled():
            # Captured in this mode, torch's generator state would break every later capture.
            with torch.inference_mode(False), torch.no_grad():
                return self(function, arguments, size, fixed, caller)
        kind = kind_of(arguments + fixed)
        recording = self._recordings.get(kind)
        if recording is None:
            inputs = map_leaves(self._copy, arguments + fixed)
            if len(self._recordings) == _MOST_GRAPHS:
                return function(*inputs)
            output = self._warm_up(function, inputs)
            self._recordings[kind] = _Recording(inputs, size)
            return output
        with cuda.device(self._device):
            if recording.graph is None:
                self._capture(function)
            recording.fill(_tensors(arguments), _tensors(fixed), caller)
            recording.graph.replay()
        return recording.output

    def _copy(self, leaf: Any) -> Any:
        return leaf.detach().to(self._device, copy=True) if isinstance(leaf, Tensor) else leaf

    def _warm_up(self, function: Callable[..., Any], inputs: Any) -> Any:
        for recording in self._recordings.values():
            recording.graph = recording.output = None
        cuda.empty_cache()
        # Autograd's nodes remember their stream, so warm up on the one that captures.
        current, side = cuda.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(current)
        try:
            with cuda.stream(side):
                return function(*inputs)
        finally:
            current.wait_stream(side)

    def _capture(self, function: Callable[..., Any]) -> None:
        pool, side = cuda.graph_pool_handle(), _side_stream(self._device)
        # The outer context puts the stream back, which torch does not do after a failed capture.
        with _own_workspaces(), _own_casts(), _no_collection(), cuda.stream(cuda.current_stream()):
            for recording in sorted(self._recordings.values(), key=lambda r: -r.size):
                graph = cuda.CUDAGraph()
                # Other threads, such as a data loader's, go on using CUDA meanwhile.
                with cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                    recording.output = function(*recording.arguments)
                recording.graph = graph


class Milestones:
    """Points within a graph, which work that is no part of the graph can follow."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._device, self._stream = device, cuda.Stream(device)
        # Only an external event is recorded anew by each replay.
        self._events = [cuda.Event(external=True) for _ in range(count)]

    def mark(self, index: int) -> None:
        self._events[index].record(cuda.current_stream(self._device))

    @contextmanager
    def after(self, index: int) -> Iterator[None]:
        """What is launched within waits for the latest launch of the graph to pass that point."""
        self._stream.wait_event(self._events[index])
        with cuda.stream(self._stream):
            yield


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
def _own_casts() -> Iterator[None]:
    """The weights that autocast keeps are freed when its context ends."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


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
