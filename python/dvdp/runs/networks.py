"""The networks that a run can hold, and the plain description from which each is rebuilt."""

import json
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from dvdp.fusion import fuse
from dvdp.runs.diffusers_unet import UNET_CLASSES, DiffusersUNet, inputs_of
from dvdp.runs.network_changes import first_change, first_hook
from dvdp.runs.pretrained import diffusers_class
from dvdp.unet.config import UNetConfig
from dvdp.unet.network import UNet

PASS_MODEL = "pass one as model= to dvdp.load_run or dvdp.train"
# Settings of a network that sampling does not read.
_TRAINING_ONLY = ("dropout", "sample_size")


def describe_network(model: nn.Module) -> dict[str, Any]:
    """A config if it builds this very network again; else the kind is "custom"."""
    network = model.unet if isinstance(model, DiffusersUNet) else model
    custom = {"kind": "custom", "name": type(network).__qualname__}
    description: dict[str, Any]
    if type(model) is UNet:
        description = {"kind": "unet", "config": asdict(model.config)}
    elif type(model) is DiffusersUNet:
        config = {key: v for key, v in model.unet.config.items() if not key.startswith("_")}
        description = {"kind": "diffusers", "class": type(model.unet).__name__, "config": config}
    else:
        return custom
    with torch.random.fork_rng(devices=[]):
        stock = rebuild_network(description)
    if change := first_change(model, stock):
        return custom | {"change": change}
    if hook := first_hook(model):
        return custom | {"hook": hook}
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    return description | ({"frozen": sorted(frozen)} if frozen else {})


def own_network(description: dict[str, Any]) -> str:
    """Names a network that cannot be rebuilt, for a message."""
    change = description.get("change") or description.get("hook")
    return f"a network of your own, {description['name']}" + (f" with {change}" if change else "")


def class_of(description: dict[str, Any]) -> str:
    """Of a diffusers UNet. Up to format 3 there was only one."""
    if (name := description.get("class", UNET_CLASSES[0])) not in UNET_CLASSES:
        raise ValueError(f"dvdp runs a {' or '.join(UNET_CLASSES)}, not a {name}")
    return str(name)


def rebuild_network(description: dict[str, Any]) -> nn.Module:
    """An untrained network of the described shape."""
    model: nn.Module
    if description["kind"] == "unet":
        model = UNet(UNetConfig(**description["config"]))
    elif description["kind"] == "diffusers":
        kind = diffusers_class(class_of(description))
        model = DiffusersUNet(fuse(kind.from_config(description["config"])))
    else:
        raise ValueError(f"this run has {own_network(description)}: {PASS_MODEL}")
    for name in description.get("frozen", ()):
        model.get_parameter(name).requires_grad_(False)
    return model


def needed_inputs(description: dict[str, Any]) -> dict[str, tuple[int | None, ...]]:
    """The conditioning that a stock network needs, as `inputs_of` gives it."""
    config = description.get("config", {})
    if description["kind"] == "diffusers":
        return inputs_of(config)
    shapes = {
        "embedding": (config.get("embedding_channels"),),
        "hint": (config.get("hint_channels"), None, None),
    }
    return {name: shape for name, shape in shapes.items() if shape[0]}


def check_same_network(stored: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuses a stock network that is known to differ from the one that a run trained."""
    if given["kind"] == "custom":
        return
    if "change" in stored:
        raise ValueError(f"this run has {own_network(stored)}, which the given model lacks")
    trained, found = (json.loads(json.dumps(d.get("config", {}))) for d in (stored, given))
    for name in sorted(trained.keys() & found.keys() - {*_TRAINING_ONLY}):
        if trained[name] != found[name]:
            raise ValueError(
                f"the model does not fit this run: its {name} is {found[name]}, not {trained[name]}"
            )


def adopt_network(model: nn.Module) -> nn.Module:
    """A user's network, wrapped if it is a diffusers UNet so that the run can rebuild it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    kind = type(model)
    is_diffusers = kind.__name__ in UNET_CLASSES and kind.__module__.startswith("diffusers.")
    return DiffusersUNet(model) if is_diffusers else model


def checkpoint_activations(model: nn.Module) -> None:
    if isinstance(model, DiffusersUNet):
        model.unet.enable_gradient_checkpointing()
    elif hasattr(model, "checkpointing"):
        model.checkpointing = True  # type: ignore[assignment]
    else:
        raise ValueError("activation_checkpointing needs a model with a `checkpointing` switch")
