"""The data of a run: what it implies, whether it is the same as before, and its latents."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.common.ranks import Ranks
from dvdp.data.conditioning import Field
from dvdp.data.datasets import same_draws
from dvdp.data.images import RULES, Batch, Images, Reading, View
from dvdp.data.sources import cache_room, first_array, is_path, open_images, uses_cache
from dvdp.data.streams import StreamImages
from dvdp.data.units import Units
from dvdp.evaluation.features import load_features
from dvdp.evaluation.inputs import Selection, open_set, range_is_shared
from dvdp.evaluation.scores import Judge
from dvdp.evaluation.statistics import only_statistics, stored_statistics
from dvdp.runs.captions import Captioned, TextEncoder
from dvdp.runs.checkpoints import Description, list_checkpoints
from dvdp.runs.folder import RunFolder
from dvdp.runs.latents import Autoencoder, Latents, LiveLatents, check_latents, vae_reduction
from dvdp.training.held_out import fixed_batch, hold_out, open_held_out

Cached = TypeVar("Cached", bound=View)

# Of black to white as -1 to 1. Another machine may decode or resize a little differently.
_PROBE_TOLERANCE = 0.01
_LATENT_DEVIATIONS = 0.25, 8  # from scaled latents to those that are not


class Prepared(NamedTuple):
    images: Images
    null: dict[str, Tensor]  # the embedding of an empty caption
    # These are on rank 0 alone.
    vae: Autoencoder | None
    text_encoder: TextEncoder | None
    judge: Judge | None
    validation: Batch | None
    previews: dict[str, Tensor]  # the conditioning of some fixed examples


def implied_by_data(data: Any, config: TrainConfig) -> dict[str, Any]:
    """The settings that the data decides unless the user does."""
    implied: dict[str, Any] = {}
    if config.val_every and not (config.val_data or config.val_split):
        implied["holdout"] = config.val_count
    if config.label_column:
        implied["conditional"] = True
    first, latents = first_array(data, config), config.latents
    unbounded = first is not None and first.min() < -1.05 and first.max() > 1.05
    if first is not None and unbounded and not (latents or config.value_range):
        low, high = _LATENT_DEVIATIONS
        if latents := len(first) not in (1, 3) and low < np.sqrt(np.mean(first**2.0)) < high:
            say(f"taking the data, with {len(first)} channels around zero, as latents")
    if latents:  # The latent of a mirrored image is not the mirrored latent.
        implied |= {"latents": True, "flip": False}
    as_they_are = latents or (unbounded and config.value_range == (-1, 1) and not config.vae)
    whole = config.crop != "random" and not config.resize
    if first is not None and whole and (as_they_are or not is_path(data)):
        reduction = vae_reduction(config.vae) if latents else 1
        implied["size"] = [side * reduction for side in first.shape[1:]]
    return implied


def data_facts(data: Any, images: Images) -> dict[str, Any]:
    """What a run stores about its data."""
    source = str(Path(data).absolute()) if is_path(data) else type(data).__qualname__
    count = len(images) if images.stream is None else None
    facts = {"source": source, "count": count, "fingerprint": images.fingerprint, **images.facts}
    if "rules" in facts:
        fields = {name: asdict(field) for name, field in images.conditioning.items()}
        facts |= {"units": asdict(images.units), "conditioning": fields}
    return facts


def _reading(stored: Description | None, new_data: bool, takes: Collection[str]) -> Reading:
    if stored is None:
        return Reading(takes=takes)
    facts: dict[str, Any] = {"rules": RULES} if new_data else stored.data
    ranges = {depth: (black, white) for depth, (black, white) in facts.get("ranges", {}).items()}
    rules = facts.get("rules", 2 if "ranges" in facts else 1)
    return Reading(stored.classes, ranges, rules, conditioning=Field.all_of(stored.data))


def _open(data: Any, config: TrainConfig, folder: RunFolder, reading: Reading) -> Images:
    images = open_images(data, config, folder.cache, reading)
    if not reading.first_rules:
        images.facts = {
            "ranges": dict(images.ranges),
            "unbounded": images.unbounded,
            **({"rules": RULES} if reading.rules == RULES else {}),
            **images.facts,
        }
    return images


def _check_same(images: Images, stored: Description, run: Path, new_data: bool) -> None:
    if images.classes != stored.classes:
        raise ValueError(f"the data's classes differ from those that {run} was trained on")
    same = images.fingerprint == stored.data["fingerprint"]
    now, before = images.facts.get("probes"), stored.data.get("probes")
    if same and now and before:
        same = len(now) == len(before) and np.allclose(now, before, rtol=0, atol=_PROBE_TOLERANCE)
    if not same and not new_data:
        now_count = f" ({len(images)} images)" if images.stream is None else ""
        raise ValueError(
            f"the data{now_count} is not what {run} was trained on "
            f"({stored.data['count'] or 'a stream'} in {stored.data['source']}); "
            "--new-data goes on with it"
        )


def prepare_data(
    data: Any,
    config: TrainConfig,
    folder: RunFolder,
    ranks: Ranks,
    stored: Description | None,
    new_data: bool,
    takes: Collection[str] = (),
) -> Prepared:
    """What to train on. `takes` names the network's arguments. Only rank 0 writes to the cache."""
    reading, read_as = _reading(stored, new_data, takes), config
    if stored and not stored.classes and not reading.first_rules:
        read_as = replace(config, conditional=False, label_column=None)
    vae_source = config.vae and str(folder.vae if stored else config.vae)
    if config.latents and vae_source:
        reduction = vae_reduction(vae_source)
        read_as = replace(read_as, size=tuple(side // reduction for side in config.size), vae=None)
    opened = partial(_open, data, read_as, folder, reading)
    images = ranks.from_leader(opened) if uses_cache(data, reading) else opened()
    if images.stream is not None:
        _place_stream(images.stream, folder, stored, new_data)
    images, held = hold_out(images, config)
    if stored:
        ranks.from_leader(lambda: _check_same(images, stored, folder.path, new_data))
    vae: Autoencoder | None = None
    text_encoder: TextEncoder | None = None
    judge: Judge | None = None
    validation: Batch | None = None
    previews: dict[str, Tensor] = {}

    def lead() -> None:
        nonlocal vae, text_encoder, judge, validation, previews
        held_out = held or open_held_out(data, images, read_as, folder.cache)
        if held_out and config.val_every:
            validation = fixed_batch(held_out, config.val_count, images.classes)
        if images.conditioning:
            count = max(config.preview_count, config.eval_count * bool(config.eval_every))
            previews = fixed_batch(images, count, images.classes).conditioning
        if config.eval_every:
            judge = _judge(images, config, ranks.device)
        if not stored or new_data:
            folder.forget_latents()
            for path in folder.cache.glob("captions-*"):
                path.unlink()
        if vae_source:
            vae = Autoencoder(vae_source, ranks.device)
            if not stored:
                vae.model.save_pretrained(folder.vae)
            if config.latents:
                check_latents(images, vae)
            elif validation:
                vae.latent_shape(images.shape)
                with same_draws():
                    validation = validation._replace(images=vae.draw(validation.images).cpu())
        if config.text_encoder:
            source = folder.text_encoder if stored else config.text_encoder
            text_encoder = TextEncoder(source, ranks.device)
            if not stored:
                text_encoder.save(folder.text_encoder)

    def cached(view: Callable[..., Cached], *arguments: Any) -> Cached:
        """Rank 0 fills its cache. Each rank keeps its own source, which may not be picklable."""
        made = ranks.from_leader(lambda: view(images, *arguments).over(None))
        return made.over(images)

    ranks.from_leader(lead)
    null = {}
    if config.vae and config.latents:
        images.units = Units()
    elif config.vae and images.varies:
        images = LiveLatents(images, vae or Autoencoder(folder.vae, ranks.device, stored=True))
    elif config.vae:
        images = cached(Latents, vae, config.flip, folder.cache, config.resize)
    if config.text_encoder:
        room = cache_room(config, folder.cache, "captions")
        images = captioned = cached(Captioned, text_encoder, folder.cache, room)
        captioned.encoder = cache(
            lambda: text_encoder or TextEncoder(folder.text_encoder, ranks.device)
        )
        null = {captioned.name: captioned.null}
        if previews:
            previews = captioned.embedded(previews)
        if validation:
            validation = validation._replace(
                conditioning=captioned.embedded(validation.conditioning)
            )
    return Prepared(images, null, vae, text_encoder, judge, validation, previews)


def _place_stream(
    stream: StreamImages, folder: RunFolder, stored: Description | None, new_data: bool
) -> None:
    """New data is read from its start."""
    if stored and new_data:
        stream.first_step = max(
            (step for step, _ in list_checkpoints(folder.checkpoints)), default=0
        )
    elif stored:
        stream.first_step = stored.data.get("first_step", 0)
    stream.facts = {**stream.facts, "first_step": stream.first_step}


def _judge(images: Images, config: TrainConfig, device: torch.device) -> Judge:
    if config.latents and not config.eval_data:
        raise ValueError("the data are latents, so eval_every needs images in eval_data")
    features = load_features(config.eval_features, device)
    statistics = None
    with TemporaryDirectory(prefix="dvdp-eval-") as scratch:
        if config.eval_data:
            if only_statistics(config.eval_data):
                raise ValueError(f"eval_data needs images; {config.eval_data} has only statistics")
            statistics = stored_statistics(config.eval_data, features)
            channels = None if config.latents else images.shape[0]
            own = replace(config, channels=channels, conditional=False, vae=None, latents=False)
            own = replace(own, split=None, image_column=None, label_column=None)
            shared = range_is_shared(config.value_range)
            images = open_set(config.eval_data, own, Path(scratch, "reference"), shared=shared)
        judge = Judge(features, Selection.of(images, config.eval_count), statistics)
    say(f"evaluation: {features.name}, {features.resize}, {len(judge.reference):,} real images")
    return judge
