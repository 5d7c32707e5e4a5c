"""The networks that a run can hold, and the plain description from which each is rebuilt."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from dvdp.config import TrainConfig
from dvdp.denoiser import reduction_of
from dvdp.pretrained import diffusers_class, find_config, load_pretrained, reduction_of_config
from dvdp.progress import say
from dvdp.unet import UNet, UNetConfig
from dvdp.wrappers import Wrapper

_DDPM_SCHEDULE = {
    "beta_schedule": "linear",
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "num_train_timesteps": 1000,
}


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
    if type(model) is UNet:
        return {"kind": "unet", "config": asdict(model.config)}
    if isinstance(model, DiffusersUNet):
        config = {key: v for key, v in model.unet.config.items() if not key.startswith("_")}
        return {"kind": "diffusers", "config": config}
    return {"kind": "custom", "name": type(model).__qualname__}


def rebuild_network(description: dict[str, Any]) -> nn.Module:
    """An untrained network of the described shape."""
    if description["kind"] == "unet":
        return UNet(UNetConfig(**description["config"]))
    if description["kind"] == "diffusers":
        return DiffusersUNet(diffusers_class("UNet2DModel").from_config(description["config"]))
    raise ValueError(
        f"this run has a network of your own, {description['name']}: "
        "pass one as model= to dvdp.load_run or dvdp.train"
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
    if unet.class_embedding is not None or unet.config.time_embedding_type == "fourier":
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
    scheduler: dict[str, Any] = {}
    with suppress(OSError):
        scheduler = find_config("DDPMScheduler", source, "scheduler")[0]
    if any(scheduler.get(key, value) != value for key, value in _DDPM_SCHEDULE.items()):
        say(f"{source} was trained with another noise schedule, and will need longer to adapt")
    prediction = "v" if scheduler.get("prediction_type") == "v_prediction" else "eps"
    return {"size": size, "prediction": prediction}
