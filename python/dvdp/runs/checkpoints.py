"""The stored format: a run's description, and checkpoints that carry it. See docs/format.md."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.common.progress import say
from dvdp.runs.checksums import find_damage, trust, with_checksums

FORMAT = 4
_METADATA_KEY = "dvdp"
# What is known of the data, but serves only to recognize it on resuming.
_PRIVATE_FACTS = ("source", "fingerprint", "probes")
_NAME = re.compile(r"step-(\d+)\.safetensors")


class DamagedError(ValueError):
    """A stored file cannot be parsed, or is not what was written."""


@dataclass(frozen=True)
class Description:
    """All that is needed, besides weights, to sample from a run or to continue it."""

    config: TrainConfig
    network: dict[str, Any]
    shape: tuple[int, ...]  # (C, H, W) of what the process sees: images, or their latents
    classes: tuple[str, ...]
    data: dict[str, Any]

    @property
    def is_pixels(self) -> bool:
        """Whether what the process sees stays in [-1, 1]."""
        return not (self.config.vae or self.config.latents or self.data.get("unbounded"))

    def public(self) -> "Description":
        """Without the user's paths."""
        data = {name: fact for name, fact in self.data.items() if name not in _PRIVATE_FACTS}
        return replace(self, config=self.config.without_paths(), data=data)

    def to_json(self, indent: int | None = None, **more: Any) -> str:
        text = json.dumps(
            {"format": FORMAT, **more, **asdict(self)}, indent=indent, ensure_ascii=False
        )
        # A name that the file system could not decode becomes a JSON escape.
        return text.encode(errors="backslashreplace").decode()

    @classmethod
    def from_json(cls, text: str, path: Path) -> "Description":
        try:
            stored = json.loads(text)
            if stored["format"] > FORMAT:
                raise ValueError(
                    f"{path} has format {stored['format']}, and this release reads up to "
                    f"{FORMAT}: upgrade dvdp-kernels"
                )
            config, shape, classes = stored["config"], stored["shape"], stored["classes"]
            return cls(
                TrainConfig(**config),
                stored["network"],
                tuple(shape),
                tuple(classes),
                stored["data"],
            )
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise DamagedError(f"{path} does not describe a run: {error!r}") from error

    def conflict(self, other: "Description") -> str | None:
        """How the two differ, if they cannot be of one run."""
        own, theirs = self._identity(), other._identity()
        differing = (name for name in own if own[name] != theirs[name])
        return next((f"{name} is {own[name]!r}, not {theirs[name]!r}" for name in differing), None)

    def _identity(self) -> dict[str, Any]:
        return self.config.fixed_settings() | {"shape": self.shape, "classes": self.classes}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    description: Description
    loss_watch: dict[str, Any] | None = None
    weights_only: bool = False  # an export, whose `model.` tensors are the averaged ones

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {})[_METADATA_KEY]
        except (SafetensorError, KeyError) as error:
            raise DamagedError(f"{path} is damaged, or not a dvdp checkpoint: {error}") from error
        if damage := find_damage(path):
            raise DamagedError(f"{path} is damaged: {damage}")
        description, stored = Description.from_json(text, path), json.loads(text)
        more = stored.get("loss_watch"), stored.get("weights_only", False)
        return cls(path, stored["step"], description, *more)

    @property
    def rose_after(self) -> int | None:
        """The last good step, if this was saved while the loss stood risen."""
        watch = self.loss_watch
        return watch["good_step"] if watch and watch["risen"] else None

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """The tensors whose names start with `prefix`, under the rest of their names."""
        with safe_open(self.path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def check_fits(self, model: nn.Module) -> None:
        own, stored = (
            {(name, tensor.shape) for name, tensor in weights.items()}
            for weights in (model.state_dict(), self.tensors("model."))
        )
        if differing := sorted(own ^ stored):
            raise ValueError(f"the model does not fit {self.path}: {differing[0][0]} differs")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """Steps and paths, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint. Ours are atomic, but a copy of one may be unfinished."""
    paths = [path for _, path in list_checkpoints(folder)]
    while paths:
        try:
            checkpoint = Checkpoint.open(paths.pop())
        except DamagedError as error:
            if not paths:
                raise
            say(f"{error}; using the one before")
        else:
            if (good := checkpoint.rose_after) is not None:
                advice = way_back(folder, good)
                say(f"the loss rose after step {good} and has not recovered; {advice}")
            return checkpoint
    return None


def way_back(folder: Path, good_step: int) -> str:
    """Advice for a run whose loss rose after `good_step`."""
    earlier = [path for step, path in list_checkpoints(folder) if step <= good_step]
    good = next(filter(_is_sound, reversed(earlier)), None)
    if good is None:
        return "no checkpoint is older than that, so start again with a lower --lr"
    return f"{good} is kept: to go back, delete the later ones and resume with a lower --lr"


def _is_sound(path: Path) -> bool:
    try:
        Checkpoint.open(path)
    except (DamagedError, FileNotFoundError):
        return False
    return True


def write_tensors(
    path: Path, description: Description, tensors: Mapping[str, Tensor], **more: Any
) -> None:
    """Writes the whole file or none. `more` is stored beside the description."""
    metadata = with_checksums({_METADATA_KEY: description.to_json(**more)}, tensors)
    try:
        with atomic_path(path, "checkpoint" if _NAME.fullmatch(path.name) else None) as draft:
            save_file(dict(tensors), draft, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    trust(path)


def save_checkpoint(
    folder: Path, step: int, description: Description, tensors: Mapping[str, Tensor], **more: Any
) -> None:
    path = checkpoint_path(folder, step)
    try:
        write_tensors(path, description, tensors, step=step, **more)
    except OSError as error:
        raise OSError(f"could not save {path}; earlier checkpoints are intact: {error}") from error


def prune_checkpoints(folder: Path, step: int, keep: int, good_step: int) -> None:
    """Keeps the last `keep` sound checkpoints up to `step`, and the last up to `good_step`."""
    so_far = [entry for entry in list_checkpoints(folder) if entry[0] <= step]
    if len(so_far) <= keep:
        return
    kept: list[int] = []
    for number, path in reversed(so_far):
        if len(kept) >= keep and not number <= good_step < kept[-1]:
            path.unlink(missing_ok=True)
        elif _is_sound(path):
            kept.append(number)
