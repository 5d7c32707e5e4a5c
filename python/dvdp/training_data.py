"""The data of a run: what it implies, whether it is the same as before, and its latents."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from dvdp.checkpoints import Description
from dvdp.config import TrainConfig
from dvdp.data import Images
from dvdp.data_datasets import own_size
from dvdp.data_sources import is_array, is_path, open_images
from dvdp.evaluation import Judge
from dvdp.evaluation_features import load_features
from dvdp.evaluation_inputs import Selection, open_set
from dvdp.latents import Autoencoder, Latents
from dvdp.progress import say
from dvdp.ranks import Ranks
from dvdp.run_folder import RunFolder


def implied_by_data(data: Any, config: TrainConfig) -> dict[str, Any]:
    """The settings that the data decides unless the user does."""
    if not (is_path(data) or is_array(data)) and (size := own_size(data, config.layout)):
        return {"size": size}
    return {}


def data_facts(data: Any, images: Images) -> dict[str, Any]:
    """What a run stores about its data."""
    source = str(Path(data).absolute()) if is_path(data) else type(data).__qualname__
    return {"source": source, "count": len(images), "fingerprint": images.fingerprint}


def prepare_data(
    data: Any,
    config: TrainConfig,
    folder: RunFolder,
    ranks: Ranks,
    stored: Description | None,
    new_data: bool,
) -> tuple[Images, Autoencoder | None, Judge | None]:
    """What to train on, and on rank 0 the VAE and the judge. Only that rank writes to the cache."""
    if is_path(data):
        images = ranks.from_leader(lambda: open_images(data, config, folder.cache))
    else:
        images = open_images(data, config, folder.cache)
    if stored and images.classes != stored.classes:
        raise ValueError(f"the data's classes differ from those that {folder.path} was trained on")
    if stored and images.fingerprint != stored.data["fingerprint"] and not new_data:
        raise ValueError(
            f"the data ({len(images)} images) is not what {folder.path} was trained on "
            f"({stored.data['count']} in {stored.data['source']}); --new-data goes on with it"
        )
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
        return Latents(images, vae, config.flip, folder.cache)

    if source := config.vae:
        images = ranks.from_leader(lambda: encode(source))
    return images, vae, judges[0] if judges else None


def _judge(images: Images, config: TrainConfig, device: torch.device) -> Judge:
    features = load_features(config.eval_features, device)
    with TemporaryDirectory(prefix="dvdp-eval-") as scratch:
        if config.eval_data:
            reading = replace(config, channels=images.shape[0], conditional=False, vae=None)
            images = open_set(config.eval_data, reading, Path(scratch, "reference"))
        judge = Judge(features, Selection.of(images, config.eval_count))
    say(f"evaluation: {features.name}, {features.resize}, {len(judge.reference):,} real images")
    return judge
