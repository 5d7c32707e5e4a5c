"""The Triton kernel's launcher, for GPUs where the CUDA extension was not built."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .layout import KernelCall, Resampling, describe_call, result_dtype
from .operands import KEY, Form, Gains, Results, Runner, Tensors, scalars
from .triton_kernels import INTERPRETED, band_adjoint, band_sum

WARPS = 4
BYTES_PER_ROW = 16


def prepare(form: Form, tensors: Tensors, gains: Gains) -> Runner:
    call = describe_call(form, tensors, gains)
    device, wide = tensors[0].device, result_dtype(tensors) == torch.float64
    constants = kernel_constants(call, tensors, gains)
    shared_tiles = -(-math.prod(call.blocks) // constants["TILE"])
    grid = (constants["SAMPLE_TILES"] * call.blocks.sample or shared_tiles, 1, 1)
    fixed = (call.blocks.sample, *constants.values())
    kernel = band_adjoint if call.resampling == Resampling.ADJOINT else band_sum
    moves_key = tensors[KEY] is not None and tensors[KEY].device != device
    tensor_gains = [at for at, stride in enumerate(constants["GAIN_STRIDES"]) if stride >= 0]
    # Triton's own look-up costs more than a small kernel. Only alignment can vary between calls.
    launchers: dict[tuple[bool, ...], Any] = {}

    def run(tensors: Tensors, gains: Gains) -> Results:
        if not INTERPRETED and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return run(tensors, gains)
        results = tuple([allocate and allocate() for allocate in call.allocators])
        if moves_key:
            tensors = (*tensors[:KEY], _sent(tensors[KEY].tolist(), torch.int64, device))
        values = scalars(gains)
        if wide:
            # Triton passes Python floats as float32.
            values = [_sent(v, torch.float64, device) if type(v) is float else v for v in values]
        operands = [t for t in tensors if t is not None] + [values[at] for at in tensor_gains]
        if not all(operand.untyped_storage().data_ptr() for operand in operands):
            raise ValueError("a tensor's storage has been freed")
        aligned = tuple([operand.data_ptr() % 16 == 0 for operand in operands])
        arguments = (*tensors, *results, tuple(values), *fixed)
        if aligned in launchers:
            launchers[aligned](*arguments)
        else:
            compiled = kernel[grid](*arguments, num_warps=WARPS)
            if not INTERPRETED:
                launchers[aligned] = compiled[grid]
        return results

    return run


def kernel_constants(call: KernelCall, tensors: Tensors, gains: Gains) -> dict[str, Any]:
    """The kernel's compile-time arguments, in its order."""
    dtype, channels, key = result_dtype(tensors), call.blocks.channel, tensors[KEY]
    wide = dtype == torch.float64
    # Whole rows can be parted into neighbours in registers only along powers of two.
    whole_rows = channels in (1, 2, 4, 8) and call.levels <= 2
    per_thread = BYTES_PER_ROW // dtype.itemsize // 2
    if call.resampling == Resampling.HALVE:
        per_thread *= 2
    tile, sample_blocks = 32 * WARPS * max(per_thread >> call.levels, 1), math.prod(call.blocks[1:])
    gain_strides = [stride for pair in call.gain_strides for stride in pair or (-1, -1)]
    reach = max(math.prod(call.blocks) * 4 ** (call.levels + 1), *map(_extent, tensors[:KEY]))
    return {
        "RESAMPLING": int(call.resampling),
        "POOL": 2**call.levels,
        "X_SCALE": call.x_scale,
        "GRID": _constants(call.blocks[1:]),
        "STRIDES": tuple(_constants(_strides(image, channels)) for image in call.images),
        "GAIN_STRIDES": _constants(
            max(stride, 0) if wide and value is not None else stride
            for stride, value in zip(gain_strides, scalars(gains), strict=True)
        ),
        "KEY_STRIDE": 2 if key is not None and key.dim() == 2 else 0,
        "TILE": tile,
        "SAMPLE_TILES": -(-sample_blocks // tile) if sample_blocks >= tile else 0,
        "WHOLE_ROWS": whole_rows,
        "INDEX": tl.int32 if reach < 2**30 else tl.int64,
        "REAL": tl.float64 if wide else tl.float32,
    }


def _constants(values: Iterable[int]) -> tuple[Any, ...]:
    """The compiler passes a tuple on to another function only if its entries are marked."""
    return tuple(map(tl.constexpr, values))


def _strides(image: Any, channels: int) -> tuple[int, ...]:
    if image is None:
        return (0,) * 5
    # A lone channel takes the columns' stride, so that a row is one evenly spaced run.
    return (*image.strides[:4], image.strides.channel if channels > 1 else image.strides.column)


def _extent(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _sent(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers on the device by way of fill kernels, which neither wait nor break a capture."""
    if not isinstance(values, list):
        return torch.full((), values, dtype=dtype, device=device)
    sent = torch.empty(len(values), dtype=dtype, device=device)
    for element, value in zip(sent, values, strict=True):
        element.fill_(value)
    return sent
