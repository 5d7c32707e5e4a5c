"""Self-attention on the convolutions' matrix product. It has no gradient."""

import torch
from torch import Tensor

from . import extension


def attend(kernel: str, qkv: Tensor) -> Tensor | None:
    """From (N, tokens, 3, heads, depth) to (N, tokens, heads × depth), or None if it cannot."""
    samples, tokens, three, heads, depth = qkv.shape
    if three != 3 or tokens % extension.MULTIPLE or depth % extension.MULTIPLE or not qkv.numel():
        return None
    qkv = extension.dense(qkv, extension.dtype_of(kernel), torch.contiguous_format)
    out, sizes = qkv.new_empty((samples, tokens, heads * depth)), (samples, tokens, heads, depth)
    extension.load().attend(kernel, qkv.data_ptr(), out.data_ptr(), sizes, torch.get_num_threads())
    return out
