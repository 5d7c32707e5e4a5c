"""Fused kernels for diffusion processes that change resolution, as torch autograd ops."""

from . import nn
from .ops.band import downsample, q_sample, reverse_step, solver_step, subspace_update, upsample
from .ops.band.noise import noise_key
from .ops.band.operands import Gain
from .ops.group_norm import group_norm
from .runtime.backends import BackendUnavailable, backend_for, backend_status, use_backend
from .self_check import check_backend

__all__ = [
    "BackendUnavailable",
    "Gain",
    "backend_for",
    "backend_status",
    "check_backend",
    "downsample",
    "group_norm",
    "nn",
    "noise_key",
    "q_sample",
    "reverse_step",
    "solver_step",
    "subspace_update",
    "upsample",
    "use_backend",
]
