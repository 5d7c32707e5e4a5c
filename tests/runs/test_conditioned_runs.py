"""Conditioning besides classes, from the data through training to samples."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dvdp
from dvdp.cli import main
from small_runs import assert_same_state, random_images, read_pngs, train_small


def shades():
    """Each image has the shade that its embedding says."""
    levels = np.array([-0.6, 0.6], np.float32)
    return [
        {"image": torch.full((1, 8, 8), float(x)), "embedding": np.array([x, 1], np.float32)}
        for x in levels
    ]


def test_the_built_in_unet_follows_an_embedding(tmp_path):
    run = train_small(shades(), tmp_path / "run", steps=200, batch_size=16, lr=5e-3)
    rows = torch.tensor([[0.6, 1], [-0.6, 1], [-0.6, 1]])
    images = run.sample(6, embedding=rows, guidance=1.5, steps=20)
    assert_close(images.mean((1, 2, 3)), rows[:, 0].repeat(2), atol=0.2, rtol=0)
    later = run.sample(3, first=2, batch_size=2, embedding=rows, guidance=1.5, steps=20)
    assert_close(later, images[2:5], atol=1e-4, rtol=0)
    assert_close(run.sample(2), run.sample(2, embedding=torch.zeros(2)))

    np.save(tmp_path / "rows.npy", rows.numpy())
    line = f"sample {tmp_path}/run --out {tmp_path}/out --count 6 --guidance 1.5 --steps 20"
    assert not main([*line.split(), "--condition", f"embedding={tmp_path}/rows.npy"])
    assert_close(
        torch.tensor(read_pngs(tmp_path / "out") / 127.5 - 1).float(),
        images[:, 0],
        atol=0.01,
        rtol=0,
    )

    for options, message in (
        ({"embedding": torch.zeros(4, 3)}, r"a row of shape \(2,\)"),
        ({"prompt": "a cat"}, "no text encoder"),
        ({"guidance_interval": (0, 500)}, "raise guidance"),
    ):
        with pytest.raises(ValueError, match=message):
            run.sample(1, **options)


class Own(torch.nn.Conv2d):
    """Takes a mask, and an integer that dropout keeps."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3, 1)

    def forward(self, u, t, mask, number):
        return super().forward(torch.cat([u, mask], 1)) + number.view(-1, 1, 1, 1) / 9


def test_a_network_of_ones_own_gets_what_it_names(tmp_path):
    torch.manual_seed(0)
    data = [{"image": x, "mask": torch.rand(1, 8, 8), "number": 3} for x in random_images(5)]
    settings = {"preview_every": 2, "holdout": 1}
    run = train_small(data, tmp_path / "whole", model=Own(), steps=4, **settings)
    train_small(data, tmp_path / "parts", model=Own(), steps=2, **settings)
    dvdp.train(data, tmp_path / "parts", model=Own(), steps=4, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert len(list((tmp_path / "whole/previews").iterdir())) == 2

    given = {"mask": torch.rand(2, 1, 8, 8), "number": torch.tensor([1, 2])}
    guided = dvdp.Guided(run.model, 2, {"mask": 0.0})
    expected = run.process.sample(guided, (2, 3, 8, 8), seed=0, sampler="ddim", steps=4, **given)
    assert_close(run.sample(2, guidance=2, sampler="ddim", steps=4, **given), expected)
    with pytest.raises(ValueError, match="needs number"):
        run.sample(1)
    with pytest.raises(ValueError, match="cannot take mask"):
        train_small(data, tmp_path / "refused", condition="mask", model=Plain(3, 3, 1))
    with pytest.raises(ValueError, match="cannot be named seed"):
        train_small(data, tmp_path / "refused", condition="seed=number", model=Own())


class Plain(torch.nn.Conv2d):
    def forward(self, u, t):
        return super().forward(u)


@pytest.mark.parametrize("kind", ["ours", "diffusers"])
def test_new_conditioning_starts_without_effect_and_is_exported(kind, tmp_path):
    tiny_diffusers = pytest.importorskip("tiny_diffusers")
    from dvdp.diffusers import export

    model = {"model": tiny_diffusers.tiny_unet(8)} if kind == "diffusers" else {}
    old = train_small(random_images(2), tmp_path / "old", steps=3, lr=0.02, **model)
    given = {"hint": torch.rand(1, 8, 8)} | ({} if model else {"embedding": torch.ones(5)})
    data = [{"image": image, **given} for image in random_images(2)]
    new = train_small(data, tmp_path / "new", pretrained=tmp_path / "old", steps=1, lr=0)
    assert_close(new.sample(2, **given), old.sample(2), atol=1e-4, rtol=0)

    new = dvdp.train(data, tmp_path / "new", steps=4, lr=0.02, resume=True)
    pipeline = export(new, tmp_path / "pipeline")
    again = dvdp.load_run(tmp_path / "pipeline", device="cpu")
    assert torch.equal(again.sample(2, **given), new.sample(2, **given))
    rows = {name: value[None] for name, value in given.items()}
    one, other = (
        pipeline(1, conditioning=c, generator=tiny_diffusers.seeded(), output_type="pt").images
        for c in (rows, rows | {"hint": -rows["hint"]})
    )
    assert not torch.equal(one, other)


@pytest.fixture(scope="module")
def stable_diffusion(tmp_path_factory):
    pipeline = pytest.importorskip("tiny_diffusers").tiny_stable_diffusion()
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("private"))
    return pipeline, folder


