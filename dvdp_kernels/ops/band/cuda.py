"""The C++ kernels for NVIDIA GPUs."""

from functools import partial

from ...runtime.backends import load_extension
from ...runtime.torch_private import current_stream
from .native import make_runner
from .operands import Form, Gains, Runner, Tensors


def prepare(form: Form, tensors: Tensors, gains: Gains) -> Runner:
    extension, device = load_extension("_band_cuda"), tensors[0].device.index
    return make_runner(extension, device, partial(current_stream, device), form, tensors, gains)
