"""Attention by torch, on any device and with gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..convolution import HAS_AMX

# Without AMX, torch's fused bfloat16 attention runs at under half the speed of two plain products.
# Those store their scores, so they serve short sequences only; the shortest do not repay the calls.
_MOST_PLAIN_TOKENS = 0 if HAS_AMX else 256


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    tokens = max(query.shape[2], key.shape[2])
    if query.is_cpu and query.dtype == torch.bfloat16 and 16 < tokens <= _MOST_PLAIN_TOKENS:
        mixed = ((query * query.shape[3] ** -0.5) @ key.mT).softmax(-1) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value)
    return mixed.transpose(1, 2).flatten(2)
