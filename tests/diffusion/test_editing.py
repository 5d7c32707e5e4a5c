"""Editing with Gaussian images, whose conditional distributions are known."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dvdp
from dvdp import Process
from gaussian import SCHEDULES, SIDE, down_matrix, exact_denoiser, image_covariance, wavy_model
from graph_stand_in import stand_in
from unets import random_unet

COVARIANCE, COUNT = image_covariance(), 1000
PROCESSES = {
    "plain": Process(()),
    "ddpm": Process((300, 600)),
    "flow": Process((450, 700), **SCHEDULES["flow"]),
    "edm": Process((450, 700), **SCHEDULES["edm"]),
    "zero_snr": Process((450,), "x0", **SCHEDULES["zero_snr"]),
}
MASKS = {name: torch.zeros(SIDE, SIDE, dtype=torch.bool) for name in ("half", "box")}
MASKS["half"][:, 4:] = MASKS["box"][1:6, 3:] = True
MASKS["scattered"] = torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(0)) < 0.6
each_process = pytest.mark.parametrize("name", PROCESSES)


def gaussian_images(count):
    noise = torch.randn(count, SIDE**2, generator=torch.Generator().manual_seed(0)).double()
    return (noise @ torch.linalg.cholesky(COVARIANCE).T).view(count, 1, SIDE, SIDE)


@cache
def denoiser(name):
    return exact_denoiser(PROCESSES[name], COVARIANCE)


def errors(results, images, known):
    """Against Gaussian conditioning on `known @ image`, each relative to that one's spread.

    The first is of the mean, as a function of the images. The second is of the covariance.
    Both include the error of estimating them, which for the first is about 0.2 with 1000 images.
    """
    gain = COVARIANCE @ known.T @ torch.linalg.inv(known @ COVARIANCE @ known.T)
    spread, seen = COVARIANCE - gain @ known @ COVARIANCE, images.flatten(1) @ known.T
    found = torch.linalg.lstsq(seen, results.flatten(1)).solution
    rest = (results.flatten(1) - seen @ found).T.cov()
    mean = (seen @ (found - gain.T)).square().sum(1).mean() / spread.trace()
    return float(mean.sqrt()), float((rest - spread).norm() / spread.norm())


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        *((name, "box") for name in PROCESSES),
        *((name, mask) for name in ("plain", "ddpm") for mask in ("half", "scattered")),
    ],
)
def test_inpainting_is_gaussian_conditioning(name, mask):
    images, mask = gaussian_images(COUNT), MASKS[mask]
    hidden = images.masked_fill(mask, torch.nan)
    results = PROCESSES[name].edit(denoiser(name), hidden, mask=mask, seed=0, clip=False)
    assert torch.equal(results[..., ~mask], images[..., ~mask])
    mean, covariance = errors(results, images, torch.eye(SIDE**2).double()[~mask.flatten()])
    assert mean < 0.35
    assert covariance < 0.3


@pytest.mark.parametrize("levels", [1, 2])
@each_process
def test_upscaling_is_gaussian_conditioning(name, levels):
    images = gaussian_images(4 * COUNT)
    small = avg_pool2d(images, 2**levels)
    results = PROCESSES[name].upscale(denoiser(name), small, levels, seed=0, clip=False)
    assert_close(avg_pool2d(results, 2**levels), small)
    mean, covariance = errors(results, images, down_matrix(SIDE, levels))
    assert mean < 0.15
    assert covariance < 0.25


@pytest.mark.parametrize(("strength", "side"), [(0.1, 8), (0.3, 8), (0.301, 4), (0.8, 2), (1, 2)])
def test_an_edit_starts_in_its_stage_and_keeps_the_distribution(strength, side):
    images, states = gaussian_images(COUNT), []
    options = {"seed": 0, "clip": False, "grid": "quadratic", "callback": states.append}
    results = Process().edit(denoiser("ddpm"), images, strength=strength, **options)
    assert states[0].u.shape[-1] == side
    assert results.var() == pytest.approx(0.25, rel=0.1)
    # What an image and its edit share is what its noisy copy tells of it.
    t = round(1000 * strength)
    u, _ = Process().diffuse(images, t)
    told = u.flatten(1) @ torch.linalg.lstsq(u.flatten(1), images.flatten(1)).solution
    assert (results * images).mean() == pytest.approx(told.square().mean().item(), abs=0.012)


@each_process
def test_inversion_gives_white_noise_that_gives_the_images_back(name):
    process, images, options = PROCESSES[name], gaussian_images(200), {"clip": False}
    options["grid"] = "uniform" if name == "edm" else "quadratic"

    def sample(noise):
        return process.sample(denoiser(name), images.shape, noise=noise, sampler="ddim", **options)

    noise = process.invert(denoiser(name), images, **options)
    assert (sample(noise) - images).std() < 0.01
    assert noise.std() == pytest.approx(1, abs=0.2)
    assert abs((noise * noise.roll(1, -1)).mean()) < 0.1
    # This denoiser is linear, so a blend of two noises must give that blend of their images.
    blend = sample((noise + noise.flip(0)) / 2**0.5)
    assert (blend - (images + images.flip(0)) / 2**0.5).std() < 0.01


def test_inversion_converges_with_clipping_and_a_nonlinear_model():
    process, options = Process(prediction="v"), {"steps": 12}
    images = process.sample(wavy_model, (2, 2, 12, 20), sampler="ddim", seed=0, **options)
    noise = process.invert(wavy_model, images, repeats=30, **options)
    found = process.sample(wavy_model, images.shape, noise=noise, sampler="ddim", **options)
    assert (found - images).std() < 0.01


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(sorted(PROCESSES)),
    sampler=st.sampled_from(dvdp.SAMPLERS),
    strength=st.floats(0, 1),
    mask_shape=st.sampled_from([(12, 20), (2, 12, 20), (2, 1, 12, 20), (1, 3, 12, 1)]),
    levels=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_what_is_given_comes_back_whatever_the_model(
    name, sampler, strength, mask_shape, levels, seed
):
    generator, process = torch.Generator().manual_seed(seed), PROCESSES[name]
    images = torch.randn(2, 3, 12, 20, generator=generator).clamp(-1, 1)
    mask = torch.rand(mask_shape, generator=generator) < 0.5
    options = {"sampler": sampler, "steps": 6, "seed": seed, "clip": True, "repeats": 2}
    edited = process.edit(wavy_model, images, strength=strength, mask=mask, **options)
    mask = (mask[:, None] if mask.dim() == 3 else mask).expand_as(images)
    assert torch.equal(edited[~mask], images[~mask])
    assert torch.equal(edited, images) == (strength <= 0.0005)
    small = images[..., : 12 >> levels, : 20 >> levels]
    large = process.upscale(wavy_model, small, levels, **options)
    assert_close(avg_pool2d(large, 2**levels), small)
    assert max(edited.abs().max(), large.abs().max()) <= 1


def test_an_image_depends_only_on_the_seed_and_its_index():
    images, options = gaussian_images(3), {"mask": MASKS["box"], "steps": 5, "seed": 1}
    whole = Process().edit(wavy_model, images, strength=0.7, **options)
    assert_close(
        Process().edit(wavy_model, images[2:], strength=0.7, first=2, **options), whole[2:]
    )


JOBS = {
    "edit": lambda p, model, x, **o: p.edit(model, x, strength=0.7, seed=0, **o),
    "half": lambda p, model, x, **o: p.edit(model, x, mask=MASKS["half"], seed=0, repeats=2, **o),
    "box": lambda p, model, x, **o: p.edit(model, x, mask=MASKS["box"], seed=0, repeats=2, **o),
    "double": lambda p, model, x, **o: p.upscale(model, x[..., :4, :4], seed=0, **o),
    "quadruple": lambda p, model, x, **o: p.upscale(model, x[..., :2, :2], 2, seed=0, **o),
    "invert": lambda p, model, x, **o: p.invert(model, x, **o),
}


@pytest.mark.parametrize("job", JOBS)
def test_guided_jobs_replay_as_cuda_graphs(job):
    model = dvdp.Guided(random_unet(classes=2, multipliers=(1,), attention_levels=()), 2)
    images, process = gaussian_images(6).view(2, 3, SIDE, SIDE).float(), Process(prediction="v")
    options = {"steps": 6, "labels": torch.tensor([0, 1])}
    expected = JOBS[job](process, model, images, **options)
    with stand_in((2, 14)):
        assert_close(JOBS[job](process, model, images, **options), expected, rtol=0, atol=1e-3)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        big = any(isinstance(x, torch.Tensor) and x.dim() >= 4 for x in outputs)
        self.count += big and not func.is_view
        return result


@pytest.mark.parametrize(
    ("job", "most"),
    [("edit", 1), ("half", 2), ("box", 3), ("double", 2), ("quadruple", 3), ("invert", 2)],
)
def test_launches_of_a_step(job, most):
    counts = []

    def count(state):
        counts.append(0 if state.transition else launches.count)
        launches.count = 0

    with Launches() as launches:
        options = {"steps": 12, "clip": False, "callback": count}
        JOBS[job](Process(), lambda u, t: u, gaussian_images(1), **options)
    assert max(counts[1:]) == most


@pytest.mark.parametrize(
    ("job", "options", "cause"),
    [
        ("edit", {"strength": 1.5}, "strength must be"),
        ("edit", {"mask": torch.ones(4, 4)}, r"\(4, 4\) does not fit"),
        ("edit", {"mask": 255 * torch.ones(8, 8)}, "between 0"),
        ("edit", {"repeats": 3}, "need a mask"),
        ("edit", {"mask": torch.ones(8, 8), "repeats": 0}, "repeats must be"),
        ("edit", {"images": torch.zeros(1, 1, 6, 6)}, "multiples of 4"),
        ("edit", {"images": torch.full((1, 1, 8, 8), 200.0)}, "scale pixels"),
        ("upscale", {"levels": 0}, "levels must be"),
        ("upscale", {"images": torch.full((1, 1, 4, 4), torch.nan)}, "NaN"),
        ("invert", {"sampler": "ddpm"}, "takes no sampler"),
    ],
)
def test_bad_calls_name_the_cause(job, options, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(Process(), job)(wavy_model, **{"images": torch.zeros(1, 1, 8, 8)} | options)
