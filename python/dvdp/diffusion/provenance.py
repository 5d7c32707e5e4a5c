"""What a network is known to have been trained with, so that it is sampled the same way.

A record is an attribute of the module, outside its state dict. It lapses when the weights may have
come from elsewhere, since a false refusal is as bad as a missed one.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dvdp.diffusion.wrappers import Model, layers_of
from dvdp_kernels import runtime

if TYPE_CHECKING:
    from dvdp.diffusion.process import Process

# The least and the greatest value of a batch. They are tensors until someone may wait for a GPU.
Extremes = list[Tensor | float]

PIXELS: Extremes = [-1.0, 1.0]
LATENTS: Extremes = [-math.inf, math.inf]
_PIXEL_PEAK = 1.1  # leaves room for dequantisation
_UNSIGNED_PEAK, _SIGNED_PEAK = 10, 200


def measure(images: Tensor, *, may_wait: bool = False) -> Extremes | None:
    """The extremes of a batch, checked at once if they can be read. Tracers are not shown this."""
    if images.dtype == torch.uint8:
        return PIXELS
    compiling = torch.compiler.is_compiling()
    if compiling:
        hidden = runtime.is_exporting()
    else:
        capturing = images.is_cuda and torch.cuda.is_current_stream_capturing()
        hidden = capturing or runtime.is_observed() or images.is_meta
    if hidden or runtime.is_transformed():
        return None
    extremes: Extremes = [*images.detach().aminmax()]
    if not compiling and (images.is_cpu or may_wait):
        are_pixels(extremes)
    return extremes


def _read(extremes: Extremes | None) -> list[float] | None:
    if extremes is not None:
        # Compiled with CUDA graphs, a result is valid only until the next graph runs.
        with suppress(RuntimeError):
            extremes[:] = values = [float(value) for value in extremes]
            return values
    return None


def are_pixels(extremes: Extremes | None) -> bool | None:
    """Whether they lie in [-1, 1], if known. What is neither pixels nor latents is refused."""
    if (values := _read(extremes)) is None:
        return None
    low, high = values
    peak = max(-low, high)
    # Latents have both signs, and long tails.
    if (_UNSIGNED_PEAK if low >= 0 else _SIGNED_PEAK) < peak < math.inf:
        raise ValueError(
            f"the images have values from {low:.4g} to {high:.4g}: scale pixels to "
            "[-1, 1], as images / 127.5 - 1 does for bytes, and latents to about unit variance"
        )
    return not peak > _PIXEL_PEAK


@dataclass(frozen=True)
class Training:
    """`weights` ties a finished training to its result. Without them it is still going on."""

    process: "Process | None"
    extremes: Extremes | None
    weights: tuple[float, ...] | None = None
    null_label_untrained: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # We do not see what becomes of a copy, such as an EMA, of a network in training.
        process = None if self.weights is None else self.process
        return Training, (process, _read(self.extremes), self.weights, self.null_label_untrained)


def record(model: Model, training: Training) -> None:
    network = layers_of(model)[-1]
    if not isinstance(network, nn.Module):
        return
    if not torch.compiler.is_compiling() and "_dvdp_training" not in vars(network):
        nn.Module.register_load_state_dict_post_hook(network, _lapse)
    network._dvdp_training = training  # type: ignore[assignment]


def record_finished(
    model: nn.Module, process: "Process", *, pixels: bool, null_label_untrained: bool = False
) -> None:
    weights = tuple(float(value) for value in _first_values(model))
    record(model, Training(process, PIXELS if pixels else LATENTS, weights, null_label_untrained))


def training_of(model: Model) -> Training:
    return getattr(layers_of(model)[-1], "_dvdp_training", Training(None, None))


def still_holds(model: Model) -> bool:
    """Whether the record describes the present weights. Ask last: it may wait for a GPU."""
    training = training_of(model)
    if training.weights is None:
        return training.process is not None
    values = _first_values(layers_of(model)[-1])
    # Each is compared in its own dtype, since a cast leaves it the same network.
    return len(values) == len(training.weights) and all(map(torch.eq, values, training.weights))


def lacks_null_label(model: Model) -> bool:
    return training_of(model).null_label_untrained and still_holds(model)


def _first_values(network: Any) -> list[Tensor]:
    """One value of each parameter, which any further training changes."""
    readable = (p for p in network.parameters() if type(p) is nn.Parameter and not p.is_meta)
    return [p.detach()[(0,) * p.dim()] for p in readable if p.numel()]


def _lapse(network: Any, incompatible_keys: object) -> None:
    if network._dvdp_training.weights is None:
        network._dvdp_training = replace(network._dvdp_training, process=None)
