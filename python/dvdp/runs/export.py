"""Writes a run's averaged weights for others: as a diffusers pipeline, or as one file.

Neither imports diffusers, which takes seconds, and neither holds a path of the user's.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from dvdp.common.config import PARTS
from dvdp.common.files import check_writable
from dvdp.diffusion.process import Process
from dvdp.runs.checkpoints import Description, write_tensors
from dvdp.runs.diffusers_configs import scheduler_config, stock_fields
from dvdp.runs.model_card import model_card
from dvdp.runs.networks import class_of, own_network
from dvdp.runs.pipelines import DESCRIPTION_KEY, INDEX_NAME, WEIGHTS_NAME
from dvdp.runs.saved import PACKED, SavedCheckpoint

_OLDEST_DIFFUSERS = "0.35.0"  # that reads what is written here
_ORIGINS = {"_name_or_path", "name_or_path"}  # where Hugging Face's libraries note a model's path


@dataclass(frozen=True)
class Export:
    """`save_part` writes one of `PARTS` to a new folder."""

    description: Description
    step: int
    weights: dict[str, Tensor]
    save_part: Callable[[str, Path], object]

    @classmethod
    def of(cls, saved: SavedCheckpoint) -> "Export":
        def copy(name: str, folder: Path) -> None:
            shutil.copytree(str(saved.part(name)), folder, copy_function=shutil.copyfile)

        return cls(saved.description, saved.step, saved.weights(), copy)

    def write(self, out: str | os.PathLike[str], weights_only: bool) -> None:
        self._write_weights(out) if weights_only else self._write_pipeline(out)

    def _write_weights(self, out: str | os.PathLike[str]) -> None:
        if os.path.lexists(path := Path(out).expanduser()):
            raise FileExistsError(f"{out} exists: give the name of a new file")
        check_writable(path.parent)
        tensors = {f"model.{name}": value for name, value in self.weights.items()}
        with TemporaryDirectory(prefix="dvdp-parts-") as scratch:
            for file in self._write_parts(Path(scratch)):
                content = torch.from_file(str(file), size=file.stat().st_size, dtype=torch.uint8)
                tensors[f"{PACKED}{file.relative_to(scratch)}"] = content
            public = self.description.public()
            card = model_card(public, self.step, path.name, is_pipeline=False)
            write_tensors(path, public, tensors, step=self.step, weights_only=True, card=card)

    def _write_pipeline(self, out: str | os.PathLike[str]) -> None:
        public, config = self.description.public(), self.description.config
        if public.network["kind"] == "custom":
            raise TypeError(
                f"diffusers cannot store {own_network(public.network)}; --weights-only can"
            )
        unet, weights = self._unet()
        process = config.part(Process)
        scheduler = scheduler_config(process) | stock_fields(process)
        scheduler |= {
            "_class_name": "DVDPScheduler",
            "sampler": config.sampler,
            "timestep_spacing": "trailing",
            "clip_sample": public.is_pixels,
            "sample_size": public.shape[1:],
        }
        with _new_folder(out) as folder:
            self._write_parts(folder)
            _write_config(folder / "unet/config.json", unet)
            save_file(weights, folder / "unet" / WEIGHTS_NAME, {"format": "pt"})
            _write_config(folder / "scheduler/scheduler_config.json", scheduler)
            _write_config(folder / INDEX_NAME, self._index(public, unet["_class_name"], folder))
            card = model_card(public, self.step, folder.name, is_pipeline=True)
            (folder / "README.md").write_text(card, "utf-8")
            for file in folder.glob("*/*.safetensors"):  # written private, whatever the umask says
                shutil.copymode(folder / INDEX_NAME, file)

    def _unet(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and the weights of the pipeline's UNet."""
        network, config = self.description.network, dict(self.description.network["config"])
        if network["kind"] == "diffusers":
            config["_class_name"] = class_of(network)
            return config, {name.removeprefix("unet."): w for name, w in self.weights.items()}
        channels, classes = config.pop("channels"), config.pop("classes")
        wrapper = {
            "_class_name": "DVDPUNet",
            "network": config,
            "in_channels": channels,
            "num_class_embeds": classes + 1 if classes else None,
            "sample_size": self.description.shape[1:],
        }
        return wrapper, {f"unet.{name}": value for name, value in self.weights.items()}

    def _index(self, public: Description, unet_class: str, folder: Path) -> dict[str, Any]:
        classes, config = public.classes, public.config
        vae = config.vae and json.loads((folder / "vae/config.json").read_bytes())["_class_name"]
        return {
            "_class_name": "DVDPPipeline",
            "unet": ["dvdp.diffusers" if unet_class == "DVDPUNet" else "diffusers", unet_class],
            "scheduler": ["dvdp.diffusers", "DVDPScheduler"],
            "vae": ["diffusers", vae] if vae else [None, None],
            "id2label": dict(enumerate(classes)) or None,
            "null_label": len(classes) if classes and config.label_dropout else None,
            "num_inference_steps": config.sample_steps,
            DESCRIPTION_KEY: json.loads(public.to_json(step=self.step)),
        }

    def _write_parts(self, folder: Path) -> list[Path]:
        for name in PARTS:
            if getattr(self.description.config, name):
                self.save_part(name, folder / name)
        for path in folder.glob("*/*config.json"):
            config = json.loads(path.read_bytes())
            path.write_text(json.dumps({k: config[k] for k in config if k not in _ORIGINS}))
        return sorted(filter(Path.is_file, folder.glob("*/*")))


def _write_config(path: Path, config: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    stamped = config | {"_diffusers_version": _OLDEST_DIFFUSERS}
    path.write_text(json.dumps(stamped, indent=2, sort_keys=True) + "\n")


@contextmanager
def _new_folder(out: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a folder to fill, which appears as `out` whole or not at all."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{out} exists, and is not an empty folder")
    check_writable(folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as staging:
        (draft := Path(staging, folder.name)).mkdir()
        yield draft
        draft.replace(folder)
