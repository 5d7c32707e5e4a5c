"""What each step trains on: a function of the seed, the rank and the step alone."""

import os
import signal
from collections.abc import Generator
from contextlib import closing
from enum import IntEnum
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dvdp.common.config import TrainConfig
from dvdp.common.ranks import Ranks
from dvdp.data.images import Batch, Images
from dvdp.data.streams import StreamImages
from dvdp.training.signals import STOP_SIGNALS
from dvdp_kernels import runtime

_MOST_WORKERS = 8


class Stream(IntEnum):
    """Independent uses of a run's seed. The numbers are part of what makes resuming exact."""

    WEIGHTS = 0
    ORDER = 1
    STAGE = 2
    BATCH = 3
    NOISE = 4
    LATENTS = 8


def _rng(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


def seed_torch(seed: int, stream: Stream, *place: int, cuda: bool = False) -> None:
    number = int(_rng(seed, stream, *place).integers(2**63))
    torch.default_generator.manual_seed(number)
    if cuda:
        torch.cuda.manual_seed(number)


def stage_of_step(seed: int, step: int, stages: int) -> int:
    """Uniform, and the same on every rank. Each round of `stages` steps holds every stage once."""
    return int(_rng(seed, Stream.STAGE, step // stages).permutation(stages)[step % stages])


def _flips(config: TrainConfig, rank: int, step: int, count: int) -> np.ndarray:
    """Also seeds the step's crops and transforms."""
    seed_torch(config.seed, Stream.BATCH, rank, step)
    return (torch.rand(count, device="cpu") < 0.5).numpy() & config.flip


class Batches(Dataset[Batch]):
    """Item i is this rank's share of the batch that follows i finished steps."""

    def __init__(self, images: Images, config: TrainConfig, rank: int, ranks: int) -> None:
        self.images, self.config, self.rank = images, config, rank
        self.share = config.batch_size // ranks
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def indices(self, step: int) -> np.ndarray:
        """A stretch of endless shuffled epochs, so a batch may be larger than the data."""
        start, count = step * self.config.batch_size + self.rank * self.share, len(self.images)
        end, pieces = start + self.share, []
        for epoch in range(start // count, (end - 1) // count + 1):
            if epoch != self._epoch:
                self._order = _rng(self.config.seed, Stream.ORDER, epoch).permutation(count)
                self._epoch = epoch
            pieces.append(self._order[max(0, start - epoch * count) : end - epoch * count])
        return np.concatenate(pieces)

    def __getitem__(self, step: int) -> Batch:
        flips = _flips(self.config, self.rank, step, self.share)
        return self.images.batch(self.indices(step), flips)


def _stream_batches(
    stream: StreamImages, config: TrainConfig, ranks: Ranks, steps: range
) -> Generator[Batch, None, None]:
    """Ranks that see the same items share them out. Otherwise the stream has done that itself."""
    share = config.batch_size // ranks.count
    highest, lowest = ranks.largest(stream.checksum, -stream.checksum)
    taken, first = (config.batch_size, ranks.rank * share) if highest == -lowest else (share, 0)
    items = stream.items_from((steps.start - stream.first_step) * taken)
    for step in steps:
        own = list(islice(items, taken))[first : first + share]
        flips = _flips(config, ranks.rank, step, share)
        start = (step - stream.first_step) * taken + first
        yield stream.as_batch(stream.examples_of(own, range(start, start + share)), flips)


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Ctrl-C and job schedulers signal every process, and the trainer must live to save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def load_batches(
    images: Images, config: TrainConfig, ranks: Ranks, steps: range
) -> Generator[Batch, None, None]:
    """This rank's batches for `steps`."""
    if images.stream is None:
        batches = _indexed_batches(images, config, ranks, steps)
    else:
        batches = _stream_batches(images.stream, config, ranks, steps)
    with closing(batches):
        for step, batch in zip(steps, batches, strict=True):
            seed_torch(config.seed, Stream.LATENTS, ranks.rank, step)
            yield images.finish(batch)


def _indexed_batches(
    images: Images, config: TrainConfig, ranks: Ranks, steps: range
) -> Generator[Batch, None, None]:
    """Made ahead by workers, and pinned where there is a GPU."""
    on_gpu, workers = ranks.device.type == "cuda", config.workers
    if workers is None:
        # On a CPU the network needs every core, and takes far longer than a batch.
        cores = len(os.sched_getaffinity(0)) if on_gpu and hasattr(os, "sched_getaffinity") else 0
        spare = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
        workers = max(0, min(_MOST_WORKERS, spare))
    loader = DataLoader(
        Batches(images, config, ranks.rank, ranks.count),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=_leave_signals_to_the_trainer,
        # Every other start method runs the user's script again in each worker.
        multiprocessing_context="fork" if workers else None,
    )
    batches = iter(loader)
    try:
        yield from batches
    finally:
        if workers:  # They ignore SIGTERM, so Python would wait for them for ever at exit.
            runtime.stop_workers(batches)
