"""TensorBoard and Weights & Biases, behind one interface."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dvdp.common.config import TrainConfig
from dvdp.common.extras import import_extra
from dvdp.common.progress import say
from dvdp.runs.folder import RunFolder


class Dashboard(Protocol):
    def scalars(self, step: int, values: Mapping[str, Any]) -> None: ...

    def preview(self, step: int, picture: Image.Image) -> None: ...

    def close(self) -> None: ...


def open_dashboards(folder: RunFolder, step: int, config: TrainConfig) -> list[Dashboard]:
    """Those that `config` asks for, for a run that goes on from `step`."""
    remote: list[Dashboard] = [_WeightsAndBiases(folder, config)] if config.wandb else []
    return [_TensorBoard(folder, step), *remote] if config.tensorboard else remote


class _TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(
            str(folder.tensorboard.absolute()),
            purge_step=step + 1,
            filename_suffix=f".{step:08d}.{os.getpid()}",
        )

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def preview(self, step: int, picture: Image.Image) -> None:
        pixels = np.asarray(picture.convert("RGB"))
        self._writer.add_image("preview", pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """One W&B run for each of ours, however often that is resumed."""

    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self._wandb = wandb = import_extra("wandb", "wandb")
        if not (id_file := folder.wandb / "id").exists():
            folder.wandb.mkdir(exist_ok=True)
            id_file.write_text(uuid.uuid4().hex[:16])
        entity, _, project = str(config.wandb).rpartition("/")
        try:
            self._run = wandb.init(
                entity or None,
                project,
                dir=folder.path,
                id=id_file.read_text().strip(),
                name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
                resume="allow",
                reinit="create_new",  # The calling script may have a run of its own.
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise OSError(f"W&B: {error} (WANDB_MODE=offline needs no account)") from error
        self._run.config.update(asdict(config), allow_val_change=True)
        # W&B's own step cannot go back, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if self._run:
            self._attempt(self._run.log, {"step": step, **values})

    def preview(self, step: int, picture: Image.Image) -> None:
        self.scalars(step, {"preview": self._wandb.Image(picture)})

    def close(self) -> None:
        if self._run:
            self._attempt(self._run.finish)

    def _attempt(self, call: Any, *arguments: Any) -> None:
        """A job scheduler's signal also ends W&B's own process, and we have yet to save."""
        try:
            call(*arguments)
        except Exception as error:
            self._run = None
            say(f"no more logging to W&B: {error!r}")
