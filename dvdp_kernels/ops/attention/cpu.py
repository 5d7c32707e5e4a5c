"""Self-attention on the convolutions' matrix product. It has no gradient."""

import torch
from torch import Tensor

from ...runtime import cpu


def attend(kernel: int, qkv: Tensor) -> Tensor:
    samples, tokens, _, heads, depth = qkv.shape
    qkv = qkv.contiguous().resolve_neg()
    out, sizes = qkv.new_empty((samples, tokens, heads * depth)), (samples, tokens, heads, depth)
    launch = cpu.extension().convolution.attend
    launch(kernel, qkv.data_ptr(), out.data_ptr(), sizes, torch.get_num_threads())
    return out
