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


def tiny_stable_diffusion():
    import diffusers
    import transformers

    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    tokenizer = transformers.CLIPTokenizer(words, [], model_max_length=6)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 1}
    text = transformers.CLIPTextConfig(vocab_size=4, num_hidden_layers=1, **sizes, **ends)
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    scheduler = diffusers.DDIMScheduler(
        clip_sample=False, steps_offset=1, timestep_spacing="trailing", **betas
    )
    parts = tiny_vae(shift_factor=None), transformers.CLIPTextModel(text).eval(), tokenizer
    return diffusers.StableDiffusionPipeline(
        *parts, unet.eval(), scheduler, None, None, None, False
    )


def denoise(scheduler, model, sample, generator=None, timesteps=None, **options):
    """The loop of a diffusers pipeline."""
    for t in scheduler.timesteps if timesteps is None else timesteps:
        output = model(scheduler.scale_model_input(sample, t), t.expand(len(sample)))
        output = getattr(output, "sample", output)
        sample = scheduler.step(output, t, sample, generator=generator, **options).prev_sample
    return sample
