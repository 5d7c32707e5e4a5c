"""Images from an `IterableDataset`, or anything else that can be read again from its start."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dvdp.common.config import TrainConfig
from dvdp.common.progress import progress_bar, say
from dvdp.data.datasets import PROBED_ITEMS, DatasetImages, same_draws
from dvdp.data.images import Reading

_CHUNK = 64  # items that are read under one seed
_MOST_COUNTED = 100_000  # items that are read to find the classes, since a stream may not end


def is_stream(data: Any) -> bool:
    restarts = isinstance(data, Iterable) and not isinstance(data, Iterator)
    return isinstance(data, IterableDataset) or (restarts and not hasattr(data, "__getitem__"))


def one_pass(stream: Any, seed: int = 0, epoch: int = 0) -> Iterator[Any]:
    """Its items, with torch's, NumPy's and Python's generators seeded for it alone."""
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    items = None
    for chunk in count():
        with same_draws(int(np.random.SeedSequence((seed, epoch, chunk)).generate_state(1)[0])):
            items = iter(stream) if items is None else items
            taken = list(islice(items, _CHUNK))
        if not (taken or chunk):
            raise ValueError("the dataset is empty, or cannot be read again from its start")
        yield from taken
        if len(taken) < _CHUNK:
            return


class StreamImages(DatasetImages):
    """Its length and indices are those of the first few items, which stand for the rest."""

    first_step = 0  # the step at which the run began to read it

    def __init__(self, stream: Any, config: TrainConfig, reading: Reading) -> None:
        if config.workers:
            raise ValueError(
                "an IterableDataset is read in the training process: leave workers unset, "
                "and pass DataLoader(dataset, batch_size=None, num_workers=N) as the data"
            )
        self.stream, self._source, self._seed = self, stream, config.seed
        kept = max(PROBED_ITEMS, config.val_count * bool(config.val_split))
        kept = max(kept, config.eval_count * bool(config.eval_every))
        head = list(islice(one_pass(stream, self._seed), kept))
        described = (
            stream if isinstance(stream, IterableDataset) else getattr(stream, "dataset", stream)
        )
        super().__init__(head, config, reading, described)
        self.fingerprint = "a stream"
        self.checksum = self._checksum(head)
        self._repeats = self.checksum == self._checksum(one_pass(stream, self._seed))
        if not self._repeats:
            self.facts = {"probes": None}
            say("the dataset gives other items each time it starts, so resuming will not be exact")

    def _probed(self) -> np.ndarray:
        return np.arange(min(len(self), PROBED_ITEMS))

    def _checksum(self, items: Iterable[Any]) -> int:
        images = (self._parts(item).image for item in islice(items, PROBED_ITEMS))
        return zlib.crc32(np.array([zlib.crc32(image.tobytes()) for image in images]).tobytes())

    def _every_item(self) -> Iterator[Any]:
        for number, item in enumerate(one_pass(self._source, self._seed)):
            if number == _MOST_COUNTED:
                raise ValueError(
                    f"the dataset has over {_MOST_COUNTED:,} items: list its classes in a "
                    "`classes` attribute"
                )
            yield item

    def captions(self) -> Iterator[str]:
        return iter(())

    def items_from(self, position: int) -> Iterator[Any]:
        """Endless passes, from the item that follows `position` others."""
        epoch, skipped = 0, position if self._repeats else 0
        while True:
            items = one_pass(self._source, self._seed, epoch)
            passed = islice(items, skipped)
            bar = progress_bar("finding the place", passed, total=skipped, delay=2)
            if (length := sum(1 for _ in bar)) < skipped:
                passes, skipped = divmod(skipped, length)  # All are taken to be as long as this.
            else:
                yield from items
                passes, skipped = 1, 0
            epoch += passes
