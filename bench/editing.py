"""Editing with google/ddpm-cifar10-32, beside diffusers' RePaintPipeline and bicubic upscaling.

    python bench/editing.py CIFAR_TEST_FOLDER --work DIR

Each batch's images and time are kept in DIR, and are not made again. Once all are there, it writes
bench/results/editing.json, and the tables and pictures of docs/editing.md.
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
from common.doc_tables import fill, setup_of, table
from common.machine import describe_machine
from dvdp.data.image_output import to_bytes, to_grid
from dvdp.evaluation.features import load_features

ROOT = Path(__file__).parents[1]
MODEL = "google/ddpm-cifar10-32"
COUNT, BATCH = 6, 3
# Half of its default number of steps, with jumps of the default length in time. Its steps are
# DDPM's, as the method's are; the pipeline's default of eta=0 leaves noise in the holes.
REPAINT = {"num_inference_steps": 125, "jump_length": 5, "jump_n_sample": 10, "eta": 1.0}
PROCESS = dvdp.Process(())

# In turn the right half, and a box.
HOLES = torch.zeros(COUNT, 1, 32, 32, dtype=torch.bool)
HOLES[::2, :, :, 16:] = HOLES[1::2, :, 9:23, 9:23] = True


def load_images(folder: Path) -> Tensor:
    files = sorted([*folder.rglob("*.jpg"), *folder.rglob("*.png")])
    pixels = [np.array(Image.open(file)) for file in files[:: len(files) // COUNT][:COUNT]]
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def repaint(unet: Any, images: Tensor, rows: slice) -> Tensor:
    pipeline = RePaintPipeline(unet, RePaintScheduler.from_pretrained(MODEL))
    keep, generator = (~HOLES[rows]).float(), torch.Generator().manual_seed(rows.start)
    result = pipeline(images, keep, generator=generator, output_type="np", **REPAINT).images
    return torch.from_numpy(result).permute(0, 3, 1, 2) * 2 - 1


def inpaint(unet: Any, images: Tensor, rows: slice) -> Tensor:
    return PROCESS.edit(unet, images, mask=HOLES[rows], seed=0, first=rows.start)


def upscale(levels: int, unet: Any, images: Tensor, rows: slice) -> Tensor:
    small = F.avg_pool2d(images, 2**levels)
    return PROCESS.upscale(unet, small, levels, seed=0, first=rows.start)


def bicubic(levels: int, unet: Any, images: Tensor, rows: slice) -> Tensor:
    return F.interpolate(F.avg_pool2d(images, 2**levels), 32, mode="bicubic").clamp(-1, 1)


def vary(unet: Any, images: Tensor, rows: slice) -> Tensor:
    edit = partial(PROCESS.edit, unet, images, seed=0, first=rows.start, grid="quadratic", steps=20)
    return torch.stack([edit(strength=strength) for strength in (0.1, 0.25, 0.5)], 1)


def blend(unet: Any, images: Tensor, rows: slice) -> Tensor:
    """From the batch's first image to its second, through their noises."""
    options = {"steps": 20, "grid": "quadratic"}
    noise = PROCESS.invert(unet, images[:2], **options)
    angles = torch.linspace(0, torch.pi / 2, 6).view(-1, 1, 1, 1)
    noise = angles.cos() * noise[0] + angles.sin() * noise[1]
    return PROCESS.sample(unet, noise.shape, noise=noise, sampler="ddim", **options)


METHODS: dict[str, Callable[[Any, Tensor, slice], Tensor]] = {
    "repaint": repaint,
    "inpaint": inpaint,
    **{f"{job.__name__}{2**n}": partial(job, n) for n in (1, 2) for job in (bicubic, upscale)},
    "vary": vary,
    "blend": blend,
}


def decibels(error: Tensor) -> float:
    return float(10 * (4 / error.square().mean()).log10())


def step_across(images: Tensor, regions: Tensor, *, border: bool = True) -> Tensor:
    """The mean difference of neighbouring pixels in different regions, or else in the same."""
    pairs = [(images.diff(dim=axis), regions.float().diff(dim=axis) != 0) for axis in (2, 3)]
    return torch.cat([d[(cut == border).expand_as(d)] for d, cut in pairs]).abs().mean()


