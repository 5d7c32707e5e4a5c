"""Sets up a run, new or resumed, and trains it."""

import signal
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn

import dvdp_kernels as dk
from dvdp.common.config import TrainConfig, read_toml
from dvdp.common.extras import import_extra
from dvdp.common.progress import say
from dvdp.common.ranks import Ranks, carried_device, join_ranks
from dvdp.data.sources import is_path
from dvdp.diffusion.process import Process
from dvdp.runs.checkpoints import Checkpoint, Description
from dvdp.runs.folder import RunFolder
from dvdp.runs.latents import vae_reduction
from dvdp.runs.networks import (
    adopt_network,
    check_network,
    check_same_network,
    describe_network,
    new_network,
    planned_reduction,
    pretrained_settings,
    rebuild_network,
)
from dvdp.runs.run import Run, check_rebuilt, load_run
from dvdp.training.batches import Stream, seed_torch
from dvdp.training.data import data_facts, implied_by_data, prepare_data
from dvdp.training.divergence import LossWatch
from dvdp.training.log import read_log
from dvdp.training.loop import TrainingLoop
from dvdp.training.memory import check_memory
from dvdp.training.step import StepConfig

_UNET_SETTINGS = {"width", "multipliers", "blocks", "attention_levels", "head_channels", "dropout"}
# Like new data, these change the level that a healthy loss has.
_TASK_SETTINGS = ("flip", "crop", "resize", "dropout", "label_dropout")
_FINE_TUNING_LR = 5e-5


