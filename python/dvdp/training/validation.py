"""The loss on held-out images, at the same times and noise on every visit."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

import dvdp_kernels as dk
from dvdp.common.hardware import PRECISIONS
from dvdp.data.images import Batch
from dvdp.runs.run import Run


@torch.no_grad()
def validation_losses(
    run: Run, held_out: Batch, precision: str, between_batches: Callable[[], None]
) -> dict[str, float]:
    """Each stage's mean loss, and the mean of those."""
    process, device, dtype = run.process, run.device, PRECISIONS[precision]
    count, stages = len(held_out.images), range(process.stages)
    generator = torch.Generator().manual_seed(0)
    times = [process.draw_times(count, stage=stage, generator=generator)[0] for stage in stages]
    labels = {} if held_out.labels is None else {"labels": held_out.labels}
    totals = torch.zeros(len(stages), dtype=torch.float64, device=device)
    batch_size = run.batch_size
    for start in range(0, count, batch_size):
        between_batches()
        rows = slice(start, start + batch_size)
        images = held_out.images[rows].to(device)
        images = images / 127.5 - 1 if images.dtype == torch.uint8 else images
        given: dict[str, Any] = {
            name: v[rows].to(device) for name, v in (held_out.conditioning | labels).items()
        }
        for stage in stages:
            given |= {
                "t": times[stage][rows],
                "key": dk.noise_key(stage, first=start),
            }
            with torch.autocast(device.type, dtype, dtype != torch.float32):
                losses = process.loss(run.model, images, stage=stage, reduction="none", **given)
            totals[stage] += losses.sum()
    means = (totals / count).tolist()
    if not all(map(math.isfinite, means)):
        raise FloatingPointError("the loss is not finite")
    return {"loss": fmean(means)} | {f"loss_stage_{k}": mean for k, mean in enumerate(means)}
