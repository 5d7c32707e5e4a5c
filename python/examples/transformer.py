"""Train a small class-conditional diffusion transformer on digits, with flow matching.

    python python/examples/transformer.py --out digits.png

`Process` asks only that the network take any size. Here a smaller stage is a shorter sequence: 4,
16 and 64 tokens. Needs the `demo` extra for the digits.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from digits import load_digits
from PIL import Image
from torch import Tensor, nn
from tqdm import trange

import dvdp


def waves(values: Tensor, features: int, longest: float) -> Tensor:
    """Sines and cosines of `values`, with wavelengths from 2π up to 2π·longest."""
    rates = torch.logspace(0, -1, features // 2, longest, device=values.device)
    angles = values[..., None] * rates
    return torch.cat([angles.sin(), angles.cos()], -1)


class Block(nn.Module):
    """Attention and an MLP, each scaled, shifted and gated by the condition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.modulation = nn.Linear(width, 6 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift, gate = self.modulation(condition)[:, None].unflatten(2, (3, 2, -1)).unbind(2)
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, :, 0]) + shift[:, :, 0]
        x = x + gate[:, :, 0] * self.attention(h, h, h, need_weights=False)[0]
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, :, 1]) + shift[:, :, 1]
        return x + gate[:, :, 1] * self.mlp(h)


class DiffusionTransformer(nn.Module):
    def __init__(self, classes: int, patch: int = 4, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.width = width
        self.reduction = patch  # read by the process's size check
        self.null_label = classes  # the loss trains it, and dvdp.Guided reads it
        # Patches overlap by half, which spares so small a model the seams between them.
        self.patches = nn.Conv2d(1, width, 2 * patch, stride=patch, padding=patch // 2)
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.label = nn.Embedding(classes + 1, width)
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(depth))
        self.pixels = nn.ConvTranspose2d(width, 1, 2 * patch, stride=patch, padding=patch // 2)

    def positions(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """Each patch's centre as a fraction of the side, so that all stages agree on places."""
        centres = ((torch.arange(n, device=device) + 0.5) / n for n in (rows, columns))
        grid = torch.cartesian_prod(*centres) * 8 * math.pi
        return waves(grid, self.width // 2, longest=16).flatten(1)

    def forward(self, u: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        patches = self.patches(u)
        rows, columns = patches.shape[2:]
        x = patches.flatten(2).mT + self.positions(rows, columns, u.device)
        condition = F.silu(self.time(waves(t, self.width, longest=10_000)) + self.label(labels))
        for block in self.blocks:
            x = block(x, condition)
        return self.pixels(x.mT.unflatten(2, (rows, columns)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a diffusion transformer on digits.")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--out", default="digits.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, classes = (tensor.to(device) for tensor in load_digits())
    process = dvdp.Process((350, 650), noise_schedule="flow", time_distribution="logit_normal")
    model = DiffusionTransformer(classes=10).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)

    for _ in trange(args.steps):
        batch = torch.randint(len(images), (32,), device=device)
        loss = process.loss(model, images[batch], labels=classes[batch])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        decay.step()

    labels = torch.arange(10, device=device).repeat(4)
    samples = process.sample(
        dvdp.Guided(model, 2.0), (40, 1, 32, 32), steps=20, seed=0, labels=labels
    )
    grid = samples.view(4, 10, 32, 32).transpose(1, 2).reshape(128, 320)
    Image.fromarray((127.5 * (grid + 1)).round().byte().cpu().numpy()).save(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
