"""What the compiler shows of the Triton kernels, with no GPU.

It runs in a process of its own, since this one may have loaded the kernels for the interpreter.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from offline_compiler import compile_instead_of_launching, resource_usage


def compile_kernels(capability, shapes):
    """Compiles what a training step would launch on images of these shapes, and reports on it."""
    import torch

    from dvdp_kernels.ops.group_norm import dispatch, operands, triton_kernels
    from dvdp_kernels.ops.group_norm import triton as backend

    compiled = compile_instead_of_launching(
        capability, triton_kernels.forward_kernel, triton_kernels.backward_kernel
    )
    for samples, own, extra, side in shapes:
        like, channels = torch.empty(0, dtype=torch.bfloat16), own + extra
        x, skip = (operands.empty_image(like, (samples, c, side, side)) for c in (own, extra))
        vector, table = torch.empty(channels), torch.empty(samples, channels)
        if extra:
            call = operands.Operands(x, x, skip, vector[:own], vector, vector, None, None, None)
        else:
            call = operands.Operands(x, None, None, *[vector] * 3, table, table, torch.tensor(0))
        options = operands.Options(32, 1e-5, True, 0.0 if extra else 0.1, bool(extra))
        y, total, statistics = dispatch.empty_results(call, options)
        backend.forward(call, options, y, total, statistics)
        grads = dispatch.empty_gradients(y, total, own, True)
        backend.backward(call.summed(total) if extra else call, options, statistics, grads)

    for kernel in compiled:
        accesses = re.findall(r"(?:ld|st)\.global\S*", kernel.asm["ptx"])
        yield {
            "stack": resource_usage(kernel)[1],
            "wide": sum(".v4.b32" in access for access in accesses),
            "narrow": sum(access.endswith("b16") for access in accesses),
        }


@pytest.mark.parametrize(("capability", "shape"), [(80, (128, 256, 0, 8)), (90, (2, 256, 128, 64))])
def test_accesses_are_128_bits_wide_and_nothing_spills(capability, shape):
    pytest.importorskip("triton")
    command = [sys.executable, __file__, json.dumps([capability, [shape]])]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    reports = json.loads(output)
    assert len(reports) >= 2
    for report in reports:
        assert report["stack"] == 0
        # The only 16-bit accesses fetch the value that the sums are taken about.
        assert report["wide"] >= 2
        assert report["narrow"] <= 3


if __name__ == "__main__":
    print(json.dumps(list(compile_kernels(*json.loads(sys.argv[1])))))
