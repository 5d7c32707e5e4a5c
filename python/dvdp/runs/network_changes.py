"""Whether a network is still the one that its config builds."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.fusion import stock_class
from dvdp_kernels import runtime

_SWITCHES = {"training", "checkpointing", "gradient_checkpointing"}
# diffusers' ways to compute the same attention.
_PLAIN_ATTENTION = {
    "AttnProcessor",
    "AttnProcessor2_0",
    "SlicedAttnProcessor",
    "XFormersAttnProcessor",
}


def first_change(model: nn.Module, stock: nn.Module) -> str | None:
    """What loading the weights of `model` into `stock` would not bring back, hooks aside."""
    return next(_changes(model, stock), None)


def first_hook(model: nn.Module) -> str | None:
    """Code that runs with a layer. It may change the result, or only watch."""
    for name, layer in model.named_modules():
        patched = any(callable(getattr(type(layer), key, None)) for key in vars(layer))
        if patched or runtime.has_forward_hooks(layer):
            return f"a hook on {name or 'it'}"
    return None


def _changes(model: nn.Module, stock: nn.Module) -> Iterator[str]:
    ours, theirs = _parts(model), _parts(stock)
    for name in theirs | ours:
        if name not in ours or name not in theirs or _kind(ours[name]) is not _kind(theirs[name]):
            yield f"another {name}"
        elif isinstance(theirs[name], Tensor):
            if ours[name].shape != theirs[name].shape:
                yield f"another shape of {name}"
        else:
            for key, value in vars(theirs[name]).items():
                if key.startswith("_") or key in _SWITCHES:
                    continue
                if not _same(getattr(ours[name], key, None), value):
                    yield f"another {name}.{key}".replace(" .", " ")


def _kind(part: Any) -> type:
    return stock_class(type(part))


def _parts(model: nn.Module) -> dict[str, Any]:
    """Layers and tensors by name. What is tied to another appears once, and so shows as missing."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return dict(model.named_modules()) | {name: t.detach() for name, t in tensors.items()}


def _same(ours: Any, theirs: Any) -> bool:
    if {type(ours).__name__, type(theirs).__name__} <= _PLAIN_ATTENTION:
        return True
    if isinstance(theirs, FunctionType):
        return getattr(ours, "__code__", None) is theirs.__code__
    if isinstance(theirs, Tensor):
        return isinstance(ours, Tensor) and torch.equal(ours.to(theirs), theirs)
    # JSON turns tuples into lists, and a partial is equal to no other.
    if isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return repr(ours) == repr(theirs) or ours == theirs
