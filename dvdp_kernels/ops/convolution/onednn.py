"""Frozen layers on torch's oneDNN, which lays a convolution's weight out for one input shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.torch_private import channels_last, onednn_has_bfloat16, onednn_ops
from .cpu import Convolution


def onednn_serves(dtype: torch.dtype) -> bool:
    mkldnn, kinds = torch.backends.mkldnn, ("linear", "convolution", "convolution_transpose")
    if not (mkldnn.is_available() and mkldnn.enabled and all(all(onednn_ops(k)) for k in kinds)):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_has_bfloat16())


def pack_linear(weight: Tensor, bias: Tensor | None) -> Convolution:
    pack, run = onednn_ops("linear")
    packed = pack(weight)
    return lambda x: run(x, packed, bias, "none", [], "")


def pack_convolution(
    weight: Tensor,
    shape: torch.Size,
    stride: Sequence[int],
    padding: Sequence[int],
    *,
    transposed: bool = False,
) -> Convolution:
    pack, run = onednn_ops("convolution_transpose" if transposed else "convolution")
    geometry = (padding, *[(0, 0)] * transposed, stride, (1, 1), 1)
    packed = pack(weight, *geometry, shape)
    return lambda x: channels_last(run(x, packed, None, *geometry, "none", [], ""))
