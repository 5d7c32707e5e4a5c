"""The settings of a run, new or resumed, and the checks that need no data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dvdp.common.config import UNET_SETTINGS, TrainConfig
from dvdp.common.extras import import_extra
from dvdp.common.presets import LATENT_PRESETS
from dvdp.common.ranks import Ranks, carried_device
from dvdp.data.image_input import MODES
from dvdp.data.sources import is_path
from dvdp.diffusion.process import Process
from dvdp.runs.checkpoints import Description
from dvdp.runs.fine_tuning import inherited_settings
from dvdp.runs.latents import vae_reduction
from dvdp.runs.new_networks import planned_network, planned_reduction
from dvdp.runs.sources import open_saved
from dvdp.training.data import implied_by_data
from dvdp.training.memory import check_memory
from dvdp.training.step import StepConfig


def new_config(settings: dict[str, Any], data: Any, model: nn.Module | None) -> TrainConfig:
    """The preset under the user's settings, and between them what the data or network implies."""
    given, implied = TrainConfig.from_preset(**settings), {}
    is_built_in = model is None and planned_network(given)["kind"] == "unet"
    if not is_built_in and (idle := settings.keys() & UNET_SETTINGS):
        raise ValueError(f"{min(idle)} shapes the built-in UNet, which this run does not use")
    if given.pretrained:
        saved = open_saved(given.pretrained)
        if model is not None and saved.description.network["kind"] != "custom":
            raise ValueError("give either model or pretrained, not both")
        implied = inherited_settings(saved, given.preset, settings)
        channels, is_latent = saved.description.shape[0], saved.description.config.vae
        if channels in MODES and not is_latent and _has_files(data, given):
            implied["channels"] = channels
    if model is not None:
        implied["conditional"] = getattr(model, "null_label", None) is not None
    implied |= implied_by_data(data, TrainConfig.from_preset(**implied | settings))
    config = TrainConfig.from_preset(**implied | settings)
    if config.preset in LATENT_PRESETS and not (config.vae or config.latents):
        raise ValueError(f"the preset {config.preset} works on latents: give --vae or --latents")
    if is_built_in:
        check_memory(config)
    return replace(config, prediction=config.part(Process).prediction)


def _has_files(data: Any, config: TrainConfig) -> bool:
    """Image files can be read with any number of channels. Arrays have their own."""
    is_array = not is_path(data) or Path(data).suffix.lower() in (".npy", ".npz")
    return not (is_array or config.vae or config.latents)


def resumed_config(stored: Description, settings: dict[str, Any]) -> TrainConfig:
    if "device" not in settings:
        settings = settings | {"device": carried_device(stored.config.device)}
    return stored.config.resumed_with(settings)


def check_settings(config: TrainConfig, ranks: Ranks) -> None:
    """Refuses now what would otherwise fail after the data is read, or at the first preview."""
    config.part(Process).plan(config.sampler, config.sample_steps)
    config.part(StepConfig, precision="fp32")
    if config.wandb:
        import_extra("wandb", "wandb")
    if config.batch_size % (ranks.count * config.accumulation):
        raise ValueError(
            f"batch_size ({config.batch_size}) must be a multiple of the number of ranks "
            f"({ranks.count}) times accumulation ({config.accumulation})"
        )


def check_size(config: TrainConfig, model: nn.Module | None) -> None:
    reduction = planned_reduction(config, model) * vae_reduction(config.vae)
    config.part(Process).check_shape((1, 1, *config.size), reduction)
