"""Keys for the noise that the kernels draw."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


def noise_key(
    seed: int | torch.Generator | Sequence[int | torch.Generator],
    *,
    step: int = 0,
    first: int = 0,
    device: torch.device | str | None = None,
) -> Tensor:
    """A key for the ops' `key=`: an int64 tensor `[seed, first·2³² + step]`.

    An int gives the same key every time; a generator gives a new one, and advances. Sample `n`
    of a batch draws the noise of index `first + n`. A list, with one entry per sample, gives
    shape `(N, 2)`, and each sample the noise that it would draw alone from its own entry.
    """
    for name, value in (("step", step), ("first", first)):
        if not 0 <= value < 2**32:
            raise ValueError(f"noise_key: {name} must be from 0 to 2³² − 1, not {value}")
    stream = first * 2**32 + step
    if not isinstance(seed, list | tuple | range):
        return _one_key(seed, stream, device)
    if len(seed) == 0:
        return torch.empty((0, 2), dtype=torch.int64, device=device)
    keys = [_one_key(entry, stream, None) for entry in seed]
    home = keys[0].device
    return torch.stack([key.to(home) for key in keys]).to(device)


def fresh_key(device: torch.device | str, generator: torch.Generator | None = None) -> Tensor:
    return torch.randint(_INT64_MIN, _INT64_MAX, (2,), generator=generator, device=device)


def _one_key(seed: object, stream: int, device: torch.device | str | None) -> Tensor:
    if isinstance(seed, torch.Generator):
        key = fresh_key(seed.device, seed)
        if stream:
            key[1] += _signed(stream)
        return key.to(device)
    if not isinstance(seed, int):
        if not hasattr(seed, "__index__"):
            raise TypeError(
                "noise_key: seed must be an int, a torch.Generator or a list of them, "
                f"not {type(seed).__name__}"
            )
        seed = operator.index(seed)
    if not _INT64_MIN <= seed < 2**64:
        raise ValueError(f"noise_key: seed must fit in 64 bits, and {seed} does not")
    return torch.tensor([_signed(seed), _signed(stream)], dtype=torch.int64, device=device)


def _signed(value: int) -> int:
    return value - 2**64 if value > _INT64_MAX else value
