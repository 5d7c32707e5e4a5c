"""Compiling Triton kernels for a GPU that is not there, and reading what the compilers made."""

import collections
import os
import re
import subprocess
import tempfile
from types import SimpleNamespace


def compile_instead_of_launching(capability, *kernels):
    """Returns a list, to which each launch from now on adds its compiled kernel."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled = []
    for kernel in kernels:

        def run(*arguments, compile=kernel.run, **keywords):
            compiled.append(compile(*arguments, **keywords | {"warmup": True}))
            return collections.defaultdict(lambda: run_nothing)

        kernel.run = run
    return compiled


def run_nothing(*arguments):
    pass


def cuobjdump(*arguments):
    import triton

    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
    command = [triton.knobs.nvidia.cuobjdump.path, *arguments]
    return subprocess.check_output(command, text=True, env=environment)


def resource_usage(kernel):
    """Registers, and bytes of stack, where spills would go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = cuobjdump("-res-usage", file.name)
    return [int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")]


def access_bits(ptx, kind):
    """The width of each global access of a kind, "ld" or "st"."""
    found = re.findall(rf"\b{kind}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return [int(count or 1) * int(bits) for count, bits in found]
