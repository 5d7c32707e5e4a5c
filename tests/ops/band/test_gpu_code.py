"""The band kernels as compiled for sm_80 and sm_90: 128-bit accesses, and no spills.

Triton compiles in a process of its own, since this one may have loaded it as an interpreter.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
import torch

import dvdp_kernels as dk
from dense import CALLS, MAIN_CALLS, operands
from offline_compiler import access_bits, compile_instead_of_launching, cuobjdump, resource_usage

pytest.importorskip("triton")


@pytest.fixture
def extension():
    spec = importlib.util.find_spec("dvdp_kernels._band_cuda")
    if spec is None:
        pytest.skip("built without nvcc")
    return spec.origin


def test_cuda_kernels_do_not_spill(extension):
    usage = cuobjdump("-res-usage", extension)
    assert set(re.findall(r"arch = (\w+)", usage)) == {"sm_80", "sm_90"}
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) == {"0"}


def test_cuda_kernels_move_aligned_images_128_bits_at_a_time(extension):
    entries = cuobjdump("-ptx", extension).split(".entry ")[1:]
    # Same-size kernels and their adjoints, with four planar blocks or one of four channels each.
    aligned = [e for e in entries if re.match(r"\w*ResamplingE[04]ELi0E(Li4ELi1|Li1ELi4)E", e)]
    assert len(aligned) == 12
    for ptx in aligned:
        assert set(access_bits(ptx, "st")) == {128}
        # Gains and keys are read without `.nc`.
        images = "\n".join(line for line in ptx.splitlines() if ".nc" in line)
        assert set(access_bits(images, "ld")) == {128}


def compile_triton(capability, cases):
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: None
    from dvdp_kernels.ops.band import triton as backend
    from dvdp_kernels.runtime import backends

    backends.device_types = lambda name: ("cpu",)
    compiled = compile_instead_of_launching(capability, backend.band_sum, backend.band_adjoint)
    for name, dtype, channels, *backward in cases:
        x, y, h, _, _ = operands(CALLS[name], (4, channels or 3), 8, 16, getattr(torch, dtype))
        if channels:
            x, y, h = (image.contiguous(memory_format=torch.channels_last) for image in (x, y, h))
        with dk.use_backend("triton"):
            images = [image.requires_grad_(bool(backward)) for image in (x, y, h)]
            out = CALLS[name].run(*images, [(0.5, 0.25)] * 6, key=dk.noise_key(0))[0]
            if backward:
                out.backward(torch.empty_like(out))
        ptx = compiled[-1].asm["ptx"]
        yield resource_usage(compiled[-1])[1], access_bits(ptx, "ld"), access_bits(ptx, "st")


@pytest.mark.parametrize(("capability", "dtype"), [(80, "float32"), (90, "bfloat16")])
def test_triton_kernels(capability, dtype):
    aligned = [("reverse_noise", dtype, 0), ("reverse_noise", dtype, 4), ("solver", dtype, 0)]
    others = [(name, dtype, 3) for name in MAIN_CALLS] + [("down4", "float64", 0)]
    others += [
        ("q_sample3", dtype, 3, True),
        ("solver", dtype, 0, True),
        ("q_target", dtype, 0, True),
    ]
    command = [sys.executable, __file__, json.dumps([capability, aligned + others])]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    reports = json.loads(output)
    assert [stack for stack, _, _ in reports] == [0] * len(aligned + others)
    for _, loads, stores in reports[: len(aligned)]:
        assert set(stores) == {128}
        assert [bits for bits in loads if bits != 128] == [64, 64]  # the key
    for _, loads, stores in reports[-2:]:  # the backward passes
        assert set(stores) == {128}
        assert min(loads) >= 64


if __name__ == "__main__":
    print(json.dumps(list(compile_triton(*json.loads(sys.argv[1])))))
