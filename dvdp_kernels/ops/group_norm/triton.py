"""The Triton back end of `group_norm`: how the work is cut up, and the launches."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import reference
from .operands import Backward, Forward, Gradients, Operands, Options, is_planar, sample_stride
from .triton_kernels import APPLY, MEASURE, add_up_kernel, backward_kernel, forward_kernel

# A program holds a row of a whole group in registers, and offsets inside a block are 32-bit.
_WIDEST_GROUP, _MOST_CHANNELS = 4096, 2**18
_PLANAR_VECTOR = 8  # 16 bytes of a half-precision plane


class Cut(NamedTuple):
    tile: int  # channels of a program: whole groups
    span: int  # rows of a program
    warps: int

    @property
    def step(self) -> int:
        """The rows that a program loads at once: 16 values for each thread."""
        return max(1, 512 * self.warps // next_power_of_2(self.tile))


def _tile(groups: int, group_size: int, least: int, multiple: int = 16) -> int:
    """The narrowest tile that is `least` wide and allows 16-byte accesses, or the next best."""
    tiles = [n * group_size for n in range(1, min(groups, 64) + 1) if groups % n == 0]
    tiles = [tile for tile in tiles if tile <= 256] or tiles[:1]
    return next((tile for tile in tiles if tile % multiple == 0 and tile >= least), tiles[-1])


def _cut_channels_last(samples: int, rows: int, channels: int, groups: int) -> Cut:
    """Fitted to a sweep on an H100. Autotuning would cost each user minutes, and repeatability."""
    size = channels // groups
    tile = _tile(groups, size, 32 if samples * channels >= 4096 else 16)
    programs, lanes = samples * channels // tile, next_power_of_2(tile)
    if rows <= _longest_whole(programs):
        # Adding up across warps is most of a short program's time.
        warps = 1 if rows * lanes <= 2048 else 2 if rows <= 256 <= programs else 4
        return Cut(tile, rows, min(8, max(warps, lanes // 64)))
    is_large = samples * rows * channels >= 2**25 and samples * channels >= 512
    return _in_spans(Cut(_tile(groups, size, 96 if is_large else 32), rows, 4), samples, channels)


def _cut_planar(samples: int, rows: int, channels: int, groups: int) -> Cut:
    """Gives programs as much work as channels-last ones have. Only short planes share one."""
    tile = _tile(groups, channels // groups, min(32, 1024 // rows), 1)
    whole = Cut(tile, rows, 4 if tile <= 128 else 8)
    if rows * tile <= 32 * _longest_whole(samples * channels // tile):
        return whole
    return _in_spans(whole, samples, channels)


def _longest_whole(programs: int) -> int:
    """The most rows for which one launch beats two."""
    return 4096 if programs >= 384 else 1024 if programs >= 128 else 256


def _in_spans(whole: Cut, samples: int, channels: int) -> Cut:
    rows, step, columns = whole.span, whole.step, samples * channels // whole.tile
    most = 1056 if samples * rows * channels < 2**25 else 2112
    programs = max(128, min(most, columns * rows // (6 * step)))
    spans = min(256, cdiv(programs, columns))
    return whole._replace(span=cdiv(rows, spans * step) * step)


@functools.cache
def _absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A null pointer. Unlike None, it needs no compilation of its own."""
    return torch.empty(0, dtype=dtype, device=device)


