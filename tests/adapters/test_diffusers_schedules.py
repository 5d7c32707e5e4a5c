"""The scheduler with other schedules: beside diffusers' own, and in its stock pipelines."""

import json

import pytest
import torch

pytest.importorskip("diffusers")

import diffusers
from diffusers import DDIMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler
from torch.testing import assert_close

from dvdp import Process
from dvdp.diffusers import DVDPPipeline, DVDPScheduler
from dvdp.runs.diffusers_configs import process_settings, scheduler_config
from gaussian import SCHEDULES, SIDE, exact_denoiser, image_covariance, wavy_model
from tiny_diffusers import seeded, tiny_stable_diffusion, tiny_vae

STABLE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
STABLE |= {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
V, TRAILING = {"prediction_type": "v_prediction"}, {"timestep_spacing": "trailing"}
STOCK = {
    "default": (DDIMScheduler, {}),
    "trailing": (DDIMScheduler, TRAILING | {"clip_sample": False}),
    "stable": (DDIMScheduler, STABLE),
    "zero_snr": (DDIMScheduler, STABLE | V | TRAILING | {"rescale_betas_zero_snr": True}),
    "cosine": (
        DDIMScheduler,
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "sample"}
        | {"timestep_spacing": "linspace"},
    ),
    "table": (DDIMScheduler, V | {"trained_betas": SCHEDULES["table"]["noise_schedule"]}),
    "flow": (FlowMatchEulerDiscreteScheduler, {}),
    "shifted": (FlowMatchEulerDiscreteScheduler, {"shift": 3.0}),
    "edm": (EDMEulerScheduler, {}),
    "edm_v": (EDMEulerScheduler, V | {"sigma_max": 120.0, "sigma_data": 1.0, "rho": 5.0}),
}
each_stock = pytest.mark.parametrize("name", STOCK)


def pair_of(name):
    kind, options = STOCK[name]
    theirs = kind(**options)
    return DVDPScheduler.from_config(theirs.config, sampler="ddim"), theirs


def trajectory(scheduler, model, noise, steps, **options):
    scheduler.set_timesteps(steps, **options)
    sample, outputs = noise * getattr(scheduler, "init_noise_sigma", 1), []
    scale = getattr(scheduler, "scale_model_input", lambda sample, t: sample)
    for t in scheduler.timesteps:
        outputs.append(scheduler.step(model(scale(sample, t), t.expand(len(sample))), t, sample))
        sample = outputs[-1].prev_sample
    return outputs


