"""The networks that a run can hold, and the plain description from which each is rebuilt."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.diffusion.denoiser import reduction_of
from dvdp.diffusion.schedule import TIMESTEPS
from dvdp.diffusion.wrappers import Wrapper
from dvdp.runs.diffusers_configs import training_settings
from dvdp.runs.network_changes import first_change, first_hook
from dvdp.runs.pretrained import diffusers_class, find_config, load_pretrained, reduction_of_config
from dvdp.unet.config import UNetConfig
from dvdp.unet.network import UNet

PASS_MODEL = "pass one as model= to dvdp.load_run or dvdp.train"
# Settings of a network that sampling does not read.
_TRAINING_ONLY = ("dropout", "sample_size")


class DiffusersUNet(nn.Module, Wrapper):
    """A diffusers `UNet2DModel`, called as the process calls a network."""

    wraps = "unet"

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.reduction = reduction_of_config(unet.config)
        embeddings = unet.config.num_class_embeds
        self.null_label = embeddings - 1 if embeddings else None

    def forward(self, u: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.unet(u, t, class_labels=labels, return_dict=False)[0]


def describe_network(model: nn.Module) -> dict[str, Any]:
    """A config if it builds this very network again; else the kind is "custom"."""
    network = model.unet if isinstance(model, DiffusersUNet) else model
    custom = {"kind": "custom", "name": type(network).__qualname__}
    description: dict[str, Any]
    if type(model) is UNet:
        description = {"kind": "unet", "config": asdict(model.config)}
    elif type(model) is DiffusersUNet:
        config = {key: v for key, v in model.unet.config.items() if not key.startswith("_")}
        description = {"kind": "diffusers", "config": config}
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


def rebuild_network(description: dict[str, Any]) -> nn.Module:
    """An untrained network of the described shape."""
    model: nn.Module
    if description["kind"] == "unet":
        model = UNet(UNetConfig(**description["config"]))
    elif description["kind"] == "diffusers":
        model = DiffusersUNet(diffusers_class("UNet2DModel").from_config(description["config"]))
    else:
        raise ValueError(f"this run has {own_network(description)}: {PASS_MODEL}")
    for name in description.get("frozen", ()):
        model.get_parameter(name).requires_grad_(False)
    return model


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
    is_diffusers = kind.__name__ == "UNet2DModel" and kind.__module__.startswith("diffusers.")
    return DiffusersUNet(model) if is_diffusers else model


def planned_reduction(config: TrainConfig, model: nn.Module | None) -> int:
    """The network's reduction, known before the data is read."""
    if model is not None:
        return reduction_of(model)
    if config.pretrained:
        return reduction_of_config(find_config("UNet2DModel", config.pretrained, "unet")[0])
    return 2 ** (len(config.part(UNetConfig, channels=1).multipliers) - 1)


def new_network(config: TrainConfig, channels: int, classes: int) -> nn.Module:
    if config.pretrained is None:
        return UNet(config.part(UNetConfig, channels=channels, classes=classes))
    unet = load_pretrained("UNet2DModel", config.pretrained, "unet")
    times = unet.config.time_embedding_type
    too_few = times == "learned" and unet.config.num_train_timesteps < TIMESTEPS
    if unet.class_embedding is not None or times == "fourier" or too_few:
        raise ValueError(f"{config.pretrained} must be an unconditional model with DDPM timesteps")
    if classes:
        # Zeros leave the pretrained function as it is.
        unet.class_embedding = nn.Embedding(classes + 1, unet.time_embedding.linear_2.out_features)
        nn.init.zeros_(unet.class_embedding.weight)
        unet.register_to_config(num_class_embeds=classes + 1)
    return DiffusersUNet(unet)


def check_network(model: nn.Module, channels: int, classes: int) -> None:
    """Refuses a network that is known not to fit the data."""
    if isinstance(model, UNet):
        takes = gives = model.config.channels
    elif isinstance(model, DiffusersUNet):
        takes, gives = model.unet.config.in_channels, model.unet.config.out_channels
    else:
        return
    if not takes == gives == channels:
        raise ValueError(f"the network maps {takes} channels to {gives}; the data has {channels}")
    if (model.null_label or 0) != classes:
        raise ValueError(f"the network has {model.null_label or 0} classes; the data has {classes}")


def checkpoint_activations(model: nn.Module) -> None:
    if isinstance(model, DiffusersUNet):
        model.unet.enable_gradient_checkpointing()
    elif hasattr(model, "checkpointing"):
        model.checkpointing = True  # type: ignore[assignment]
    else:
        raise ValueError("activation_checkpointing needs a model with a `checkpointing` switch")


def pretrained_settings(source: str) -> dict[str, Any]:
    """The side that a pretrained UNet was trained at, and what it predicts."""
    size = find_config("UNet2DModel", source, "unet")[0].get("sample_size")
    pipeline = Path(source).absolute().parent
    in_pipeline = Path(source).is_dir() and (pipeline / "model_index.json").is_file()
    scheduler: dict[str, Any] = {}
    with suppress(OSError):
        place = str(pipeline) if in_pipeline else source
        scheduler = find_config("DDPMScheduler", place, "scheduler")[0]
    try:
        prediction, same_betas = training_settings(scheduler)
    except ValueError as error:
        raise ValueError(f"cannot fine-tune {source}: {error}") from error
    if not same_betas:
        say(f"{source} was trained with another noise schedule, and will need longer to adapt")
    return {"size": size, "prediction": prediction}
