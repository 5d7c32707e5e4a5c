"""The images that a validation loss is measured on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.data.datasets import same_draws
from dvdp.data.images import RULES, Batch, Images, Reading, View
from dvdp.data.sources import open_images
from dvdp.evaluation.inputs import Selection

_MOST_HELD = 0.2  # of the data


def hold_out(images: Images, config: TrainConfig) -> tuple[Images, Images | None]:
    """The images to train on, and a fixed random few that are kept from training."""
    if not config.holdout:
        return images, None
    if images.stream is not None:
        raise ValueError("an IterableDataset has no index to hold images out by: give val_data")
    if config.val_data or config.val_split:
        raise ValueError("give either holdout, or val_data or val_split")
    if len(images) < 2:
        raise ValueError("there is only one image, so none can be held out: give val_data")
    held = Selection.of(images, min(config.holdout, max(1, int(_MOST_HELD * len(images))))).indices
    say(f"holding {len(held):,} of {len(images):,} images out of training")
    return View(images, np.delete(np.arange(len(images)), held)), View(images, held)


def open_held_out(data: Any, images: Images, config: TrainConfig, cache: Path) -> Images | None:
    """`val_data` or `val_split`, read with the classes, range and conditioning of `images`."""
    if not config.val_every:
        return None
    if not (config.val_data or config.val_split):
        raise ValueError("this run holds no images out: val_every needs val_data or val_split")
    if not config.val_data and (config.split or config.val_split) == config.val_split:
        raise ValueError("val_split needs another split to train on: set split")
    config = replace(config, split=config.val_split, channels=images.shape[0], cache_gb=0)
    config = replace(config, conditional=bool(images.classes))
    config = config if images.classes else replace(config, label_column=None)
    reading = Reading(images.classes, images.ranges, RULES, conditioning=images.conditioning)
    cache.mkdir(exist_ok=True)
    try:
        return open_images(config.val_data or data, config, cache / "validation", reading)
    except ValueError as error:
        raise ValueError(f"the held-out images: {error}") from error


def fixed_batch(images: Images, count: int, classes: tuple[str, ...]) -> Batch:
    """The same examples every time, unmirrored, with their labels as places in `classes`."""
    indices = np.random.default_rng(0).permutation(len(images))[:count]
    with same_draws():
        batch = images.batch(indices, np.zeros(len(indices), bool))
    if batch.labels is None or images.classes == classes:
        return batch
    names = [images.classes[label] for label in batch.labels.tolist()]
    if unknown := set(names) - set(classes):
        raise ValueError(
            f"the held-out images have the class {min(unknown)!r}, which training lacks"
        )
    return batch._replace(labels=torch.tensor([*map(classes.index, names)]))
