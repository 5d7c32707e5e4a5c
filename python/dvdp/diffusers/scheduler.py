"""`Process` behind the interface of a diffusers scheduler."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_ddpm import DDPMSchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusers.plans import VARIANCE_TYPES, Plan, sample_scale, stock_times
from dvdp.diffusion.denoiser import Model
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import COARSE, TIMESTEPS, check_choice
from dvdp.diffusion.solvers import Step
from dvdp.runs.diffusers_configs import (
    process_of,
    scheduler_config,
    scheduler_options,
    stock_fields,
)

Generators = torch.Generator | list[torch.Generator] | None
Size = int | Sequence[int]


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _key_from(generator: Generators) -> Tensor | None:
    return None if generator is None else dk.noise_key(generator)


class DVDPScheduler(SchedulerMixin, ConfigMixin):
    """A scheduler whose `step` doubles the sample's sides at each turning point.

    A loop starts from noise of `start_shape(final_shape)`, or of the final shape if it calls
    `scale_model_input`. `step` refuses one that would end at a size that nobody chose.
    Timesteps are the network's: 0 to 999, or floats for flow matching and EDM.
    """

    order = 1

    @register_to_config
    def __init__(
        self,
        turning_points: Sequence[int] = (300, 600),
        prediction_type: str | None = None,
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
        noise_schedule: str | Sequence[float] = "linear",
        beta_start: float | None = None,
        beta_end: float | None = None,
        rescale_betas_zero_snr: bool = False,
        shift: float | None = None,
        sigma_min: float | None = None,
        sigma_max: float | None = None,
        sigma_data: float | None = None,
        rho: float | None = None,
        time_distribution: str = "uniform",
        time_mean: float | None = None,
        time_std: float | None = None,
        set_alpha_to_one: bool = True,
        like_diffusers: bool = True,
    ) -> None:
        check_choice("variance_type", variance_type, VARIANCE_TYPES)
        if num_train_timesteps != TIMESTEPS:
            raise ValueError(f"num_train_timesteps must be {TIMESTEPS}, got {num_train_timesteps}")
        self.process = process_of(self.config)
        own_grid = self.process.turning_points or self.process.schedule.base.continuous
        if timestep_spacing != "trailing" and (own_grid or grid != "uniform"):
            raise ValueError(
                "with turning points, a grid, a flow or EDM, timestep_spacing must be 'trailing'"
            )
        if sample_size is not None:
            self.process.check_shape((1, *height_and_width(sample_size)))
        # Other schedulers would put their own defaults in the place of those listed as ours.
        settled = scheduler_config(self.process) | {"like_diffusers": like_diffusers}
        self.register_to_config(_use_default_values=[], **settled, **stock_fields(self.process))
        self._default_clip: bool | None = None
        if clip_sample is None:
            self._set_default_clip(True)
        self._final_sizes: set[tuple[int, ...]] = set()
        self._start_sizes: set[tuple[int, ...]] = set()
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

    @cached_property
    def alphas_cumprod(self) -> Tensor:
        """For each of the 1000 times, the signal's share of the variance, in the coarse band."""
        schedule = self.process.schedule
        level = schedule.at(schedule.stage_at[1:], np.arange(1, TIMESTEPS + 1))
        return torch.from_numpy(1 / (1 + (level.b / level.a)[:, COARSE] ** 2)).float()

    @property
    def init_noise_sigma(self) -> float:
        self._noise_is_a_pipelines = True  # Stock pipelines ask when they make full-size noise.
        # Nothing else tells them from a loop that has kept a shape from `start_shape`.
        self._in_stock_pipeline |= (
            sys._getframe(1).f_globals.get("__name__", "").startswith("diffusers.")
        )
        if self.process.noise_schedule != "edm":
            return 1.0
        return float(np.hypot(self.process.schedule.noise[-1, TIMESTEPS, COARSE], 1))

    def start_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the noise that grows into images of `shape`."""
        self.process.check_shape(shape)
        start = self.process.stage_shape(shape, self.process.stages - 1)
        self._final_sizes.add(tuple(shape[-2:]))
        self._start_sizes.add(start[-2:])
        return start

    def scale_model_input(self, sample: Tensor, timestep: Tensor | float | None = None) -> Tensor:
        """The network's input. Starting noise of the final size is brought to the smallest."""
        self._scaled = True
        if timestep is not None and self._is_full_size_noise(sample, timestep):
            self.process.check_shape(sample.shape)
            sample = dk.downsample(sample, self.process.stages - 1)
        return self._rescaled(sample, timestep, -1)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Sequence[float] | Tensor | None = None,
        sigmas: Sequence[float] | None = None,
    ) -> None:
        """Plan that many network calls, or calls at `timesteps`, and forget any earlier run.

        A flow also takes `sigmas`: its shares of noise, before the shift.
        """
        given = [x for x in (num_inference_steps, timesteps, sigmas) if x is not None]
        if len(given) > 1:
            raise ValueError("pass num_inference_steps or else timesteps or sigmas, not both")
        if sigmas is not None and self.process.noise_schedule != "flow":
            raise ValueError("only a flow takes sigmas: pass num_inference_steps or timesteps")
        self._settle_clip()
        times: Any = num_inference_steps
        if timesteps is not None:
            times = self.process.schedule.time_of(timesteps).tolist()
        elif sigmas is not None:
            times = [round(float(sigma) * TIMESTEPS, 4) for sigma in sigmas]
        elif num_inference_steps is not None:
            times = stock_times(self.process, self.config, num_inference_steps) or times
        self._planning = self.process, self.config, times, num_inference_steps
        self.plan = plan = Plan(*self._planning)
        self._plans = {(0.0, False): plan}
        self._history: tuple[float, Tensor] | None = (
            None  # the time it is meant for, and the signal
        )
        self._noise: Tensor | None = None  # that the run started from, if of the final size
        self._scaled = self._noised = self._noise_is_a_pipelines = self._in_stock_pipeline = False
        self.timesteps = torch.tensor(list(plan.steps), device=device)
        self.num_inference_steps = len(plan.steps)

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
        variance_noise: Tensor | None = None,
        eta: float = 0.0,
        use_clipped_model_output: bool = False,
    ) -> DDPMSchedulerOutput | tuple[Tensor, Tensor]:
        """One reverse step, and the transition too if it lands on a turning point.

        `variance_noise` replaces the noise of the step, not that of a transition.
        `pred_original_sample` is the estimate of the images, averaged down to this stage's size.
        """
        options = eta, use_clipped_model_output
        if options not in self._plans:
            self._plans[options] = Plan(*self._planning, *options)
        plan = self._plans[options]
        step = plan.step_at(timestep)
        if self.process.noise_schedule == "edm" and not self._scaled:
            raise ValueError("with EDM, the network's input must come from scale_model_input")
        if isinstance(generator, list) and len(generator) == 1:
            generator = generator[0]
        if isinstance(generator, list) and len(generator) != len(sample):
            raise ValueError(f"got {len(generator)} generators for {len(sample)} samples")
        if step is plan.first:
            sample = self._start(sample, model_output, step)
        self._check_size(sample, step.stage)

        history = None
        if plan.reads_output_twice:
            history = model_output
        elif (
            self._history and self._history[0] == step.t and self._history[1].shape == sample.shape
        ):
            history = self._history[1]
        noise, key = variance_noise, None
        if step.noise_gain is not None and noise is None:
            if self.process.turning_points:
                key = _key_from(generator)
            else:  # Slower, but then a generator gives the images that it gives in diffusers.
                noise = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        result, signal = step.apply(sample, model_output, history, noise=noise, key=key)
        assert signal is not None
        self._history = step.s, signal

        if transition := plan.transitions.get(step.s):
            if self._noise is None:
                result = transition.apply(result, key=_key_from(generator))
            else:
                result = transition.apply(
                    result, noise=dk.downsample(self._noise, transition.stage)
                )
        results = result.to(sample.dtype), plan.image_of(signal, step).to(sample.dtype)
        return DDPMSchedulerOutput(*results) if return_dict else results

    def draw_timesteps(
        self,
        batch_size: int,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Training timesteps that share a stage, as `add_noise` needs."""
        t, _ = self.process.draw_times(batch_size, generator=generator, device=device)
        return self.process.network_time(t)

    def add_noise(
        self, original_samples: Tensor, noise: Tensor, timesteps: Tensor | float
    ) -> Tensor:
        """The noisy sample, at the size of the timesteps' stage.

        `noise` has that size, or that of `original_samples`.
        """
        noisy, _ = self._diffuse(self.process, original_samples, noise, timesteps)
        self._noised = True
        if (size := tuple(original_samples.shape[-2:])) not in self._final_sizes:
            self._final_sizes.add(size)
            self._settle_clip()
        return self._rescaled(noisy, timesteps, 1).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Tensor | float, noise: Tensor) -> Tensor:
        """`add_noise`, as the schedulers of flow matching call it."""
        return self.add_noise(sample, noise, timestep)

    def get_target(self, sample: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        """What the network should predict for `add_noise` of the same arguments."""
        return self._diffuse(self.process, sample, noise, timesteps)[1]

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor | float) -> Tensor:
        return self._diffuse(self._v_process, sample, noise, timesteps)[1]

    @staticmethod
    def _diffuse(process: Process, sample: Tensor, noise: Tensor, timesteps: Any) -> Any:
        return process.diffuse(sample, process.schedule.time_of(timesteps), noise=noise)

    def _rescaled(self, x: Tensor, timesteps: Any, power: int) -> Tensor:
        """From the network's input to a loop's sample, or back."""
        if self.process.noise_schedule != "edm":
            return x
        t = self.process.schedule.time_of(timesteps).flatten()
        scale = sample_scale(self.process, self.process.stage_of(float(t[0])), t.numpy())
        return x * torch.from_numpy(scale**power).to(x).view(-1, *(1,) * (x.dim() - 1))

    def _is_full_size_noise(self, sample: Tensor, timestep: Tensor | float) -> bool:
        if self.process.stages == 1 or self._noised:
            return False
        first = bool((torch.as_tensor(timestep).cpu() == self.plan.first.timestep).all())
        if sample.shape[-2:] in self._start_sizes:
            if first and self._in_stock_pipeline:
                raise ValueError(
                    f"noise of size {tuple(sample.shape[-2:])} may be the final size, or the one "
                    "that start_shape returned: give this pipeline scheduler.with_options()"
                )
            return False
        chosen = self.config.sample_size
        chosen = self._final_sizes if chosen is None else {height_and_width(chosen)}
        end = tuple(side << self.process.stages - 1 for side in sample.shape[-2:])
        return first and (end not in chosen or self._noise_is_a_pipelines)

    def _start(self, sample: Tensor, model_output: Tensor, step: Step) -> Tensor:
        """Noise of the final size gives the first state, and later the detail of each stage."""
        self._noise = None
        if step.stage and model_output.shape == self.process.stage_shape(sample.shape, step.stage):
            self._final_sizes.add(tuple(sample.shape[-2:]))
            self._noise = sample / self.init_noise_sigma
            return dk.downsample(sample, step.stage)
        return sample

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
                f"the scheduler's sample_size {final}: unset that, or start from noise of size "
                f"{start}. "
                "DVDPPipeline does; DDPMPipeline starts at unet.config.sample_size"
            )
