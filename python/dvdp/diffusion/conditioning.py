"""A network's other inputs: their size in each stage, and their dropout, which guidance needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dvdp.diffusion.wrappers import Model, null_label_of

Conditioning = dict[str, Any]
# For some names of the conditioning, what stands for "nothing": a number, or a tensor.
Unconditional = Mapping[str, Any]


def at_stage(conditioning: Conditioning, shape: Sequence[int], stage: int) -> Conditioning:
    """For a state of `shape` in `stage`: what has the images' size, or a multiple, is shrunk."""
    if not stage:
        return conditioning
    height, width = shape[-2] << stage, shape[-1] << stage

    def resized(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resized(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(resized, value))
        # Floats with three axes are sequences of embeddings, whatever their size.
        if isinstance(value, Tensor) and value.dim() >= 3 + value.is_floating_point():
            multiple = value.shape[-2] // height
            if multiple and value.shape[-2:] == (multiple * height, multiple * width):
                return _shrunk(value, 2**stage)
        return value

    return resized(conditioning)  # type: ignore[no-any-return]


def _shrunk(value: Tensor, factor: int) -> Tensor:
    """Floats are averaged. Anything else may be a class, so each block gives its first pixel."""
    if not value.is_floating_point():
        return value[..., ::factor, ::factor].contiguous()
    return value.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor)).mean((-3, -1))


def zeros_for(conditioning: Conditioning) -> dict[str, float]:
    """The `unconditional` input that blanks each floating-point tensor."""
    tensors = {name: value for name, value in conditioning.items() if isinstance(value, Tensor)}
    return {name: 0.0 for name, value in tensors.items() if value.is_floating_point()}


def blanks_for(
    conditioning: Conditioning, null_label: int | None, unconditional: Unconditional | None
) -> Conditioning:
    """The entries that an unconditional call replaces, shaped as the given ones where they fit."""
    blanks = dict(unconditional or {})
    if null_label is not None and isinstance(conditioning.get("labels"), Tensor):
        blanks.setdefault("labels", null_label)
    if missing := [name for name in blanks if conditioning.get(name) is None]:
        raise ValueError(f"unconditional has {missing[0]!r}, which the conditioning lacks")
    return {name: _like(conditioning[name], blank) for name, blank in blanks.items()}


def _like(given: Any, blank: Any) -> Any:
    if isinstance(given, dict) and isinstance(blank, Mapping):
        return given | blanks_for(given, None, blank)
    if isinstance(given, Tensor) and isinstance(blank, int | float):
        return torch.full_like(given, blank)
    if not (isinstance(given, Tensor) and isinstance(blank, Tensor)):
        return blank
    blank = blank.to(given)
    if min(given.dim(), blank.dim()) >= 3 and given.dim() >= 3 + given.is_floating_point():
        factor = blank.shape[-1] // given.shape[-1]
        if factor > 1 and blank.shape[-2:] == tuple(factor * side for side in given.shape[-2:]):
            blank = _shrunk(blank, factor)
    sides = zip(reversed(blank.shape), reversed(given.shape), strict=False)
    if blank.dim() <= given.dim() and all(own in (1, other) for own, other in sides):
        return blank.expand_as(given)
    # Such as a negative prompt of another length.
    return blank.expand(len(given), *blank.shape[1:]) if blank.shape[:1] == (1,) else blank


def uniform(count: int, generator: torch.Generator | None, device: Any) -> Tensor:
    # With a dynamic count, torch.compile fails on generator=None.
    given: dict[str, Any] = {} if generator is None else {"generator": generator}
    return torch.rand(count, device=device, **given)


def drop_conditioning(
    model: Model,
    conditioning: Conditioning,
    count: int,
    rate: float,
    unconditional: Unconditional | None = None,
    generator: torch.Generator | None = None,
) -> Conditioning:
    """With odds `rate`, each of `count` images gets the null label, and `unconditional`."""
    if not 0 <= rate <= 1:
        raise ValueError(f"label_dropout must be between 0 and 1, got {rate}")
    blanks = blanks_for(conditioning, null_label_of(model), unconditional) if rate else {}
    dropped: Tensor | None = None

    def mixed(name: str, given: Any, blank: Any) -> Any:
        nonlocal dropped
        if blank is given:
            return given
        if isinstance(given, dict) and isinstance(blank, dict):
            return {name: mixed(name, given[name], blank[name]) for name in given}
        tensors = isinstance(given, Tensor) and isinstance(blank, Tensor)
        if not tensors or blank.shape != given.shape or given.shape[:1] not in ((), (1,), (count,)):
            raise ValueError(
                f"dropout needs {name} to be a tensor with a row for each image, and its "
                "unconditional value to be a number or a tensor that broadcasts to it"
            )
        if dropped is None:
            device = given.device if generator is None else generator.device
            dropped = uniform(count, generator, device) < rate
        return blank.where(dropped.to(given.device).view(-1, *(1,) * (given.dim() - 1)), given)

    return conditioning | {name: mixed(name, conditioning[name], blanks[name]) for name in blanks}