def test_stable_diffusion_samples_as_its_pipeline_does(stable_diffusion):
    pipeline, folder = stable_diffusion
    noise, run = torch.randn(2, 4, 8, 8), dvdp.load_run(folder, device="cpu")
    expected = pipeline(
        ["a", "b a"],
        negative_prompt=["b"] * 2,
        guidance_scale=3,
        num_inference_steps=5,
        latents=noise,
        output_type="pt",
    ).images
    options = {"guidance": 3, "sampler": "ddim", "steps": 5, "noise": noise}
    found = run.sample(2, prompt=["a", "b a"], negative_prompt="b", **options)
    assert_close(found / 2 + 0.5, expected, atol=1e-3, rtol=0)


def test_stable_diffusion_is_fine_tuned_on_captions(stable_diffusion, tmp_path):
    _, folder = stable_diffusion
    images = random_images(4, 16, 16, 3)
    data = [{"image": x, "caption": text} for x, text in zip(images, "abab", strict=True)]
    settings = {"size": 16, "steps": 2, "preview_every": 2, "preview_count": 2, "holdout": 1}
    run = train_small(data, tmp_path / "run", pretrained=folder, **settings)
    assert (run.process.noise_schedule, run.shape) == ("scaled_linear", (4, 8, 8))
    expected = run.sample(2, prompt="a", guidance=2)
    assert not torch.equal(expected, run.sample(2, prompt="b", guidance=2))
    for name, weights_only in (("pipeline", False), ("weights", True)):
        run.export(tmp_path / name, weights_only=weights_only)
        again = dvdp.load_run(tmp_path / name, device="cpu")
        assert torch.equal(again.sample(2, prompt="a", guidance=2), expected)
    assert str(tmp_path).encode() not in (tmp_path / "weights").read_bytes()


def test_eval_takes_conditioning_from_a_file(tmp_path, monkeypatch):
    train_small(shades(), tmp_path / "run", steps=1)
    np.save(tmp_path / "rows.npy", np.eye(2))
    with pytest.raises(ValueError, match="the bound takes only classes"):
        dvdp.evaluate(tmp_path / "run", random_images(4), features=None, bound=True)
    seen = {}
    monkeypatch.setattr("dvdp.evaluation.scores.evaluate", lambda **options: seen.update(options))
    assert not main(f"eval {tmp_path}/run real --json --condition {tmp_path}/rows.npy".split())
    assert_close(seen["embedding"], torch.eye(2))


def test_the_papers_latent_preset_runs(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    vq = diffusers.VQModel(block_out_channels=[8] * 3, norm_num_groups=2, **blocks)
    vq.save_pretrained(tmp_path / "vq")
    settings = {"preset": "ffhq256-latent", "steps": 2, "batch_size": 2, "width": 8}
    settings |= {"sample_steps": 3, "preview_every": 0, "tensorboard": False, "device": "cpu"}
    with pytest.raises(ValueError, match="give --vae or --latents"):
        dvdp.train(images := random_images(2, 64, 64, 3), tmp_path / "run", **settings)
    run = dvdp.train(images, tmp_path / "run", vae=tmp_path / "vq", **settings)
    assert (run.shape, run.process.beta_end) == ((3, 16, 16), 0.0195)
    assert run.sample(1).shape == (1, 3, 64, 64)
