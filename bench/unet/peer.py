"""diffusers' counterpart of our UNet, and the loops that an expert would run it in."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel
from torch import Tensor

from dvdp import UNetConfig

Run = Callable[[int], Tensor]  # makes this many network calls
Backend = Callable[..., Any] | None  # of torch.compile


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large tensor, as a preloaded tcmalloc or jemalloc would."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def peer_unet(config: UNetConfig) -> UNet2DModel:
    """The same function of the same parameters, but for a bias on each 1×1 shortcut."""
    attends = ["Attn" * (i in config.attention_levels) for i in range(len(config.multipliers))]
    return UNet2DModel(
        in_channels=config.channels,
        out_channels=config.channels,
        block_out_channels=[config.width * m for m in config.multipliers],
        layers_per_block=config.blocks,
        down_block_types=[f"{kind}DownBlock2D" for kind in attends],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(attends)],
        attention_head_dim=config.head_channels,
        norm_num_groups=config.groups,
        attn_norm_num_groups=config.groups,
        resnet_time_scale_shift="scale_shift",
        dropout=config.dropout,
        num_class_embeds=config.classes + 1 if config.classes else None,
    )


class Network(torch.nn.Module):
    """Returns a bare tensor, and holds one variant: eager or compiled, in a memory format."""

    def __init__(
        self,
        config: UNetConfig,
        device: torch.device,
        dtype: torch.dtype,
        memory_format: torch.memory_format,
        backend: Backend,
    ) -> None:
        super().__init__()
        with device:
            self.unet = peer_unet(config)
        torch.nn.Module.to(self.unet, dtype=dtype, memory_format=memory_format)
        self.memory_format = memory_format
        self.call = self.unet.forward
        if backend is not None:
            self.call = torch.compile(self.call, backend=backend, fullgraph=True, dynamic=False)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.call(x.contiguous(memory_format=self.memory_format), t, return_dict=False)[0]


def sampler(
    config: UNetConfig,
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    memory_format: torch.memory_format,
    backend: Backend,
) -> Run:
    """DDIM on weights that are cast for good."""
    network = Network(config, device, dtype, memory_format, backend).eval().requires_grad_(False)
    scheduler = DDIMScheduler()

    @torch.no_grad()
    def sample(steps: int) -> Tensor:
        # The scheduler indexes its tables with the timestep, so it gets the host's copy.
        scheduler.set_timesteps(steps)
        on_device = scheduler.timesteps.to(device, non_blocking=True)
        x = torch.randn(shape, device=device)
        for t, there in zip(scheduler.timesteps, on_device, strict=True):
            x = scheduler.step(network(x.to(dtype), there.clone()), t, x).prev_sample
        return x

    return sample


def trainer(
    config: UNetConfig,
    images: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    memory_format: torch.memory_format,
    backend: Backend,
) -> Run:
    """Autocast, clipping, fused AdamW and a multi-tensor EMA, with no host read."""
    network = Network(config, device, torch.float32, memory_format, backend)
    parameters = list(network.parameters())
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0, fused=True)
    scheduler = DDPMScheduler()

    def train(steps: int) -> Tensor:
        for _ in range(steps):
            x = images.to(device, non_blocking=True) / 127.5 - 1
            noise, t = torch.randn_like(x), torch.randint(1000, (len(x),), device=device)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = F.mse_loss(network(scheduler.add_noise(x, noise, t), t).float(), noise)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(averages, parameters, 1e-4)
        return loss

    return train
