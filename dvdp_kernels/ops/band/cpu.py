"""The C++ kernels for CPUs."""

import torch

from ...runtime import cpu
from .native import make_runner
from .operands import Form, Gains, Runner, Tensors


def prepare(form: Form, tensors: Tensors, gains: Gains) -> Runner:
    extension, target = cpu.extension().band, cpu.instruction_set()
    return make_runner(extension, target, torch.get_num_threads, form, tensors, gains)
