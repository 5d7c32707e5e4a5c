"""`Process` behind the interface of a diffusers scheduler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from diffusers import ConfigMixin, DDPMScheduler, DPMSolverMultistepScheduler, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.denoiser import Model
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import TIMESTEPS, check_choice, times_of
from dvdp.diffusion.solvers import Step, Transition
from dvdp.runs.diffusers_configs import (
    BETA_FIELDS,
    OWN_BETA_SCHEDULE,
    PREDICTION_TYPES,
    scheduler_options,
)

Generators = torch.Generator | list[torch.Generator] | None
Size = int | Sequence[int]

VARIANCE_TYPES = {"fixed_small": "posterior", "fixed_large": "forward"}

# Stored with our own options, so that another scheduler can be made from our config.
_FIXED_SETTINGS = BETA_FIELDS | {"dvdp_format": 1, "thresholding": False, "clip_sample_range": 1.0}


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _key_from(generator: Generators) -> Tensor | None:
    return None if generator is None else dk.noise_key(generator)


class DVDPScheduler(SchedulerMixin, ConfigMixin):
    """A scheduler whose `step` doubles the sample's sides at each turning point.

    A loop starts from noise of `start_shape(final_shape)`. `step` refuses one that would end at a
    size that nobody chose, there or as `sample_size`. Timesteps run from 0 to 999, as in diffusers.
    """

    order = 1
    init_noise_sigma = 1.0

    @register_to_config
    def __init__(
        self,
        turning_points: Sequence[int] = (300, 600),
        prediction_type: str = "epsilon",
        attenuation: str = "exp",
        lambda_min: float = 0.01,
        noise_adaptation: bool = True,
        sampler: str = "ddpm",
        eta: float = 0.0,
        grid: str = "uniform",
        variance_type: str = "fixed_small",
        clip_sample: bool | None = None,
        sample_size: Size | None = None,
        timestep_spacing: str = "trailing",
        num_train_timesteps: int = TIMESTEPS,
        steps_offset: int = 0,
    ) -> None:
        check_choice("prediction_type", prediction_type, PREDICTION_TYPES)
        check_choice("variance_type", variance_type, VARIANCE_TYPES)
        if num_train_timesteps != TIMESTEPS:
            raise ValueError(f"num_train_timesteps must be {TIMESTEPS}, got {num_train_timesteps}")
        prediction = PREDICTION_TYPES[prediction_type]
        self.process = Process(
            turning_points, prediction, attenuation, lambda_min, noise_adaptation
        )
        if timestep_spacing != "trailing" and (self.process.turning_points or grid != "uniform"):
            raise ValueError("with turning points or a grid, timestep_spacing must be 'trailing'")
        if sample_size is not None:
            self.process.check_shape((1, *height_and_width(sample_size)))
        # Other schedulers would put their own defaults in the place of those listed as ours.
        self.register_to_config(_use_default_values=[], **_FIXED_SETTINGS)
        self.register_to_config(turning_points=list(self.process.turning_points))
        if self.process.turning_points:
            self.register_to_config(beta_schedule=OWN_BETA_SCHEDULE)
        self._default_clip: bool | None = None
        if clip_sample is None:
            self._set_default_clip(True)
        self._final_sizes: set[tuple[int, ...]] = set()
        self.set_timesteps()

    @classmethod
    def extract_init_dict(
        cls, config_dict: dict[str, Any], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """What `from_config` takes from a config, ours or another scheduler's."""
        return super().extract_init_dict(scheduler_options(config_dict, kwargs))

    def with_options(self, **changes: Any) -> "DVDPScheduler":
        """A scheduler of the same process, with other options for sampling."""
        self._settle_clip()
        other: DVDPScheduler = type(self).from_config(self.config, **changes)
        other.process = self.process
        if self._clip_is_default and "clip_sample" not in changes:
            other._set_default_clip(self.config.clip_sample)
        return other

    def clips(self, model: Model | None = None) -> bool:
        """`clip_sample`, or if that was left unset, what the training data calls for."""
        return self.process.clips(model) if self._clip_is_default else self.config.clip_sample

    def to_json_string(self) -> str:
        self._settle_clip()
        return super().to_json_string()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return TIMESTEPS

    def start_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the noise that grows into images of `shape`."""
        self.process.check_shape(shape)
        self._final_sizes.add(tuple(shape[-2:]))
        return self.process.stage_shape(shape, self.process.stages - 1)

    def scale_model_input(self, sample: Tensor, timestep: Tensor | int | None = None) -> Tensor:
        return sample

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Plan that many network calls, or calls at `timesteps`, and forget any earlier run."""
        if timesteps is not None and num_inference_steps is not None:
            raise ValueError("pass num_inference_steps or timesteps, not both")
        self._settle_clip()
        config = self.config
        if config.timestep_spacing != "trailing" and 0 < (num_inference_steps or 0) < TIMESTEPS:
            # Each of diffusers' samplers spaces its steps in its own way.
            solver = config.sampler.startswith("dpm++")
            stock = (DPMSolverMultistepScheduler if solver else DDPMScheduler)(
                timestep_spacing=config.timestep_spacing, steps_offset=config.steps_offset
            )
            stock.set_timesteps(num_inference_steps)
            timesteps = stock.timesteps
        moves = self.process.plan(
            config.sampler,
            num_inference_steps if timesteps is None else times_of(timesteps).tolist(),
            grid=config.grid,
            eta=config.eta,
            # A DDPM config keeps its variance_type when only the sampler is changed.
            variance=VARIANCE_TYPES[config.variance_type]
            if config.sampler == "ddpm"
            else "posterior",
            clip=config.clip_sample,
        )
        self._steps = {move.t - 1: move for move in moves if isinstance(move, Step)}
        self._transitions = {move.t: move for move in moves if isinstance(move, Transition)}
        self._history: tuple[int, Tensor] | None = None  # the time it is meant for, and the signal
        self.timesteps = torch.tensor(list(self._steps), device=device)
        self.num_inference_steps = len(self._steps)

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | int,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
        variance_noise: Tensor | None = None,
    ) -> SchedulerOutput | tuple[Tensor]:
        """One reverse step, and the transition too if it lands on a turning point.

        `variance_noise` replaces the noise of the step, not that of a transition.
        """
        step = self._steps.get(int(timestep))
        if step is None:
            raise ValueError(f"timestep {int(timestep)} is not among those of set_timesteps")
        self._check_size(sample, step.stage)
        if isinstance(generator, list) and len(generator) == 1:
            generator = generator[0]
        if isinstance(generator, list) and len(generator) != len(sample):
            raise ValueError(f"got {len(generator)} generators for {len(sample)} samples")

        history = None
        if self._history and self._history[0] == step.t and self._history[1].shape == sample.shape:
            history = self._history[1]
        noise, key = variance_noise, None
        if step.noise_gain is not None and noise is None:
            if self.process.turning_points:
                key = _key_from(generator)
            else:  # Slower, but then a generator gives the images that it gives in diffusers.
                noise = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        result, signal = step.apply(sample, model_output, history, noise=noise, key=key)
        self._history = None if signal is None else (step.s, signal)

        if transition := self._transitions.get(step.s):
            result = transition.apply(result, key=_key_from(generator))
        result = result.to(sample.dtype)
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)

    def draw_timesteps(
        self,
        batch_size: int,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Training timesteps that share a stage, as `add_noise` needs."""
        return self.process.draw_times(batch_size, generator=generator, device=device)[0] - 1

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor | int) -> Tensor:
        """The network's input, at the size of the timesteps' stage.

        `noise` has that size, or that of `original_samples`.
        """
        noisy, _ = self.process.diffuse(original_samples, times_of(timesteps), noise=noise)
        if (size := tuple(original_samples.shape[-2:])) not in self._final_sizes:
            self._final_sizes.add(size)
            self._settle_clip()
        return noisy.to(original_samples.dtype)

    def get_target(self, sample: Tensor, noise: Tensor, timesteps: Tensor | int) -> Tensor:
        """What the network should predict for `add_noise` of the same arguments."""
        return self.process.diffuse(sample, times_of(timesteps), noise=noise)[1]

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor | int) -> Tensor:
        return self._v_process.diffuse(sample, times_of(timesteps), noise=noise)[1]

    @cached_property
    def _v_process(self) -> Process:
        return replace(self.process, prediction="v")

    @property
    def _clip_is_default(self) -> bool:
        """Pipelines, and users, also choose by changing the config afterwards."""
        return self.config.clip_sample is self._default_clip

    def _set_default_clip(self, clip: bool) -> None:
        self._default_clip = clip
        self.register_to_config(clip_sample=clip)

    def _settle_clip(self) -> None:
        if self._clip_is_default:
            self._set_default_clip(self.process.clips())

    def _check_size(self, sample: Tensor, stage: int) -> None:
        if self.config.sample_size is None:
            end = tuple(side << stage for side in sample.shape[-2:])
            if stage and end not in self._final_sizes:
                raise ValueError(
                    f"a sample of size {tuple(sample.shape[-2:])} would grow to {end}: if that is "
                    "meant, give it as the scheduler's sample_size. Otherwise start from noise of "
                    "scheduler.start_shape(final_shape), as DVDPPipeline does"
                )
            return
        final = height_and_width(self.config.sample_size)
        if sample.shape[-2:] != self.process.stage_shape(final, stage):
            start = self.process.stage_shape(final, self.process.stages - 1)
            raise ValueError(
                f"a sample of size {tuple(sample.shape[-2:])} in stage {stage} would not end at "
                f"the scheduler's sample_size {final}: start from noise of size {start}. "
                "DVDPPipeline does; DDPMPipeline starts at unet.config.sample_size"
            )