def scores(images: Tensor, made: dict[str, Tensor]) -> dict[str, dict[str, float]]:
    features = load_features("facebook/dinov2-small", torch.device("cpu"))

    def likeness(result: Tensor) -> float:
        both = torch.from_numpy(to_bytes(torch.cat([images, result]))).permute(0, 3, 1, 2)
        return float(F.cosine_similarity(*features.of([both], len(both), "").chunk(2)).mean())

    found = {}
    for name in ("repaint", "inpaint"):
        found[name] = {
            "psnr": decibels((made[name] - images)[HOLES.expand_as(images)]),
            "seam": float(step_across(made[name], HOLES) / step_across(images, HOLES)),
            "likeness": likeness(made[name]),
        }
    for name in ("bicubic2", "upscale2", "bicubic4", "upscale4"):
        side, result = int(name[-1]), made[name]
        blocks = (torch.arange(32) // side + 32 * (torch.arange(32)[:, None] // side))[None, None]
        within = step_across(result, blocks, border=False)
        rounded = ((result + 1) * 127.5).round() / 127.5 - 1
        found[name] = {
            "psnr": decibels(result - images),
            "consistency": decibels(F.avg_pool2d(rounded - images, side)),
            "sharpness": float(within / step_across(images, blocks, border=False)),
            "blockiness": float(step_across(result, blocks) / within),
            "likeness": likeness(result),
        }
    ends = made["blend"].view(-1, 6, 3, 32, 32)[:, [0, -1]]
    return found | {"blend": {"psnr": decibels(ends - images.view(-1, BATCH, 3, 32, 32)[:, :2])}}


def draw(images: Tensor, made: dict[str, Tensor]) -> None:
    def small(side: int) -> Tensor:
        return F.interpolate(F.avg_pool2d(images, side), 32)

    firsts, seconds = images[::BATCH, None], images[1::BATCH, None]
    strips = {
        "strength": [images, *made["vary"].unbind(1)],
        "inpainting": [images, images.masked_fill(HOLES, 0), made["inpaint"], made["repaint"]],
        "upscaling": [
            torch.cat([small(n), made[f"bicubic{n}"], made[f"upscale{n}"]]) for n in (2, 4)
        ],
        "inversion": [*torch.cat([firsts, made["blend"].view(-1, 6, 3, 32, 32), seconds], 1)],
    }
    for name, rows in strips.items():
        grid = to_grid(to_bytes(torch.cat(rows)), 8 if name == "inversion" else COUNT)
        grid = grid.resize((3 * grid.width, 3 * grid.height), Image.Resampling.NEAREST)
        grid.save(ROOT / f"docs/images/editing-{name}.png", optimize=True)


def report(results: dict[str, Any]) -> None:
    def rows(names: dict[str, str], columns: dict[str, str]) -> list[list[str]]:
        return [
            [title, *(format(results[name][key], spec) for key, spec in columns.items())]
            for name, title in names.items()
        ]

    inpainting = table(
        ["method", "seconds per image", "PSNR in the hole, dB", "seam", "DINOv2 similarity"],
        rows(
            {"repaint": "`RePaintPipeline`", "inpaint": "`edit`"},
            {"seconds": ".1f", "psnr": ".1f", "seam": ".2f", "likeness": ".2f"},
        ),
    )
    columns = {"seconds": ".1f", "psnr": ".1f", "consistency": ".0f"}
    columns |= dict.fromkeys(("sharpness", "blockiness", "likeness"), ".2f")
    titles = {"bicubic": "bicubic", "upscale": "`upscale`"}
    upscaling = table(
        [
            *("method", "seconds per image", "PSNR, dB", "averaged down, dB"),
            *("sharpness", "blockiness", "DINOv2 similarity"),
        ],
        rows({f"{k}{n}": f"{v}, {n}×" for n in (2, 4) for k, v in titles.items()}, columns),
    )
    inversion = f"Inverted in 20 steps, four images came back at {results['blend']['psnr']:.0f} dB."
    body = "\n\n".join([f"{setup_of(results['machine'])}:", inpainting, upscaling, inversion])
    fill(ROOT / "docs/editing.md", "editing", "Measurements", body)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure editing on CIFAR-10.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", help="make just these batches, such as repaint-0")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    images, unet = load_images(args.data), dvdp.fuse(UNet2DModel.from_pretrained(MODEL).eval())

    made: dict[str, list[Any]] = {name: [] for name in METHODS}
    for name, method in METHODS.items():
        for start in range(0, COUNT, BATCH):
            path, rows = args.work / f"{name}-{start // BATCH}.pt", slice(start, start + BATCH)
            if not path.exists() and (not args.only or {name, path.stem} & {*args.only}):
                began = time.perf_counter()
                result = method(unet, images[rows], rows)
                torch.save((result, time.perf_counter() - began, describe_machine()), path)
            if not args.only:
                made[name].append(torch.load(path))
    if args.only:
        return
    pictures = {name: torch.cat([part[0] for part in parts]) for name, parts in made.items()}
    results: dict[str, Any] = scores(images, pictures)
    for name in results.keys() - {"blend"}:
        results[name]["seconds"] = sum(part[1] for part in made[name]) / COUNT
    results["machine"] = made["inpaint"][0][2]
    (ROOT / "bench/results/editing.json").write_text(json.dumps(results, indent=1) + "\n")
    draw(images, pictures)
    report(results)


if __name__ == "__main__":
    main()
