"""Brings samples back from [-1, 1] to the type and the units of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

_PICTURE_RANGES = ((0, 1), (-1, 1), (0, 255))


@dataclass(frozen=True)
class Units:
    dtype: str = "uint8"
    black: float = 0
    white: float = 255
    is_picture: bool = True  # whether 8-bit files are what the data's owner expects
    gray: bool = False  # whether the channels are copies of the data's only one

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> "Units":
        """From what a run stores about its data. Runs before format 4 wrote only pictures."""
        if "units" in facts:
            return cls(**facts["units"])
        for depth, dtype in (("other", "float32"), ("uint16", "uint16"), ("uint8", "uint8")):
            if bounds := facts.get("ranges", {}).get(depth):
                return cls(dtype, *bounds)
        return cls()

    @classmethod
    def of_values(cls, dtype: DTypeLike, bounds: tuple[float, float], unbounded: bool) -> "Units":
        """Floats in the usual ranges are nearly always pictures that a transform has scaled."""
        name = np.dtype(dtype).name.replace("bool", "uint8")
        usual = tuple(bounds) in _PICTURE_RANGES and name != "uint16" and not unbounded
        return cls(name, *bounds, is_picture=name == "uint8" or usual)

    def values(self, samples: Tensor) -> np.ndarray:
        """(N, H, W, C) in the data's type. Only the limits of an integer type clip them."""
        if not samples.isfinite().all():
            raise FloatingPointError(
                "the samples are not finite: the weights or the precision failed"
            )
        levels = (
            samples.detach().cpu().to(torch.float32 if self.dtype == "uint8" else torch.float64)
        )
        levels = levels.mean(1, keepdim=True) if self.gray else levels
        levels = (levels + 1) * ((self.white - self.black) / 2) + self.black
        values = levels.permute(0, 2, 3, 1).numpy()
        if np.dtype(self.dtype).kind != "f":
            values = np.rint(values).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return np.ascontiguousarray(values, self.dtype)
