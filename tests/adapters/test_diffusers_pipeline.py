import json

import pytest
import torch

pytest.importorskip("diffusers")

from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler
from torch.testing import assert_close

import dvdp
from dvdp.diffusers import DVDPPipeline, DVDPScheduler
from dvdp.runs.diffusers_unet import DiffusersUNet
from graph_stand_in import stand_in
from tiny_diffusers import STATISTICS, denoise, seeded, tiny_unet, tiny_vae

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def run(pipeline, *args, **options):
    options = {"num_inference_steps": 4, "generator": seeded(), "output_type": "pt", **options}
    return pipeline(*args, **options).images


def by_loop(model, shape, **options):
    scheduler, generator = DVDPScheduler(**options), seeded()
    scheduler.set_timesteps(4)
    start = scheduler.start_shape(shape)
    return denoise(scheduler, model, torch.randn(start, generator=generator), generator)


def conditional(**options):
    return DVDPPipeline(tiny_unet(num_class_embeds=3), DVDPScheduler(), **options)


def test_takes_the_final_size():
    pipeline = DVDPPipeline(tiny_unet(16), DVDPScheduler())
    assert [image.size for image in run(pipeline, 2, output_type="pil")] == [(16, 16)] * 2
    assert run(pipeline, height=8, width=24, output_type="np").shape == (1, 8, 24, 3)
    assert len(run(pipeline, generator=[seeded(i) for i in range(3)])) == 3


def test_without_turning_points_it_is_the_stock_pipeline():
    scheduler = DDPMScheduler(timestep_spacing="trailing")
    found, expected = (
        run(kind(tiny_unet(), scheduler), 2, output_type="np")
        for kind in (DVDPPipeline, DDPMPipeline)
    )
    assert_close(found, expected, rtol=0, atol=1e-4)


def test_another_sampler_is_not_silently_replaced():
    with pytest.raises(TypeError, match="cannot run a DDIMScheduler"):
        DVDPPipeline(tiny_unet(), DDIMScheduler())


def test_labels_and_guidance():
    pipeline = conditional(id2label={"0": "rose", "1": "tulip"}, null_label=2)

    def guided(u, t):
        free, labelled = (pipeline.unet(u, t, torch.tensor(y)).sample for y in ([2, 2], [1, 0]))
        return free + 3 * (labelled - free)

    found = run(pipeline, class_labels=["tulip", 0], guidance_scale=3, output_type="latent")
    assert_close(found, by_loop(guided, (2, 3, 16, 16)), rtol=0, atol=1e-3)
    assert torch.equal(run(pipeline, 2), run(pipeline, class_labels=torch.tensor([2, 2])))


def test_latents_are_not_clipped_and_are_decoded():
    unet, vae = tiny_unet(8, channels=4), tiny_vae()
    pipeline = DVDPPipeline(unet, DVDPScheduler(), vae)
    latents = by_loop(unet, (1, 4, 8, 8), clip_sample=False)
    assert latents.abs().max() > 1
    assert_close(run(pipeline, output_type="latent"), latents)
    expected = (vae.decode(latents / 0.5 + 0.3).sample / 2 + 0.5).clamp(0, 1)
    assert_close(run(pipeline, height=16, width=16), expected)


@pytest.mark.parametrize("latent", [False, True])
def test_save_and_load(latent, tmp_path):
    pipeline = DVDPPipeline(
        tiny_unet(8, channels=4 if latent else 3, num_class_embeds=3),
        DVDPScheduler((600,), sampler="dpm++"),
        tiny_vae() if latent else None,
        id2label={0: "rosé", 1: "tulip"},
        null_label=2,
        num_inference_steps=5,
    )
    pipeline.save_pretrained(tmp_path)
    options = {"class_labels": "rosé", "guidance_scale": 2, "num_inference_steps": None}
    loaded = DVDPPipeline.from_pretrained(tmp_path)
    assert torch.equal(run(loaded, **options), run(dvdp.fuse(pipeline), **options))


def test_a_loaded_unet_is_replayed_from_cuda_graphs(tmp_path, monkeypatch):
    conditional(null_label=2).save_pretrained(tmp_path)
    pipeline, options = DVDPPipeline.from_pretrained(tmp_path), {"class_labels": [0, 1]}
    expected, calls, forward = run(pipeline, **options), [], DiffusersUNet.forward
    monkeypatch.setattr(
        DiffusersUNet, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k)
    )
    with stand_in((2, 14)):
        for _ in range(3):
            calls.clear()
            assert_close(run(pipeline, **options), expected, rtol=0, atol=1e-3)
    assert not calls


def test_a_stock_pipeline_refuses_what_ours_saved(tmp_path):
    DVDPPipeline(tiny_unet(16), DVDPScheduler()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="DDPMPipeline starts at"):
        run(DDPMPipeline.from_pretrained(tmp_path))


