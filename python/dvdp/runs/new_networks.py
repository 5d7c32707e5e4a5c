"""The network that a new run starts from, and whether it fits the data."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from dvdp.common.config import TrainConfig
from dvdp.diffusion.denoiser import reduction_of
from dvdp.diffusion.wrappers import layers_of
from dvdp.runs import fine_tuning
from dvdp.runs.diffusers_unet import DiffusersUNet, inputs_of
from dvdp.runs.networks import PASS_MODEL, needed_inputs, own_network
from dvdp.runs.pretrained import reduction_of_config
from dvdp.runs.sources import open_saved
from dvdp.unet.config import UNetConfig
from dvdp.unet.network import UNet

Shapes = Mapping[str, Sequence[int]]  # of each kind of conditioning, for one image
_BUILT_IN_INPUTS = ("embedding", "hint")


def planned_network(config: TrainConfig) -> dict[str, Any]:
    """The description of the network that `config` starts from, before the data is read."""
    if not config.pretrained:
        return {"kind": "unet"}
    network = open_saved(config.pretrained).description.network
    if network["kind"] == "custom":
        raise ValueError(f"{config.pretrained} has {own_network(network)}: {PASS_MODEL}")
    return network


def planned_reduction(config: TrainConfig, model: nn.Module | None) -> int:
    if model is not None:
        return reduction_of(model)
    if (network := planned_network(config))["kind"] == "diffusers":
        return reduction_of_config(network["config"])
    return 2 ** (len(config.part(UNetConfig, channels=1).multipliers) - 1)


def network_inputs(config: TrainConfig, model: nn.Module | None) -> tuple[str, ...]:
    """The names under which a new run's network can take conditioning."""
    if model is not None:
        return _inputs_of_model(model)
    if (network := planned_network(config))["kind"] == "unet":
        return _BUILT_IN_INPUTS
    return tuple(needed_inputs(network) | {"hint": ()})


def _inputs_of_model(model: nn.Module) -> tuple[str, ...]:
    if isinstance(model, DiffusersUNet):
        return tuple(inputs_of(model.unet.config))
    if isinstance(model, UNet):
        return tuple(name for name in _BUILT_IN_INPUTS if getattr(model.config, f"{name}_channels"))
    named = [p.name for p in _parameters(model) if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return tuple(name for name in named[2:] if name != "labels")


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    network: Any = layers_of(model)[-1]
    return list(inspect.signature(network.forward).parameters.values())


def new_network(
    config: TrainConfig,
    channels: int,
    classes: Sequence[str] = (),
    shapes: Shapes | None = None,
    given: nn.Module | None = None,
) -> nn.Module:
    """`given`, or else one for this data. Either gets the `pretrained` weights, if any."""
    widths = {name: shape[0] if shape else 1 for name, shape in (shapes or {}).items()}
    saved = open_saved(config.pretrained) if config.pretrained else None
    if saved and saved.description.network["kind"] == "diffusers":
        adapted = fine_tuning.adapted_diffusers_unet(saved, classes, widths.get("hint", 0))
        fine_tuning.report(saved, config, classes, 1)
        return adapted
    if (model := given) is None:
        inputs = {f"{name}_channels": widths.get(name, 0) for name in _BUILT_IN_INPUTS}
        model = UNet(config.part(UNetConfig, channels=channels, classes=len(classes), **inputs))
    if saved:
        fine_tuning.report(saved, config, classes, fine_tuning.take_over(saved, model, classes))
    return model


def check_network(model: nn.Module, channels: int, classes: int) -> None:
    """Refuses a network that is known not to fit the images."""
    if isinstance(model, UNet):
        takes = gives = model.config.channels
    elif isinstance(model, DiffusersUNet):
        takes, gives = model.unet.config.in_channels, model.unet.config.out_channels
    else:
        return
    if not takes >= gives == channels:
        raise ValueError(f"the network maps {takes} channels to {gives}; the data has {channels}")
    if (model.null_label or 0) != classes:
        raise ValueError(f"the network has {model.null_label or 0} classes; the data has {classes}")


def check_conditioning(model: nn.Module, description: dict[str, Any], shapes: Shapes) -> None:
    """Refuses conditioning that the network cannot take, and a lack of what it needs."""
    takes = _inputs_of_model(model)
    named = {p.name for p in _parameters(model)} if isinstance(model, DiffusersUNet) else set()
    extra = shapes.keys() - {*takes, *named}
    if extra and all(p.kind != p.VAR_KEYWORD for p in _parameters(model)):
        known = ", ".join(takes) or "no conditioning"
        raise ValueError(f"the network cannot take {min(extra)}; it takes {known}: see --condition")
    for name, wanted in needed_inputs(description).items():
        if name not in shapes:
            raise ValueError(f"the network needs {name}: give --condition or --text-encoder")
        found = tuple(shapes[name])
        sides = zip(wanted, found, strict=False)
        if len(found) != len(wanted) or any(own not in (None, side) for own, side in sides):
            expected = "×".join(str(side or "any") for side in wanted)
            raise ValueError(f"the network needs {name} of shape {expected}; the data's is {found}")
