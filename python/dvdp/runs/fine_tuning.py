"""What a run takes over from a pretrained model: its settings, and its weights where they fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.common.config import PARTS, UNET_SETTINGS, TrainConfig, overridden
from dvdp.common.progress import say
from dvdp.common.setting_values import as_option
from dvdp.diffusion.process import Process
from dvdp.runs.diffusers_unet import DiffusersUNet
from dvdp.runs.latents import vae_reduction
from dvdp.runs.pipelines import SavedPipeline
from dvdp.runs.saved import Saved, SavedCheckpoint
from dvdp.unet.blocks import zeroed
from dvdp.unet.network import UNet

_FINE_TUNING_LR = 5e-5
_PROCESS_SETTINGS = tuple(setting.name for setting in fields(Process))
_ALSO_INHERITED = ("condition", "sampler", "sample_steps")


def _network_and_process(saved: Saved) -> dict[str, Any]:
    network, known = saved.description.network, saved.settings
    shape = {n: network["config"][n] for n in UNET_SETTINGS} if network["kind"] == "unet" else {}
    return shape | {name: known[name] for name in _PROCESS_SETTINGS if name in known}


def inherited_settings(saved: Saved, preset: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those that stand between the preset and what the user has `given`."""
    known, settings = saved.settings, _network_and_process(saved)
    if isinstance(saved, SavedPipeline) and not saved.has_known_schedule:
        say(f"{saved.source} has a noise schedule that dvdp lacks, and will need longer to adapt")
    settings |= {name: known[name] for name in _ALSO_INHERITED if name in known}
    settings |= {name: saved.part(name) for name in PARTS if name not in given}
    if preset == "tiny":  # Any other was chosen for its size and learning rate.
        settings["lr"] = known.get("lr", _FINE_TUNING_LR)
        if "size" in known:
            factor = vae_reduction(TrainConfig(vae=(settings | given)["vae"]).vae)
            settings["size"] = [side * factor for side in saved.description.shape[1:]]
    return overridden(settings, given)


@torch.no_grad()
def take_over(saved: Saved, model: nn.Module, classes: Sequence[str]) -> float:
    """Gives `model` each of the saved weights that fits. Returns their share of its own."""
    if not isinstance(model, UNet) or saved.description.network["kind"] != "unet":
        assert isinstance(saved, SavedCheckpoint)  # Only a run holds a network of the user's.
        return _copy_matching(model.state_dict(), saved.weights())
    old: Any = saved.network()
    table = _class_table(saved, old.label, old.time2, classes)
    weights = _by_place(old) | ({} if table is None else {"label.weight": table})
    # New conditioning starts without effect.
    channels, hints = old.config.channels, model.config.hint_channels
    if model.config.channels == channels and hints != old.config.hint_channels:
        weights["stem.weight"] = _with_hints(old.stem.weight, channels, hints)
    if model.projection is not None:
        zeroed(model.projection)
    return _copy_matching(_by_place(model), weights)


def _with_hints(weight: Tensor, channels: int, hints: int) -> Tensor:
    """A first convolution's weight for the image's `channels`, and zeros for the hint's."""
    return nn.functional.pad(weight[:, :channels], (0, 0, 0, 0, 0, hints))


def _copy_matching(own: dict[str, Tensor], offered: dict[str, Tensor]) -> float:
    fitting = [name for name in own if name in offered and own[name].shape == offered[name].shape]
    for name in fitting:
        own[name].copy_(offered[name])
    return sum(own[name].numel() for name in fitting) / sum(t.numel() for t in own.values())


def _by_place(unet: UNet) -> dict[str, Tensor]:
    """The weights, named by level rather than by index, which other depths would shift."""
    weights, depths = unet.state_dict(), unet.config.depths
    places = {f"up.{index}": f"up {len(depths) - 1 - index}" for index in range(len(unet.up))}
    places |= dict(_block_places(depths))
    blocks = (*unet.encoder, *unet.middle, *unet.decoder)
    rows = [2 * block.features for block in blocks]
    for kind in ("weight", "bias"):
        pieces = weights.pop(f"modulation.{kind}").split(rows)
        for (name, _), piece in zip(_block_places(depths), pieces, strict=True):
            weights[f"{name}.modulation.{kind}"] = piece
    renamed = {}
    for name, value in weights.items():
        prefix = ".".join(name.split(".")[:2])
        renamed[places.get(prefix, prefix) + name.removeprefix(prefix)] = value
    return renamed


