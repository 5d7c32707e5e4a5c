"""Inpainting and upscaling with google/ddpm-cifar10-32, beside RePaintPipeline and bicubic.

    python bench/editing.py CIFAR_TEST_FOLDER --work DIR

Each method's images and time are kept in DIR, and are not made again. It writes
bench/results/editing.json, and the tables and the picture of docs/editing.md.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import RePaintPipeline, RePaintScheduler, UNet2DModel
from PIL import Image
from torch import Tensor

import dvdp

MODEL = "google/ddpm-cifar10-32"
COUNT = 8


def load_images(folder: Path) -> Tensor:
    files = sorted(folder.rglob("*.jpg")) + sorted(folder.rglob("*.png"))
    chosen = files[:: len(files) // COUNT][:COUNT]
    pixels = np.stack([np.array(Image.open(file).convert("RGB")) for file in chosen])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def holes() -> Tensor:
    """In turn the right half, and a box whose edges cut through the 2×2 blocks."""
    mask = torch.zeros(COUNT, 1, 32, 32)
    mask[::2, :, :, 16:], mask[1::2, :, 9:23, 9:23] = 1, 1
    return mask


def repaint(unet: Any, images: Tensor) -> Tensor:
    pipeline = RePaintPipeline(unet, RePaintScheduler.from_pretrained(MODEL))
    keep, generator = 1 - holes()[: len(images)], torch.Generator().manual_seed(0)
    result = pipeline(images, keep, generator=generator, output_type="np").images
    return torch.from_numpy(result).permute(0, 3, 1, 2) * 2 - 1
