"""A diffusers pipeline that takes the final size, any conditioning and an optional VAE."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Optional

import numpy as np
import torch
from diffusers import (
    DDPMScheduler,
    DiffusionPipeline,
    ImagePipelineOutput,
    ModelMixin,
    SchedulerMixin,
)
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor, nn

from dvdp.common.config import MOST_AT_ONCE
from dvdp.data.image_input import Picture
from dvdp.data.masks import painted_in
from dvdp.data.ranges import USUAL
from dvdp.diffusers.scheduler import DVDPScheduler, Generators, height_and_width
from dvdp.diffusers.unet import DVDPUNet
from dvdp.diffusion import provenance
from dvdp.diffusion.conditioning import Conditioning, Unconditional
from dvdp.diffusion.denoiser import Model, evaluating, reduction_of
from dvdp.diffusion.editing import painted_pixels
from dvdp.diffusion.guidance import Guided
from dvdp.diffusion.loop import SamplingState, watcher
from dvdp.diffusion.sampled import Denoiser
from dvdp.diffusion.schedule import check_choice
from dvdp.diffusion.solvers import DEFAULT_STEPS
from dvdp.diffusion.wrappers import Wrapper
from dvdp.fusion import fuse
from dvdp.runs import editing
from dvdp.runs import latents as latent_space
from dvdp.runs.class_names import ClassNames, listed
from dvdp.runs.diffusers_configs import LatentScaling
from dvdp.runs.diffusers_unet import DiffusersUNet
from dvdp.runs.sample_limits import check_count, check_room
from dvdp_kernels.runtime import is_hooked

OUTPUT_TYPES = ("pil", "np", "pt", "latent")

Labels = int | str | Sequence[int | str | None] | Tensor


class DVDPPipeline(DiffusionPipeline):
    """Sample from one of diffusers' UNets or a `DVDPUNet`, in pixels or in the latents of `vae`.

    The default size is the scheduler's `sample_size`, or else the UNet's, taken as the final one.
    `id2label` names the classes, and `null_label` is the label that the UNet learnt as "no class",
    which guidance needs.
    """

    model_cpu_offload_seq = "unet->vae"
    _optional_components: ClassVar[list[str]] = ["vae"]

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        # diffusers reads these annotations, and its older releases fail on `X | None`.
        vae: Optional[ModelMixin] = None,  # noqa: UP045
        id2label: Optional[dict[str, str]] = None,  # noqa: UP045
        null_label: Optional[int] = None,  # noqa: UP045
        num_inference_steps: int = DEFAULT_STEPS,
    ) -> None:
        super().__init__()
        if scheduler.config.get("sample_size") is None:
            # With the size on record, a stock pipeline refuses these parts and does not overshoot.
            scheduler = _ours(scheduler).with_options(sample_size=unet.config.sample_size)
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae)
        self.register_to_config(
            id2label=id2label, null_label=null_label, num_inference_steps=num_inference_steps
        )

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> "DVDPPipeline":
        pipeline: DVDPPipeline = super().from_pretrained(*arguments, **options)
        if pipeline.vae is not None and "vae" not in options:
            latent_space.restore_scaling(pipeline.vae)
        for name in {"unet", "vae"} - options.keys():  # Those that we are given may be shared.
            with suppress(TypeError):  # It is missing, or of a kind that has no fused layers.
                fuse(getattr(pipeline, name))
        if not {"unet", "scheduler"} & options.keys():
            scheduler = _ours(pipeline.scheduler)
            pixels = pipeline.vae is None and scheduler.config.clip_sample
            provenance.record_finished(pipeline.unet, scheduler.process, pixels=pixels)
        return pipeline

    def save_pretrained(self, *arguments: Any, **options: Any) -> None:
        if self.vae is not None:
            latent_space.mark_scaling(self.vae)
        elif isinstance(self.scheduler, DVDPScheduler):
            self.scheduler.register_to_config(clip_sample=self.scheduler.clips(self.unet))
        super().save_pretrained(*arguments, **options)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        height: int | None = None,
        width: int | None = None,
        class_labels: Labels | None = None,
        guidance_scale: float = 1.0,
        num_inference_steps: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        conditioning: Conditioning | None = None,
        unconditional: Unconditional | None = None,
        guidance_interval: tuple[float, float] | None = None,
    ) -> Any:
        """Images of `height` × `width` pixels.

        `class_labels` are names or numbers, or None for no class: one for all images, or one for
        each. `conditioning` holds the UNet's other keywords, and `unconditional` what guidance puts
        in their place. `latents` replaces the starting noise, at the smallest or the final size.
        `output_type` is "pil", "np" or "pt", all in [0, 1], or "latent" for the process's result.
        """
        check_choice("output_type", output_type, OUTPUT_TYPES)
        if batch_size is None:
            labels = None if class_labels is None else listed(class_labels)
            per_image = (labels, generator, latents, *(conditioning or {}).values())
            lists = (
                x for x in per_image if isinstance(x, list) or (isinstance(x, Tensor) and x.dim())
            )
            batch_size = max(map(len, lists), default=1)
        check_count("batch_size", batch_size, 1, MOST_AT_ONCE)
        if isinstance(generator, list) and len(generator) not in (1, batch_size):
            raise ValueError(f"generator has {len(generator)} entries for {batch_size} images")
        model, conditioning = self._conditioned(
            batch_size, class_labels, guidance_scale, conditioning, unconditional, guidance_interval
        )

        shape = (batch_size, self._channels, *self._final_size(height, width))
        scheduler = _ours(self.scheduler)
        scheduler.process.check_shape(shape, reduction_of(self.unet))
        scheduler.process.check_network(self.unet)
        scheduler = self._planned(num_inference_steps, sample_size=shape[2:])

        device, start = self._execution_device, scheduler.start_shape(shape)
        check_room(shape, device)
        if self.vae is not None:
            LatentScaling.of(self.vae.config, device)  # Refuses now, not after sampling.
        dtype = torch.promote_types(self.unet.dtype, torch.float32)
        if latents is None:
            latents = randn_tensor(start, generator, device, dtype)
        elif latents.shape not in (start, shape):
            raise ValueError(
                f"latents must have shape {start} or {shape}, got {tuple(latents.shape)}"
            )
        sample = latents.to(device, dtype) * scheduler.init_noise_sigma

        timesteps = scheduler.timesteps.tolist()
        with evaluating(self.unet):
            denoise = Denoiser(model, sample, timesteps, conditioning)
            for t in self.progress_bar(timesteps):
                u = scheduler.scale_model_input(sample, t)
                output = denoise(u, t, stage=(shape[-1] // u.shape[-1]).bit_length() - 1)
                sample = scheduler.step(output, t, sample, generator, return_dict=False)[0]
        return self._output(sample, output_type, return_dict)

    @torch.no_grad()
    def edit(
        self, image: Any, strength: float = 1.0, mask_image: Any = None, **options: Any
    ) -> Any:
        """`Process.edit`, for PIL images or a tensor in [0, 1]. A mask is white where to paint.

        `options` are those of `__call__` but for sizes and `latents`, or else of `Process.edit`.
        """
        output = self._output_options(options)
        images = self._read(image)
        painted = mask = None
        if mask_image is not None:
            painted = mask = painted_pixels(_batch_of(mask_image), images.shape)
            if self.vae is not None:
                mask = editing.latent_mask(painted, reduction_of(self.vae))
        edited = self._job("edit", images, options, strength=strength, mask=mask)
        return self._output(edited, *output, lambda x: editing.pasted(x, images, painted, strength))

    @torch.no_grad()
    def upscale(self, image: Any, levels: int = 1, **options: Any) -> Any:
        """`Process.upscale`, with the arguments of `edit`."""
        if self.vae is not None:
            raise ValueError(editing.NO_LATENT_UPSCALING)
        output = self._output_options(options)
        return self._output(
            self._job("upscale", self._read(image), options, levels=levels), *output
        )

    @torch.no_grad()
    def invert(self, image: Any, num_inference_steps: int | None = None, **options: Any) -> Tensor:
        """The `latents` from which this pipeline gives `image`. Its sampler must be "ddim"."""
        scheduler = self._planned(num_inference_steps)
        steps = scheduler.plan.invertible_times()
        return self._job("invert", self._read(image), options, steps=steps)

    @property
    def _channels(self) -> int:
        config = self.unet.config
        return config.get("out_channels") or config.in_channels  # type: ignore[no-any-return]

    def _planned(self, steps: int | None, **options: Any) -> DVDPScheduler:
        """A scheduler for one call, so that calls do not disturb one another."""
        scheduler = _ours(self.scheduler)
        clip = self.vae is None and scheduler.clips(self.unet)
        scheduler = scheduler.with_options(clip_sample=clip, **options)
        scheduler.set_timesteps(self.config.num_inference_steps if steps is None else steps)
        return scheduler

    def _read(self, image: Any) -> Tensor:
        """A batch in [-1, 1]."""
        channels = self._channels if self.vae is None else self.vae.config.in_channels
        if pictures := _pictures(image):
            if len({picture.size for picture in pictures}) > 1:
                raise ValueError("the images must have one size")
            rows = [x.as_floats((channels, *x.size), USUAL[x.depth]) for x in pictures]
            return torch.from_numpy(np.stack(rows))
        if not (
            isinstance(image, Tensor) and image.dim() in (3, 4) and image.shape[-3] == channels
        ):
            raise ValueError(
                f"image must be PIL images, or a tensor of shape (N, {channels}, H, W)"
            )
        if not (image.is_floating_point() and 0 <= image.min() <= image.max() <= 1):
            raise ValueError("a tensor of images must hold floats in [0, 1], as in diffusers")
        return image.reshape(-1, *image.shape[-3:]).float() * 2 - 1

    def _job(self, name: str, images: Tensor, options: dict[str, Any], **own: Any) -> Tensor:
        """A method of the process, on the images or their latents."""
        names = inspect.signature(self._conditioned).parameters.keys() & options.keys()
        model, given = self._conditioned(len(images), **{n: options.pop(n) for n in names})
        images, scheduler = images.to(self._execution_device), _ours(self.scheduler)
        if self.vae is not None:
            self._final_size(*images.shape[2:])
            images = latent_space.encode(self.vae, images)[:, 0].float()
        own["clip"] = self.vae is None and scheduler.clips(self.unet)
        if name != "invert":
            own["steps"] = options.pop("num_inference_steps", DEFAULT_STEPS)
            own["seed"] = options.pop("generator", None)
        with self.progress_bar(total=1) as bar:

            def advance(state: SamplingState) -> None:
                bar.total = state.steps
                bar.update(state.step - bar.n)

            own |= {"device": images.device, "callback": watcher(advance)}
            return getattr(scheduler.process, name)(model, images, **own | options, **given)  # type: ignore[no-any-return]

    @staticmethod
    def _output_options(options: dict[str, Any]) -> tuple[str, bool]:
        check_choice("output_type", kind := options.pop("output_type", "pil"), OUTPUT_TYPES)
        return kind, options.pop("return_dict", True)

    def _conditioned(
        self,
        count: int,
        class_labels: Labels | None = None,
        guidance_scale: float = 1.0,
        conditioning: Conditioning | None = None,
        unconditional: Unconditional | None = None,
        guidance_interval: tuple[float, float] | None = None,
    ) -> tuple[Model, Conditioning]:
        """The model to call for `count` images, and its keywords."""
        model: Any = (
            DiffusersUNet(self.unet) if not isinstance(self.unet, DVDPUNet) else _Hooked(self.unet)
        )
        model.null_label = self.config.null_label
        # The inner UNet has a fast path, but offloading hooks sit on its wrapper.
        if type(self.unet) is DVDPUNet and not is_hooked(self.unet):
            model = self.unet.unet
        if guidance_scale != 1:
            if self.config.null_label is None and not unconditional:
                raise ValueError(
                    "guidance needs an unconditional input, or a null_label that the UNet learnt"
                )
            if class_labels is None and not unconditional:
                raise ValueError("guidance needs class_labels, or an unconditional input")
            model = Guided(model, guidance_scale, unconditional, guidance_interval)
        elif unconditional or guidance_interval:
            raise ValueError("an unconditional input or an interval needs a guidance_scale")
        labels = self._label_numbers(class_labels)
        if labels is not None and len(labels) not in (1, count):
            raise ValueError(f"class_labels has {len(labels)} entries for {count} images")

        def placed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: placed(item) for name, item in value.items()}
            if not isinstance(value, Tensor):
                return value
            dtype = self.unet.dtype if value.is_floating_point() else None
            value = value.to(self._execution_device, dtype)
            return value.expand(count, *value.shape[1:]) if value.shape[:1] == (1,) else value

        classes = {} if labels is None else {"labels": torch.tensor(labels)}
        return model, placed(classes | (conditioning or {}))

    def _final_size(self, height: int | None, width: int | None) -> tuple[int, ...]:
        """The size at which the process ends: of the images, or of their latents."""
        factor = 1 if self.vae is None else reduction_of(self.vae)
        default = self.scheduler.config.get("sample_size") or self.unet.config.sample_size
        if height is None or width is None:
            if default is None:
                raise ValueError("pass height and width: the configs have no sample_size")
            default_height, default_width = height_and_width(default)
            height = default_height * factor if height is None else height
            width = default_width * factor if width is None else width
        if height % factor or width % factor:
            raise ValueError(f"size {height}×{width}: the VAE needs multiples of {factor}")
        return height // factor, width // factor

    def _label_numbers(self, labels: Any) -> list[int] | None:
        count, null_label = self.unet.config.get("num_class_embeds"), self.config.null_label
        if not count:
            if labels is not None:
                raise ValueError("this UNet has no classes, so it takes no class_labels")
            return None
        chosen = listed(labels)
        if null_label is None and None in chosen:
            raise ValueError("this UNet has classes and no null_label: pass class_labels")
        if null_label is None and isinstance(self.unet, DVDPUNet):
            count -= 1  # Its last embedding was never trained.
        names = {int(place): str(name) for place, name in (self.config.id2label or {}).items()}
        classes = ClassNames([names.get(place) for place in range(count)], "pipeline")
        return [null_label if label is None else classes.place_of(label) for label in chosen]

    def _output(
        self,
        u: Tensor,
        output_type: str,
        return_dict: bool,
        finish: Callable[[Tensor], Tensor] = Tensor.float,
    ) -> Any:
        images: Any = u
        if output_type != "latent":
            images = u if self.vae is None else latent_space.decode(self.vae, u)
            images = (finish(images.float()) / 2 + 0.5).clamp(0, 1)
        if output_type in ("np", "pil"):
            images = images.permute(0, 2, 3, 1).cpu().numpy()
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)


def _ours(scheduler: SchedulerMixin) -> DVDPScheduler:
    if isinstance(scheduler, DVDPScheduler):
        return scheduler
    # Any other scheduler's config would silently turn into DDPM sampling.
    if not isinstance(scheduler, DDPMScheduler):
        raise TypeError(
            f"DVDPPipeline cannot run a {type(scheduler).__name__}: "
            "use DVDPScheduler.from_config(scheduler.config, sampler=...)"
        )
    # A config also keeps the fields of the scheduler that it was made from, which do nothing.
    used = inspect.signature(DDPMScheduler).parameters.keys() | {"sample_size"}
    config = {name: value for name, value in scheduler.config.items() if name in used}
    return DVDPScheduler.from_config(config)  # type: ignore[no-any-return]


class _Hooked(nn.Module, Wrapper):
    """A `DVDPUNet`, called through its own `forward`."""

    wraps = "unet"

    def __init__(self, unet: DVDPUNet) -> None:
        super().__init__()
        self.unet, self.reduction = unet, unet.reduction

    def forward(self, u: Tensor, t: Tensor, labels: Tensor | None = None, **others: Tensor) -> Any:
        return self.unet(u, t, labels, **others)


def _pictures(images: Any) -> list[Picture] | None:
    images = images if isinstance(images, list | tuple) else [images]
    return [*map(Picture.of, images)] if all(isinstance(x, Image.Image) for x in images) else None


def _batch_of(mask: Any) -> Any:
    if pictures := _pictures(mask):
        return torch.from_numpy(np.stack([np.array(painted_in(x)) for x in pictures])) > 0
    return mask
