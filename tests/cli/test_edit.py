"""`dvdp edit` and `dvdp upscale`, and the methods of a run and of a pipeline behind them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

from dvdp.cli import main
from small_runs import contents, random_images, read_pngs, train_small, write_classes

HOLE = np.zeros((8, 8), bool)
HOLE[1:4, 3:] = True
IMAGES = random_images(3, seed=1)
PIXELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edit")
    return train_small(
        write_classes(folder / "data"), folder / "run", steps=4, lr=0.003
    ), folder / "run"


@pytest.fixture
def command(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, side in (("in", 8), ("small", 4)):
        (tmp_path / folder).mkdir()
        for name, image in zip("abc", IMAGES, strict=True):
            Image.fromarray(image[:side, :side]).save(f"{folder}/{name}.png")
    Image.fromarray(HOLE).save("mask.png")
    return lambda job, *rest: main([job, str(trained[1]), *rest, "--steps=4", "--device=cpu"])


def with_alpha(colour, opaque):
    return np.dstack([np.broadcast_to(colour, (8, 8, 3)), 255 * opaque]).astype(np.uint8)


def test_masks_count_as_people_save_them(command, tmp_path):
    assert command("edit", "in", "--mask", "mask.png", "--batch-size", "2") == 0
    expected = read_pngs(tmp_path / "edited")
    assert (expected[:, ~HOLE] == IMAGES[:, ~HOLE]).all()
    assert (expected[:, HOLE] != IMAGES[:, HOLE]).mean() > 0.9
    masks = {
        "gray.jpg": (255 * HOLE).astype(np.uint8),
        "ones.png": HOLE.astype(np.uint8),
        "deep.png": (65535 * HOLE).astype(np.uint16),
        "red.bmp": (HOLE[..., None] * [255, 0, 0]).astype(np.uint8),
        "erased.png": with_alpha(IMAGES[0], ~HOLE),
        "strokes.png": with_alpha(255, HOLE),
        "opaque.png": with_alpha(255 * HOLE[..., None], np.ones((8, 8))),
        "inverse.png": ~HOLE,
    }
    for name, values in masks.items():
        Image.fromarray(values).save(name)
        options = ["--overwrite", "--batch-size=2", *["--invert-mask"] * (name == "inverse.png")]
        assert command("edit", "in", "--mask", name, *options) == 0
        assert (read_pngs(tmp_path / "edited") == expected).all(), name


def test_a_folder_gives_each_image_its_mask(command, tmp_path):
    (tmp_path / "masks").mkdir()
    holes = np.stack([HOLE, HOLE.T, ~HOLE])
    for name, hole in zip("abc", holes, strict=True):
        Image.fromarray(hole).save(f"masks/{name}.bmp")
    assert command("edit", "in", "--mask", "masks", "--class", "dog", "--guidance", "2") == 0
    assert ((read_pngs(tmp_path / "edited") != IMAGES).any(3) == holes).all()


def test_strength_0_returns_the_input_and_upscaling_averages_down_to_it(command, tmp_path):
    assert command("edit", "in", "--strength", "0") == 0
    assert (read_pngs(tmp_path / "edited") == IMAGES).all()
    assert command("upscale", "small") == 0
    means = read_pngs(tmp_path / "upscaled").reshape(3, 4, 2, 4, 2, 3).mean((2, 4))
    assert np.abs(means - IMAGES[:, :4, :4]).max() <= 0.5
    assert command("edit", "small/a.png", "--strength", "0.5", "--fit", "--out", "fitted") == 0
    assert read_pngs(tmp_path / "fitted").shape == (1, 8, 8, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("edit in", "--strength"),
        ("edit in --strength 2", "between 0 and 1"),
        ("edit in --strength 0.5 --out in --overwrite", "is an input"),
        ("edit in --strength 0.5 --out small", "exists"),
        ("edit in --mask small --fit --out small --overwrite", "4×4, but its image is 8×8"),
        ("edit in small --strength 0.5", "have one name"),
        ("edit small --strength 0.5", "4×4, and this model takes 8×8"),
        ("edit missing --strength 0.5", "does not exist"),
        ("edit in --strength 0.5 --guidance 3", "needs a class"),
        ("upscale in", "upscales images of 4×4"),
        ("upscale small --levels 9", "levels must be"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(command, arguments, cause, tmp_path, capsys):
    before = contents(tmp_path)
    assert command(*arguments.split()) == 1
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_run_edits_without_a_class_in_any_batches_and_inverts(trained):
    run, options = trained[0], {"mask": torch.from_numpy(HOLE), "steps": 4}
    expected = run.process.edit(run.model, PIXELS, seed=0, **options)
    assert_close(run.edit(PIXELS, batch_size=2, **options), expected, rtol=0, atol=1e-3)
    options = {"labels": "cat", "steps": 8, "batch_size": 2, "clip": False}
    noise = run.invert(PIXELS, repeats=40, **options)
    found = run.sample(3, noise=noise, sampler="ddim", **options)
    assert (found - PIXELS).std() < 0.02


def test_a_pipeline_gives_the_runs_results(trained, tmp_path):
    export = pytest.importorskip("dvdp.diffusers").export
    run, pipeline = trained[0], export(trained[0], tmp_path / "pipeline")
    pictures, mask = [*map(Image.fromarray, IMAGES)], torch.from_numpy(HOLE)
    theirs = {"class_labels": "dog", "guidance_scale": 2, "num_inference_steps": 4}
    ours = {"labels": "dog", "guidance": 2, "steps": 4}
    theirs |= {"generator": 0, "output_type": "pt"}
    found = pipeline.edit(pictures, 0.8, Image.fromarray(HOLE), **theirs).images
    assert_close(
        2 * found - 1, run.edit(PIXELS, strength=0.8, mask=mask, **ours), rtol=0, atol=1e-3
    )
    small = avg_pool2d(PIXELS, 2)
    found = pipeline.upscale(small / 2 + 0.5, **theirs).images
    assert_close(2 * found - 1, run.upscale(small, **ours), rtol=0, atol=1e-3)

    with pytest.raises(ValueError, match="sampler='ddim'"):
        pipeline.invert(pictures)
    pipeline.scheduler = pipeline.scheduler.with_options(sampler="ddim", clip_sample=False)
    latents = pipeline.invert(pictures, 8, repeats=40)
    found = pipeline(latents=latents, num_inference_steps=8, output_type="latent").images
    assert (found - PIXELS).std() < 0.02


def test_on_latents_the_kept_pixels_come_back_exactly(tmp_path):
    tiny_diffusers = pytest.importorskip("tiny_diffusers")
    from dvdp.diffusers import export

    tiny_diffusers.tiny_vae().save_pretrained(tmp_path / "vae")
    images = random_images(2, 16, 16, 3)
    run = train_small(images, tmp_path / "run", vae=tmp_path / "vae", size=16, steps=2)
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
    mask = torch.from_numpy(np.tile(HOLE, (2, 2)))
    edited = run.edit(pixels, mask=mask, steps=4)
    assert torch.equal((edited != pixels).any(1), mask.expand(2, -1, -1))
    assert torch.equal(run.edit(pixels, strength=0), pixels)
    assert run.invert(pixels, steps=4).shape == (2, 4, 8, 8)
    options = {"num_inference_steps": 4, "generator": 0, "output_type": "pt"}
    found = export(run, tmp_path / "out").edit(pixels / 2 + 0.5, mask_image=mask, **options).images
    assert_close(2 * found - 1, edited, rtol=0, atol=1e-2)
    with pytest.raises(ValueError, match="cannot upscale"):
        run.upscale(pixels[..., :8, :8])
