"""Which part of an image is trained on: it is scaled to a canvas, and a window is cut from that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dvdp.common.config import TrainConfig

Size = tuple[int, int]


@dataclass(frozen=True)
class Window:
    canvas: Size
    corner: Size
    size: Size

    def slices(self, times: int = 1) -> tuple[slice, ...]:
        """Its rows and columns, on a canvas that is `times` as large."""
        spans = zip(self.corner, self.size, strict=True)
        return tuple(slice(start * times, (start + side) * times) for start, side in spans)

    def cut(self, planes: np.ndarray, times: int = 1) -> np.ndarray:
        rows, columns = self.slices(times)
        return planes[..., rows, columns]


@dataclass(frozen=True)
class Framing:
    size: Size
    random: bool = False
    resize: int | None = None
    keeps_scale: bool = False  # Latents cannot be resampled.

    @classmethod
    def of(cls, config: TrainConfig) -> "Framing":
        if config.resize and config.resize < min(config.size):
            raise ValueError(f"resize ({config.resize}) must be at least size ({min(config.size)})")
        size = config.size[0], config.size[1]
        return cls(size, config.crop == "random", config.resize, config.latents)

    @property
    def fills_canvas(self) -> bool:
        """Whether the window is all of the canvas, which then is the same for every image."""
        return not (self.random or self.resize)

    def canvas(self, own: Sequence[int]) -> Size:
        """The size that an image of the size `own` is brought to. It covers the window."""
        height, width = self.size
        if not self.fills_canvas:
            scale = self.resize / min(own) if self.resize else 1
            scale = max(scale, height / own[0], width / own[1])
            height, width = round(own[0] * scale), round(own[1] * scale)
        if self.keeps_scale and (height, width) != tuple(own):
            raise ValueError(
                f"latents are never resized: these are {own[0]}×{own[1]}, and size asks for "
                f"latents of {self.size[0]}×{self.size[1]}; set size to match, or crop=random"
            )
        return height, width

    def window(self, canvas: Size) -> Window:
        """A random one draws from torch's generator."""
        top, left = (
            int(torch.randint(have - want + 1, (), device="cpu"))
            if self.random
            else (have - want) // 2
            for have, want in zip(canvas, self.size, strict=True)
        )
        return Window(canvas, (top, left), self.size)

    def windows(self, canvas: Size, count: int) -> list[Window]:
        if self.random:
            return [self.window(canvas) for _ in range(count)]
        return [self.window(canvas)] * count


def cover(images: np.ndarray, size: Sequence[int], nearest: bool = False) -> np.ndarray:
    """(N, C, H, W) values, scaled to cover `size` and cropped at the center."""
    if images.shape[2:] == tuple(size):
        return images
    scale = min(have / want for have, want in zip(images.shape[2:], size, strict=True))
    for axis, want in zip((2, 3), size, strict=True):
        keep = max(1, round(want * scale))
        places = ((np.arange(want) + 0.5) * keep / want).astype(int) if nearest else np.arange(keep)
        images = images.take(places + (images.shape[axis] - keep) // 2, axis)
    if nearest:
        return images
    floats = torch.from_numpy(images.astype(np.float32, copy=False))
    return F.interpolate(floats, tuple(size), mode="bilinear", antialias=True).numpy()


def frame_map(planes: np.ndarray, window: Window, size: Sequence[int], nearest: bool) -> np.ndarray:
    """What lies under `window` in a (C, H, W) map of the same image, at `size`.

    That is the window's size, or a whole multiple or fraction of it.
    """
    if window.canvas == window.size:
        return cover(planes[None], size, nearest)[0]
    times, block = max(1, size[0] // window.size[0]), max(1, window.size[0] // size[0])
    canvas = tuple(side * times for side in window.canvas)
    repeats = canvas == tuple(side * block for side in planes.shape[1:])
    part = window.cut(cover(planes[None], canvas, nearest or repeats)[0], times)
    if nearest or block == 1:
        return part[:, block // 2 :: block, block // 2 :: block]
    return part.reshape(-1, size[0], block, size[1], block).mean((2, 4))
