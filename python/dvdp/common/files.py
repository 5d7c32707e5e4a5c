"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

# In a run's folder. The readers of data know them too, since a run may lie among the images.
LOCK_NAME, DESCRIPTION_NAME, PREVIEWS_NAME = ".dvdp-run", "run.json", "previews"


@contextmanager
def atomic_path(path: Path, staging_name: str | None = None) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` once it is complete and on the disk.

    A killed process leaves a hidden staging folder, which the next write under the same
    `staging_name` removes. It is a folder because libraries add temporary files of their own.
    """
    staging = path.with_name(f".{staging_name or path.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        draft = staging / "draft"
        yield draft
        # safetensors makes its files private, whatever the umask says.
        draft.chmod(staging.stat().st_mode & 0o666)
        _flush(draft)
        draft.replace(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_writable(folder: Path) -> None:
    """Refuses a folder that cannot be made or written to, and leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"cannot write to {folder}: {error.strerror}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
