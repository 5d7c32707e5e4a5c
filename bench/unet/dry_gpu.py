"""Runs the code that a GPU would, on a CPU and without the arithmetic, and counts its launches.

A launch is one op of torch that makes or changes values, or one of our kernels. cuDNN and cuBLAS
may use several kernels for one op. Values are never computed, so large tensors cost nothing.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.unet.fast import twin
from dvdp_kernels.ops import convolution, fused_conv
from dvdp_kernels.ops.band import dispatch as band
from dvdp_kernels.ops.band import triton as band_kernel
from dvdp_kernels.runtime import backends, torch_private
from graph_stand_in import TORCH_VERSIONS, stand_in
from offline_compiler import compile_instead_of_launching

aten = torch.ops.aten
_FREE = (aten._unsafe_view, aten.lift_fresh, aten.set_, aten.promote_types)


class DryGPU(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[str] = []  # outside graphs
        self.replayed: list[list[str]] = []
        self.compilations: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        on_host = name == "add" and (args[0].dtype, args[0].shape) == (torch.int64, (2,))  # a key
        if op.is_view or op.overloadpacket in _FREE or "empty" in name or on_host:
            return op(*args, **kwargs)
        if name == "convolution" and not args[0].is_contiguous(memory_format=torch.channels_last):
            self.launches.append("the copy that cuDNN needs")
        self.launches.append(name)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        shapes = tree_map_only(Tensor, lambda t: _like(t, "meta"), args)
        results = op(*shapes, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if name == "convolution":  # Its shape function knows no cuDNN.
            results = torch.empty_like(results, memory_format=torch.channels_last)
        return tree_map_only(Tensor, lambda t: _like(t, "cpu"), results)

    @contextmanager
    def capture(self, graph: Any, *_: Any, **__: Any) -> Iterator[None]:
        captured: list[str] = []
        graph.replay = lambda: self.replayed.append(captured)
        with patch.object(self, "launches", captured):
            yield

    def launch_triton(self, *, key: Any, fn: Any, **_: Any) -> bool:
        """Triton's hook before a compilation, which it then leaves out, with the launch."""
        self.launches.append(fn.name)
        self.compilations.add(f"{fn.name} {key}")
        return True

    def prepare_band(self, form: Any, *_: Any) -> Any:
        """As in the CUDA extension, which needs no compiler."""
        return lambda *call: self.launches.append(form[0]) or band.empty_results(form, *call)


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _attend(qkv: Tensor) -> Tensor:
    """Without the detours that half precision takes on a CPU."""
    parts = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


@contextmanager
def dry_gpu(fused: bool = False) -> Iterator[DryGPU]:
    """With `fused`, an sm_90 GPU under DVDP_FUSED_CONV=1."""
    gpu, depth = DryGPU(), torch_private._dispatch_modes
    compile_instead_of_launching(90)
    with ExitStack() as stack:
        stack.enter_context(stand_in(TORCH_VERSIONS[-1]))
        for owner, name, value in (
            (cuda_graphs.cuda, "graph", gpu.capture),
            (cuda_graphs.cuda, "CUDAGraph", SimpleNamespace),
            (backends, "_probe", lambda name: ("cpu",)),
            (triton.knobs.runtime, "jit_cache_hook", gpu.launch_triton),
            (band_kernel, "prepare", gpu.prepare_band),
            (band, "_runners", {}),
            (convolution, "kernel_for", lambda dtype: None),
            (twin, "attend", _attend),
            (fused_conv, "serves", lambda device, dtype: fused),
            (fused_conv.reference, "convolve", lambda *_: gpu.launches.append("fused_conv")),
            (torch_private, "_dispatch_modes", lambda: depth() - 1),  # Our ops do not see this one.
        ):
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(dk.use_backend("triton"))
        yield stack.enter_context(gpu)
