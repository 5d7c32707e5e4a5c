"""A saved diffusers pipeline as a run. One of our own UNet opens without importing diffusers."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from dvdp.common.config import UNET_SETTINGS, TrainConfig
from dvdp.diffusion.schedule import TIMESTEPS
from dvdp.fusion import fuse
from dvdp.runs.checkpoints import Description
from dvdp.runs.diffusers_configs import process_settings, with_known_betas
from dvdp.runs.diffusers_unet import STATES, UNET_CLASSES, DiffusersUNet
from dvdp.runs.hub import download, is_hub_name
from dvdp.runs.networks import needed_inputs, rebuild_network
from dvdp.runs.pretrained import load_pretrained, reduction_of_config

INDEX_NAME, WEIGHTS_NAME = "model_index.json", "diffusion_pytorch_model.safetensors"
# In an export's index: the run's description, for what diffusers' configs have no place for.
DESCRIPTION_KEY = "_dvdp"
# Stock schedulers default to as many as 1,000 steps.
_STOCK_SAMPLING: dict[str, Any] = {"turning_points": (), "sampler": "dpm++", "sample_steps": 25}
_TOKENS = 77  # CLIP's; a UNet takes any number


def is_diffusers_folder(folder: Path) -> bool:
    return (folder / INDEX_NAME).is_file() or any(
        (path := folder / name).is_file() and b'"_class_name"' in path.read_bytes()
        for name in ("config.json", "unet/config.json")
    )


def _first_config(folder: Path, *names: str) -> dict[str, Any]:
    for path in filter(Path.is_file, (folder / name for name in names)):
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a valid JSON config: {error}") from error
    return {}


class SavedPipeline:
    """`source` is a pipeline or a UNet, here or on the Hub, and `folder` has its configs."""

    def __init__(self, source: str, folder: Path) -> None:
        self.source, self._root = source, source
        self._unet = _first_config(folder, "unet/config.json", "config.json")
        self._class = self._unet.get("_class_name")
        if self._class not in (*UNET_CLASSES, "DVDPUNet"):
            found = self._class or "no UNet"
            raise ValueError(f"{source} holds {found}, and dvdp runs a {' or '.join(UNET_CLASSES)}")
        if (folder.absolute().parent / INDEX_NAME).is_file():
            folder = folder.absolute().parent
            self._root = str(folder)
        self._index = _first_config(folder, INDEX_NAME)
        schedulers = "scheduler/scheduler_config.json", "scheduler_config.json"
        self._scheduler = _first_config(folder, *schedulers)
        self._vae = _first_config(folder, "vae/config.json", "vqvae/config.json")
        self._has_text = (folder / "text_encoder").is_dir() and "text_encoder_2" not in self._index
        self.is_ours = self._index.get("_class_name") == "DVDPPipeline"
        self._size = self._scheduler.get("sample_size") or self._unet.get("sample_size")
        stored = self._index.get(DESCRIPTION_KEY, {})
        self._exported = Description.from_json(json.dumps(stored), folder) if stored else None
        self.has_known_schedule = with_known_betas(self._scheduler) is self._scheduler
        self.step: int = stored.get("step", 0)

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = self._process_settings(with_known_betas(self._scheduler))
        settings |= {k: v for k, v in self._unet.get("network", {}).items() if k in UNET_SETTINGS}
        if self._scheduler.get("_class_name") == "DVDPScheduler":
            settings["sampler"] = self._scheduler["sampler"]
        else:
            settings.pop("turning_points", None)  # It is for the user to give it some.
        if self.is_ours:
            settings["sample_steps"] = self._index["num_inference_steps"]
        if self._size:
            factor = reduction_of_config(self._vae) if self._vae else 1
            settings["size"] = [side * factor for side in TrainConfig(size=self._size).size]
        return (vars(self._exported.config) if self._exported else {}) | settings

    def _process_settings(self, scheduler: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return process_settings(scheduler)
        except ValueError as error:
            raise ValueError(f"cannot use {self.source}: {error}") from error

    @cached_property
    def description(self) -> Description:
        embeddings, has_null = self._unet.get("num_class_embeds") or 0, self._has_null_label()
        names = self._index.get("id2label") or {}
        count = len(names) or embeddings - (has_null or self._class == "DVDPUNet")
        classes = tuple(str(names.get(str(place), place)) for place in range(max(count, 0)))
        config = replace(
            TrainConfig(**_STOCK_SAMPLING | self.settings),
            vae=self.part("vae"),
            text_encoder=self.part("text_encoder"),
        )
        if classes and not has_null:
            config = replace(config, label_dropout=0)
        factor = reduction_of_config(self._vae) if self._vae else 1
        channels = self._unet.get("out_channels") or self._unet["in_channels"]
        shape = (channels, *(side // factor for side in config.size))
        return Description(config, self._network_description(), shape, classes, self._data(shape))

    def _has_null_label(self) -> bool:
        null_label, embeddings = self._index.get("null_label"), self._unet.get("num_class_embeds")
        if null_label is not None and embeddings and null_label != embeddings - 1:
            raise ValueError(f"the null_label of {self.source} must be its last class embedding")
        return null_label is not None

    def _network_description(self) -> dict[str, Any]:
        if self._class != "DVDPUNet":
            return {"kind": "diffusers", "class": self._class, "config": self._unet}
        classes = (self._unet["num_class_embeds"] or 1) - 1
        config = self._unet["network"] | {"channels": self._unet["in_channels"], "classes": classes}
        return {"kind": "unet", "config": config}

    def _data(self, shape: tuple[int, ...]) -> dict[str, Any]:
        if self._exported:
            return self._exported.data
        fields = {}
        for name, own in needed_inputs(self._network_description()).items():
            # Of the sides that a network leaves open, 0 stays open.
            usual = {"hint": (0, *shape[1:]), STATES: (_TOKENS, 0)}.get(name, (0,))
            fields[name] = {
                "columns": [name],
                "shape": [side or other for side, other in zip(own, usual, strict=True)],
                "is_map": name == "hint",
                "is_caption": name == STATES and self._has_text,
            }
        unbounded = self.is_ours and self._scheduler.get("clip_sample") is False
        needed = [] if self.is_ours else [name for name in fields if name != STATES]
        return {"conditioning": fields, "never_dropped": needed, "unbounded": unbounded}

    def check_can_sample(self) -> None:
        if not self._scheduler:
            raise ValueError(f"{self.source} has no scheduler: give the whole pipeline")
        self._process_settings(self._scheduler)
        if not self._size:
            raise ValueError(f"{self.source} has no sample_size: set one in its UNet's config")

    def network(self, given: nn.Module | None = None, ema: bool = True) -> nn.Module:
        if given is not None or not ema:
            option = "model" if ema else "ema"
            raise ValueError(f"{option} is for runs; {self.source} has one network and its weights")
        return self._own_unet() if self._class == "DVDPUNet" else self._stock_unet()

    def _own_unet(self) -> nn.Module:
        model, root = rebuild_network(self._network_description()), self._root
        folder = download(root, "unet/*") if is_hub_name(root) else Path(root)
        folder = folder / "unet" if (folder / "unet").is_dir() else folder
        # A variant, such as fp16, has a longer name.
        files = sorted(folder.glob("*.safetensors"), key=lambda path: len(path.name))
        try:
            weights = load_file(files[0] if files else folder / WEIGHTS_NAME)
            model.load_state_dict({k.removeprefix("unet."): v for k, v in weights.items()})
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"the weights in {folder} are damaged: {error!s:.200}") from error
        return model

    def _stock_unet(self) -> nn.Module:
        config = self._unet
        times = config.get("time_embedding_type")
        if times == "fourier" or (times == "learned" and config["num_train_timesteps"] < TIMESTEPS):
            raise ValueError(f"{self.source} must embed {TIMESTEPS} timesteps, as DDPM does")
        for name, known in (("class_embed_type", ()), ("addition_embed_type", ("text_time",))):
            if config.get(name) not in (None, *known):
                raise ValueError(f"{self.source} has {name}={config[name]!r}, which dvdp lacks")
        return DiffusersUNet(fuse(load_pretrained(str(self._class), self.source, "unet")))

    def part(self, name: str) -> str | None:
        if not (self._vae if name == "vae" else self._has_text):
            return None
        if not self.is_ours:
            return self._root
        root = download(self._root, f"{name}/*") if is_hub_name(self._root) else Path(self._root)
        return str(root / name)
