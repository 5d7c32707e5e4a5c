"""Self-attention on the convolutions' matrix product. It has no gradient."""

import torch
from torch import Tensor

from ..convolution import extension


def attend(kernel: str, qkv: Tensor) -> Tensor:
    samples, tokens, _, heads, depth = qkv.shape
    qkv = extension.dense(qkv, extension.dtype_of(kernel), torch.contiguous_format)
    out, sizes = qkv.new_empty((samples, tokens, heads * depth)), (samples, tokens, heads, depth)
    extension.load().attend(kernel, qkv.data_ptr(), out.data_ptr(), sizes, torch.get_num_threads())
    return out
