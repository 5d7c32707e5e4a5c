import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dvdp import Process
from dvdp.guided_diffusion import DVDPDiffusion, StageSampler
from gaussian import SIDE, exact_denoiser, image_covariance, marginal, time_of, wavy_model

SHAPE = (4, 1, SIDE, SIDE)


class Network(nn.Module):
    """Called as guided-diffusion calls its UNet."""

    channel_mult = (1, 2)

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([0.5, 1.0, 1.5]))

    def forward(self, x, timesteps, y=None):
        return self.scale[y].view(-1, 1, 1, 1) * wavy_model(x, timesteps)


def test_training_losses_span_stages():
    torch.manual_seed(0)
    images, noise, model = torch.randn(SHAPE), torch.randn(SHAPE), Network()
    t, y = torch.tensor([999, 299, 300, 0]), torch.tensor([0, 1, 2, 1])
    terms = DVDPDiffusion().training_losses(model, images, t, model_kwargs={"y": y}, noise=noise)
    for row in torch.arange(4).split(1):
        u, eps = Process().diffuse(images[row], t[row] + 1, noise=noise[row])
        assert_close(DVDPDiffusion().q_sample(images[row], t[row], noise[row]), u)
        assert_close(terms["loss"][row[0]], (model(u, t[row], y[row]) - eps).square().mean())
    assert torch.equal(terms["mse"], terms["loss"])
    terms["loss"].mean().backward()
    assert model.scale.grad.ne(0).all()


def test_stage_sampler_keeps_a_batch_in_one_stage():
    torch.manual_seed(0)
    draws = [StageSampler(DVDPDiffusion()).sample(3000, "cpu") for _ in range(12)]
    assert {(int(t.min()), int(t.max())) for t, _ in draws} == {(0, 299), (300, 599), (600, 999)}
    assert all(torch.equal(weights, torch.ones(3000)) for _, weights in draws)


@pytest.mark.parametrize(
    ("loop", "options", "sampler"),
    [("p_sample_loop", {}, "ddpm"), ("ddim_sample_loop", {"eta": 0.5}, "ddim")],
)
def test_loops_are_the_samplers_of_the_process(loop, options, sampler, capsys):
    y, noise = torch.tensor([0, 1, 2, 1]), torch.ones(SHAPE)
    torch.manual_seed(0)
    found = getattr(DVDPDiffusion(steps=7), loop)(
        Network(), SHAPE, noise, False, model_kwargs={"y": y}, progress=True, **options
    )
    torch.manual_seed(0)
    expected = Process().sample(
        Network(), SHAPE, sampler=sampler, steps=7, noise=noise, clip=False, y=y, **options
    )
    assert torch.equal(found, expected)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize("schedule", ["linear", "edm"])
def test_an_exact_classifier_gives_the_conditional_model(prediction, schedule):
    process, covariance = (
        Process(prediction=prediction, noise_schedule=schedule),
        image_covariance(),
    )

    def cond_fn(u, timesteps):
        """The gradient of the log ratio of two Gaussians' densities, in all bands."""
        t = time_of(process, timesteps[0])
        a, b = marginal(process, process.stage_of(t), t)
        narrow, wide = (torch.linalg.inv(c * a @ covariance @ a.T + b @ b) for c in (0.2, 1))
        return (u.flatten(1).double() @ (wide - narrow)).view_as(u).float()

    def sample(scale, **options):
        torch.manual_seed(0)
        model = exact_denoiser(process, scale * covariance)
        return DVDPDiffusion(process, steps=10).ddim_sample_loop(model, SHAPE, **options)

    assert_close(sample(1, cond_fn=cond_fn), sample(0.2), rtol=0, atol=1e-3)


def test_bad_calls_name_the_cause():
    diffusion, model = DVDPDiffusion(steps=3), Network()
    model.channel_mult = (1, 2, 2)
    with pytest.raises(ValueError, match="multiples of 16"):
        diffusion.p_sample_loop(model, SHAPE)
    with pytest.raises(ValueError, match="denoised_fn"):
        diffusion.p_sample_loop(wavy_model, SHAPE, denoised_fn=abs)
    with pytest.raises(ValueError, match="learn its variance"):
        diffusion.p_sample_loop(lambda x, t: torch.cat([x, x], 1), SHAPE)
    with pytest.raises(ValueError, match="steps must be"):
        DVDPDiffusion(steps=2)
