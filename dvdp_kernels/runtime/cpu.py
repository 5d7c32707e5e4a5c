"""The CPU's extension, and the one choice of its instruction set."""

from .backends import load_extension

extension = load_extension("_cpu")
# The instruction sets of this processor, fastest first, and then the CUDA kernel's threads.
KERNELS: tuple[str, ...] = extension.KERNELS
kernel = KERNELS[0]
