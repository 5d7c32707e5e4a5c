"""The sampling loop: it walks a list of moves, and knows nothing of their mathematics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.denoiser import Model, evaluating
from dvdp.diffusion.solvers import Move, Step
from dvdp.unet.fast.replay import denoiser


@dataclass(frozen=True)
class SamplingState:
    """What a callback is shown after each step and each transition."""

    u: Tensor  # the normalised state, at the size of `stage`; the images once t is 0
    t: int
    stage: int
    step: int  # network calls made so far
    steps: int  # network calls in all
    transition: bool  # the state has just grown, without a network call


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
    timesteps = [move.t - 1 for move in moves if isinstance(move, Step)]
    done, steps = 0, len(timesteps)
    history = None
    with evaluating(model):
        denoise = denoiser(model, u, timesteps, conditioning)
        for move, move_key in zip(moves, _move_keys(key), strict=False):
            if isinstance(move, Step):
                u, history = move.apply(u, denoise(u, move.t - 1), history, key=move_key)
                t, done = move.s, done + 1
            else:
                u, t = move.apply(u, key=move_key), move.t
            if callback is not None:
                callback(SamplingState(u, t, move.stage, done, steps, not isinstance(move, Step)))
    return u
