"""A strict stand-in for CUDA's streams, pools and graphs, which records and replays on the CPU.

A graph holds addresses, as a real one does: it keeps nothing alive but its pool, its capture
changes nothing, and its replay runs no Python. What a GPU would get silently wrong raises `Fault`.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp_kernels.ops import convolution
from dvdp_kernels.ops.band import reference as band
from dvdp_kernels.ops.group_norm import dispatch as group_norm
from dvdp_kernels.runtime import torch_private

aten = torch.ops.aten
TORCH_VERSIONS = ((2, 11), (2, 12), (2, 13), (2, 14))
_CUBLAS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


class Fault(AssertionError):
    pass


class HostReads(TorchDispatchMode):
    """Refuses what would wait for a GPU. Our ops do not see it, and so take their usual routes."""

    def __enter__(self):
        self._patches = stack = ExitStack()
        depth = torch_private._dispatch_modes
        stack.enter_context(patch.object(torch_private, "_dispatch_modes", lambda: depth() - 1))
        for name in ("tolist", "numpy", "cpu"):  # On a CPU these pass the dispatcher by.
            error = Fault(f"a host read: Tensor.{name}")
            stack.enter_context(patch.object(torch.Tensor, name, side_effect=error))
        return super().__enter__()

    def __exit__(self, *details):
        self._patches.close()
        return super().__exit__(*details)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if reads:
            raise Fault(f"a host read: {op}")
        return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


class Address:
    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage, self.pointer = weakref.ref(storage), storage.data_ptr()
        self.dtype, self.place = (
            tensor.dtype,
            (tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.pointer:
            raise Fault(f"a stale address, of {self.dtype} {tuple(self.place[1])}")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.place)


@dataclass(eq=False)
class Pool:
    storages: list = field(default_factory=list)
    graphs: int = 0
    released: bool = False

    def scramble(self):
        """Any graph of a pool may use any of its memory. These bytes are NaN in every dtype."""
        for storage in self.storages:
            storage.fill_(255)


@dataclass(eq=False)
class Workspace:
    pool: Pool | None
    freed: bool = False

    @property
    def gone(self):
        return self.freed and (self.pool is None or self.pool.released)


class Stream:
    def __init__(self, device=None):
        self.workspace = None

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        if not event.fresh:
            raise Fault("a wait for an event that nothing has recorded since the last wait")
        event.fresh = False

    def use_workspace(self, pool):
        self.workspace = self.workspace or Workspace(pool)
        return self.workspace

    def free_workspace(self):
        if self.workspace:
            self.workspace.freed, self.workspace = True, None


class Event:
    def __init__(self, device, external=False):
        self.device, self.external, self.fresh = device, external, False

    def record(self, stream):
        if not (graph := self.device.capturing):
            self.fresh = True
        elif self.external:
            graph.ops.append((self.record, ((stream,), {}), [None]))


class Graph:
    def __init__(self, device):
        self.device, self.pool, self.stream = device, None, None
        self.ops, self.workspaces = [], set()

    def replay(self):
        if any(workspace.gone for workspace in self.workspaces):
            raise Fault("a replay on a freed cuBLAS workspace")
        self.device.replays += 1
        self.pool.scramble()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, arguments, places in self.ops:
                args, kwargs = tree_map_only(Address, Address.tensor, arguments)
                for place, result in zip(places, tree_leaves(op(*args, **kwargs)), strict=True):
                    if place:
                        place.tensor().copy_(result)

    def __del__(self):
        if self.pool is None:
            return
        self.device.spoilt |= bool(self.device.capturing)
        if self.device.version >= (2, 12):  # CUDAGraph::reset, since pytorch/pytorch#175276
            self.stream.free_workspace()
        self.pool.graphs -= 1
        if not self.pool.graphs:
            self.pool.released, self.pool.storages = True, []


def _storages(tree):
    return {t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}


class Capture(HostReads):
    """The ops run, for their results' shapes. `undo` then takes back what they wrote."""

    def __init__(self, graph):
        super().__init__()
        self.graph, self.before, self.generator = graph, {}, torch.get_rng_state()

    def run(self, op, args, kwargs):
        if op is aten.lift_fresh.default and args[0].dim():
            raise Fault("a copy from the host's memory, which a replay would read again")
        if op.namespace == "c10d":
            raise Fault("a collective, whose graph would make destroy_process_group hang")
        graph, schema = self.graph, op._schema
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
        written = [(named | kwargs).get(a.name) for a in schema.arguments if a.is_write]
        for storage in _storages(written) - self.before.keys():
            self.before[storage] = storage.clone()
        if op.overloadpacket in _CUBLAS:
            graph.workspaces.add(graph.stream.use_workspace(graph.pool))
        arguments = tree_map_only(torch.Tensor, Address, (args, kwargs))
        results = op(*args, **kwargs)
        made = _storages(results) - _storages((args, kwargs))
        if op is aten.lift_fresh.default:  # A number, which a kernel would get as an argument.
            graph.ops.append((torch.clone, ((results.clone(),), {}), [Address(results)]))
            made = _storages(results)
        elif (made or written) and "empty" not in schema.name:
            places = [
                _storages(result) & made and Address(result) for result in tree_leaves(results)
            ]
            graph.ops.append((op, arguments, places))
        graph.pool.storages += made
        return results

    def undo(self):
        for storage, content in self.before.items():
            storage.copy_(content)
        torch.set_rng_state(self.generator)
        self.graph.pool.scramble()
        self.graph = self.before = None


