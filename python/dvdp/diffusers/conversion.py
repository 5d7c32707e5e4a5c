"""From a run of `dvdp train` to a saved diffusers pipeline."""

import shutil
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dvdp.diffusers.pipeline import DVDPPipeline
from dvdp.diffusers.scheduler import DVDPScheduler
from dvdp.diffusers.unet import DVDPUNet
from dvdp.runs.diffusers_configs import scheduler_config
from dvdp.runs.networks import DiffusersUNet, describe_network, own_network
from dvdp.runs.run import Run, find_checkpoint, load_run
from dvdp.unet.network import UNet


def export(run: Run | str | PathLike[str], out: str | PathLike[str]) -> DVDPPipeline:
    """Save a run, or the EMA weights in its folder, to `out`, which must be new or empty."""
    folder = Path(out).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{out} exists, and is not an empty folder")
    if not isinstance(run, Run):
        checkpoint = find_checkpoint(run)
        _check_storable(checkpoint.description.network)
        run = load_run(checkpoint.path, device="cpu")
    pipeline = _pipeline_of(run)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all.
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as staging:
        draft = Path(staging, "draft")
        pipeline.save_pretrained(draft)
        for weights in draft.glob("*/*.safetensors"):  # written private, whatever the umask says
            shutil.copymode(draft / pipeline.config_name, weights)
        draft.replace(folder)
    return pipeline


def _check_storable(network: dict[str, Any]) -> None:
    if network["kind"] == "custom":
        raise TypeError(f"diffusers cannot store {own_network(network)}")


def _pipeline_of(run: Run) -> DVDPPipeline:
    size = run.shape[1:]
    _check_storable(describe_network(run.model))
    run.process.check_network(run.model)
    if isinstance(run.model, DiffusersUNet):
        unet = run.model.unet
    else:
        assert isinstance(run.model, UNet)
        unet = DVDPUNet.from_unet(run.model, size)

    scheduler = DVDPScheduler(
        sampler=run.config.sampler,
        clip_sample=run.clips,
        sample_size=size,
        **scheduler_config(run.process),
    )
    return DVDPPipeline(
        unet,
        scheduler,
        vae=None if run.vae is None else run.vae.model,
        id2label={str(number): name for number, name in enumerate(run.classes)} or None,
        null_label=len(run.classes) if run.classes and run.config.label_dropout else None,
        num_inference_steps=run.config.sample_steps,
    )
