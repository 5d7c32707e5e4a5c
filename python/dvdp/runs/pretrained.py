"""Finds diffusers models in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from functools import partial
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
    load = partial(diffusers_class(kind).from_pretrained, source, subfolder=place)
    try:
        return load(variant=_only_variant(Path(source, place or ""))).float()
    except OSError:
        if Path(source).exists():
            raise
        with suppress(OSError):  # The hub's files cannot be listed offline.
            return load(variant="fp16").float()
        raise


def _only_variant(folder: Path) -> str | None:
    """The "fp16" in the name of a folder's weights, unless it also has them in full precision."""
    names = (path.name.split(".") for path in folder.glob("diffusion_pytorch_model*"))
    variants = {
        parts[1].partition("-")[0] if len(parts) == 3 else ""
        for parts in names
        if parts[-1] != "json"
    }
    return min(variants, default="") or None


def reduction_of_config(config: dict[str, Any]) -> int:
    """How many times smaller the innermost level of a diffusers UNet or VAE is."""
    return 2 ** (len(config["block_out_channels"]) - 1)