@pytest.mark.parametrize("steps", [1, 7, 16, 32, 50])
@each_stock
def test_ddim_steps_as_diffusers_do_in_their_own_loops(name, steps):
    ours, theirs = pair_of(name)
    model = exact_denoiser(ours.process, 4 * image_covariance())
    noise = torch.randn(2, 1, SIDE, SIDE, generator=seeded())
    runs = (trajectory(scheduler, model, noise, steps) for scheduler in (ours, theirs))
    for found, expected in zip(*runs, strict=True):
        for key in expected:  # diffusers keeps its tables in float32.
            assert_close(found[key], expected[key], rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("name", ["trailing", "stable", "cosine", "shifted", "edm"])
def test_the_timesteps_are_diffusers_at_every_step_count(name):
    ours, theirs = pair_of(name)
    for steps in [*range(1, 35), 48, 61, 64, 333]:
        ours.set_timesteps(steps)
        theirs.set_timesteps(steps)
        assert_close(ours.timesteps, theirs.timesteps[:steps], rtol=1e-5, atol=1e-5)


def test_a_flow_takes_sigmas_and_noises_as_diffusers_does():
    schedulers, noise = pair_of("shifted"), torch.randn(2, 1, 4, 4, generator=seeded())
    sigmas = [1, 0.6125, 0.25]
    assert_close(
        *(trajectory(s, wavy_model, noise, None, sigmas=sigmas)[-1][0] for s in schedulers)
    )
    assert_close(*(s.scale_noise(noise.flip(0), s.timesteps[1:], noise) for s in schedulers))


def test_edm_noises_as_diffusers_does_and_needs_its_scaling():
    (ours, theirs), noise = pair_of("edm"), torch.randn(2, 1, 4, 4, generator=seeded())
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(7)
    assert_close(*(s.add_noise(noise.flip(0), noise, s.timesteps[2:4]) for s in (ours, theirs)))
    with pytest.raises(ValueError, match="scale_model_input"):
        ours.step(noise, ours.timesteps[0], noise)


@pytest.mark.parametrize("name", ["default", "stable", "zero_snr", "cosine", "table"])
def test_alphas_cumprod_is_diffusers_and_a_config_goes_back(name):
    ours, theirs = pair_of(name)
    assert_close(ours.alphas_cumprod, theirs.alphas_cumprod, rtol=1e-4, atol=1e-7)
    assert_close(DDIMScheduler.from_config(ours.config).alphas_cumprod, theirs.alphas_cumprod)
    with pytest.raises(NotImplementedError, match="needs DVDPScheduler"):
        DDIMScheduler.from_config(ours.with_options(turning_points=(500,)).config)


@each_stock
def test_a_saved_config_gives_the_same_process(name, tmp_path):
    ours, theirs = pair_of(name)
    for scheduler in (theirs, ours):
        scheduler.save_pretrained(tmp_path)
        config = json.loads((tmp_path / "scheduler_config.json").read_text())
        assert Process(**process_settings(config)) == ours.process
        assert DVDPScheduler.from_pretrained(tmp_path).process == ours.process


@pytest.mark.parametrize("prediction", [None, "eps"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_with_turning_points_it_samples_as_the_process_does(name, prediction):
    process = Process((450, 700), prediction, **SCHEDULES[name])
    scheduler = DVDPScheduler(**scheduler_config(process), sampler="dpm++", clip_sample=False)
    model = exact_denoiser(process, image_covariance(), mean=0.2)
    noise = torch.randn(2, 1, SIDE, SIDE, generator=seeded(), dtype=torch.float64)
    expected = process.sample(model, noise.shape, sampler="dpm++", steps=9, noise=noise, clip=False)
    found = trajectory(scheduler, model, noise, 9)[-1].prev_sample
    assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["cosine", "flow", "edm"])
def test_pred_original_sample_is_the_image_averaged_down(name):
    process = Process((450, 700), **SCHEDULES[name])
    scheduler = DVDPScheduler(**scheduler_config(process), sampler="ddim")
    image = torch.rand(2, 1, SIDE, SIDE, generator=seeded(), dtype=torch.float64)
    noise = torch.randn_like(image)
    scheduler.set_timesteps(7)
    for t in scheduler.timesteps:
        noisy, target = scheduler.add_noise(image, noise, t), scheduler.get_target(image, noise, t)
        assert scheduler.scale_model_input(noisy, t).shape == noisy.shape
        found = scheduler.step(target, t, noisy).pred_original_sample
        expected = torch.nn.functional.adaptive_avg_pool2d(image, noisy.shape[-1])
        assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_config_that_0_4_0_stored_keeps_its_steps():
    config = {**DVDPScheduler((), sampler="ddim").config, "dvdp_format": 1}
    del config["like_diffusers"]
    scheduler = DVDPScheduler.from_config(DVDPScheduler.from_config(config).config)
    noise = torch.randn(2, 1, 4, 4, generator=seeded())
    expected = Process(()).sample(wavy_model, noise.shape, sampler="ddim", steps=16, noise=noise)
    assert torch.equal(trajectory(scheduler, wavy_model, noise, 16)[-1].prev_sample, expected)


@pytest.fixture(scope="module")
def parts():
    pytest.importorskip("transformers")
    unet = tiny_stable_diffusion().unet.eval()
    return unet, tiny_vae(shift_factor=None), torch.randn(2, 3, 8), torch.randn(2, 3, 8)


def stable_diffusion(parts, scheduler, kind="StableDiffusionPipeline", **options):
    unet, vae, text, negative = parts
    pipeline = getattr(diffusers, kind)(vae, None, None, unet, scheduler, None, None, None, False)
    options = {"num_inference_steps": 4, "generator": seeded(), "output_type": "pt"} | options
    return pipeline(prompt_embeds=text, negative_prompt_embeds=negative, **options).images


def turning(**options):
    config = diffusers.PNDMScheduler(steps_offset=1, beta_schedule="scaled_linear").config
    return DVDPScheduler.from_config(config, turning_points=(500,), sampler="dpm++", **options)


def test_stable_diffusion_ends_at_the_size_that_was_asked_for(parts):
    scheduler = turning()
    scheduler.add_noise(*torch.zeros(2, 1, 4, 16, 16), 5)  # trained at twice the first size
    for height, width in ((16, 16), (32, 16), (8, 8)):
        images = stable_diffusion(parts, scheduler, height=height, width=width)
        assert images.shape == (2, 3, height, width)
    with pytest.raises(ValueError, match="would not end at"):
        stable_diffusion(parts, turning(sample_size=16), height=16, width=16)
    for strength in (0.5, 1):
        options = {"image": torch.rand(2, 3, 16, 16), "strength": strength}
        images = stable_diffusion(parts, scheduler, "StableDiffusionImg2ImgPipeline", **options)
        assert images.shape == (2, 3, 16, 16)
    scheduler.start_shape((1, 4, 16, 16))
    with pytest.raises(ValueError, match="start_shape returned"):
        stable_diffusion(parts, scheduler, height=16, width=16)
    fresh = scheduler.with_options()
    assert stable_diffusion(parts, fresh, height=16, width=16).shape == (2, 3, 16, 16)


def test_stable_diffusion_gives_the_images_of_our_pipeline_and_of_ddim(parts):
    (unet, vae, text, negative), latents = parts, torch.randn(2, 4, 8, 8, generator=seeded())
    expected = DVDPPipeline(unet, turning(), vae)(
        conditioning={"encoder_hidden_states": text},
        unconditional={"encoder_hidden_states": negative},
        guidance_scale=7.5,
        num_inference_steps=4,
        latents=latents,
        output_type="pt",
    ).images
    assert_close(stable_diffusion(parts, turning(), latents=latents), expected, rtol=0, atol=1e-4)
    found, expected = (stable_diffusion(parts, s, eta=0.5) for s in pair_of("stable"))
    assert_close(found, expected, rtol=0, atol=1e-4)
