"""The sm_90 kernel's own source, compiled for the host against stand-ins for CUDA's headers.

It shows that the indices and the barriers are right, if the hardware is as the stand-ins say.
"""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc/fused_conv"


def build(folder):
    """The module `_fused_conv_cuda`, for bfloat16 tensors on the CPU."""
    for path in (*CSRC.glob("hopper_*"), *HERE.glob("*.[hc]*")):
        shutil.copy(path, folder)
    includes = (folder, CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-w", "-shared", "-fPIC"]
    command += [*(f"-I{path}" for path in includes), "module.cpp", "-o", "_hopper.so"]
    subprocess.run(
        [*command, "-fvisibility=hidden", "-fno-strict-aliasing"], cwd=folder, check=True
    )
    spec = importlib.util.spec_from_file_location("_fused_conv_cuda", folder / "_hopper.so")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
