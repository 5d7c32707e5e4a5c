"""The hardware and versions that every result file records."""

import importlib.metadata
import os
import platform
import tomllib
from pathlib import Path
from typing import Any

import torch

# Preset, side and batch. The preset's batch at 1024 would not fit diffusers on one GPU.
GPU_SIZES = [
    ("cifar32", 32, 128),
    ("celeba64", 64, 128),
    ("ffhq256", 256, 24),
    ("ffhq1024", 1024, 2),
]


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def describe_machine(*peers: str) -> dict[str, Any]:
    # Of two installations, the first on the path is the one that is imported.
    packages = reversed([*importlib.metadata.distributions()])
    installed = {package.name: package.version for package in packages}
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    return {
        "cpu": models[0] if models else platform.machine(),
        "cpu_vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("torch", "triton", *peers)},
        "dvdp-kernels": project["project"]["version"],
    }
