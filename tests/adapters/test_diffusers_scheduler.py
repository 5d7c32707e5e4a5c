import inspect
import json

import pytest
import torch

pytest.importorskip("diffusers")

import diffusers
from diffusers import (
    DDIMPipeline,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
)
from torch.testing import assert_close

from dvdp import SAMPLERS, Process
from dvdp.diffusers import DVDPPipeline, DVDPScheduler
from gaussian import SIDE, band_projections, exact_denoiser, image_covariance, wavy_model
from tiny_diffusers import denoise, seeded, tiny_unet


def noise(count=4, side=SIDE, seed=1):
    return torch.randn(count, 1, side, side, generator=seeded(seed))


def planned(scheduler, steps):
    scheduler.set_timesteps(steps)
    if isinstance(scheduler, DVDPScheduler):
        scheduler.start_shape((1, 1, SIDE, SIDE))
    return scheduler


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(
    ("kind", "config", "ours", "step_options"),
    [
        (DDPMScheduler, {}, {}, {}),
        (DDPMScheduler, {"timestep_spacing": "trailing"}, {}, {}),
        (DDPMScheduler, {"timestep_spacing": "linspace"}, {}, {}),
        (DDPMScheduler, {"variance_type": "fixed_large"}, {}, {}),
        (DDIMScheduler, {"set_alpha_to_one": False}, {"sampler": "ddim"}, {"eta": 0.3}),
        (DDIMScheduler, {}, {"sampler": "ddim"}, {"use_clipped_model_output": True}),
        (
            DDIMScheduler,
            {"timestep_spacing": "trailing"},
            {"sampler": "ddim", "eta": 0.6},
            {"use_clipped_model_output": True, "eta": 0.6},
        ),
    ],
)
def test_without_turning_points_steps_equal_diffusers(
    kind, config, ours, step_options, prediction_type, clip
):
    theirs = kind(prediction_type=prediction_type, clip_sample=clip, **config)
    scheduler = DVDPScheduler.from_config(theirs.config, **ours)
    model = exact_denoiser(scheduler.process, 9 * image_covariance())
    assert torch.equal(planned(scheduler, 20).timesteps, planned(theirs, 20).timesteps)
    expected = denoise(theirs, model, noise(), seeded(), **step_options)
    # diffusers keeps its tables in float32.
    found = denoise(scheduler, model, noise(), seeded(), **step_options)
    assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("sampler", "algorithm"), [("dpm++", "dpmsolver++"), ("dpm++sde", "sde-dpmsolver++")]
)
def test_without_turning_points_solvers_equal_diffusers(sampler, algorithm):
    theirs = DPMSolverMultistepScheduler(algorithm_type=algorithm, timestep_spacing="trailing")
    scheduler = DVDPScheduler((), sampler=sampler, clip_sample=False)
    model = exact_denoiser(scheduler.process, image_covariance())
    found, expected = (
        denoise(planned(s, 20), model, noise(), seeded()) for s in (scheduler, theirs)
    )
    assert_close(found, expected, rtol=0, atol=1e-4)


def test_explicit_timesteps():
    theirs, scheduler = planned(DDPMScheduler(), 10), DVDPScheduler(())
    scheduler.set_timesteps(timesteps=theirs.timesteps)
    found, expected = (denoise(s, wavy_model, noise(), seeded()) for s in (scheduler, theirs))
    assert_close(found, expected, rtol=0, atol=1e-4)


def test_without_turning_points_training_pairs_equal_diffusers():
    arguments = noise(), noise(seed=2), torch.tensor([0, 10, 500, 999])
    for method in ("add_noise", "get_velocity"):
        found, expected = (
            getattr(s, method)(*arguments) for s in (DVDPScheduler(()), DDPMScheduler())
        )
        assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("prediction_type", "prediction"), [("epsilon", "eps"), ("v_prediction", "v")]
)
def test_training_pairs_give_the_loss_of_the_process(prediction_type, prediction):
    scheduler, generator, sides = DVDPScheduler(prediction_type=prediction_type), seeded(), set()
    for _ in range(10):
        timesteps = scheduler.draw_timesteps(4, generator)
        arguments = noise(), noise(seed=2), timesteps
        noisy, target = scheduler.add_noise(*arguments), scheduler.get_target(*arguments)
        loss = Process(prediction=prediction).loss(
            wavy_model, noise(), t=timesteps + 1, noise=noise(seed=2)
        )
        assert_close((wavy_model(noisy, timesteps) - target).square().mean(), loss)
        sides.add(noisy.shape[-1])
    assert sides == {2, 4, 8}


