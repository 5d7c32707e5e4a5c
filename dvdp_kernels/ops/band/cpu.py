"""The C++ kernels for CPUs."""

import torch

from ...runtime import cpu
from .native import make_runner
from .operands import Form, Gains, Runner, Tensors


def prepare(form: Form, tensors: Tensors, gains: Gains) -> Runner:
    kernel = cpu.KERNELS.index(cpu.kernel)
    return make_runner(cpu.extension, kernel, torch.get_num_threads, form, tensors, gains)
