"""Losses, speed and previews, to plain files and to dashboards."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from dvdp.common.config import TrainConfig
from dvdp.common.files import atomic_path
from dvdp.data.image_output import save_picture
from dvdp.runs.folder import RunFolder
from dvdp.training.dashboards import open_dashboards


class Tally:
    """The results of recent steps. They stay on the device until `settle`.

    That shows `observe` the step, stage and loss of each that was not skipped.
    """

    def __init__(self, stages: int, observe: Callable[[int, int, float], None]) -> None:
        self._observe = observe
        self.streak = 0  # how many of the latest steps were all skipped
        self.loss_is_finite = True  # in the latest step
        self._pending: list[tuple[int, int, Tensor, Tensor]] = []
        self._losses: list[list[float]] = [[] for _ in range(stages)]
        self._skipped, self._since = 0, time.perf_counter()

    def add(self, step: int, stage: int, loss: Tensor, skipped: Tensor) -> None:
        self._pending.append((step, stage, loss, skipped))

    def settle(self) -> None:
        if not self._pending:
            return
        steps, stages, *columns = zip(*self._pending, strict=True)
        self._pending.clear()
        losses, skips = (torch.stack(column).tolist() for column in columns)
        for step, stage, loss, skipped in zip(steps, stages, losses, skips, strict=True):
            self.loss_is_finite = math.isfinite(loss)
            self.streak = self.streak + 1 if skipped else 0
            self._skipped += bool(skipped)
            if not skipped:
                self._losses[stage].append(loss)
                self._observe(step, stage, loss)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count against the speed."""
        self.settle()
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def take(self, batch_size: int) -> dict[str, float]:
        """Averages since the last call. A stage without a good step has no entry."""
        self.settle()
        every = [loss for losses in self._losses for loss in losses]
        named = {"loss": every} | {f"loss_stage_{k}": v for k, v in enumerate(self._losses)}
        row = {name: fmean(losses) for name, losses in named.items() if losses}
        now, images = time.perf_counter(), (len(every) + self._skipped) * batch_size
        row |= {"images_per_second": images / (now - self._since), "skipped": self._skipped}
        self._losses, self._skipped, self._since = [[] for _ in self._losses], 0, now
        return row


class TrainingLog:
    """The log of a run that goes on from `step`. Entries past it belong to a lost future."""

    def __init__(self, folder: RunFolder, step: int, config: TrainConfig) -> None:
        self._folder = folder
        for path in (folder.metrics, folder.validations, folder.evaluations):
            _drop_rows_after(path, step)
        for path in folder.previews.glob("step-*.png"):
            if path.stem[5:].isdecimal() and int(path.stem[5:]) > step:
                path.unlink()
        self._dashboards = open_dashboards(folder, step, config)

    def write(self, step: int, row: dict[str, Any]) -> None:
        scalars = {name.replace("loss_", "loss/"): value for name, value in row.items()}
        self._append(self._folder.metrics, step, row, scalars)

    def write_validation(self, step: int, row: dict[str, Any]) -> None:
        scalars = {f"val/{name}": value for name, value in row.items()}
        self._append(self._folder.validations, step, row, scalars)

    def write_evaluation(self, step: int, row: dict[str, Any]) -> None:
        scalars = {f"eval/{name}": v for name, v in row.items() if isinstance(v, float)}
        self._append(self._folder.evaluations, step, row, scalars)

    def _append(self, path: Path, step: int, row: dict[str, Any], scalars: dict[str, Any]) -> None:
        with path.open("a") as file:
            file.write(json.dumps({"step": step} | row) + "\n")
        for dashboard in self._dashboards:
            dashboard.scalars(step, scalars)

    def write_preview(self, step: int, picture: Image.Image) -> None:
        save_picture(picture, self._folder.previews / f"step-{step:08d}.png")
        for dashboard in self._dashboards:
            dashboard.preview(step, picture)

    def close(self) -> None:
        for dashboard in self._dashboards:
            dashboard.close()


def read_log(path: Path, step: int) -> Iterator[dict[str, Any]]:
    """The entries of a log, if there is one, up to `step`."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill may have cut the last line short.
                if (row := json.loads(line))["step"] <= step and line.endswith(b"\n"):
                    yield row


def _drop_rows_after(path: Path, step: int) -> None:
    if path.exists():
        with atomic_path(path) as draft, draft.open("w") as new:
            new.writelines(json.dumps(row) + "\n" for row in read_log(path, step))
