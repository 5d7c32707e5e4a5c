"""Training and sampling in the latent space of a diffusers `AutoencoderKL`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar
from dvdp.data.images import Batch, Images, read_rows, write_rows
from dvdp.runs.checkpoints import list_checkpoints
from dvdp.runs.diffusers_configs import LatentScaling
from dvdp.runs.folder import RunFolder
from dvdp.runs.pretrained import find_config, load_pretrained, reduction_of_config

# The VAE works at full resolution, so it takes a batch in pieces of about this many pixels.
_PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**21}
_MARK = "_dvdp_scaling"


def vae_reduction(source: str | None) -> int:
    return reduction_of_config(find_config("AutoencoderKL", source, "vae")[0]) if source else 1


def mark_scaling(vae: Any) -> None:
    """Records in a VAE's config, before it is stored, that all of that config applies."""
    vae.register_to_config(**{_MARK: True})


def restore_scaling(vae: Any) -> None:
    """A network that we stored with an unmarked VAE learnt latents without these statistics."""
    if not vae.config.get(_MARK) and {"latents_mean", "latents_std"} & vae.config.keys():
        vae.register_to_config(latents_mean=None, latents_std=None)


@contextmanager
def _safe_precision(vae: Any, device: torch.device) -> Iterator[None]:
    """`force_upcast` marks a VAE that overflows in float16."""
    with ExitStack() as stack:
        if vae.config.get("force_upcast"):
            if vae.dtype == torch.float16:
                stack.callback(vae.half)
                vae.float()
            if torch.get_autocast_dtype(device.type) == torch.float16:
                stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def decode(vae: Any, latents: Tensor) -> Tensor:
    """The images of latents as the process sees them."""
    scaling = LatentScaling.of(vae.config, latents.device)
    with _safe_precision(vae, latents.device):
        return vae.decode((latents / scaling.scale + scaling.shift).to(vae.dtype)).sample  # type: ignore[no-any-return]


def _is_in_a_run(source: Path) -> bool:
    run = RunFolder(source.absolute().parent)
    is_run = run.description.exists() or bool(list_checkpoints(run.checkpoints))
    return is_run and source.name == run.vae.name


class Autoencoder:
    """A VAE, with its latents shifted and scaled as its own config says.

    `stored` says that `source` is the copy in a run, where its folder would not show it.
    """

    def __init__(self, source: str | Path, device: torch.device, *, stored: bool = False) -> None:
        self.model: Any = load_pretrained("AutoencoderKL", str(source), "vae").to(device).eval()
        self.device, self.reduction = device, reduction_of_config(self.model.config)
        if stored or _is_in_a_run(Path(source)):
            restore_scaling(self.model)
        mark_scaling(self.model)
        self.scaling = LatentScaling.of(self.model.config, device)

    def images_at_once(self, height: int, width: int) -> int:
        return max(1, _PIXELS_AT_ONCE[self.device.type] // (height * width))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """The mean and the deviation of each image's latent, as (N, 2, C, H, W)."""
        images = images.to(self.device)
        images = images / 127.5 - 1 if images.dtype == torch.uint8 else images
        with _safe_precision(self.model, self.device):
            posterior = self.model.encode(images).latent_dist
        mean = posterior.mean - self.scaling.shift
        return torch.stack([mean, posterior.std], 1) * self.scaling.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        count = self.images_at_once(*(side * self.reduction for side in latents.shape[2:]))
        pieces = latents.float().split(count)
        return torch.cat([decode(self.model, piece) for piece in pieces]).clamp(-1, 1)


class Latents(Images):
    """Cached posteriors of images. Each visit draws a fresh latent from one."""

    def __init__(self, images: Images, vae: Autoencoder, flip: bool, cache: Path) -> None:
        if images.shape[0] != vae.model.config.in_channels:
            raise ValueError(
                f"the VAE takes {vae.model.config.in_channels} channels, "
                f"but the images have {images.shape[0]}"
            )
        height, width = (side // vae.reduction for side in images.shape[1:])
        self.shape = (vae.model.config.latent_channels, height, width)
        self.fingerprint, self.classes, self._count = (
            images.fingerprint,
            images.classes,
            len(images),
        )
        # The latent of a mirrored image is not the mirrored latent, so both are kept.
        stem = f"latents-{images.fingerprint}-{'mirrored' if flip else 'plain'}"
        self._rows, labels = cache.absolute() / f"{stem}.npy", cache / f"{stem}.labels.npy"
        if not (self._rows.exists() and labels.exists()):
            with atomic_path(labels, "labels") as draft, draft.open("wb") as file:
                np.save(file, self._encode(images, vae, 1 + flip))
        self.labels = np.load(labels) if self.classes else None

    def __len__(self) -> int:
        return self._count

    def _encode(self, images: Images, vae: Autoencoder, views: int) -> np.ndarray:
        labels = np.zeros(len(self), np.int64)
        at_once = vae.images_at_once(*images.shape[1:])
        with (
            write_rows(self._rows, (len(self), views, 2, *self.shape), np.float16) as append,
            progress_bar("encoding", total=len(self), unit="image") as bar,
        ):
            for start in range(0, len(self), at_once):
                indices = np.arange(start, min(len(self), start + at_once))
                pixels, batch_labels = images.batch(indices, np.zeros(len(indices), bool))
                encoded = [vae.encode(view) for view in (pixels, pixels.flip(3))[:views]]
                append(torch.stack(encoded, 1).cpu().numpy())
                labels[indices] = 0 if batch_labels is None else batch_labels.numpy()
                bar.update(len(indices))
        return labels

    def batch(self, indices: np.ndarray, flips: np.ndarray) -> Batch:
        rows = torch.from_numpy(read_rows(self._rows, indices, flips.astype(np.int64)))
        mean, deviation = rows.float().unbind(1)
        labels = None if self.labels is None else torch.from_numpy(self.labels[indices])
        return mean + deviation * torch.randn_like(mean), labels
