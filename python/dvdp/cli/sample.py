"""Samples from a run into files, in bounded memory and over any number of ranks."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dvdp.common.files import check_writable
from dvdp.common.progress import progress_bar, say
from dvdp.common.ranks import Ranks
from dvdp.data.conditioning import read_conditioning
from dvdp.data.image_output import (
    ANIMATION_SUFFIXES,
    check_holds,
    npz_writer,
    picture_format,
    sample_suffix,
    save_animation,
    save_picture,
    save_values,
    to_bytes,
    to_grid,
    to_picture,
)
from dvdp.diffusion.loop import SamplingState, watcher
from dvdp.runs.run import Run

GRID_IMAGES = 256
ANIMATED_IMAGES = 16
_ANIMATED_PIXELS = 2**20
_MOST_FRAMES = 60
_SAMPLE_NAME = re.compile(r"sample-(\d{6,})\.(png|tif)")


@dataclass(frozen=True)
class Outputs:
    """Where samples go. `folder` gets one file for each image."""

    folder: Path | None = None
    grid: Path | None = None
    npz: Path | None = None
    animation: Path | None = None
    overwrite: bool = False

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.grid, self.npz, self.animation) if path]

    @property
    def folders(self) -> list[Path]:
        return [path for path in (self.folder, *(file.parent for file in self.files)) if path]

    def earlier_samples(self) -> Iterator[tuple[int, Path]]:
        for path in self.folder.glob("sample-*") if self.folder else ():
            if match := _SAMPLE_NAME.fullmatch(path.name):
                yield int(match[1]), path

    def check(self, numbers: range) -> None:
        """Refuses before any work is done, rather than after it."""
        if self.grid:
            picture_format(self.grid)
        if self.animation and self.animation.suffix.lower() not in ANIMATION_SUFFIXES:
            raise ValueError(f"{self.animation}: an animation is {', '.join(ANIMATION_SUFFIXES)}")
        files = {path.resolve() for path in self.files}
        folders = [folder.resolve() for folder in self.folders]
        if len(files) < len(self.files) or any(files & {f, *f.parents} for f in folders):
            raise ValueError("two outputs have the same path")
        if self.folder and self.folder.is_file():
            raise NotADirectoryError(f"{self.folder} is a file, and --out takes a folder")
        for folder in self.folders:
            check_writable(folder)
        taken = [path for path in self.files if path.exists()]
        taken += sorted(path for number, path in self.earlier_samples() if number in numbers)
        for path in taken:
            if not path.is_file():
                raise IsADirectoryError(f"{path} is not a file")
        if taken and not self.overwrite:
            raise FileExistsError(f"{taken[0]} exists: use another path, or --overwrite")

    def prepare(self, first_images: np.ndarray) -> None:
        if self.grid:
            check_holds(self.grid, to_picture(first_images[0]))
        for folder in self.folders:
            folder.mkdir(parents=True, exist_ok=True)


def generate(
    run: Run,
    outputs: Outputs,
    ranks: Ranks,
    numbers: range,
    batch_size: int,
    units: str = "auto",
    **options: Any,
) -> None:
    """Writes the images of these `numbers`. `options` go to `Run.sample`."""
    if not (outputs.folder or outputs.npz):  # No output would show the rest.
        numbers = numbers[: GRID_IMAGES if outputs.grid else ANIMATED_IMAGES]
    options |= read_conditions(run, options.pop("conditions", ()))
    own_units = units == "data" or (units == "auto" and not run.units.is_picture)
    round_size = batch_size * ranks.count
    shown: list[np.ndarray] = []
    append: Callable[[np.ndarray], object] | None = None

    def begin(pictures: np.ndarray | None, images: np.ndarray | None) -> None:
        nonlocal append
        assert pictures is not None  # Rank 0 has the first batch.
        assert images is not None
        outputs.prepare(pictures)
        if outputs.npz:
            labels = run.labels_of(options.get("labels"), numbers.start, len(numbers))
            shape = (len(numbers), *images.shape[1:])
            classes = None if labels is None else labels.numpy()
            append = stack.enter_context(npz_writer(outputs.npz, shape, classes, images.dtype))

    with ExitStack() as stack:
        bar = stack.enter_context(
            progress_bar("sampling", total=len(numbers), unit="image", delay=0.5)
        )
        writers = stack.enter_context(ThreadPoolExecutor(4))
        writing: list[Future[None]] = []
        for done in range(0, len(numbers), round_size):
            everyone = numbers[done : done + round_size]
            mine = everyone[ranks.rank * batch_size :][:batch_size]

            def advance(state: SamplingState, done: int = done, size: int = len(everyone)) -> None:
                bar.update(done + size * state.step // state.steps - bar.n)

            pictures = images = None
            if mine:
                batch = {"first": mine.start, "batch_size": batch_size, **options}
                samples = run.sample(len(mine), callback=watcher(advance), **batch)
                pictures = to_bytes(samples)
                images = run.units.values(samples) if own_units else pictures
            if not done:  # Only now are the options known to be good.
                ranks.from_leader(partial(begin, pictures, images))
            # PNGs are compressed while the next batch is sampled, and never pile up.
            for job in writing:
                job.result()
            if outputs.folder and images is not None:
                writing = [
                    writers.submit(_save_sample, image, outputs.folder, number, own_units)
                    for number, image in zip(mine, images, strict=True)
                ]
            for piece in ranks.gather(images) if outputs.npz else ():
                if append and piece is not None:
                    append(piece)
            for piece in ranks.gather(pictures) if outputs.grid and done < GRID_IMAGES else ():
                if piece is not None:
                    shown.extend(piece[: GRID_IMAGES - len(shown)])
        for job in writing:
            job.result()
    if ranks.leads and outputs.grid:
        save_picture(to_grid(np.stack(shown)), outputs.grid)
    if ranks.leads and outputs.animation:
        count = min(len(numbers), ANIMATED_IMAGES, _ANIMATED_PIXELS // math.prod(run.config.size))
        frames = trajectory(run, max(1, count), first=numbers.start, **options)
        save_animation([to_grid(images) for _, images in frames], outputs.animation)
    ranks.largest(0)  # Every rank's files are there before anyone says so.
    places = ", ".join(map(str, filter(None, (outputs.folder, *outputs.files))))
    step = f" from step {run.step}" if run.step else ""
    say(f"wrote {len(numbers):,} images{step} to {places}")
    if ranks.leads and outputs.overwrite:
        others = sum(number not in numbers for number, _ in outputs.earlier_samples())
        if others:
            say(f"{outputs.folder} also holds {others:,} earlier samples, with other numbers")


def read_conditions(run: Run, entries: Sequence[str]) -> dict[str, Tensor]:
    """Each entry is NAME=FILE, or just FILE for a run with one kind of conditioning."""
    fields, rows = run.conditioning, {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if name not in fields and len(fields) == 1 and Path(entry).exists():
            name, path = next(iter(fields)), entry
        if name not in fields or name in rows or not path:
            known = ", ".join(fields) or "none"
            raise ValueError(f"--condition takes NAME=FILE once for each of the model's: {known}")
        rows[name] = read_conditioning(Path(path).expanduser(), fields[name])
    return rows


def _save_sample(image: np.ndarray, folder: Path, number: int, own_units: bool) -> None:
    path = folder / f"sample-{number:06d}{sample_suffix(image) if own_units else '.png'}"
    draft = folder / f".{path.name}.partial"
    save_values(image, draft, path.suffix)
    draft.replace(path)


def trajectory(run: Run, count: int, **options: Any) -> list[tuple[int, np.ndarray]]:
    """The stage and the images at moments along sampling, all enlarged to the final size."""
    frames: list[tuple[int, np.ndarray]] = []

    def enlarged(u: Tensor) -> Tensor:
        u = F.interpolate(u, run.shape[1:])
        return run.vae.decode(u) if run.vae else u

    def keep(state: SamplingState) -> None:
        stride = -(-state.steps // _MOST_FRAMES)
        if state.t and (state.transition or (state.step - 1) % stride == 0):
            frames.append((state.stage, to_bytes(enlarged(state.u))))

    final = run.sample(count, batch_size=count, callback=watcher(keep), **options)
    return [*frames, (0, to_bytes(final))]
