import importlib.util
import os
from pathlib import Path

import pytest
import torch

# Some tests run their own file as a script, which then imports the helpers beside this one.
_paths = (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it comes before any import of one.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


# Instruction sets by number, and the CUDA band kernel's threads.
CPU_KERNELS = {"avx512": 2, "avx2": 1, "baseline": 0, "cuda_on_host": -1}
ON_GPU = [pytest.mark.gpu]
TRITON = pytest.param("triton", marks=ON_GPU if torch.cuda.is_available() else [])
CUDA = pytest.param("cuda", marks=ON_GPU)


def run_on(name):
    """Switches to a back end, or to one kernel of the CPU's, and yields its device."""
    import dvdp_kernels as dk
    from dvdp_kernels.ops.band import dispatch
    from dvdp_kernels.runtime import cpu

    if name == "triton":
        pytest.importorskip("triton")
    if name == "cuda" and not importlib.util.find_spec("dvdp_kernels._band_cuda"):
        pytest.skip("built without nvcc")
    with pytest.MonkeyPatch.context() as patch:
        if name in CPU_KERNELS:
            if CPU_KERNELS[name] > cpu.instruction_set():
                pytest.skip(f"this processor has no {name}")
            patch.setattr(cpu, "instruction_set", lambda number=CPU_KERNELS[name]: number)
            patch.setattr(dispatch, "_runners", {})
            name = "cpu"
        with dk.use_backend(name):
            yield "cuda" if name in ("cuda", "triton") and torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["reference", *CPU_KERNELS, TRITON, CUDA])
def kernel_device(request):
    """Runs the test on every implementation of the band ops."""
    yield from run_on(request.param)


@pytest.fixture(params=["reference", "avx512", "avx2", "baseline", TRITON])
def update_device(request):
    """Runs the test on every implementation of the optimiser's update, which has none in CUDA."""
    yield from run_on(request.param)


@pytest.fixture(params=["reference", "cpu", TRITON, CUDA])
def backend_device(request):
    """Runs the test on every back end."""
    yield from run_on(request.param)


@pytest.fixture(params=["cpu", CUDA])
def native_device(request):
    """Runs the test once on each kind of device."""
    yield from run_on(request.param)


@pytest.fixture(params=["winograd", "torch", "fused"])
def either_convolution(request, monkeypatch):
    """Runs the test on the UNet's CPU kernels, on torch's, and as an sm_90 GPU does."""
    from dvdp_kernels.ops import fused_conv

    if request.param != "winograd":
        monkeypatch.setattr("dvdp_kernels.ops.convolution.kernel_for", lambda dtype: None)

    def serves(device, dtype, really=fused_conv.serves):
        on_cpu = device.type == "cpu" and dtype.itemsize == 2  # where its reference then runs
        return request.param == "fused" and (on_cpu or really(device, dtype))

    monkeypatch.setattr(fused_conv, "serves", serves)


@pytest.fixture
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
