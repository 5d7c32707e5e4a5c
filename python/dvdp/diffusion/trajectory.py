"""One run of a sampler: its checked options, its noise, and its way through the loop."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp.diffusion import loop, provenance, solvers
from dvdp.diffusion.denoiser import Model, device_of, first_weight, reduction_of
from dvdp.diffusion.schedule import as_integers
from dvdp.diffusion.solvers import Move, Transition

if TYPE_CHECKING:
    from dvdp.diffusion.process import Process

Seed = int | torch.Generator | Sequence[int] | Sequence[torch.Generator]


@dataclass(frozen=True)
class _GivenTransition(Transition):
    """Takes its detail from full-size noise."""

    source: Tensor

    def apply(self, u: Tensor, *, noise: Tensor | None = None, key: Tensor | None = None) -> Tensor:
        return super().apply(u, noise=dk.downsample(self.source, self.stage))


class Trajectory:
    """Takes the arguments of `Process.sample`. Without weights, a model runs where `like` is."""

    def __init__(
        self,
        process: "Process",
        model: Model,
        shape: Sequence[int],
        like: Tensor | None,
        /,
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
    ) -> None:
        self.process, self.shape = process, as_integers("shape", shape)
        process.check_shape(self.shape, reduction_of(model))
        process.check_network(model)
        unlabelled = isinstance(model, nn.Module) and all(x is None for x in conditioning.values())
        if unlabelled and provenance.lacks_null_label(model):
            raise ValueError("this network was trained without label_dropout, so it needs labels")
        self.clip = process.clips(model) if clip is None else clip
        self._solver = {"sampler": sampler, "eta": eta, "variance": variance, "clip": self.clip}
        self.plan = process.plan(steps=steps, grid=grid, **self._solver)  # type: ignore[arg-type]
        self._key = dk.noise_key(torch.default_generator if seed is None else seed, first=first)
        if self._key.dim() == 2 and len(self._key) != self.shape[0]:
            raise ValueError(f"seed has {len(self._key)} entries for {self.shape[0]} images")

        like = next(x for x in (first_weight(model), like, noise, torch.empty(0)) if x is not None)
        self.device = device_of(model, like) if device is None else torch.device(device)
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self._noise = None if noise is None else self.placed(noise)
        self._model, self._conditioning, self._callback = model, conditioning, callback

    def placed(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype)

    def noise(self, stage: int) -> Tensor:
        """The starting noise, at the size of `stage`."""
        if self._noise is not None:
            return self.process._stage_noise(self._noise, self.shape, stage)
        *batch, height, width = self.process.stage_shape(self.shape, stage)
        blocks = (*batch, height + height % 2, width + width % 2)
        noise = loop.pure_noise(blocks, self._key, self.device, self.dtype)
        return noise[..., :height, :width].contiguous()

    def moves_from(self, start: float) -> Sequence[Move]:
        """The plan, entered at the time `start`."""
        times = [move.t for move in self.plan if isinstance(move, solvers.Step)]
        if start == times[0]:
            return self.plan
        below = [t for t in times if t < start]
        # After a very short step, a second-order one would extrapolate wildly.
        near = below and start - below[0] < (below[0] - (*below, 0)[1]) / 2
        if near and below[0] not in self.process.turning_points:
            del below[0]
        path = (start, *below, 0)
        return solvers.plan(
            self.process.schedule, self.process.prediction, times=path, **self._solver
        )  # type: ignore[arg-type]

    def run(self, u: Tensor, moves: Sequence[Move]) -> Tensor:
        if self._noise is not None and self._noise.shape == self.shape:
            moves = [
                _GivenTransition(*astuple(move), self._noise) if type(move) is Transition else move  # type: ignore[call-arg]
                for move in moves
            ]
        return loop.run(self._model, u, moves, self._key, self._conditioning, self._callback)
