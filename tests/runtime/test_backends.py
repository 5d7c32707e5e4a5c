"""Choosing a back end, and what happens when one is broken."""

import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dvdp_kernels as dk

PACKAGE = Path(dk.__file__).parent


def run_python(code, directory=None, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | environment
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_native_back_end_is_the_default():
    assert dk.backend_for("cpu") == "cpu"
    assert dk.backend_for("mps") == "reference"


def test_self_check(backend_device):
    assert dk.check_backend(dk.backend_for(backend_device)) < 1e-5


def test_use_backend_nests_and_restores():
    with dk.use_backend("reference"):
        with dk.use_backend("auto"):
            assert dk.backend_for("cpu") == "cpu"
        assert dk.backend_for("cpu") == "reference"
    with pytest.raises(ValueError, match="unknown back end 'fast'"), dk.use_backend("fast"):
        pass
    with dk.use_backend("cpu"), pytest.raises(dk.BackendUnavailable, match="on cuda tensors"):
        dk.backend_for("cuda")
    assert dk.backend_for("cpu") == "cpu"


def test_import_is_light_and_obeys_the_environment():
    code = """
import sys, torch
before = set(sys.modules)
import dvdp_kernels as dk
print({name.split(".")[0] for name in set(sys.modules) - before}, torch.cuda.is_initialized())
dk.downsample(torch.ones(2, 2))
print(dk.backend_for("cpu"), "dvdp_kernels._cpu" in sys.modules, "torch._dynamo" in sys.modules)
"""
    lines = run_python(code, DVDP_BACKEND="reference").splitlines()
    assert lines == ["{'dvdp_kernels'} False", "reference False False"]


def test_junk_extensions_and_no_triton(tmp_path):
    copy = tmp_path / "dvdp_kernels"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so"))
    for name in ("_cpu", "_band_cuda"):
        (copy / f"{name}{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text("junk" * 99)
    code = """
import sys, warnings, pytest, torch
sys.modules["triton"] = None
import dvdp_kernels as dk
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert dk.downsample(torch.ones(2, 2)) == 2 and dk.upsample(torch.ones(1, 1)).sum() == 2
    images = torch.ones(1, 16, 2, 2).to(memory_format=torch.channels_last)
    assert not dk.group_norm(images, 2).any() and dk.nn.Conv2d(16, 16, 1)(images).any()
[warning] = caught
assert "falls back to 'reference'" in str(warning.message)
for name, cause in (("cpu", "_cpu"), ("cuda", "_band_cuda"), ("triton", "triton")):
    assert cause in dk.backend_status()[name]
    with pytest.raises(dk.BackendUnavailable, match=cause), dk.use_backend(name):
        pass
print(dk.__file__)
"""
    assert run_python(code, tmp_path).startswith(str(copy))


@pytest.mark.gpu
def test_a_gpu_without_the_extension_uses_triton_quietly(tmp_path):
    shutil.copytree(
        PACKAGE, tmp_path / "dvdp_kernels", ignore=shutil.ignore_patterns("_band_cuda*")
    )
    code = """
import sys, warnings, torch, dvdp_kernels as dk
sys.modules["dvdp_kernels._band_cuda"] = None  # or an editable install would supply it
with warnings.catch_warnings(action="error"):
    print(dk.backend_for("cuda"))
print(dk.downsample(torch.ones(2, 2, device="cuda")).item())
"""
    assert run_python(code, tmp_path).split() == ["triton", "2.0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_cuda_back_end_says_why():
    assert any(cause in dk.backend_status()["cuda"] for cause in ("nvcc", "no CUDA", "no GPU"))
