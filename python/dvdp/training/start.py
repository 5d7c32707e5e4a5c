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
from dvdp.common.progress import say
from dvdp.common.ranks import join_ranks
from dvdp.data.sources import is_path
from dvdp.runs.checkpoints import Checkpoint, Description
from dvdp.runs.folder import RunFolder
from dvdp.runs.networks import adopt_network, check_same_network, describe_network, rebuild_network
from dvdp.runs.new_networks import (
    check_conditioning,
    check_network,
    network_inputs,
    new_network,
)
from dvdp.runs.run import Run, check_input_names, load_run
from dvdp.runs.saved import check_rebuilt
from dvdp.training.batches import Stream, seed_torch
from dvdp.training.data import data_facts, prepare_data
from dvdp.training.divergence import LossWatch
from dvdp.training.log import read_log
from dvdp.training.loop import TrainingLoop
from dvdp.training.memory import check_memory
from dvdp.training.settings import check_settings, check_size, new_config, resumed_config

# Like new data, these change the level that a healthy loss has.
_TASK_SETTINGS = ("flip", "crop", "resize", "dropout", "label_dropout")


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

    `data` is a path, an array or a dataset, as docs/data.md says. `settings` are those of
    `TrainConfig`, and override the TOML file `config`, which overrides the `preset`. `model` is
    trained in place of the preset's UNet. `resume` continues the run in `out` if there is one, and
    `new_data` lets it go on with other images. docs/training.md has the details.
    """
    folder, settings = RunFolder(out), (read_toml(config) if config else {}) | settings
    model = None if model is None else adopt_network(model)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stored = folder.read_description() if resume else None
        chosen = resumed_config(stored, settings) if stored else new_config(settings, data, model)
        ranks = stack.enter_context(join_ranks(chosen.device))
        if ranks.device.type == "cuda":
            stack.enter_context(torch.random.fork_rng(devices=[ranks.device]))
        check_settings(chosen, ranks)
        if stored is None:
            check_size(chosen, model)
        if model is None and not (chosen.pretrained or chosen.vae) and ranks.device.type == "cpu":
            check_memory(chosen, chosen.batch_size // (ranks.count * chosen.accumulation))
        checkpoint = ranks.from_leader(lambda: _claim(folder, stored, chosen, data, stack))
        if stored and checkpoint:  # What counts is the data that these weights have seen.
            stored = replace(stored, data=checkpoint.description.data)
        if checkpoint and checkpoint.step >= chosen.steps:
            say(f"{folder.path} is at step {checkpoint.step} already; raise --steps to go on")
            return load_run(folder.path, device=ranks.device, model=model)

        seed_torch(chosen.seed, Stream.WEIGHTS)
        takes = () if stored else network_inputs(chosen, model)
        prepared = prepare_data(data, chosen, folder, ranks, stored, new_data, takes)
        images, rebuilt = prepared.images, model is None
        shapes = {name: field.shape for name, field in images.conditioning.items()}
        seed_torch(chosen.seed, Stream.WEIGHTS)
        if model is None and stored and (checkpoint or stored.network["kind"] == "custom"):
            model = _rebuilt(stored, chosen)
        elif model is None or not checkpoint:
            model = new_network(chosen, images.shape[0], images.classes, shapes, model)
        check_network(model, images.shape[0], len(images.classes))

        description = Description(
            chosen, describe_network(model), images.shape, images.classes, data_facts(data, images)
        )
        check_input_names(shapes)
        check_conditioning(model, description.network, shapes)
        if checkpoint:
            continued = partial(_continued, checkpoint, description, folder, new_data)
            checkpoint = ranks.from_leader(continued)
            check_rebuilt(checkpoint, model) if rebuilt else checkpoint.check_fits(model)
        loop = TrainingLoop(folder, description, model, prepared, ranks, checkpoint)
        if stored is None:
            ranks.from_leader(lambda: folder.write_description(description))
        _announce(loop, model)
        stop_signal = loop.run()
        more = "" if loop.step == chosen.steps else "; continue with --resume"
        say(f"saved step {loop.step} in {folder.path}{more}")
    if stop_signal:
        signal.raise_signal(stop_signal)  # Now it may do what it would have done.
    return load_run(folder.path, device=ranks.device, model=loop.spare_model)


def _claim(
    folder: RunFolder, stored: Description | None, config: TrainConfig, data: Any, stack: ExitStack
) -> Checkpoint | None:
    if stored is None:
        folder.check_unused()
        sources: list[Any] = [data, config.eval_data, config.val_data]
        for source in sources:
            if is_path(source):
                folder.check_apart_from(source)
    stack.enter_context(folder.claim())
    if stored:
        return folder.checkpoint_to_resume(stored)
    if config.vae or config.text_encoder:  # An earlier start's must not come to describe others.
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


def _shape_text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "1"


def _announce(loop: TrainingLoop, model: nn.Module) -> None:
    description, ranks = loop.description, loop.ranks
    classes, count, config = description.classes, description.data["count"], loop.config
    kind = "latents" if config.vae or config.latents else "images"
    names = ", ".join(classes[:5]) + (", ..." if classes[5:] else "")
    fields = loop.data.images.conditioning.items()
    say(
        f"data: {'a stream of' if count is None else f'{count:,}'} {kind} of "
        f"{_shape_text(description.shape)}, "
        + (f"{len(classes)} classes ({names})" if classes else "no classes")
        + "".join(f", {name} of {_shape_text(f.shape)} from {f.column}" for name, f in fields)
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
