"""The one check of whether the fast path computes what the network's own code would."""

import functools
import warnings
import zlib
from collections.abc import Callable
from importlib import resources
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dvdp.unet.blocks import Attention, Block
from dvdp_kernels import runtime
from dvdp_kernels.nn import Conv2d, GroupNorm, Linear

Kind = TypeVar("Kind", bound=type)

# Of network.py and blocks.py. Whoever edits those has their own network run, not the fast path's.
SOURCE_CHECKSUM = 2321176662

_SETTINGS: dict[type, Callable[[Any], Any]] = {
    Conv2d: attrgetter("stride", "padding", "dilation", "groups", "padding_mode"),
    GroupNorm: attrgetter("num_groups", "eps"),
    nn.Embedding: attrgetter("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"),
    nn.Dropout: attrgetter("p"),
    Attention: attrgetter("heads"),
}
_methods: dict[type, dict[str, Any]] = {}


def stock(kind: Kind) -> Kind:
    """Notes a class's methods, so that a later replacement of one is seen."""
    _methods[kind] = {name: value for name, value in vars(kind).items() if callable(value)}
    return kind


for _kind in (*_SETTINGS, Linear, Block, nn.ModuleList):
    stock(_kind)


def _shape(parameter: Any) -> Any:
    return parameter.shape if type(parameter) in (nn.Parameter, Tensor) else type(parameter)


def describe(model: nn.Module) -> list[Any]:
    """Each layer's class and settings, and the shapes of its parameters."""
    found: list[Any] = []
    for layer in model.modules():
        kind = type(layer)
        found.append(kind if kind in _methods and not runtime.is_hooked(layer) else None)
        if kind in _SETTINGS:
            found.append(_SETTINGS[kind](layer))
        if kind in (Conv2d, Linear, GroupNorm, nn.Embedding):
            found += _shape(layer.weight), kind is nn.Embedding or _shape(layer.bias)
    return found


def source_checksum() -> int:
    files = (resources.files("dvdp.unet") / name for name in ("network.py", "blocks.py"))
    return zlib.crc32("".join(file.read_text("utf-8") for file in files).encode())


@functools.cache
def _source_is_stock() -> bool:
    if not (same := source_checksum() == SOURCE_CHECKSUM):
        warnings.warn("the UNet's source was edited, so its layers run one by one", stacklevel=2)
    return same


def applies(model: nn.Module, as_built: list[Any]) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # They fuse for themselves.
        return False
    return (
        type(model) in _methods
        and vars(model).keys().isdisjoint(_methods[type(model)])
        and all(methods.items() <= vars(kind).items() for kind, methods in _methods.items())
        and not runtime.has_global_hooks()
        and _source_is_stock()
        and describe(model) == as_built
    )
