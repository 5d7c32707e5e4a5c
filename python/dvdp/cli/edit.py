"""Edits or upscales image files with a run, into a folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.cli.sample import read_conditions
from dvdp.common.files import atomic_path, check_writable
from dvdp.common.progress import progress_bar, say
from dvdp.data.image_input import SUFFIXES, Picture
from dvdp.data.image_output import sample_suffix, save_values, to_bytes
from dvdp.data.masks import painted_in
from dvdp.data.ranges import USUAL
from dvdp.diffusion.loop import SamplingState, watcher
from dvdp.runs import editing
from dvdp.runs.run import Run


def image_files(paths: Sequence[Path]) -> dict[str, Path]:
    """The files, and those directly in the folders, by their names without a suffix."""
    found: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        inside = (file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in SUFFIXES)
        if not (files := [*inside] if path.is_dir() else [path]):
            raise ValueError(f"{path} holds no image files")
        for file in files:
            if not found.setdefault(file.stem, file).samefile(file):
                raise ValueError(f"{found[file.stem]} and {file} have one name: rename one")
    return found


def _open(path: Path) -> Picture:
    try:
        return Picture.decode(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


@dataclass(frozen=True)
class Job:
    """Writes a result for each of `files` into `folder`, under the same name."""

    run: Run
    files: dict[str, Path]
    folder: Path
    overwrite: bool
    fit: bool  # whether images of another size are scaled and cropped

    def edit(self, mask: Path | None, invert_mask: bool, **options: Any) -> None:
        size = self.run.config.size
        if mask is None:
            return self._write(
                size, {}, lambda images, names, **o: self.run.edit(images, **o), options
            )
        masks = image_files([mask]) if mask.is_dir() else dict.fromkeys(self.files, mask)
        if missing := [file for name, file in self.files.items() if name not in masks]:
            raise ValueError(f"{mask} has no mask with the name of {missing[0]}")
        read = partial(self._mask, size=size, inverted=invert_mask)

        def job(images: Tensor, names: list[str], **options: Any) -> Tensor:
            painted = torch.stack([read(masks[name]) for name in names])
            return self.run.edit(images, mask=painted, **options)

        used = {name: masks[name] for name in self.files}
        shares = [read(path).float().mean().item() for path in set(used.values())]
        if not any(shares):
            raise ValueError(f"{mask} marks nothing: make it white, or transparent, where to paint")
        say(f"painting {np.mean(shares):.0%} of each image; --invert-mask paints the rest instead")
        return self._write(size, used, job, options)

    def upscale(self, levels: int | None, **options: Any) -> None:
        if self.run.vae or self.run.config.latents:
            raise ValueError(editing.NO_LATENT_UPSCALING)
        if levels is None:
            first = next(iter(self.files.values()))
            try:
                levels = 1 if self.fit else editing.levels_from(self.run, _open(first).size)
            except ValueError as error:
                raise ValueError(f"{first}: {error}; --fit scales and crops it") from error
        size = editing.small_size(self.run, levels)
        self._write(size, {}, lambda images, names, **o: self.run.upscale(images, **o), options)

    def _mask(self, path: Path, size: tuple[int, ...], inverted: bool) -> Tensor:
        mask = Picture(painted_in(_open(path))).as_bytes((1, size[0], size[1]))
        return torch.from_numpy((mask >= 128) != inverted)

    def _image(self, path: Path, size: tuple[int, ...]) -> Tensor:
        picture, shape = _open(path), (self.run.channels, size[0], size[1])
        black, white = self.run.data.get("ranges", {}).get(picture.depth) or USUAL[picture.depth]
        try:
            return torch.from_numpy(picture.as_floats(shape, (black, white)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def _check(self, size: tuple[int, ...], masks: dict[str, Path], suffix: str) -> None:
        """Refuses before any work is done, rather than after it."""
        if self.folder.is_file():
            raise NotADirectoryError(f"{self.folder} is a file, and --out takes a folder")
        check_writable(self.folder)
        inputs = {path.resolve() for path in (*self.files.values(), *masks.values())}
        for name, path in self.files.items():
            own = _open(path).size
            if own != size and not self.fit:
                sizes = "{}×{}, and this model takes {}×{}".format(*own, *size)
                raise ValueError(f"{path} is {sizes}: resize it, or --fit scales and crops it")
            if name in masks and (other := _open(masks[name]).size) != own:
                sizes = "{}×{}, but its image is {}×{}".format(*other, *own)
                raise ValueError(f"the mask {masks[name]} is {sizes}")
            if (target := self.folder / f"{name}{suffix}").exists():
                if (
                    any(map(target.samefile, (path, masks.get(name, path))))
                    or target.resolve() in inputs
                ):
                    raise FileExistsError(f"{target} is an input: use another --out")
                if not (self.overwrite and target.is_file()):
                    raise FileExistsError(f"{target} exists: use another --out, or --overwrite")

    def _write(
        self,
        size: tuple[int, ...],
        masks: dict[str, Path],
        job: Callable[..., Tensor],
        options: dict[str, Any],
    ) -> None:
        run, names = self.run, list(self.files)
        values = to_bytes if run.units.is_picture else run.units.values
        suffix = sample_suffix(values(torch.zeros(1, run.channels, 1, 1)))
        self._check(size, masks, suffix)
        options |= read_conditions(run, options.pop("conditions", ()))
        batch_size = options.setdefault("batch_size", run.batch_size)
        with progress_bar("editing", total=len(names), unit="image", delay=0.5) as bar:
            for done in range(0, len(names), batch_size):
                batch = names[done : done + batch_size]

                def advance(
                    state: SamplingState, done: int = done, count: int = len(batch)
                ) -> None:
                    bar.update(done + count * state.step // state.steps - bar.n)

                images = torch.stack([self._image(self.files[name], size) for name in batch])
                results = job(images, batch, first=done, callback=watcher(advance), **options)
                for name, result in zip(batch, values(results), strict=True):
                    with atomic_path(self.folder / f"{name}{suffix}") as draft:
                        save_values(result, draft, suffix)
        say(f"wrote {len(names):,} images to {self.folder}")
