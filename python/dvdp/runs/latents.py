"""Training and sampling in the latent space of a diffusers `AutoencoderKL` or `VQModel`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.data.datasets import same_draws
from dvdp.data.images import Batch, Images, Shape, View, read_rows, write_rows
from dvdp.fusion import fuse
from dvdp.runs.autoencoder_files import autoencoder_config, load_autoencoder
from dvdp.runs.checkpoints import list_checkpoints
from dvdp.runs.diffusers_configs import LatentScaling
from dvdp.runs.folder import RunFolder
from dvdp.runs.pretrained import reduction_of_config

# The VAE works at full resolution, so it takes a batch in pieces of about this many pixels.
_PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**21}
_MARK = "_dvdp_scaling"


def vae_reduction(source: str | None) -> int:
    return reduction_of_config(autoencoder_config(source)) if source else 1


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


def encode(vae: Any, images: Tensor) -> Tensor:
    """The mean and the deviation of each latent that the process sees, as (N, 2, C, H, W)."""
    scaling = LatentScaling.of(vae.config, images.device)
    with _safe_precision(vae, images.device):
        encoded = vae.encode(images.to(vae.dtype))
    if hasattr(encoded, "latent_dist"):
        mean, deviation = encoded.latent_dist.mean, encoded.latent_dist.std
    else:  # A VQModel quantizes only when it decodes, as in latent diffusion.
        mean, deviation = encoded.latents, torch.zeros_like(encoded.latents)
    return torch.stack([mean - scaling.shift, deviation], 1) * scaling.scale


def decode(vae: Any, latents: Tensor) -> Tensor:
    """The images of latents as the process sees them."""
    scaling = LatentScaling.of(vae.config, latents.device)
    with _safe_precision(vae, latents.device):
        return vae.decode((latents / scaling.scale + scaling.shift).to(vae.dtype)).sample  # type: ignore[no-any-return]


def _is_our_copy(source: Path) -> bool:
    """Whether this is the VAE in a run, or in a pipeline that was exported from one."""
    run = RunFolder(source.absolute().parent)
    if source.name != run.vae.name:
        return False
    if (index := run.path / "model_index.json").exists():
        return bool(json.loads(index.read_bytes()).get("_class_name") == "DVDPPipeline")
    return run.description.exists() or bool(list_checkpoints(run.checkpoints))


class Autoencoder:
    """A VAE, with its latents shifted and scaled as its own config says.

    `stored` says that `source` is the copy in a run, where its folder would not show it.
    """

    def __init__(self, source: str | Path, device: torch.device, *, stored: bool = False) -> None:
        self.model: Any = fuse(load_autoencoder(str(source))).to(device).eval()
        self.device, self.reduction = device, reduction_of_config(self.model.config)
        if stored or _is_our_copy(Path(source)):
            restore_scaling(self.model)
        mark_scaling(self.model)
        config = self.model.config
        LatentScaling.of(config, device)  # refuses a config that is in doubt
        self.channels: int = config.get("vq_embed_dim") or config.latent_channels

    def latent_shape(self, shape: Shape) -> Shape:
        """Of images with this shape."""
        if shape[0] != self.model.config.in_channels:
            raise ValueError(
                f"the VAE takes {self.model.config.in_channels} channels, "
                f"but the images have {shape[0]}"
            )
        return self.channels, shape[1] // self.reduction, shape[2] // self.reduction

    def images_at_once(self, height: int, width: int) -> int:
        return max(1, _PIXELS_AT_ONCE[self.device.type] // (height * width))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """As `encode`, from bytes too."""
        images = images.to(self.device)
        images = images / 127.5 - 1 if images.dtype == torch.uint8 else images
        return encode(self.model, images)

    def draw(self, images: Tensor) -> Tensor:
        """A latent of each image. The noise is from the CPU's generator."""
        pieces = images.split(self.images_at_once(*images.shape[2:]))
        return _drawn(torch.cat([self.encode(piece) for piece in pieces]))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        count = self.images_at_once(*(side * self.reduction for side in latents.shape[2:]))
        pieces = latents.float().split(count)
        return torch.cat([decode(self.model, piece) for piece in pieces]).clamp(-1, 1)


def _drawn(posteriors: Tensor) -> Tensor:
    mean, deviation = posteriors.float().unbind(1)
    return mean + deviation * torch.randn(mean.shape, device="cpu").to(mean.device)


def check_latents(latents: Images, vae: Autoencoder) -> None:
    """Latents that were computed beforehand, for `vae` to decode."""
    if latents.shape[0] != vae.channels:
        raise ValueError(f"the VAE's latents have {vae.channels} channels, not {latents.shape[0]}")
    with same_draws():
        deviation = latents.pixels(np.linspace(0, len(latents) - 1, 16, dtype=int)).std()
    scale = vae.model.config.scaling_factor
    if (
        abs(np.log(scale)) > 0.5
        and deviation
        and abs(np.log(deviation * scale)) < abs(np.log(deviation))
    ):
        say(
            f"the latents have a deviation of {deviation:.2g}, so they seem to be unscaled: "
            f"multiply them by the VAE's scaling_factor ({scale:g}), or set that to 1"
        )


class LiveLatents(View):
    """Images that differ at each visit, so that every batch goes through the VAE."""

    def __init__(self, images: Images, vae: Autoencoder) -> None:
        super().__init__(images)
        self.shape, self._vae = vae.latent_shape(images.shape), vae

    def finish(self, batch: Batch) -> Batch:
        return self.source.finish(batch._replace(images=self._vae.draw(batch.images)))


class Latents(View):
    """Cached posteriors of images. Each visit draws a fresh latent from one."""

    def __init__(
        self, images: Images, vae: Autoencoder, flip: bool, cache: Path, resize: int | None = None
    ) -> None:
        super().__init__(images)
        self.shape = vae.latent_shape(images.shape)
        # The latent of a mirrored image is not the mirrored latent, so both are kept.
        stem = f"latents-{images.fingerprint}-{'mirrored' if flip else 'plain'}{resize or ''}"
        self._rows, labels = cache.absolute() / f"{stem}.npy", cache / f"{stem}.labels.npy"
        if not (self._rows.exists() and labels.exists()):
            with atomic_path(labels, "labels") as draft, draft.open("wb") as file:
                np.save(file, self._encode(images, vae, 1 + flip))
        self.labels = np.load(labels) if self.classes else None

    def _encode(self, images: Images, vae: Autoencoder, views: int) -> np.ndarray:
        labels = np.zeros(len(self), np.int64)
        at_once = vae.images_at_once(*images.shape[1:])
        with (
            write_rows(self._rows, (len(self), views, 2, *self.shape), np.float16) as append,
            progress_bar("encoding", total=len(self), unit="image") as bar,
        ):
            for start in range(0, len(self), at_once):
                indices = np.arange(start, min(len(self), start + at_once))
                pixels, batch_labels, _ = images.batch(indices, np.zeros(len(indices), bool))
                encoded = [vae.encode(view) for view in (pixels, pixels.flip(3))[:views]]
                append(torch.stack(encoded, 1).cpu().numpy())
                labels[indices] = 0 if batch_labels is None else batch_labels.numpy()
                bar.update(len(indices))
        return labels

    def batch(self, indices: np.ndarray, flips: np.ndarray) -> Batch:
        rows = torch.from_numpy(read_rows(self._rows, indices, flips.astype(np.int64)))
        labels = None if self.labels is None else torch.from_numpy(self.labels[indices])
        return Batch(_drawn(rows), labels, self.as_tensors(self.conditioning_at(indices), flips))
