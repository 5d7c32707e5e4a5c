"""Checks and routing depend only on the operands' metadata, so they run once for each signature."""

from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")
_MOST_SIGNATURES = 4096
# Either a bad argument, which an op's checks name, or a tensor of symbolic shape.
UNDESCRIBABLE = (AttributeError, TypeError, ValueError, RuntimeError)


def describe(t: Tensor) -> tuple[Any, ...]:
    return type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()


def remember(known: dict[Any, _T], signature: Any, value: _T) -> _T:
    if len(known) >= _MOST_SIGNATURES:
        known.clear()
    known[signature] = value
    return value
