"""A very short run, once as `dvdp train` makes it and once in plain torch, for `dvdp doctor`."""

import functools
import io
import json
from collections.abc import Iterator
from contextlib import redirect_stderr
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import dvdp_kernels as dk
from dvdp.common import cuda_graphs
from dvdp.common.hardware import PRECISIONS, choose_precision
from dvdp.diffusion.process import Process
from dvdp.runs.folder import RunFolder
from dvdp.runs.sources import find_checkpoint
from dvdp.training.start import train
from dvdp.unet.config import UNetConfig
from dvdp.unet.network import UNet
from dvdp_kernels.self_check import Check

# Each stage's graph is replayed before a preview, after it, and after the resume.
_PREVIEW_STEP, _STOP_STEP, _LAST_STEP = 6, 10, 16
_SETTINGS: dict[str, Any] = {
    "size": 16,
    "turning_points": (500,),
    "batch_size": 4,
    "lr": 2e-4,
    "warmup_steps": 8,  # so that graphs must follow the learning rate
    "log_every": 1,
    "preview_every": _PREVIEW_STEP,
    "preview_count": 4,
    "sample_steps": 6,
    "tensorboard": False,
    "workers": 0,
}
_TOLERANCES = {"fp32": 1e-2, "bf16": 1e-1}


def trial_checks(device: torch.device) -> Iterator[Check]:
    @functools.cache
    def both() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        fast = _run(device)
        with dk.use_backend("reference"), cuda_graphs.switched_off():
            return fast, _run(device)

    def difference(name: str) -> float:
        return _relative(*(results[name] for results in both()))

    tolerance = _TOLERANCES[choose_precision(None, device)]
    for name in ("losses", "gradients", "updates", "previews", "samples"):
        # The loss is a mean, in which rounding cancels. Adam makes the most of a small gradient's.
        allowed = tolerance * {"losses": 0.1, "updates": 2}.get(name, 1)
        yield Check(f"trial run, {name}", functools.partial(difference, name), allowed)
    if cuda_graphs.available(device):
        for name, kind in (("weights in place", UNet), ("any network", _Keyed)):
            yield Check(f"graphs, {name}", functools.partial(_replayed, kind, device), tolerance)
        yield Check("graphs, events", functools.partial(_milestones, device), 0)


class _Keyed(UNet):
    """A subclass has no fast path, and so stands for somebody else's network."""

    def graph_key(self) -> bool:
        return True


def _relative(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def _replayed(kind: type[UNet], device: torch.device) -> float:
    """Samples twice from a network in the compute dtype, whose weights change in between."""
    network, dtype = _network(kind), PRECISIONS[choose_precision(None, device)]
    network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    sample = functools.partial(Process((500,), "v").sample, network, (4, 3, 16, 16), steps=6)
    sample(seed=0)
    network.head.weight.detach().mul_(-4)
    found = sample(seed=1)
    with cuda_graphs.switched_off():
        return _relative(found, sample(seed=1))


def _milestones(device: torch.device) -> float:
    """Whether another stream waits for a point within a replay, as gradients for other ranks do."""
    graphs, milestones = cuda_graphs.Graphs(device), cuda_graphs.Milestones(device, 1)
    count, ballast = torch.zeros((), device=device), torch.zeros(2**18, device=device)

    def work() -> None:
        for _ in range(200):  # A reader that did not wait would come first.
            ballast.neg_()
        count.add_(1)
        milestones.mark(0)

    errors = []
    for expected in range(1, 5):
        graphs(work, ())
        with milestones.after(0):
            errors.append(abs(float(count) - expected))
    return max(errors)


def _network(kind: type[UNet] = UNet) -> UNet:
    """Every kind of layer, and no weight so near zero that it would hide the ones before it."""
    config = UNetConfig(width=32, multipliers=(1, 1), blocks=1, dropout=0.1, classes=2)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = kind(config)
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    return network


def _run(device: torch.device) -> dict[str, Tensor]:
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    settings: dict[str, Any] = _SETTINGS | {"device": str(device)}
    with TemporaryDirectory(prefix="dvdp-doctor-") as scratch, redirect_stderr(io.StringIO()):
        data, folder = f"{scratch}/data.npz", RunFolder(f"{scratch}/run")
        np.savez(data, images=pixels, labels=np.arange(len(pixels)) % 2)
        train(data, folder.path, model=_network(), steps=_STOP_STEP, **settings)
        run = train(data, folder.path, resume=True, steps=_LAST_STEP, **settings)
        checkpoint, start = find_checkpoint(folder.path), _network().state_dict()
        rows = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
        pictures = [np.array(Image.open(path)) for path in sorted(folder.previews.iterdir())]
        if len(pictures) < _LAST_STEP // _PREVIEW_STEP + 2:
            raise RuntimeError("a preview is missing")
        averages = checkpoint.tensors("ema.").items()
        return {
            "losses": torch.tensor([row.get("loss", torch.nan) for row in rows]),
            "gradients": torch.cat([t.flatten() for t in checkpoint.tensors("exp_avg.").values()]),
            "updates": torch.cat([(t - start[name]).flatten() for name, t in averages]),
            "previews": torch.from_numpy(np.stack(pictures)) / 127.5 - 1,
            "samples": run.sample(4, guidance=2.0).cpu(),
        }