def _block_places(depths: Sequence[int]) -> Iterator[tuple[str, str]]:
    down = [(level, i) for level, depth in enumerate(depths) for i in range(depth)]
    up = [(level, i) for level, depth in enumerate(depths) for i in range(depth + 1)]
    # A level's last decoder block joins the level above, and its first the level below.
    up = [(level, i if i < depths[level] else -1) for level, i in sorted(up, key=lambda p: -p[0])]
    for side, places in (("encoder", down), ("middle", [0, 1]), ("decoder", up)):
        yield from ((f"{side}.{index}", f"{side} {place}") for index, place in enumerate(places))


def _class_table(
    saved: Saved, embedding: nn.Embedding | None, time_layer: Any, classes: Sequence[str]
) -> Tensor | None:
    """Embeddings for `classes` and the null label. A class that is new starts as no class.

    Without classes, "no class" moves into the bias of the `time_layer`, which it was added to.
    """
    old, null = saved.description.classes, torch.zeros_like(time_layer.bias)
    rows = {} if embedding is None else dict(zip(old, embedding.weight, strict=False))
    if embedding is not None:
        learnt = saved.description.config.label_dropout
        null = embedding.weight[-1] if learnt else embedding.weight[: len(old)].mean(0)
    if not classes:
        time_layer.bias += null
        return None
    return torch.stack([*(rows.get(name, null) for name in classes), null])


@torch.no_grad()
def adapted_diffusers_unet(saved: Saved, classes: Sequence[str], hints: int) -> DiffusersUNet:
    """The saved UNet with these classes and `hints` channels, which at first change nothing."""
    unet: Any = saved.network().unet
    table = _class_table(saved, unet.class_embedding, unet.time_embedding.linear_2, classes)
    unet.class_embedding = None if table is None else nn.Embedding.from_pretrained(table, False)
    unet.register_to_config(num_class_embeds=None if table is None else len(table))
    first, channels = unet.conv_in, unet.config.out_channels
    if first.in_channels != channels + hints:
        first.weight = nn.Parameter(_with_hints(first.weight, channels, hints))
        first.in_channels = channels + hints
        unet.register_to_config(in_channels=channels + hints)
    return DiffusersUNet(unet)


def report(saved: Saved, config: TrainConfig, classes: Sequence[str], share: float) -> None:
    """Says what a run with this `config` has kept of the saved model, and what it has changed."""
    known, own = saved.description.config, _network_and_process(saved)
    names = [*own, *["size"] * ("size" in saved.settings)]
    before = {name: own.get(name, getattr(known, name)) for name in names}
    texts = {name: (as_option(v), as_option(getattr(config, name))) for name, v in before.items()}
    changed = {name: f"{name} {old} → {new}" for name, (old, new) in texts.items() if old != new}
    kept = [f"{math.floor(100 * share)}% of the weights"]
    for title, group in (("architecture", UNET_SETTINGS), ("process", _PROCESS_SETTINGS)):
        kept += [f"the {title}"] * changed.keys().isdisjoint(group)
    used = {name: source for name in PARTS if (source := getattr(config, name))}
    kept += [f"its {name}" for name, source in used.items() if source == str(saved.part(name))]
    if classes and saved.description.network["kind"] != "custom":
        same = len({*classes} & {*saved.description.classes})
        kept.append(f"the embeddings of {same} of {len(classes)} classes")
    say(f"pretrained: {config.pretrained}; kept {', '.join(kept)}")
    if changed:
        say(f"pretrained: changed {', '.join(text[:80] for text in changed.values())}")
