"""The data of a run: what it implies, whether it is the same as before, and its latents."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.common.ranks import Ranks
from dvdp.data.images import Images, Reading
from dvdp.data.sources import is_path, open_images, own_size
from dvdp.evaluation.features import load_features
from dvdp.evaluation.inputs import Selection, open_set, range_is_shared
from dvdp.evaluation.scores import Judge
from dvdp.evaluation.statistics import only_statistics, stored_statistics
from dvdp.runs.checkpoints import Description
from dvdp.runs.folder import RunFolder
from dvdp.runs.latents import Autoencoder, Latents

# Of black to white as -1 to 1. Another machine may decode or resize a little differently.
_PROBE_TOLERANCE = 0.01


def implied_by_data(data: Any, config: TrainConfig) -> dict[str, Any]:
    """The settings that the data decides unless the user does."""
    return {"size": size} if (size := own_size(data, config.layout)) else {}


def data_facts(data: Any, images: Images) -> dict[str, Any]:
    """What a run stores about its data."""
    source = str(Path(data).absolute()) if is_path(data) else type(data).__qualname__
    facts = {"source": source, "count": len(images), "fingerprint": images.fingerprint}
    return {**facts, **images.facts}


def _open_as_before(
    data: Any, config: TrainConfig, cache: Path, stored: Description | None, new_data: bool
) -> Images:
    reading = Reading()
    if stored:
        facts = {} if new_data else stored.data.get("ranges", {})
        ranges = {depth: (black, white) for depth, (black, white) in facts.items()}
        first_rules = "ranges" not in stored.data and not new_data
        reading = Reading(stored.classes, ranges, first_rules)
        if not stored.classes and not first_rules:
            config = replace(config, conditional=False)
    images = open_images(data, config, cache, reading)
    if not reading.first_rules:
        images.facts = {
            "ranges": dict(images.ranges),
            "unbounded": images.unbounded,
            **images.facts,
        }
    return images


def _check_same(images: Images, stored: Description, run: Path, new_data: bool) -> None:
    if images.classes != stored.classes:
        raise ValueError(f"the data's classes differ from those that {run} was trained on")
    same = images.fingerprint == stored.data["fingerprint"]
    now, before = images.facts.get("probes"), stored.data.get("probes")
    if same and now and before:
        same = np.allclose(now, before, rtol=0, atol=_PROBE_TOLERANCE)
    if not same and not new_data:
        raise ValueError(
            f"the data ({len(images)} images) is not what {run} was trained on "
            f"({stored.data['count']} in {stored.data['source']}); --new-data goes on with it"
        )


def prepare_data(
    data: Any,
    config: TrainConfig,
    folder: RunFolder,
    ranks: Ranks,
    stored: Description | None,
    new_data: bool,
) -> tuple[Images, Autoencoder | None, Judge | None]:
    """What to train on, and on rank 0 the VAE and the judge. Only that rank writes to the cache."""
    opened = partial(_open_as_before, data, config, folder.cache, stored, new_data)
    images = ranks.from_leader(opened) if is_path(data) else opened()
    if stored:
        ranks.from_leader(lambda: _check_same(images, stored, folder.path, new_data))
    vae: Autoencoder | None = None
    judges: list[Judge] = []
    if config.eval_every:
        ranks.from_leader(lambda: judges.append(_judge(images, config, ranks.device)))

    def encode(source: str) -> Latents:
        nonlocal vae
        vae = Autoencoder(folder.vae if stored else source, ranks.device)
        if not stored:
            vae.model.save_pretrained(folder.vae)
        if not stored or new_data:
            folder.forget_latents()
        latents = Latents(images, vae, config.flip, folder.cache)
        latents.facts = images.facts
        return latents

    if source := config.vae:
        images = ranks.from_leader(lambda: encode(source))
    return images, vae, judges[0] if judges else None


def _judge(images: Images, config: TrainConfig, device: torch.device) -> Judge:
    features = load_features(config.eval_features, device)
    statistics = None
    with TemporaryDirectory(prefix="dvdp-eval-") as scratch:
        if config.eval_data:
            if only_statistics(config.eval_data):
                raise ValueError(f"eval_data needs images; {config.eval_data} has only statistics")
            statistics = stored_statistics(config.eval_data, features)
            own = replace(config, channels=images.shape[0], conditional=False, vae=None)
            shared = range_is_shared(config.value_range)
            images = open_set(config.eval_data, own, Path(scratch, "reference"), shared=shared)
        judge = Judge(features, Selection.of(images, config.eval_count), statistics)
    say(f"evaluation: {features.name}, {features.resize}, {len(judge.reference):,} real images")
    return judge
