"""The diffusion process: its loss and its samplers, for any network."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion import editing, inversion, loop, noise_schedules, provenance, solvers, weighting
from dvdp.diffusion.conditioning import Unconditional, at_stage, drop_conditioning, uniform
from dvdp.diffusion.denoiser import (
    Model,
    predict,
    reduction_of,
    take_rows,
)
from dvdp.diffusion.predictions import PREDICTIONS
from dvdp.diffusion.schedule import TIMESTEPS, Schedule, check_choice
from dvdp.diffusion.training_gains import TrainingGains
from dvdp.diffusion.trajectory import Seed, Trajectory
from dvdp.diffusion.wrappers import Prepared, layers_of, null_label_of
from dvdp_kernels import runtime

LABEL_DROPOUT = 0.1
# For a setting that is a choice, the parameters that only some of its values have.
_PARAMETERS: dict[str, dict[tuple[str, ...], tuple[str, ...]]] = {
    "noise_schedule": {
        ("beta_start", "beta_end"): ("linear", "scaled_linear"),
        ("zero_terminal_snr",): ("linear", "scaled_linear", "cosine", "a table"),
        ("shift",): ("flow",),
        ("sigma_min", "sigma_max", "sigma_data", "rho"): ("edm",),
    },
    "loss_weight": {("snr_gamma",): ("min_snr",), ("sigmoid_bias",): ("sigmoid",)},
    "time_distribution": {("time_mean", "time_std"): ("logit_normal", "lognormal")},
}


@dataclass
class _Use:
    """What one `Process` object has been given to train on."""

    extremes: provenance.Extremes | None = None  # of the latest batch
    by_hand: bool = False  # `diffuse` has served a loss of the user's, for whichever network


@dataclass(frozen=True, repr=False)
class Process:
    """A diffusion process whose images halve their sides at each of `turning_points`.

    Time `t` runs from 1 (almost clean) to 1000 (noise), and the network is given
    `network_time(t)`. Without turning points this is plain diffusion. docs/process.md describes
    the settings, and docs/method.md has the mathematics.
    """

    turning_points: Sequence[int] = (300, 600)
    prediction: str = None  # type: ignore[assignment]  # becomes the schedule's usual one
    attenuation: str = "exp"
    lambda_min: float = 0.01
    noise_adaptation: bool = True
    noise_schedule: str | Sequence[float] = "linear"  # a name, or a table of betas
    beta_start: float | None = None
    beta_end: float | None = None
    zero_terminal_snr: bool = False
    shift: float = 1.0
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    sigma_data: float = 0.5
    rho: float = 7.0
    loss_weight: str = "uniform"
    snr_gamma: float = 5.0
    sigmoid_bias: float = 0.0
    time_distribution: str = "uniform"
    time_mean: float | None = None
    time_std: float | None = None
    # Each object's own, but no part of its value.
    _use: ClassVar[_Use]
    _gains: ClassVar[TrainingGains]

    def __post_init__(self) -> None:
        if isinstance(self.noise_schedule, str):
            check_choice("noise_schedule", self.noise_schedule, noise_schedules.NOISE_SCHEDULES)
        else:
            object.__setattr__(
                self, "noise_schedule", noise_schedules.as_betas(self.noise_schedule)
            )
        check_choice("loss_weight", self.loss_weight, weighting.LOSS_WEIGHTS)
        check_choice("time_distribution", self.time_distribution, weighting.TIME_DISTRIBUTIONS)
        self._check_parameters()
        object.__setattr__(self, "turning_points", self.schedule.bounds[1:-1])
        if self.prediction is None:
            usual = "v" if self.schedule.ends_in_pure_noise else "eps"
            own = self.schedule.base.continuous  # flow and edm have predictions of their names
            object.__setattr__(self, "prediction", self.noise_schedule if own else usual)
        check_choice("prediction", self.prediction, PREDICTIONS)
        object.__setattr__(self, "_gains", TrainingGains(self))
        object.__setattr__(self, "_use", _Use())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)  # without the tables, which may be on a GPU

    def __repr__(self) -> str:
        shown = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default or field.name == "turning_points":
                table = field.name == "noise_schedule" and isinstance(value, tuple)
                shown.append(f"{field.name}={f'({value[0]}, …)' if table else repr(value)}")
        return f"Process({', '.join(shown)})"

    @cached_property
    def schedule(self) -> Schedule:
        kind = self.noise_schedule
        base: noise_schedules.NoiseSchedule
        if kind == "flow":
            base = noise_schedules.Flow(self.shift)
        elif kind == "edm":
            base = noise_schedules.EDM(self.sigma_min, self.sigma_max, self.sigma_data, self.rho)
        else:
            if isinstance(kind, str):
                kind = noise_schedules.betas_of(kind, self.beta_start, self.beta_end)
            base = noise_schedules.Betas(tuple(kind), self.zero_terminal_snr)
        return Schedule(
            base, self.turning_points, self.attenuation, self.lambda_min, self.noise_adaptation
        )

    @property
    def stages(self) -> int:
        """The number of resolutions. Stage 0 is the full size, and stage k is 1/2ᵏ of it."""
        return len(self.turning_points) + 1

    def stage_of(self, t: float) -> int:
        if not 0 < t <= TIMESTEPS:
            raise ValueError(
                f"t must be between 1 and {TIMESTEPS}, which the network and other libraries count "
                f"as timesteps 0 to {TIMESTEPS - 1}; got t = {t}, or timestep {t - 1}"
            )
        return int(self.schedule.stage_at[math.ceil(t)])

    def network_time(self, t: Tensor | float) -> Tensor:
        """What the network is given at times `t`: `t - 1`, or a float for "flow" and "edm"."""
        t, base = torch.as_tensor(t), self.schedule.base
        return base.timestep(t.float() if base.continuous else t)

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
        """Training times, all within one stage, and that stage: drawn uniformly, unless given."""
        source = device if generator is None else generator.device
        if stage is None:
            host = "cpu" if generator is None else source
            stage = int(torch.randint(self.stages, (), generator=generator, device=host))
        low, high = self._stage_range(stage)
        if self.time_distribution == "uniform":
            t = torch.randint(low, high + 1, (count,), generator=generator, device=source)
        else:
            t = self._gains.times(uniform(count, generator, source), low, high)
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
        unconditional: Unconditional | None = None,
        **conditioning: Any,
    ) -> Tensor:
        """The mean squared error of `model(u, timestep, **conditioning)` on images in [-1, 1].

        By default the batch shares one stage, drawn uniformly. With `stage` given, shapes are
        static and nothing is read back from the device. A `t` that spans several stages costs one
        network call for each. `reduction="none"` gives one loss per image. `label_dropout` is the
        share of images whose `labels` become the model's `null_label`, and whose other conditioning
        becomes that in `unconditional`: 0.1 in training, and else none.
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
        rate = _dropout_rate(model, conditioning, unconditional, label_dropout)
        conditioning = drop_conditioning(
            model, conditioning, len(images), rate, unconditional, generator
        )

        def errors_of(u: Tensor, target: Tensor, t: Tensor, stage: int, given: Any) -> Tensor:
            output = predict(model, u, self.network_time(t), at_stage(given, u.shape, stage))
            return self._gains.squared_error(output, target, t, stage)

        if len(stages) == 1:
            u, target = self._diffuse(images, t, stages[0], noise, key)
            errors = errors_of(u, target, t, stages[0], conditioning)
            return errors.mean() if reduction == "mean" else errors.flatten(1).mean(1)

        losses, order = [], []
        for stage in stages:
            low, high = self._stage_range(stage)
            rows = ((low - 1 < t) & (t <= high)).nonzero().flatten()
            # Noising the whole batch is cheap, and keeps each image's noise that of its position.
            u, target = self._diffuse(images, t, stage, noise, key)
            given = take_rows(conditioning, rows, len(t))
            losses.append(
                errors_of(u[rows], target[rows], t[rows], stage, given).flatten(1).mean(1)
            )
            order.append(rows)
        per_image = torch.cat(losses)[torch.cat(order).argsort()]
        return per_image.mean() if reduction == "mean" else per_image

    def plan(
        self,
        sampler: str = solvers.DEFAULT_SAMPLER,
        steps: int | Sequence[float] | None = None,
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
        steps: int | Sequence[float] | None = None,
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
        (50, or 1000 for "ddpm"), or their falling times. `noise` replaces the starting noise,
        and if it has the final shape, that of the transitions too.
        """
        options: dict[str, Any] = {"sampler": sampler, "steps": steps, "seed": seed, "first": first}
        options |= {"clip": clip, "eta": eta, "grid": grid, "variance": variance, "noise": noise}
        options |= {"device": device, "callback": callback}
        path = Trajectory(self, model, shape, None, **options, **conditioning)
        return path.run(path.noise(self.stages - 1), path.plan)

    @torch.no_grad()
    def edit(
        self,
        model: Model,
        images: Tensor,
        *,
        strength: float = 1.0,
        mask: Tensor | None = None,
        repeats: int | None = None,
        **sampling: Any,
    ) -> Tensor:
        """`images`, diffused to the time `1000·strength` and sampled from there.

        `mask` is 1 where to paint, and other pixels come back exactly. With one, each step is
        made `repeats` times. `sampling` holds the options and conditioning of `sample`.
        """
        self._check_own_images(images, mask if strength == 1 else None)
        if mask is not None:
            sampling = editing.with_fine_end(self.noise_schedule, sampling)
        elif repeats is not None:
            raise ValueError("repeats fit the painted part to the rest, so they need a mask")
        repeats = editing.checked_repeats(
            editing.INPAINTING_REPEATS if repeats is None else repeats
        )
        path = Trajectory(self, model, images.shape, images, **sampling)
        return editing.edit(path, images, strength, mask, repeats)

    @torch.no_grad()
    def upscale(
        self, model: Model, images: Tensor, levels: int = 1, *, repeats: int = 1, **sampling: Any
    ) -> Tensor:
        """Images with 2**`levels` times the sides, which average down to `images`."""
        self._check_own_images(images)
        if not (isinstance(levels, int) and 1 <= levels <= editing.MOST_LEVELS):
            raise ValueError(f"levels must be from 1 to {editing.MOST_LEVELS}, got {levels}")
        shape = (*images.shape[:-2], *(side << levels for side in images.shape[-2:]))
        sampling = editing.with_fine_end(self.noise_schedule, sampling)
        path = Trajectory(self, model, shape, images, **sampling)
        return editing.upscale(path, images, levels, editing.checked_repeats(repeats))

    @torch.no_grad()
    def invert(
        self,
        model: Model,
        images: Tensor,
        *,
        steps: int | Sequence[float] = solvers.DEFAULT_STEPS,
        repeats: int = 4,
        **sampling: Any,
    ) -> Tensor:
        """The noise from which `sample(noise=…, sampler="ddim")` gives `images` back.

        That call needs the same `steps`, `grid`, `clip` and conditioning. Each step is undone
        in `repeats` network calls, and more of them undo it more exactly.
        """
        self._check_own_images(images)
        if fixed := sampling.keys() & {"sampler", "eta", "variance", "noise", "seed", "first"}:
            raise ValueError(f"inversion is DDIM without noise, so it takes no {min(fixed)}")
        options = {"sampler": "ddim", "steps": steps, "seed": 0}
        path = Trajectory(self, model, images.shape, images, **options, **sampling)  # type: ignore[arg-type]
        return inversion.invert(path, images, editing.checked_repeats(repeats))

    def _settings(self) -> tuple[Any, ...]:
        """Those that matter: without turning points, nothing fades or adapts."""
        fading = self.attenuation, self.lambda_min, self.noise_adaptation
        fading = fading if self.turning_points else ()  # type: ignore[assignment]
        return self.schedule.base, self.turning_points, self.prediction, fading

    def _check_parameters(self) -> None:
        for setting, groups in _PARAMETERS.items():
            choice = getattr(self, setting)
            choice = choice if isinstance(choice, str) else "a table"
            for names, owners in groups.items():
                for name in names:
                    if choice not in owners and getattr(self, name) != getattr(Process, name):
                        raise ValueError(
                            f"{name} belongs to the {setting} {' or '.join(owners)}, not {choice}"
                        )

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

    def _check_own_images(self, images: Tensor, mask: Any = None) -> None:
        """Those that a user brings to edit, which may be smaller than any that we sample."""
        _check_dtype(images)
        if images.dim() < 3 or not images.numel():
            raise ValueError(f"expected a batch of images, got the shape {tuple(images.shape)}")
        if mask is not None:
            images = images.masked_fill(
                editing.painted_pixels(mask, images.shape).to(images.device), 0
            )
        if not images.isfinite().all():
            raise ValueError("the images hold NaN or infinite values")
        provenance.measure(images, may_wait=True)

    def _check_images(self, images: Tensor, reduction: int = 1) -> None:
        _check_dtype(images)
        self.check_shape(images.shape, reduction)
        if not len(images):
            raise ValueError("images is an empty batch")

    def _checked_times(
        self, t: Tensor | int, stage: int | None, images: Tensor
    ) -> tuple[Tensor, list[int]]:
        """One time for each image, on its device, and the stages that they lie in."""
        t = torch.as_tensor(t)
        if t.is_floating_point() and not self.schedule.base.continuous:
            raise TypeError(f"t must hold integers, got {t.dtype}")
        if t.shape not in ((), (1,), (len(images),)):
            raise ValueError(f"t must have shape () or ({len(images)},), got {tuple(t.shape)}")
        if stage is None:
            stages = sorted({self.stage_of(time) for time in t.flatten().tolist()})
        else:
            low, high = self._stage_range(stage)
            message = f"t must be between {low} and {high} in stage {stage}"
            runtime.assert_on_device(((low - 1 < t) & (t <= high)).all(), message)
            stages = [operator.index(stage)]
        t = t.to(images.device, t.dtype if t.is_floating_point() else torch.int64)
        return t.expand(len(images)), stages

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
        signal, spread, of_image, of_noise = self._gains.at(t, stage, images)[:4]
        v = None if self.prediction == "eps" else (of_image, of_noise)
        height, width = self.stage_shape(images.shape, stage)[-2:]
        if height % 2 == 0 and width % 2 == 0:
            return dk.q_sample(images, stage, signal, spread, target=v, noise=noise, key=key)
        # Only the smallest stage has odd sides. Its bands have equal gains, so padding is inert.
        images = solvers.pad_to_blocks(images, 2 << stage)
        noise = None if noise is None else solvers.pad_to_blocks(noise)
        u, goal = dk.q_sample(images, stage, signal, spread, target=v, noise=noise, key=key)
        return u[..., :height, :width].contiguous(), goal[..., :height, :width]


def _check_dtype(images: Tensor) -> None:
    if not isinstance(images, Tensor) or not images.is_floating_point():
        found = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise TypeError(f"images must be a floating-point tensor in [-1, 1], got {found}")


def _dropout_rate(
    model: Model, conditioning: Any, unconditional: Unconditional | None, rate: float | None
) -> float:
    """Like any dropout, it is by default on only in training."""
    labelled = null_label_of(model) is not None and isinstance(conditioning.get("labels"), Tensor)
    possible = labelled or len(unconditional or ()) > 0
    if rate is None:
        training = torch.is_grad_enabled() and getattr(layers_of(model)[-1], "training", True)
        return LABEL_DROPOUT if possible and training else 0
    if 0 < rate <= 1 and not possible:
        raise ValueError(
            "label_dropout needs a tensor of labels and a model with a null_label, "
            "or an unconditional input"
        )
    return rate
