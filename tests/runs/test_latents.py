import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.cli import main
from dvdp.data.sources import open_images
from dvdp.runs.latents import Autoencoder, Latents
from small_runs import (
    assert_same_state,
    random_images,
    read_pngs,
    small_config,
    train_small,
    write_classes,
)

diffusers = pytest.importorskip("diffusers")

from tiny_diffusers import STATISTICS, seeded, tiny_vae  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture
def vae(tmp_path):
    torch.manual_seed(0)
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        scaling_factor=0.5,
        shift_factor=0.25,
    )
    model.save_pretrained(tmp_path / "source")
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("mirrored", [False, True])
def test_latents_are_drawn_from_the_vaes_posterior(vae, tmp_path, mirrored):
    array = random_images(2)
    images = open_images(array, small_config(), tmp_path)
    latents = Latents(images, Autoencoder(tmp_path / "source", torch.device("cpu")), True, tmp_path)
    draws = latents.batch(np.ones(4000, int), np.full(4000, mirrored)).images
    image = torch.from_numpy(array[1:]).permute(0, 3, 1, 2) / 127.5 - 1
    posterior = vae.encode(image.flip(3) if mirrored else image).latent_dist
    whitened = (draws / 0.5 + 0.25 - posterior.mean) / posterior.std
    assert whitened.mean(0).abs().max() < 0.07
    assert (whitened.std(0) - 1).abs().max() < 0.05


def test_a_latent_run_encodes_once_and_needs_nothing_but_itself(vae, tmp_path, capsys):
    data, parts = write_classes(tmp_path / "data"), tmp_path / "parts"
    settings = {"vae": tmp_path / "source", "size": 16, "flip": True}
    run = train_small(data, tmp_path / "whole", steps=4, preview_every=4, **settings)
    train_small(data, parts, steps=2, **settings)
    assert "encoding" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "source")
    dvdp.train(data, parts, steps=4, resume=True)
    assert "encoding" not in capsys.readouterr().err
    assert_same_state(tmp_path / "whole", parts)

    shutil.rmtree(parts / "cache")
    outputs = ["--out", str(tmp_path / "a"), "--animation", str(tmp_path / "a.gif")]
    assert main(["sample", str(parts), *outputs, "--count", "2", "--device", "cpu"]) == 0
    labels = torch.tensor([0, 1])
    latents = run.process.sample(
        run.model, (2, 4, 8, 8), steps=4, seed=0, clip=False, labels=labels
    )
    expected = (vae.decode(latents / 0.5 + 0.25).sample.clamp(-1, 1) + 1) * 127.5
    np.testing.assert_allclose(read_pngs(tmp_path / "a"), expected.permute(0, 2, 3, 1), atol=0.51)
    assert Image.open(tmp_path / "a.gif").size == (34, 16)


def test_sizes_are_refused_in_pixels(vae, tmp_path):
    with pytest.raises(ValueError, match="8 or 16"):
        train_small(random_images(1), tmp_path / "run", vae=tmp_path / "source", size=12)


def test_the_vaes_statistics_standardise_the_latents(tmp_path):
    (model := tiny_vae(**STATISTICS).requires_grad_(False)).save_pretrained(tmp_path / "vae")
    mean, std = (torch.tensor(STATISTICS[f"latents_{x}"]).view(4, 1, 1) for x in ("mean", "std"))
    train_small(random_images(2), tmp_path / "run", vae=tmp_path / "vae", size=16, steps=1)
    images = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
    posterior = model.encode(images).latent_dist
    expected = torch.stack([posterior.mean - mean, posterior.std], 1) * 0.5 / std
    for vae in (
        Autoencoder(tmp_path / "vae", CPU),
        dvdp.load_run(tmp_path / "run", device=CPU).vae,
    ):
        torch.testing.assert_close(vae.encode(images), expected)
        decoded = model.decode(posterior.mean).sample.clamp(-1, 1)
        torch.testing.assert_close(vae.decode(expected[:, 0]), decoded, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"latents_std": None},
        {"shift_factor": 0.1},
        {"latents_std": [1, 1, 0, 1]},
        {"latents_mean": [0]},
    ],
)
def test_ambiguous_statistics_are_refused(change, tmp_path):
    tiny_vae(**STATISTICS | change).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="latents_mean and latents_std"):
        Autoencoder(tmp_path, CPU)


def test_a_run_stored_without_the_statistics_keeps_its_scaling(tmp_path):
    from dvdp.diffusers import DVDPPipeline, export

    tiny_vae(shift_factor=None).save_pretrained(tmp_path / "vae")
    data, plain, old = random_images(2), tmp_path / "plain", tmp_path / "old"
    train_small(data, plain, vae=tmp_path / "vae", size=16, steps=1)
    shutil.copytree(plain, old, ignore=shutil.ignore_patterns("cache"))
    tiny_vae(**STATISTICS).save_pretrained(old / "vae")  # as 0.3.0 copied it
    runs = [dvdp.train(data, folder, steps=2, resume=True) for folder in (plain, old)]
    assert_same_state(plain, old)

    (old / "run.json").unlink()
    (old / "checkpoints").rename(old / "shared")
    shared = dvdp.load_run(max((old / "shared").iterdir()), device=CPU)
    assert torch.equal(shared.sample(1), runs[0].sample(1))
    images = []
    for number, run in enumerate(runs):
        export(run, tmp_path / str(number))
        pipeline = DVDPPipeline.from_pretrained(tmp_path / str(number))
        images.append(pipeline(generator=seeded(), output_type="pt").images)
    assert torch.equal(*images)


def test_a_vae_that_overflows_is_kept_out_of_float16_autocast(tmp_path):
    model = tiny_vae()
    model.decoder.conv_in.weight.data.mul_(1e6)
    model.save_pretrained(tmp_path)
    vae, latents = Autoencoder(tmp_path, CPU), torch.ones(1, 4, 4, 4)
    with torch.autocast("cpu", torch.float16):
        found = vae.decode(latents)
    assert torch.equal(found, vae.decode(latents))
