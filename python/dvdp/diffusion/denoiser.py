"""What we ask of a network: any callable `model(u, t, **conditioning)`."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dvdp.diffusion.wrappers import Model, Prepared, layers_of
from dvdp.fusion import graph_key

# How many callers hold each layer out of its training mode.
_evaluators: Counter[nn.Module] = Counter()
_evaluators_lock = threading.Lock()


class Snapshot(Protocol):
    """A model's weights, prepared for sampling. It must not refer to the model."""

    def refresh(self) -> None:
        """Takes the model's present values, and keeps its own addresses."""


class FastPath(Protocol):
    """What a model's method `fast_path` may return, for as long as it computes the same function.

    It stands for `model(u, t, **conditioning)`, and may be replayed as a CUDA graph.
    """

    conditioning: Collection[str]  # the names of the tensors that it takes

    def snapshot(self) -> Any:
        """A `Snapshot`, in the dtype that autocast or else the weights give."""

    def for_sampling(
        self, snapshot: Any, times: Tensor, given: Collection[str]
    ) -> tuple[Model, Tensor]:
        """A network for the `given` conditioning, and the row that it takes for each of `times`."""

    def lay_out(self) -> None:
        """Gives the parameters the strides that training is fastest with."""

    def reads_float32(self, dtype: torch.dtype) -> bool:
        """Whether it computes in `dtype` from float32 weights, and writes to `places`."""

    def for_training(
        self, dtype: torch.dtype, stand_ins: dict[Tensor, Tensor], places: dict[Tensor, Tensor]
    ) -> Model:
        """It reads each parameter's stand-in, and may write a gradient to that tensor's place."""


def fast_path_of(model: Model) -> FastPath | None:
    # By its class, since a wrapper may pass on every attribute that it lacks.
    return model.fast_path() if hasattr(type(model), "fast_path") else None  # type: ignore[attr-defined]


def graph_key_of(model: Model) -> tuple[Any, ...] | None:
    """A graph of the model holds while this stays equal. With None, it may not be captured.

    A model offers that by a method `graph_key`, or by having been fused.
    """
    key = None
    if hasattr(type(model), "graph_key"):
        key = model.graph_key()  # type: ignore[attr-defined]
    elif isinstance(model, nn.Module) and len(layers_of(model)) == 1:
        key = graph_key(model)
    return None if key is None else (type(model), key, addresses_of(model))


def addresses_of(model: Model) -> tuple[Any, ...]:
    """What a graph has noted of the weights and buffers that it reads in place."""
    layers = (layer for layer in layers_of(model) if isinstance(layer, nn.Module))
    network = next(layers, nn.Module())
    tensors = chain(network.parameters(), network.buffers())
    return tuple((id(t), t.data_ptr(), t.dtype, t.stride()) for t in tensors)


def first_weight(model: Model) -> Tensor | None:
    """The parameter that gives a model's device and dtype; a plain function has none."""
    if isinstance(model, Prepared):
        model = model.network
    if isinstance(model, nn.Module):
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.itemsize > 1:  # fp8 only stores
                return parameter
    return None


def device_of(model: Model, weight: Tensor) -> torch.device:
    """Offloaded by accelerate, the weights are on no device, and its hooks know where they run."""
    for layer in model.modules() if weight.is_meta and isinstance(model, nn.Module) else ():
        hook = getattr(layer, "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook]):
            if (device := getattr(part, "execution_device", None)) is not None:
                return torch.device(device)
    return weight.device


def reduction_of(model: Model) -> int:
    """The factor by which a model shrinks its input, as far as it tells us."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    reduction = getattr(model, "reduction", None)
    if isinstance(reduction, int):
        return reduction
    # The UNets of diffusers and guided-diffusion halve the sides after every level but the last.
    levels = getattr(getattr(model, "config", None), "block_out_channels", None)
    levels = levels or getattr(model, "channel_mult", None)
    return 2 ** (len(levels) - 1) if levels else 1


def predict(model: Model, u: Tensor, timesteps: Tensor, conditioning: dict[str, Any]) -> Tensor:
    """Call a model in its own dtype, and check what it returns."""
    weight = first_weight(model)
    output = model(u if weight is None else u.to(weight.dtype), timesteps, **conditioning)
    if not isinstance(output, Tensor):
        output = getattr(output, "sample", output)  # diffusers' models wrap their result
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, got {type(output).__name__}")
    if output.shape != u.shape:
        raise ValueError(
            f"the model returned shape {tuple(output.shape)} for an input of shape "
            f"{tuple(u.shape)}: it must keep every stage's size, and not learn its variance"
        )
    return output


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Turn off dropout and batch statistics, until the last of any threads that do so ends."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    with _evaluators_lock:
        held = [layer for layer in layers if layer.training or layer in _evaluators]
        _evaluators.update(held)
        for layer in held:
            layer.training = False
    try:
        yield
    finally:
        with _evaluators_lock:
            _evaluators.subtract(held)
            for layer in held:
                if not _evaluators[layer]:
                    del _evaluators[layer]
                    layer.training = True


def take_rows(value: Any, rows: Tensor, batch: int) -> Any:
    """The conditioning of the samples `rows`. What has no entry per sample is shared by all."""
    if isinstance(value, Tensor):
        return value[rows.to(value.device)] if value.shape[:1] == (batch,) else value
    if isinstance(value, dict):
        return {name: take_rows(item, rows, batch) for name, item in value.items()}
    if isinstance(value, list) and len(value) == batch:
        return [value[row] for row in rows.tolist()]
    return value
