"""Whole steps from CUDA graphs: the network, the solver and its noise.

A graph serves all steps of one form, which is all of a step but its numbers. Those are a row of
bytes, with the step's key, gains and time, so a step is one copy and one replay. A `Step` must
therefore hand its floats to ops without looking at them, and apply `last_clip` last.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from dvdp.common.cuda_graphs import kind_of, map_leaves
from dvdp.diffusion.sampled import Denoiser
from dvdp.diffusion.solvers import Move, Step

_ZERO = (0.0, 0.0)
_UNREAD = ("stage", "t", "s", "timestep", "last_clip")
_ALIGNMENT = 4  # gains, so that the time's row begins at a multiple of 16 bytes


class Replay:
    """Of the steps among `moves`. `keys` has a row for each move."""

    def __init__(self, moves: Sequence[Move], keys: Tensor) -> None:
        self._places = [place for place, move in enumerate(moves) if isinstance(move, Step)]
        self._steps = tuple(move for move in moves if isinstance(move, Step))
        plain = all(type(step) is Step for step in self._steps)  # Others may hold images.
        self._forms, self._gains, self.variant = (_kept_table if plain else _table)(self._steps)
        self._keys = keys
        self._denoiser: Denoiser | None = None

    def __call__(
        self, denoiser: Denoiser, first: int, index: int, u: Tensor, history: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """As the `apply` of step `index`, but the results are valid only until the next replay.

        `denoiser` has the timesteps of the steps from number `first` on.
        """
        if denoiser is not self._denoiser:
            assert denoiser.rows is not None
            span = slice(first, first + len(denoiser.rows))
            keys = torch.stack([self._keys[place] for place in self._places[span]])
            gains = torch.tensor(self._gains[span], dtype=u.dtype)
            parts = [part.to(u.device, non_blocking=True) for part in (keys, gains, denoiser.rows)]
            self._layout = tuple((p[0].nbytes, p.dtype, tuple(p.shape[1:])) for p in parts)
            self._rows = torch.cat([p.flatten(1).view(torch.uint8) for p in parts], 1)
            self._denoiser = denoiser
        step, form = self._steps[index], self._forms[index]
        if form[1]["history_gain"] is None:
            history = None
        elif history is None:
            history = torch.zeros_like(u)
        inputs = denoiser.inputs(u, step.timestep, step.stage)
        arguments = (u, history, self._rows[index - first])
        fixed = (self._layout, form, inputs)
        u, history = denoiser.replay(partial(_advance, denoiser), arguments, fixed)
        if step.last_clip is not None:
            u = u.clamp(-step.last_clip, step.last_clip)
        return u, history if step.keep_signal else None


def _table(steps: Sequence[Step]) -> tuple[Sequence[Any], list[list[float]], Hashable]:
    """Each step's form and row of gains, and what tells these forms from other steps'."""
    forms, gains = zip(*map(_taken_apart, _evened(steps)), strict=True)
    width = -(-max(map(len, gains)) // _ALIGNMENT) * _ALIGNMENT
    return forms, [row + [0] * (width - len(row)) for row in gains], frozenset(map(kind_of, forms))


_kept_table = lru_cache(8)(_table)


def _evened(steps: Sequence[Step]) -> Iterator[Step]:
    """Gains of zero for the terms that a step lacks, so that its whole stage has one form."""
    noisy = {step.stage for step in steps if step.noise_gain}
    multistep = {step.stage for step in steps if step.history_gain}
    has_history = False
    for step in steps:
        changes: dict[str, Any] = {"keep_signal": step.stage in multistep}
        if step.stage in noisy and not step.noise_gain:
            changes["noise_gain"] = _ZERO
        if step.stage in multistep and not (has_history and step.history_gain):
            changes |= {"history_gain": _ZERO, "signal_gain": step.first_order_gain}
        has_history = step.keep_signal
        yield replace(step, **changes)


def _taken_apart(step: Step) -> tuple[tuple[type, dict[str, Any]], list[float]]:
    """Its form, which has the class `float` in the place of each number, and those numbers."""
    numbers: list[float] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, float):
            return leaf
        numbers.append(leaf)
        return float

    values = {field.name: getattr(step, field.name) for field in fields(step)}
    # A stage has one clip, and negating it as a tensor would cost a launch.
    form = map_leaves(take, values | dict.fromkeys((*_UNREAD, "clip"))) | {"clip": step.clip}
    return (type(step), form), numbers


def _advance(
    denoiser: Denoiser,
    u: Tensor,
    history: Tensor | None,
    row: Tensor,
    layout: Any,
    form: Any,
    inputs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Leaves its results in `u` and `history`, where the next replay reads them."""
    parts = row.split([size for size, _, _ in layout])
    key, gains, t = (
        p.view(dtype).view(shape) for p, (_, dtype, shape) in zip(parts, layout, strict=True)
    )
    numbers, (kind, values) = iter(gains), form
    step = kind(**map_leaves(lambda leaf: next(numbers) if leaf is float else leaf, values))
    result, signal = step.apply(u, denoiser.predict(u, t, *inputs), history, key=key)
    return u.copy_(result), None if history is None else history.copy_(signal)
