"""The models that people have, each as a module from tensors to one tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel
from torch import Tensor, nn


class Task(NamedTuple):
    title: str
    load: Callable[[], nn.Module]
    call: Callable[..., Tensor]  # of the model and the inputs
    inputs: Callable[[int], tuple[Tensor, ...]]  # for a batch size
    full_batch: dict[str, int]
    trains: bool = False


class Call(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.call = task.load(), task.call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)


def ddpm() -> Any:
    return UNet2DModel.from_pretrained("google/ddpm-cifar10-32")


def vae_without(part: str) -> Any:
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    delattr(vae, part)  # A converted model would not hold it either.
    return vae


def stable_diffusion() -> Any:
    """The UNet of version 1. Its 860M random weights repeat, which saves drawing them."""
    with torch.device("meta"):
        unet = UNet2DConditionModel(cross_attention_dim=768)
    period = 10007
    for parameter in unet.to_empty(device="cpu").parameters():
        values = torch.randn(period) * parameter[0].numel() ** -0.5
        flat = parameter.data.view(-1)
        whole, rest = flat.split([len(flat) - len(flat) % period, len(flat) % period])
        whole.view(-1, period).copy_(values)
        rest.copy_(values[: len(rest)])
    return unet


def denoise(unet: Any, *inputs: Tensor) -> Tensor:
    return unet(*inputs, return_dict=False)[0]


def noisy(batch: int, *shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, *shape), torch.randint(1000, (batch,))


TASKS = {
    "ddpm": Task(
        "DDPM, 32×32", ddpm, denoise, lambda n: noisy(n, 3, 32, 32), {"cpu": 16, "cuda": 256}
    ),
    "encode": Task(
        "VAE encode, 256×256",
        lambda: vae_without("decoder"),
        lambda vae, x: vae.encode(x).latent_dist.mean,
        lambda n: (torch.rand(n, 3, 256, 256) * 2 - 1,),
        {"cpu": 4, "cuda": 32},
    ),
    "decode": Task(
        "VAE decode, 256×256",
        lambda: vae_without("encoder"),
        lambda vae, z: vae.decode(z).sample,
        lambda n: (torch.randn(n, 4, 32, 32),),
        {"cpu": 4, "cuda": 32},
    ),
    "sd": Task(
        "Stable Diffusion's UNet, 64×64",
        stable_diffusion,
        denoise,
        lambda n: (*noisy(n, 4, 64, 64), torch.randn(n, 77, 768)),
        {"cpu": 2, "cuda": 16},
    ),
}
TASKS["tune"] = TASKS["ddpm"]._replace(
    title="DDPM fine-tuning step", full_batch={"cpu": 16, "cuda": 128}, trains=True
)
