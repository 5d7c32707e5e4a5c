import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.cli import main
from dvdp.diffusion.likelihood import band_energies
from dvdp.planning.advice import band_sizes, earliest_points, plan, signal_to_noise
from dvdp.planning.costs import StageCosts, count_operations
from gaussian import SIDE, band_projections, exact_denoiser, marginal, wavy_model
from planning_sweep import sampled_power
from small_runs import random_images, write_classes

NETWORK = {"size": 16, "width": 8, "multipliers": [1, 2], "device": "cpu", "batch_size": 2}
NETWORK |= {"attenuation": "exp"}
OPTIONS = "--size 16 --width 8 --multipliers 1 2 --batch-size 2"
IMAGES = random_images(20, 16, 16, 3)
POWERS = 0.02, 0.2, 3.0


def advise(data=IMAGES, **settings):
    return plan(data, **{"measure": False} | NETWORK | settings)


def test_band_powers_equal_dense_projections():
    images = random_images(30, SIDE, SIDE)
    bands = advise(images, size=SIDE, multipliers=[1], turning_points=[300, 600])["bands"]
    x = torch.tensor(images / 127.5 - 1).flatten(1)
    for band, projection in zip(bands, band_projections(), strict=True):
        assert band["values"] == round(float(projection.trace()))
        energy = float((x @ projection).square().sum(1).mean())
        assert band["values"] * band["power"] == pytest.approx(energy, rel=1e-5)
    assert [band["size"] for band in bands] == [[8, 8], [4, 4], [2, 2]]


@pytest.mark.parametrize("points", [(), (300,), (300, 600)])
def test_signal_to_noise_is_that_of_the_dense_forward_process(points):
    process = dvdp.Process(points)
    for level, projection in enumerate(band_projections()):
        ratios = signal_to_noise(process, level, 0.3)
        assert len(ratios) == (*points, 1000, 1000, 1000)[level]
        for t in (t for t in (1, 150, 300, 301, 600, 601, 1000) if t <= len(ratios)):
            a, b = marginal(process, process.stage_of(t), t)
            unit = projection[0] / projection[0].norm()
            expected = 0.3 * torch.linalg.solve(b, a @ unit).square().sum()
            assert ratios[t - 1] == pytest.approx(float(expected))