class Device:
    """The parts of `torch.cuda` that graphs need, by the rules of one version of torch."""

    def __init__(self, version):
        self.version, self.streams = version, weakref.WeakSet()
        self.current, self.replays = self.new_stream(), 0
        self.capturing, self.spoilt = None, False

    def new_stream(self, device=None):
        self.streams.add(stream := Stream())
        return stream

    def clear_workspaces(self):
        """As Inductor does, in every version, whenever it captures."""
        for stream in self.streams:
            stream.free_workspace()

    @contextmanager
    def stream(self, stream):
        stream.use_workspace(None)  # Whatever runs eagerly here is taken to call cuBLAS.
        with patch.object(self, "current", stream):
            yield

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        if self.capturing or pool.released:
            raise Fault("a capture within a capture, or into a pool that was released")
        graph.pool, graph.stream = pool, stream
        pool.graphs += 1
        capture = Capture(graph)
        try:
            with patch.multiple(self, current=stream, capturing=graph), capture:
                yield
        finally:
            capture.undo()
        if self.spoilt:
            raise Fault("a graph was destroyed during a capture")


def _as_a_kernel_reads(gain, x, per_sample=band._per_sample):
    """A number is rounded before any arithmetic, as it is in a tensor."""
    return per_sample(gain if isinstance(gain, torch.Tensor) else x.new_full((), gain), x)


def _allocate(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


@contextmanager
def stand_in(version):
    """Gives the CPU graphs, and the routes that a GPU takes. Every kernel is its reference."""
    device = Device(version)
    cuda = {
        "empty_cache": lambda: None,
        "Stream": device.new_stream,
        "Event": partial(Event, device),
        "current_stream": lambda _=None: device.current,
        "stream": device.stream,
        "device": nullcontext,
        "graph": device.graph,
        "CUDAGraph": lambda: Graph(device),
        "graph_pool_handle": Pool,
    }
    with (
        patch.object(cuda_graphs, "cuda", SimpleNamespace(**cuda)),
        patch.object(torch.cuda, "current_stream", cuda["current_stream"]),
        patch.object(torch._C, "_cuda_clearCublasWorkspaces", device.clear_workspaces, create=True),
        patch.object(cuda_graphs, "_DEVICE_TYPE", "cpu"),
        patch.object(cuda_graphs, "_side_streams", {}),
        patch.object(convolution, "onednn_serves", lambda dtype: False),
        patch.object(band, "_per_sample", _as_a_kernel_reads),
        # A real pool sees Inductor's allocator, which passes the dispatcher by.
        patch.object(torch._C._dynamo.guards, "_empty_strided_cpu", _allocate),
        patch.object(group_norm, "_plans", {}),
        dk.use_backend("reference"),
    ):
        yield device