def test_solver_with_turning_points_returns_the_covariance_in_every_band():
    scheduler = DVDPScheduler(sampler="dpm++sde", grid="quadratic", clip_sample=False)
    covariance = image_covariance()
    model = exact_denoiser(scheduler.process, covariance)
    images = denoise(planned(scheduler, 80), model, noise(6000, 2), seeded())
    found = images.flatten(1).double().T.cov()
    for band in band_projections():
        assert_close((band @ found).trace(), (band @ covariance).trace(), rtol=0.04, atol=0)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_list_of_generators_seeds_each_image(sampler):
    scheduler = planned(DVDPScheduler(sampler=sampler), 9)
    model, start = exact_denoiser(scheduler.process, image_covariance()), noise(3, 2)
    batch = denoise(scheduler, model, start, [seeded(i) for i in range(3)])
    alone = denoise(scheduler, model, start[1:2], seeded(1))
    assert batch.shape == (3, 1, SIDE, SIDE)
    assert_close(batch[1:2], alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_abandoned_run_leaves_nothing_behind(sampler, replan):
    used, fresh = (planned(DVDPScheduler(sampler=sampler), 10) for _ in range(2))
    assert denoise(used, wavy_model, noise(4, 2), timesteps=used.timesteps[:5]).shape[-1] == 4
    if replan:
        used.set_timesteps(10)
    assert torch.equal(*(denoise(s, wavy_model, noise(3, 2), seeded()) for s in (used, fresh)))


def test_a_solver_that_starts_part_way_opens_at_first_order():
    solver, ddim = (planned(DVDPScheduler(sampler=name), 10) for name in ("dpm++", "ddim"))
    solver.step(noise(4, 4), 599, noise(4, 4))
    found, expected = (
        s.step(noise(), 199, noise(seed=2), return_dict=False) for s in (solver, ddim)
    )
    assert_close(found, expected)


def test_save_and_load(tmp_path):
    scheduler = DVDPScheduler((200, 500), "v_prediction", "cosine", 0.05, False, "ddim", 0.5)
    scheduler.save_pretrained(tmp_path)
    for loaded in (
        DVDPScheduler.from_pretrained(tmp_path),
        DVDPScheduler.from_config(scheduler.config),
    ):
        assert loaded.process == Process((200, 500), "v", "cosine", 0.05, False)
        results = (
            denoise(planned(s, 5), wavy_model, noise(2, 2), seeded()) for s in (loaded, scheduler)
        )
        assert torch.equal(*results)

    path = tmp_path / "scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dvdp_format": 3}))
    with pytest.raises(ValueError, match="dvdp_format"):
        DVDPScheduler.from_pretrained(tmp_path)


def test_another_schedulers_config_has_no_turning_points_unless_given():
    config = DDPMScheduler().config
    assert DVDPScheduler.from_config(config).process.stages == 1
    assert DVDPScheduler.from_config(config, turning_points=(600,)).process.stages == 2
    assert DVDPScheduler.from_config(DVDPScheduler().config).process.stages == 3


@pytest.mark.parametrize(
    "setting",
    [
        {"beta_schedule": "sigmoid"},
        {"num_train_timesteps": 500},
        {"thresholding": True},
        {"variance_type": "learned_range"},
        {"prediction_type": "score"},
    ],
)
def test_a_config_of_another_process_is_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        DVDPScheduler.from_config(DDPMScheduler(**setting).config)


