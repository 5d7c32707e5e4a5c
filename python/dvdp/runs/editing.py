"""Editing a user's images with a trained model, in pixels or in a VAE's latents."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dvdp.diffusion.editing import MOST_LEVELS, painted_pixels
from dvdp.diffusion.solvers import DEFAULT_SAMPLER, DEFAULT_STEPS
from dvdp.diffusion.wrappers import null_label_of

if TYPE_CHECKING:
    from dvdp.runs.run import Run

NO_LATENT_UPSCALING = (
    "a latent model cannot upscale, since a small image's latent is not the large one's averaged "
    "down: enlarge the image, and edit it at a strength of about 0.3"
)


def latent_mask(painted: Tensor, reduction: int) -> Tensor:
    """A latent is painted if any of its pixels is."""
    return F.max_pool2d(painted.any(1, keepdim=True).float(), reduction)


def pasted(result: Tensor, images: Tensor, painted: Tensor | None, strength: float) -> Tensor:
    """A VAE changes even what it is to keep, so that is taken from the images."""
    images = images.to(result)
    if not strength:
        return images.clone()
    return result if painted is None else result.where(painted.to(result.device), images)


def _check_images(run: "Run", images: Tensor, size: tuple[int, ...]) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point()):
        found = getattr(images, "dtype", type(images).__name__)
        raise TypeError(f"images must be a floating-point tensor in [-1, 1], got {found}")
    if images.shape[1:] != (run.channels, *size):
        expected = ", ".join(map(str, (run.channels, *size)))
        raise ValueError(f"images must have the shape (N, {expected}), got {tuple(images.shape)}")


def _for_each_batch(
    run: "Run", job: Callable[..., Tensor], images: Tensor, options: dict[str, Any]
) -> Tensor:
    """`job(model, images or latents, rows, **options)`, with the defaults of editing."""
    # Classes that take turns, as in sampling, would turn each image into something else.
    unlabelled, null_label = run.classes and options.get("labels") is None, null_label_of(run.model)
    if unlabelled and (null_label is None or not run.config.label_dropout):
        raise ValueError("this model was trained without label_dropout: give the images' classes")
    if unlabelled and options.get("guidance", 1) != 1 and not run.conditioning:
        raise ValueError("guidance needs a class to steer towards")
    noise = options.pop("noise", None)

    def make(model: Any, rows: slice, **options: Any) -> Tensor:
        if unlabelled:
            options["labels"] = torch.full_like(options["labels"], null_label)  # type: ignore[arg-type]
        if noise is not None:
            options["noise"] = noise[rows]
        given = images[rows]
        if run.vae:
            pieces = given.float().split(run.vae.images_at_once(*given.shape[2:]))
            given = torch.cat([run.vae.encode(piece)[:, 0] for piece in pieces])
        return job(model, given, rows, device=run.device, **options)

    return run._in_batches(make, len(images), **options)


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    return {"sampler": DEFAULT_SAMPLER, "steps": DEFAULT_STEPS, "seed": 0} | options


def edit(
    run: "Run", images: Tensor, strength: float, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    _check_images(run, images, run.config.size)
    painted = own = None if mask is None else painted_pixels(mask, images.shape)
    if painted is not None and run.vae:
        own = latent_mask(painted, run.vae.reduction)

    def job(model: Any, given: Tensor, rows: slice, **options: Any) -> Tensor:
        mask = own if own is None or len(own) == 1 else own[rows]
        return run.process.edit(model, given, strength=strength, mask=mask, **options)

    result = _for_each_batch(run, job, images, _with_defaults(options))
    return pasted(result, images, painted, strength)


def upscale(run: "Run", images: Tensor, levels: int | None, options: dict[str, Any]) -> Tensor:
    if run.vae or run.config.latents:
        raise ValueError(NO_LATENT_UPSCALING)
    if levels is None:
        levels = levels_from(run, images.shape[-2:])
    _check_images(run, images, small_size(run, levels))

    def job(model: Any, given: Tensor, rows: slice, **options: Any) -> Tensor:
        return run.process.upscale(model, given, levels, **options)

    return _for_each_batch(run, job, images, _with_defaults(options))


def _small_sizes(run: "Run") -> list[tuple[int, ...]]:
    levels = range(1, MOST_LEVELS + 1)
    whole = [level for level in levels if not any(side % 2**level for side in run.config.size)]
    return [tuple(side >> level for side in run.config.size) for level in whole]


def small_size(run: "Run", levels: int) -> tuple[int, ...]:
    if levels not in range(1, len(sizes := _small_sizes(run)) + 1):
        raise ValueError(f"levels must be from 1 to {len(sizes)} for this model, got {levels}")
    return sizes[levels - 1]


def levels_from(run: "Run", size: tuple[int, ...]) -> int:
    """How often images of this size must double to reach the run's."""
    if tuple(size) not in (sizes := _small_sizes(run)):
        known = " or ".join("{}×{}".format(*small) for small in sizes[:3])
        raise ValueError("this model upscales images of {}, not {}×{}".format(known, *size))
    return sizes.index(tuple(size)) + 1


def invert(run: "Run", images: Tensor, options: dict[str, Any]) -> Tensor:
    _check_images(run, images, run.config.size)

    def job(
        model: Any, given: Tensor, rows: slice, first: int, sampler: str, **options: Any
    ) -> Tensor:
        return run.process.invert(model, given, **options)

    if options.setdefault("sampler", "ddim") != "ddim":
        raise ValueError("inversion is DDIM without noise, so it takes no other sampler")
    return _for_each_batch(run, job, images, options | {"decoded": False})
