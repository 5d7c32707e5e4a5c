"""Where a run keeps its files, and who may write there."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from dvdp.common.files import (
    DESCRIPTION_NAME,
    LOCK_NAME,
    PREVIEWS_NAME,
    atomic_path,
    check_writable,
)
from dvdp.data.image_input import SUFFIXES
from dvdp.runs.checkpoints import Checkpoint, Description, latest_checkpoint, list_checkpoints

# It tells a run that has not saved yet from one whose checkpoints are gone.
_UNSAVED_NAME = ".none-yet"
_REFUSALS = (ValueError, TypeError, OSError, ImportError)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.description = self.path / DESCRIPTION_NAME
        self.checkpoints = self.path / "checkpoints"
        self.vae = self.path / "vae"
        self.text_encoder = self.path / "text_encoder"
        self.cache = self.path / "cache"
        self.metrics = self.path / "metrics.jsonl"
        self.validations = self.path / "validation.jsonl"
        self.evaluations = self.path / "evaluations.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.previews = self.path / PREVIEWS_NAME

    @property
    def wandb(self) -> Path:
        """W&B shares this folder with any other script that logs here, so we never remove it."""
        return self.path / "wandb"

    def read_description(self) -> Description | None:
        if self.description.exists():
            return Description.from_json(self.description.read_text("utf-8-sig"), self.description)
        checkpoint = latest_checkpoint(self.checkpoints)
        return checkpoint.description if checkpoint else None

    def write_description(self, description: Description) -> None:
        with atomic_path(self.description) as draft:
            draft.write_text(description.to_json(indent=2) + "\n", "utf-8")

    def check_unused(self) -> None:
        """A new run may replace a start that never saved, and nothing else."""
        if list_checkpoints(self.checkpoints):
            raise FileExistsError(
                f"{self.path} already holds a run: continue it with --resume, or use another folder"
            )
        if not (self.path / LOCK_NAME).exists() and (taken := self._present()):
            raise FileExistsError(f"a run would overwrite {taken[0]}: use another folder")
        self._check_never_saved()

    def check_apart_from(self, data: str | os.PathLike[str]) -> None:
        """The readers pass over a run's folder, so it must not be one that holds the images."""
        source, own = Path(data).expanduser().resolve(), self.path.resolve()
        if own == source and own.is_dir():
            raise ValueError(f"{self.path} is the data: give the run a folder of its own")
        if source in own.parents and not self.description.exists():
            for path in own.rglob("*"):
                if path.name.lower().endswith(SUFFIXES):
                    raise ValueError(
                        f"{self.path} holds some of the data, such as {path.name}: "
                        "give the run a folder of its own"
                    )

    def checkpoint_to_resume(self, stored: Description) -> Checkpoint | None:
        """The latest checkpoint, or None if the run never saved one."""
        checkpoint = latest_checkpoint(self.checkpoints)
        if checkpoint is None:
            self._check_never_saved()
        elif checkpoint.weights_only:
            raise ValueError(f"{checkpoint.path} has no optimizer state: use it as --pretrained")
        elif conflict := checkpoint.description.conflict(stored):
            raise ValueError(
                f"{checkpoint.path} is not of the run that {self.description} describes: "
                f"{conflict}; remove one of the two files"
            )
        elif (checkpoint.step, checkpoint.path) not in list_checkpoints(self.checkpoints):
            raise ValueError(f"{checkpoint.path} holds step {checkpoint.step}: name it after that")
        return checkpoint

    def _check_never_saved(self) -> None:
        if self.checkpoints.is_symlink() and not self.checkpoints.exists():
            raise FileNotFoundError(
                f"{self.checkpoints} is a link to {self.checkpoints.readlink()}, which is missing"
            )
        if self._has_logs() and not (self.checkpoints / _UNSAVED_NAME).exists():
            raise FileNotFoundError(
                f"{self.path} has the logs of a run, but no checkpoint in {self.checkpoints}: "
                "put the checkpoints back, or start again in an empty folder"
            )

    def mark_saved(self, saved: bool) -> None:
        """Records whether the run has ever written a checkpoint."""
        if saved:
            (self.checkpoints / _UNSAVED_NAME).unlink(missing_ok=True)
        else:
            self.checkpoints.mkdir(exist_ok=True)
            (self.checkpoints / _UNSAVED_NAME).touch()

    def _has_logs(self) -> bool:
        return any(path.exists() for path in (self.metrics, self.evaluations, self.previews))

    def _present(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path and os.path.lexists(path)]

    def forget_latents(self) -> None:
        for path in self.cache.glob("latents-*"):
            path.unlink()

    def remove(self) -> None:
        """Deletes what a run wrote, and leaves any other file."""
        _remove(self._present())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other trainers out, and takes back what a refused start has written.

        The lock dies with this process, and workers do not get it.
        """
        if self.path.is_file():
            raise NotADirectoryError(f"{self.path} is a file, and a run is a folder")
        check_writable(self.path)
        lock = self.path / LOCK_NAME
        made = list(takewhile(lambda path: not path.exists(), (lock, *lock.parents)))
        self.path.mkdir(parents=True, exist_ok=True)
        with lock.open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some cluster file systems have no locks.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise OSError(f"another process is training in {self.path}") from error
            before = self._present()
            try:
                yield
            except _REFUSALS:
                # After a crash, such as running out of memory, the cache serves the next try.
                if not (self._has_logs() or list_checkpoints(self.checkpoints)):
                    _remove(path for path in self._present() if path not in before)
                raise
            finally:
                with suppress(OSError):
                    self.cache.rmdir()
                if made and set(self._present()) <= set(before):
                    with suppress(OSError):
                        lock.unlink()
                        for folder in made[1:]:
                            folder.rmdir()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
