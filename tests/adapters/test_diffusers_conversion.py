import pytest
import torch

pytest.importorskip("diffusers")

from diffusers import DDPMPipeline
from torch import nn
from torch.testing import assert_close

import dvdp
from dvdp.cli import main
from dvdp.diffusers import DVDPPipeline, DVDPScheduler, export
from small_runs import contents, random_images, train_small, write_classes
from tiny_diffusers import denoise, seeded, tiny_unet, tiny_vae

SETTINGS = {"steps": 3, "lr": 0.02, "prediction": "v", "sampler": "dpm++sde", "lambda_min": 0.05}


@pytest.mark.parametrize("kind", ["ours", "diffusers", "latent"])
def test_an_exported_run_samples_as_the_run_does(kind, tmp_path):
    settings = {"conditional": True, **SETTINGS}
    if kind == "diffusers":
        settings["model"] = tiny_unet(32, num_class_embeds=3)
    if kind == "latent":
        tiny_vae().save_pretrained(tmp_path / "vae")
        settings |= {"vae": str(tmp_path / "vae"), "size": 16}
    train_small(write_classes(tmp_path / "data"), tmp_path / "run", **settings)
    assert not main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "pipeline")])

    pipeline = DVDPPipeline.from_pretrained(tmp_path / "pipeline")
    found = pipeline(
        class_labels=["dog", "cat"], guidance_scale=2, generator=seeded(), output_type="pt"
    )

    run, generator = dvdp.load_run(tmp_path / "run", device="cpu"), seeded()
    scheduler = DVDPScheduler(
        [500],
        "v_prediction",
        attenuation="linear",
        lambda_min=0.05,
        sampler="dpm++sde",
        clip_sample=kind != "latent",
        sample_size=8,
    )
    scheduler.set_timesteps(4)
    start = torch.randn(2, run.shape[0], 4, 4, generator=generator)
    guided = dvdp.Guided(run.model, 2)
    with torch.no_grad():
        expected = denoise(
            scheduler, lambda u, t: guided(u, t, torch.tensor([1, 0])), start, generator
        )
        assert guided(start, torch.tensor([9, 9]), torch.tensor([1, 0])).std() > 1e-3
    expected = run.vae.decode(expected) if run.vae else expected
    assert_close(found.images, expected / 2 + 0.5, rtol=0, atol=1e-4)


def test_export_overwrites_nothing(tmp_path):
    run = train_small(random_images(4), tmp_path / "run", steps=1)
    (tmp_path / "empty").mkdir()
    assert len(export(run, tmp_path / "empty")(2).images) == 2
    assert len({path.stat().st_mode for path in contents(tmp_path / "empty")}) == 1
    before = contents(tmp_path)
    for taken in ("run", "empty", "empty/model_index.json"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            export(run, tmp_path / taken)
    assert contents(tmp_path) == before


class Own(nn.Conv2d):
    def forward(self, u, t):
        return super().forward(u)


def test_a_network_of_ones_own_is_refused(tmp_path):
    run = train_small(random_images(4), tmp_path / "run", steps=1, model=Own(3, 3, 1))
    with pytest.raises(TypeError, match="Own"):
        export(run, tmp_path / "pipeline")
    assert not (tmp_path / "pipeline").exists()


def test_the_wrapped_unet_serves_hooks_and_stock_pipelines(tmp_path):
    run = train_small(random_images(4), tmp_path / "run", **SETTINGS)
    pipeline, calls = export(run, tmp_path / "pipeline"), []
    options = {"num_inference_steps": 4, "output_type": "np"}
    expected = pipeline(generator=seeded(), **options).images
    pipeline.unet.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(pipeline(generator=seeded(), **options).images, expected)
    assert len(calls) == 4

    pipeline.unet.register_to_config(sample_size=4)
    stock = DDPMPipeline(pipeline.unet, pipeline.scheduler)
    assert_close(stock(generator=seeded(), **options).images, expected)
