"""`dvdp.UNet` as a diffusers model, so that a pipeline can save and load it."""

from dataclasses import asdict
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor

from dvdp.diffusers.scheduler import Size
from dvdp.diffusion.wrappers import Wrapper
from dvdp.unet.config import UNetConfig
from dvdp.unet.network import UNet


class DVDPUNet(ModelMixin, ConfigMixin, Wrapper):
    """Called as a `UNet2DModel` is. `network` holds the other fields of a `UNetConfig`."""

    wraps = "unet"

    @register_to_config
    def __init__(
        self,
        network: dict[str, Any],
        in_channels: int = 3,
        num_class_embeds: int | None = None,
        sample_size: Size | None = None,
    ) -> None:
        super().__init__()
        classes = num_class_embeds - 1 if num_class_embeds else 0  # the last is the null label
        self.unet = UNet(UNetConfig(**network, channels=in_channels, classes=classes))
        self.reduction = self.unet.reduction

    @classmethod
    def from_unet(cls, unet: UNet, sample_size: Size | None = None) -> "DVDPUNet":
        """A wrapper that shares the weights of `unet`."""
        network = asdict(unet.config)
        channels, classes = network.pop("channels"), network.pop("classes")
        with torch.device("meta"):
            wrapper = cls(network, channels, classes + 1 if classes else None, sample_size)
        wrapper.unet = unet
        return wrapper

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        return_dict: bool = True,
        **conditioning: Tensor,
    ) -> UNet2DOutput | tuple[Tensor]:
        t = torch.as_tensor(timestep, device=sample.device).expand(len(sample))
        output = self.unet(sample, t, labels=class_labels, **conditioning)
        return UNet2DOutput(sample=output) if return_dict else (output,)
