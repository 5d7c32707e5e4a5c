"""Whether torch expects to see or to transform each op, so that no kernel may be called bare."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """By a compiler, a tracer or a dispatch mode."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def backward_is_transformed(*grads: Tensor | None) -> bool:
    """Whether the backward pass that got these is differentiated or batched in its turn."""
    return (
        torch.is_grad_enabled()
        or _are_functorch_transforms_active()
        or any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grads)
    )
