"""Every private API of torch that we use. Where one is missing, we take the slow and safe route."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.jit import is_tracing

PLAIN_TYPES = (Tensor, nn.Parameter, type(None))


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)
_in_torch_func = _find("_C._are_functorch_transforms_active", lambda: True)
_is_tracing = _find("_C._is_tracing", is_tracing)  # The public one costs a small op time.
_current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
# `is_grads_batched` hands over tensors that only the dispatcher understands.
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor", lambda grad: True)
below_autograd = _find("_C._AutoDispatchBelowAutograd")
current_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def is_observed() -> bool:
    """Whether a compiler, a tracer or a dispatch mode expects to see each op."""
    return is_compiling() or _dispatch_modes() > 0 or _is_tracing()


def is_exporting() -> bool:
    # In some releases the public function answers yes to torch.compile too.
    return getattr(torch.compiler, "_is_exporting_flag", True) or is_tracing()


def is_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_transformed() -> bool:
    return _in_torch_func() or getattr(forward_ad, "_current_level", 0) >= 0


def backward_is_transformed(*grads: Tensor | None) -> bool:
    """Whether the backward pass that got these is differentiated or batched in its turn."""
    for grad in grads:
        if grad is not None and is_batched_gradient(grad):
            return True
    return torch.is_grad_enabled() or _in_torch_func()


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves `torch.func` alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def has_forward_hooks(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(own.get("_forward_hooks", True) or own.get("_forward_pre_hooks", True))


def is_hooked(module: nn.Module) -> bool:
    """By forward or backward hooks, or by a `forward` of the instance's own."""
    own = module.__dict__
    backward = own.get("_backward_hooks", True) or own.get("_backward_pre_hooks", True)
    return bool(backward) or "forward" in own or has_forward_hooks(module)


def has_global_hooks() -> bool:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks", True) for kind in kinds)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, f"_{k}_hooks", True) for k in ("backward", "post_accumulate_grad"))


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def stop_workers(batches: Any) -> None:
    """Of a `DataLoader`'s iterator, without waiting for it to be collected."""
    getattr(batches, "_shutdown_workers", lambda: None)()


def assert_on_device(holds: Tensor, message: str) -> None:
    """Raises without waiting for a GPU."""
    if hasattr(torch, "_assert_async"):
        torch._assert_async(holds, message)
    elif not holds:
        raise RuntimeError(message)


def can_clear_cublas_workspaces() -> bool:
    return hasattr(torch._C, "_cuda_clearCublasWorkspaces")


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def channels_last(x: Tensor) -> Tensor:
    """`x` as it is under `vmap`, which knows no memory formats."""
    return x if _in_torch_func() else x.to(memory_format=torch.channels_last)


def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor], *, add: bool = False) -> None:
    """One kernel serves all pairs of one kind, but only if each has its target's strides."""
    name, batches = "add_" if add else "copy_", dict[Any, list[tuple[Tensor, Tensor]]]()
    for to, of in zip(targets, sources, strict=True):
        batches.setdefault((to.dtype, of.dtype, to.stride() == of.stride()), []).append((to, of))
    run = _find(f"_foreach_{name}", lambda *lists: list(map(getattr(Tensor, name), *lists)))
    for pairs in batches.values():
        run(*zip(*pairs, strict=True))


def allocator(like: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """The allocators of Inductor's generated code skip the dispatcher, and take half the time."""
    metadata, index = (tuple(like.shape), like.stride(), like.dtype), device.index
    public = partial(torch.empty_strided, *metadata[:2], dtype=like.dtype, device=device)
    if (private := _find(f"_C._dynamo.guards._empty_strided_{device.type}")) is None:
        return public
    quick = partial(private, *metadata)
    return (
        quick if device.type == "cpu" else lambda: (quick if _current_gpu() == index else public)()
    )


def repeatable_conv_transpose(x: Tensor, weight: Tensor) -> Tensor:
    """At stride 2 and padding 1. Some of cuDNN's would add in any order."""
    cudnn: Any = torch.backends.cudnn
    if not hasattr(torch, "_convolution"):
        with cudnn.flags(enabled=False):
            return torch.conv_transpose2d(x, weight, None, 2, 1)
    flags = (cudnn.benchmark, True, cudnn.enabled, cudnn.conv.fp32_precision == "tf32")
    return torch._convolution(x, weight, None, (2, 2), (1, 1), (1, 1), True, (0, 0), 1, *flags)


def onednn_ops(kind: str) -> tuple[Any, Any]:
    """The op that packs this kind of layer's weight, and the op that applies it."""
    return _find(f"ops.mkldnn._reorder_{kind}_weight"), _find(
        f"ops.mkldnn._{kind}_pointwise.default"
    )


def onednn_has_bfloat16() -> bool:
    return bool(_find("ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)())