def test_the_nats_thrown_away_are_the_terms_of_the_bound():
    images = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    for candidate in advise(lambda_min=0.05)["candidates"]:
        process = dvdp.Process(candidate["turning_points"], lambda_min=0.05)
        bits = dvdp.variational_bound(process, wavy_model, images, steps=3).turning_points
        nats = bits.mean(0).numpy() * 768 * np.log(2)
        np.testing.assert_allclose(candidate["discarded_nats"], nats, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_each_point_is_the_first_at_which_its_band_has_drowned(seed):
    powers = np.sort(10 ** np.random.default_rng(seed).uniform(-3, 0.5, 3))
    points = earliest_points(dvdp.Process(), powers)
    assert len(points) == 3
    assert earliest_points(dvdp.Process(attenuation="linear"), powers) == points
    for level, point in enumerate(points):
        unfaded = signal_to_noise(dvdp.Process(points[:level]), level, powers[level])
        assert unfaded[point - 1] <= 0.1
        assert point - (0, *points)[level] == 100 or unfaded[point - 11] > 0.1


def test_the_advice_follows_the_data_the_process_and_the_network():
    noise = random_images(20, 32, 32, 3)
    sharp, faint = (advise(images, size=32)["recommended"] for images in (noise, noise // 4 + 96))
    assert 0 < faint[0] < sharp[0]
    assert advise(noise, size=32, lambda_min=0.1)["recommended"][0] > sharp[0]
    assert len(faint) == 2
    assert len(advise(size="32x36")["recommended"]) == len(advise(size=16)["recommended"]) == 1
    assert advise(multipliers=[1] * 5)["recommended"] == []
    assert advise(sample_steps=1)["recommended"] == []


def test_a_turning_point_that_saves_little_is_listed_and_not_recommended():
    advice = advise(random_images(9, 64, 64, 3), size=64)
    speedups = [c["predicted_speedup"]["sampling"] for c in advice["candidates"]]
    taken = len(advice["recommended"])
    assert 1 <= taken < max(len(c["turning_points"]) for c in advice["candidates"])
    assert speedups[taken - 1] / speedups[taken] <= 0.9 < speedups[taken] / speedups[taken + 1]


def test_speedups_are_those_of_the_steps_taken():
    costs = StageCosts(training=[8, 3, 1], sampling=[16, 4, 1])
    config = dvdp.TrainConfig.from_preset(sample_steps=10)
    assert costs.speedups(dvdp.Process(()), config) == {"training": 1, "sampling": 1}
    expected = {"training": 24 / 12, "sampling": 160 / (3 * 16 + 3 * 4 + 4)}
    assert costs.speedups(dvdp.Process((300, 600)), config) == pytest.approx(expected)


def test_operations_fall_fourfold_and_faster_with_attention():
    config = dvdp.UNetConfig(width=8, multipliers=(1, 1, 1, 1), attention_levels=())
    plain, attending = (
        count_operations(dvdp.UNet(c), (3, 64, 64), 2).sampling
        for c in (config, replace(config, attention_levels=(0,)))
    )
    assert plain[0] / plain[1] == pytest.approx(4, rel=0.01)
    assert 10 < attending[0] / attending[1] < 16


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_measures_and_its_advice_trains(tmp_path, capsys, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data")
    state, options = torch.get_rng_state(), f"{OPTIONS} --device {device}"
    assert main(f"plan data {options} --json".split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert torch.equal(state, torch.get_rng_state())
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert "batch 2" in result["measured_on"]
    assert result["candidates"][0]["measured_speedup"] == pytest.approx(
        {"training": 1, "sampling": 1}
    )
    assert all(min(c["measured_speedup"].values()) > 0 for c in result["candidates"])

    assert main(f"plan data {options} --no-measure".split()) == 0
    advice = capsys.readouterr().out.splitlines()[-1].removeprefix("recommended: ")
    quick = "--steps 1 --preview-every 0 --no-tensorboard"
    assert main(f"train data --out run {options} {quick} {advice}".split()) == 0
    assert list(dvdp.load_run("run").process.turning_points) == result["recommended"]


def test_the_plot_and_the_tables_show_given_points_and_empty_bands(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    np.save("flat.npy", np.full((1, 16, 16), 200, np.uint8))
    (tmp_path / "a.toml").write_text("turning-points = [123, 456]")
    line = f"plan flat.npy {OPTIONS} --config a.toml --no-measure --plot a.png".split()
    assert main(line) == 0
    text = capsys.readouterr().out
    for words in ("t=123", "123 456 (configured)", "-inf", "--turning-points 100\n"):
        assert words in text
    assert np.asarray(Image.open("a.png").convert("L")).std() > 10
    assert main(line) == 1
    assert "a.png exists" in capsys.readouterr().err
    assert main([*line, "--overwrite"]) == 0
    assert main([*line, "--plot", "a.txt"]) == 1


def test_latents_and_a_pretrained_network_are_planned_for(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": [4, 4], "norm_num_groups": 2}
    for name, kind, down, up in (
        ("vae", diffusers.AutoencoderKL, "DownEncoderBlock2D", "UpDecoderBlock2D"),
        ("unet", diffusers.UNet2DModel, "DownBlock2D", "UpBlock2D"),
    ):
        more = (
            {"in_channels": 4, "out_channels": 4, "attention_head_dim": 2} if name == "unet" else {}
        )
        model = kind(down_block_types=[down] * 2, up_block_types=[up] * 2, **sizes, **more)
        model.save_pretrained(tmp_path / name)
    advice = plan(IMAGES, size=32, vae=tmp_path, pretrained=tmp_path, batch_size=1, device="cpu")
    assert advice["shape"] == [4, 16, 16]
    assert advice["candidates"][1]["predicted_speedup"]["training"] == pytest.approx(1.6, rel=0.05)


def test_a_large_network_is_not_timed_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr("dvdp.planning.costs._CPU_OPERATIONS", 1)
    assert advise(measure=True)["measured_on"] is None
    assert "too large to time" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 15}, "multiples of 2"),
        ({"size": 20, "turning_points": [300, 600]}, "multiples of 8, such as 16 or 24"),
        ({"sampler": "euler"}, "sampler must be"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(settings, message):
    with pytest.raises(ValueError, match=message):
        advise("nowhere", **settings)


@pytest.mark.parametrize("sampler", ["dpm++sde", "ddim*"])
def test_the_sweep_s_closed_form_is_what_the_sampler_draws(sampler):
    process = dvdp.Process((150, 400))
    covariance = sum(p * band for p, band in zip(POWERS, band_projections(), strict=True))
    options = {"sampler": sampler, "steps": 16, "clip": False}
    model = exact_denoiser(process, covariance)
    images = process.sample(model, (8000, 1, SIDE, SIDE), seed=0, **options)
    drawn = band_energies(images, 2).mean(0).numpy() / band_sizes((1, SIDE, SIDE), 2)
    moves = process.plan(**options)
    exact = [sampled_power(process, moves, level, p) for level, p in enumerate(POWERS)]
    np.testing.assert_allclose(drawn, exact, rtol=0.025)
