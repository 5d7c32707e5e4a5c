"""What any stored model offers, and how a checkpoint or a file of weights does."""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from torch import Tensor, nn

from dvdp.common.config import PARTS
from dvdp.runs.checkpoints import Checkpoint, Description
from dvdp.runs.networks import PASS_MODEL, check_same_network, describe_network, rebuild_network

# In a file of weights, their files are tensors of bytes.
PACKED = "file."


class Saved(Protocol):
    @property
    def is_ours(self) -> bool:
        """Whether this project wrote it."""

    @property
    def source(self) -> str:
        """Opens this very model again, even if its run has saved since."""

    @property
    def description(self) -> Description: ...

    @property
    def step(self) -> int: ...

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the description that are on record, rather than defaults."""

    def check_can_sample(self) -> None: ...

    def network(self, given: nn.Module | None = None, ema: bool = True) -> nn.Module:
        """The trained network: `given` with the weights loaded, or else a new one."""

    def part(self, name: str) -> str | None:
        """The folder or Hub name to load one of `PARTS` from, if the model has it."""


@dataclass(frozen=True)
class SavedCheckpoint:
    checkpoint: Checkpoint
    is_ours = True

    @property
    def source(self) -> str:
        return str(self.checkpoint.path)

    @property
    def description(self) -> Description:
        return self.checkpoint.description

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.description.config)

    def check_can_sample(self) -> None:
        for name in PARTS:
            self.part(name)

    def weights(self, ema: bool = True) -> dict[str, Tensor]:
        if not ema and self.checkpoint.weights_only:
            raise ValueError(f"{self.source} has only the averaged weights")
        # The average has no buffers and no frozen parameters.
        return self.checkpoint.tensors("model.") | (self.checkpoint.tensors("ema.") if ema else {})

    def network(self, given: nn.Module | None = None, ema: bool = True) -> nn.Module:
        stored = self.description.network
        if given is None:
            check_rebuilt(self.checkpoint, model := rebuild_network(stored))
        else:
            self.checkpoint.check_fits(model := given)
            check_same_network(stored, describe_network(model))
        model.load_state_dict(self.weights(ema))
        return model

    def part(self, name: str) -> str | None:
        if not getattr(self.description.config, name):
            return None
        path = self.checkpoint.path.absolute()
        if self.checkpoint.weights_only:
            return str(Path(_unpacked(path, path.stat().st_mtime_ns).name, name))
        if not (folder := path.parent.parent / name).is_dir():
            raise FileNotFoundError(f"{self.source} needs its {name.upper()} in {folder}")
        return str(folder)


@cache
def _unpacked(path: Path, version: int) -> TemporaryDirectory[str]:
    """diffusers and transformers load from folders. This one lasts as long as the process."""
    folder = TemporaryDirectory(prefix="dvdp-parts-")
    for name, content in Checkpoint.open(path).tensors(PACKED).items():
        part, _, file = name.partition("/")
        if part not in PARTS or file != Path(file).name:
            raise ValueError(f"{path} holds a file outside its parts: {name!r}")
        Path(folder.name, part).mkdir(exist_ok=True)
        content.numpy().tofile(Path(folder.name, part, file))
    return folder


def check_rebuilt(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Formats 1 and 2 describe a changed network as the stock one."""
    try:
        checkpoint.check_fits(model)
    except ValueError as error:
        raise ValueError(f"{error}, so the run has a changed network: {PASS_MODEL}") from error
