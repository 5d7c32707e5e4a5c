"""The one primitive behind every band op, which each back end implements once.

With `X` the tensor `x` brought to the working scale, `z` the noise, and `·` a gain::

    second = second_x·X + second_other·(y if there is one, else z)
    y      = clamp(second, *bounds)      only with both y and second_x; it is then `second` too
    out    = x_gain·X + y_gain·y + history_gain·history + noise_gain·z

Absent terms drop out, and with no gain of its own `second` is `z`. The primitive is linear but
for the clamp, and its adjoint is the same primitive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

Scalar: TypeAlias = float | Tensor
Gain: TypeAlias = tuple[Scalar, Scalar]

# Plain tuples, since a call at a small size costs little more than building them.
Form: TypeAlias = tuple[str, int, int]  # op, levels of downsampling of x, number of results
Tensors: TypeAlias = tuple[Any, ...]  # x, y, history, noise, key; None where absent
Gains: TypeAlias = tuple[Any, ...]  # a pair or None for each of the slots below
Results: TypeAlias = tuple[Tensor, Any]  # out, and second or None
Runner: TypeAlias = Callable[[Tensors, Gains], Results]

X, Y, HISTORY, NOISE, KEY = range(5)
# The first four gains have the positions of their tensors.
SECOND_X, SECOND_OTHER, BOUNDS = range(4, 7)
GAIN_SLOTS = 7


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
