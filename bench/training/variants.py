"""Three changes to training that the experiments try, and that the trainer does not offer."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import dvdp
import dvdp_kernels as dk
from dvdp.training.batches import stage_of_step

STAGE_SHARES = (2, 2, 1)


class ToldStage(dvdp.UNet):
    """Has a learnt embedding of the stage beside that of the time."""

    def __init__(self, config: dvdp.UNetConfig, process: dvdp.Process) -> None:
        super().__init__(replace(config, classes=process.stages - 1))
        self.null_label = None
        self.register_buffer("stage_at", torch.from_numpy(process.schedule.stage_at[1:].copy()))

    def forward(self, u: Tensor, t: Tensor) -> Tensor:
        return super().forward(u, t, self.stage_at[t])


class WeightedLoss(dvdp.UNet):
    """Scales each band's gradient by the signal's share of it, which makes v's loss that of ε.

    The weights average 1 in each stage, so that the stages keep their balance.
    """

    def __init__(self, config: dvdp.UNetConfig, process: dvdp.Process) -> None:
        super().__init__(config)
        schedule = process.schedule
        stages, times = schedule.stage_at[1:], np.arange(1, len(schedule.stage_at))
        shares = (schedule.signal / schedule.norm)[stages, times] ** 2
        for stage in range(process.stages):
            shares[stages == stage] /= np.mean(shares[stages == stage] @ (0.75, 0.25))
        self.register_buffer("shares", torch.from_numpy(shares).float())

    def forward(self, u: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        output = super().forward(u, t, labels).float()
        if output.requires_grad:
            output.register_hook(lambda grad: dk.subspace_update(grad, self.shares[t].unbind(1)))
        return output


def network(arm: str, config: dvdp.TrainConfig, channels: int) -> dvdp.UNet | None:
    """The arm's own network, if it has one."""
    kind = {"told-stage": ToldStage, "loss-weights": WeightedLoss}.get(arm)
    torch.manual_seed(config.seed)
    return kind and kind(config.part(dvdp.UNetConfig, channels=channels), config.part(dvdp.Process))


def stage_draws(arm: str) -> AbstractContextManager[Any]:
    """Inside this, the trainer draws its stages as the arm does."""
    pool = np.repeat(np.arange(len(STAGE_SHARES)), STAGE_SHARES).tolist()

    def draw(seed: int, step: int, stages: int) -> int:
        return pool[stage_of_step(seed, step, len(pool))]

    shared = arm == "stage-shares"
    return patch("dvdp.training.loop.stage_of_step", draw) if shared else nullcontext()
