"""The sampling loop: it walks a list of moves, and knows nothing of their mathematics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.diffusion.denoiser import Model, evaluating
from dvdp.diffusion.replay import Replay
from dvdp.diffusion.sampled import Denoiser
from dvdp.diffusion.solvers import Move, Step


@dataclass(frozen=True)
class SamplingState:
    """What a callback is shown after each step and each transition."""

    u: Tensor  # the normalised state, at the size of `stage`; the images once t is 0
    t: float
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


def pure_noise(
    shape: Sequence[int], key: Tensor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    zeros = torch.zeros(shape, device=device, dtype=dtype)
    return dk.subspace_update(zeros, (0.0, 0.0), (1.0, 1.0), key=key)


def _move_keys(key: Tensor, count: int) -> Tensor:
    """The start is drawn under `key` itself, and each move under the next step counter."""
    counters = F.pad(torch.arange(1, count + 1, device=key.device)[:, None], (1, 0))
    return key + counters.view(count, *[1] * (key.dim() - 1), 2)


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
    steps, keys = [move for move in moves if isinstance(move, Step)], _move_keys(key, len(moves))
    replay = Replay(moves, keys) if steps and cuda_graphs.available(u.device) else None
    # Such a callback may change the model, which is then looked at anew for each step.
    changing = callback is not None and not isinstance(callback, watcher)
    prepare = partial(Denoiser, model, u, conditioning=conditioning, once=changing)
    done, first, history, denoiser = 0, 0, None, None
    with evaluating(model):
        for move, move_key in zip(moves, keys, strict=True):
            if isinstance(move, Step):
                if denoiser is None or changing:
                    first, ahead = done, [move] if changing else steps
                    times = [step.timestep for step in ahead]
                    denoiser = prepare(times, variant=replay and replay.variant)
                if replay and denoiser.replays(u):
                    u, history = replay(denoiser, first, done, u, history)
                    if callback is not None or done == len(steps) - 1:
                        u, history = u.clone(), None if history is None else history.clone()
                else:
                    output = denoiser(u, move.timestep, move.stage)
                    u, history = move.apply(u, output, history, key=move_key)
                t, done = move.s, done + 1
            else:
                u, t = move.apply(u, key=move_key), move.t
            if callback is not None:
                transition = not isinstance(move, Step)
                callback(SamplingState(u, t, move.stage, done, len(steps), transition))
    return u
