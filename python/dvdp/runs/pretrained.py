"""Finds diffusers models in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any


def diffusers_class(name: str) -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise ImportError(f"{name} needs diffusers: install dvdp-kernels[diffusers]") from error
    return getattr(diffusers, name)


def find_config(kind: str, source: str, subfolder: str) -> tuple[dict[str, Any], str | None]:
    """The config of a model of the class `kind`, and where it is: alone, or in a pipeline."""
    problem = "not found"
    for place in (None, subfolder):
        try:
            config = diffusers_class(kind).load_config(source, subfolder=place)
        except (OSError, ValueError) as error:
            if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
                raise ValueError(str(error)) from error
            problem = str(error) if place is None and not Path(source).is_dir() else problem
            continue
        if config.get("_class_name", kind) == kind or kind.endswith("Scheduler"):
            return config, place
        problem = f"it holds {config['_class_name']}"
    raise OSError(f"no {kind} in {source}: {problem}")


def load_pretrained(kind: str, source: str, subfolder: str) -> Any:
    place = find_config(kind, source, subfolder)[1]
    return diffusers_class(kind).from_pretrained(source, subfolder=place).float()


def reduction_of_config(config: dict[str, Any]) -> int:
    """How many times smaller the innermost level of a diffusers UNet or VAE is."""
    return 2 ** (len(config["block_out_channels"]) - 1)
