"""A trained model, with all that is needed to sample from it."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.common.config import MOST_AT_ONCE, MOST_IMAGES, TrainConfig
from dvdp.common.hardware import PRECISIONS, choose_precision
from dvdp.common.ranks import choose_device
from dvdp.data.conditioning import Field
from dvdp.data.units import Units
from dvdp.diffusion.guidance import Guided
from dvdp.diffusion.loop import SamplingState
from dvdp.diffusion.process import Process
from dvdp.diffusion.provenance import record_finished
from dvdp.runs import editing
from dvdp.runs.captions import TextEncoder
from dvdp.runs.checkpoints import Description
from dvdp.runs.class_names import ClassNames, Label, listed
from dvdp.runs.export import Export
from dvdp.runs.latents import Autoencoder
from dvdp.runs.networks import adopt_network, describe_network
from dvdp.runs.sample_inputs import Prompts, SampleInputs, in_turn
from dvdp.runs.sample_limits import NOISE_STREAMS, check_count, check_room
from dvdp.runs.saved import SavedCheckpoint
from dvdp.runs.sources import open_saved

Labels = Label | Sequence[Label] | Tensor | None

_SMALL_NETWORK, _LARGE_NETWORK = 5e6, 5e8  # parameters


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
    data: Mapping[str, Any]  # what the run knows of its data; see docs/format.md
    text_encoder: TextEncoder | None = None

    @classmethod
    def assemble(
        cls,
        description: Description,
        model: nn.Module,
        vae: Autoencoder | None,
        step: int,
        device: torch.device,
        text_encoder: TextEncoder | None = None,
    ) -> "Run":
        config, shape, classes = description.config, description.shape, description.classes
        process, no_null_label = config.part(Process), bool(classes) and not config.label_dropout
        pixels, model = description.is_pixels, model.to(device).eval()
        record_finished(model, process, pixels=pixels, null_label_untrained=no_null_label)
        parts = description.data, text_encoder
        return cls(model, process, config, shape, classes, vae, step, device, *parts)

    def __repr__(self) -> str:
        return f"Run(step={self.step}, shape={self.shape}, classes={len(self.classes)})"

    @property
    def batch_size(self) -> int:
        """How many images to sample at once by default: fewer, the larger they are."""
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        pixels = 2**21 if self.device.type == "cuda" else 2**16
        count = pixels / math.prod(self.shape[1:])
        if self.device.type == "cpu" and parameters < _SMALL_NETWORK:
            count = max(count, min(4 * count, 64))  # to outweigh the cost of its calls
        elif parameters > _LARGE_NETWORK:
            count /= 8
        return max(1, min(256, int(count)))

    @property
    def clips(self) -> bool:
        """Whether sampling clips by default: not in a VAE's latents, or in data like them."""
        return self.vae is None and self.process.clips(self.model)

    @property
    def channels(self) -> int:
        """Of its images, and not of their latents."""
        return self.vae.model.config.out_channels if self.vae else self.shape[0]

    @property
    def units(self) -> Units:
        """Turns samples into values like the training data's."""
        return Units.of(self.data)

    @property
    def conditioning(self) -> dict[str, Field]:
        """What the network is given besides labels, by the name that `sample` takes it under."""
        return Field.all_of(self.data)

    def labels_of(self, labels: Labels, first: int, count: int) -> Tensor | None:
        """The classes of images `first` and on: their names if all are integers, else places."""
        places = self._turns(labels)
        if places is None:
            return None
        numbers = torch.tensor(ClassNames(self.classes).numbers())
        return numbers[in_turn(places, range(first, first + count))]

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

        `options` are `prompt`, `negative_prompt`, `unconditional`, `guidance_interval` and the
        run's `conditioning`. The rest go to `Process.sample`: `sampler` and `steps` default to
        the run's own.
        """

        def make(model: Any, rows: slice, **options: Any) -> Tensor:
            shape = (rows.stop - rows.start, *self.shape)
            if (noise := options.get("noise")) is not None and len(noise) == count:
                options["noise"] = noise[rows]
            return self.process.sample(model, shape, device=self.device, **options)

        options |= {"seed": seed, "callback": callback, "batch_size": batch_size}
        return self._in_batches(
            make,
            count,
            first=first,
            labels=labels,
            guidance=guidance,
            precision=precision,
            **options,
        )

    def edit(
        self, images: Tensor, *, strength: float = 1.0, mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """`Process.edit`, on images of the run's size, with the options of `sample`.

        Without `labels`, the images have no class.
        """
        return editing.edit(self, images, strength, mask, options)

    def upscale(self, images: Tensor, levels: int | None = None, **options: Any) -> Tensor:
        """`Process.upscale`, to the run's size. `options` are as for `edit`."""
        return editing.upscale(self, images, levels, options)

    def invert(self, images: Tensor, **options: Any) -> Tensor:
        """The noise from which `sample(len(images), noise=…, sampler="ddim")` gives `images`."""
        return editing.invert(self, images, options)

    def _in_batches(
        self,
        make: Callable[..., Tensor],
        count: int,
        *,
        first: int = 0,
        labels: Labels = None,
        prompt: Prompts = None,
        guidance: float = 1.0,
        negative_prompt: str | None = None,
        unconditional: Mapping[str, Any] | None = None,
        guidance_interval: tuple[float, float] | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
        decoded: bool = True,
        **options: Any,
    ) -> Tensor:
        """Decodes what `make(model, rows, first=, **options)` gives for each batch of `count`."""
        batch_size = self.batch_size if batch_size is None else batch_size
        check_count("count", count, 1, MOST_IMAGES)
        check_count("batch_size", batch_size, 1, MOST_AT_ONCE)
        check_count("first", first, 0, NOISE_STREAMS - count)
        check_room((count, self.channels, *self.config.size), self.device)
        dtype = PRECISIONS[choose_precision(precision, self.device)]
        inputs = self._inputs()
        given = {name: options.pop(name) for name in inputs.fields if name in options}
        turns = inputs.rows(prompt, {name: v for name, v in given.items() if v is not None})
        if (places := self._turns(labels)) is not None:
            turns["labels"] = places
        model = self._guided(guidance, negative_prompt, unconditional, guidance_interval)
        sampler = options.setdefault("sampler", self.config.sampler)
        if sampler == self.config.sampler:
            options.setdefault("steps", self.config.sample_steps)
        options.setdefault("clip", self.clips)
        batches = []
        for start in range(0, count, batch_size):
            rows = slice(start, min(start + batch_size, count))
            numbers = range(first + rows.start, first + rows.stop)
            options |= {name: in_turn(v, numbers).to(self.device) for name, v in turns.items()}
            with torch.autocast(self.device.type, dtype, dtype != torch.float32):
                images = make(model, rows, first=numbers.start, **options)
            batches.append(self.vae.decode(images) if self.vae and decoded else images)
        return torch.cat(batches)

    def _inputs(self) -> SampleInputs:
        fields, kept = self.conditioning, self.data.get("never_dropped", ())
        floats = [n for n, field in fields.items() if "float" in field.dtype and n not in kept]
        return SampleInputs(fields, floats if self.config.label_dropout else (), self.text_encoder)

    def _guided(
        self,
        scale: float,
        negative_prompt: str | None,
        unconditional: Mapping[str, Any] | None,
        interval: tuple[float, float] | None,
    ) -> Any:
        if scale == 1:
            if any(option is not None for option in (negative_prompt, unconditional, interval)):
                raise ValueError(
                    "a negative prompt, an unconditional input or an interval does nothing "
                    "at a guidance of 1: raise guidance"
                )
            return self.model
        blanks = self._inputs().unconditional(negative_prompt) | dict(unconditional or {})
        if not (self.classes or blanks):
            raise ValueError(
                "guidance needs a run trained with classes or other conditioning, "
                "and with label_dropout"
            )
        return Guided(self.model, scale, blanks, interval)

    def export(self, out: str | PathLike[str], *, weights_only: bool = False) -> None:
        """Saves this model as a diffusers pipeline in a new folder, or else as one new file."""
        self.process.check_network(self.model)
        config, network = replace(self.config, **asdict(self.process)), describe_network(self.model)
        description = Description(config, network, self.shape, self.classes, dict(self.data))
        weights = {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.model.state_dict().items()
        }
        Export(description, self.step, weights, self._save_part).write(out, weights_only)

    def _save_part(self, name: str, folder: Path) -> None:
        if name == "vae" and self.vae:
            self.vae.model.save_pretrained(folder)
        elif self.text_encoder:
            self.text_encoder.save(folder)


