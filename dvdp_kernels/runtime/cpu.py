"""The CPU's extension, and the one choice of its instruction set."""

import functools

from .backends import load_extension

# As csrc/common/cpu_module.h numbers them. Each includes those before it.
BASELINE, AVX2, AVX512, AVX512_BF16 = range(4)

extension = functools.cache(lambda: load_extension("_cpu"))


@functools.cache
def instruction_set() -> int:
    return int(extension().BEST_INSTRUCTION_SET)
