"""Fine-tune a text-conditioned UNet2DConditionModel with a turning point, in an accelerate loop.

    accelerate launch python/examples/train_with_accelerate.py --out digits-pipeline

To have something to fine-tune, it first trains a small model of captioned digits at full size, with
Stable Diffusion's noise schedule. Only the lines marked DVDP differ from a Stable Diffusion loop.
Needs the `diffusers` and `demo` extras.
"""

import argparse
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.utils import make_image_grid
from digits import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from dvdp.diffusers import DVDPPipeline, DVDPScheduler

COLORS = ["white", "black"]
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = ["", *COLORS, *NAMES]
EMBEDDINGS = torch.randn(len(WORDS), 32, generator=torch.Generator().manual_seed(0))


def encode(captions: list[str]) -> Tensor:
    """Stands in for a frozen text encoder: two tokens for each caption."""
    tokens = [[*map(WORDS.index, caption.partition(" ")[::2])] for caption in captions]
    return EMBEDDINGS[torch.tensor(tokens)]


def captioned_digits() -> TensorDataset:
    images, classes = load_digits()
    images = nn.functional.avg_pool2d(images, 2)
    images[1::2] *= -1
    captions = [f"{COLORS[i % 2]} {NAMES[digit]}" for i, digit in enumerate(classes.tolist())]
    return TensorDataset(images, encode(captions))


def train(accelerator: Accelerator, unet: nn.Module, scheduler: DVDPScheduler, steps: int) -> None:
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    loader = DataLoader(captioned_digits(), batch_size=32, shuffle=True, drop_last=True)
    optimizer, loader = accelerator.prepare(optimizer, loader)
    empty = encode([""]).to(accelerator.device)
    # DVDP: all ranks draw the same times, so that none waits for another's larger stage.
    shared = torch.Generator().manual_seed(0)

    batches = islice(chain.from_iterable(repeat(loader)), steps)
    for images, text in tqdm(batches, total=steps, disable=not accelerator.is_main_process):
        text = text.where(torch.rand_like(text[:, :1, :1]) > 0.1, empty)
        noise = torch.randn_like(images)
        timesteps = scheduler.draw_timesteps(len(images), shared)  # DVDP: all in one stage
        noisy = scheduler.add_noise(images, noise, timesteps)
        target = scheduler.get_target(images, noise, timesteps)  # DVDP: at that stage's size
        prediction = unet(noisy, timesteps.to(images.device), text).sample
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(prediction, target))
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        decay.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a text-to-image model of digits.")
    parser.add_argument("--steps", type=int, default=1000, help="of training, and of fine-tuning")
    parser.add_argument("--out", type=Path, default=Path("digits-pipeline"))
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    unet = UNet2DConditionModel(
        sample_size=16,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    unet = accelerator.prepare(unet)
    config = DDPMScheduler(
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.012,
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
    ).config
    train(accelerator, unet, DVDPScheduler.from_config(config), args.steps)

    scheduler = DVDPScheduler.from_config(config, turning_points=(500,), sampler="dpm++sde")  # DVDP
    train(accelerator, unet, scheduler, args.steps)

    if accelerator.is_main_process:
        pipeline = DVDPPipeline(accelerator.unwrap_model(unet), scheduler)  # DVDP
        pipeline.save_pretrained(args.out)
        captions = [f"{color} {name}" for color in COLORS for name in NAMES]
        samples = pipeline(
            conditioning={"encoder_hidden_states": encode(captions)},
            unconditional={"encoder_hidden_states": encode([""])},
            guidance_scale=3,
            num_inference_steps=20,
        ).images
        make_image_grid(samples, 2, 10).save(args.out / "samples.png")
        print(f"wrote {args.out}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
