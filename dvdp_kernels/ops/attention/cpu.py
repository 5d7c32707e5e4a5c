"""Attention on the convolutions' matrix product. It has no gradient."""

import torch
from torch import Tensor

from ...runtime import cpu


def attend(kernel: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    samples, tokens, heads, depth = query.shape
    parts = [
        (t if t.stride()[2:] == (depth, 1) else t.contiguous()).resolve_neg()
        for t in (query, key, value)
    ]
    out = query.new_empty((samples, tokens, heads * depth))
    operands = [(t.data_ptr(), t.shape[1], *t.stride()[:2]) for t in (*parts, out)]
    launch = cpu.extension().convolution.attend
    launch(kernel, operands, samples, heads, depth, torch.get_num_threads())
    return out
