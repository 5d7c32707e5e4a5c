"""Finds the trained model that a path or a Hub name stands for."""

from os import PathLike
from pathlib import Path

from dvdp.common.files import LOCK_NAME
from dvdp.runs.checkpoints import Checkpoint, latest_checkpoint, list_checkpoints
from dvdp.runs.folder import RunFolder
from dvdp.runs.hub import download, is_hub_name
from dvdp.runs.pipelines import SavedPipeline, is_diffusers_folder
from dvdp.runs.saved import Saved, SavedCheckpoint

Source = str | PathLike[str]


def holds_model(source: Source) -> bool:
    """Whether it is for `open_saved`, rather than images."""
    folder = RunFolder(source)
    if folder.path.is_file():
        with folder.path.open("rb") as file:  # A checkpoint may have any name.
            return folder.path.suffix == ".safetensors" or file.read(10)[6:] == b'\0\0{"'
    is_run = (folder.path / LOCK_NAME).exists() or bool(list_checkpoints(folder.checkpoints))
    return is_run or is_diffusers_folder(folder.path) or is_hub_name(source)


def open_saved(source: Source) -> Saved:
    """A run's latest checkpoint, a file of weights, or a diffusers pipeline or UNet."""
    if is_hub_name(source):
        return _from_hub(str(source))
    folder = RunFolder(source)
    if is_diffusers_folder(folder.path) and not list_checkpoints(folder.checkpoints):
        return SavedPipeline(str(folder.path), folder.path)
    return SavedCheckpoint(find_checkpoint(source))


def find_checkpoint(path: Source) -> Checkpoint:
    folder = RunFolder(path)
    if folder.path.is_file():
        return Checkpoint.open(folder.path)
    if checkpoint := latest_checkpoint(folder.checkpoints):
        return checkpoint
    cause = "has no checkpoint" if folder.path.exists() else "does not exist"
    raise FileNotFoundError(f"the run {folder.path} {cause}")


def _from_hub(name: str) -> Saved:
    """Configs come first, since a pipeline's repository may hold many variants of its weights."""
    if is_diffusers_folder(configs := download(name, "*.json")):
        return SavedPipeline(name, configs)
    if (configs / "config.json").exists():
        raise ValueError(f"{name} is not a diffusion model")
    folder = download(name, "*.safetensors", "vae/*", "text_encoder/*")
    files: list[Path] = sorted(folder.glob("*.safetensors"))
    if len(files) > 1:
        raise ValueError(f"{name} has {len(files)} files of weights: give one of those in {folder}")
    return SavedCheckpoint(find_checkpoint(files[0] if files else folder))