class _Launcher:
    """Launches one kernel for calls with the same metadata."""

    def __init__(self, kernel: Any, operands: Operands, options: Options, own: int) -> None:
        x, (samples, channels, *space) = operands.x, operands.shape
        rows, group_size, planar = math.prod(space), channels // options.groups, is_planar(x)
        cut = (_cut_planar if planar else _cut_channels_last)(
            samples, rows, channels, options.groups
        )
        self.spans = spans = cdiv(rows, cut.span)
        self._kernel, self._warps = kernel, cut.warps
        self._grid = (samples * spans * (channels // cut.tile), 1, 1)
        self._partials = (samples, spans, 3, options.groups)
        self._phases = (MEASURE.value, APPLY.value) if spans > 1 else (MEASURE.value | APPLY.value,)
        self._compiled: dict[tuple[bool, ...], Callable[..., None]] = {}

        null = functools.partial(_absent, device=x.device)
        self.no_image, self.no_floats = null(x.dtype), null(torch.float32)
        no_weight = self.no_floats if operands.weight is None else null(operands.weight.dtype)
        self._no_tables = (*[no_weight] * 3, self.no_floats, self.no_floats, null(torch.int64))

        x_bias_stride, _, _, scale_stride, shift_stride = map(sample_stride, operands.tables)
        vector = _PLANAR_VECTOR if planar and math.gcd(rows, cut.span) % _PLANAR_VECTOR == 0 else 1
        self._fixed = (
            *(own, channels, cut.tile, rows // vector, cut.span // vector, spans, group_size),
            *(x_bias_stride, scale_stride, shift_stride, int(bool(options.silu))),
            *(options.drop_below, float(options.keep_gain), float(options.eps)),
            *(planar, vector, cut.step, next_power_of_2(cut.tile)),
            # Rounded up so that several group sizes share one compiled kernel.
            max(4, next_power_of_2(cut.tile // group_size)),
        )

    def __call__(self, images: list[Any], operands: Operands, *floats: Tensor) -> None:
        tables = [n if t is None else t for t, n in zip(operands[3:], self._no_tables, strict=True)]
        partials = self.no_floats.new_empty(self._partials) if self.spans > 1 else self.no_floats
        # Triton's own look-up costs more than a small kernel. Only alignment varies between calls.
        aligned = tuple([image is None or image.data_ptr() % 16 == 0 for image in images])
        with torch.cuda.device_of(operands.x):
            for phases in self._phases:
                arguments = (*images, *tables, *floats, partials, phases, *self._fixed)
                if launch := self._compiled.get(aligned):
                    launch(*arguments)
                    continue
                compiled = self._kernel[self._grid](*arguments, num_warps=self._warps)
                if compiled is not None:  # The interpreter compiles nothing.
                    self._compiled[aligned] = compiled[self._grid]

    def images(self, *images: Tensor | None) -> list[Tensor]:
        return [self.no_image if image is None else image for image in images]


def _fits(operands: Operands, options: Options) -> bool:
    return operands.shape[1] <= min(_WIDEST_GROUP * options.groups, _MOST_CHANNELS)


def prepare_forward(operands: Operands, options: Options) -> Forward:
    if not _fits(operands, options):
        return reference.prepare_forward(operands, options)
    launch = _Launcher(forward_kernel, operands, options, operands.x.shape[1])

    def run(operands: Operands, y: Tensor, total: Tensor | None, statistics: Tensor | None) -> None:
        images = launch.images(*operands[:3], y, total)
        launch(images, operands, launch.no_floats if statistics is None else statistics)

    return run


def prepare_backward(operands: Operands, options: Options, own: int) -> Backward:
    if not _fits(operands, options):
        return reference.prepare_backward(operands, options, own)
    launch = _Launcher(backward_kernel, operands, options, own)
    samples, channels = operands.shape[:2]

    def run(operands: Operands, statistics: Tensor, grads: Gradients) -> Tensor:
        sums = statistics.new_empty((5, samples, launch.spans, channels))
        launch([operands.x, operands.skip, *launch.images(*grads)], operands, statistics, sums)
        return sums.sum(2) if launch.spans > 1 else sums.squeeze(2)

    return run


def add_up(operands: Operands, total: Tensor) -> None:
    samples, channels, *space = total.shape
    rows, lanes = samples * math.prod(space), min(128, next_power_of_2(channels))
    step, null = 2048 // lanes, functools.partial(_absent, device=total.device)
    residual = null(total.dtype) if operands.residual is None else operands.residual
    x_bias = null(torch.float32) if operands.x_bias is None else operands.x_bias
    with torch.cuda.device_of(total):
        add_up_kernel[(cdiv(rows, step) * cdiv(channels, lanes),)](
            operands.x, residual, x_bias, total, rows, channels, step, lanes
        )
