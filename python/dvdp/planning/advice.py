"""Chooses turning points from the energy in each band of the data. See docs/planning.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.config import TrainConfig, read_toml
from dvdp.common.progress import progress_bar
from dvdp.common.ranks import choose_device
from dvdp.data.images import Images, Reading
from dvdp.data.sources import open_images
from dvdp.diffusion.likelihood import band_energies, discarded_nats
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import COARSE, DETAIL, TIMESTEPS, Table
from dvdp.evaluation.inputs import Selection
from dvdp.planning.costs import StageCosts, count_operations, time_stages
from dvdp.runs.latents import Autoencoder, vae_reduction
from dvdp.runs.new_networks import check_network, new_network, planned_reduction
from dvdp.training.settings import new_config

# A band is dropped once lambda_min of it is this far under the noise: -50 dB.
DROWNED = 1e-5
# Shorter stages leave a sampler too few steps to cross them.
SHORTEST_STAGE = 100
# A turning point must take this share off the operations of sampling.
LEAST_SAVING = 0.1
# A smaller stage saves little, and takes a full share of the training steps.
SMALLEST_SIDE = 8
_PRECISION = 10
_MOST_TURNING_POINTS = 5
_IMAGES, _LATENTS = 2048, 256
_BATCH_PIXELS = 2**20


def plan(
    data: Any, *, config: str | PathLike[str] | None = None, measure: bool = True, **settings: Any
) -> dict[str, Any]:
    """The bands of `data`, candidate turning points with their costs, and a recommendation.

    `data`, `config` and `settings` are those of `train`. `measure` times the network.
    """
    settings = (read_toml(config) if config else {}) | settings
    chosen = replace(new_config(settings, data, None), conditional=False)
    own, device = chosen.part(Process), choose_device(chosen.device)
    reduction = planned_reduction(chosen, None) * vae_reduction(chosen.vae)
    checked = own if "turning_points" in settings else Process(())
    checked.check_shape((1, 1, *chosen.size), reduction)
    checked.plan(chosen.sampler, chosen.sample_steps)
    possible = _most_halvings(chosen, reduction)
    own_fits = not any(side % (reduction << own.stages - 1) for side in chosen.size)
    own_fits = own_fits and own.stages <= chosen.sample_steps
    levels = max(possible, own_fits * (own.stages - 1))

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        with TemporaryDirectory(prefix="dvdp-plan-") as scratch:
            read_as = replace(chosen, cache_gb=0)
            if chosen.latents:  # They are encoded already.
                size = tuple(side // vae_reduction(chosen.vae) for side in chosen.size)
                read_as = replace(read_as, size=size, vae=None)
            images = open_images(data, read_as, Path(scratch, "cache"), Reading(conditioning={}))
            energies, shape, count = _measure_bands(images, read_as, levels, device)
        model = new_network(chosen, shape[0])
        check_network(model, shape[0], 0)
        operations = count_operations(model, shape, levels + 1)
        timing = time_stages(model, shape, chosen, operations, device) if measure else None

    sizes = band_sizes(shape, levels)
    points = earliest_points(own, (energies / sizes)[:possible])
    ladder = [points[:length] for length in range(len(points) + 1)]
    recommended = _worthwhile(ladder, own, chosen, operations)
    candidates = ladder + [tuple(own.turning_points)] * (
        own_fits and own.turning_points not in ladder
    )

    def assess(points: tuple[int, ...]) -> dict[str, Any]:
        process = replace(own, turning_points=points)
        return {
            "turning_points": list(points),
            "discarded_nats": discarded_nats(process.schedule, energies).tolist(),
            "predicted_speedup": operations.speedups(process, chosen),
            "measured_speedup": timing.speedups(process, chosen) if timing else None,
        }

    shown = own if "turning_points" in settings else replace(own, turning_points=recommended)
    return {
        "recommended": list(recommended),
        "candidates": [assess(points) for points in candidates],
        "configured": list(own.turning_points),
        "shown": list(shown.turning_points),
        "bands": _describe_bands(shown, shape, energies, sizes),
        "shape": list(shape),
        "images": count,
        "sampling": {"sampler": chosen.sampler, "steps": chosen.sample_steps},
        "measured_on": timing.conditions if timing else None,
    }


def _most_halvings(config: TrainConfig, reduction: int) -> int:
    count, smallest = 0, SMALLEST_SIDE * vae_reduction(config.vae)
    while count < min(_MOST_TURNING_POINTS, config.sample_steps - 1) and all(
        side % (reduction << count + 1) == 0 and side >> count + 1 >= smallest
        for side in config.size
    ):
        count += 1
    return count


def _measure_bands(
    images: Images, config: TrainConfig, levels: int, device: torch.device
) -> tuple[Table, tuple[int, ...], int]:
    """An image's mean energy in each band, the shape that the process sees, and the count."""
    vae = Autoencoder(config.vae, device) if config.vae else None
    indices = Selection.of(images, _LATENTS if vae else _IMAGES).indices
    height, width = images.shape[1:]
    size = vae.images_at_once(height, width) if vae else max(1, _BATCH_PIXELS // (height * width))

    def batches() -> Iterator[Tensor]:
        for start in progress_bar("bands", range(0, len(indices), size), leave=False, delay=2):
            pixels = torch.from_numpy(images.read(indices[start : start + size])[0])
            pixels = pixels / 127.5 - 1 if pixels.dtype == torch.uint8 else pixels
            if vae:
                mean, deviation = vae.encode(pixels).cpu().unbind(1)
                pixels = mean + deviation * torch.randn_like(mean)
            yield pixels

    total = np.zeros(levels + 1)
    for batch in batches():
        total += band_energies(batch, levels).sum(0).numpy()
    if not np.isfinite(total).all():
        raise ValueError("the images hold NaN or infinite values")
    return total / len(indices), tuple(batch.shape[1:]), len(indices)


def band_sizes(shape: Sequence[int], levels: int) -> Table:
    """How many independent values each level's detail has, and then all that is left."""
    kept = np.prod(shape) / 4.0 ** np.arange(levels + 1)
    return kept - np.append(kept[1:], 0)


def signal_to_noise(process: Process, level: int, power: float) -> Table:
    """Of a band with this mean square, at t = 1 and on, for as long as the process holds it."""
    schedule, last = process.schedule, process.stages - 1
    times = np.arange(1, schedule.bounds[min(level, last) + 1] + 1)
    stages = schedule.stage_at[times]
    place = stages, times, np.where(stages == level, DETAIL, COARSE)
    ratio = power * (schedule.signal[place] / schedule.noise[place]) ** 2
    return np.where((times == TIMESTEPS) & schedule.ends_in_pure_noise, 0, ratio)


def earliest_points(process: Process, powers: Table) -> tuple[int, ...]:
    """For each band in turn, the first time at which it has drowned.

    The measure is the coarse band's noise, which does not depend on how the detail fades.
    """
    points: tuple[int, ...] = ()
    for level, power in enumerate(powers):
        first = (points[-1] if points else 0) + SHORTEST_STAGE
        times = np.arange(first, TIMESTEPS - SHORTEST_STAGE + 1, _PRECISION)
        noise = replace(process, turning_points=points).schedule.noise[level, times, COARSE]
        drowned = times[power * (process.lambda_min / noise) ** 2 <= DROWNED]
        if not len(drowned):
            break
        points = (*points, int(drowned[0]))
    return points


def _worthwhile(
    ladder: list[tuple[int, ...]], process: Process, config: TrainConfig, costs: StageCosts
) -> tuple[int, ...]:
    best, speedup = ladder[0], 1.0
    for points in ladder[1:]:
        new = costs.speedups(replace(process, turning_points=points), config)["sampling"]
        if speedup / new > 1 - LEAST_SAVING:
            break
        best, speedup = points, new
    return best


def _describe_bands(
    process: Process, shape: Sequence[int], energies: Table, sizes: Table
) -> list[dict[str, Any]]:
    return [
        {
            "kind": "detail" if level < len(sizes) - 1 else "coarse",
            "size": list(process.stage_shape(shape, level)[1:]),
            "values": int(size),
            "power": float(energy / size),
            "snr": signal_to_noise(process, level, energy / size).tolist(),
        }
        for level, (energy, size) in enumerate(zip(energies, sizes, strict=True))
    ]
