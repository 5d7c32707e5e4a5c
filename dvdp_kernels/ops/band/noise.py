"""The noise and its keys, in plain torch: Philox4x32-10, then Box-Muller, for each 2×2 block."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .operands import batch_size

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_WORD = 0xFFFFFFFF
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


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Four words from four of counter and two of key, all held in int64."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        # Products wrap round, and keep all 64 bits.
        p0, p1 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c2 = ((p1 >> 32) ^ c1 ^ k0) & _WORD, ((p0 >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = p1, p0
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return [c0, c1 & _WORD, c2, c3 & _WORD]


def box_muller(radius_bits: Tensor, angle_bits: Tensor) -> tuple[Tensor, Tensor]:
    uniform = ((radius_bits >> 1) | 1).float() * 2.0**-31  # in (0, 1]
    signed = angle_bits - (angle_bits >> 31 << 32)
    angle = signed.float() * (math.pi * 2.0**-31)
    radius = (-2 * uniform.log()).sqrt()
    return radius * angle.cos(), radius * angle.sin()


def normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal float32 noise that depends on the key and each value's position alone."""
    samples = batch_size(shape)
    rows, columns = math.prod(shape[:-1]) // (2 * samples), shape[-1] // 2
    seed, stream = key.reshape(-1, 2, 1, 1).unbind(1)
    index = stream >> 32
    if key.dim() == 1:
        index = index + torch.arange(samples, device=key.device).view(-1, 1, 1)
    block = torch.arange(rows * columns, device=key.device).view(1, rows, columns)
    words = philox((block, torch.zeros_like(seed), stream & _WORD, index), (seed, seed >> 32))
    top, bottom = box_muller(words[0], words[1]), box_muller(words[2], words[3])
    return torch.stack([torch.stack(top, -1), torch.stack(bottom, -1)], 2).reshape(shape)
