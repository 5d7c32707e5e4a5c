"""Takes gradients to their places in a flat buffer, and sums them over ranks during backward.

torch's DDP cannot serve: it would keep a second buffer, and it watches only the model's own
parameters. No collective is captured either, since `destroy_process_group` hangs while such a
graph lives. A graph marks where each bucket is whole, and the collectives follow those marks.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dvdp.common.cuda_graphs import Milestones
from dvdp_kernels.runtime import copy_all

_BUCKET_BYTES = 25 * 2**20  # as in DDP


def differentiate(
    loss: Tensor, leaves: Sequence[Tensor], places: Iterable[Tensor], add: bool
) -> None:
    _store(places, torch.autograd.grad(loss, leaves, materialize_grads=True), add)


def _store(places: Iterable[Tensor], gradients: Iterable[Tensor], add: bool) -> None:
    pairs = zip(places, gradients, strict=True)
    left = [(place, new) for place, new in pairs if place.data_ptr() != new.data_ptr()]
    copy_all((place for place, _ in left), (new for _, new in left), add=add)


class Exchange:
    """Cuts `flat` into buckets. `places` are its views, one for each leaf."""

    def __init__(self, flat: Tensor, places: Sequence[Tensor]) -> None:
        self._places, self._members, starts = places, [], list[int]()
        for offset, index in sorted((int(p.storage_offset()), i) for i, p in enumerate(places)):
            end = offset + places[index].numel()
            if not starts or (end - starts[-1]) * flat.itemsize > _BUCKET_BYTES:
                starts.append(offset)
                self._members.append(list[int]())
            self._members[-1].append(index)
        self._buckets = flat.tensor_split(starts[1:])
        # All ranks must send in one order. It becomes that in which rank 0 first filled them.
        self._order, self._agreed = [*reversed(range(len(starts)))], False
        self._whole: list[int] = []
        self._sent: list[Any] = []

    @cached_property
    def _milestones(self) -> Milestones:
        return Milestones(self._places[0].device, len(self._buckets))

    def differentiate(
        self, loss: Tensor, leaves: Sequence[Tensor], add: bool, in_graph: bool
    ) -> None:
        """The step's last backward pass. `finish` must follow it, or each replay of it."""
        self._whole, self._sent = [], []
        found: list[dict[int, Tensor]] = [{} for _ in self._buckets]

        def arrive(bucket: int, index: int, gradient: Tensor | None) -> None:
            arrived = found[bucket]
            if gradient is None or index in arrived:
                return
            arrived[index] = gradient
            if len(arrived) == len(self._members[bucket]):
                _store(map(self._places.__getitem__, arrived), arrived.values(), add)
                self._whole.append(bucket)
                if in_graph:
                    self._milestones.mark(bucket)
                else:
                    self._send()

        pairs = [(b, index) for b, members in enumerate(self._members) for index in members]
        with ExitStack() as hooks:
            for bucket, index in pairs:
                hooks.enter_context(leaves[index].register_hook(partial(arrive, bucket, index)))
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        for bucket, index in pairs:  # No hook is called for a leaf that was not used.
            arrive(bucket, index, gradients[index])

    def finish(self, loss: Tensor, in_graph: bool) -> None:
        """Sums `loss` too. What is launched next sees the sums."""
        self._send(in_graph)
        sent, self._sent = self._sent, []
        for work in (*sent, dist.all_reduce(loss, async_op=True)):
            work.wait()
        if not self._agreed and len(self._order) > 1:
            order = torch.tensor(self._whole, device=loss.device)
            dist.broadcast(order, 0)
            self._order, self._agreed = order.tolist(), True

    def _send(self, in_graph: bool = False) -> None:
        for bucket in self._order[len(self._sent) :]:
            if bucket not in self._whole:
                return
            with self._milestones.after(bucket) if in_graph else nullcontext():
                self._sent.append(dist.all_reduce(self._buckets[bucket], async_op=True))