def test_bad_calls_name_the_cause():
    scheduler = planned(DVDPScheduler(), 10)
    with pytest.raises(ValueError, match="spans the stages"):
        scheduler.add_noise(noise(2), noise(2), torch.tensor([10, 900]))
    with pytest.raises(ValueError, match="timestep 5 is not among"):
        scheduler.step(noise(), 5, noise())
    with pytest.raises(ValueError, match="2 generators for 4"):
        scheduler.step(noise(), 99, noise(), [seeded(), seeded()])
    with pytest.raises(ValueError, match="must be 'trailing'"):
        DVDPScheduler(timestep_spacing="leading")
    with pytest.raises(ValueError, match="not both"):
        scheduler.set_timesteps(5, timesteps=[999, 599, 299])


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_stock_ddpm_pipeline(sampler, tmp_path):
    scheduler = DVDPScheduler(sampler=sampler, sample_size=16)
    DDPMPipeline(tiny_unet(sample_size=4), scheduler).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["scheduler"] == ["dvdp.diffusers", "DVDPScheduler"]
    found, expected = (
        pipeline(2, generator=seeded(), num_inference_steps=6, output_type="np").images
        for pipeline in (
            DDPMPipeline.from_pretrained(tmp_path),
            DVDPPipeline(tiny_unet(), scheduler),
        )
    )
    assert found.shape == (2, 16, 16, 3)
    assert_close(found, expected)


def test_stock_pipelines_that_would_go_wrong_raise():
    with pytest.raises(ValueError, match=r"start from noise of size \(4, 4\)"):
        DDPMPipeline(tiny_unet(16), DVDPScheduler(sample_size=16))(num_inference_steps=3)
    with pytest.raises(NotImplementedError, match="needs DVDPScheduler"):
        DDIMPipeline(tiny_unet(4), DVDPScheduler())
    assert isinstance(DDIMPipeline(tiny_unet(), DVDPScheduler(())).scheduler, DDIMScheduler)


def test_a_half_precision_sample_stays_so():
    scheduler = planned(DVDPScheduler(sampler="dpm++sde"), 10)
    images = denoise(scheduler, wavy_model, noise(2, 2).bfloat16(), seeded())
    assert images.dtype == torch.bfloat16
    assert images.abs().max() <= 1


@pytest.mark.gpu
def test_cpu_generators_give_the_cpu_images_on_a_gpu():
    scheduler = planned(DVDPScheduler(prediction_type="v_prediction", sampler="dpm++sde"), 10)

    def images(device):
        scheduler.set_timesteps(10, device)
        return denoise(scheduler, wavy_model, noise(2, 2).to(device), [seeded(0), seeded(1)]).cpu()

    assert_close(images("cuda"), images("cpu"), rtol=0, atol=1e-3)


@pytest.mark.network
@pytest.mark.parametrize(("kind", "sampler"), [(DDPMScheduler, "ddpm"), (DDIMScheduler, "ddim")])
def test_pretrained_cifar10_gives_diffusers_images(kind, sampler):
    pipeline = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    theirs = kind.from_config(pipeline.scheduler.config)
    pipeline.scheduler = DVDPScheduler.from_config(pipeline.scheduler.config, sampler=sampler)
    found = pipeline(generator=seeded(), num_inference_steps=10, output_type="pt").images
    generator = seeded()
    with torch.no_grad():
        start = torch.randn(1, 3, 32, 32, generator=generator)
        expected = denoise(planned(theirs, 10), pipeline.unet, start, generator)
    assert expected.std() > 0.1
    assert_close(found, expected / 2 + 0.5, rtol=0, atol=0.1 / 255)


@pytest.mark.parametrize("sampler", ["ddpm", "dpm++"])
def test_a_loop_cannot_end_at_a_size_that_nobody_chose(sampler):
    scheduler, options = DVDPScheduler(sampler=sampler), {"num_inference_steps": 3}
    with pytest.raises(ValueError, match=r"\(16, 16\) would grow to \(64, 64\)"):
        DDPMPipeline(tiny_unet(16), scheduler)(**options)
    scheduler.add_noise(*torch.zeros(2, 1, 3, 16, 16), 5)
    assert DDPMPipeline(tiny_unet(4), scheduler)(**options).images[0].size == (16, 16)
    with pytest.raises(ValueError, match="would grow"):
        DDPMPipeline(tiny_unet(16), scheduler)(**options)


