"""The sampling loop: it walks a list of moves, and knows nothing of their mathematics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.diffusion.conditioning import at_stage
from dvdp.diffusion.denoiser import Denoiser, Model, evaluating, fast_path_of, predict
from dvdp.diffusion.guidance import Guided
from dvdp.diffusion.solvers import Move, Step
from dvdp_kernels import runtime


@dataclass(frozen=True)
class SamplingState:
    """What a callback is shown after each step and each transition."""

    u: Tensor  # the normalised state, at the size of `stage`; the images once t is 0
    t: int
    stage: int
    step: int  # network calls made so far
    steps: int  # network calls in all
    transition: bool  # the state has just grown, without a network call


class watcher:  # Used as a decorator, and so named like one.
    """Marks a callback that never changes the model, whose weights are then read only once."""

    def __init__(self, callback: Callable[[SamplingState], object]) -> None:
        self._callback = callback

    def __call__(self, state: SamplingState) -> object:
        return self._callback(state)


class _Guidance(NamedTuple):
    scale: float
    null_label: int

    def __call__(self, network: Any) -> Model:
        network.null_label = self.null_label
        return Guided(network, self.scale)


def denoiser(
    model: Model, u: Tensor, timesteps: Sequence[int], conditioning: dict[str, Any]
) -> Denoiser:
    """`model` as a function of the state and one of `timesteps`, for a trajectory from `u`."""
    network, guidance, labels = model, None, conditioning.get("labels")
    if type(model) is Guided and model.interval is not None and not runtime.is_hooked(model):
        always = Guided(model.model, model.scale, model.unconditional)
        inside, outside = (denoiser(m, u, timesteps, conditioning) for m in (always, model.model))
        return lambda u, t: (inside if model.applies(t) else outside)(u, t)
    by_label = type(model) is Guided and not model.unconditional and labels is not None
    if by_label and not runtime.is_hooked(model):
        network, guidance = model.model, _Guidance(model.scale, model.null_label)
    if (
        conditioning.keys() <= {"labels"}
        and isinstance(labels, Tensor | None)
        and (guidance is None or isinstance(guidance.scale, int | float))
        and u.numel() > 0
        and not _is_observed(u)
        and (path := fast_path_of(network))
        and next(network.parameters()).device == u.device  # type: ignore[attr-defined]
    ):
        return path.for_sampling(u, timesteps, labels, guidance)
    return _plain(model, conditioning)


def _plain(model: Model, conditioning: dict[str, Any]) -> Denoiser:
    return lambda u, t: predict(model, u, torch.full((len(u),), t, device=u.device), conditioning)


def _of_a_changing(model: Model, start: Tensor, conditioning: dict[str, Any]) -> Denoiser:
    """Looks at the model anew for each step. Only graphs repay another copy of the weights."""
    if not cuda_graphs.available(start.device):
        return _plain(model, conditioning)
    return lambda u, t: denoiser(model, start, [t], conditioning)(u, t)


def _is_observed(u: Tensor) -> bool:
    """Whether a compiler, a capture or the like expects to see every op."""
    capturing = u.is_cuda and torch.cuda.is_current_stream_capturing()
    return runtime.is_observed() or runtime.is_transformed() or capturing


def pure_noise(
    shape: Sequence[int], key: Tensor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    zeros = torch.zeros(shape, device=device, dtype=dtype)
    return dk.subspace_update(zeros, (0.0, 0.0), (1.0, 1.0), key=key)


def _move_keys(key: Tensor) -> Iterator[Tensor]:
    """The start is drawn under `key` itself, and each move under the next step counter."""
    next_step = torch.tensor([0, 1], device=key.device)
    while True:
        key = key + next_step
        yield key


@torch.no_grad()
def run(
    model: Model,
    u: Tensor,
    moves: Sequence[Move],
    key: Tensor,
    conditioning: dict[str, Any],
    callback: Callable[[SamplingState], object] | None = None,
) -> Tensor:
    """Take the state `u` through `moves`: one launch of our kernels each, and no host read."""
    timesteps = [move.timestep for move in moves if isinstance(move, Step)]
    done, steps = 0, len(timesteps)
    history = None
    with evaluating(model):
        stage = None
        for move, move_key in zip(moves, _move_keys(key), strict=False):
            if isinstance(move, Step):
                if stage is None or (move.stage != stage and conditioning.keys() - {"labels"}):
                    stage, given = move.stage, at_stage(conditioning, u.shape, move.stage)
                    if callback is None or isinstance(callback, watcher):
                        denoise = denoiser(model, u, timesteps, given)
                    else:
                        denoise = _of_a_changing(model, u, given)
                u, history = move.apply(u, denoise(u, move.timestep), history, key=move_key)
                t, done = move.s, done + 1
            else:
                u, t = move.apply(u, key=move_key), move.t
            if callback is not None:
                callback(SamplingState(u, t, move.stage, done, steps, not isinstance(move, Step)))
    return u
