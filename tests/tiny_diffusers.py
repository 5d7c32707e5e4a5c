"""Small random diffusers models."""

import torch
from diffusers import AutoencoderKL, UNet2DModel

STATISTICS = {"shift_factor": None, "latents_mean": [1, -2, 0.5, 0], "latents_std": [2, 4, 0.5, 1]}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def tiny_unet(sample_size=16, channels=3, **options):
    torch.manual_seed(0)
    return UNet2DModel(
        sample_size=sample_size,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=2,
        **options,
    ).eval()


def tiny_vae(**options):
    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        **{"scaling_factor": 0.5, "shift_factor": 0.3} | options,
    ).eval()


def denoise(scheduler, model, sample, generator=None, timesteps=None, **options):
    """The loop of a diffusers pipeline."""
    for t in scheduler.timesteps if timesteps is None else timesteps:
        output = model(scheduler.scale_model_input(sample, t), t.expand(len(sample)))
        output = getattr(output, "sample", output)
        sample = scheduler.step(output, t, sample, generator=generator, **options).prev_sample
    return sample
