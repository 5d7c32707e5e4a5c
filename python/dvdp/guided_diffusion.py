"""`Process` behind the interface of the diffusion object of openai/guided-diffusion."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

import dvdp_kernels as dk
from dvdp.diffusion.denoiser import (
    Model,
    device_of,
    evaluating,
    first_weight,
    predict,
    reduction_of,
)
from dvdp.diffusion.loop import watcher
from dvdp.diffusion.predictions import image_gains
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import TIMESTEPS
from dvdp.diffusion.solvers import pair


def _times_of(timesteps: Tensor) -> Tensor:
    return torch.as_tensor(timesteps) + 1


class DVDPDiffusion:
    """Takes the place of what `create_gaussian_diffusion` returns. Timesteps run from 0 to 999.

    `steps` and `grid` do the job of `timestep_respacing`, and `variance="forward"` that of
    `sigma_small=False`. The model must not learn its variance.
    """

    num_timesteps = TIMESTEPS

    def __init__(
        self,
        process: Process | None = None,
        *,
        steps: int | Sequence[int] = TIMESTEPS,
        grid: str = "uniform",
        variance: str = "posterior",
    ) -> None:
        self.process = Process() if process is None else process
        self.process.plan(
            "ddpm", steps, grid=grid, variance=variance
        )  # fail now, not after training
        self.steps, self.grid, self.variance = steps, grid, variance

    def q_sample(self, x_start: Tensor, t: Tensor, noise: Tensor | None = None) -> Tensor:
        """The network's input at timesteps of one stage."""
        return self.process.diffuse(x_start, _times_of(t), noise=noise)[0]

    def training_losses(
        self,
        model: Model,
        x_start: Tensor,
        t: Tensor,
        model_kwargs: dict[str, Any] | None = None,
        noise: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """One loss per image. The model is called once for each stage that `t` touches."""
        losses = self.process.loss(
            model, x_start, t=_times_of(t), noise=noise, reduction="none", **(model_kwargs or {})
        )
        return {"loss": losses, "mse": losses}

    def p_sample_loop(
        self, model: Model, shape: Sequence[int], *args: Any, **options: Any
    ) -> Tensor:
        """Sample with DDPM. The arguments are guided-diffusion's, and `shape` is the final one."""
        return self._sample(
            {"sampler": "ddpm", "variance": self.variance}, model, shape, *args, **options
        )

    def ddim_sample_loop(
        self, model: Model, shape: Sequence[int], *args: Any, eta: float = 0.0, **options: Any
    ) -> Tensor:
        """Sample with DDIM. The arguments are guided-diffusion's, and `shape` is the final one."""
        return self._sample({"sampler": "ddim", "eta": eta}, model, shape, *args, **options)

    def _sample(
        self,
        sampler_options: dict[str, Any],
        model: Model,
        shape: Sequence[int],
        noise: Tensor | None = None,
        clip_denoised: bool | None = None,
        denoised_fn: None = None,
        cond_fn: Callable[..., Tensor] | None = None,
        model_kwargs: dict[str, Any] | None = None,
        device: torch.device | str | None = None,
        progress: bool = False,
    ) -> Tensor:
        if denoised_fn is not None:
            raise ValueError("denoised_fn is not supported: a step never forms a full-size x₀")
        self.process.check_shape(shape, reduction_of(model))
        self.process.check_network(model)
        if device is None and (weight := first_weight(model)) is not None:
            device = device_of(model, weight)
        total = self.steps if isinstance(self.steps, int) else len(self.steps)
        with evaluating(model), tqdm(total=total, disable=not progress) as bar:
            return self.process.sample(
                model if cond_fn is None else self._classifier_guided(model, cond_fn),
                shape,
                steps=self.steps,
                grid=self.grid,
                clip=self.process.clips(model) if clip_denoised is None else clip_denoised,
                noise=noise,
                device=device,
                callback=watcher(lambda state: bar.update(not state.transition)),
                **sampler_options,
                **(model_kwargs or {}),
            )

    def _classifier_guided(self, model: Model, cond_fn: Callable[..., Tensor]) -> Model:
        """Add `cond_fn`, the gradient of log p(y | u), to the score that the model implies."""
        schedule = self.process.schedule

        def guided(u: Tensor, timesteps: Tensor, **conditioning: Any) -> Tensor:
            t = schedule.time_of(timesteps[0]).item()
            level = schedule.at(self.process.stage_of(t), t)
            # The image's estimate moves by b²/a times the gradient, which is 0 in pure noise.
            gain = level.b**2 / level.a / image_gains(self.process.prediction, level)[1]
            output = predict(model, u, timesteps, conditioning)
            gradient = cond_fn(u, timesteps, **conditioning)
            return dk.reverse_step(output, gradient, (1.0, 1.0), pair(gain * ~level.pure_noise))

        return guided


class StageSampler:
    """A `schedule_sampler` for `TrainLoop` that draws a stage, then timesteps within it.

    That is the paper's distribution, and a batch takes one network call.
    """

    def __init__(self, diffusion: DVDPDiffusion) -> None:
        self.process = diffusion.process

    def sample(self, batch_size: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
        t, _ = self.process.draw_times(batch_size, device=device)
        return t - 1, torch.ones(batch_size, device=device)
