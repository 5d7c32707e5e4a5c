"""Named training settings: the paper's, and a small one that won in docs/experiments.md."""

from dataclasses import asdict
from typing import Any

_PAPER: dict[str, Any] = {"conditional": False, "flip": True, "turning_points": (600,)}
_SMALL_IMAGES = _PAPER | {"batch_size": 128, "steps": 400_000, "lr": 2e-4}
_LARGE_IMAGES = _PAPER | {"size": 256, "batch_size": 24, "lr": 1e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "size": 32,
        "turning_points": (150, 350),
        "attenuation": "linear",
        "prediction": "v",
        "batch_size": 32,
        "steps": 5000,
        "lr": 2e-3,
        "warmup_steps": 100,
        "ema_decay": 0.999,
        "sampler": "dpm++sde",
        "sample_steps": 20,
        "preview_every": 1000,
        "checkpoint_every": 1000,
    },
    "cifar32": _SMALL_IMAGES | {"size": 32},
    "celeba64": _SMALL_IMAGES | {"size": 64, "turning_points": (300, 600)},
    "ffhq256": _LARGE_IMAGES | {"steps": 1_200_000},
    "lsun256": _LARGE_IMAGES | {"steps": 1_600_000},
    "ffhq1024": _LARGE_IMAGES
    | {
        "size": 1024,
        "batch_size": 8,
        "steps": 1_000_000,
        "turning_points": (200, 400, 600),
        "preview_count": 4,
    },
}


def preset_settings(name: str) -> dict[str, Any]:
    """The settings in which a preset differs from the defaults of `TrainConfig`."""
    from dvdp.unet import UNET_PRESETS  # Here, so that `dvdp --help` does not wait for torch.

    if not isinstance(name, str) or name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    network = asdict(UNET_PRESETS[name])
    del network["channels"], network["classes"]  # The data decides these.
    return network | PRESETS[name]
