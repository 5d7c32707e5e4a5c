"""The diffusion process: its loss and its samplers, for any network."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp.diffusion import loop, provenance, solvers
from dvdp.diffusion.denoiser import (
    Model,
    device_of,
    first_weight,
    predict,
    reduction_of,
    take_rows,
)
from dvdp.diffusion.guidance import drop_labels
from dvdp.diffusion.schedule import TIMESTEPS, Schedule, as_integers, check_choice
from dvdp.diffusion.wrappers import Prepared
from dvdp_kernels import runtime

PREDICTIONS = ("eps", "v")

Seed = int | torch.Generator | Sequence[int] | Sequence[torch.Generator]


@dataclass
class _Use:
    """What one `Process` object has been given to train on."""

    extremes: provenance.Extremes | None = None  # of the latest batch
    by_hand: bool = False  # `diffuse` has served a loss of the user's, for whichever network


@dataclass(frozen=True)
class Process:
    """A diffusion process whose images halve their sides at each of `turning_points`.

    Time `t` runs from 1 (almost clean) to 1000 (noise), and the network is given `t - 1`.
    Without turning points this is plain DDPM. docs/method.md has the mathematics.
    """

    turning_points: Sequence[int] = (300, 600)
    prediction: str = "eps"
    attenuation: str = "exp"
    lambda_min: float = 0.01
    noise_adaptation: bool = True
    _use: ClassVar[_Use]  # each object's own, but no part of its value

    def __post_init__(self) -> None:
        check_choice("prediction", self.prediction, PREDICTIONS)
        object.__setattr__(self, "turning_points", self.schedule.bounds[1:-1])
        self._training_gains(torch.device("cpu"), torch.float32)  # so that no trace builds them
        object.__setattr__(self, "_use", _Use())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)  # without the tables, which may be on a GPU

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(
            self.turning_points, self.attenuation, self.lambda_min, self.noise_adaptation
        )

    @property
    def stages(self) -> int:
        """The number of resolutions. Stage 0 is the full size, and stage k is 1/2ᵏ of it."""
        return len(self.turning_points) + 1

    def stage_of(self, t: int) -> int:
        if not 1 <= t <= TIMESTEPS:
            raise ValueError(
                f"t must be between 1 and {TIMESTEPS}, which the network and other libraries count "
                f"as timesteps 0 to {TIMESTEPS - 1}; got t = {t}, or timestep {t - 1}"
            )
        return int(self.schedule.stage_at[t])

    def check_shape(self, shape: Sequence[int], reduction: int = 1) -> None:
        """Refuse a batch of images that a network with this `reduction` could not take through."""
        if len(shape) < 3 or shape[0] < 0 or min(shape[1:]) < 1:
            raise ValueError(f"expected a shape (batch, ..., height, width), got {tuple(shape)}")
        multiple = 2 ** (self.stages - 1) * reduction
        for side in shape[-2:]:
            if side % multiple:
                below = side - side % multiple
                nearest = f"{below} or {below + multiple}" if below else str(multiple)
                raise ValueError(
                    f"size {shape[-2]}×{shape[-1]}: with {self.stages - 1} turning point(s) and "
                    f"this network, sides must be multiples of {multiple}, such as {nearest}"
                )

    def stage_shape(self, shape: Sequence[int], stage: int) -> tuple[int, ...]:
        """The shape that images of `shape` have in `stage`."""
        return (*shape[:-2], shape[-2] >> stage, shape[-1] >> stage)

    def adopt(self, model: Model, images: Tensor | None = None) -> None:
        """Records that `model` is trained with this process, on `images`. `loss` does so itself."""
        known = provenance.training_of(model).extremes if images is None else self._measure(images)
        provenance.record(model, provenance.Training(self, known))

    def check_network(self, model: Model) -> None:
        """Refuse a network that is known to have been trained with another process."""
        training = provenance.training_of(model)
        if training.process is None or training.process._settings() == self._settings():
            return
        if provenance.still_holds(model) and not (training.weights is None and self._use.by_hand):
            raise ValueError(
                f"the network was trained with {training.process}, not {self}: use that one (a "
                "run's is run.process), or call process.adopt(model) if it has learnt this one too"
            )

    def clips(self, model: Model | None = None) -> bool:
        """The default of `clip`: true unless the training data is known to leave [-1, 1]."""
        latest = provenance.are_pixels(self._use.extremes)
        if model is not None:
            own = provenance.are_pixels(provenance.training_of(model).extremes)
            if own is not None and (latest in (None, own) or provenance.still_holds(model)):
                return own
        return latest is not False

    def diffuse(
        self,
        images: Tensor,
        t: Tensor | int,
        *,
        stage: int | None = None,
        noise: Tensor | None = None,
        key: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The network's input and target at times `t`, which must share a stage.

        `noise` has that stage's shape, or the images': D turns white noise into white noise.
        """
        self._check_images(images)
        self._measure(images, may_wait=stage is None)
        if torch.is_grad_enabled():
            self._use.by_hand = True
        t, stages = self._checked_times(t, stage, images)
        if len(stages) > 1:
            raise ValueError(
                f"t spans the stages {stages}, whose sizes differ, so it cannot give one tensor; "
                "draw a batch's times from one stage, or use Process.loss"
            )
        return self._diffuse(images, t, stages[0], noise, key)

    def draw_times(
        self,
        count: int,
        *,
        stage: int | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> tuple[Tensor, int]:
        """Training times, uniform within one stage, and that stage: uniform too, unless given."""
        source = device if generator is None else generator.device
        if stage is None:
            host = "cpu" if generator is None else source
            stage = int(torch.randint(self.stages, (), generator=generator, device=host))
        low, high = self._stage_range(stage)
        t = torch.randint(low, high + 1, (count,), generator=generator, device=source)
        return t.to(device), operator.index(stage)

    def loss(
        self,
        model: Model,
        images: Tensor,
        *,
        stage: int | None = None,
        t: Tensor | int | None = None,
        generator: torch.Generator | None = None,
        noise: Tensor | None = None,
        key: Tensor | None = None,
        reduction: str = "mean",
        label_dropout: float | None = None,
        **conditioning: Any,
    ) -> Tensor:
        """The mean squared error of `model(u, t - 1, **conditioning)` on images in [-1, 1].

        By default the batch shares one stage, drawn uniformly. With `stage` given, shapes are
        static and nothing is read back from the device. A `t` that spans several stages costs one
        network call for each. `reduction="none"` gives one loss per image. `label_dropout` is the
        share of `labels` that become the model's `null_label`: 0.1 in training, and else none.
        """
        check_choice("reduction", reduction, ("mean", "none"))
        self._check_images(images, reduction_of(model))
        if not isinstance(model, Prepared):
            extremes = self._measure(images, may_wait=stage is None)
            if extremes is not None and torch.is_grad_enabled():
                provenance.record(model, provenance.Training(self, extremes))
        if t is None:
            t, stage = self.draw_times(
                len(images), stage=stage, generator=generator, device=images.device
            )
            stages = [stage]
        else:
            t, stages = self._checked_times(t, stage, images)
        if generator is not None and noise is None and key is None:
            key = dk.noise_key(generator)
        labels = conditioning.get("labels")
        labels = drop_labels(model, labels, len(images), label_dropout, generator)
        if labels is not None:
            conditioning["labels"] = labels

        if len(stages) == 1:
            u, target = self._diffuse(images, t, stages[0], noise, key)
            errors = _squared_error(predict(model, u, t - 1, conditioning), target)
            return errors.mean() if reduction == "mean" else errors.flatten(1).mean(1)

        losses, order = [], []
        for stage in stages:
            low, high = self._stage_range(stage)
            rows = ((low <= t) & (t <= high)).nonzero().flatten()
            # Noising the whole batch is cheap, and keeps each image's noise that of its position.
            u, target = self._diffuse(images, t, stage, noise, key)
            output = predict(model, u[rows], t[rows] - 1, take_rows(conditioning, rows, len(t)))
            losses.append(_squared_error(output, target[rows]).flatten(1).mean(1))
            order.append(rows)
        per_image = torch.cat(losses)[torch.cat(order).argsort()]
        return per_image.mean() if reduction == "mean" else per_image

    def plan(
        self,
        sampler: str = solvers.DEFAULT_SAMPLER,
        steps: int | Sequence[int] | None = None,
        *,
        grid: str = "uniform",
        eta: float = 0.0,
        variance: str = "posterior",
        clip: bool | None = None,
    ) -> tuple[solvers.Move, ...]:
        """A sampler's steps and transitions, in order, for a loop of your own."""
        if steps is None:
            steps = TIMESTEPS if sampler == "ddpm" else solvers.DEFAULT_STEPS
        clip = self.clips() if clip is None else clip
        times = solvers.time_grid(self.schedule, steps, grid)
        return solvers.plan(self.schedule, self.prediction, sampler, times, eta, variance, clip)

    def sample(
        self,
        model: Model,
        shape: Sequence[int],
        *,
        sampler: str = solvers.DEFAULT_SAMPLER,
        steps: int | Sequence[int] | None = None,
        seed: Seed | None = None,
        first: int = 0,
        clip: bool | None = None,
        eta: float = 0.0,
        grid: str = "uniform",
        variance: str = "posterior",
        noise: Tensor | None = None,
        device: torch.device | str | None = None,
        callback: Callable[[loop.SamplingState], object] | None = None,
        **conditioning: Any,
    ) -> Tensor:
        """Images of the final `shape`, clipped to [-1, 1] unless the model learnt latents.

        Image `i` depends only on `seed` and `first + i`. `steps` is the number of network calls
        (50, or 1000 for "ddpm"), or their falling times. `noise` replaces the starting noise.
        """
        shape = as_integers("shape", shape)
        self.check_shape(shape, reduction_of(model))
        self.check_network(model)
        unlabelled = isinstance(model, nn.Module) and all(x is None for x in conditioning.values())
        if unlabelled and provenance.lacks_null_label(model):
            raise ValueError("this network was trained without label_dropout, so it needs labels")
        clip = self.clips(model) if clip is None else clip
        moves = self.plan(sampler, steps, grid=grid, eta=eta, variance=variance, clip=clip)
        key = dk.noise_key(torch.default_generator if seed is None else seed, first=first)
        if key.dim() == 2 and len(key) != shape[0]:
            raise ValueError(f"seed has {len(key)} entries for {shape[0]} images")

        like = first_weight(model)
        if like is None:
            like = torch.empty(0) if noise is None else noise
        device = device_of(model, like) if device is None else torch.device(device)
        dtype = torch.promote_types(like.dtype, torch.float32)
        if noise is None:
            *batch, height, width = self.stage_shape(shape, self.stages - 1)
            blocks = (*batch, height + height % 2, width + width % 2)
            u = loop.pure_noise(blocks, key, device, dtype)[..., :height, :width].contiguous()
        else:
            u = self._stage_noise(noise.to(device, dtype), shape, self.stages - 1)
        return loop.run(model, u, moves, key, conditioning, callback)

    def _settings(self) -> tuple[Any, ...]:
        """Those that matter: without turning points, nothing fades or adapts."""
        fading = self.attenuation, self.lambda_min, self.noise_adaptation
        return self.turning_points, self.prediction, *(fading if self.turning_points else ())

    def _measure(self, images: Tensor, *, may_wait: bool = False) -> provenance.Extremes | None:
        # A GPU is waited for once, so that wrong data is refused before it is trained on.
        may_wait = may_wait and not torch.compiler.is_compiling() and self._use.extremes is None
        if (extremes := provenance.measure(images, may_wait=may_wait)) is not None:
            self._use.extremes = extremes
        return extremes

    def _stage_range(self, stage: int) -> tuple[int, int]:
        if not 0 <= operator.index(stage) < self.stages:
            raise ValueError(f"stage must be between 0 and {self.stages - 1}, got {stage}")
        bounds = (0, *self.turning_points, TIMESTEPS)
        return bounds[stage] + 1, bounds[stage + 1]

    def _check_images(self, images: Tensor, reduction: int = 1) -> None:
        if not isinstance(images, Tensor) or not images.is_floating_point():
            found = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"images must be a floating-point tensor in [-1, 1], got {found}")
        self.check_shape(images.shape, reduction)
        if not len(images):
            raise ValueError("images is an empty batch")

    def _checked_times(
        self, t: Tensor | int, stage: int | None, images: Tensor
    ) -> tuple[Tensor, list[int]]:
        """One time for each image, on its device, and the stages that they lie in."""
        t = torch.as_tensor(t)
        if t.is_floating_point():
            raise TypeError(f"t must hold integers, got {t.dtype}")
        if t.shape not in ((), (1,), (len(images),)):
            raise ValueError(f"t must have shape () or ({len(images)},), got {tuple(t.shape)}")
        if stage is None:
            stages = sorted({self.stage_of(time) for time in t.flatten().tolist()})
        else:
            low, high = self._stage_range(stage)
            message = f"t must be between {low} and {high} in stage {stage}"
            runtime.assert_on_device(((low <= t) & (t <= high)).all(), message)
            stages = [operator.index(stage)]
        return t.to(images.device, torch.int64).expand(len(images)), stages

    def _stage_noise(self, noise: Tensor, shape: Sequence[int], stage: int) -> Tensor:
        small = self.stage_shape(shape, stage)
        if noise.shape == small:
            return noise
        if noise.shape != tuple(shape):
            raise ValueError(
                f"noise must have the images' shape {tuple(shape)} or stage {stage}'s {small}, "
                f"got {tuple(noise.shape)}"
            )
        return dk.downsample(noise, stage)

    def _diffuse(
        self, images: Tensor, t: Tensor, stage: int, noise: Tensor | None, key: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if noise is not None:
            noise = self._stage_noise(noise, images.shape, stage)
        table = self._training_gains(images.device, torch.promote_types(images.dtype, torch.float))
        signal, spread, *target = (gain.unbind() for gain in table[:, :, t])
        v = (target[0], target[1]) if target else None
        height, width = self.stage_shape(images.shape, stage)[-2:]
        if height % 2 == 0 and width % 2 == 0:
            return dk.q_sample(images, stage, signal, spread, target=v, noise=noise, key=key)
        # Only the smallest stage has odd sides. Its bands have equal gains, so padding is inert.
        images = solvers.pad_to_blocks(images, 2 << stage)
        noise = None if noise is None else solvers.pad_to_blocks(noise)
        u, goal = dk.q_sample(images, stage, signal, spread, target=v, noise=noise, key=key)
        return u[..., :height, :width].contiguous(), goal[..., :height, :width]

    @cached_property
    def _tables(self) -> dict[tuple[torch.device, torch.dtype], Tensor]:
        return {}

    def _training_gains(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`[gain, band, t]`: the gains of Dᵏx₀ and of ε in the input, then in the v target."""
        if (device, dtype) not in self._tables:
            schedule = self.schedule
            own = schedule.stage_at, np.arange(TIMESTEPS + 1)
            peak = schedule.peak[schedule.stage_at, None]
            signal = schedule.signal[own] / schedule.norm[own]
            noise = schedule.noise[own] / schedule.norm[own]
            target = [-noise / peak, signal * peak] if self.prediction == "v" else []
            table = np.stack([gain.T for gain in (signal, noise, *target)])
            self._tables[device, dtype] = torch.from_numpy(table).to(device, dtype)
        return self._tables[device, dtype]


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    dtype = torch.promote_types(target.dtype, torch.float32)
    return torch.nn.functional.mse_loss(output.to(dtype), target.to(dtype), reduction="none")
