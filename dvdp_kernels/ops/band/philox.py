"""The noise, defined in plain torch: Philox4x32-10, then Box-Muller, one call per 2×2 block."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import batch_size

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_WORD = 0xFFFFFFFF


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
