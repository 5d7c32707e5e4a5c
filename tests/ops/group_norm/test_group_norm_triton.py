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


def compile_kernels(capability, samples, channels, side, planar):
    """Compiles what a UNet's norms would launch on images of one shape, and reports on it."""
    import torch

    from dvdp_kernels.ops.group_norm import dispatch, operands, triton_kernels
    from dvdp_kernels.ops.group_norm import triton as backend

    compiled = compile_instead_of_launching(
        capability, triton_kernels.forward_kernel, triton_kernels.backward_kernel
    )
    like, own = torch.empty(0, dtype=torch.bfloat16), channels // 4 * 3
    whole, x, skip = (
        operands.empty_image(like, (samples, count, side, side), planar)
        for count in (channels, own, channels - own)
    )
    vector, table, seed = torch.empty(channels), torch.empty(samples, channels), torch.tensor(0)
    for call, silu in (
        (operands.Operands(x, x, skip, vector[:own], vector, vector, None, None, None), True),
        (operands.Operands(whole, None, None, table, vector, vector, table, table, seed), True),
        (operands.Operands(whole, *[None] * 8), False),
    ):
        dropout = 0.0 if call.dropout_seed is None else 0.1
        options = operands.Options(32, 1e-5, silu, dropout, call.skip is not None)
        y, total, statistics = dispatch.empty_results(call, options, planar)
        backend.prepare_forward(call, options)(call, y, total, statistics)
        grads = dispatch.empty_gradients(y, total, call.x.shape[1], silu, planar)
        saved = call if total is None else call.summed(total)
        backend.prepare_backward(saved, options, call.x.shape[1])(saved, statistics, grads)

    for kernel in {kernel.hash: kernel for kernel in compiled}.values():
        ptx = kernel.asm["ptx"]
        yield {
            "usage": resource_usage(kernel),
            "copies": re.findall(r"cp\.async\.c[ag]\.shared\.global .*, (0x\w+),", ptx),
            "wide": len(re.findall(r"st\.global\.v4\.b32", ptx)),
            "narrow": len(re.findall(r"(?:ld|st)\.global\S*b16", ptx)),
        }


@pytest.mark.parametrize(
    "case", [(80, 128, 256, 8, False), (90, 2, 384, 64, False), (90, 1, 320, 64, True)], ids=str
)
def test_one_kernel_each_way_has_128_bit_accesses_and_no_spills(case):
    pytest.importorskip("triton")
    command = [sys.executable, __file__, json.dumps(case)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    reports = json.loads(output)
    assert len(reports) == 2
    for report in reports:
        assert report["usage"][1] == 0
        assert set(report["copies"]) == {"0x10"}
        assert report["wide"] >= 2
        # The only 16-bit accesses fetch the pixel that the sums are taken about, from three images.
        # A thread has one of its channels, or up to three if they are planes.
        assert report["narrow"] <= (9 if case[-1] else 3)


if __name__ == "__main__":
    print(json.dumps(list(compile_kernels(*json.loads(sys.argv[1])))))
