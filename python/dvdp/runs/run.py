"""A trained model, with all that is needed to sample from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.common.config import MOST_AT_ONCE, MOST_IMAGES, TrainConfig
from dvdp.common.hardware import PRECISIONS, choose_precision
from dvdp.common.ranks import choose_device
from dvdp.diffusion.guidance import Guided
from dvdp.diffusion.loop import SamplingState
from dvdp.diffusion.process import Process
from dvdp.diffusion.provenance import record_finished
from dvdp.runs.checkpoints import Checkpoint, Description, latest_checkpoint
from dvdp.runs.class_names import ClassNames, Label, listed
from dvdp.runs.folder import RunFolder
from dvdp.runs.latents import Autoencoder
from dvdp.runs.networks import (
    PASS_MODEL,
    adopt_network,
    check_same_network,
    describe_network,
    rebuild_network,
)
from dvdp.runs.sample_limits import NOISE_STREAMS, check_count, check_room

Labels = Label | Sequence[Label] | Tensor | None


@dataclass(frozen=True, repr=False)
class Run:
    """What `load_run` and `train` return."""

    model: nn.Module
    process: Process
    config: TrainConfig
    shape: tuple[int, ...]  # (C, H, W) of what the process sees: images, or their latents
    classes: tuple[str, ...]
    vae: Autoencoder | None
    step: int
    device: torch.device

    @classmethod
    def assemble(
        cls,
        description: Description,
        model: nn.Module,
        vae: Autoencoder | None,
        step: int,
        device: torch.device,
    ) -> "Run":
        config, shape, classes = description.config, description.shape, description.classes
        process, no_null_label = config.part(Process), bool(classes) and not config.label_dropout
        pixels = vae is None and not description.data.get("unbounded")
        record_finished(model, process, pixels=pixels, null_label_untrained=no_null_label)
        return cls(model.to(device).eval(), process, config, shape, classes, vae, step, device)

    def __repr__(self) -> str:
        return f"Run(step={self.step}, shape={self.shape}, classes={len(self.classes)})"

    @property
    def batch_size(self) -> int:
        """How many images to sample at once by default: fewer, the larger they are."""
        pixels = 2**21 if self.device.type == "cuda" else 2**16
        return max(1, min(256, pixels // math.prod(self.shape[1:])))

    @property
    def clips(self) -> bool:
        """Whether sampling clips by default: not in a VAE's latents, or in data like them."""
        return self.vae is None and self.process.clips(self.model)

    def labels_of(self, labels: Labels, first: int, count: int) -> Tensor | None:
        """The classes of images `first` and on: their names if all are integers, else places."""
        places = self._turns(labels)
        if places is None:
            return None
        numbers = torch.tensor(ClassNames(self.classes).numbers())
        return numbers[places[torch.arange(first, first + count) % len(places)]]

    def _turns(self, labels: Labels) -> Tensor | None:
        """The places of the classes that take turns: those in `labels`, or else all."""
        if labels is None:
            return torch.arange(len(self.classes)) if self.classes else None
        if not self.classes:
            raise ValueError("this run has no classes: it was not trained as a conditional model")
        return torch.tensor([*map(ClassNames(self.classes).place_of, listed(labels))])

    def sample(
        self,
        count: int = 16,
        *,
        seed: int = 0,
        first: int = 0,
        labels: Labels = None,
        guidance: float = 1.0,
        batch_size: int | None = None,
        precision: str | None = None,
        callback: Callable[[SamplingState], object] | None = None,
        **options: Any,
    ) -> Tensor:
        """Images `first` to `first + count - 1` of `seed`, as (N, C, H, W) in [-1, 1].

        `options` go to `Process.sample`: `sampler` and `steps` default to the run's own.
        """
        batch_size = self.batch_size if batch_size is None else batch_size
        check_count("count", count, 1, MOST_IMAGES)
        check_count("batch_size", batch_size, 1, MOST_AT_ONCE)
        check_count("first", first, 0, NOISE_STREAMS - count)
        channels = self.vae.model.config.out_channels if self.vae else self.shape[0]
        check_room((count, channels, *self.config.size), self.device)
        model, dtype = self._guided(guidance), PRECISIONS[choose_precision(precision, self.device)]
        sampler = options.setdefault("sampler", self.config.sampler)
        if sampler == self.config.sampler:
            options.setdefault("steps", self.config.sample_steps)
        options.setdefault("clip", self.clips)
        turns, batches = self._turns(labels), []
        for start in range(first, first + count, batch_size):
            size = min(batch_size, first + count - start)
            if turns is not None:
                classes = turns[torch.arange(start, start + size) % len(turns)]
                options["labels"] = classes.to(self.device)
            with torch.autocast(self.device.type, dtype, dtype != torch.float32):
                images = self.process.sample(
                    model,
                    (size, *self.shape),
                    seed=seed,
                    first=start,
                    device=self.device,
                    callback=callback,
                    **options,
                )
            batches.append(self.vae.decode(images) if self.vae else images)
        return torch.cat(batches)

    def _guided(self, scale: float) -> Any:
        if scale == 1:
            return self.model
        if not self.classes:
            raise ValueError("guidance needs a run trained with classes and with label_dropout")
        return Guided(self.model, scale)


def find_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    folder = RunFolder(path)
    if folder.path.is_file():
        return Checkpoint.open(folder.path)
    if checkpoint := latest_checkpoint(folder.checkpoints):
        return checkpoint
    cause = "has no checkpoint" if folder.path.exists() else "does not exist"
    raise FileNotFoundError(f"the run {folder.path} {cause}")


def _network_for(checkpoint: Checkpoint, given: nn.Module | None) -> nn.Module:
    stored = checkpoint.description.network
    if given is not None:
        model = adopt_network(given)
        checkpoint.check_fits(model)
        check_same_network(stored, describe_network(model))
        return model
    model = rebuild_network(stored)
    check_rebuilt(checkpoint, model)
    return model


def check_rebuilt(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Formats 1 and 2 describe a changed network as the stock one."""
    try:
        checkpoint.check_fits(model)
    except ValueError as error:
        raise ValueError(f"{error}, so the run has a changed network: {PASS_MODEL}") from error


def load_run(
    path: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    model: nn.Module | None = None,
    ema: bool = True,
) -> Run:
    """The latest checkpoint of a run's folder, or one checkpoint file.

    A run that trained a network of your own needs an instance as `model`, to load into.
    """
    checkpoint, device = find_checkpoint(path), choose_device(device)
    folder = RunFolder(checkpoint.path.absolute().parent.parent)
    description = checkpoint.description
    if description.config.vae and not folder.vae.is_dir():
        raise FileNotFoundError(
            f"{checkpoint.path} makes latents, and needs its VAE in {folder.vae}"
        )
    with torch.random.fork_rng(devices=[]):
        model = _network_for(checkpoint, model)
        vae = Autoencoder(folder.vae, device, stored=True) if description.config.vae else None
    model.load_state_dict(checkpoint.tensors("model."))
    if ema:  # It has no buffers and no frozen parameters.
        model.load_state_dict(checkpoint.tensors("ema."), strict=False)
    return Run.assemble(description, model, vae, checkpoint.step, device)