def train(
    data: Any,
    out: str | PathLike[str],
    *,
    config: str | PathLike[str] | None = None,
    model: nn.Module | None = None,
    resume: bool = False,
    new_data: bool = False,
    **settings: Any,
) -> Run:
    """Trains on `data`, keeps the run in the folder `out`, and returns its averaged model.

    `data` is a folder, a .zip, .npy or .npz file, an array or a Dataset. `settings` are those of
    `TrainConfig`, and override the TOML file `config`, which overrides the `preset`. `model` is
    trained in place of the preset's UNet. `resume` continues the run in `out` if there is one, and
    `new_data` lets it go on with other images. docs/training.md has the details.
    """
    folder, settings = RunFolder(out), (read_toml(config) if config else {}) | settings
    model = None if model is None else adopt_network(model)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stored = folder.read_description() if resume else None
        chosen = _resumed_config(stored, settings) if stored else new_config(settings, data, model)
        ranks = stack.enter_context(join_ranks(chosen.device))
        if ranks.device.type == "cuda":
            stack.enter_context(torch.random.fork_rng(devices=[ranks.device]))
        _check_settings(chosen, ranks)
        if stored is None:
            _check_size(chosen, model)
        if model is None and not (chosen.pretrained or chosen.vae) and ranks.device.type == "cpu":
            check_memory(chosen, chosen.batch_size // (ranks.count * chosen.accumulation))
        checkpoint = ranks.from_leader(lambda: _claim(folder, stored, chosen, data, stack))
        if stored and checkpoint:  # What counts is the data that these weights have seen.
            stored = replace(stored, data=checkpoint.description.data)
        if checkpoint and checkpoint.step >= chosen.steps:
            say(f"{folder.path} is at step {checkpoint.step} already; raise --steps to go on")
            return load_run(folder.path, device=ranks.device, model=model)

        seed_torch(chosen.seed, Stream.WEIGHTS)
        prepared = prepare_data(data, chosen, folder, ranks, stored, new_data)
        images, vae, judge = prepared.images, prepared.vae, prepared.judge
        seed_torch(chosen.seed, Stream.WEIGHTS)
        rebuilt = model is None
        if model is None and stored and (checkpoint or stored.network["kind"] == "custom"):
            model = _rebuilt(stored, chosen)
        elif model is None:
            model = new_network(chosen, images.shape[0], len(images.classes))
        check_network(model, images.shape[0], len(images.classes))

        description = Description(
            chosen, describe_network(model), images.shape, images.classes, data_facts(data, images)
        )
        if checkpoint:
            continued = partial(_continued, checkpoint, description, folder, new_data)
            checkpoint = ranks.from_leader(continued)
            check_rebuilt(checkpoint, model) if rebuilt else checkpoint.check_fits(model)
        loop = TrainingLoop(folder, description, model, vae, ranks, checkpoint, judge)
        if stored is None:
            ranks.from_leader(lambda: folder.write_description(description))
        _announce(loop, model)
        stop_signal = loop.run(images)
        more = "" if loop.step == chosen.steps else "; continue with --resume"
        say(f"saved step {loop.step} in {folder.path}{more}")
    if stop_signal:
        signal.raise_signal(stop_signal)  # Now it may do what it would have done.
    return load_run(folder.path, device=ranks.device, model=loop.spare_model)


def new_config(settings: dict[str, Any], data: Any, model: nn.Module | None) -> TrainConfig:
    """The preset under the user's settings, and between them what the data or network implies."""
    given, implied = TrainConfig.from_preset(**settings), {}
    if model is not None and given.pretrained:
        raise ValueError("give either model or pretrained, not both")
    if (model is not None or given.pretrained) and (idle := _UNET_SETTINGS & settings.keys()):
        raise ValueError(f"{min(idle)} shapes the built-in UNet, which this run does not use")
    if given.pretrained:
        trained = pretrained_settings(given.pretrained)
        implied["prediction"] = trained["prediction"]
        if given.preset == "tiny":
            implied["lr"] = _FINE_TUNING_LR
            if trained["size"]:
                sides = TrainConfig(size=trained["size"]).size
                implied["size"] = [side * vae_reduction(given.vae) for side in sides]
    if model is not None and getattr(model, "null_label", None) is None:
        implied["conditional"] = False
    elif model is not None:
        implied["conditional"] = True
    implied |= implied_by_data(data, given)
    config = TrainConfig.from_preset(**implied | settings)
    if model is None and not config.pretrained:
        check_memory(config)
    return config


def _resumed_config(stored: Description, settings: dict[str, Any]) -> TrainConfig:
    if "device" not in settings:
        settings = settings | {"device": carried_device(stored.config.device)}
    return stored.config.resumed_with(settings)


def _check_settings(config: TrainConfig, ranks: Ranks) -> None:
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


def _check_size(config: TrainConfig, model: nn.Module | None) -> None:
    reduction = planned_reduction(config, model) * vae_reduction(config.vae)
    config.part(Process).check_shape((1, 1, *config.size), reduction)


def _claim(
    folder: RunFolder, stored: Description | None, config: TrainConfig, data: Any, stack: ExitStack
) -> Checkpoint | None:
    if stored is None:
        folder.check_unused()
        sources: list[Any] = [data, config.eval_data]
        for source in sources:
            if is_path(source):
                folder.check_apart_from(source)
    stack.enter_context(folder.claim())
    if stored:
        return folder.checkpoint_to_resume(stored)
    if config.vae:  # That of a start that never saved must not come to describe another VAE.
        folder.description.unlink(missing_ok=True)
    return None


def _continued(
    checkpoint: Checkpoint, description: Description, folder: RunFolder, new_data: bool
) -> Checkpoint:
    """The checkpoint as it applies to the run that goes on from it."""
    if conflict := description.conflict(checkpoint.description):
        raise ValueError(f"this run cannot go on from {checkpoint.path}: {conflict}")
    check_same_network(checkpoint.description.network, description.network)
    old, new = checkpoint.description.config, description.config
    other_task = new_data or any(
        getattr(old, name) != getattr(new, name) for name in _TASK_SETTINGS
    )
    if other_task and checkpoint.rose_after is None:
        return replace(checkpoint, loss_watch=None)
    if checkpoint.loss_watch is None:
        rows, stages = read_log(folder.metrics, checkpoint.step), len(old.turning_points) + 1
        watch = LossWatch.from_log(stages, checkpoint.step, rows, old.batch_size)
        return replace(checkpoint, loss_watch=watch.state())
    return checkpoint


def _rebuilt(stored: Description, config: TrainConfig) -> nn.Module:
    network = stored.network
    if network["kind"] == "unet" and config.dropout != stored.config.dropout:
        network = network | {"config": network["config"] | {"dropout": config.dropout}}
    return rebuild_network(network)


def _announce(loop: TrainingLoop, model: nn.Module) -> None:
    description, ranks = loop.description, loop.ranks
    classes, kind = description.classes, "latents" if loop.config.vae else "images"
    count = f"{description.data['count']:,}" if description.data["count"] else "a stream of"
    names = ", ".join(classes[:5]) + (", ..." if classes[5:] else "")
    say(
        f"data: {count} {kind} of {'×'.join(map(str, description.shape))}, "
        + (f"{len(classes)} classes ({names})" if classes else "no classes")
    )
    say(
        f"model: {sum(p.numel() for p in model.parameters()) / 1e6:.2f}M parameters, "
        f"turning points {list(loop.process.turning_points)}, {loop.precision} on "
        f"{ranks.count} × {ranks.device.type}, backend {dk.backend_for(ranks.device)}"
    )
    if loop.config.eval_data and not loop.config.eval_every:
        say("no evaluation: --eval-data needs --eval-every")
    if loop.step:
        say(f"resuming from step {loop.step}")