def test_clipping_follows_the_training_data_unless_it_is_set(tmp_path):
    unset, chosen = DVDPScheduler(), DVDPScheduler(clip_sample=True)
    assert unset.config.clip_sample is True
    for scheduler in (unset, chosen):
        scheduler.add_noise(noise(), noise(), 5)
    peaks = [denoise(planned(s, 5), wavy_model, noise(4, 2)).abs().max() for s in (unset, chosen)]
    assert peaks[0] > peaks[1] == 1
    unset.save_pretrained(tmp_path)
    assert DVDPScheduler.from_pretrained(tmp_path).config.clip_sample is False

    changed = DVDPScheduler()
    changed.register_to_config(clip_sample=False)  # as Stable Diffusion's pipeline does
    assert denoise(planned(changed, 5), wavy_model, noise(4, 2)).abs().max() > 1


@pytest.mark.parametrize("name", ["ScoreSdeVe", "IPNDM", "CMStochasticIterative"])
def test_another_kind_of_noise_schedule_is_refused(name, tmp_path):
    theirs = getattr(diffusers, f"{name}Scheduler")()
    with pytest.raises(ValueError, match="no beta_schedule"):
        DVDPScheduler.from_config(theirs.config, sampler="ddim")
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no beta_schedule"):
        DVDPScheduler.from_pretrained(tmp_path)


OTHER_VALUES = {
    "beta_schedule": "scaled_linear",
    "trained_betas": torch.linspace(1e-4, 0.01, 1000).numpy(),
    "prediction_type": "v_prediction",
    "timestep_spacing": "trailing",
    "variance_type": "fixed_large",
    "steps_offset": 1,
    "algorithm_type": "sde-dpmsolver++",
    "solver_type": "heun",
    "final_sigmas_type": "sigma_min",
    "lambda_min_clipped": -2.0,
}


@pytest.mark.parametrize("kind", [DDPMScheduler, DDIMScheduler, DPMSolverMultistepScheduler])
def test_each_field_of_a_config_is_honoured_or_refused(kind):
    sampler = {"sampler": "ddim"} if kind is DDIMScheduler else {}
    honoured = set()
    for name, parameter in inspect.signature(kind).parameters.items():
        value = parameter.default
        if name in OTHER_VALUES or isinstance(value, str):
            value = OTHER_VALUES.get(name, value)
        else:
            value = (not value) if isinstance(value, bool) else type(value)(value / 2)
        # ε says nothing of the image in pure noise.
        v = {"prediction_type": "v_prediction"} if name == "rescale_betas_zero_snr" else {}
        if v and kind is DPMSolverMultistepScheduler:
            continue  # It ends at an SNR of 2⁻²⁴, and not at 0.
        theirs = kind(**{name: value}, **v)
        try:
            ours = DVDPScheduler.from_config(theirs.config, **sampler)
        except ValueError:
            continue
        model = exact_denoiser(ours.process, 4 * image_covariance())
        expected = denoise(planned(theirs, 10), model, noise(), seeded())
        found = denoise(planned(ours, 10), model, noise(), seeded())
        assert_close(found, expected, rtol=0, atol=1e-4, msg=lambda text, n=name: f"{n}: {text}")
        honoured.add(name)
    assert {"prediction_type", "timestep_spacing", "steps_offset", "beta_end"} <= honoured


def test_an_unknown_field_is_refused_and_a_known_one_can_be_overridden():
    with pytest.raises(ValueError, match="snr_shift_scale"):
        DVDPScheduler.from_config({**DDPMScheduler().config, "snr_shift_scale": 3.0})
    with pytest.raises(ValueError, match="turning_point="):
        DVDPScheduler.from_config(DDPMScheduler().config, turning_point=(500,))
    config = diffusers.UniPCMultistepScheduler(use_karras_sigmas=True).config
    with pytest.raises(ValueError, match="use_karras_sigmas"):
        DVDPScheduler.from_config(config, sampler="ddim")
    with pytest.raises(ValueError, match="sampler="):
        DVDPScheduler.from_config(config, use_karras_sigmas=False)
    ours = DVDPScheduler.from_config(config, sampler="ddim", use_karras_sigmas=False)
    assert (ours.config.sampler, ours.config.clip_sample) == ("ddim", False)
