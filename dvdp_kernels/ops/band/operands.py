"""The one primitive behind every band op, which each back end implements once, and its checks.

With `X` the tensor `x` brought to the working scale, `z` the noise, and `·` a gain::

    second = second_x·X + second_other·(y if there is one, else z)
    y      = clamp(second, *bounds)      only with both y and second_x; it is then `second` too
    out    = x_gain·X + y_gain·y + history_gain·history + noise_gain·z

Absent terms drop out, and with no gain of its own `second` is `z`. The primitive is linear but
for the clamp, and its adjoint is a few calls of the same primitive.

For `solver_step` and `q_sample`, back ends have that adjoint as one call, of the form
`(ADJOINT, levels, dtypes)`. Its tensors are the gradients of `out` and `second`, then `x` and `y`
if there are bounds. Its results are the gradients of those four images that have a dtype.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...runtime.dtypes import FLOAT_DTYPES

Scalar: TypeAlias = float | Tensor
Gain: TypeAlias = tuple[Scalar, Scalar]

# Plain tuples, since a call at a small size costs little more than building them.
Form: TypeAlias = tuple[str, int, Any]  # op, levels of downsampling of x, number of results
Tensors: TypeAlias = tuple[Any, ...]  # x, y, history, noise, key; None where absent
Gains: TypeAlias = tuple[Any, ...]  # a pair or None for each of the slots below
Results: TypeAlias = tuple[Any, ...]  # out, and second or None; the adjoint has four
Runner: TypeAlias = Callable[[Tensors, Gains], Results]

X, Y, HISTORY, NOISE, KEY = range(5)
# The first four gains have the positions of their tensors.
SECOND_X, SECOND_OTHER, BOUNDS = range(4, 7)
GAIN_SLOTS = 7
ADJOINT = "adjoint"
# Kernels number the 2×2 blocks in 31 bits. Offsets in memory are 64-bit.
MAX_ELEMENTS = 2**33 - 1
MAX_LEVELS = 15


class Names(NamedTuple):
    """What an op's user calls each operand. An operand with no name is not the op's."""

    tensors: dict[int, str]
    gains: dict[int, str]


_NOISE_SOURCES = {NOISE: "noise", KEY: "key"}
NAMES = {
    "subspace_update": Names(
        {X: "x", **_NOISE_SOURCES}, {X: "gain", NOISE: "noise_gain", SECOND_X: "second gain"}
    ),
    "reverse_step": Names(
        {X: "x", Y: "model_out", HISTORY: "history", **_NOISE_SOURCES},
        {X: "x_gain", Y: "out_gain", HISTORY: "history_gain", NOISE: "noise_gain"},
    ),
    "solver_step": Names(
        {X: "x", Y: "model_out", HISTORY: "history", **_NOISE_SOURCES},
        {
            X: "x_gain",
            Y: "signal_gain",
            HISTORY: "history_gain",
            NOISE: "noise_gain",
            SECOND_X: "estimate[0]",
            SECOND_OTHER: "estimate[1]",
            BOUNDS: "clip",
        },
    ),
    "q_sample": Names(
        {X: "x0", **_NOISE_SOURCES},
        {X: "signal_gain", NOISE: "noise_gain", SECOND_X: "target[0]", SECOND_OTHER: "target[1]"},
    ),
    # These two scale by the coarse half of their x gain.
    "downsample": Names({X: "x"}, {X: "gain"}),
    "upsample": Names({X: "x", **_NOISE_SOURCES}, {X: "gain", NOISE: "noise_std"}),
}


def single_gain(gain: Gain, second: Gain | None = None) -> Gains:
    """The gains of a call that reads `x` alone."""
    return (gain, None, None, None, second, None, None)


def scalars(gains: Gains) -> list[Any]:
    """Two entries per slot, None where the slot is empty."""
    return [value for gain in gains for value in gain or (None, None)]


def pairs(values: Any) -> Gains:
    """The inverse of `scalars`."""
    return tuple(
        None if a is None else (a, b) for a, b in zip(values[::2], values[1::2], strict=True)
    )


def result_shape(form: Form, x: Tensor) -> tuple[int, ...]:
    op, levels, _ = form
    *leading, height, width = x.shape
    if op == "upsample":
        return (*leading, 2 * height, 2 * width)
    return (*leading, height // 2**levels, width // 2**levels)


def batch_size(shape: Sequence[int]) -> int:
    return shape[0] if len(shape) > 2 else 1


def check_call(form: Form, tensors: Tensors, gains: Gains) -> None:
    """No kernel runs on operands that have not passed this."""
    op = form[0]
    _check_form(form, tensors, gains)
    names = NAMES[op]
    x = tensors[X]
    _check_image(op, names.tensors[X], x)
    _check_size(form, names.tensors[X], x)
    shape = result_shape(form, x)
    for slot in (Y, HISTORY, NOISE):
        tensor = tensors[slot]
        if tensor is not None:
            name = names.tensors[slot]
            _check_image(op, name, tensor)
            _check_device(op, name, tensor, x, host_too=False)
            if tuple(tensor.shape) != shape:
                raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)}, not {shape}")
    if tensors[KEY] is not None:
        _check_key(op, tensors[KEY], x)
    for slot, name in names.gains.items():
        if gains[slot] is not None:
            _check_gain(op, name, gains[slot], x)


def _check_form(form: Form, tensors: Tensors, gains: Gains) -> None:
    op, levels, results = form
    if op not in NAMES:
        raise ValueError(f"unknown op {op!r}")
    names = NAMES[op]
    if not isinstance(levels, int):
        raise TypeError(f"{op}: levels must be an int, not {type(levels).__name__}")
    most = MAX_LEVELS if op in ("q_sample", "downsample") else 0
    if not (op == "downsample") <= levels <= most:
        raise ValueError(f"{op}: levels must be from 0 to {most}, not {levels}")
    for given, known in ((tensors, names.tensors), (gains, names.gains)):
        for slot, operand in enumerate(given):
            if operand is not None and slot not in known:
                raise ValueError(f"{op}: takes no operand in slot {slot}")

    if tensors[NOISE] is not None and tensors[KEY] is not None:
        raise ValueError(f"{op}: give noise or key, not both")
    noise_source = KEY if tensors[KEY] is not None else NOISE
    required = (X, Y) if Y in names.tensors else (X,)
    for tensor_slot, gain_slot in ((X, X), (Y, Y), (HISTORY, HISTORY), (noise_source, NOISE)):
        has_tensor, has_gain = tensors[tensor_slot] is not None, gains[gain_slot] is not None
        if has_tensor != has_gain or (tensor_slot in required and not has_tensor):
            both = f"{names.tensors[tensor_slot]} and {names.gains[gain_slot]}"
            raise ValueError(f"{op}: needs both {both}")
    if op == "q_sample" and gains[NOISE] is None:
        raise ValueError(f"{op}: needs noise_gain")
    has_second = gains[SECOND_X] is not None
    if SECOND_OTHER in names.gains:
        needs_second = op == "solver_step" or has_second or gains[SECOND_OTHER] is not None
        if needs_second and (not has_second or gains[SECOND_OTHER] is None):
            both = f"{names.gains[SECOND_X]} and {names.gains[SECOND_OTHER]}"
            raise ValueError(f"{op}: needs both {both}")
    if results != 1 and not (results == 2 and (has_second or op == "q_sample")):
        raise ValueError(f"{op}: cannot give {results} results")


def _check_dense(op: str, name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor")


def _check_image(op: str, name: str, tensor: Any) -> None:
    _check_dense(op, name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}"
        )
    if tensor.dim() < 2:
        raise ValueError(f"{op}: {name} must have shape (..., H, W), not {tuple(tensor.shape)}")


def _check_size(form: Form, name: str, x: Tensor) -> None:
    op, levels, _ = form
    multiple = 2**levels if op in ("downsample", "upsample") else 2 ** (levels + 1)
    height, width = x.shape[-2:]
    if height % multiple != 0 or width % multiple != 0:
        raise ValueError(
            f"{op}: the height and width of {name} must be multiples of {multiple}, "
            f"not {height}×{width}"
        )
    if math.prod(x.shape) * (4 if op == "upsample" else 1) > MAX_ELEMENTS:
        raise ValueError(f"{op}: {name} is too large: tensors must have under 2³³ elements")


def _check_device(op: str, name: str, tensor: Tensor, x: Tensor, *, host_too: bool) -> None:
    if tensor.device != x.device and not (host_too and tensor.device.type == "cpu"):
        raise ValueError(f"{op}: {name} is on {tensor.device}, but the image is on {x.device}")


def _check_key(op: str, key: Any, x: Tensor) -> None:
    if not isinstance(key, Tensor) or key.dtype != torch.int64:
        raise TypeError(f"{op}: key must be an int64 tensor, as noise_key(seed) makes")
    _check_dense(op, "key", key)
    _check_device(op, "key", key, x, host_too=True)
    per_sample = (batch_size(x.shape), 2)
    if tuple(key.shape) != (per_sample if key.dim() == 2 else (2,)):
        raise ValueError(f"{op}: key has shape {tuple(key.shape)}, not (2,) or {per_sample}")


def _check_gain(op: str, name: str, gain: Any, x: Tensor) -> None:
    if not isinstance(gain, tuple | list) or len(gain) != 2:
        raise TypeError(f"{op}: {name} must be a pair (detail, coarse)")
    for value in gain:
        if not isinstance(value, Tensor):
            if not isinstance(value, float | int | Real):
                raise TypeError(
                    f"{op}: {name} must hold numbers or tensors, not {type(value).__name__}"
                )
            continue
        _check_dense(op, name, value)
        if value.is_complex():
            raise TypeError(f"{op}: {name} must be real, not {value.dtype}")
        # Like torch, take a CPU tensor of shape () for a number.
        _check_device(op, name, value, x, host_too=value.dim() == 0)
        samples = batch_size(x.shape)
        if value.dim() > 0 and tuple(value.shape) != (samples,):
            raise ValueError(f"{op}: {name} has shape {tuple(value.shape)}, not () or ({samples},)")
