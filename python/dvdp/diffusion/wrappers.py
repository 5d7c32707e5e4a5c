"""Finds the network inside the wrappers that leave it the same network."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from dvdp_kernels import runtime

Model = Callable[..., Any]


class Wrapper:
    """One of ours. `wraps` names the attribute that holds its network."""

    wraps: str


class Prepared:
    """A network whose trainer has checked the images and dropped the labels already."""

    def __init__(self, network: Model) -> None:
        self.network = network

    def __call__(self, *arguments: Any, **conditioning: Any) -> Any:
        return self.network(*arguments, **conditioning)


def layers_of(model: Model) -> list[Model]:
    """`model`, what it wraps, and so on down to the network itself."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        inner = model.module
    elif isinstance(model, partial):
        inner = model.func
    elif isinstance(model, Wrapper):
        inner = getattr(model, model.wraps)
    else:
        inner = runtime.uncompiled(model)
    return [model] if inner is None or inner is model else [model, *layers_of(inner)]


def null_label_of(model: Model) -> int | None:
    for layer in layers_of(model):
        if (label := getattr(layer, "null_label", None)) is not None:
            return label  # type: ignore[no-any-return]
    return None
