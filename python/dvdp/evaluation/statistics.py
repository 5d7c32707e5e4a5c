"""A reference's `mu` and `sigma`, as ADM, EDM and pytorch-fid store them in an .npz file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dvdp.common.progress import say
from dvdp.data.arrays import npz_shapes
from dvdp.data.sources import is_path
from dvdp.evaluation.features import Features
from dvdp.evaluation.metrics import Statistics


def _shapes(data: Any) -> dict[str, tuple[int, ...]]:
    """Those of the arrays in `data`, if it is a file with statistics."""
    path = Path(data).expanduser() if is_path(data) else None
    if not (path and path.suffix.lower() == ".npz" and path.is_file()):
        return {}
    try:
        shapes = npz_shapes(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{data} is damaged: {error}") from error
    return shapes if {"mu", "sigma"} <= shapes.keys() else {}


def only_statistics(data: Any) -> bool:
    return 0 < max(map(len, _shapes(data).values()), default=0) < 3


def stored_statistics(data: Any, features: Features) -> Statistics | None:
    """The statistics in `data`, if it has any that can be of these features."""
    if not (shapes := _shapes(data)):
        return None
    if len(shapes["mu"]) != 1 or shapes["sigma"] != shapes["mu"] * 2:
        got = f"{shapes['mu']} and {shapes['sigma']}"
        raise ValueError(f"{data}: mu and sigma must have shapes (D,) and (D, D), got {got}")
    if shapes["mu"][0] != (width := features.width()):
        cause = (
            f"the statistics in {data} are of {shapes['mu'][0]} features, and this network has "
            f"{width} (FID's need --features inception)"
        )
        if only_statistics(data):
            raise ValueError(cause)
        say(f"{cause}; only the file's images are used")
        return None
    try:
        with np.load(Path(data).expanduser()) as arrays:
            parts = [torch.from_numpy(arrays[key].astype(np.float64)) for key in ("mu", "sigma")]
    except zipfile.BadZipFile as error:
        raise ValueError(f"{data} is damaged: {error}") from error
    if not all(part.isfinite().all() for part in parts):
        raise ValueError(f"{data}: mu and sigma hold NaN or infinite values")
    return Statistics(*parts)