def check_input_names(names: Iterable[str]) -> None:
    """Conditioning is passed by keyword, beside the options of these functions."""
    functions: tuple[Any, ...] = Run.sample, Run._in_batches, Process.sample, Process.loss
    taken = {name for function in functions for name in inspect.signature(function).parameters}
    if name := min(taken.intersection(names) - {"options", "conditioning"}, default=None):
        raise ValueError(
            f"conditioning cannot be named {name}, which is an option of sampling: rename the "
            f"network's argument, and give --condition ARGUMENT={name}"
        )


def export_saved(
    source: str | PathLike[str], out: str | PathLike[str], *, weights_only: bool = False
) -> None:
    """`load_run(source).export(out)`, but a checkpoint's network need not be built."""
    if isinstance(saved := open_saved(source), SavedCheckpoint):
        Export.of(saved).write(out, weights_only)
    else:
        load_run(source, device="cpu").export(out, weights_only=weights_only)


def load_run(
    path: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    model: nn.Module | None = None,
    ema: bool = True,
) -> Run:
    """A run's latest checkpoint, a checkpoint file, an export, or a diffusers pipeline.

    `path` may also be a name on the Hugging Face Hub. A run that trained a network of your own
    needs an instance as `model`, to load into.
    """
    saved, device = open_saved(path), choose_device(device)
    saved.check_can_sample()
    vae, text = saved.part("vae"), saved.part("text_encoder")
    with torch.random.fork_rng(devices=[]):
        model = saved.network(None if model is None else adopt_network(model), ema)
        autoencoder = Autoencoder(vae, device, stored=saved.is_ours) if vae else None
        text_encoder = TextEncoder(text, device) if text else None
    return Run.assemble(saved.description, model, autoencoder, saved.step, device, text_encoder)
