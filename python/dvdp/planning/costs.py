"""What a network costs in each stage, counted and timed, and the speed-ups that follow."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dvdp.common.config import TrainConfig
from dvdp.common.hardware import PRECISIONS, choose_precision
from dvdp.common.progress import say
from dvdp.diffusion.denoiser import Model, fast_path_of
from dvdp.diffusion.loop import SamplingState, watcher
from dvdp.diffusion.process import Process
from dvdp.diffusion.solvers import Step
from dvdp.runs.networks import checkpoint_activations, describe_network, rebuild_network
from dvdp.training.step import StepConfig, TrainStep

# A CPU's batch is cut to this many operations forward, so that the timing takes under a minute.
_CPU_OPERATIONS = 5e10
_WARM_UP = {"cpu": 1, "cuda": 3}  # a GPU tunes its kernels, and captures a graph
_ROUNDS = 5
_ROUND_SECONDS = 10
_SAMPLER_STEPS = 4


@dataclass(frozen=True)
class StageCosts:
    """Of one training step and of one sampling step in each stage, in any unit."""

    training: Sequence[float]
    sampling: Sequence[float]
    conditions: str = ""

    def speedups(self, process: Process, config: TrainConfig) -> dict[str, float]:
        """Over plain diffusion, at the same number of steps."""
        moves = process.plan(config.sampler, config.sample_steps)
        steps = [self.sampling[move.stage] for move in moves if isinstance(move, Step)]
        return {
            "training": self.training[0] / fmean(self.training[: process.stages]),
            "sampling": self.sampling[0] / fmean(steps),
        }


def count_operations(model: nn.Module, shape: Sequence[int], stages: int) -> StageCosts:
    """Those of the convolutions, matrices and attention, for one image."""
    counts = []
    with torch.device("meta"), torch.no_grad():
        hollow: Model = rebuild_network(describe_network(model)).eval()
        if path := fast_path_of(hollow):  # The counter's hooks would turn it off.
            hollow = path.for_training(torch.float32, {}, {})
        for stage in range(stages):
            u = torch.empty(1, shape[0], shape[1] >> stage, shape[2] >> stage)
            with FlopCounterMode(display=False) as counter:
                hollow(u, torch.zeros(1, dtype=torch.int64))
            counts.append(float(counter.get_total_flops()))
    return StageCosts(counts, counts)  # Backward is twice forward at every size.


def time_stages(
    model: nn.Module,
    shape: Sequence[int],
    config: TrainConfig,
    operations: StageCosts,
    device: torch.device,
) -> StageCosts | None:
    """Seconds for the trainer's own step, and for the sampler's."""
    batch, on_gpu = config.batch_size, device.type == "cuda"
    if not on_gpu and not (batch := min(batch, int(_CPU_OPERATIONS / operations.sampling[0]))):
        say("this network is too large to time on a CPU")
        return None
    precision, stages = choose_precision(config.precision, device), len(operations.sampling)
    dtype = PRECISIONS[precision]
    # A step costs the same wherever the turning points are.
    process = config.part(Process, turning_points=range(1, stages))
    if config.activation_checkpointing:
        checkpoint_activations(model)
    step = TrainStep(model.to(device), process, config.part(StepConfig, precision=precision))
    plain = Process(())
    images = torch.rand(batch, *shape, device=device) * 2 - 1

    def clock() -> float:
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def train(stage: int) -> float:
        start = clock()
        step(images, None, stage, 0.0)
        return clock() - start

    def sample(stage: int) -> float:
        marks = []

        def mark(state: SamplingState) -> None:
            if state.step in (1, state.steps):  # The first step bears the set-up.
                marks.append(clock())

        with torch.autocast(device.type, dtype, dtype != torch.float32):
            small = process.stage_shape(images.shape, stage)
            plain.sample(model, small, steps=_SAMPLER_STEPS, seed=0, callback=watcher(mark))
        return (marks[1] - marks[0]) / (_SAMPLER_STEPS - 1)

    with torch.cuda.device(device if on_gpu else -1):
        training = _medians([partial(train, stage) for stage in range(stages)], device)
        plain.adopt(model)  # Only the time counts, not what the samples show.
        # The sampler keeps the graphs of one starting shape, so its stages cannot take turns.
        sampling = [_medians([partial(sample, stage)], device)[0] for stage in range(stages)]
    place = (
        torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    )
    return StageCosts(training, sampling, f"{place}, {precision}, batch {batch}")


def _medians(jobs: list[Callable[[], float]], device: torch.device) -> list[float]:
    for job in jobs * _WARM_UP[device.type]:
        job()
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _ROUND_SECONDS:
        rounds.append([job() for job in jobs])
    return [median(seconds) for seconds in zip(*rounds, strict=True)]
