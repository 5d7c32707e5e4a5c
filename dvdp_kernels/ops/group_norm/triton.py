"""The Triton back end of `group_norm`: how the work is cut up, and the launches."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import reference
from .operands import Gradients, Operands, Options
from .triton_kernels import STRIDES, add_up_kernel, backward_kernel, forward_kernel

# A program holds a row of a whole group in registers, and offsets inside a block are 32-bit.
_WIDEST_GROUP, _MOST_CHANNELS = 4096, 2**18


class Plan(NamedTuple):
    tile: int  # channels of a program: whole groups
    span: int  # rows of a program
    warps: int

    @property
    def step(self) -> int:
        """The rows that a program loads at once: 16 values for each thread."""
        return max(1, 512 * self.warps // next_power_of_2(self.tile))


def _tile(groups: int, group_size: int, least: int) -> int:
    """The narrowest tile that is `least` wide and allows 16-byte accesses, or the next best."""
    tiles = [n * group_size for n in range(1, min(groups, 64) + 1) if groups % n == 0]
    tiles = [tile for tile in tiles if tile <= 256] or tiles[:1]
    return next((tile for tile in tiles if tile % 16 == 0 and tile >= least), tiles[-1])


@functools.lru_cache(4096)
def _plan(samples: int, rows: int, channels: int, groups: int) -> Plan:
    """Fitted to a sweep on an H100. Autotuning would cost each user minutes, and repeatability."""
    size = channels // groups
    tile = _tile(groups, size, 32 if samples * channels >= 4096 else 16)
    programs, lanes = samples * channels // tile, next_power_of_2(tile)
    if rows <= (4096 if programs >= 384 else 1024 if programs >= 128 else 256):
        # Adding up across warps is most of a short program's time.
        warps = 1 if rows * lanes <= 2048 else 2 if rows <= 256 <= programs else 4
        return Plan(tile, rows, min(8, max(warps, lanes // 64)))

    values = samples * rows * channels
    tile = _tile(groups, size, 96 if values >= 2**25 and samples * channels >= 512 else 32)
    step, columns = Plan(tile, rows, 4).step, samples * channels // tile
    programs = max(128, min(1056 if values < 2**25 else 2112, columns * rows // (6 * step)))
    spans = min(256, cdiv(programs, columns))
    return Plan(tile, cdiv(rows, spans * step) * step, 4)


def _arguments(
    operands: Operands, options: Options, own: int
) -> tuple[int, int, Tensor | None, dict[str, Any]]:
    """The number of programs and of spans, room for partial sums, and the common arguments."""
    samples, channels, *space = operands.shape
    rows, group_size = math.prod(space), channels // options.groups
    plan = _plan(samples, rows, channels, options.groups)
    spans, partials = cdiv(rows, plan.span), None
    if spans > 1:
        partials = operands.x.new_empty((samples, spans, 3, options.groups), dtype=torch.float32)
    common = {
        "own": own,
        "channels": channels,
        "tile": plan.tile,
        "rows": rows,
        "span": plan.span,
        "spans": spans,
        "group_size": group_size,
        **dict(zip(STRIDES, operands.table_strides, strict=True)),
        "drop_below": options.drop_below,
        "keep_gain": options.keep_gain,
        "SILU": bool(options.silu),
        "ROWS": plan.step,
        "CHANNELS": next_power_of_2(plan.tile),
        # Rounded up so that several group sizes share one compiled kernel.
        "GROUPS": max(4, next_power_of_2(plan.tile // group_size)),
        "num_warps": plan.warps,
    }
    return samples * spans * (channels // plan.tile), spans, partials, common


def _fits(channels: int, options: Options) -> bool:
    return channels <= min(_WIDEST_GROUP * options.groups, _MOST_CHANNELS)


def forward(
    operands: Operands, options: Options, y: Tensor, total: Tensor | None, statistics: Tensor
) -> None:
    if not _fits(y.shape[1], options):
        return reference.forward(operands, options, y, total, statistics)
    programs, spans, partials, common = _arguments(operands, options, operands.x.shape[1])
    launch = functools.partial(forward_kernel[(programs,)], eps=float(options.eps), **common)
    with torch.cuda.device_of(y):
        if spans == 1:
            launch(*operands, y, total, statistics, None, MEASURE=True, APPLY=True)
            return None
        # Each launch gets only what it uses, so that fewer variants are compiled.
        unused = [None] * 6
        launch(*operands[:4], *unused, total, None, partials, SILU=False, MEASURE=True, APPLY=False)
        if total is not None:
            operands = operands.summed(total)
        launch(*operands, y, None, statistics, partials, own=y.shape[1], MEASURE=False, APPLY=True)
    return None


def add_up(operands: Operands, total: Tensor) -> None:
    samples, channels, *space = total.shape
    rows, lanes = samples * math.prod(space), min(128, next_power_of_2(channels))
    step = 2048 // lanes
    with torch.cuda.device_of(total):
        add_up_kernel[(cdiv(rows, step) * cdiv(channels, lanes),)](
            operands.x, operands.residual, operands.x_bias, total, rows, channels, step, lanes
        )


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    samples, channels = operands.shape[:2]
    if not _fits(channels, options):
        return reference.backward(operands, options, statistics, grads)
    programs, spans, partials, common = _arguments(operands, options, grads.x_grad.shape[1])
    sums = statistics.new_empty((5, samples, spans, channels))
    launch = functools.partial(
        backward_kernel[(programs,)], operands.x, *operands[2:], statistics, **common
    )
    room = (sums, partials, sums.stride(0))
    with torch.cuda.device_of(sums):
        if spans > 1:
            launch(grads.y_grad, None, None, None, None, *room, MEASURE=True, APPLY=False)
        launch(*grads, *room, MEASURE=spans == 1, APPLY=True)
    return sums.sum(2) if spans > 1 else sums.squeeze(2)
