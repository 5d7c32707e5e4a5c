"""This process's place among those that `torchrun` started, or alone."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")

# The others wait while rank 0 reads or encodes the whole data set.
_PATIENCE = timedelta(days=2)
_JOIN_SECONDS = 1800  # as long as torch waits for the store


@dataclass(frozen=True)
class Ranks:
    """Agreement between ranks. It goes over gloo, so it never waits for a GPU."""

    device: torch.device
    rank: int = 0
    count: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 alone. Every rank gets its result, or its exception."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value on rank 0, in order, and an empty list elsewhere."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.leads else []
        dist.gather_object(value, values or None, 0, self.group)
        return values


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else this rank's GPU, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"unknown device {str(name)!r}; use cpu, cuda or cuda:N")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"no device cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def carried_device(stored: str | None) -> str | None:
    """What still holds, for this launch and machine, of the device that a run was started on."""
    if stored is None or not stored.startswith("cuda"):
        return stored
    gpus, index = torch.cuda.device_count(), torch.device(stored).index or 0
    if not gpus:
        raise ValueError(f"the run is on {stored}, and torch sees no GPU; --device cpu moves it")
    alone = not dist.is_initialized() and _launched_ranks() == 1
    return stored if alone and index < gpus else "cuda"


def _launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@cache
def _launcher_store() -> tuple[dist.Store, int, int]:
    """The store, this rank and their count. Rank 0 may be the server, so it is never closed."""
    return next(dist.rendezvous("env://"))


def _fresh_store(store: dist.Store, rank: int, count: int) -> dist.Store:
    """A part of the store that no earlier process group has left its addresses in.

    The store outlives process groups and restarts, and machines do not count restarts alike. So
    rank 0 makes up a name, and answers each other rank's ticket with it.
    """
    if rank:
        name = store.get(f"dvdp/answer/{store.add('dvdp/tickets', 1)}").decode()
        store.add(f"{name}/present", 1)
        return dist.PrefixStore(name, store)
    name, answered = f"dvdp/{uuid.uuid4()}", 0
    deadline = time.monotonic() + _JOIN_SECONDS
    while store.add(f"{name}/present", 0) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all of the {count} ranks joined within {_JOIN_SECONDS} s")
        while answered < store.add("dvdp/tickets", 0):
            answered += 1
            store.set(f"dvdp/answer/{answered}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    """Joins the other ranks, if there are any. A process group that exists already is used."""
    device = choose_device(device_name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        own = not dist.is_initialized()
        if own and _launched_ranks() == 1:
            yield Ranks(device)
            return
        if own:
            store, rank, count = _launcher_store()
            backend = "nccl" if device.type == "cuda" else "gloo"
            store = _fresh_store(store, rank, count)
            dist.init_process_group(backend, store=store, rank=rank, world_size=count)
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield Ranks(device, dist.get_rank(), dist.get_world_size(), group)
        # Not after an error: under NCCL this waits for the other ranks, which wait for this one.
        dist.destroy_process_group(None if own else group)
