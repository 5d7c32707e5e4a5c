"""Named training settings: the paper's, and a small one that won in docs/experiments.md."""

from typing import Any

_ADM = {"width": 128, "blocks": 2, "head_channels": 64, "dropout": 0.0}
_LARGE_ADM = _ADM | {"multipliers": (1, 1, 2, 2, 4, 4), "attention_levels": (4,)}
# The fields of each preset's `UNetConfig` that the data does not decide.
NETWORKS: dict[str, dict[str, Any]] = {
    "tiny": _ADM
    | {
        "width": 16,
        "multipliers": (1, 2, 4),
        "blocks": 1,
        "attention_levels": (),
        "head_channels": 32,
    },
    "cifar32": _ADM | {"multipliers": (1, 2, 2, 2), "attention_levels": (1,), "dropout": 0.1},
    "celeba64": _ADM | {"multipliers": (1, 2, 2, 2, 4), "attention_levels": (2,), "dropout": 0.1},
    "ffhq256": _LARGE_ADM,
    "lsun256": _LARGE_ADM,
    "ffhq1024": _LARGE_ADM | {"multipliers": (1, 1, 2, 2, 3, 4)},
    "ffhq256-latent": _ADM
    | {
        "width": 224,
        "multipliers": (1, 2, 3, 4),
        "attention_levels": (1, 2, 3),
        "head_channels": 32,
    },
}

_PAPER: dict[str, Any] = {
    "conditional": False,
    "flip": True,
    "turning_points": (600,),
    "prediction": "eps",
}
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
    "ffhq256-latent": _LARGE_IMAGES
    | {
        "steps": 1_200_000,
        "noise_schedule": "scaled_linear",
        "beta_start": 0.0015,
        "beta_end": 0.0195,
    },
}
LATENT_PRESETS = ("ffhq256-latent",)  # They need a VAE, or latents as data.


def preset_settings(name: str) -> dict[str, Any]:
    """The settings in which a preset differs from the defaults of `TrainConfig`."""
    if not isinstance(name, str) or name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return NETWORKS[name] | PRESETS[name]