def test_half_precision_weights():
    images = run(
        DVDPPipeline(tiny_unet(), DVDPScheduler()).to(torch.bfloat16), output_type="latent"
    )
    assert images.dtype == torch.float32
    assert images.abs().max() <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"height": 20}, "multiples of 8, such as 16 or 24"),
        ({"class_labels": None}, "pass class_labels"),
        ({"class_labels": 3}, "unknown class 3"),
        ({"class_labels": "rose"}, "unknown class 'rose'"),
        ({"class_labels": [0, 1], "batch_size": 3}, "2 entries for 3"),
        ({"guidance_scale": 2}, "null_label"),
        ({"guidance_interval": (0, 500)}, "needs a guidance_scale"),
        ({"latents": torch.zeros(1, 3, 8, 8)}, r"\(1, 3, 4, 4\)"),
        ({"num_inference_steps": 2}, "between 3"),
        ({"batch_size": 10**20}, "limited to 65,536"),
        ({"batch_size": 0}, "at least 1"),
        ({"height": 2**20, "width": 2**20}, "GB"),
        ({"output_type": "jpeg"}, "output_type"),
    ],
)
def test_bad_calls_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        run(conditional(), **{"class_labels": 0, **options})


def test_numbers_name_classes_as_in_a_run():
    named, plain = conditional(id2label={0: "1", 1: "2"}, null_label=2), conditional(null_label=2)
    expected = run(plain, class_labels=[1, 0, 2])
    assert torch.equal(run(named, class_labels=[2, "1", None]), expected)
    assert torch.equal(run(named, class_labels=torch.tensor([2])), run(plain, class_labels=1))
    assert torch.equal(run(named), run(plain, class_labels=2))
    with pytest.raises(ValueError, match="unknown class 0; the pipeline has 1, 2"):
        run(named, class_labels=0)
    with pytest.raises(ValueError, match="guidance needs class_labels"):
        run(named, guidance_scale=2)
    with pytest.raises(ValueError, match="±1000"):
        run(named, class_labels=1, guidance_scale=1e40)


def test_the_vaes_statistics_are_honoured_unless_it_was_stored_without_them(tmp_path):
    pipeline = DVDPPipeline(tiny_unet(8, channels=4), DVDPScheduler(), tiny_vae(**STATISTICS))
    mean, std = (torch.tensor(STATISTICS[f"latents_{x}"]).view(4, 1, 1) for x in ("mean", "std"))
    latents = run(pipeline, output_type="latent")
    scaled, unscaled = (
        (pipeline.vae.decode(z).sample / 2 + 0.5).clamp(0, 1)
        for z in (latents * std / 0.5 + mean, latents / 0.5)
    )
    assert_close(run(pipeline), scaled)
    pipeline.save_pretrained(tmp_path)
    assert_close(run(DVDPPipeline.from_pretrained(tmp_path)), scaled)

    config = json.loads((path := tmp_path / "vae/config.json").read_text())
    del config["_dvdp_scaling"]  # as 0.3.0 wrote it
    path.write_text(json.dumps(config))
    DVDPPipeline.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert_close(run(DVDPPipeline.from_pretrained(folder)), unscaled)


def test_a_vae_that_overflows_in_half_precision_is_upcast():
    vae = tiny_vae()
    vae.decoder.conv_in.weight.mul_(1e5)
    pipeline = DVDPPipeline(tiny_unet(8, channels=4), DVDPScheduler(), vae.half().float())
    expected = run(pipeline)
    vae.half()
    assert torch.equal(run(pipeline), expected)
    assert vae.dtype == torch.float16
    vae.register_to_config(force_upcast=False)
    assert run(pipeline).isnan().any()


def test_a_scheduler_of_another_process_is_refused(tmp_path):
    DVDPPipeline(tiny_unet(), DVDPScheduler((500,))).save_pretrained(tmp_path)
    pipeline = DVDPPipeline.from_pretrained(tmp_path)
    pipeline.scheduler = DVDPScheduler.from_config(pipeline.scheduler.config, sampler="ddim")
    assert len(run(pipeline)) == 1
    pipeline.scheduler = DVDPScheduler(sampler="ddim")
    with pytest.raises(ValueError, match=r"trained with Process\(turning_points=\(500,\)"):
        run(pipeline)


def test_a_unet_that_learnt_latents_is_not_clipped(tmp_path):
    unet = tiny_unet()
    with torch.enable_grad():
        dvdp.Process().loss(unet, torch.randn(1, 3, 16, 16))
    pipeline = DVDPPipeline(unet, DVDPScheduler())
    latents = run(pipeline, output_type="latent")
    assert latents.abs().max() > 1
    pipeline.save_pretrained(tmp_path)
    assert run(DVDPPipeline.from_pretrained(tmp_path), output_type="latent").abs().max() > 1


def test_fields_that_a_ddpm_scheduler_only_carries_do_not_count():
    carrier = DDPMScheduler.from_config(DDIMScheduler(set_alpha_to_one=False).config)
    assert torch.equal(*(run(DVDPPipeline(tiny_unet(), s)) for s in (carrier, DDPMScheduler())))
